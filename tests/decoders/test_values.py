"""Decoders called on a file's bytes, against the libraries that wrote the files."""

import io
import pickle
import struct
import sys
import wave

import numpy as np
import PIL.Image
import pytest
import soundfile

from tests.samples import corpus, image_of
from tiercache import ConfigError, SampleError, decoders


def npy_of(array):
    file = io.BytesIO()
    np.save(file, array, allow_pickle=True)
    return file.getvalue()


def sound_of(frames, rate=16000, format="WAV", subtype="PCM_16"):
    file = io.BytesIO()
    soundfile.write(file, frames, rate, subtype, format=format)
    return file.getvalue()


def noise(frames, channels):
    return np.random.default_rng(frames).integers(-32768, 32768, (frames, channels), np.int16)


@pytest.mark.parametrize("format", ["WEBP", "JPEG2000"])
def test_images_agree_with_pillow_and_a_cut_one_is_refused(format):
    data = image_of(3, (96, 64), format)
    image = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    assert (decoders.Image()(data) == np.asarray(image).transpose(2, 0, 1)).all()
    resized = np.asarray(image.resize((48, 32), PIL.Image.Resampling.BILINEAR))[:, 8:40].transpose(2, 0, 1)
    assert np.abs(decoders.Image(32)(data).astype(int) - resized).mean() < 2
    for length in (20, len(data) // 2, len(data) - 10):
        with pytest.raises(SampleError):
            decoders.Image(32)(data[:length])


@pytest.mark.parametrize(("format", "options"), [("WEBP", {"lossless": True}), ("JPEG2000", {"no_jp2": True})])
@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_grey_and_transparent_images_give_three_channels(format, options, mode):
    image, file = PIL.Image.open(io.BytesIO(image_of(4))).convert(mode), io.BytesIO()
    image.save(file, format, **options)
    assert (decoders.Image()(file.getvalue()) == np.asarray(image.convert("RGB")).transpose(2, 0, 1)).all()


@pytest.mark.parametrize(("format", "subtype"), [("WAV", "PCM_16"), ("WAV", "PCM_24"), ("FLAC", "PCM_16")])
@pytest.mark.parametrize("channels", [1, 2])
def test_audio_is_float32_channels_by_frames(format, subtype, channels):
    frames = noise(5000, channels)
    data = sound_of(frames, 16000, format, subtype)
    decoded = decoders.Audio(16000)(data)
    assert decoded.dtype == np.float32
    assert np.array_equal(decoded, frames.T / 32768)
    assert np.allclose(decoders.Audio(16000, mono=True)(data), frames.mean(axis=1)[None] / 32768)


def test_a_wav_file_from_a_pipe_states_no_length():
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(noise(100, 1).tobytes())
    data = bytearray(file.getvalue())
    data[4:8] = data[40:44] = struct.pack("<I", 0xFFFFFFFF)
    assert np.array_equal(decoders.Audio(8000)(data), noise(100, 1).T / 32768)


def test_another_sample_rate_is_refused():
    with pytest.raises(SampleError, match="44100 Hz, not 16000"):
        decoders.Audio(16000)(sound_of(noise(10, 1), 44100))


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_cut_audio_is_refused(format):
    data = sound_of(noise(20000, 2), format=format)
    for length in (0, 10, 30, 42, 100, len(data) // 2, len(data) - 4):
        with pytest.raises(SampleError, match="cut short"):
            decoders.Audio(16000)(data[:length])


def test_damaged_flac_is_refused():
    data = bytearray(sound_of(noise(20000, 2), format="FLAC"))
    data[len(data) // 2] ^= 0x10
    with pytest.raises(SampleError):
        decoders.Audio(16000)(data)


def test_audio_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(ConfigError, match=r"tiercache\[audio\]"):
        decoders.Audio(16000)


@pytest.mark.parametrize(
    "array", [np.arange(6, dtype=">i2").reshape(2, 3), np.eye(3, 2, order="F"), np.array(2.5), np.array(["a", "bc"])]
)
def test_npy(array):
    decoded = decoders.Npy()(npy_of(array))
    assert (decoded.dtype, decoded.flags.writeable) == (array.dtype, True)
    assert np.array_equal(decoded, array)


def test_npy_files_of_the_corpus():
    for path in corpus("npy").glob("*.npy"):
        assert np.array_equal(decoders.Npy()(path.read_bytes()), np.load(path))


def test_pickled_arrays_need_consent():
    data = npy_of(np.array([{"a": 1}]))
    with pytest.raises(SampleError, match="allow_pickle=True"):
        decoders.Npy()(data)
    assert decoders.Npy(allow_pickle=True)(data).tolist() == [{"a": 1}]


def test_damaged_npy_is_refused():
    data = npy_of(np.arange(100))
    huge = data.replace(b"(100,), }" + b" " * 14, b"(10000000000000000,), }")
    for bad in (b"", data[:7], data[:50], data[:-1], huge, data.replace(b"100,", b" 99,"), pickle.dumps([1])):
        with pytest.raises(SampleError, match=r"\.npy file"):
            decoders.Npy()(bad)


@pytest.mark.parametrize(
    ("data", "value"),
    [(b'{"a": [1, "\xc3\xa9"]}', {"a": [1, "é"]}), (b"\xef\xbb\xbf[1]\r\n", [1]), (b"7\n", 7), (b"007", 7), ("-1", -1)],
)
def test_json(data, value):
    assert decoders.Json()(data) == value


@pytest.mark.parametrize("data", [b"", b'{"a": ', b'"\xff"', b"[" * 100_000, 5])
def test_damaged_json_is_refused(data):
    with pytest.raises(SampleError, match="JSON"):
        decoders.Json()(data)


def test_a_file_may_come_as_a_flat_array_of_bytes():
    data = image_of(1)
    assert np.array_equal(decoders.Image(8)(np.frombuffer(data, np.uint8)), decoders.Image(8)(data))
    with pytest.raises(SampleError, match="a file's bytes, not ndarray"):
        decoders.Image(8)(np.zeros((8, 8, 3), np.uint8))


def test_text():
    assert decoders.Text()("\ufeffé\r\nb".encode()) == decoders.Text()("é\nb".encode("utf-16")) == "é\nb"
    with pytest.raises(SampleError, match=r"not UTF-8 text \(byte 3\)"):
        decoders.Text()("café".encode("latin-1"))


@pytest.mark.parametrize(
    "make",
    [
        lambda: decoders.Audio(0.5),
        lambda: decoders.Npy(allow_pickle="no"),
        lambda: decoders.Pad(512),
        lambda: decoders.Pad(decoders.Npy),
        lambda: decoders.Pad(value="x"),
        lambda: decoders.Pad(length=0),
        lambda: decoders.Example(["image"]),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(ConfigError):
        make()


def test_decoders_pickle():
    inner = {"a": decoders.Pad(decoders.Audio(8000, mono=True), length=5), "b": decoders.Npy(), "c": decoders.Json()}
    decoder = decoders.Example(inner | {"d": decoders.Text()})
    assert repr(pickle.loads(pickle.dumps(decoder))) == repr(decoder)


def test_sound_at_any_rate_and_a_cut_rf64_file():
    soundfile.write(file := io.BytesIO(), np.full(100, 0.5), 22050, format="RF64")
    assert decoders.Audio()(file.getvalue()).tolist() == [[0.5] * 100]
    with pytest.raises(SampleError, match="160 of 200 bytes"):
        decoders.Audio()(file.getvalue()[:-40])
