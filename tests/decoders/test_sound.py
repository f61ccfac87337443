"""WAV files with wrong size fields, and batches of several sample rates."""

import struct

import numpy as np
import pytest

from tests.decoders.test_values import noise, sound_of
from tiercache import SampleError
from tiercache.decoders import Audio, Pad
from tiercache_adapters.numpy import Loader

FRAMES = noise(4000, 1)
WAV = sound_of(FRAMES)
LIST = b"LIST\x04\0\0\0INFO"
UNKNOWN = 0xFFFFFFFF


def stating(riff, sound, tail=b""):
    data = bytearray(WAV + tail)
    data[4:8], data[40:44] = struct.pack("<I", len(data) - 8 if riff is None else riff), struct.pack("<I", sound)
    return bytes(data)


@pytest.mark.parametrize("tail", [b"", LIST])
@pytest.mark.parametrize(
    ("riff", "sound"),
    [
        *((None, sound) for sound in (0, 1, 4000, 7998, 8000, 8002, 8036, 8044, 16000, 0x7FFFFFFF, UNKNOWN)),
        *((riff, 8000) for riff in (0, 36, 100, 8000, 8044, 99999, UNKNOWN)),
        *((riff, sound) for riff in (0, 36, UNKNOWN) for sound in (0, UNKNOWN)),
    ],
)
def test_a_wrong_size_gives_all_of_the_frames(riff, sound, tail):
    assert np.array_equal(Audio()(stating(riff, sound, tail)), FRAMES.T / 32768)


@pytest.mark.parametrize("tail", [bytes(100), b"TAG" + b"x" * 125, LIST[:-2], b"\n"])
def test_what_follows_the_sound_is_not_sound(tail):
    assert Audio()(WAV + tail).shape == (1, 4000)


def test_a_cut_file_is_an_error_wherever_either_size_tells():
    cut = [
        WAV[:-44],
        WAV[:-36],
        WAV[:44],
        stating(None, 0)[:-100],
        stating(None, UNKNOWN)[:-100],
        stating(0, 8000)[:999],
    ]
    for data in (*cut, stating(UNKNOWN, UNKNOWN)[:44]):
        with pytest.raises(SampleError, match="cut short"):
            Audio()(data)
    with pytest.raises(SampleError, match="4000 more follow"):
        Audio()(stating(4036, 4000))


def clips(*rates):
    return [{"x": sound_of(noise(10, 1), rate)} for rate in rates]


@pytest.mark.parametrize(
    "options",
    [
        {"decode": {"x": Audio()}},
        {"decode": {"x": Pad(Audio())}, "on_error": "skip"},
        {"decode": {"x": Audio()}, "processes": 1},
        {"decode": {"x": lambda data: Audio()(data)[:, :5]}, "collate": list},
        {"transform": lambda sample: Audio()(sample["x"])},
    ],
)
def test_a_batch_never_mixes_rates(options):
    loader = Loader(clips(8000, 8000, 8000, 44100), 4, **options)
    with loader, pytest.raises(SampleError, match=r"0 has 8000 Hz, and 3 has 44100 Hz") as raised:
        list(loader)
    assert "skip" not in str(raised.value)


def test_fields_may_differ_in_rate_and_batches_that_do_are_told_of(caplog):
    pairs = [{"x": low["x"], "y": high["x"]} for low, high in zip(clips(8000, 8000), clips(16000, 16000), strict=True)]
    assert len(list(Loader(pairs, 2, decode={"x": Audio(), "y": Audio()}))) == 1
    assert not caplog.text
    assert len(list(Loader(clips(8000, 44100, 16000), 1, decode={"x": Audio()}))) == 3
    assert caplog.text.count("sample rate") == 1


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_another_rate_than_the_stated_one_is_never_skipped(on_error):
    with pytest.raises(SampleError, match="44100 Hz, not 8000") as raised:
        list(Loader(clips(8000, 44100), 2, decode={"x": Audio(8000)}, on_error=on_error))
    assert "skip" not in str(raised.value)
