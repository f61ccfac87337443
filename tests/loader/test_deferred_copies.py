"""Data that is all in RAM is looked up well ahead, and copied only when it is about to be taken."""

import threading

import numpy as np
import pytest

from tests.helpers import arenas, until
from tests.samples import payload
from tiercache._base.units import MIB
from tiercache._loader.deferred_copies import DeferredCopy
from tiercache._loader.lookups import Lookup
from tiercache._loader.read_ahead import ReadAhead
from tiercache._loader.reader import ChunkReader
from tiercache_adapters.numpy import Loader

SIZE = 24 * MIB
only_tokens = pytest.mark.parametrize("warm", ["tokens"], indirect=True)


@pytest.fixture
def copiers(monkeypatch):
    """The thread of each copy, and whether its bytes were still in place."""
    seen, copy = [], DeferredCopy.copy

    def watched(deferred):
        seen.append((threading.current_thread().name, outcome := copy(deferred)))
        return outcome

    monkeypatch.setattr(DeferredCopy, "copy", watched)
    monkeypatch.setattr("tiercache._loader.deferred_copies._COPY_BYTES", MIB)
    return seen


class Warm:
    """A loader whose daemon has found that all of its data is in RAM, and that looks up an epoch at a time."""

    def __init__(self, kind, node, store, prefix):
        self.node, raw = node, payload(kind, SIZE)
        if kind == "tokens":
            store.put(prefix + "data/all.bin", raw)
            self.samples = [raw[at : at + 4098] for at in range(0, SIZE - 4097, 4096)]
            data = node.dataset(prefix + "data/", "tokens", dtype="uint16", seq_len=2049, stride=2048)
        else:  # of every length from nothing up, so that many span two segments
            self.samples = [raw[number * 100_000 :][: number * 850] for number in range(230)]
            store.put_many({f"{prefix}data/{number:03d}": sample for number, sample in enumerate(self.samples)})
            data = node.dataset(prefix + "data/", "files")
        self.loader = Loader(data, 128 if kind == "tokens" else 8, shuffle=True)
        until(lambda: list(self.loader) and self.loader.report()["lookahead_bytes"] == 0)
        for _ in range(3):  # what was announced runs out, and lookups grow
            list(self.loader)

    def checked(self, batch):
        indices = batch["__index__"].tolist()
        values = batch["data"] if "data" in batch else [row.tobytes() for row in batch["tokens"]]
        assert values == [self.samples[index] for index in indices]
        return indices

    def epoch(self, after_first=lambda: None):
        batches = iter(self.loader)
        first = next(batches)
        after_first()
        indices = [index for batch in [first, *batches] for index in self.checked(batch)]
        assert sorted(indices) == list(range(len(self.samples)))
        return self.loader.report()


@pytest.fixture(params=["tokens", "files"])
def warm(request, make_node, store, prefix, copiers):
    warm = Warm(request.param, make_node(ram_limit="64MiB", disk_limit="0"), store, prefix)
    with warm.loader:
        copiers.clear()
        yield warm


def test_every_byte_is_right_and_counted_once_whoever_copies_it(warm, copiers, monkeypatch):
    monkeypatch.setattr("tiercache._loader.read_ahead._QUICK_SECONDS", 0)
    report = warm.epoch(lambda: until(lambda: "tiercache-read-ahead" in dict(copiers)))
    assert all(was_in_place for _, was_in_place in copiers)
    assert report["served_bytes"] == sum(map(len, warm.samples))
    assert report["ram_hit_rate"] == 1


def test_bytes_that_are_overwritten_after_their_lookup_are_read_again_as_misses(warm, copiers, store, prefix, cli):
    def overwrite():
        assert cli("evict", "--all").code == 0
        store.put(prefix + "other", b"\xff" * SIZE)
        warm.node.connect().read(prefix + "other")

    report = warm.epoch(overwrite)
    assert not all(was_in_place for _, was_in_place in copiers)
    assert report["hit_rate"] < 0.7
    assert report["requests"] < 1000
    warm.epoch()


