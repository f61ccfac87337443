"""Clips of videos: their frames, their bytes and requests, and their rate against PyAV in a stock DataLoader."""

import gc
import io
import json
import os
import subprocess

import av
import numpy as np

from benchmarks import local, video_baseline
from benchmarks.harness import Row, drain, interleaved_rates, seconds_of
from benchmarks.video_baseline import BATCH_SIZE, FRAMES, RATE, SIDE, PyAvClips
from benchmarks.video_files import LAYOUTS, encoded, full_decode
from tiercache import decoders
from tiercache_adapters.torch import Loader

_FILES, _COPIES = 2, 8
_PREFIX = "s3://bench/videos/"
_CROPS = {"video": decoders.Video(SIDE, "random", flip=True)}


def _videos(bench):
    """H.264 of 854x480, a minute long, with a keyframe each second."""
    paths = [bench.directory / "videos" / f"{number}.mp4" for number in range(_FILES)]
    for number, path in enumerate(paths):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            options = {"preset": "ultrafast", "b": "2M"}
            file = encoded(options=options, count=60 * RATE, sides=(480, 854), rate=RATE, group=RATE, seed=number)
            (partial := path.with_suffix(".partial")).write_bytes(file)
            partial.rename(path)
    gc.collect()  # a forked worker that collected the encoders' threads would hang
    return paths


def _tenth(data):
    return data.select(np.random.default_rng(0).permutation(len(data))[: len(data) // 10])


def _clips(data):
    """Each clip's key and first frame."""
    return [(key, int(number) * FRAMES) for key, _, number in (key.rpartition(":") for key in data.keys)]


def _path(paths, key):
    return paths[int(key.removesuffix(".mp4").rpartition("-")[2])]


def video_frames(bench):
    clips = wrong = 0
    with bench.node() as node:
        for name, layout in LAYOUTS.items():
            bench.store.put(url := f"s3://bench/layouts/{name}", file := encoded(**layout))
            pixels = full_decode(file)[0]
            data = node.dataset(url, format="video", frames=8, stride=1)
            clips, wrong = clips + len(data), wrong + abs(len(pixels) - 7 - len(data))
            for start, sample in enumerate(data):
                wrong += not np.array_equal(decoders.Video()(sample["video"]), pixels[start : start + 8])
    measured = f"{clips - wrong} of {clips} clips are identical, in {len(LAYOUTS)} small files"
    yield Row("every clip of each codec and layout", "the frames of PyAV's full decode", measured, not wrong)


def video_bytes(bench):
    bench.copies(_PREFIX, paths := _videos(bench), _COPIES)
    group_bytes = {}
    for path in paths:
        with av.open(io.BytesIO(path.read_bytes())) as file:
            sizes = [entry.size for entry in file.streams.video[0].index_entries]
        group_bytes[path] = np.reshape(sizes, (-1, RATE)).sum(axis=1)
    with bench.node() as node:
        data = _tenth(node.dataset(_PREFIX, format="video"))
        with Loader(data, BATCH_SIZE, shuffle=True) as loader:
            totals = bench.fetched(lambda: drain(loader))
        groups = {(key, frame // RATE) for key, first in _clips(data) for frame in range(first, first + FRAMES)}
    ratio = totals["bytes"] / sum(group_bytes[_path(paths, key)][group] for key, group in groups)
    yield Row(
        "a tenth of the clips, shuffled, cold",
        "at most 1.2x the bytes of their groups of pictures; one GET a clip",
        f"{ratio:.2f}x; {totals['get']} GETs for {len(data)} clips",
        ratio <= 1.2 and totals["get"] <= len(data),
    )


def video_opening(bench):
    size_bytes = bench.copies("s3://bench/many-videos/", _videos(bench), 1000 // _FILES)
    with bench.node() as node:
        totals = bench.fetched(lambda: node.dataset("s3://bench/many-videos/", format="video"))
    yield Row(
        "opening 1,000 files",
        "at most 3 GETs each, and 2% of their bytes",
        f"{totals['get'] / 1000:.1f} GETs each, and {totals['bytes'] / size_bytes:.2%}",
        totals["get"] <= 3000 and totals["bytes"] <= 0.02 * size_bytes,
    )


def video_cold(bench):
    work, target = "a tenth of the clips, cold, against PyAV over s3fs", "3x, with a fifth of the bytes"
    if not (python := os.environ.get("PEERS_PYTHON")):
        yield Row(work, target, "not run: set `PEERS_PYTHON` to a python that has av, s3fs and torch")
        return
    bench.copies(_PREFIX, _videos(bench), _COPIES)
    clips = []

    def ours(node):
        data = _tenth(node.dataset(_PREFIX, format="video"))
        with Loader(data, BATCH_SIZE, shuffle=True, decode=_CROPS) as loader:
            drain(loader)
        clips.extend((_PREFIX + key, first) for key, first in _clips(data))

    def theirs(workers):
        bench.store.clear_log()
        command = [python, "-P", video_baseline.__file__, str(workers)]
        done = subprocess.run(command, input=json.dumps(clips), text=True, stdout=subprocess.PIPE, check=True)
        return float(done.stdout), bench.store.totals()["bytes"], workers

    with bench.node() as node:
        seconds, size_bytes = seconds_of(lambda: ours(node)), bench.store.totals()["bytes"]
    their_seconds, their_bytes, workers = min(map(theirs, (4, 8, 16)))
    yield Row(
        work,
        target,
        f"{their_seconds / seconds:.1f}x ({len(clips) / seconds:.0f} clips a second with opening, against "
        f"{len(clips) / their_seconds:.0f} in {workers} workers), with {size_bytes / their_bytes:.1%} of the bytes",
        their_seconds >= 3 * seconds and 5 * size_bytes <= their_bytes,
    )


def video_warm(bench):
    bench.copies(_PREFIX, paths := _videos(bench), _COPIES)
    with bench.node() as node:
        data = _tenth(node.dataset(_PREFIX, format="video"))
        clips = PyAvClips([(str(_path(paths, key)), first) for key, first in _clips(data)])
        with Loader(data, BATCH_SIZE, shuffle=True, decode=_CROPS) as loader:
            ours, *stock = interleaved_rates([loader, *local.loaders(clips, BATCH_SIZE, (2, 3))], len(data), 3)
    measured = f"{ours / max(stock):.2f}x ({ours:.0f} clips a second against {max(stock):.0f})"
    yield Row("random 224 crops, warm, against PyAV on local files", "1.5x", measured, ours >= 1.5 * max(stock))


CASES = (video_frames, video_bytes, video_opening, video_cold, video_warm)
