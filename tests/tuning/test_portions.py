"""Data that is all in RAM is looked up well ahead, and copied only when it is about to be taken."""

import threading
import time

import numpy as np
import pytest

from tests.samples import payload
from tiercache._base.units import MIB
from tiercache._client.places import Places
from tiercache._data.loading.portions import Portion
from tiercache_adapters.torch import Loader

SIZE = 24 * MIB


@pytest.fixture
def copiers(monkeypatch):
    """The thread of each copy, and whether its bytes were still in place."""
    seen, copy = [], Portion.copy

    def watched(portion):
        seen.append((threading.current_thread().name, outcome := copy(portion)))
        return outcome

    monkeypatch.setattr(Portion, "copy", watched)
    monkeypatch.setattr("tiercache._data.loading.portions._PORTION_BYTES", MIB)
    return seen


class Warm:
    """A loader whose daemon has found that all of its data is in RAM."""

    def __init__(self, kind, node, store, prefix):
        self.node, raw = node, payload(kind, SIZE)
        if kind == "tokens":
            store.put(prefix + "data/all.bin", raw)
            self.samples = [raw[at : at + 4098] for at in range(0, SIZE - 4097, 4096)]
            data = node.dataset(prefix + "data/", "tokens", dtype="uint16", seq_len=2049, stride=2048)
        else:  # of every length from nothing up, so that many span two segments
            self.samples = [raw[number * 100_000 :][: number * 850] for number in range(230)]
            for number, sample in enumerate(self.samples):
                store.put(f"{prefix}data/{number:03d}", sample)
            data = node.dataset(prefix + "data/", "files")
        self.loader = Loader(data, 128 if kind == "tokens" else 8, shuffle=True)
        for _ in range(3):  # the second shows that it is all in RAM, by when the third is partly announced
            self.epoch()
        assert self.loader.report()["lookahead_bytes"] == 0

    def checked(self, batch):
        indices = batch["__index__"].tolist()
        values = batch["data"] if "data" in batch else [row.tobytes() for row in batch["tokens"].numpy()]
        assert values == [self.samples[index] for index in indices]
        return indices

    def epoch(self, after_batch=lambda number: None):
        batches = []
        for number, batch in enumerate(self.loader):
            batches.append(batch)
            after_batch(number)
        assert sorted(index for batch in batches for index in self.checked(batch)) == list(range(len(self.samples)))


@pytest.fixture(params=["tokens", "files"])
def warm(request, make_node, store, prefix, copiers):
    warm = Warm(request.param, make_node(ram_limit="64MiB", disk_limit="0"), store, prefix)
    with warm.loader:
        copiers.clear()
        yield warm


def test_every_byte_is_right_and_counted_once(warm, copiers):
    warm.epoch()
    assert copiers
    assert all(was_in_place for _, was_in_place in copiers)
    assert warm.loader.report()["served_bytes"] == sum(map(len, warm.samples))
    assert warm.loader.report()["ram_hit_rate"] == 1


def test_a_slow_consumer_has_its_batches_copied_for_it(warm, copiers):
    warm.epoch(lambda number: time.sleep(0.02))
    assert "tiercache-pump" in {thread for thread, _ in copiers}


def test_bytes_that_are_overwritten_after_their_lookup_are_read_again(warm, copiers, store, prefix, cli):
    def overwrite(number):
        if number == 0:
            assert cli("evict", "--all").code == 0
            store.put(prefix + "other", payload("other", SIZE))
            warm.node.connect().read(prefix + "other")

    warm.epoch(overwrite)
    assert not all(was_in_place for _, was_in_place in copiers)
    warm.epoch()


def test_it_outlives_the_daemon(warm):
    warm.epoch(lambda number: warm.node.kill() if number == 3 else None)
    warm.epoch()


def test_ctrl_c_during_a_copy_loses_no_batch(warm, monkeypatch):
    copy = Places.copy

    def interrupted(*arguments):
        if threading.current_thread() is threading.main_thread():
            monkeypatch.setattr(Places, "copy", copy)
            raise KeyboardInterrupt
        copy(*arguments)

    monkeypatch.setattr("tiercache._data.loading.pump.Pump._is_copy_due", False)
    monkeypatch.setattr(Places, "copy", interrupted)
    seen = []
    with pytest.raises(KeyboardInterrupt):
        seen.extend(index for batch in warm.loader for index in warm.checked(batch))
    warm.loader.load_state_dict(warm.loader.state_dict())
    seen += [index for batch in warm.loader for index in warm.checked(batch)]
    assert np.array_equal(np.sort(seen), np.arange(len(warm.samples)))
