"""Decoding a dataset's images into the cache before a job."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tiercache._base import machine
from tiercache._base.columns import samples_of
from tiercache._base.ranges import Ints
from tiercache._client.sinks import Sink
from tiercache._client.stream import Expected
from tiercache._client.wanted import Wanted
from tiercache._cost.usage import Counting
from tiercache._datasets.base import Dataset
from tiercache._decoders.images.image import Image
from tiercache._loader.cached_fields import features_of
from tiercache._loader.pixel_cache import CachedPixels, Filled
from tiercache._loader.schedule import Schedule
from tiercache._tools.warming import upcoming
from tiercache.errors import ConfigError

_TASK_SAMPLES = 32


def _tasks(schedule: Schedule) -> Iterator[Ints]:
    for block in upcoming(schedule):
        indices = block.indices.reshape(-1)
        yield from (indices[first : first + _TASK_SAMPLES] for first in range(0, len(indices), _TASK_SAMPLES))


def _with_features(sample: dict[str, Any], fields: Mapping[str, Image]) -> Mapping[str, Any]:
    """A TFRecord's images are features of its `data`."""
    if fields.keys() <= sample.keys() or "data" not in sample:
        return sample
    return {**features_of(sample["data"]), **sample}


def warm_pixels(
    data: Dataset, schedule: Schedule, fields: Mapping[str, Image], only_check: bool, done: Callable[[int], object]
) -> Filled:
    """Cache the pixels of the upcoming samples, whose files are cached, or only look. `done` is told of samples."""
    cached = {name: CachedPixels(data, decoder) for name, decoder in fields.items()}
    totals, seen = Counter[str](), set[str]()
    threads = machine.core_count()
    pending: deque[Future[Filled]] = deque()
    with ThreadPoolExecutor(threads) as pool, contextlib.closing(data.cache.client.stream()) as stream:

        def read(wanted: Wanted, sink: Sink) -> None:
            stream.read(replace(wanted, counting=Counting.UNCOUNTED), sink)

        for indices in _tasks(schedule):
            if not seen:  # a plan says how much of the dataset the node needs, and so how much room is left
                for located in data.locate(indices):
                    stream.expect(Expected(located.wanted, 0, 0, None, schedule.epoch_bytes))
            samples = [_with_features(sample, fields) for sample in samples_of(data.load(indices, read), len(indices))]
            seen.update(*samples)
            for name, pixels in cached.items():
                pending.append(pool.submit(pixels.fill, indices, [sample.get(name) for sample in samples], only_check))
            while len(pending) > 2 * threads:
                totals.update(pending.popleft().result()._asdict())
            done(len(indices))
        for future in pending:
            totals.update(future.result()._asdict())
    if seen and (unknown := fields.keys() - seen):
        raise ConfigError(f"no sample has a field {min(unknown)!r} to decode, only {', '.join(sorted(seen))}")
    return Filled(**totals)
