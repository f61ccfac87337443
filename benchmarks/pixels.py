"""Crops from cached pixels: their speed, and their agreement with Pillow."""

from pathlib import Path

import numpy as np
import PIL.Image

from benchmarks import local
from benchmarks.harness import IMAGES, Row, drain, interleaved_rates, seconds_of
from tiercache import decoders
from tiercache._order.hashing import hash_of
from tiercache_adapters.torch import Loader

_CORPUS = Path(__file__).parents[2] / "shared" / "corpus"
_EPOCHS = 12


def _crop(**options):
    return decoders.Image(224, crop="random", flip=True, **options)


def cached_crops(bench):
    count = len(bench.images)
    for where, target, ram_limit in (("in RAM", 7, "5GiB"), ("on disk, with 256 MiB of RAM", None, "256MiB")):
        with bench.node(ram_limit=ram_limit) as node:
            baselines = local.loaders(local.PillowCrops(bench.images), 64, (2, 3))
            with Loader(node.dataset(IMAGES), 64, shuffle=True, decode={"image": _crop(cache=True)}) as loader:
                first = count / seconds_of(lambda: drain(loader))
                ours, *theirs = interleaved_rates([loader, *baselines], count, 3)
                hits, best = loader.report()["pixel_hit_rate"], max(theirs)
        yield Row(
            f"decoded 224 crops, with the pixels cached {where}",
            f"{target}x local" if target else "",
            f"{ours / best:.2f}x ({ours:,.0f} a second against {best:,.0f}); {hits:.0%} hit; "
            f"{first:,.0f} in the cold epoch",
            target and ours >= target * best,
        )


def _by_pillow(path, seed):
    image = PIL.Image.open(path).convert("RGB")
    rows, columns, mirrored = _crop().geometry.view(image.height, image.width, seed)
    image = image.crop((columns.start, rows.start, columns.start + columns.length, rows.start + rows.length))
    planes = np.asarray(image.resize((224, 224), PIL.Image.Resampling.BILINEAR), np.int16).transpose(2, 0, 1)
    return planes[..., ::-1] if mirrored else planes


def _worst_error(data, paths, cache):
    worst = 0.0
    with Loader(data, len(paths), decode={"data": _crop(cache=cache)}) as loader:
        for epoch in range(_EPOCHS):
            (batch,) = loader
            seeds = hash_of(0, 5, epoch, np.arange(len(paths))).tolist()
            for crop, path, seed in zip(batch["data"].numpy(), paths, seeds, strict=True):
                worst = max(worst, np.abs(crop - _by_pillow(path, seed)).mean())
        return worst, loader.report().get("pixel_hit_rate")


def agreement(bench):
    real = sorted([*_CORPUS.glob("exif/*.jpg"), *_CORPUS.glob("png/*.png")])
    paths = real + bench.images[:: len(bench.images) // 100]
    bench.copies("s3://bench/photographs/", paths, 1)
    with bench.node() as node:
        data = node.dataset("s3://bench/photographs/", format="files")
        (plain, _), (cached, hits) = (_worst_error(data, paths, cache) for cache in (False, True))
    yield Row(
        f"worst mean error against Pillow, in {_EPOCHS} crops each of {len(real)} real and {len(paths) - len(real)} "
        "generated images",
        "at most 1.5 of 255",
        f"{plain:.2f} from files; {cached:.2f} from cached pixels",
        max(plain, cached) <= 1.5 and hits == 1,
    )


CASES = (cached_crops, agreement)
