"""`decoders.Cached`, and the options of `Image` with `cache=True`."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
import xxhash

import tiercache
from tests.decoders.test_depth import as_tiff
from tests.decoders.test_image_decoder import photo, saved
from tests.decoders.test_image_options import BANDS, turned
from tests.frameworks.examples import run_example
from tests.loader.pixels.helpers import CROP, epoch, hit_rate
from tests.loader.pixels.test_results import files_of
from tests.samples import tar_of
from tiercache._base.rules import REUSED_FILE_BYTES
from tiercache._decoders.caching.cached import say_unkept
from tiercache._decoders.caching.encoding import encoded, value_of
from tiercache._decoders.example import _message_class
from tiercache.decoders import Audio, Cached, Example, Image, Pad
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters.torch import Loader

VALUES = [bytes(range(number + 1)) for number in range(20)]


@pytest.fixture
def logged(tmp_path):
    """Makes a function that multiplies bytes and logs its calls in a file, and counts those since it last did."""
    (log := tmp_path / "calls").touch()

    def times(factor):
        def multiply(data):
            with log.open("a") as file:
                file.write(".")
            return np.frombuffer(data, np.uint8) * np.float32(factor)

        return multiply

    def calls():
        count = len(log.read_text())
        log.write_text("")
        return count

    return times, calls


@pytest.mark.parametrize("processes", [0, 2])
def test_a_function_runs_once_for_each_version_name_and_code(store, prefix, node, logged, processes):
    (times, calls), data = logged, files_of(store, prefix, VALUES)

    def run(data, factor, name, number=0):
        for batch in epoch(data, {"data": Pad(Cached(times(factor), name))}, number, 5, processes=processes)[0]:
            for row, length in zip(batch["data"], batch["data_length"], strict=True):
                assert row[:length].tolist() == [factor * value for value in range(length)]
        return calls()

    assert [run(data, 2, "a", number) for number in range(2)] == [20, 0]
    assert (run(data, 3, "a"), run(data, 2, "b"), run(data.select(range(5)), 2, "a")) == (20, 20, 0)
    store.put(f"{prefix}000.dat", bytes(range(99)))
    assert run(tiercache.dataset(prefix, "files", cache=node.connect(metadata_ttl=0)), 2, "a") == 1


@pytest.mark.slow
def test_results_of_any_size_reach_the_disk_whole_although_their_buffers_are_reused(store, prefix, make_node):
    node, calls = make_node(ram_limit="256MiB", disk_limit="256MiB"), []
    sizes = [*(1_000_003 * (number % 4) + 1 for number in range(39)), REUSED_FILE_BYTES + 1]
    data = files_of(store, prefix, [bytes([number]) for number in range(len(sizes))])

    def noise(data):
        return np.random.default_rng(data[0]).bytes(sizes[data[0]])

    decode = {"data": Cached(lambda data: calls.append(data) or noise(data), "noise")}
    for _ in range(2):
        for batch in epoch(data, decode, batch_size=4)[0]:
            assert batch["data"] == [noise([index]) for index in batch["__index__"]]
        node.stop()
    assert len(calls) == len(sizes)


def test_a_transform_cannot_change_what_is_kept(store, prefix, node, logged):
    def spoil(sample):
        sample["data"] += 1
        return sample["data"].sum()

    data = files_of(store, prefix, VALUES[:3])
    for _ in range(3):
        assert sorted(epoch(data, {"data": Cached(logged[0](1), "a")}, transform=spoil)[0][0]) == [1, 3, 6]


def test_a_feature_of_an_example(store, prefix, node, logged):
    example = _message_class()()
    example.features.entries.add(name="x").feature.bytes_list.value.append(b"\1\2")
    data = files_of(store, prefix, [example.SerializeToString()])
    for calls in (1, 0):
        (batch,), _ = epoch(data, {"data": Example({"x": Cached(logged[0](2), "a")})})
        assert (batch["data"]["x"].tolist(), logged[1]()) == ([[2, 4]], calls)


def test_kept_sounds_still_may_not_mix_rates(store, prefix, node):
    def sound(rate):
        soundfile.write(file := io.BytesIO(), np.zeros(8), rate, format="WAV")
        return file.getvalue()

    data = files_of(store, prefix, [sound(8000), sound(16000)])
    for _ in range(2):
        with pytest.raises(SampleError, match="mix sample rates"):
            epoch(data, {"data": Cached(Audio(), "sound")})


def test_a_failure_is_not_kept_and_loses_no_other_result(store, prefix, node):
    calls, data = [], files_of(store, prefix, [b"1", b"x", b"3", b"y"])
    decode = {"data": Cached(lambda text: calls.append(text) or int(text), "numbers")}
    for _ in range(2):
        (batch,), _ = epoch(data, decode, on_error="skip")
        assert sorted(batch["data"][batch["__valid__"]]) == [1, 3]
    assert sorted(calls) == [b"1", b"3", b"x", b"x", b"y", b"y"]


def test_what_would_need_a_pickle_is_refused_and_never_skipped(store, prefix, node):
    with pytest.raises(SampleError, match=r"cannot keep a BytesIO.*no pickles"):
        epoch(files_of(store, prefix, VALUES[:2]), {"data": Cached(lambda data: io.BytesIO(), "a")}, on_error="skip")


def test_values_come_back_with_their_types():
    arrays = [np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5), np.array(["é"]), np.int8(3)]
    value = {"a": (1, [2.5, None, True], b"x", "y", bytearray(b"z")), (3, 4): [a.copy() for a in arrays], "e": []}
    assert repr(value_of(encoded(value))) == repr(value)
    assert np.array_equal(value_of(encoded(arrays[0])), arrays[0])
    for tensor in (torch.arange(6).reshape(2, 3).T.bfloat16(), torch.tensor(True), torch.zeros(0, 3)):
        assert repr(value_of(encoded(tensor))) == repr(tensor)
    for value in (np.array([None]), np.ma.array([1]), {1}, 2**70):
        with pytest.raises(TypeError):
            encoded(value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [((len, ""), "name"), (("a", len), "cannot take"), ((Image, "a"), "cannot take"), ((Image(**CROP), "a"), "random")],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(ConfigError, match=words):
        Cached(*arguments)


def test_outside_a_loader_it_calls_the_function():
    assert pickle.loads(pickle.dumps(Cached(len, "length")))(b"abc") == 3


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        (lambda: [saved(photo(40, 56))], CROP | {"views": 2}),
        (lambda: [turned(photo(40, 56), 6, kind) for kind in ("JPEG", "PNG", "TIFF")], CROP | {"exif": True}),
        (lambda: [as_tiff(BANDS, planarconfig="contig")], CROP | {"dtype": "uint16", "max_side": 25}),
        (lambda: [saved(BANDS[..., 0], "PNG")], CROP | {"dtype": "float32", "mode": "RGB"}),
        (lambda: [saved(photo(901, 1203, 3))], {"size": 96, "crop": "random", "resize": 100}),
    ],
)
def test_cached_pixels_change_no_result(store, prefix, node, files, arguments):
    data = files_of(store, prefix, files())
    assert [hit_rate(data, number, "data", **arguments) for number in range(2)] == [0, 1]


def test_warmed_pixels_of_a_large_photograph_serve_any_crop(store, prefix, node, cli):
    data = files_of(store, prefix, [saved(photo(901, 1203, 3))])
    assert cli("warm", prefix, "--format", "files", "--pixels", "data").code == 0
    assert [hit_rate(data, 0, "data", size=size) for size in (96, 224, 600)] == [1, 1, 1]


def test_the_documented_examples(store, prefix, node):
    soundfile.write(clip := io.BytesIO(), np.zeros(2000), 16000, format="FLAC")
    store.put(prefix + "speech/0.tar", tar_of([("0.flac", clip.getvalue())]))
    store.put(prefix + "photos/cat/0.jpg", turned(photo(40, 56), 6))
    store.put(prefix + "sentinel/0.tif", as_tiff(BANDS, planarconfig="contig"))

    def shape(heading, name):
        names = {"tiercache": tiercache, "decoders": tiercache.decoders, "Loader": Loader}
        return run_example("decoders.md", heading, {"s3://bucket/": prefix}, **names)[name].shape

    assert shape("Cached", "features") == (1, 11, 201)
    assert shape("Several views", "second") == (1, 3, 224, 224)
    assert shape("More than 8 bits", "reflectance") == (1, 13, 64, 64)


def test_a_table_in_memory_without_files_says_that_nothing_is_kept(node, logged, caplog):
    say_unkept.cache_clear()
    data = tiercache.dataset(pa.table({"data": [b"\3"]}))
    assert epoch(data, {"data": Cached(logged[0](2), "a")})[0][0]["data"].tolist() == [[6]]
    assert "keeps no results for a table in memory without files" in caplog.text


def test_results_that_depend_on_a_native_object_serve_only_one_loader(store, prefix, node, logged, caplog):
    data, (times, calls) = files_of(store, prefix, VALUES), logged
    count = times(1)
    for seed in (1, 2):
        hasher = xxhash.xxh32(seed=seed)
        decode = {"data": Cached(lambda value, hasher=hasher: len(count(value)) * hasher.seed, prefix)}
        with Loader(data, 20, decode=decode) as loader:
            assert [batch["data"][-1] for _ in range(2) for batch in loader] == [20 * seed] * 2
        assert calls() == len(VALUES)
    assert "cannot be seen (xxhash.xxh32)" in caplog.text
