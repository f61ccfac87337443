"""Tar shards in WebDataset's convention, indexed at once or, where counts are known, as they are read.

A shard may be compressed whole.
"""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.ranges import Ints, Ranges, expand, ints, starts_of
from tiercache._client.channel import Table, Wanted
from tiercache._client.connector import Connector
from tiercache._client.sinks import Slices
from tiercache._data.arguments import whole_number
from tiercache._data.base import Read
from tiercache._data.columns import ABSENT, Columns
from tiercache._data.finding import Found, without_query
from tiercache._data.formats import compression, registry, shard_counts, tar, tar_idx
from tiercache._data.formats.base import Format, Indexing, NotIndexedError
from tiercache._data.formats.scanning import Scanner
from tiercache._data.formats.shard_index import ShardIndex
from tiercache._data.inflating import guessed_sizes
from tiercache._data.manifest import Index, Manifest
from tiercache.errors import ConfigError, DatasetError

_REMEMBERED_SAMPLES = 1 << 20
_REMEMBERED_SHARDS = (256, 4096)


def shards_of(found: Found) -> ObjectTable:
    if not len(shards := registry.objects_of(found, "webdataset")):
        raise DatasetError(f"{found.description} has no .tar shards: check the prefix and the format")
    return shards


def _with_fields(index: ShardIndex, url: str, options: dict[str, Any]) -> tuple[ShardIndex, list[str]]:
    if "fields" not in options:
        return index, []
    index, problems = index.renamed(dict(options["fields"]))
    return index, [f"in {url}, {problem}" for problem in problems]


def _miscounted(url: str, found: int, stated: int, source: str) -> DatasetError:
    return DatasetError(
        f"{url} has {found} samples, but {source} says {stated}: correct the count, "
        "or save the true ones with `tiercache index`"
    )


