"""Data that is all in RAM is looked up well ahead, and copied only when it is about to be taken."""

import threading
import time

import numpy as np
import pytest

from tests.helpers import arenas, until
from tests.samples import payload
from tiercache import _native
from tiercache._base.units import MIB
from tiercache._client.stream import Stream
from tiercache._cost.usage import Counting
from tiercache._loader.loader import BaseLoader
from tiercache_adapters._arrays import NumpyArrays
from tiercache_adapters.numpy import Loader

SIZE = 24 * MIB
only_tokens = pytest.mark.parametrize("warm", ["tokens"], indirect=True)
only_files = pytest.mark.parametrize("warm", ["files"], indirect=True)


class Watched(NumpyArrays):
    """A framework that notes the thread and the indices of each batch that is made, and then calls `on_batch`."""

    def __init__(self):
        self.made, self.on_batch, self.consumer_copies = [], lambda: None, True

    def suits_this_thread(self):
        return self.consumer_copies

    def send(self, batch):
        self.made.append((threading.current_thread().name, batch["__index__"].tolist()))
        self.on_batch()
        return batch


class WatchedLoader(BaseLoader):
    def __init__(self, framework, data, batch_size, shuffle):
        super().__init__(data, batch_size, shuffle, 0, False, None, None, None, None)
        self._set_up(framework, None, None, None, "raise", 0)


@pytest.fixture(autouse=True)
def small_copies_and_a_quick_consumer(monkeypatch):
    monkeypatch.setattr("tiercache._loader.deferred_copies._COPY_BYTES", MIB)
    monkeypatch.setattr("tiercache._loader.read_ahead._QUICK_SECONDS", float("inf"))


@pytest.fixture
def repeats(warm, monkeypatch):
    """The reads that the daemon is asked for a second time."""
    seen, read = [], Stream.read

    def watched(stream, wanted, *arguments, **options):
        seen.extend([wanted] if wanted.counting is Counting.REPEATED else [])
        return read(stream, wanted, *arguments, **options)

    monkeypatch.setattr(Stream, "read", watched)
    return seen


class Warm:
    """A loader whose daemon has found that all of its data is in RAM, and that looks up an epoch at a time."""

    def __init__(self, kind, node, store, prefix):
        self.node, self.framework, raw = node, Watched(), payload(kind, SIZE)
        if kind == "tokens":
            store.put(prefix + "data/all.bin", raw)
            self.samples = [raw[at : at + 4098] for at in range(0, SIZE - 4097, 4096)]
            data = node.dataset(prefix + "data/", "tokens", dtype="uint16", seq_len=2049, stride=2048)
        else:  # of every length from nothing up, so that many span two segments; or tiny ones and then large ones
            sizes = [number * 850 for number in range(230)] if kind == "files" else [1] * 100 + [200_000] * 100
            self.samples = [raw[number * 100_000 :][:size] for number, size in enumerate(sizes)]
            store.put_many({f"{prefix}data/{number:03d}": sample for number, sample in enumerate(self.samples)})
            data = node.dataset(prefix + "data/", "files")
        batch_size = {"tokens": 128, "files": 8, "uneven": 1}[kind]
        self.loader = WatchedLoader(self.framework, data, batch_size, shuffle=kind != "uneven")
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
def warm(request, make_node, store, prefix):
    warm = Warm(request.param, make_node(ram_limit="64MiB", disk_limit="0"), store, prefix)
    with warm.loader:
        warm.framework.made.clear()
        yield warm


@pytest.mark.parametrize("consumer_copies", [False, True])
def test_every_byte_is_right_and_counted_once_whoever_copies_it(warm, repeats, consumer_copies):
    warm.framework.consumer_copies = consumer_copies
    report = warm.epoch()
    assert consumer_copies or set(dict(warm.framework.made)) == {"tiercache-read-ahead"}
    assert not repeats
    assert report["served_bytes"] == sum(map(len, warm.samples))
    assert report["ram_hit_rate"] == 1


@pytest.mark.slow
def test_bytes_that_are_overwritten_after_their_lookup_are_read_again_as_misses(warm, repeats, store, prefix, cli):
    def overwrite():
        assert cli("evict", "--all").code == 0
        store.put(prefix + "other", b"\xff" * SIZE)
        warm.node.connect().read(prefix + "other")

    report = warm.epoch(overwrite)
    assert repeats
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
def test_a_consumer_that_waits_for_one_batch_copies_few_others(warm):
    made, meanwhile = warm.framework.made, []

    def stall_once():
        if threading.current_thread() is not threading.main_thread() and not meanwhile:
            before = len(made)
            time.sleep(0.3)
            meanwhile.append(len(made) - before)

    warm.framework.on_batch = stall_once
    warm.epoch(lambda: until(lambda: "tiercache-read-ahead" in dict(made)))
    assert meanwhile[0] < 6


@pytest.mark.slow
@pytest.mark.parametrize(("thread", "error"), [("MainThread", KeyboardInterrupt), ("tiercache-read-ahead", SystemExit)])
@only_files
def test_an_interrupted_copy_loses_no_batch(warm, thread, error):
    def interrupt_once():
        if threading.current_thread().name == thread and len(warm.framework.made) > 2:
            warm.framework.on_batch = lambda: None
            raise error

    warm.framework.consumer_copies, warm.framework.on_batch = thread == "MainThread", interrupt_once
    seen = []
    with pytest.raises(error):
        seen.extend(index for batch in warm.loader for index in warm.checked(batch))
    warm.loader.load_state_dict(warm.loader.state_dict())
    seen += [index for batch in warm.loader for index in warm.checked(batch)]
    assert np.array_equal(np.sort(seen), np.arange(len(warm.samples)))


@pytest.mark.parametrize("warm", ["uneven"], indirect=True)
def test_a_deferred_copy_is_sized_by_its_own_samples_and_not_by_earlier_ones(warm):
    for _ in range(2):
        warm.framework.made.clear()
        for taken, _ in enumerate(warm.loader):
            ahead = [index for _, (index,) in warm.framework.made[taken:]]
            assert sum(len(warm.samples[index]) for index in ahead) < 10 * MIB  # of 19 MiB


def test_whole_windows_come_aligned_so_that_frameworks_need_not_copy_them(node, store, prefix):
    store.put(prefix + "all.bin", raw := payload("aligned", MIB))
    data, windows = node.dataset(prefix, "tokens", dtype="uint8", seq_len=1024), np.frombuffer(raw, np.uint8)
    list(Loader(data, 1024))
    for batch in Loader(data, 32, shuffle=True):
        assert batch["tokens"].ctypes.data % 64 == 0
        assert np.array_equal(batch["tokens"], windows.reshape(-1, 1024)[batch["__index__"]])


@only_files
@pytest.mark.skipif(not _native.compiled, reason="only the C module copies without the GIL")
def test_a_rank_with_many_cores_copies_on_more_threads(warm, monkeypatch, cli):
    monkeypatch.setattr("tiercache._loader.read_ahead.core_share", lambda: 6)
    warm.loader.close()
    until(lambda: warm.epoch() and "tiercache-decode" in dict(warm.framework.made))
    assert warm.epoch(after_first=lambda: cli("evict", "--all"))["hit_rate"] < 1
