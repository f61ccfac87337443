"""WAV files with wrong size fields, and batches of several sample rates."""

import struct

import numpy as np
import pytest

import tiercache
from tests.decoders.test_values import noise, sound_of
from tests.formats.shards import tar_of
from tests.frameworks.examples import run_example
from tiercache import ConfigError, SampleError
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


def tone(hertz, rate, channels=1):
    """Half a second at half of full scale."""
    return np.tile(0.5 * np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate)[:, None], channels)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_resampling_keeps_pitch_timing_and_channels(rate):
    sound = Audio(16000, resample=True)(sound_of(tone(440, rate, 2) * [1, -1], rate, "FLAC"))
    assert (sound.dtype, sound.shape, sound.flags.c_contiguous) == (np.float32, (2, 8000), True)
    assert np.abs(sound.T - tone(440, 16000, 2) * [1, -1])[200:-200].max() < 1e-3


def test_resampling_leaves_no_alias_and_no_change_at_the_right_rate():
    assert np.abs(Audio(16000, resample=True)(sound_of(tone(12000, 48000), 48000))[:, 200:-200]).max() < 1e-3
    assert np.array_equal(Audio(16000, resample=True)(WAV), Audio()(WAV))
    assert Audio(16000, resample=True)(sound_of(noise(0, 1), 8000)).shape == (1, 0)


def test_resampling_needs_a_rate_and_keeps_to_its_limits():
    with pytest.raises(ConfigError, match=r"Audio\(16000, resample=True\)"):
        Audio(resample=True)
    with pytest.raises(SampleError, match="1 Hz is over 1000 times"):
        Audio(16000, resample=True)(sound_of(FRAMES, 1))
    with pytest.raises(SampleError, match="over 4 GiB"):
        Audio(16000, resample=True)(sound_of(np.zeros(1_100_000, np.int16), 16))


def test_the_documented_example_batches_several_rates(node, store, prefix):
    clips = {f"{rate}.flac": sound_of(tone(440, rate, n + 1), rate, "FLAC") for n, rate in enumerate((8000, 44100))}
    store.put(prefix + "0.tar", tar_of(clips.items()))
    names = {"tiercache": tiercache, "decoders": tiercache.decoders, "Loader": Loader}
    made = run_example("decoders.md", "Audio", {"s3://bucket/speech/": prefix}, **names)
    assert (made["sound"].shape, made["frames"].tolist()) == ((2, 1, 8000), [8000, 8000])
