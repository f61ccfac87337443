"""Clips in loaders, mixes and commands; and readers of the user's own."""

import itertools
import json

import av
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import tiercache
from tests.pages import run_page
from tests.video.helpers import frames, video
from tiercache import decoders
from tiercache_adapters import torch as adapter
from tiercache_adapters.numpy import Loader

DECODE = {"video": decoders.Video()}


@pytest.fixture
def folder(store, prefix):
    for number in range(6):
        store.put(f"{prefix}{number}.mp4", video())
    return prefix


def starts(batches):
    """The index and the first frame of each clip, which must have the frames that it says."""
    found = []
    for batch in batches:
        for index, seconds, clip in zip(batch["__index__"], batch["start_seconds"], batch["video"], strict=True):
            found.append((int(index), start := round(float(seconds) * 10)))
            assert np.array_equal(clip, frames()[start : start + 4])
    return found


def test_random_starts_follow_the_seed_the_epoch_and_the_index(folder):
    data = tiercache.dataset(folder, frames=4, stride="random")
    options = {"shuffle": True, "seed": 3, "decode": DECODE}
    with Loader(data, 2, **options) as loader, Loader(data, 2, **options) as resumed:
        first, head = starts(loader), starts(itertools.islice(rest := iter(loader), 1))
        resumed.load_state_dict(loader.state_dict())
        assert starts(resumed) == (tail := starts(rest))
    with Loader(data, 6, seed=3, shuffle=False, decode=DECODE) as same, Loader(data, 6, decode=DECODE) as other:
        assert starts(same) == sorted(first) != sorted(starts(other))
    assert len(first) == 6
    assert sorted(first) != sorted(head + tail)


def test_only_the_described_ranges_of_random_clips_are_fetched(store, folder):
    with Loader(tiercache.dataset(folder, frames=4, stride="random"), 6, seed=5, steps=1) as loader:
        store.clear_log()
        list(loader)
        described = {row["url"]: (row["offset"], row["offset"] + row["length"]) for row in loader.describe(0)}
    assert len(store.log()) == 6
    assert all(
        described[row.url][0] <= row.offset < row.offset + row.length <= described[row.url][1] for row in store.log()
    )


def test_each_repeat_in_a_mix_has_its_own_start(folder):
    one, many = tiercache.dataset(folder + "0.mp4", frames=4, stride="random"), tiercache.dataset(folder, frames=4)
    data = tiercache.mix({"one": (one, 1), "many": (many.select(range(8)), 1)})
    with (
        Loader(data, 16, shuffle=True, decode=DECODE) as whole,
        Loader(data, 16, shuffle=False, decode=DECODE) as again,
    ):
        (batch,) = whole
        assert len(starts([batch])) == len(starts(again)) == 16
    assert len(set(batch["start_seconds"][np.array(batch["__source__"]) == "one"])) > 3


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stock_dataloader_gets_the_loaders_random_clips(folder, workers):
    data = tiercache.dataset(folder, frames=4, stride="random")
    stock = torch.utils.data.DataLoader(data, 3, sampler=adapter.Sampler(data, 3, seed=2), num_workers=workers)
    with adapter.Loader(data, 3, shuffle=True, seed=2, decode=DECODE, processes=workers) as loader:
        for _ in range(2):
            assert [b["start_seconds"].tolist() for b in stock] == [b["start_seconds"].tolist() for b in loader]


def seconds_in(loader):
    return [start for batch in loader for start in batch["start_seconds"].tolist()]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stock_dataloader_alone_gets_new_clips_each_epoch(folder, workers):
    data = tiercache.dataset(folder, frames=4, stride="random")
    stock = torch.utils.data.DataLoader(data, 3, num_workers=workers, persistent_workers=bool(workers))
    assert seconds_in(stock) != seconds_in(stock)
    assert data[2] == data[2]


@pytest.mark.parametrize("wrap", [lambda data: Subset(data, [5, 1, 2, 3]), lambda data: ConcatDataset([data, data])])
def test_random_clips_keep_their_seeds_inside_torchs_wrappers(folder, wrap):
    data = wrap(tiercache.dataset(folder, frames=4, stride="random"))
    stock = torch.utils.data.DataLoader(data, 2, sampler=adapter.Sampler(data, 2, seed=2))
    with adapter.Loader(data, 2, shuffle=True, seed=2) as loader:
        for _ in range(2):
            assert seconds_in(stock) == seconds_in(loader)


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_sampler_of_ones_own_gets_random_clips_and_resumes_them(store, folder, is_batched):
    def stock():
        if is_batched:
            sampler = adapter.PrefetchSampler(data, [[0, 1, 2], [3, 4, 5]])
            return sampler, torch.utils.data.DataLoader(data, batch_sampler=sampler)
        return (sampler := adapter.PrefetchSampler(data, range(6))), torch.utils.data.DataLoader(data, 3, None, sampler)

    data = tiercache.dataset(folder, frames=4, stride="random")
    (sampler, loader), (other, resumed) = stock(), stock()
    store.clear_log()
    first = seconds_in(loader)
    assert store.totals()["get"] <= 6
    head = seconds_in([next(rest := iter(loader))])
    other.load_state_dict(sampler.state_dict())
    assert seconds_in(resumed) == (tail := seconds_in(rest))
    assert first != head + tail
    assert seconds_in(resumed) == seconds_in(loader)


