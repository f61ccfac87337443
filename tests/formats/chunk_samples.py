"""Samples in every common encoding, and the small datasets that MosaicML Streaming and LitData write of them.

`python -m tests.formats.chunk_samples` writes `chunks/` anew. It needs the environment of
`make test-frameworks`; importing this does not.
"""

import functools
import importlib
import io
import os
import shutil
import sys
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from PIL import Image

FIXTURES = Path(__file__).with_name("chunks")
COUNT = 5
MDS_CODECS = ("zstd:7", "gz", "bz2", "br", "snappy")
MDS_NUMBERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16", "float32")
MDS_COLUMNS = {
    **{name: name for name in (*MDS_NUMBERS, "float64", "int", "str", "bytes", "json", "png", "pil", "ndarray")},
    **{name: name for name in ("str_int", "str_float", "str_decimal", "list[png]", "list[pil]")},
    "ragged": "ndarray:int32",
    "fixed": "ndarray:float32:2,3",
}


def picture(n):
    """Noise in a mode that changes with `n`."""
    pixels = np.random.default_rng(n).integers(0, 256, (2, 3, 3), np.uint8)
    return Image.fromarray(pixels).convert(("RGB", "L", "RGBA", "1")[n % 4])


def mds_sample(n):
    return {name: np.dtype(name).type(n + 1) for name in MDS_NUMBERS} | {
        "float64": n / 3,
        "int": -(2**40) * n,
        "str": "é漢" * n,
        "bytes": bytes(range(n)),
        "json": {"a": [n, None, 2**70], "b": float("inf") if n == 2 else "x"},
        "png": picture(n),
        "pil": picture(n),
        "ndarray": np.arange(6, dtype=("uint8", "int8", "float16")[n % 3]).reshape((2, 3) if n % 2 else (3, 2)),
        "str_int": 10**30 + n,
        "str_float": n / 7,
        "str_decimal": Decimal(n) / 8,
        "list[png]": [picture(n)] * (n % 2),
        "list[pil]": [picture(n), picture(n + 1)],
        "ragged": np.arange(n + 1, dtype=np.int32),
        "fixed": np.full((2, 3), n, np.float32),
    }


def simple(n):
    return {"id": n, "text": "word " * n}


def pickled(n):
    return {"id": n, "thing": Fraction(n, 3)}


def tree(n, tensor=np.asarray):
    """LitData stores this leaf by leaf, since it has arrays."""
    return {
        "id": n,
        "score": n / 3,
        "odd": n % 2 == 1,
        "text": "é" * n,
        "blob": bytes(range(n)),
        "pil": picture(n),
        "vector": np.arange(n, dtype=np.uint16),
        "matrix": np.full((2, 2), n, np.float32),
        "ids": tensor(np.arange(3, dtype=np.int64) + n),
        "grid": tensor(np.full((n + 1, 2), n, np.float16)),
        "nested": {"pair": (n, "x"), "deep": {"mask": np.arange(2) < n}},
        "numbers": list(range(n + 1)),
        "words": ["a", "b" * n],
        "flags": [True, False],
        "weights": [0.5, n / 4],
        "boxes": [{"x": n, "name": "é", "score": 0.5, "seen": True}] * (n + 1),
        "lists": [[n], [1, 2]],
    }


def row(n):
    """LitData stores this as Arrow rows. Only the last chunk has the column `late`."""
    late = {"late": 1.5} if n == COUNT - 1 else {}
    values = {"id": n, "odd": n % 2 == 1, "score": n / 3, "text": "é" * n, "blob": bytes(range(n))}
    return values | {"maybe": None if n == 1 else n, "turns": [{"role": "user", "ids": [n, 2]}] * n} | late


def pair(n):
    return bytes(range(n)), n


def arrayed(n):
    return {"id": n, "values": np.arange(n, dtype=np.int16)}


def document(n):
    return np.arange(10 * n, 10 * n + 3 + n, dtype=np.uint16)


@functools.cache
def streaming():
    """MosaicML Streaming, without the parts that need transformers or torchvision. None reads or writes a shard."""
    parts = {f"streaming.{name}": SimpleNamespace() for name in ("multimodal", "text", "vision")}
    sys.modules.update(parts | {"streaming.base.dataloader": SimpleNamespace(StreamingDataLoader=None)})
    return importlib.import_module("streaming")


def write_mds(directory, columns, samples, **options):
    with streaming().MDSWriter(out=str(directory), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)


def write_litdata(directory, samples, chunk_size=2, **options):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata.streaming.writer import BinaryWriter

    writer = BinaryWriter(str(directory), chunk_size=chunk_size, **options)
    for index, sample in enumerate(samples):
        writer.add_item(index, sample)
    writer.done()
    writer.merge()


def write_all(root):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import torch
    from litdata import TokensLoader

    def each(make):
        return map(make, range(COUNT))

    write_mds(root / "mds-all", MDS_COLUMNS, each(mds_sample))
    write_mds(root / "mds-pickled", {"id": "int", "thing": "pkl"}, each(pickled))
    for codec in (None, *MDS_CODECS):
        name = f"mds-{(codec or 'plain').partition(':')[0]}"
        write_mds(root / name, {"id": "int", "text": "str"}, each(simple), compression=codec, size_limit=280)
    write_litdata(root / "litdata-tree", each(lambda n: tree(n, torch.from_numpy)), chunk_size=COUNT)
    write_litdata(root / "litdata-pickled", each(pickled), chunk_size=COUNT)
    write_litdata(root / "litdata-plain", each(pair))
    for level in ("chunk", "sample", "batch"):
        options = {"compression": "zstd", "compression_level": level, "compression_batch_size": 2}
        write_litdata(root / f"litdata-{level}", each(arrayed), chunk_size=3, **options)
    write_litdata(root / "litdata-misstated", each(pair), chunk_size=3, compression="zstd", compression_level="sample")
    write_litdata(root / "litdata-rows", each(row), chunk_size=4, compression="zstd")
    write_litdata(root / "litdata-tokens", each(document), chunk_size=13, item_loader=TokensLoader())


def comparable(value, like=None):
    """A value that `==` can compare. Where `like` has an image, bytes are an image file."""
    if isinstance(like, Image.Image) and isinstance(value, bytes):
        value = Image.open(io.BytesIO(value))
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, dict):
        return {key: comparable(member, like and like.get(key)) for key, member in value.items()}
    if isinstance(value, list | tuple):
        likes = like if like and len(like) == len(value) else [None] * len(value)
        return type(value), list(map(comparable, value, likes))
    if like is None and isinstance(value, memoryview):  # LitData lends bytes from its mapped chunk
        value = bytes(value)
    if isinstance(value, np.generic):
        value = value.item()
    if hasattr(value, "shape"):
        return np.asarray(value).dtype, tuple(value.shape), value.tolist()
    return type(value), value


def assert_same(samples, expected):
    for sample, other in zip(samples, expected, strict=True):
        ours, theirs = comparable(sample, other), comparable(other)
        assert ours == theirs, f"{ours} is not {theirs}"


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    write_all(FIXTURES)
