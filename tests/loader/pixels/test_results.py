"""`Image(cache=True)` gives what `cache=False` does, from every kind of dataset."""

import gzip
import io
import random

import numpy as np
import PIL.Image
import pytest

import tiercache
from tests.decoders.test_image_decoder import (
    by_pillow,
    error,
    opened,
    palette_mask,
    photo,
    planes,
    saved,
    unusual_files,
)
from tests.formats.records import tfrecord_of, zip_of
from tests.loader.pixels.helpers import CROP, assert_same, epoch, hit_rate, put_images
from tests.samples import image_of, tar_of
from tiercache._decoders.example import _message_class
from tiercache._decoders.images.image import say_uncached
from tiercache.decoders import Example, Image, Pad
from tiercache.errors import ConfigError, SampleError

JPEGS = [image_of(seed) for seed in range(6)]


def files_of(store, prefix, values):
    store.put_many({f"{prefix}{number:03d}.dat": value for number, value in enumerate(values)})
    return tiercache.dataset(prefix, format="files")


def test_later_epochs_and_other_jobs_hit_while_crops_still_vary(store, prefix, node):
    put_images(store, prefix, 40)
    data = tiercache.dataset(prefix)
    assert [hit_rate(data, number) for number in range(3)] == [0, 1, 1]
    first, second = (epoch(data.select([3]), {"image": Image(**CROP, cache=True)}, number)[0] for number in (0, 1))
    assert not np.array_equal(first[0]["image"], second[0]["image"])
    other = node.dataset(prefix + "c1/", format="files")
    assert hit_rate(other, field="data", size=16, resize=20, interpolation="bicubic") == 1
    assert store.totals()["get"] == 40


def test_pixels_are_of_one_version_and_one_recipe(store, prefix, node):
    put_images(store, prefix, 8)
    data = tiercache.dataset(prefix)
    recipes = [{}, {"mode": "L"}, {"max_side": 30}, {"max_side": 31}, {"max_side": 30, "interpolation": "nearest"}]
    assert [hit_rate(data, **CROP, **recipe) for recipe in recipes * 2] == [0] * 5 + [1] * 5
    put_images(store, prefix, 2, first_seed=100)
    assert hit_rate(tiercache.dataset(prefix, cache=node.connect(metadata_ttl=0))) == 6 / 8


@pytest.mark.parametrize(
    "arguments",
    [
        CROP,
        {"size": 30, "resize": 60},
        {"size": (20, 200), "resize": 20, "flip": True},
        {"size": 16, "crop": "random", "resize": 70, "interpolation": "bicubic"},
        CROP | {"mode": "L"},
        CROP | {"max_side": 50},
    ],
)
def test_unusual_files_hit_too(store, prefix, node, arguments):
    data = files_of(store, prefix, unusual_files().values())
    assert [hit_rate(data, number, "data", **arguments) for number in range(2)] == [0, 1]


def test_whole_images_do_not_share_the_caches_memory(store, prefix, node):
    data = files_of(store, prefix, [saved(photo(8, 9).convert(mode), "PNG") for mode in ("RGBA", "LA", "P")])
    for expected_rate in (0, 1):
        (images,), rate = epoch(data, {"data": Image(mode=None, cache=True)}, collate=list)
        assert rate == expected_rate
        for sample in images:
            assert np.array_equal(sample["data"], Image(mode=None)(data[int(sample["__key__"][:3])]["data"]))
            sample["data"][...] = 0


def test_damaged_files_fail_or_decode_alike(store, prefix, node):
    good, rng = saved(photo(90, 40)), random.Random(0)
    places = [rng.randrange(len(good) - 2) for _ in range(90)]
    damaged = [good[:at] + bytes([rng.choice([0xFF, 0]), rng.randrange(256)]) + good[at + 2 :] for at in places]
    data = files_of(store, prefix, [good[:-200], b"", b"text", *damaged])
    for number in range(3):
        plain, cached = (
            epoch(data, {"data": Image(**CROP, cache=cache)}, number, on_error="skip")[0] for cache in (False, True)
        )
        assert_same(cached, plain, "data")
    with pytest.raises(SampleError, match=r"000\.dat.*cut short"):
        epoch(data.select([0]), {"data": Image(8, cache=True)})


def _parquet():
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    pq.write_table(pa.table({"image": [{"bytes": data, "path": "x"} for data in JPEGS]}), file := io.BytesIO(), 2)
    return file.getvalue()


_MEMBERS = [(f"{number}.jpg", data) for number, data in enumerate(JPEGS)]


