import numpy as np

from tests.samples import image_of
from tiercache.decoders import Image
from tiercache_adapters.numpy import Loader

CROP = {"size": 24, "crop": "random", "flip": True}


def put_images(store, prefix, count, size=(48, 40), first_seed=0):
    files = {f"{prefix}c{n % 2}/{n:04d}.jpg": image_of(first_seed + n, size) for n in range(count)}
    store.put_many(files)
    return files


def epoch(data, decode, number=0, batch_size=16, **options):
    """An epoch's batches, and the share of its images that came from cached pixels."""
    with Loader(data, batch_size, shuffle=True, decode=decode, steps=-(-len(data) // batch_size), **options) as loader:
        loader.set_epoch(number)
        return list(loader), loader.report().get("pixel_hit_rate")


def hit_rate(data, number=0, field="image", batch_size=16, **arguments):
    """That share, for an epoch whose images must be those that are made without the cache."""
    arguments = arguments or CROP
    batches, rate = epoch(data, {field: Image(**arguments, cache=True)}, number, batch_size)
    assert_same(batches, epoch(data, {field: Image(**arguments)}, number, batch_size)[0], field)
    return rate


def assert_same(batches, expected, field="image"):
    for batch, other in zip(batches, expected, strict=True):
        assert np.array_equal(batch["__index__"], other["__index__"])
        assert np.array_equal(batch[field], other[field])