class WebDataset(Format):
    name = "webdataset"
    option_names = ("fields", "samples_per_shard")

    def __init__(self, manifest: Manifest, connector: Connector) -> None:
        super().__init__(manifest, connector)
        self.is_lazy = "members" not in manifest.arrays
        self._index = _LazyIndex(manifest, connector) if self.is_lazy else ShardIndex.load(manifest.arrays)
        self.loads_what_it_locates = not self.is_lazy and self._inflated is None
        # Offsets from an `.idx` file are held to the header before each member.
        self._header_bytes = tar.BLOCK if manifest.meta.get("from_idx") else 0

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        checked: dict[str, Any] = {}
        if "samples_per_shard" in options:
            checked["samples_per_shard"] = whole_number(options["samples_per_shard"], "samples_per_shard", 1)
        if "fields" in options:
            fields = options["fields"]
            texts = [*fields, *fields.values()] if isinstance(fields, Mapping) else []
            if not texts or not all(isinstance(text, str) and text for text in texts) or "__key__" in fields:
                raise ConfigError(f'fields cannot be {fields!r}: map names to extensions, like {{"image": "jpg;png"}}')
            checked["fields"] = [
                [name, [part.strip().lstrip(".").lower() for part in text.split(";")]] for name, text in fields.items()
            ]
        return checked

    @staticmethod
    def identity(options: dict[str, Any]) -> object:
        return sorted(options.get("fields", []))

    @classmethod
    def side_files(cls, job: Indexing) -> list[ObjectInfo]:
        if job.skips or "samples_per_shard" in job.options:
            return []
        shards = shards_of(job.found)
        return tar_idx.files(job, shards) + ([] if job.thorough else shard_counts.count_files(job, shards))

    @classmethod
    def index(cls, job: Indexing) -> Index:
        shards = shards_of(job.found)
        stated, source = shard_counts.stated_counts(job, shards)
        listed: dict[int, ShardIndex] = {}
        for row, told in tar_idx.indexes(job, shards):
            if isinstance(told, ShardIndex):
                listed[row] = told
            elif not stated[row]:
                stated[row], source = told, source or "its .idx file"
        # What is skipped must be known before samples can be numbered.
        unknown = [
            row for row, count in enumerate(stated) if row not in listed and (not count or job.thorough or job.skips)
        ]
        scanner = Scanner(job.connector, Table.of(ArrayFile.build({}, shards.store()), shards), shards)
        if not job.may_scan and not all(map(scanner.has_scanned, unknown)):
            raise NotIndexedError(f"{job.found.description} is not indexed yet: make a manifest with `tiercache index`")
        indexes: dict[int, ShardIndex] = {}
        problems: dict[int, list[str]] = {}
        # Closed at once on an error, so that the daemon stops fetching ahead.
        with contextlib.closing(scanner.indexes(unknown, announces=True)) as scanned:
            for row, index in itertools.chain(listed.items(), scanned):
                if isinstance(index, str):
                    problems[row] = [index]
                else:
                    indexes[row], problems[row] = _with_fields(index, shards.urls[row], job.options)
                    count, most = len(indexes[row]) + len(problems[row]), job.options.get("samples_per_shard")
                    if most and (count > most or (count < most and stated[row])):
                        raise _miscounted(shards.urls[row], count, most, source)
                if problems[row] and not job.skips:
                    job.damaged(problems[row][0])
        for problem in (problem for row in sorted(problems) for problem in problems[row]):
            job.damaged(problem)
        identity = cls.identity(job.options)
        is_compressed = [compression.by_extension(without_query(url)) is not None for url in shards.urls]
        inflated = np.where(is_compressed, guessed_sizes(shards.sizes), -1)
        inflated[list(scanner.inflated)] = list(scanner.inflated.values())
        if len(unknown) + len(listed) < len(shards):
            counts = ints([len(indexes[row]) if row in indexes else count or 0 for row, count in enumerate(stated)])
            return Index(shards, counts, meta={"counted_by": source}, identity=identity, inflated=inflated)
        rows = sorted(indexes)
        joined = ShardIndex.join([indexes[row] for row in rows] or [ShardIndex.of([])])
        counts = ints([len(indexes[row]) for row in rows])
        meta = {"from_idx": True} if listed else {}
        return Index(shards.take(ints(rows)), counts, joined.store(), meta, identity, inflated=inflated[rows])

    @classmethod
    def narrowed(cls, saved: Manifest, options: dict[str, Any], damaged: Callable[[str], None]) -> Index:
        """The index of a manifest that has every member's offsets, with only the `fields` of these options."""
        whole, parts, starts = ShardIndex.load(saved.arrays), [], saved.arrays["starts"]
        for url, (first, end) in zip(saved.objects.urls, itertools.pairwise(starts.tolist()), strict=True):
            part, problems = _with_fields(whole.part(first, end), url, options)
            parts.append(part)
            for problem in problems:
                damaged(problem)
        arrays, counts = ShardIndex.join(parts).store(), ints(list(map(len, parts)))
        meta = {name: value for name, value in saved.meta.items() if name in ("from_idx", "classes")}
        return Index(saved.objects, counts, arrays, meta, cls.identity(options), inflated=saved.arrays.get("inflated"))

    def _members(self, indices: Ints) -> tuple[ShardIndex, Ints, Ints, Ranges]:
        """An index that has these samples; each of their members' sample, and the members; and their spans."""
        rows, numbers = self.manifest.place(indices)
        index = self._index
        if isinstance(index, _LazyIndex):
            index, indices = index.gather(rows, numbers), np.arange(len(indices))
        counts = index.firsts[indices + 1] - index.firsts[indices]
        owners, place = expand(counts)
        members, groups = index.members[index.firsts[indices][owners] + place], starts_of(counts)[:-1]
        starts = np.minimum.reduceat(members[:, 1], groups) - self._header_bytes
        ends = np.maximum.reduceat(members[:, 1] + members[:, 2], groups)
        return index, owners, members, Ranges.of(rows, starts, ends - starts)

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        if exact or not isinstance(self._index, _LazyIndex):
            return self._members(indices)[3]
        rows, numbers = self.manifest.place(indices)
        lengths = self.manifest.sizes[rows] // self._index.counts[rows]
        spans = Ranges.of(rows, numbers * lengths, lengths)
        if len(known := np.flatnonzero(self._index.knows(rows))):
            true = self._members(indices[known])[3]
            spans.offsets[known], spans.lengths[known] = true.offsets, true.lengths
        return spans

    def runs(self, first: Ints, last: Ints) -> Ranges:
        if not isinstance(self._index, _LazyIndex):
            return super().runs(first, last)
        rows = self.manifest.place(first)[0]
        runs = Ranges.of(rows, np.zeros_like(rows), self.manifest.objects.sizes[rows])  # a scan needs the whole shard
        if len(known := np.flatnonzero(self._index.knows(rows))):
            ends, places = np.unique(np.concatenate([first[known], last[known]]), return_inverse=True)
            spans, (firsts, lasts) = self._members(ends)[3], places.reshape(2, -1)
            runs.offsets[known] = spans.offsets[firsts]
            runs.lengths[known] = spans.ends[lasts] - spans.offsets[firsts]
        return runs

    def load(self, indices: Ints, read: Read) -> Columns:
        index, owners, members, spans = self._members(indices)
        starts, lengths = (starts_of(spans.lengths)[:-1] - spans.offsets)[owners] + members[:, 1], members[:, 2]
        if self._header_bytes:
            starts, lengths = np.append(starts, starts - tar.BLOCK), np.append(lengths, 0 * lengths + tar.BLOCK)
        read(Wanted(self.manifest.table, spans), sink := Slices((starts, lengths)))
        keys, contents = list(index.keys) if self.is_lazy else index.keys.pick(indices), sink.result()
        if self._header_bytes:
            self._check_headers(contents[len(members) :], keys, owners, members, spans.rows)
        columns: Columns = {"__key__": keys}
        fields = {field: [ABSENT] * len(indices) for field in np.unique(members[:, 0]).tolist()}
        for owner, field, value in zip(owners.tolist(), members[:, 0].tolist(), contents, strict=False):
            fields[field][owner] = value
        return columns | {index.fields[field]: values for field, values in fields.items()}

    def _check_headers(self, headers: list[bytes], keys: list[str], owners: Ints, members: Ints, rows: Ints) -> None:
        for header, owner, (_, offset, size) in zip(headers, owners.tolist(), members.tolist(), strict=True):
            if not tar.is_header_of(header, keys[owner], size):
                raise DatasetError(
                    f"{self.manifest.objects.urls[int(rows[owner])]} has no member of {keys[owner]} with {size} bytes "
                    f"at byte {offset}, as its .idx file says: run wds2idx again, or remove that file"
                )

    def keys(self, indices: Ints) -> list[str]:
        if isinstance(self._index, _LazyIndex):
            return list(self._index.gather(*self.manifest.place(indices)).keys)
        return self._index.keys.pick(indices)


