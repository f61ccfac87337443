"""`decoders.Video`, the sound of clips, and M4A and AAC files."""

import functools
import io
import pickle

import av
import numpy as np
import PIL.Image
import pytest

import tiercache
from benchmarks.video_files import LAYOUTS
from tests.video.helpers import frames, full_sound, video
from tiercache import decoders
from tiercache.errors import SampleError


@pytest.mark.parametrize("options", [{}, {"crop": "random", "flip": True}, {"resize": 40, "crop": "random"}])
def test_all_frames_get_the_crop_that_an_image_gets(options):
    decoder = pickle.loads(pickle.dumps(decoders.Video((24, 32), step=13, **options)))
    for seed in range(4):
        for ours, frame in zip(decoder.decode(video(), seed), frames()[::13], strict=True):
            PIL.Image.fromarray(frame.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
            assert np.array_equal(ours, decoders.Image((24, 32), **options).decode(png.getvalue(), seed))


@pytest.mark.parametrize(
    ("changes", "quarters"),
    [
        ({"sides": (50, 134), "turn": (90,)}, 1),
        ({"sides": (50, 134), "turn": (180,)}, 2),
        ({"sides": (50, 134), "pixels": "yuvj420p"}, 0),
        ({"sides": (50, 134), "options": (("x264-params", "colormatrix=bt709"),)}, 0),
        ({"sides": (48, 134), "options": (("x264-params", "interlaced=1"),)}, 0),
        ({"sides": (50, 134), "pixels": "yuv420p10le"}, 0),
        ({"sides": (51, 135), "name": "vp9.webm"}, 0),
    ],
)
def test_a_crop_has_the_pixels_of_the_whole_frame(changes, quarters):
    upright = np.rot90(frames(count=2, **changes)[0], quarters, (1, 2))
    PIL.Image.fromarray(upright.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
    for seed in range(8):
        ours = decoders.Video(16, "random").decode(video(count=2, **changes), seed)[0]
        assert np.array_equal(ours, decoders.Image(16, "random").decode(png.getvalue(), seed))


def test_a_whole_file_gives_its_first_frames_or_random_ones():
    assert np.array_equal(decoders.Video(frames=4, step=3)(video()), frames()[:12:3])
    decoder, starts = decoders.Video((48, 64), "random", resize=48, frames=4, step=3), set()
    for clip in (decoder.decode(video(), seed) for seed in range(8)):
        starts.add(start := next(at for at, frame in enumerate(frames()) if np.array_equal(frame, clip[0])))
        assert np.array_equal(clip, frames()[start::3][:4])
    assert len(starts) > 4
    with pytest.raises(SampleError, match="it has 40 frames, and a clip spans 41"):
        decoders.Video(frames=21, step=2)(video())


def test_the_wrong_bytes_and_the_wrong_options_are_named(store, prefix, tmp_path):
    store.put(prefix + "a.mp4", video())
    clip = tiercache.dataset(prefix, frames=4)[0]["video"]
    with pytest.raises(SampleError, match=r"give frames and step to tiercache\.dataset"):
        decoders.Video(frames=8)(clip)
    with pytest.raises(SampleError, match=r"use decoders\.Video"):
        decoders.Image()(clip)
    with pytest.raises(SampleError, match="no sound track"):
        decoders.Audio()(video())
    (tmp_path / "a.mp4").write_bytes(video())
    for data in (b"", b"words" * 100, clip[:-9], f"ffconcat version 1.0\nfile '{tmp_path}/a.mp4'\n".encode()):
        with pytest.raises(SampleError, match="not a video"):
            decoders.Video()(data)


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if "sound" in layout])
def test_a_clip_has_the_sound_of_its_period(store, prefix, name):
    store.put(prefix + name, video(name))
    sound, rate, lead_seconds = full_sound(video(name))
    sound = np.pad(sound, [(0, 0), (0, rate)])
    for sample in tiercache.dataset(prefix, frames=3, step=2, stride=7):
        clip = decoders.Video(8, audio=True)(sample["video"])
        assert (clip["audio"].shape, clip["sample_rate"]) == ((2, round(0.6 * rate)), rate)
        first, slack = round((lead_seconds + sample["start_seconds"]) * rate), rate // 1000 * (name[-1] in "mv")
        errors = (
            abs(clip["audio"] - sound[:, at : at + clip["audio"].shape[1]]).mean()
            for at in range(max(0, first - slack), first + slack + 1)  # Matroska's times are in milliseconds
        )
        assert min(errors) < 0.01, sample["__key__"]


@pytest.mark.slow
def test_sound_that_lies_apart_is_a_second_range(store, prefix, monkeypatch):
    monkeypatch.setattr("tiercache._formats.video.format._SOUND_GAP_BYTES", 1000)
    store.put(prefix + "a.mp4", file := video(count=200, sound="aac", is_sound_last=True))
    data = tiercache.dataset(prefix, frames=10)
    store.clear_log()
    clip = decoders.Video(audio=True)(data[2]["video"])
    assert store.totals()["get"] == 2
    assert abs(clip["audio"] - full_sound(file)[0][:, 32000:48000]).mean() < 0.01


@functools.cache
def sound_file(format):
    tone = np.sin(np.arange(32000, dtype=np.float32) / 5)[None] / 2
    with av.open(target := io.BytesIO(), "w", format) as file:
        stream, frame = file.add_stream("aac", 32000, layout="mono"), av.AudioFrame.from_ndarray(tone, "fltp", "mono")
        frame.sample_rate, frame.pts = 32000, 0
        file.mux(stream.encode(frame) + stream.encode())
    return target.getvalue()


@pytest.mark.parametrize("format", ["ipod", "mp4", "adts"])
def test_m4a_and_aac(format):
    file = sound_file(format)
    assert np.array_equal(sound := decoders.Audio(32000)(file), full_sound(file)[0])
    assert decoders.Audio(16000, resample=True)(file).shape == (1, sound.shape[1] // 2)
    if format == "adts":
        assert np.array_equal(decoders.Audio()(b"ID3\4\0\0\0\0\1\2" + bytes(130) + file), sound)
    with pytest.raises(SampleError, match="32000 Hz, not 8000"):
        decoders.Audio(8000)(file)
    with pytest.raises(SampleError, match="cut short"):
        decoders.Audio()(file[: len(file) // 2])
