"""The video format's clips are the frames of a full decode, read by byte range."""

import io
import pickle
import struct

import av
import numpy as np
import pytest

import tiercache
from benchmarks.video_files import LAYOUTS, full_decode
from tests.video.helpers import copied, frames, packets, video
from tiercache import decoders
from tiercache.errors import ConfigError, DatasetError, SampleError
from tiercache_adapters.numpy import Loader

QUICK = ("h264.mp4", "h264-open.mp4", "h264-trimmed.mp4", "hevc.mov", "vp9.mp4", "av1.mp4", "h264.mkv")


def decoded(data):
    return [decoders.Video()(sample["video"]) for sample in data.__getitems__(range(len(data)))]


def check_every_clip(store, url, file, step):
    store.put(url, file)
    data, (pixels, seconds) = tiercache.dataset(url, format="video", frames=3, step=step, stride=1), full_decode(file)
    assert len(data) == len(pixels) - 2 * step
    for start, clip in enumerate(decoded(data)):
        assert np.array_equal(clip, pixels[start::step][:3]), start
    return data, seconds


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LAYOUTS]
)
def test_every_clip_has_the_frames_of_a_full_decode(store, prefix, name):
    data, seconds = check_every_clip(store, prefix + name, video(name), 2)
    if name != "h264.avi":  # whose frames have no times of their own
        assert data.column("start_seconds") == pytest.approx(seconds[: len(data)])
    assert np.array_equal(decoders.Video()(video(name)), frames(name))


@pytest.mark.parametrize("name", ["h264.mkv", "vp9.webm", "h264-fragments.mp4"])
def test_clips_of_other_containers_are_ranges_once_indexed(store, prefix, name, monkeypatch):
    monkeypatch.setattr("tiercache._formats.video.containers._LEAST_RANGED_BYTES", 0)
    data, _ = check_every_clip(store, prefix + name, video(name), 2)
    clip = data[16]["video"]
    assert len(clip) < len(video(name)) / 2
    heard, whole = decoders.Video(audio=True)(clip), decoders.Video(audio=True)(video(name))
    first, count = round(data[16]["start_seconds"] * whole["sample_rate"]), round(0.6 * whole["sample_rate"])
    assert heard["audio"].std() == pytest.approx(whole["audio"][:, first : first + count].std(), rel=0.05)
    assert heard["audio"].shape == (2, count)


def test_matroska_that_was_cut_at_an_open_group(store, prefix):
    def from_second_keyframe(packets):
        rest = packets[[packet.is_keyframe for packet in packets].index(True, 1) :]
        start = rest[0].pts
        assert rest[1].pts < start
        for packet in rest:
            packet.pts, packet.dts = packet.pts - start, packet.dts - start
        return rest

    file = copied(video("h264-open.mp4"), "matroska", from_second_keyframe, avoid_negative_ts="disabled")
    check_every_clip(store, prefix + "a.mkv", file, 1)


def test_vp8_packets_that_are_never_shown_are_no_frames(store, prefix):
    def hiding_one(packets):
        memoryview(packets[3])[0] &= ~0x10
        return packets

    data, _ = check_every_clip(store, prefix + "a.webm", copied(video("vp8.webm"), "webm", hiding_one), 1)
    assert len(data) == 39 - 2


def test_b_frames_without_their_times_never_give_other_frames(store, prefix):
    def timed_as_decoded(packets):
        for packet in packets:
            packet.pts = packet.dts = packet.dts + 2048
        return packets

    store.put(prefix + "a.mp4", copied(video(), "mp4", timed_as_decoded))
    causes = []
    for start, sample in enumerate(tiercache.dataset(prefix, frames=2, stride=1)):
        try:
            assert np.array_equal(decoders.Video()(sample["video"]), frames()[start : start + 2])
        except SampleError as error:
            causes.append(str(error))
    assert causes
    assert all("B-frames" in cause for cause in causes)