@only_tokens
def test_it_outlives_the_daemon_and_lets_go_of_its_ram(warm):
    others = arenas()

    def restart():
        warm.node.kill()
        with warm.node.connect():
            until(lambda: others - arenas())

    warm.epoch(restart)
    warm.epoch()


@only_tokens
def test_evicted_samples_that_nobody_announced_share_requests(warm, cli):
    assert cli("evict", "--all").code == 0
    report = warm.epoch()
    assert report["hit_rate"] == 0
    assert report["requests"] < len(warm.samples) // 10
    assert report["fetched_bytes"] <= SIZE


@only_tokens
def test_a_consumer_that_waits_for_one_batch_copies_few_others(warm, copiers, monkeypatch):
    load, load_again, wait, counts = Lookup.load, ChunkReader.load_again, threading.Condition.wait, []
    is_asleep = threading.Event()

    def watched(condition, timeout=None):
        if threading.current_thread() is threading.main_thread() and copiers:
            is_asleep.set()
        return wait(condition, timeout)

    def slow(*arguments):
        is_asleep.wait(60)
        counts.append(len(copiers))
        return load_again(*arguments)

    monkeypatch.setattr(Lookup, "load", lambda lookup, first, count: load(lookup, first, count) if first else None)
    monkeypatch.setattr(ChunkReader, "load_again", slow)
    monkeypatch.setattr("tiercache._loader.read_ahead._QUICK_SECONDS", float("inf"))
    monkeypatch.setattr(threading.Condition, "wait", watched)
    warm.epoch()
    assert counts[0] < 6


@pytest.mark.parametrize(("thread", "error"), [("consumer", KeyboardInterrupt), ("read-ahead", SystemExit)])
@only_tokens
def test_an_interrupted_copy_loses_no_batch(warm, monkeypatch, thread, error):
    load = Lookup.load

    def interrupted(lookup, first, count):
        if not first:
            return load(lookup, first, count)
        monkeypatch.setattr(Lookup, "load", load)
        raise error

    if thread == "consumer":
        monkeypatch.setattr(ReadAhead, "_is_copy_due", False)
        monkeypatch.setattr("tiercache._loader.read_ahead._QUICK_SECONDS", float("inf"))
    else:
        monkeypatch.setattr(warm.loader._pipeline.framework, "suits_this_thread", lambda: False)
    monkeypatch.setattr(Lookup, "load", interrupted)
    seen = []
    with pytest.raises(error):
        seen.extend(index for batch in warm.loader for index in warm.checked(batch))
    warm.loader.load_state_dict(warm.loader.state_dict())
    seen += [index for batch in warm.loader for index in warm.checked(batch)]
    assert np.array_equal(np.sort(seen), np.arange(len(warm.samples)))


@only_tokens
def test_a_deferred_copy_is_sized_by_its_own_samples_and_not_by_earlier_ones(warm, monkeypatch):
    sizes, load = [], Lookup.load

    def watched(lookup, first, count):
        sizes.append(lookup.wanted.ranges[first : first + count].total_bytes)
        return load(lookup, first, count)

    monkeypatch.setattr(Lookup, "load", watched)
    warm.loader._read_ahead._planner._sample_bytes = 1  # as after a run of tiny files
    for _ in range(2):
        warm.epoch()
    assert max(sizes) < 3 * MIB


def test_whole_windows_come_aligned_so_that_frameworks_need_not_copy_them(node, store, prefix):
    store.put(prefix + "all.bin", raw := payload("aligned", MIB))
    data, windows = node.dataset(prefix, "tokens", dtype="uint8", seq_len=1024), np.frombuffer(raw, np.uint8)
    list(Loader(data, 1024))
    for batch in Loader(data, 32, shuffle=True):
        assert batch["tokens"].ctypes.data % 64 == 0
        assert np.array_equal(batch["tokens"], windows.reshape(-1, 1024)[batch["__index__"]])
