"""Making the manifest of `files=`: each sample's URLs from the templates, and then those objects' versions.

One process of the node takes each of the two steps, and the others map its result.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.column_arrays import ColumnWriter, UnstorableError
from tiercache._base.columns import ABSENT, Columns
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Flags, Ints
from tiercache._base.strings import Strings
from tiercache._base.units import GIB
from tiercache._base.urls import as_url, folder_of, split_url, without_query
from tiercache._client.resolving import Resolver, only_used, prefixes_of
from tiercache._datasets import fields
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.stored import Stored
from tiercache._formats import manifest, registry
from tiercache._formats.common import tabular
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index
from tiercache._formats.templates import KEY, STEM, BadValueError, Template, stem_of
from tiercache.errors import ConfigError, DatasetError, NotFoundError

# A table's values go into the manifest up to these sizes.
_ROW_BYTES, _TABLE_BYTES = 512, GIB
# From here on, making the URLs takes long enough to list their folder meanwhile.
_MANY_ROWS = 50_000
_WHOLE_FLOAT = re.compile(r"[0-9]\.0(?![0-9])")
_PARTITION_FOLDERS = re.compile(r"(?<=/)(?:[^/=]+=[^/]*/)+$")


class MissingFileError(DatasetError, NotFoundError):
    """A sample names a file that is not there."""


def _folders(base: Dataset) -> tuple[list[str], Callable[[Ints], Ints]]:
    """Return the folders that paths are relative to, and a function that says which is each sample's."""
    if type(base) is Stored and base.manifest.starts is not None:
        urls = base.manifest.objects.urls
        folders = [_PARTITION_FOLDERS.sub("", folder_of(without_query(url))) for url in urls]
        return folders, lambda indices: base.manifest.place(indices)[0]
    roots = {part.manifest.root if isinstance(part, Stored) else "" for part in base.stored_parts()}
    if len(roots) > 1:
        raise ConfigError(f"{base!r} lies in several folders: give files= to each of its parts, and then mix those")
    return [roots.pop() or as_url(os.path.join(os.getcwd(), ""))], np.zeros_like


def _sample(base: Dataset, index: int, key: str | None = None) -> str:
    return f"row {index}, counting from 0 ({key or base.keys[index]})"


