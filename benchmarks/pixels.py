"""Crops from cached pixels and from large photographs, their agreement with Pillow, and `decoders.Cached`."""

import io
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image

from benchmarks import data, local
from benchmarks.harness import IMAGES, Epochs, Row, drain, in_processes, interleaved_rates, seconds_of
from tiercache import decoders
from tiercache._decoders.images import pixels
from tiercache_adapters.torch import Loader

_CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
_COUNT = 1920


def _crops(node, count, **options):
    crop = decoders.Image(224, crop="random", flip=True, **options)
    return Loader(node.dataset(IMAGES).select(range(count)), 64, shuffle=True, decode={"image": crop})


def _on_one_thread(loader):
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(os.cpu_count())):  # a rank's share is then one core
        yield from loader


def _cached_crops(bench, where, target, ram_limit):
    count = len(bench.images)
    (baseline,) = local.loaders(local.PillowCrops(bench.images[:_COUNT]), 64, (2,))  # all would take it a minute
    with (
        bench.node(ram_limit=ram_limit) as node,
        _crops(node, count, cache=True) as loader,
        _crops(node, count, cache=True) as narrow,
    ):
        ours, single, theirs = interleaved_rates([loader, Epochs(lambda: _on_one_thread(narrow)), baseline], count, 3)
        hits, theirs = loader.report()["pixel_hit_rate"], theirs * _COUNT / count
    yield Row(
        f"decoded 224 crops, with the pixels cached {where}",
        f"{target}x local; two threads make 1.8x one" if target else "",
        f"{ours / theirs:.2f}x ({ours:,.0f} a second against {theirs:,.0f}); {hits:.0%} hit; "
        f"{ours / single:.2f}x one thread",
        target and ours >= target * theirs and ours >= 1.8 * single,
    )


def cached_crops(bench):
    yield from _cached_crops(bench, "in RAM", 8, "5GiB")


def cached_crops_on_disk(bench):
    yield from _cached_crops(bench, "on disk, with 256 MiB of RAM", None, "256MiB")


def first_epoch(bench):
    def rate(cache):
        with bench.node(ram_limit="5GiB") as node, _crops(node, _COUNT, cache=cache) as loader:
            return _COUNT / seconds_of(lambda: drain(loader))

    plain, cached = map(statistics.median, zip(*((rate(False), rate(True)) for _ in range(3)), strict=True))
    yield Row(
        f"the first epoch of {_COUNT:,} images with `cache=True`, cold",
        "0.8x `cache=False`",
        f"{cached / plain:.2f}x ({cached:,.0f} a second against {plain:,.0f})",
        cached >= 0.8 * plain,
    )


class _PillowCentres(local.FileBytes):
    def __getitem__(self, index):
        return local.centre(self.paths[index])


def _photographs(bench):
    return sorted(data.large_jpegs(bench.directory / "large-jpegs").glob("*/*.jpg"))


def _entropy_seconds(path):
    """At an eighth of its size, decoding is little more than reading the Huffman codes, which no crop can skip."""
    image = PIL.Image.open(io.BytesIO(path.read_bytes()))
    image.draft(None, (1, 1))
    return seconds_of(image.load)


def large_photographs(bench):
    for kind, paths in (("generated", _photographs(bench)[:200]), ("real", sorted(_CORPUS.glob("exif/*.jpg")) * 100)):
        if not paths:
            continue
        size_bytes, decode = bench.copies(f"s3://bench/{kind}/", paths, 1), {"data": decoders.Image(224)}
        with bench.node() as node, Loader(node.dataset(f"s3://bench/{kind}/", "files"), 10, decode=decode) as loader:
            ours, theirs = interleaved_rates([loader, *local.loaders(_PillowCentres(paths), 10, (2,))], len(paths), 3)
        most = os.cpu_count() / statistics.mean(map(_entropy_seconds, paths[:40]))
        yield Row(
            f"centre crops of {kind} 2-megapixel photographs of {size_bytes / len(paths) / 1000:.0f} KB, warm",
            "5x local",
            f"{ours / theirs:.2f}x ({ours:,.0f} a second against {theirs:,.0f}); Huffman codes alone allow {most:,.0f}",
            ours >= 5 * theirs,
        )


def _by_pillow(decoder, image, seed):
    rows, columns, mirrored = decoder.geometry.view(image.height, image.width, seed)
    image = image.crop((columns.start, rows.start, columns.start + columns.length, rows.start + rows.length))
    image = image.resize((columns.resized, rows.resized), PIL.Image.Resampling.BILINEAR)
    planes = np.asarray(image, np.int16).transpose(2, 0, 1)[:, rows.offset :, columns.offset :][:, :224, :224]
    return planes[..., ::-1] if mirrored else planes


def agreement(bench):
    real = sorted([*_CORPUS.glob("exif/*.jpg"), *_CORPUS.glob("png/*.png")])
    paths, worst = real + bench.images[::60] + _photographs(bench)[::10], {False: 0.0, True: 0.0}
    crops = [(decoders.Image(224, crop="random", flip=True), seed) for seed in range(10)]
    crops += [(decoders.Image(224), 0), (decoders.Image(224, resize=256), 0)]
    for number, file in enumerate(map(Path.read_bytes, paths)):
        image = PIL.Image.open(io.BytesIO(file)).convert("RGB")
        for decoder, seed in crops:
            stored, seed = pixels.stored_as(file, decoder.form), 10 * number + seed
            is_shrunk = pixels.shrink_of(file, stored, decoder.form, decoder.geometry, "bilinear") > 1
            error = np.abs(decoder.decode(file, seed) - _by_pillow(decoder, image, seed)).mean()
            worst[is_shrunk] = max(worst[is_shrunk], error)
    yield Row(
        f"worst mean error against Pillow, in {len(crops)} crops each of {len(real)} real and {len(paths) - len(real)} "
        "generated images",
        "of 255, 0.5 at full size and 1.5 with shrinking",
        f"{worst[False]:.2f} at full size; {worst[True]:.2f} with shrinking",
        worst[False] <= 0.5 and 0 < worst[True] <= 1.5,
    )


def cached_function(bench):
    count, calls = 2000, []

    def spectrogram(file):
        calls.append(None)
        end = time.thread_time() + 0.005
        while time.thread_time() < end:
            np.fft.rfft(np.frombuffer(file, np.uint8, 2**14))  # it releases the GIL, as real preprocessing does
        return np.frombuffer(file, np.uint8, 80 * 200).reshape(80, 200).astype(np.float32)

    def job(*_):
        dataset, decode = node.dataset(IMAGES).select(range(count)), {"image": decoders.Cached(spectrogram, "mel")}
        with Loader(dataset, 50, shuffle=True, decode=decode) as loader:
            return [seconds_of(lambda: drain(loader)) for _ in range(3)], len(calls)

    with bench.node() as node:
        drain(Loader(node.dataset(IMAGES).select(range(count)), 50))
        ((first, *later), first_calls), (others, other_calls) = (in_processes(job, 1)[0] for _ in range(2))
    speedup = first / statistics.median(later + others)
    yield Row(
        "a 5 ms function under `Cached`, over 3 epochs of 2 jobs in turn",
        "one call a sample; later epochs 10x faster",
        f"{first_calls + other_calls:,} calls for {count:,} samples; {speedup:.1f}x",
        first_calls + other_calls == count and speedup >= 10,
    )


CASES = (cached_crops, cached_crops_on_disk, first_epoch, large_photographs, agreement, cached_function)
