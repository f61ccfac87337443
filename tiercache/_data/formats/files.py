"""Formats in which each object is one sample."""

from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges
from tiercache._client.channel import Wanted
from tiercache._client.sinks import Slices
from tiercache._data.base import Read
from tiercache._data.columns import Columns
from tiercache._data.finding import Found
from tiercache._data.formats.base import Format, Indexing, warn_left_out
from tiercache._data.manifest import Index
from tiercache.errors import DatasetError

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_OTHER_IMAGES = (".jp2", ".j2k", ".gif", ".avif", ".heic", ".jxl", ".jfif")


class Files(Format):
    name = "files"
    loads_what_it_locates = True
    whole_field: ClassVar[str] = "data"

    @classmethod
    def index(cls, job: Indexing) -> Index:
        return Index(job.found.where())

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        return Ranges.of(indices, np.zeros_like(indices), self.manifest.objects.sizes[indices])

    def load(self, indices: Ints, read: Read) -> Columns:
        sink = Slices()
        read(Wanted(self.manifest.table, self.spans(indices)), sink)
        return {"__key__": self.keys(indices), self.whole_field: sink.result()}

    def keys(self, indices: Ints) -> list[str]:
        return self.manifest.relative_keys(indices)


def is_classed_image(key: str) -> bool:
    return "/" in key and key.lower().endswith(IMAGE_EXTENSIONS)


def _trees(found: Found, images: ObjectTable) -> list[str]:
    """The folders that hold the classes. Several prefixes are either such trees, or the classes themselves."""
    if len(found.folders) < 2:
        return [found.root]
    held = {folder: images.under(folder) for folder in sorted(set(found.folders))}
    nested = sum("/" in images.urls[row][len(folder) :] for folder, rows in held.items() for row in rows)
    are_all_held = sum(map(len, held.values())) >= len(images)
    return list(held) if are_all_held and 2 * nested > len(images) else [found.root]


def _folders_in(objects: ObjectTable, root: str) -> Iterator[tuple[str, range]]:
    """Each folder just under `root`, with its rows."""
    rows = objects.under(root)
    row = rows.start
    while row < rows.stop:
        name, nested, _ = objects.urls[row][len(root) :].partition("/")
        # The slash's successor ends the folder's keys, whatever characters those have.
        end = max(row + 1, objects.urls.search(f"{root}{name}0")) if nested else row + 1
        if nested:
            yield name, range(row, end)
        row = end


class ImageFolder(Files):
    """The first folder under the prefix is the class, and classes are numbered in sorted order."""

    name = "imagefolder"
    whole_field = "image"

    @classmethod
    def index(cls, job: Indexing) -> Index:
        found = job.found
        objects = found.where(is_classed_image)
        if not len(objects):
            raise DatasetError(
                f"{found.description} has no images in class folders, such as cat/1.jpg: "
                'name the folder above the classes, or use format="files"'
            )
        if len(objects) < len(found.objects):
            others = found.where(lambda key: "/" in key and key.lower().endswith(_OTHER_IMAGES))
            warn_left_out(others, "are images that torchvision's ImageFolder does not take", 'format="files" has them')
        numbers: dict[str, int] = {}
        labels = np.full(len(objects), -1, np.int32)
        for root in _trees(found, objects):
            for name, rows in _folders_in(objects, root):
                part = labels[rows.start : rows.stop]
                if (part < 0).any():
                    part[part < 0] = numbers.setdefault(name, len(numbers))
        objects, labels = objects.take(np.flatnonzero(labels >= 0)), labels[labels >= 0]
        classes = sorted(numbers)
        renumbered = np.argsort([numbers[name] for name in classes]).astype(np.int32)
        return Index(objects, arrays={"labels": renumbered[labels]}, meta={"classes": classes}, identity=classes)

    def load(self, indices: Ints, read: Read) -> Columns:
        return super().load(indices, read) | {"label": self.manifest.arrays["labels"][indices].astype(np.int64)}
