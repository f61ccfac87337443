"""The data, in each contender's format: made once, kept in the data directory, and served by the store."""

import contextlib
import functools
import mmap
import os
import shutil
import time
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import MIB, Bench
from benchmarks.peers.job import PIECE_BYTES, WINDOW, mark

# What a peer's own writer makes: its module in `loaders`, and the original.
_CONVERTED = {
    "mds": ("mosaic", "jpegs"),
    "mds-tokens": ("mosaic", "tokens"),
    "litdata-dicts": ("lit", "jpegs"),
    "litdata-tuples": ("lit", "jpegs"),
    "litdata-tokens": ("lit", "tokens"),
    "energon": ("energon", "shards"),
}


def _files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def read_pages(directory):
    """Brings the files into the page cache."""
    with open(os.devnull, "wb") as nowhere:
        for path in _files(directory):
            with path.open("rb") as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                    pass


def drop_pages(directory):
    """Takes these files, and no others, out of the page cache."""
    for path in _files(directory):
        with path.open("rb") as file:
            # A dirty page would stay. The kernel has written older files by itself, and each sync waits for the device.
            if time.time() - os.fstat(file.fileno()).st_mtime < 120:
                os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def back_memory(size):
    """Uses and frees memory. A virtual machine's host takes idle pages back, and the next to touch them pays dearly.

    Without this, a run would be faster or slower by how lately the one before it had freed its own.
    """
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1


class Stage(Bench):
    """A bench that makes only what is asked for, at `scale` times the usual size."""

    def __init__(self, directory, store, scale=1):
        self.directory, self.store, self.scale = Path(directory).resolve(), store, scale
        self.kept = self.directory / "peers"
        self.kept.mkdir(parents=True, exist_ok=True)
        self._served, self._marks = {}, {}

    def serve(self, source, host_of):
        """The data set's URL and its local directory. `host_of(module)` gives a host for any conversion."""
        if source not in self._served:
            directory = self._converted(source, host_of) if source in _CONVERTED else self._original(source)
            self._served[source] = f"s3://bench/{source}/", directory
            self.store.mount(*self._served[source])
        return self._served[source]

    @functools.cached_property
    def jpegs(self):
        return data.jpegs(self.directory / "jpegs", round(6000 * self.scale))

    def _original(self, source):
        directory = self.directory / source
        if source == "shards":
            data.shards(directory, self.jpegs, round(500 * self.scale))
        elif source == "tokens":
            data.tokens(directory, round(512 * self.scale) * MIB)
        elif source == "photographs":
            data.large_jpegs(directory, round(1280 * self.scale))
        elif source == "one-file":
            data.tokens(directory, round(512 * self.scale) * PIECE_BYTES, files=1)
        else:
            # LitData writes an index among loose files, so "raw-jpegs" serves them under a prefix of its own.
            directory = self.jpegs
        return directory

    def _converted(self, source, host_of):
        module, original = _CONVERTED[source]
        directory, stamp = self.directory / source, self.directory / f".{source}.complete"
        original = self._original(original)
        files = _files(original)
        recipe = f"{len(files)} {sum(path.stat().st_size for path in files)}"
        if not (stamp.exists() and stamp.read_text() == recipe and directory.exists()):
            stamp.unlink(missing_ok=True)
            shutil.rmtree(directory, ignore_errors=True)
            host = host_of(module)
            host.begin()
            host.ask("write", source, directory, original, max(1, round(64 * self.scale)) * MIB)
            host.end()
            stamp.write_text(recipe)
        return directory

    def marks(self, samples):
        """The mark of each true sample, from the original files."""
        if samples not in self._marks:
            if samples == "windows":
                files = (np.memmap(path, np.uint8, "r") for path in _files(self._original("tokens")))
                pieces = (row.tobytes() for file in files for row in np.asarray(file).reshape(-1, 2 * WINDOW))
            elif samples == "pieces":
                file = np.memmap(_files(self._original("one-file"))[0], np.uint8, "r")
                pieces = (row.tobytes() for row in file.reshape(-1, PIECE_BYTES))
            else:
                pieces = (
                    path.read_bytes()
                    for path in _files(self._original("photographs" if samples == "centres" else "jpegs"))
                )
            self._marks[samples] = [mark(piece) for piece in pieces]
        return self._marks[samples]