@dataclass
class Attaching:
    """One request for files. With a `key_field`, that file's name is the sample's key. `listings` are at hand."""

    base: Dataset
    templates: Sequence[Template]
    skips: bool
    listings: Mapping[str, ObjectTable] = field(default_factory=dict)
    key_field: str | None = None

    def manifest(self) -> tuple[str, ArrayFile]:
        """Return the manifest of an `Attached`, and its name in the node's metadata store."""
        client, folders = self.base.cache.client, _folders(self.base)[0]
        for template in self.templates:
            for folder in set(folders):
                template.check_store(folder)
        texts = [(template.field, template.text) for template in self.templates]
        resolver = Resolver(client, self.listings)
        name, named = self.base.kept(["urls", texts, folders], lambda: self._named(resolver))
        urls = [Strings.load(named.arrays, f"wanted{number}") for number in range(len(texts))]
        for some, prefixes in zip(urls, named.meta["prefixes"], strict=True):
            resolver.look_for(some, prefixes)
        seen = [part for table in resolver.tables for part in (client.endpoints(table), table.digests)]
        recipe = manifest.digest("files", name, self.skips, self.key_field, *seen)
        return self.base.kept(recipe, lambda: self._resolved(named, urls, resolver))

    def _named(self, resolver: Resolver) -> ArrayFile:
        """Return a file of the samples' URLs, and of their own values where the manifest should hold those."""
        base, (folders, folder_at) = self.base, _folders(self.base)
        row_bytes = min(_ROW_BYTES, _TABLE_BYTES / len(base))
        is_table = type(base) is Stored and registry.is_table(base.format.name)
        is_small = is_table and base.layout(False).size_bytes <= row_bytes * len(base)
        writer = ColumnWriter(row_bytes) if is_small else None
        urls: list[list[Strings]] = [[] for _ in self.templates]
        known, listings = base.field_names(), dict[int, Callable[[dict[str, int]], dict[str, int]]]()
        for indices, read in fields.blocks(base):
            rows = Columns()
            if writer:
                try:
                    writer.add(rows := base.load(indices, read), len(indices))
                except UnstorableError:
                    writer = None
            values = self._values(indices, read, rows, known)
            own_folders = [folders[number] for number in folder_at(indices).tolist()]
            for number, (template, blocks) in enumerate(zip(self.templates, urls, strict=True)):
                try:
                    blocks.append(Strings.of(template.urls(values, own_folders)))
                except BadValueError as error:
                    raise template.refusal(
                        f"cannot be used for {_sample(base, indices[error.position])}: {error}. Correct that column, "
                        "or open the table in memory and make the paths there"
                    ) from None
                if not indices[0] and len(base) >= _MANY_ROWS and len(set(folders)) == 1:
                    folder = template.folder_from(folders[0])
                    if blocks[0][0].startswith(folder) and split_url(folder)[0] == split_url(blocks[0][0])[0]:
                        listings[number] = resolver.start_listing(folder, len(base))
        arrays, prefixes = writer.store() if writer else {}, []
        for number in range(len(urls)):
            arrays |= (joined := Strings.join(urls.pop(0))).store(f"wanted{number}")
            prefixes.append(listings.get(number, dict)(prefixes_of(joined)))
        return ArrayFile.build({"prefixes": prefixes}, arrays)

    def _values(self, indices: Ints, read: Read, rows: Columns, known: list[str]) -> dict[str, list[Any]]:
        """Return the values that the templates take, from `rows` if that has them. The first sample has `known`."""
        base, values = self.base, dict[str, list[Any]]()
        for name, template in {name: one for one in self.templates for name in one.names}.items():
            column = rows.get(name)
            if name == STEM and KEY in known and STEM not in known:
                column = list(map(stem_of, base.keys_at(indices)))
            elif type(base) is Stored and name not in template.formatted:
                column = base.format.as_written(name, indices, base.format.inflating(read)) or column
            if column is None:
                column = base.load_field(name, indices, read).get(name)
            if column is None and not indices[0]:
                try:
                    tabular.check_known([name], [STEM if other == KEY else other for other in known], "the data")
                except ConfigError as error:
                    raise template.refusal(f"names no column: {error}") from None
            listed = column.tolist() if isinstance(column, np.ndarray) else column
            values[name] = [ABSENT] * len(indices) if listed is None else listed
        return values

    def _resolved(self, named: ArrayFile, urls: list[Strings], resolver: Resolver) -> ArrayFile:
        base, (objects, rows) = self.base, resolver.matched(*urls)
        arrays = {name: array for name, array in named.arrays.items() if name.startswith("columns.")}
        is_whole = np.all([some >= 0 for some in rows], axis=0)
        is_sample = ~self._are_attachments(objects, rows)
        missing, is_whole = np.flatnonzero(is_sample & ~is_whole), is_sample & is_whole
        if len(missing) and (not self.skips or not is_whole.any()):
            raise self._missing(missing, urls, rows, resolver)
        problems = Strings.of(
            self._problem(index, urls, rows, key)
            for index, key in zip(missing.tolist(), base.keys_at(missing) if len(missing) else [], strict=True)
        )
        if not is_whole.all():
            base, arrays["kept"] = Selection(base, kept := np.flatnonzero(is_whole)), kept
            objects, rows = only_used(objects, [some[kept] for some in rows])
        arrays |= {"file_rows": np.stack(rows), "part0": np.frombuffer(self.base.to_file().data, np.uint8)}
        texts = {template.field: template.text for template in self.templates}
        meta = {"fields": list(texts), "templates": texts, "key_field": self.key_field, "parts": 1}
        identity = manifest.digest(base.fingerprint, list(texts), arrays["file_rows"])
        index = Index(objects, None, arrays | problems.store("missing"), meta, identity)
        root = next((part.manifest.root for part in base.stored_parts() if isinstance(part, Stored)), "")
        return index.to_file("files", {}, root, kind="attached")

    def _are_attachments(self, objects: ObjectTable, rows: list[Ints]) -> Flags:
        """Flag the loose files that are attached to others by their stems, such as `1.txt` beside `1.jpg`."""
        base, flags = self.base, np.zeros(len(self.base), bool)
        if type(base) is not Stored or base.format.name not in ("files", "imagefolder"):
            return flags
        own = base.manifest.objects.digests[:, 0]
        for template, some in zip(self.templates, rows, strict=True):
            if STEM in template.names:
                attached = objects.digests[some[some >= 0], 0]
                flags |= np.isin(own, attached[attached != own[some >= 0]])
        if flags.all():
            raise ConfigError(
                f"each file of {base!r} is attached to another: name one kind with a glob, such as *.jpg, "
                "and attach the rest"
            )
        return flags

    def _lacked(self, index: int, urls: list[Strings], rows: list[Ints]) -> tuple[Template, str]:
        number = next(number for number, some in enumerate(rows) if some[index] < 0)
        return self.templates[number], urls[number][index]

    def _problem(self, index: int, urls: list[Strings], rows: list[Ints], key: str | None = None) -> str:
        template, url = self._lacked(index, urls, rows)
        cause = f"{url} is missing" if url else f"its {' or '.join(template.names)} is empty"
        return f"{_sample(self.base, index, key)} has no {template.field}: {cause}"

    def _missing(self, missing: Ints, urls: list[Strings], rows: list[Ints], resolver: Resolver) -> MissingFileError:
        template, url = self._lacked(int(missing[0]), urls, rows)
        text = self._problem(int(missing[0]), urls, rows)
        if "\\" in url:
            text += ", and it has a backslash where a store needs /"
        elif url != url.strip() or "/ " in url or " ." in url:
            text += ", and a value in it may have a space at one end"
        elif len(_WHOLE_FLOAT.findall(url.rpartition("/")[2])) > len(_WHOLE_FLOAT.findall(template.text)):
            text += f", and whole numbers that became floats, as beside gaps in pandas, need {{{template.names[-1]}:d}}"
        if url and not resolver.has_listed(url):
            text += ", or may not be read"
        elif url and (near := resolver.nearest(url)):
            text += f". The nearest name is {near}"
        if self.key_field:
            text += ". Pass a format to open the data without joining the metadata file to its files"
        if len(missing) == len(self.base):
            return MissingFileError(f"{text}. No row has all of its files: check the template {template.text!r}")
        others = f". In all, {len(missing):,} of {len(self.base):,} rows lack a file" * (len(missing) > 1)
        return MissingFileError(f'{text}{others}. Add the files, or leave those rows out with on_error="skip"')
