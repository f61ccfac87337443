"""torchvision's `DatasetFolder` and `ImageFolder`, over a prefix in a store or a folder."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

import tiercache
from tiercache._base.ranges import Ints, ints
from tiercache._base.urls import is_url
from tiercache._client.cache import Cache
from tiercache._client.wanted import Read
from tiercache._datasets.base import checked_indices
from tiercache._formats import split_names
from tiercache._formats.base import warn_left_out
from tiercache._formats.files import IMAGE_EXTENSIONS, OTHER_IMAGE_EXTENSIONS
from tiercache.errors import ConfigError, DatasetError
from tiercache_adapters.torch._folder_files import FolderFiles, SampleTable
from tiercache_adapters.torch._folder_paths import CachedLoader, FileFilter, empty_folders, load_rgb

Root = str | os.PathLike[str]
Extensions = str | Sequence[str] | None
Predicate = Callable[[str], Any]


class NoSamplesError(DatasetError, FileNotFoundError):
    """A folder has no valid file. It is a FileNotFoundError too, as torchvision raises."""


def _find_samples(
    files: FolderFiles,
    class_to_idx: Mapping[str, Any],
    extensions: Extensions,
    is_valid_file: Predicate | None,
    allow_empty: bool,
) -> SampleTable:
    if not class_to_idx:
        raise ConfigError("class_to_idx has no class, so there are no samples: check what find_classes returns")
    if (extensions is None) == (is_valid_file is None):
        raise ConfigError("pass one of extensions and is_valid_file, and not both")
    endings = (extensions,) if isinstance(extensions, str) else tuple(extensions or ())
    file_filter, empty = is_valid_file and FileFilter(files, is_valid_file), set(class_to_idx)
    other_images = [ints([])]

    def valid_parts() -> Iterator[tuple[Ints, Any]]:
        for name, candidates in files.candidates(class_to_idx):
            is_valid = file_filter(candidates) if file_filter else files.have_endings(candidates, endings)
            if endings == IMAGE_EXTENSIONS and not is_valid.all():
                other_images.append(candidates[files.have_endings(candidates, OTHER_IMAGE_EXTENSIONS)])
            if is_valid.any():
                empty.discard(name)
                yield candidates[is_valid], class_to_idx[name]

    table = SampleTable.of(valid_parts())
    if not len(table) and file_filter and file_filter.accepts_copies():
        table = SampleTable.of(valid_parts())
    left_out = files.data.manifest.objects.take(np.sort(np.concatenate(other_images)))
    warn_left_out(left_out, "are images that torchvision's ImageFolder does not take", "is_valid_file= can take them")
    if empty and not allow_empty and files.is_folder:
        wanted = f"that ends in {', '.join(endings)}" if endings else "that is_valid_file accepts"
        raise NoSamplesError(
            f"found no valid file for the classes {', '.join(sorted(empty))} in {files.prefix}: add one {wanted}, "
            "pass allow_empty=True, or leave those classes out in find_classes"
        )
    return table


class _Found:
    """The samples that were found, as a table, and as torchvision's lists once those are asked for."""

    def __init__(self, files: FolderFiles, table: SampleTable) -> None:
        self.files, self.table = files, table

    def __getstate__(self) -> dict[str, Any]:
        """Lists that are unedited are left out, to be made again."""
        unedited = _Found(self.files, self.table)
        lists = {name: vars(self)[name] for name in ("samples", "targets") if name in vars(self)}
        edited = {name: value for name, value in lists.items() if not _is_equal(value, getattr(unedited, name))}
        return {"files": self.files, "table": self.table} | edited

    @cached_property
    def targets(self) -> list[Any]:
        return self.table.at(np.arange(len(self.table)))[1]

    @cached_property
    def samples(self) -> list[tuple[str, Any]]:
        rows, labels = self.table.at(np.arange(len(self.table)))
        return list(zip(self.files.paths(rows), labels, strict=True))

    @cached_property
    def dataset(self) -> tiercache.Dataset:
        return self.files.dataset(self.table.rows())


def _is_equal(values: list[Any], found: list[Any]) -> bool:
    """A label that was replaced by an array or a float differs, even where it compares equal."""
    with contextlib.suppress(ValueError, RuntimeError):
        return values == found and repr(values) == repr(found)
    return False