@pytest.mark.parametrize(
    ("name", "field", "make"),
    [
        ("a.tar", "jpg", lambda: tar_of(_MEMBERS)),
        ("a.tar.gz", "jpg", lambda: gzip.compress(tar_of(_MEMBERS))),
        ("a.zip", "data", lambda: zip_of(_MEMBERS, 8)),
        ("a.parquet", "image", _parquet),
    ],
)
def test_formats(store, prefix, node, name, field, make):
    store.put(prefix + name, make())
    data = tiercache.dataset(prefix + name)
    assert [hit_rate(data, number, field) for number in range(2)] == [0, 1]


def test_a_feature_of_an_example(store, prefix, node):
    def record(number, data):
        example = _message_class()()
        example.features.entries.add(name="image/encoded").feature.bytes_list.value.append(data)
        example.features.entries.add(name="label").feature.int64_list.value.append(number)
        return example.SerializeToString()

    store.put(prefix + "a.tfrecord", tfrecord_of([record(*pair) for pair in enumerate(JPEGS)]))
    data, rates = tiercache.dataset(prefix), []
    for cache, processes in ((False, 0), (True, 0), (True, 1)):
        example = Example({"image/encoded": Image(**CROP, cache=cache), "label": lambda label: -label})
        (batch,), rate = epoch(data, {"data": example}, processes=processes)
        rates.append((rate, batch["data"]["image/encoded"].tobytes()))
        assert np.array_equal(batch["data"]["label"], -batch["__index__"])
    assert rates == [(rate, rates[0][1]) for rate in (None, 0, 1)]


def test_selections_mixes_and_torch_subsets_share_pixels(store, prefix, node):
    from torch.utils.data import Subset

    put_images(store, prefix + "loose/", 6)
    store.put(prefix + "a.tar", tar_of(_MEMBERS))
    loose, tar = tiercache.dataset(prefix + "loose/"), tiercache.dataset(prefix + "a.tar", fields={"image": "jpg"})
    assert hit_rate(loose.select([4, 1, 2])) == 0
    assert hit_rate(Subset(loose, [2, 1, 0, 5])) == 0.5
    assert hit_rate(tiercache.mix([(loose, 1), (tar, 1)])) == 5 / 12
    assert hit_rate(tar) == 1


@pytest.mark.parametrize("processes", [0, 2])
def test_an_image_and_its_mask_reach_a_transform(store, prefix, node, processes):
    masks = map(palette_mask, np.random.default_rng(0).integers(0, 20, (len(JPEGS), 40, 48), np.uint8))
    store.put(prefix + "a.tar", tar_of(sorted(_MEMBERS + [(f"{n}.png", mask) for n, mask in enumerate(masks)])))

    def run(cache):
        decode = {
            "jpg": Image(**CROP, max_side=32, cache=cache),
            "png": Image(**CROP, max_side=32, mode="P", cache=cache),
        }
        transform = lambda sample: {"image": np.concatenate([sample["jpg"], sample["png"]])}  # noqa: E731
        return epoch(tiercache.dataset(prefix), decode, transform=transform, processes=processes)

    (plain, _), (missed, first_rate), (hit, second_rate) = map(run, (False, True, True))
    assert (first_rate, second_rate) == (0, 1)
    assert_same(missed + hit, plain * 2)
    assert hit[0]["image"][:, 3].max() < 20


def test_where_it_cannot_apply_it_says_so_once(store, prefix, node, caplog):
    say_uncached.cache_clear()
    decoder, expected = Image(8, cache=True), Image(8)(JPEGS[0])
    for _ in range(2):
        assert np.array_equal(decoder(JPEGS[0]), expected)
        assert np.array_equal(epoch([{"x": JPEGS[0]}], {"x": decoder})[0][0]["x"][0], expected)
        assert np.array_equal(
            epoch(files_of(store, prefix, JPEGS[:1]), {"data": Pad(decoder)})[0][0]["data"][0], expected
        )
    assert caplog.text.count("keeps no pixels") == 3


@pytest.mark.parametrize(("shape", "reduced"), [((375, 500), (192, 256)), ((900, 1), (256, 1)), ((90, 256), (90, 256))])
def test_max_side_shrinks_as_pillow_does(shape, reduced):
    data = saved(photo(*shape, 12), quality=95)
    small = opened(data).resize(reduced[::-1], PIL.Image.BILINEAR)
    assert error(Image(max_side=256)(data), planes(small)) < 0.6
    decoder = Image(128, "random", flip=True, max_side=256)
    assert max(error(decoder.decode(data, seed), by_pillow(decoder, small, seed)) for seed in range(6)) < 1.5


@pytest.mark.parametrize("options", [{"max_side": 0}, {"max_side": 2.5}, {"cache": "disk"}])
def test_bad_options_are_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        Image(**options)
