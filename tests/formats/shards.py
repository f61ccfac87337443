"""Compressed tar shards, and a count of how often they are inflated."""

import gzip
import os

from tests.samples import payload, tar_of
from tiercache._formats.reading import compression


def content(key, size):
    """It shrinks to about a quarter."""
    return payload(key, size // 4) * 4


def put_compressed(store, prefix, shards, samples, size=1000, extension=".tar.gz", compress=None):
    """Returns the samples in order, and the bytes stored."""
    keys = [[f"s{shard:03d}-{number:04d}" for number in range(samples)] for shard in range(shards)]
    tars = [tar_of((f"{key}.bin", content(key, size)) for key in names) for names in keys]
    stored = [compress(tar) if compress else gzip.compress(tar, 1) for tar in tars]
    store.put_many({f"{prefix}{shard:03d}{extension}": data for shard, data in enumerate(stored)})
    return [{"__key__": key, "bin": content(key, size)} for names in keys for key in names], sum(map(len, stored))


class Inflations:
    """Counts in a file, so that forked processes add to it. `before` runs ahead of each inflation."""

    def __init__(self, monkeypatch, path):
        self._path, self.before, real = path, lambda: None, compression.inflate
        path.touch()

        def inflate(*arguments):
            with open(path, "a") as file:
                file.write(f"{os.getpid()}\n")
            self.before()
            return real(*arguments)

        monkeypatch.setattr(compression, "inflate", inflate)

    def take(self):
        """How many there were since the last call."""
        count = len(self._path.read_text().split())
        self._path.write_text("")
        return count


def epoch_of(loader):
    """One pass, as samples in the order of their keys."""
    pairs = sorted(pair for batch in loader for pair in zip(batch["__key__"], batch["bin"], strict=True))
    return [{"__key__": key, "bin": data} for key, data in pairs]
