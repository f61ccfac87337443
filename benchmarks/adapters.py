"""Each adapter, warm, against the neutral loader and against its framework on batches that are already in memory.

It needs the frameworks, so it runs in the environment of `make test-frameworks`.
"""

import importlib
import os

import numpy as np

from benchmarks.harness import IMAGES, TOKEN_OPTIONS, TOKENS, Epochs, Row, interleaved_rates
from tiercache import decoders
from tiercache_adapters.numpy import Loader

_TARGET = 0.7
_ROUNDS = 3
_CROPS = 512


def _row(work, samples, ours, neutral, ceiling):
    rate, *limits = interleaved_rates([ours, neutral, ceiling], samples, _ROUNDS)
    return Row(
        f"{work}, warm",
        f"{_TARGET:.0%} of the lower of the neutral loader and the framework's ceiling",
        f"{rate / min(limits):.0%} ({rate:,.0f} a second; neutral {limits[0]:,.0f}, ceiling {limits[1]:,.0f})",
        rate >= _TARGET * min(limits),
    )


# Each of these gives epochs of one field: through the adapter's loader, and of the neutral loader's `batches` by
# the framework alone.


def _torch(loader, field, batches):
    from torch.utils.data import DataLoader

    return loader, DataLoader([batch[field] for batch in batches], batch_size=None)


def _jax(loader, field, batches):
    import jax

    names = [name for name in (field, "label", "__valid__") if isinstance(batches[0].get(name), np.ndarray)]

    def epochs(source, put):
        return Epochs(lambda: (jax.block_until_ready([put(batch[name]) for name in names]) for batch in source))

    return epochs(loader, lambda array: array), epochs(batches, jax.device_put)


def _grain(loader, field, batches):
    import grain

    return loader.to_dataset(), grain.MapDataset.source(batches).to_iter_dataset(grain.ReadOptions(0, 0))


def _tensorflow(loader, field, batches):
    import tensorflow as tf

    dataset = loader.to_dataset(field)
    arrays = [np.array(value, object) if isinstance(value, list) else value for value in (b[field] for b in batches)]
    return dataset, tf.data.Dataset.from_generator(lambda: arrays, output_signature=dataset.element_spec)


def _dali(loader, field, batches, work=lambda samples: samples, threads=1):
    from nvidia.dali import fn, pipeline_def, tensors

    def epochs(define):
        pipeline = pipeline_def(batch_size=len(batches[0][field]), num_threads=threads, device_id=None)(
            lambda: work(define())
        )()

        def run():
            try:
                while True:
                    yield pipeline.run()
            except StopIteration:
                pipeline.reset()

        return Epochs(run)

    is_bytes = isinstance(batches[0][field], list)

    def in_memory():
        """In the quickest way that DALI has: it borrows files, and copies arrays."""
        for value in (batch[field] for batch in batches):
            yield tensors.TensorListCPU(list(map(tensors.TensorCPU, value)), contiguous=False) if is_bytes else value

    ours = epochs(lambda: loader.external_source(field)[0])
    return ours, epochs(lambda: fn.external_source(in_memory, cycle="raise", no_copy=is_bytes))


_FRAMEWORKS = {"torch": _torch, "jax": _jax, "grain": _grain, "tensorflow": _tensorflow, "dali": _dali}


def adapter_loaders(bench):
    with bench.node() as node:
        images, crop = node.dataset(IMAGES), {"image": decoders.Image(224, crop="random", flip=True)}
        for work, data, field, batch_size, decode in (
            ("JPEG bytes", images, "image", 64, None),
            ("token windows", node.dataset(TOKENS, **TOKEN_OPTIONS), "tokens", 256, None),
            ("decoded 224 crops", images.select(range(_CROPS)), "image", 64, crop),
        ):
            with Loader(data, batch_size, shuffle=True, decode=decode) as neutral:
                batches = list(neutral)
                for name, epochs_of in _FRAMEWORKS.items():
                    if name == "dali" and decode:  # it decodes for itself
                        continue
                    adapter = importlib.import_module(f"tiercache_adapters.{name}")
                    with adapter.Loader(data, batch_size, shuffle=True, decode=decode) as loader:
                        ours, ceiling = epochs_of(loader, field, batches)
                        yield _row(f"{name}: {work}", len(data), ours, neutral, ceiling)


def dali_decoding(bench):
    """What an external source of encoded samples is for."""
    from nvidia.dali import fn

    from tiercache_adapters import dali

    def crops(encoded):
        return fn.resize(fn.decoders.image_random_crop(encoded, device="cpu"), size=(224, 224))

    with bench.node() as node:
        data = node.dataset(IMAGES).select(range(2 * _CROPS))
        with Loader(data, 64, shuffle=True) as neutral, dali.Loader(data, 64, shuffle=True) as loader:
            ours, ceiling = _dali(loader, "image", list(neutral), crops, os.cpu_count())
            yield _row("dali: JPEGs that it decodes to 224 crops", len(data), ours, neutral, ceiling)


def grain_source(bench):
    import grain

    from tiercache_adapters.grain import Source

    def batches(source, options):
        return grain.MapDataset.source(source).to_iter_dataset(options).batch(64, batch_fn=list)

    with bench.node() as node:
        data = node.dataset(IMAGES)
        for threads, options in (("its default threads", None), ("no threads", grain.ReadOptions(0, 0))):
            order, samples = grain.MapDataset.range(len(data)).shuffle(seed=0), data.__getitems__(range(len(data)))
            ours, ceiling = batches(Source(data, order), options), batches(order.map(samples.__getitem__), options)
            with Loader(data, 64, shuffle=True) as neutral:
                yield _row(f"grain's Source, {threads}: JPEG bytes", len(data), ours, neutral, ceiling)


CASES = (adapter_loaders, dali_decoding, grain_source)