@pytest.mark.slow
def test_processes_start_after_pyav_has_converted_a_frame_in_threads(folder):
    av.VideoFrame(64, 64).to_ndarray(format="rgb24", threads=2)
    with Loader(tiercache.dataset(folder + "0.mp4", frames=4), 5, decode=DECODE, processes=1) as loader:
        assert len(starts(loader)) == 10


def test_sound_is_a_padded_field_of_the_batch(store, prefix):
    store.put(prefix + "a.mp4", video("h264-index-first.mp4"))
    store.put(prefix + "silent.mp4", video())
    decode = {"video": decoders.Video(8, audio=decoders.Audio(8000, mono=True, resample=True))}
    with Loader(tiercache.dataset(prefix, frames=20), 4, shuffle=False, decode=decode) as loader:
        (batch,) = loader
    assert (batch["video"].shape, batch["audio"].shape) == ((4, 20, 3, 8, 8), (4, 1, 16000))
    assert (batch["audio_length"].tolist(), batch["sample_rate"].tolist()) == ([16000, 16000, 0, 0], [8000, 8000, 0, 0])


def test_augment_treats_a_clips_frames_alike(folder):
    def batch_of(frame, **steps):
        augment = {"video": adapter.Augment(16, "random", flip=True, brightness=0.4, rotation=20, **steps)}
        data, options = tiercache.dataset(folder, frames=4), {"decode": DECODE, "augment": augment, "steps": 1}
        with adapter.Loader(data, 3, transform=lambda sample: {"video": sample["video"][frame]}, **options) as loader:
            return next(iter(loader))["video"]

    clips, noisy = batch_of(slice(None)), batch_of([0, 0], noise=0.1)
    assert clips.shape == (3, 4, 3, 16, 16)
    assert torch.allclose(clips[:, 2], batch_of(2), atol=1e-5)
    assert not torch.equal(noisy[:, 0], noisy[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("stride", ["6", "random"])
@pytest.mark.parametrize("is_table", [False, True])
def test_after_index_and_warm_no_epoch_makes_a_request(store, folder, cli, tmp_path, stride, is_table):
    store.put(folder + "rows.csv", b"id,start\n0,1\n1,2.5\n")
    what = [folder + "rows.csv", "--files", "video={id}.mp4"] if is_table else [folder]
    what += ["--format", "video", "--frames", "4", "--stride", stride]
    path = tmp_path / "clips.tiercache"
    assert cli("index", *what, "-o", path).code == 0
    assert cli("warm", *what).code == 0
    store.clear_log()
    with Loader(tiercache.dataset(path), 8, decode=DECODE) as loader:
        assert starts(itertools.chain(loader, loader, loader))
    assert store.totals()["get"] == 0


@pytest.mark.slow
def test_an_estimate_counts_shared_groups_once(folder, cli):
    result = cli("estimate", folder, "--frames", "4", "--stride", "1", "--fps", "10", "--json")
    estimate = json.loads(result.out)
    assert estimate["samples"] == 6 * 37
    assert estimate["bytes"] == pytest.approx(6 * len(video()), rel=0.1)


class Windows:
    """A dataset whose transform reads a random part of each object."""

    def __init__(self, urls):
        self.cache, self.urls = tiercache.connect(), urls

    def __len__(self):
        return len(self.urls)

    def __getitem__(self, index):
        return {"number": index}

    def reads(self, index, rng):
        return [(self.urls[index], int(rng.integers(2000)), 10)]

    def transform(self, sample, rng):
        ((url, offset, length),) = self.reads(sample["number"], rng)
        return {"read": (url, offset), "data": self.cache.read(url, offset, length)}


@pytest.mark.parametrize("is_subset", [False, True])
def test_reads_gets_the_transforms_generator(folder, is_subset):
    data = Windows([f"{folder}{number}.mp4" for number in range(6)])
    source = Subset(data, [5, 1, 2, 3]) if is_subset else data
    with Loader(source, 2, seed=9, transform=data.transform) as loader:
        for epoch in range(2):
            for step, batch in enumerate(loader):
                assert batch["read"] == [(row["url"], row["offset"]) for row in loader.describe(step, epoch)]


def test_a_file_without_readahead_fetches_little_more_than_is_read(store, prefix):
    store.put(url := prefix + "large", content := np.random.default_rng(0).bytes(4 << 20))
    store.clear_log()
    with tiercache.connect().open(url, readahead=False) as file:
        file.seek(100_000)
        assert b"".join(file.read(32_768) for _ in range(20)) == content[100_000:755_360]
    assert store.totals()["bytes"] <= 655_360 + 2 * 65_536


@pytest.mark.slow
def test_the_guide_runs_and_prints_what_it_shows(cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_page("video.md", cli, capsys)) == 3
