"""Formats in which each object is one sample."""

import reprlib
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from tiercache._base.clutter import is_clutter
from tiercache._base.columns import Columns
from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges
from tiercache._client.finding import FoundObjects, folders_in
from tiercache._formats.base import Format, Indexing, warn_left_out
from tiercache._formats.located import Read
from tiercache._formats.manifest import Index
from tiercache.errors import ConfigError, DatasetError

IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
OTHER_IMAGE_EXTENSIONS = (".jp2", ".j2k", ".gif", ".avif", ".heic", ".jxl", ".jfif")
_NO_CLASSES = (
    'has no images in class folders, such as cat/1.jpg: name the folder above the classes, or use format="files"'
)


class Files(Format):
    name = "files"
    loads_what_it_locates = True
    whole_field = "data"

    @classmethod
    def index(cls, job: Indexing) -> Index:
        return Index(job.found.where())

    def spans(self, indices: Ints, exact: bool = True) -> Ranges:
        return self.manifest.objects.whole(indices)


def is_classed_image(key: str) -> bool:
    return "/" in key and key.lower().endswith(IMAGE_EXTENSIONS)


def trees_of(found: FoundObjects, images: ObjectTable) -> list[str]:
    """The folders that hold the classes. Several prefixes are either such trees, or the classes themselves."""
    if found.trees or len(found.folders) < 2:
        return found.trees or [found.root]
    held = {folder: images.under(folder) for folder in sorted(set(found.folders))}
    nested = sum("/" in images.urls[row][len(folder) :] for folder, rows in held.items() for row in rows)
    are_all_held = sum(map(len, held.values())) >= len(images)
    return list(held) if are_all_held and 2 * nested > len(images) else [found.root]


def empty_classes(found: FoundObjects, tree: str, classes: Container[str]) -> list[str]:
    """The folders in `tree`, other than `classes`, that are empty or hold only placeholders or unreadable images.

    A folder of other files, such as `annotations/`, is no class, and neither is a hidden one.
    """
    objects = found.objects

    def is_placeholder(row: int) -> bool:
        key = objects.urls[row][len(tree) :]
        is_mark = is_clutter(key) or key.rpartition("/")[2].startswith(".") or not objects.sizes[row]
        return key.lower().endswith(OTHER_IMAGE_EXTENSIONS) or (is_mark and not key.endswith(".tiercache"))

    names = (name for name in found.subfolders(tree) if name not in classes and not name.startswith((".", "_", "@")))
    return [name for name in names if all(map(is_placeholder, objects.under(f"{tree}{name}/")))]


def _checked_classes(classes: Any) -> list[str]:
    if isinstance(classes, Mapping) and set(classes.values()) == set(range(len(classes))):  # a `class_to_idx`
        classes = sorted(classes, key=classes.__getitem__)
    is_list = isinstance(classes, Sequence | np.ndarray) and not isinstance(classes, str)
    if not is_list or not len(classes) or not all(isinstance(name, str) for name in classes):
        raise ConfigError(
            f"classes cannot be {reprlib.repr(classes)}: pass the folders' names in the order of their labels, "
            "such as the training set's .classes"
        )
    if repeated := [name for name, count in Counter(classes).items() if count > 1]:
        raise ConfigError(f"classes has {repeated[0]!r} more than once: give each class folder one number")
    return list(map(str, classes))


def _classed(job: Indexing, objects: ObjectTable) -> Index:
    """Return the index of those objects that are in class folders, with their labels."""
    found = job.found
    numbers: dict[str, int] = {}
    labels, trees = np.full(len(objects), -1, np.int32), trees_of(found, objects)
    trees = [root for root in trees if objects.under(root)]
    for root in trees:
        if found.trees and not any(folders_in(objects, root)):
            raise DatasetError(f"{root} {_NO_CLASSES}")
        for name, rows in folders_in(objects, root):
            part = labels[rows.start : rows.stop]
            if (part < 0).any():
                part[part < 0] = numbers.setdefault(name, len(numbers))
    objects, labels = objects.take(labels >= 0), labels[labels >= 0]
    classes = job.options.get("classes")
    classes = classes or sorted({*numbers, *(name for root in trees for name in empty_classes(found, root, numbers))})
    places = {name: label for label, name in enumerate(classes)}
    if unknown := sorted(numbers.keys() - places.keys()):
        raise ConfigError(
            f"{found.description} has class folders that are not in classes, {reprlib.repr(unknown)}: "
            "add them to classes, or name only the folders that you want"
        )
    renumbered = np.array([places[name] for name in numbers], np.int32)
    in_use = classes[: renumbered.max(initial=-1) + 1]  # later classes change no label, so a loader's state fits
    return Index(objects, arrays={"labels": renumbered[labels]}, meta={"classes": classes}, identity=in_use)


def classed_if_all_are(job: Indexing, objects: ObjectTable) -> Index | None:
    """Return the objects' labels if all are in class folders. One folder alone is no class, unless it is listed."""
    trees = trees_of(job.found, objects)
    count = sum(len(rows) for tree in trees for _, rows in folders_in(objects, tree))
    if count and count >= len(objects):
        index = _classed(job, objects)
        return index if "classes" in job.options or len(index.meta["classes"]) > 1 else None
    if "classes" in job.options:
        raise ConfigError(f"{job.found.description} has files in no class folder: move them, or leave classes out")
    return None


class ImageFolderFormat(Files):
    """The first folder under the prefix is the class. Labels follow sorted order, or that of `classes`."""

    name = "imagefolder"
    whole_field = "image"

    @classmethod
    def checked_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        return {name: _checked_classes(classes) for name, classes in options.items()}

    @classmethod
    def index(cls, job: Indexing) -> Index:
        found = job.found
        objects = found.where(is_classed_image)
        if not len(objects):
            raise DatasetError(f"{found.description} {_NO_CLASSES}")
        if len(objects) < len(found.objects):
            others = found.where(lambda key: "/" in key and key.lower().endswith(OTHER_IMAGE_EXTENSIONS))
            warn_left_out(others, "are images that torchvision's ImageFolder does not take", 'format="files" has them')
        return _classed(job, objects)

    def load(self, indices: Ints, read: Read) -> Columns:
        return super().load(indices, read) | {"label": self.manifest.arrays["labels"][indices].astype(np.int64)}