def with_edits(file, *edits):
    """The file, whose index is at its end, with these edits of milliseconds and ticks."""
    file, at = bytearray(file), file.rindex(b"elst")
    file[at + 8 : at + 24] = struct.pack(">I", len(edits)) + b"".join(struct.pack(">III", *e, 1 << 16) for e in edits)
    for box in (file.rindex(kind) - 4 for kind in (b"moov", b"trak", b"edts", b"elst")):
        struct.pack_into(">I", file, box, struct.unpack_from(">I", file, box)[0] + 12 * (len(edits) - 1))
    return bytes(file)


@pytest.mark.parametrize(("edits", "count"), [([(2050, 13000)], 20), ([(1000, 22528), (1200, 5120)], 22)])
def test_edit_lists_choose_the_frames(store, prefix, edits, count):
    data, _ = check_every_clip(store, prefix + "a.mp4", with_edits(video(), *edits), 1)
    assert abs(len(data) + 2 - count) <= 1


@pytest.mark.parametrize("name", ["h264-open.mp4", "hevc-open.mp4"])
@pytest.mark.parametrize("step", [1, 3])
def test_clips_cross_from_one_edit_into_an_open_group_of_the_next(store, prefix, name, step):
    check_every_clip(store, prefix + "a.mp4", with_edits(video(name), (500, 2048), (1200, 2048 + 23 * 1024)), step)


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv"])
@pytest.mark.parametrize("turn", [(90,), (180,), (-90,), (0, True), (90, True)])
def test_frames_are_upright(store, prefix, name, turn):
    store.put(prefix + name, video(name, turn=turn))
    expected = np.rot90(frames(name, turn=turn)[:4], turn[0] // 90, (2, 3))[..., :: -1 if turn[1:] else 1]
    assert np.array_equal(decoders.Video()(tiercache.dataset(prefix, frames=4)[0]["video"]), expected)


def test_clips_lie_end_to_end_with_labels_and_short_files_are_listed(store, prefix):
    files = {"run/a.MP4": video(), "sit/b.mp4": video(count=20), "sit/c.mp4": video(count=5), "README.md": b"#"}
    for key, file in files.items():
        store.put(prefix + key, file)
    data = tiercache.dataset(prefix, format="video", frames=8, step=2)
    assert list(data.keys) == ["run/a.MP4:0", "run/a.MP4:1", "sit/b.mp4:0"]
    assert (data.classes, data.column("label").tolist()) == (["run", "sit"], [0, 0, 1])
    assert data[1].keys() == {"__key__", "video", "start_seconds", "label"}
    assert data[1]["start_seconds"] == pytest.approx(1.6)
    assert data.skipped == [f"{prefix}sit/c.mp4 is too short: it has 5 frames, and a clip spans 15"]
    assert pickle.loads(pickle.dumps(data))[2] == data[2]
    assert "label" not in tiercache.dataset(prefix + "run/", format="video")[0]
    assert tiercache.dataset(prefix + "run/")[0]["data"] == video()


def test_splits_hold_the_classes(store, prefix):
    for key in ("train/run/a.mp4", "train/sit/b.mp4", "val/sit/c.mp4"):
        store.put(prefix + key, video())
    with pytest.raises(ConfigError, match="has the splits train, val"):
        tiercache.dataset(prefix, frames=40)
    assert tiercache.dataset(prefix, frames=40, split="all").column("label").tolist() == [0, 1, 1]
    assert tiercache.dataset(prefix, frames=40, split="val", classes=["run", "sit"])[0]["label"] == 1


def test_fps_samples_by_time_and_never_repeats_a_frame(store, prefix):
    files = {"a.mp4": video(rate=25), "b.mp4": video("h264-variable.mp4"), "slow.mp4": video(rate=5)}
    for key, file in files.items():
        store.put(prefix + key, file)
    data = tiercache.dataset(prefix, frames=4, fps=10)
    assert list(data.keys) == [f"{key}:{number}" for key in ("a.mp4", "b.mp4") for number in range(4)]
    assert "slow.mp4 is slower than fps=10" in data.skipped[0]
    for key, clip in zip(data.keys, decoded(data), strict=True):
        (pixels, seconds), times = full_decode(files[key[:5]]), (4 * int(key[6:]) + np.arange(4)) / 10
        assert np.array_equal(clip, pixels[abs(seconds - times[:, None] + 1e-6).argmin(axis=1)])


@pytest.mark.parametrize("name", ["h264.mp4", "h264-index-first.mp4"])
def test_opening_reads_the_index_and_a_clip_one_range(store, prefix, name):
    store.put(prefix + name, file := video(name, count=80, sides=(96, 128)))
    store.clear_log()
    data = tiercache.dataset(prefix, format="video", frames=4)
    index_bytes = struct.unpack_from(">I", file, file.rindex(b"moov") - 4)[0]
    assert store.totals()["get"] == 2
    assert store.totals()["bytes"] <= index_bytes + 512
    store.clear_log()
    with Loader(data.select([7]), 1, decode={"video": decoders.Video()}) as loader:
        (batch,) = loader
    assert np.array_equal(batch["video"][0], frames(name, count=80, sides=(96, 128))[28:32])
    assert store.totals()["get"] == 1
    assert store.totals()["bytes"] < len(file) / 6


def test_a_saved_manifest_keeps_the_keyframes(store, prefix, tmp_path):
    store.put(prefix + "a.mp4", video())
    (data := tiercache.dataset(prefix, frames=4, step=2)).save(path := tmp_path / "clips.tiercache")
    assert tiercache.dataset(path, frames=4)[3] == data[3]
    with pytest.raises(ConfigError, match="made with another frames"):
        tiercache.dataset(path, frames=5)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("h264-index-first.mp4", r"cut short at \d\.\d\d s"),
        ("h264.mp4", "with no index"),
        ("h264.mkv", r"cut short at \d\.\d\d s"),
        ("mpeg4.avi", r"cut short at \d\.\d\d s"),
        ("h264-fragments.mp4", r"cut short at \d\.\d\d s"),
        ("h264.ts", r"cut short at \d\.\d\d s"),
    ],
)
def test_a_cut_file_is_named_or_skipped(store, prefix, name, cause):
    store.put(prefix + name, video(name)[: len(video(name)) * 2 // 3 | 1])
    store.put(prefix + "whole.mp4", video())
    with pytest.raises(DatasetError, match=f"{name}: it .*{cause}"):
        tiercache.dataset(prefix, frames=8)
    data = tiercache.dataset(prefix, frames=8, on_error="skip")
    assert (len(data), len(data.skipped)) == (5, 1)


@pytest.mark.parametrize("name", ["h264.mkv", "vp9.webm"])
@pytest.mark.parametrize("muxing", [{}, {"live": "1"}])
def test_matroska_with_a_hole_or_without_its_last_bytes_is_refused(store, prefix, name, muxing):
    file = copied(video(name), "matroska", list, **muxing)
    with av.open(io.BytesIO(file)) as opened:
        places = [packet.pos for packet in opened.demux() if packet.size]
    store.put(prefix + "whole.mkv", file + bytes(100))
    assert len(tiercache.dataset(prefix + "whole.mkv", frames=8)) == 5
    holed = [file[:at] + bytes(4) + file[at + 4 :] for at in (places[20] - 3, places[20])]
    for number, bad in enumerate([*holed, file[: places[-1] + 5]]):
        store.put(url := f"{prefix}{number}.mkv", bad)
        with pytest.raises(DatasetError, match=r"(damaged|cut short) at \d\.\d\d s"):
            tiercache.dataset(url, frames=8)


def test_mpeg_ts_opens_with_packets_of_each_size_and_without_its_first_bytes(store, prefix):
    plain, timed = video("h264.ts"), copied(video("h264.ts"), "mpegts", list, mpegts_m2ts_mode="1")
    corrected = b"".join(plain[at : at + 188] + bytes(16) for at in range(0, len(plain), 188))
    store.put_many(
        {f"{prefix}{at}.ts": file for at, file in enumerate([plain, timed, corrected, plain[100:] + bytes(9)])}
    )
    assert len(tiercache.dataset(prefix, format="video", frames=8)) == 4 * 5


def test_hevc_in_mpeg_ts_that_ends_inside_a_frame_is_refused_or_right(store, prefix):
    file, refused = copied(video("hevc-open.mp4"), "mpegts", list), 0
    whole = {frame.tobytes() for frame in full_decode(file)[0]}
    for end in range(len(file), len(file) - 24 * 188, -188):
        store.put(url := f"{prefix}{end}.ts", file[:end])
        try:
            tiercache.dataset(url, format="video", frames=1)
        except DatasetError:
            assert end < len(file)
            refused += 1
        else:
            assert {frame.tobytes() for frame in full_decode(file[:end])[0]} <= whole
    assert refused


@pytest.mark.parametrize("name", ["h264.mp4", "hevc.mov", "vp9.mp4", "av1.mp4"])
def test_a_damaged_clip_is_named_with_its_time_or_skipped(store, prefix, name):
    at, size, _ = [packet for packet in packets(video(name)) if packet[2]][2]
    store.put(prefix + name, video(name)[:at] + bytes(size) + video(name)[at + size :])
    data, decode = tiercache.dataset(prefix, frames=8), {"video": decoders.Video(16)}
    with (
        pytest.raises(SampleError, match=rf"{name}:2 .* damaged at 1\.\d0 s.*skip"),
        Loader(data, 5, decode=decode) as bad,
    ):
        list(bad)
    with Loader(data, 5, shuffle=False, decode=decode, on_error="skip") as loader:
        assert next(iter(loader))["__valid__"].tolist() == [True, True, False, True, True]


def test_a_frame_that_the_codec_would_mend_is_damage():
    at, size, _ = packets(video())[8]
    with pytest.raises(SampleError, match=r"damaged at 0\.80 s"):
        decoders.Video()(video()[: at + size // 2] + bytes(size - size // 2) + video()[at + size :])


@pytest.mark.slow
def test_a_damaged_index_never_gives_another_kind_of_error():
    file, rng, refused = video("h264-index-first.mp4", count=8), np.random.default_rng(0), 0
    for at in rng.integers(0, file.index(b"mdat"), 150):
        try:
            assert len(decoders.Video(8, frames=4, audio=True)(file[:at] + b"\xff" + file[at + 1 :])["video"]) == 4
        except SampleError:
            refused += 1
    assert refused > 5


@pytest.mark.parametrize(
    ("box", "offset", "value", "cause"),
    [
        (b"moov", -4, b"\x7f\0\0\0", "over the limit of 128 MiB"),
        (b"avc1", 28, b"\xff\xff\xff\xff", "over the limit of 8192x8192"),
        (b"stsz", 12, b"\x7f\0\0\0", "index is damaged"),
    ],
)
def test_limits(store, prefix, box, offset, value, cause):
    at = video().rindex(box) + offset
    store.put(prefix + "a.mp4", video()[:at] + value + video()[at + 4 :])
    with pytest.raises(DatasetError, match=cause):
        tiercache.dataset(prefix, format="video")


@pytest.mark.parametrize(
    "options", [{"frames": 0}, {"step": 1.5}, {"fps": 0}, {"fps": 5, "step": 2}, {"stride": "any"}, {"stride": 0}]
)
def test_bad_options_are_named(store, prefix, options):
    store.put(prefix + "a.mp4", video())
    with pytest.raises(ConfigError, match=next(iter(options))):
        tiercache.dataset(prefix, format="video", **options)
