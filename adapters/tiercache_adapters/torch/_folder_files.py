"""The files under a `DatasetFolder`'s root, and which of them are its samples. It keeps no object for each file."""

import bisect
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.clutter import is_clutter
from tiercache._base.ranges import Flags, Ints, expand, ints, starts_of
from tiercache._base.urls import as_url, is_url
from tiercache._client.cache import Cache
from tiercache._client.finding import folders_in, local_path
from tiercache._datasets.base import Dataset, Selection
from tiercache._datasets.locating import locate
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import Stored
from tiercache._formats import manifest
from tiercache._formats.files import is_classed_image
from tiercache._order.layout import Layout
from tiercache.errors import ConfigError

_BLOCK_FILES = 16384
_SEARCHES_PER_SCAN = 50
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)


@dataclass(frozen=True)
class SampleTable:
    """Samples as stretches of consecutive files that have one label. `starts` has each stretch's first sample."""

    starts: Ints
    first_rows: Ints
    labels: list[Any]

    @classmethod
    def of(cls, parts: Iterable[tuple[Ints, Any]]) -> "SampleTable":
        """Each part is some files' rows, and their label."""
        counts, first_rows, labels = [ints([])], [ints([])], []
        for rows, label in parts:
            firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
            counts.append(np.diff(firsts, append=len(rows)))
            first_rows.append(rows[firsts])
            labels += [label] * len(firsts)
        return cls(starts_of(np.concatenate(counts)), np.concatenate(first_rows), labels)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def at(self, indices: Ints) -> tuple[Ints, list[Any]]:
        """Return these samples' rows and labels."""
        stretches = self.starts.searchsorted(indices, "right") - 1
        rows = self.first_rows[stretches] + indices - self.starts[stretches]
        return rows, [self.labels[stretch] for stretch in stretches.tolist()]

    def rows(self) -> Ints:
        stretches, places = expand(np.diff(self.starts))
        rows: Ints = self.first_rows[stretches] + places
        return rows


