"""What a user's `loader`, `is_valid_file` and `find_classes` are given, where they expect a path on this machine."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from tiercache._base.ranges import Flags, Ints
from tiercache._base.sample_errors import MisfitError
from tiercache._base.urls import is_url, split_url, without_query
from tiercache._client.finding import local_path
from tiercache._decoders.images import depth, files
from tiercache._decoders.images.failures import failure
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters.torch._folder_files import FolderFiles

_NAME_BYTES = 255
_PROBED_FILES = 16
_COPIED_TOGETHER = 64


class UnreadableImageError(SampleError, UnidentifiedImageError):
    """A file is no image. It is Pillow's error too, which code that was written for torchvision catches."""


class UnsupportedImageError(UnreadableImageError, MisfitError):
    """The image is sound, but of a kind or a range that the default loader does not read."""


class LocalCopy(str):
    """The path of a temporary copy of the object at `url`."""

    url: str


def _in_store(path: Any) -> bool:
    return isinstance(path, str) and is_url(path) and local_path(path) is None


def _on_disk(path: Any) -> Any:
    return (isinstance(path, str) and local_path(path)) or path


def _safe_name(name: str) -> str:
    return "_" if name in ("", ".", "..") else os.fsdecode(os.fsencode(name.replace("\0", "_"))[-_NAME_BYTES:])


@contextlib.contextmanager
def _local_copy(url: str, content: bytes) -> Iterator[LocalCopy]:
    """The copy has the object's name, in a folder named like the object's, since loaders go by both."""
    with tempfile.TemporaryDirectory(prefix="tiercache-") as folder:
        path = LocalCopy(os.path.join(folder, *map(_safe_name, split_url(without_query(url))[1].split("/")[-2:])))
        path.url = url
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(content)
        yield path


@contextlib.contextmanager
def empty_folders(names: Iterable[str]) -> Iterator[str]:
    """Give a temporary directory that has an empty folder of each name."""
    with tempfile.TemporaryDirectory(prefix="tiercache-") as directory:
        for name in names:
            os.makedirs(os.path.join(directory, _safe_name(name)), exist_ok=True)
        yield directory


def load_rgb(path: Any, content: bytes | None = None) -> Image.Image:
    """Return the RGB image in a file, or in `content` where that has been read. It is `ImageFolder`'s `loader`."""
    if content is None:
        with open(path, "rb") as file:
            content = file.read()
    try:
        depth.check_planes(image := files.opened(content))
        return depth.eight_bits(image).convert("RGB")
    except (MemoryError, ConfigError):
        raise
    except Exception as error:  # each of Pillow's readers fails in its own way
        cause = error if isinstance(error, SampleError) else failure(content, error)
        kind = UnsupportedImageError if isinstance(cause, MisfitError) else UnreadableImageError
        raise kind(f"cannot decode the image {path}: {cause}") from error


@dataclass(frozen=True, eq=False)
class CachedLoader:
    """A `loader` that takes the paths in `samples`, which may be URLs, and reads through the cache."""

    function: Callable[..., Any]
    files: FolderFiles = field(repr=False)

    def __eq__(self, other: object) -> bool:
        return self.function == (other.function if isinstance(other, CachedLoader) else other)

    def __hash__(self) -> int:
        return hash(self.function)

    def __call__(self, path: Any) -> Any:
        (content,) = self.contents([path], self.files.rows_of([path]))
        with self.loaded(path, content) as sample:
            return sample

    def contents(self, paths: list[Any], rows: Ints) -> list[bytes | None]:
        """Read what `loaded` needs for these paths: nothing where the function will open the file itself."""
        is_listed = (rows >= 0) & (self.function is load_rgb or not self.files.is_local)
        if is_listed.all():
            return [*self.files.read(rows)]
        listed = iter(self.files.read(rows[is_listed]))
        urls = [path for path, row in zip(paths, rows.tolist(), strict=True) if row < 0 and _in_store(path)]
        others = dict(zip(urls, self.files.data.cache.read_many((url, 0, None) for url in urls), strict=True))
        return [
            next(listed) if has_row else others[path] if _in_store(path) else None
            for path, has_row in zip(paths, is_listed.tolist(), strict=True)
        ]

    @contextlib.contextmanager
    def loaded(self, path: Any, content: bytes | None) -> Iterator[Any]:
        """Give the function's result. A copy that it was given lasts until the block ends."""
        if content is None:
            yield self.function(_on_disk(path))
        elif self.function is load_rgb:
            yield load_rgb(path, content)
        else:
            with _local_copy(path, content) as copy:
                yield self.function(copy)


class FileFilter:
    """Asks `is_valid_file` about files. In a store it gets their URLs, unless it proves to need their contents."""

    def __init__(self, files: FolderFiles, is_valid_file: Callable[[str], Any]) -> None:
        self._files, self._is_valid_file = files, is_valid_file
        self._needs_copies = False

    def __call__(self, rows: Ints) -> Flags:
        if not self._needs_copies:
            try:
                return np.array([bool(self._is_valid_file(_on_disk(path))) for path in self._files.paths(rows)], bool)
            except FileNotFoundError:
                if self._files.is_local:
                    raise
                self._needs_copies = True
        answers = []
        for first in range(0, len(rows), _COPIED_TOGETHER):
            part = rows[first : first + _COPIED_TOGETHER]
            for url, content in zip(self._files.paths(part), self._files.read(part), strict=True):
                with _local_copy(url, content) as copy:
                    answers.append(bool(self._is_valid_file(copy)))
        return np.array(answers, bool)

    def accepts_copies(self) -> bool:
        """After it has refused every URL, as one that catches its own errors does, try it on a few copies."""
        count = len(self._files.data)
        if self._files.is_local or self._needs_copies:
            return False
        self._needs_copies = True
        return bool(self(np.linspace(0, count - 1, min(_PROBED_FILES, count)).astype(np.int64)).any())
