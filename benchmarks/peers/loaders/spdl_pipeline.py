"""SPDL: a pipeline of `workers` threads, which decode with FFmpeg. It has no store client, so obstore downloads."""

import math
import random

import spdl.io
import spdl.io.utils
from spdl.pipeline import PipelineBuilder

from benchmarks.harness import Epochs
from benchmarks.peers.loaders import SHUFFLE_BUFFER
from benchmarks.peers.loaders.obstore_asyncio import shuffled_keys, store_of

spdl.io.utils.get_ffmpeg_versions()  # which loads FFmpeg's libraries

_RESIZE = "scale=224:224:flags=bilinear"
_BUFFERED_BATCHES = 3


def _centre():
    return f"crop='min(iw,ih)':'min(iw,ih)',{_RESIZE},format=rgb24"


def _random_crop():
    """FFmpeg works the box out, since the image's size is not known yet."""
    share, ratio = random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    width, height = math.sqrt(share * ratio), math.sqrt(share / ratio)
    size = f"'min(iw,sqrt(iw*ih)*{width:f})':'min(ih,sqrt(iw*ih)*{height:f})'"
    flip = "hflip," if random.random() < 0.5 else ""
    return f"crop={size}:(iw-ow)*{random.random():f}:(ih-oh)*{random.random():f},{_RESIZE},{flip}format=rgb24"


def _batch(frames):
    return spdl.io.to_torch(spdl.io.convert_frames(frames)).permute(0, 3, 1, 2)


def _images(job, threads):
    paths = [str(path) for path in job.directory.glob("*/*.jpg")]
    filters = _random_crop if job.samples == "crops" else _centre

    def decode(path):
        return spdl.io.decode_packets(spdl.io.demux_image(path), filter_desc=filters())

    def builder():
        source = PipelineBuilder().add_source(random.sample(paths, len(paths)))
        return source.pipe(decode, concurrency=threads).aggregate(job.batch_size).pipe(_batch)

    return builder


def _shards(job, threads):
    store = store_of(job)

    async def download(key):
        return await (await store.get_async(key)).bytes_async()

    def unpack(shard):
        return [bytes(data) for name, data in spdl.io.iter_tarfile(memoryview(shard)) if name.endswith(".jpg")]

    source = PipelineBuilder().add_source(shuffled_keys(store))
    return lambda: source.pipe(download, concurrency=threads).pipe(unpack, concurrency=2)


def _run(builder, threads):
    pipeline = builder.add_sink(_BUFFERED_BATCHES).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline.get_iterator()


def _shuffled(shards, batch_size):
    """Batches from a shuffle buffer, as the other readers of shards have."""
    held = []
    for samples in shards:
        held += samples
        random.shuffle(held)
        while len(held) >= SHUFFLE_BUFFER + batch_size:
            yield [held.pop() for _ in range(batch_size)]
    yield from (held[first : first + batch_size] for first in range(0, len(held), batch_size))


def load(job):
    threads = max(1, job.workers)
    if job.source == "shards":
        return _shuffled(_run(_shards(job, threads)(), 2), job.batch_size)
    builder = _images(job, threads)
    return Epochs(lambda: _run(builder(), threads))
