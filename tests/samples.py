"""Small data whose contents follow from their names, so that any wrong byte shows."""

import hashlib
import io
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image


def payload(name, size):
    return hashlib.shake_128(str(name).encode()).digest(size)


def tar_of(members, format=tarfile.USTAR_FORMAT):
    """A tar of `(name, bytes)` pairs."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def image_of(seed, size=(48, 40), format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(file, format)
    return file.getvalue()


def put_files(store, prefix, count, size=1000):
    """Returns each relative key's bytes, which are `payload(key, size)`."""
    files = {f"{number:05d}.dat": payload(f"{number:05d}.dat", size) for number in range(count)}
    store.put_many({prefix + key: data for key, data in files.items()})
    return files


def put_shards(store, prefix, counts, size=1000):
    """Shards of so many samples. Each has `bin`, which is `payload(key, size)`, and `cls`. Returns the keys."""
    keys = [[f"s{shard:04d}-{number:05d}" for number in range(count)] for shard, count in enumerate(counts)]
    shards = {
        f"{prefix}shard-{shard:04d}.tar": tar_of(
            member for key in names for member in ((f"{key}.bin", payload(key, size)), (f"{key}.cls", b"%d" % shard))
        )
        for shard, names in enumerate(keys)
    }
    store.put_many(shards)
    return [key for names in keys for key in names]


def corpus(folder):
    """Files that other projects wrote, where a checkout has them beside it."""
    path = Path(__file__).parents[2] / "shared" / "corpus" / folder
    if not path.is_dir():
        pytest.skip("no corpus beside this checkout")
    return path