class _LazyIndex:
    """The indexes of the shards that were read lately. The node's shelf has the others."""

    def __init__(self, manifest: Manifest, connector: Connector) -> None:
        assert manifest.starts is not None
        self.counts = np.diff(manifest.starts)
        self._manifest = manifest
        self._scanner = Scanner(connector, manifest.table, manifest.objects)
        self._recent: OrderedDict[int, ShardIndex] = OrderedDict()
        self._most = int(np.clip(_REMEMBERED_SAMPLES // self.counts.mean(), *_REMEMBERED_SHARDS))

    def knows(self, rows: Ints) -> list[bool]:
        return [row in self._recent for row in rows.tolist()]

    def gather(self, rows: Ints, numbers: Ints) -> ShardIndex:
        """An index of just these samples. It takes no lock, which a fork could leave held."""
        found = {row: self._recent.get(row) for row in rows.tolist()}
        shards = {row: index for row, index in found.items() if index is not None}
        with contextlib.closing(self._scanner.indexes(sorted(found.keys() - shards.keys()))) as scanned:
            shards |= {row: self._checked(row, index) for row, index in scanned}
        for row, index in shards.items():
            self._recent.pop(row, None)
            self._recent[row] = index
        while len(self._recent) > self._most:
            self._recent.popitem(last=False)
        places = zip(rows.tolist(), numbers.tolist(), strict=True)
        return ShardIndex.of(shards[row].sample(number) for row, number in places)

    def _checked(self, row: int, scanned: ShardIndex | str) -> ShardIndex:
        url, meta = self._manifest.objects.urls[row], self._manifest.meta
        index, problems = (None, [scanned]) if isinstance(scanned, str) else _with_fields(scanned, url, meta["options"])
        if self._scanner.inflated.get(row, -1) >= 0 and compression.by_extension(without_query(url)) is None:
            stated = self._manifest.arrays.get("inflated")
            if stated is None or stated[row] < 0:
                raise DatasetError(
                    f"{url} is compressed, but its name does not say so: rename it, or open the manifest that "
                    "`tiercache index` makes"
                )
        if index is None or problems:
            raise DatasetError(f'{problems[0]}. Mend it, or open the dataset with on_error="skip"')
        if len(index) != self.counts[row]:
            raise _miscounted(url, len(index), self.counts[row], meta["counted_by"])
        return index
