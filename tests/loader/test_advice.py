"""What a loader's errors advise, what skipping may leave out, and the limits on its arguments."""

import io
import subprocess
import sys

import PIL.Image
import pytest

import tiercache
from tests.loader.helpers import valid_indices
from tests.samples import image_of, tar_of
from tiercache import ConfigError, SampleError
from tiercache.decoders import Audio, Image, Json, Npy, Pad, Text
from tiercache_adapters.torch import Augment, Loader


def message_of(data, **options):
    with Loader(data, 4, **options) as loader, pytest.raises(SampleError) as raised:
        list(loader)
    return str(raised.value)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"decode": {"jpg": Image(8)}}, "no field 'jpg'"),
        ({"transform": lambda sample: sample["jpg"]}, "KeyError: 'jpg'. The sample's fields are"),
        ({"transform": lambda sample: sample["jpg"], "processes": 1}, "KeyError: 'jpg'. The sample's fields are"),
        ({"decode": {"label": Image(8)}}, "must be a file's bytes, not int"),
        *(({"decode": {"image": decoder}}, "use decoders.Image()") for decoder in (Audio(), Json(), Text(), Npy())),
    ],
)
def test_a_mistake_is_named_and_skipping_is_no_way_out(images, options, told, on_error):
    message = message_of(images, on_error=on_error, **options)
    assert told in message
    assert "skip" not in message
    assert "damaged" not in message


def test_skipping_is_advice_for_damage_alone():
    good, decode = {"x": image_of(0)}, {"x": Image(8)}
    for data in ([{"x": image_of(0)[:-99]}], [good, {"x": b"<html>Not found"}], [good, {"x": None}]):
        assert 'on_error="skip"' in message_of(data, decode=decode)
    assert "skip" not in message_of([good], transform=lambda _: 1 / 0)
    captions = message_of([{"x": b"a cat"}] * 9, decode=decode)
    assert "the right decoder" in captions
    assert "skip" not in captions


def test_sound_samples_are_left_out_only_while_they_are_rare(caplog):
    jpg, png, options = {"jpg": b"1"}, {"png": b"1"}, {"decode": {"jpg": Json()}, "on_error": "skip"}
    assert valid_indices(Loader([{"jpg": b"{"}] * 3 + [jpg, png, jpg], 6, **options)) == [3, 5]
    assert "no field 'jpg'" in caplog.text
    assert "4 of 8 samples are sound" in message_of([jpg, png] * 9, **options)


@pytest.mark.parametrize("cache", [False, True])
def test_a_mask_must_line_up_with_its_image(node, store, prefix, cache):
    def mask_of(size):
        PIL.Image.new("L", size).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    masks = enumerate(map(mask_of, [(48, 40), (24, 20), (40, 48)]))
    store.put(f"{prefix}0.tar", tar_of(m for n, mask in masks for m in ((f"{n}.jpg", image_of(n)), (f"{n}.png", mask))))
    data = tiercache.dataset(prefix)

    def decode(crop):
        return {"jpg": Image(8, crop, cache=cache), "png": Image(8, crop, mode="P", cache=cache)}

    assert "the mask 'png' is (48, 40) where the image 'jpg' is (40, 48)" in message_of(data, decode=decode("center"))
    assert "the mask 'png' is (20, 24)" in message_of(data, decode=decode("random"))


@pytest.mark.parametrize(
    ("make", "told"),
    [
        (lambda: Loader([1], 10**9), "batch_size cannot be 1000000000: the limit is 16,777,216"),
        (lambda: Image(10**6), "size=1000000 is too large: the limit is"),
        (lambda: Image(resize=(10**6, 10**6)), "resize=.* is too large"),
        (lambda: Augment(10**6), "size=1000000 is too large"),
        (lambda: Pad(length=10**10), "length cannot be 10000000000: the limit is"),
        (lambda: Loader(range(10**6), 10**6, decode={"x": Image(resize=10**4)}), "not enough memory.*resize=10000"),
        (lambda: Loader([1], 1, processes=10**6), "processes cannot be 1000000: the limit is"),
        (lambda: Loader(range(10**6), 10**6, decode={"x": Image(10**4)}), r"batch_size=1000000 with.*Image\(\(10000"),
    ],
)
def test_arguments_past_a_limit_are_refused_at_once(make, told):
    with pytest.raises(ConfigError, match=told):
        make()


def test_a_huge_seq_len_is_refused(tokens, prefix):
    with pytest.raises(ConfigError, match="seq_len cannot be 2000000000: the limit is"):
        tiercache.dataset(f"{prefix}tokens/", dtype="int32", seq_len=2 * 10**9)


def run(program):
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=150, check=False)
    return result.returncode, result.stdout, result.stderr


def test_under_a_memory_cap_a_huge_batch_size_is_one_batch_and_a_huge_batch_is_named():
    program = """
import os, resource
os.environ.update(OPENBLAS_NUM_THREADS="1", MALLOC_ARENA_MAX="2", LOCAL_WORLD_SIZE="1000")
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
import numpy as np, tiercache.decoders
from tiercache_adapters.numpy import Loader
print([sorted(batch.tolist()) for batch in Loader(range(3), 1 << 24, shuffle=True)])
for options in {"decode": {"x": tiercache.decoders.Pad(length=10**8)}}, {"transform": lambda _: np.empty(10**9)}:
    try:
        list(Loader([{"x": [1]}] * 8, 8, **options))
    except tiercache.ConfigError as error:
        print(error)
"""
    code, out, err = run(program)
    assert (code, err) == (0, "")
    whole, padded, transformed = out.splitlines()
    assert whole == "[[0, 1, 2]]"
    assert "length=100000000" in padded
    assert "batch_size=8: this process may use 3.0 GiB" in transformed


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "code"), [("break", 0), ("sys.exit(3)", 3), ("raise KeyError", 1)])
def test_exiting_with_live_iterators_prints_no_traceback_of_ours(ending, code):
    """Python clears the globals of modules that are still held, latest first, and only then closes these iterators."""
    program = f"""
import sys
from tiercache_adapters.numpy import Loader
sys.held = list(sys.modules.values())
passes = [iter(Loader(range(99), 2, transform=float, processes=count)) for count in (1, 0)]
for _ in zip(*passes):
    {ending}
"""
    status, _, err = run(program)
    assert (status, err.count("Traceback"), "tiercache" in err) == (code, code == 1, False)
