"""Each adapter, warm, against the neutral loader and against its framework on batches that are already in memory.

It needs the frameworks, so it runs in the environment of `make test-frameworks`.
"""

import importlib

import numpy as np

from benchmarks.harness import IMAGES, TOKEN_OPTIONS, TOKENS, Row, interleaved_rates
from tiercache import decoders
from tiercache_adapters.numpy import Loader

_TARGET = 0.7
_ROUNDS = 3
_CROPS = 512
_SOURCE_SAMPLES = 2048


class _Epochs:
    """Each iteration is what `start` returns."""

    def __init__(self, start):
        self._start = start

    def __iter__(self):
        return iter(self._start())


def _row(work, samples, ours, neutral, ceiling, rounds=_ROUNDS):
    rate, *limits = interleaved_rates([ours, neutral, ceiling], samples, rounds)
    return Row(
        f"{work}, warm",
        f"{_TARGET:.0%} of the lower of the neutral loader and the framework's ceiling",
        f"{rate / min(limits):.0%} ({rate:,.0f} a second; neutral {limits[0]:,.0f}, ceiling {limits[1]:,.0f})",
        rate >= _TARGET * min(limits),
    )


# Each of these gives epochs of one field: through the adapter's loader, and of `values` by the framework alone.


def _torch(loader, field, values):
    from torch.utils.data import DataLoader

    return loader, DataLoader(values, batch_size=None)


def _jax(loader, field, values):
    import jax

    def ceiling():
        return (jax.device_put(value).block_until_ready() if hasattr(value, "shape") else value for value in values)

    return _Epochs(lambda: (jax.block_until_ready(batch[field]) for batch in loader)), _Epochs(ceiling)


def _grain(loader, field, values):
    import grain

    return loader.to_dataset(), grain.MapDataset.source(values).to_iter_dataset(grain.ReadOptions(0, 0))


def _tensorflow(loader, field, values):
    import tensorflow as tf

    dataset = loader.to_dataset(field)
    arrays = [np.array(value, object) if isinstance(value, list) else value for value in values]
    return dataset, tf.data.Dataset.from_generator(lambda: arrays, output_signature=dataset.element_spec)


def _dali(loader, field, values):
    from nvidia.dali import fn, pipeline_def

    def epochs(define):
        pipeline = pipeline_def(batch_size=len(values[0]), num_threads=1, device_id=None)(define)()

        def run():
            try:
                while True:
                    yield pipeline.run()
            except StopIteration:
                pipeline.reset()

        return _Epochs(run)

    arrays = [[np.frombuffer(item, np.uint8) for item in v] if isinstance(v, list) else v for v in values]
    return epochs(lambda: loader.external_source(field)[0]), epochs(lambda: fn.external_source(arrays, cycle="raise"))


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
                values = [batch[field] for batch in neutral]
                for name, epochs_of in _FRAMEWORKS.items():
                    if name == "dali" and decode:  # it decodes for itself
                        continue
                    adapter = importlib.import_module(f"tiercache_adapters.{name}")
                    with adapter.Loader(data, batch_size, shuffle=True, decode=decode) as loader:
                        ours, ceiling = epochs_of(loader, field, values)
                        yield _row(f"{name}: {work}", len(data), ours, neutral, ceiling)


def grain_source(bench):
    import grain

    from tiercache_adapters.grain import Source

    def batches(source):
        return grain.MapDataset.source(source).batch(64, batch_fn=list).to_iter_dataset(grain.ReadOptions(0, 0))

    with bench.node() as node:
        data = node.dataset(IMAGES).select(range(_SOURCE_SAMPLES))
        order, samples = grain.MapDataset.range(len(data)).shuffle(seed=0), data.__getitems__(range(len(data)))
        with Loader(data, 64, shuffle=True) as neutral:
            ceiling = order.map(samples.__getitem__)
            yield _row("grain's Source: JPEG bytes", len(data), batches(Source(data, order)), neutral, batches(ceiling))


CASES = (adapter_loaders, grain_source)
