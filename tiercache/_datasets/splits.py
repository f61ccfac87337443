"""Train, validation and test splits under one prefix: finding them, refusing to merge them, and choosing one.

Keys are sorted, so a folder or a run of numbered files is passed over with one binary search. Choosing a split looks
at every other name. The check for an accidental merge runs at each open, so it only samples long runs of names that
have no split word.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tiercache._base.clutter import is_clutter
from tiercache._base.objects import ObjectTable
from tiercache._base.urls import common_folder, without_query
from tiercache._client.finding import FoundObjects, folders_in
from tiercache._formats import registry, split_names
from tiercache._formats.files import IMAGE_EXTENSIONS
from tiercache._formats.split_names import SplitName
from tiercache.errors import ConfigError

ALL = "all"

_NOT_DATA, _MAYBE_DATA, _DATA = range(3)
_FORMAT_OF_TEXT = {"json": "jsonl", "txt": "text", "text": "text", "csv": "files", "tsv": "files"}
_BEFORE_NUMBER = re.compile(r"[-_. ]?(?=\d)")
_SHOWN_NAMES = 12
_BLOCK_ROWS = 2048
_FEW_OTHERS = 2

# How much a check for splits looks at.
_UNSAMPLED_ENTRIES = 2000
_SAMPLES_A_FOLDER = 16
_FOLDERS = 2000
_FOLDERS_WITHOUT_SPLITS = 32


class _Part(NamedTuple):
    """A folder or a run of files in `parent`. `key` is one of its files, and `rank` says how like data that is."""

    split: SplitName
    rows: range
    parent: str
    folder: str | None
    key: str
    rank: int


@dataclass
class _Splits:
    """All the `parts` that have a split's name, and the data that lies in `named` parts and in `others`."""

    parts: list[_Part]
    named: list[_Part]
    others: list[_Part]
    root: str

    @property
    def kinds(self) -> set[str | None]:
        return {part.split.kind for part in self.named}

    def is_nested(self, part: _Part) -> bool:
        """Whether it is a folder that keeps its files in folders of its own."""
        return part.folder is not None and "/" in (self.root + part.key)[len(part.folder) :]

    def is_plain(self, part: _Part) -> bool:
        """Whether its name is surely a split's. So is that of `seg_test/` beside `seg_train/` and few others."""
        if part.split.is_plain or not self.is_nested(part) or len(self.others) > _FEW_OTHERS:
            return part.split.is_plain
        return self._have_one_stem

    @cached_property
    def _have_one_stem(self) -> bool:
        return len(self.kinds) > 1 and len({split_names.without_word(part.split.name) for part in self.named}) == 1

    def listed(self) -> str:
        names = sorted({part.split.name for part in self.named})
        return ", ".join(names[:_SHOWN_NAMES]) + ", ..." * (len(names) > _SHOWN_NAMES)


def _file_kind(key: str) -> str:
    name = key.rpartition("/")[2].lower()
    return "image" if name.endswith(IMAGE_EXTENSIONS) else registry.by_name(name) or name.rpartition(".")[2]