class DatasetFolder(Dataset[tuple[Any, Any]]):
    """Gives `(sample, label)` for each file in the class folders under `root`, as torchvision's class does.

    Args:
        root: A prefix in a store, a local folder or a manifest.
        loader: Makes a sample from a file's path. In a store that is a temporary copy, whose `url` names the object.
        extensions, is_valid_file: Give one: the endings of the files to use, or a function that accepts their paths.
        transform, target_transform: Functions that change the sample, and the label.
        allow_empty: Accept a class folder with no valid file.
    """

    _LAZY_LISTS: Mapping[str, str] = {"samples": "samples", "targets": "targets"}

    samples: list[tuple[Any, Any]]
    targets: list[Any]

    def __init__(
        self,
        root: Root,
        loader: Callable[[str], Any],
        extensions: Extensions = None,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        is_valid_file: Predicate | None = None,
        allow_empty: bool = False,
    ) -> None:
        self.root = os.path.expanduser(root) if isinstance(root, str) else root
        self.transform, self.target_transform, self.extensions = transform, target_transform, extensions
        self._files = files = FolderFiles(self.root)
        self._plan: tuple[list[Any], tiercache.Dataset | None, Ints] | None = None
        self.loader = loader
        self.classes, self.class_to_idx = self._found_classes()
        options: dict[str, Any] = {"extensions": extensions, "is_valid_file": is_valid_file, "allow_empty": allow_empty}
        if self.make_dataset is DatasetFolder.make_dataset:
            self._found = _Found(files, _find_samples(files, self.class_to_idx, **options))
        else:
            self._found = _Found(files, SampleTable.of([]))
            self._found.samples = self.make_dataset(self.root, class_to_idx=self.class_to_idx, **options)
            self._found.targets = [sample[1] for sample in self._found.samples]

    def _found_classes(self) -> tuple[list[str], dict[str, Any]]:
        try:
            found = self.find_classes(self.root)
            if found[1] or self._files.is_local:
                return found
        except FileNotFoundError as error:
            if self._files.is_local or error.errno is None:
                raise
        with empty_folders(self._files.folders) as directory:  # an override has taken the URL for a path
            return self.find_classes(directory)

    def find_classes(self, directory: Root) -> tuple[list[str], dict[str, Any]]:
        """Return the sorted names of the folders in `directory`, and each name's label. A subclass may override it."""
        if directory == self.root or not os.path.isdir(directory):
            files = self._files if directory == self.root else FolderFiles(directory)
            classes = list(files.folders)
        else:
            classes = sorted(entry.name for entry in os.scandir(directory) if entry.is_dir())
        if not classes:
            raise NoSamplesError(f"{directory} has no class folders, such as cat/1.jpg: name the folder above them")
        splits = [split_names.of_folder(name) for name in classes]
        are_splits = len({split.kind for split in splits}) > 1 and all(split.kind for split in splits)
        if are_splits and type(self).find_classes is DatasetFolder.find_classes:
            raise DatasetError(
                f"the folders of {directory} are the splits {', '.join(classes)}, and not classes: "
                f"open one of them, such as {os.path.join(str(directory), classes[0])}"
            )
        return classes, {name: label for label, name in enumerate(classes)}

    @staticmethod
    def make_dataset(
        directory: Root,
        class_to_idx: Mapping[str, Any],
        extensions: Extensions = None,
        is_valid_file: Predicate | None = None,
        allow_empty: bool = False,
    ) -> list[tuple[Any, Any]]:
        """Return the path and label of each valid file under `directory`. A subclass may override it."""
        files = FolderFiles(directory)
        return _Found(files, _find_samples(files, class_to_idx, extensions, is_valid_file, allow_empty)).samples

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Make a list when it is first used. One that the user assigns is an ordinary attribute, and hides it."""
            if name not in self._LAZY_LISTS:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return getattr(self._found, self._LAZY_LISTS[name])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plan": None}

    def __repr__(self) -> str:
        return f"<tiercache {type(self).__name__} of {len(self):,} samples in {self.root}>"

    @property
    def loader(self) -> Callable[[Any], Any]:
        """The function that loads a path of `samples`. Where those are URLs, it wraps the one that was given."""
        is_direct = self._loader is not load_rgb and not is_url(self._files.prefix)
        return self._loader if is_direct else CachedLoader(self._loader, self._files)

    @loader.setter
    def loader(self, function: Callable[[Any], Any]) -> None:
        self._loader = function.function if isinstance(function, CachedLoader) else function

    def _listed_samples(self) -> Sequence[Any] | None:
        """Return `samples` if the user has had it, and so may have edited it."""
        try:
            samples: Sequence[Any] | None = object.__getattribute__(self, "samples")
        except AttributeError:
            samples = vars(self._found).get("samples")
        return samples

    def __len__(self) -> int:
        samples = self._listed_samples()
        return len(self._found.table if samples is None else samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return next(self._samples_at([operator.index(index)]))

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """Return several samples, whose files are read in one round trip."""
        if type(self).__getitem__ is not DatasetFolder.__getitem__:  # a subclass has its own idea of a sample
            return [self[index] for index in indices]
        return list(self._samples_at(indices))

    def _samples_at(self, indices: Sequence[int]) -> Iterator[tuple[Any, Any]]:
        if (samples := self._listed_samples()) is None:
            rows, labels = self._found.table.at(checked_indices(indices, len(self)))
            paths = self._files.paths(rows)
        else:
            pairs = [samples[index] for index in indices]
            paths, labels = [path for path, _ in pairs], [label for _, label in pairs]
            rows = self._files.rows_of(paths)
        loader = CachedLoader(self._loader, self._files)
        for path, content, label in zip(paths, loader.contents(paths, rows), labels, strict=True):
            with loader.loaded(path, content) as sample:
                if self.transform is not None:
                    sample = self.transform(sample)
            yield sample, label if self.target_transform is None else self.target_transform(label)

    def _planned(self) -> tuple[tiercache.Dataset | None, Ints]:
        """Return the dataset of the present samples' files, unless some are from elsewhere, and their rows."""
        if (samples := self._listed_samples()) is None:
            return self._found.dataset, self._found.table.rows()
        paths = [sample[0] for sample in samples]
        if self._plan is None or self._plan[0] != paths:
            rows = self._files.rows_of(paths)
            self._plan = paths, self._files.dataset(rows) if (rows >= 0).all() else None, rows
        return self._plan[1:]

    # Loaders and samplers look for these by name, in `tiercache._loader`.

    @property
    def _tiercache_dataset(self) -> tiercache.Dataset | None:
        return self._found.dataset if self._listed_samples() is None else self._planned()[0]

    @property
    def _tiercache_reads(self) -> tuple[Callable[[int], list[Read]], Cache]:
        def reads(index: int) -> list[Read]:
            path = self.samples[index][0]
            return [(path, 0, None)] if isinstance(path, str) and is_url(path) else []

        return reads, self._files.data.cache

    @property
    def _tiercache_is_reordered(self) -> bool:
        return not self._files.is_key_order(self._planned()[1])

    @property
    def _tiercache_in_key_order(self) -> tuple[str, Ints] | None:
        """The fingerprint of the same files in the order of their keys, and the index here of each of those."""
        data, rows = self._planned()
        return None if data is None else (self._files.dataset(np.sort(rows)).fingerprint, rows.argsort(kind="stable"))


class ImageFolder(DatasetFolder):
    """A `tiercache_adapters.torch.DatasetFolder` of images, in place of torchvision's `ImageFolder`.

    By default `transform` gets an RGB Pillow image. `url` is another name for `root`.
    """

    _LAZY_LISTS: Mapping[str, str] = {**DatasetFolder._LAZY_LISTS, "imgs": "samples"}

    imgs: list[tuple[Any, Any]]

    def __init__(
        self,
        root: Root | None = None,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        loader: Callable[[str], Any] = load_rgb,
        is_valid_file: Predicate | None = None,
        allow_empty: bool = False,
        *,
        url: Root | None = None,
    ) -> None:
        root = url if root is None else root
        if root is None:
            raise ConfigError("ImageFolder needs a root, such as s3://bucket/train/")
        extensions = IMAGE_EXTENSIONS if is_valid_file is None else None
        super().__init__(root, loader, extensions, transform, target_transform, is_valid_file, allow_empty)