class _FolderSelection(Selection):
    """Some files, with the fingerprint and the order that the `imagefolder` format gives the same files."""

    def __init__(self, base: Stored, rows: Ints, classes: list[str]) -> None:
        super().__init__(base, rows)
        objects, self._classes = base.manifest.objects, classes
        self._size_bytes = int(objects.sizes[rows].sum())
        self.fingerprint = manifest.digest("imagefolder", objects.digests[rows], None, classes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _FolderSelection, (self.base, self.indices, self._classes)

    def _selected(self, indices: Ints) -> Dataset:
        return Selection(self, indices)

    def layout(self, whole_objects: bool) -> Layout:
        return Layout.of_singles(len(self), self._size_bytes)


class FolderFiles:
    """The files of a folder or prefix, numbered by row in the order of their keys.

    A root that is a manifest, a pattern or a list is opened as an `imagefolder`, and keeps that format's classes
    and order. A file's path is `prefix` and then its key.
    """

    def __init__(self, root: Any) -> None:
        cache, request = Cache({}), OpenRequest.of(root, "files", "raise", {"split": "all"})
        found = locate(cache, request)
        folder = request.urls[0].removesuffix("/") + "/"
        self._chosen: Dataset | None = None
        if not isinstance(found, ArrayFile) and len(request.urls) == 1 and found.folders == [folder]:
            data = open_dataset(cache, request, found)
            self.folders = [name for name in found.subfolders(folder) if not is_clutter(f"{name}/")]
            self.prefix = os.path.join(os.path.expanduser(root), "")
        else:
            self._chosen = open_dataset(cache, OpenRequest.of(root, "imagefolder", "raise", {}), found)
            data = self._chosen.base if isinstance(self._chosen, Selection) else self._chosen
        if not isinstance(data, Stored) or (self._chosen is not None and data.format.name != "imagefolder"):
            raise ConfigError(f"{root} is not one image folder: open each of its parts, and use a ConcatDataset")
        self.data, self.root_url = data, data.manifest.root
        if self._chosen is not None:
            self.folders, self.prefix = data.classes, local_path(self.root_url) or self.root_url

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_signed_rows"}

    @property
    def is_folder(self) -> bool:
        return self._chosen is None

    @property
    def is_local(self) -> bool:
        return local_path(self.root_url) is not None

    def paths(self, rows: Ints) -> list[str]:
        prefix = self.prefix
        return [prefix + key for key in self.data.keys_at(rows)]

    def read(self, rows: Ints) -> list[bytes]:
        """Return the files' bytes, in one round trip."""
        return list(self.data.load(rows, self.data.read_now)[self.data.whole_field or ""]) if len(rows) else []

    def have_endings(self, rows: Ints, endings: tuple[str, ...]) -> Flags:
        """Return whether each file's name, in lower case, has one of these endings."""
        if self.data.manifest.is_signed or not all(ending and ending.isascii() for ending in endings):
            return np.array([key.lower().endswith(endings) for key in self.data.keys_at(rows)], bool)
        text, starts = self._url_arrays
        width = max(map(len, endings), default=1)
        tails = _LOWER_CASE[text.take(starts[rows + 1, None] - np.arange(width, 0, -1), mode="clip")]
        distinct, kinds = np.unique(tails.view(f"S{width}").ravel(), return_inverse=True)
        wanted = tuple(ending.encode() for ending in endings)
        return np.array([tail.endswith(wanted) for tail in distinct.tolist()], bool)[kinds]

    @property
    def _url_arrays(self) -> tuple[NDArray[np.uint8], Ints]:
        """The URLs' bytes, and where each starts. Decoding them all would take a second for each million."""
        arrays = self.data.manifest.arrays
        return arrays["urls.text"], arrays["urls.starts"]

    def rows_of(self, paths: Sequence[Any]) -> Ints:
        """Return each path's row, or -1 where it is none of these files."""
        keys = list(map(self._key_of, paths))
        if self.data.manifest.is_signed or _SEARCHES_PER_SCAN * len(keys) > len(self.data) + _BLOCK_FILES:
            rows = self._signed_rows if self.data.manifest.is_signed else self._rows_by_key()
            return ints([rows.get(key, -1) for key in keys])
        return ints([-1 if key is None else self._search(self.root_url + key) for key in keys])

    def _key_of(self, path: Any) -> str | None:
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(path, str):
            return None
        if path.startswith(self.prefix):
            return path[len(self.prefix) :]
        url = as_url(path) if self.is_local or is_url(path) else ""
        return url[len(self.root_url) :] if url.startswith(self.root_url) else None

    def _search(self, url: str) -> int:
        urls = self.data.manifest.objects.urls
        row = urls.search(url)
        return row if row < len(urls) and urls[row] == url else -1

    def _rows_by_key(self) -> dict[str | None, int]:
        return {key: row for row, key in enumerate(self.data.keys)}

    @cached_property
    def _signed_rows(self) -> dict[str | None, int]:
        """Each key's row. A key leaves its URL's signature out, so signed URLs cannot be searched for it."""
        return self._rows_by_key()

    def candidates(self, classes: Iterable[str]) -> Iterator[tuple[str, Ints]]:
        """Yield the rows of these classes' files in torchvision's order, a block at a time, each with its class.

        That order is by class, then by folder, and then by name. The order of keys differs from it: `a-b/` comes
        before `a/`, and `a/sub/1.jpg` before `a/z.jpg`.
        """
        if self._chosen is not None:
            yield from self._labelled(set(classes))
            return
        stretches = sorted(self._stretches())
        folders = [folder for folder, *_ in stretches]
        for name in sorted(classes):
            own = slice(bisect.bisect_left(folders, name), bisect.bisect_right(folders, name))
            nested = slice(bisect.bisect_left(folders, name + "/"), bisect.bisect_left(folders, name + "0"))
            yield from ((name, np.arange(first, end)) for _, first, end in stretches[own] + stretches[nested])

    def _stretches(self) -> Iterator[tuple[str, int, int]]:
        """Yield each stretch of files that are directly in one folder: the folder, its first row and its end."""
        text, starts = self._url_arrays
        flat_slashes = self.root_url.count("/") + 1
        for name, rows in folders_in(self.data.manifest.objects, self.root_url):
            for first in rows[::_BLOCK_FILES]:
                end = min(first + _BLOCK_FILES, rows.stop)
                if np.count_nonzero(text[starts[first] : starts[end]] == ord("/")) == flat_slashes * (end - first):
                    yield name, first, end
                    continue
                for folder, keys in itertools.groupby(key.rpartition("/")[0] for key in self.data.keys[first:end]):
                    yield folder, first, (first := first + sum(1 for _ in keys))

    def _labelled(self, classes: set[str]) -> Iterator[tuple[str, Ints]]:
        rows = self._chosen.indices if isinstance(self._chosen, Selection) else np.arange(len(self.data))
        labels = self.data.manifest.arrays["labels"]
        for part in np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1):
            if len(part) and (name := self.folders[labels[part[0]]]) in classes:
                yield name, part

    def dataset(self, rows: Ints) -> Dataset:
        """Return the dataset of these files, in this order, which loaders and samplers plan with."""
        if self._chosen is not None:
            return self.data if np.array_equal(rows, np.arange(len(self.data))) else self.data.select(rows)
        objects, is_used = self.data.manifest.objects, np.zeros(len(self.data), bool)
        is_used[rows] = True
        spans = {name: objects.under(f"{self.root_url}{name}/") for name in self.folders}
        classes = [name for name, span in spans.items() if is_used[span.start : span.stop].any()]
        return _FolderSelection(self.data, rows, classes)

    def is_key_order(self, rows: Ints) -> bool:
        """Return whether these are all of the images, in the order that tiercache 0.1.0's `ImageFolder` had."""
        if isinstance(self._chosen, Selection):
            return np.array_equal(rows, self._chosen.indices)
        return len(rows) == self._image_count and bool((np.diff(rows) > 0).all())

    @cached_property
    def _image_count(self) -> int:
        return sum(map(is_classed_image, self.data.keys))