class _Search:
    def __init__(self, format: str, is_exact: bool) -> None:
        self._format, self._is_exact = format, is_exact
        self._entries = self._folders = self._folders_without_splits = 0

    def is_shard(self, key: str) -> bool:
        """Whether such a file holds many samples."""
        name = registry.by_name(key) if self._format == "auto" else self._format
        return name is not None and registry.FORMATS[name].is_sharded

    def _rank(self, key: str) -> int:
        if is_clutter(key) or registry.is_metadata(key):
            return _NOT_DATA
        named, ending = registry.by_name("/" + key), key.rpartition(".")[2].lower()
        if self._format in ("auto", "files"):
            if named or not registry.is_companion(key):
                return _DATA
            return _MAYBE_DATA if ending in _FORMAT_OF_TEXT else _NOT_DATA
        if self._format in ("csv", "json", "video"):
            return _DATA if registry.is_named_like(self._format, key) else _NOT_DATA
        if ending == "json" and not named and self._format == "jsonl":  # notes too, where `.jsonl` files lie beside it
            return _MAYBE_DATA
        if self._format in (named, _FORMAT_OF_TEXT.get(ending)) or (named, self._format) == ("tokens", "litdata"):
            return _DATA
        return _NOT_DATA if self._format == "imagefolder" or named or registry.is_companion(key) else _MAYBE_DATA

    def splits(self, objects: ObjectTable, root: str) -> _Splits:
        parts = list(self._parts(objects, root, root, objects.under(root)))
        splits = self._sorted_out(parts, root)
        if len(splits.named) == 1 and not splits.others and (folder := splits.named[0].folder):
            inner = self.splits(objects, folder)  # as in `training_data/train/` and `training_data/val/`
            if len(inner.kinds) > 1 and self.are_splits(inner):
                return inner
        return splits

    def _sorted_out(self, parts: list[_Part], root: str) -> _Splits:
        data = [part for part in parts if part.rank]
        if any(part.folder and part.split.kind for part in data):  # a lone file beside such folders is a note
            data = [part for part in data if part.folder or part.parent != root or self.is_shard(part.key)]
        best = max((part.rank for part in data), default=_DATA)
        data = [part for part in data if part.rank == best]
        named, others = [part for part in data if part.split.kind], [part for part in data if not part.split.kind]
        # Labels in `labels/train/` go with `images/train/`, but a note such as `lists/train.txt` goes with no folder.
        has_files = not all(part.folder for part in named)
        return _Splits([part for part in parts if part.split.kind and (part.folder or has_files)], named, others, root)

    def _parts(self, objects: ObjectTable, root: str, parent: str, rows: range) -> Iterator[_Part]:
        """The parts in one folder: first its own entries, then what is inside its folders that are no split."""
        urls, row, steps, inner = objects.urls, rows.start, 0, []
        is_exact = self._is_exact and _has_split_words(objects, parent, rows)
        while row < rows.stop:
            name, is_folder, _ = without_query(urls[row])[len(parent) :].partition("/")
            if is_folder:
                folder, split = f"{parent}{name}/", split_names.of_folder(name)
                first = urls.search(folder) if steps > _SAMPLES_A_FOLDER else row  # a sample may land inside it
                held = range(first, urls.search(f"{parent}{name}0"))
                if split.kind:
                    key = max((without_query(urls[at])[len(root) :] for at in _sample(held)), key=self._rank)
                    yield _Part(split, held, parent, folder, key, self._rank(key))
                else:
                    inner.append((folder, held))
            else:
                yield (part := self._files(objects, root, parent, name, range(row, rows.stop)))
                split, held = part.split, part.rows
            row, self._entries = max(row + 1, held.stop), self._entries + 1
            if not (is_exact or (split.kind and (is_folder or self.is_shard(name)))):
                steps += 1
                if steps > _SAMPLES_A_FOLDER and self._entries > _UNSAMPLED_ENTRIES:
                    row = max(row, min(row + len(rows) // _SAMPLES_A_FOLDER, rows.stop - 1))
        for folder, held in inner:
            self._folders += 1
            if is_exact or (self._folders < _FOLDERS and self._folders_without_splits < _FOLDERS_WITHOUT_SPLITS):
                yield from self._parts_inside(objects, root, folder, held, parent)
            else:
                key = without_query(urls[held.start])[len(root) :]
                yield _Part(SplitName(""), held, parent, folder, key, self._rank(key))
                return

    def _files(self, objects: ObjectTable, root: str, parent: str, name: str, rows: range) -> _Part:
        """The file at the first of these rows, with those after it that are plainly in its split."""
        (split, word), key, stop = split_names.of_file(name), (parent + name)[len(root) :], rows.start + 1
        rank = self._rank(key)
        if split.kind and rank == _DATA and (gap := _BEFORE_NUMBER.match(name, word.stop)):
            stop = objects.urls.search(f"{parent}{name[: gap.end()]}:")  # the colon sorts after the digits
        if split.kind and rank == _DATA and self._entries > _UNSAMPLED_ENTRIES:
            stop = _end_of_files_with(name[max(0, word.start - 1) : word.stop + 1], objects, parent, stop, rows.stop)
        return _Part(split, range(rows.start, stop), parent, None, key, rank)

    def _parts_inside(self, objects: ObjectTable, root: str, folder: str, rows: range, parent: str) -> list[_Part]:
        """A folder with no split's name anywhere inside is one part."""
        parts = list(self._parts(objects, root, folder, rows))
        if not parts or any(part.split.kind for part in parts):
            return parts
        self._folders_without_splits += 1
        best = max(parts, key=lambda part: part.rank)
        return [_Part(split_names.of_folder(folder[len(parent) : -1]), rows, parent, folder, best.key, best.rank)]

    def could_be_class(self, part: _Part, splits: _Splits) -> bool:
        """Whether it is a file or a folder of single samples, and there are others like it with no split's name."""
        is_table = not part.folder and any(registry.is_named_like(name, part.key) for name in ("csv", "json"))
        if self.is_shard(part.key) or (is_table and self._format == "auto"):
            return False
        if splits.is_nested(part) and splits.is_plain(part):
            return False
        kind = _file_kind(part.key)
        return any(_file_kind(other.key) == kind or not part.folder for other in splits.others)

    def are_splits(self, splits: _Splits) -> bool:
        """Where some data has no split's name, the rest must plainly be a training set and another split."""
        if not splits.others:
            return True
        sure = {
            part.split.kind for part in splits.named if splits.is_plain(part) and not self.could_be_class(part, splits)
        }
        return "train" in sure and len(sure) > 1


def _has_split_words(objects: ObjectTable, parent: str, rows: range) -> bool:
    """Search all the names below a folder at once, so that they need no slow check where nothing is found."""
    skip_bytes = len(parent.encode(errors="surrogateescape"))
    blocks = (np.arange(first, min(first + _BLOCK_ROWS, rows.stop)) for first in rows[::_BLOCK_ROWS])
    return any(split_names.may_have_word("/".join(objects.urls.pick(block, skip_bytes))) for block in blocks)


def _end_of_files_with(text: str, objects: ObjectTable, parent: str, row: int, stop: int) -> int:
    """The first row from `row` on that is not a file of `parent` with this text in its name."""
    count, skip_bytes = 2, len(parent.encode(errors="surrogateescape"))
    while row < stop:
        for name in objects.urls.pick(np.arange(row, min(row + count, stop)), skip_bytes):
            if text not in name or "/" in name:
                return row
            row += 1
        count = min(2 * count, _BLOCK_ROWS)
    return row


def _sample(rows: range) -> list[int]:
    return sorted({*rows[:4], *rows[:: len(rows) // 4 + 1], *rows[-1:]})


def _are_the_classes(splits: _Splits, classes: Sequence[str]) -> bool:
    return all(part.folder and part.folder[len(splits.root) : -1] in classes for part in splits.named)


def _has_loose_images(part: _Part, splits: _Splits) -> bool:
    return bool(part.folder) and _file_kind(part.key) == "image" and not splits.is_nested(part)


def _are_picture_folders(splits: _Splits) -> bool:
    """Say whether the splits are folders of loose images, such as `train_images/` beside `test_images/`."""
    return all(split_names.names_pictures(part.split.name) and _has_loose_images(part, splits) for part in splits.named)


def refuse_merging(found: FoundObjects, format: str, classes: Sequence[str]) -> None:
    """Raise if one prefix or glob holds several splits. Several URLs may each be another split."""
    search = _Search(format, is_exact=False)
    for root, objects in found.sweeps[:_FOLDERS]:
        splits = search.splits(objects, root)
        if len(splits.kinds) < 2 or not search.are_splits(splits):
            continue
        if not (_are_the_classes(splits, classes) or _are_picture_folders(splits)):
            first = min(splits.named, key=lambda part: part.split.kind != "train").split.name
            raise ConfigError(
                f'{root} has the splits {splits.listed()}: pass split="{first}" for one of them, or split="all" '
                "to merge them (--split in a command)"
                + ". If they are classes, list them in classes="
                * all(_has_loose_images(part, splits) for part in splits.named)
            )


def _matching(splits: _Splits, asked: str) -> list[_Part]:
    """The parts with this very name, or it and a number. Failing that, those with any spelling of this split word."""
    parts, wanted = splits.parts + splits.others, asked.lower()
    by_name = [part for part in parts if wanted in (name := part.split.name.lower(), name.rstrip("0123456789-_ "))]
    kind = split_names.kind_of(asked)
    by_kind = [part for part in splits.parts if kind and part.split.kind == kind]
    return by_name if any(part.rank for part in by_name) else by_kind


def _with_trees(found: FoundObjects, format: str, classes: Sequence[str]) -> FoundObjects:
    """Where the splits are folders side by side, the classes are inside them."""
    search = _Search(format, is_exact=False)
    if format not in ("auto", "imagefolder", "video"):
        return found
    splits = search.splits(found.objects, found.root)
    parents = {part.parent if part.folder else None for part in splits.named}
    if len(parents) != 1 or not search.are_splits(splits) or _are_the_classes(splits, classes):
        return found
    if (parent := parents.pop()) is None or any(search.is_shard(part.key) for part in splits.named):
        return found
    if not all((splits.root + part.key).startswith(parent) for part in splits.others):
        return found
    return replace(found, trees=[f"{parent}{name}/" for name, _ in folders_in(found.objects, parent)])


def chosen(found: FoundObjects, format: str, split: str, classes: Sequence[str] = ()) -> FoundObjects:
    """Only the objects of this split. Where it is a folder, the result is as if the user had named that folder."""
    if split.lower() == ALL:
        return _with_trees(found, format, classes)
    search = _Search(format, is_exact=True)
    splits = search.splits(found.objects, found.root)
    if len(splits.kinds) < 2 and any(search.could_be_class(part, splits) for part in splits.named):
        splits = _Splits([], [], splits.others, splits.root)
    parts = _matching(splits, split) if splits.named else []
    if not any(part.rank for part in parts):
        own = split_names.of_folder(found.root.removesuffix("/").rpartition("/")[2])
        if (
            not splits.named
            and own.kind
            and (own.name.lower() == split.lower() or own.kind == split_names.kind_of(split))
        ):
            return found
        known = f'its splits are {splits.listed()}, and "all" takes everything'
        raise ConfigError(
            f"{found.description} has no split {split!r}: "
            + (known if splits.named else "it is not divided into splits such as train and val, so leave split out")
        )
    # A table's log and metadata stay, since they say which of its files count.
    has_metadata = any(search.is_shard(part.key) for part in parts)
    is_kept = np.full(len(found.objects), has_metadata)
    for keeps, some in ((False, splits.parts + splits.others), (True, parts)):
        for part in some:
            is_kept[part.rows.start : part.rows.stop] = keeps
    root, folders = found.root, found.folders
    are_folders = all(part.folder and "=" not in part.folder[len(root) :] for part in parts)
    if are_folders and len({part.parent for part in splits.parts if part.rank}) == 1:
        folders = sorted(part.folder for part in parts if part.folder)
        root = common_folder(folders[0], folders[-1])
        inside = found.objects.under(root)
        is_kept[: inside.start] = is_kept[inside.stop :] = False
    objects = found.objects.take(is_kept)
    return replace(
        found,
        description=f"the split {split} of {found.description}",
        objects=objects,
        root=root,
        folders=folders,
        named={url for url in found.named if objects.find(url)},
        split=split,
    )
