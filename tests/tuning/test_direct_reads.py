"""Large samples that RAM has no room to keep are read from the disk tier by the client itself."""

import errno
import os
import shutil

import psutil
import pytest

from tests.samples import payload, put_files, put_shards
from tiercache._tiers import disk_tables
from tiercache_adapters.numpy import Loader

COUNT, SIZE = 240, 100_003


class Cached:
    """A dataset of three times the RAM tier, all of it on disk."""

    def __init__(self, format, node, store, prefix):
        self.node, self.store, self.field = node, store, "data" if format == "files" else "bin"
        put_files(store, prefix, COUNT, SIZE) if format == "files" else put_shards(store, prefix, [80] * 3, SIZE)
        self.data = node.dataset(prefix, format)
        assert node.run("warm", prefix, "--format", format).returncode == 0
        node.stop()  # so that every write has ended
        with Loader(self.data, 16, shuffle=True) as loader:
            self.epoch(loader)
        store.clear_log()

    def epoch(self, loader, after_batch=lambda number: None):
        keys = []
        for number, batch in enumerate(loader):
            assert batch[self.field] == [payload(key, SIZE) for key in batch["__key__"]]
            keys += batch["__key__"]
            after_batch(number)
        assert sorted(keys) == self.data.keys
        return loader.report()

    def segments(self):
        return sorted(self.node.dir.rglob("*.segment"))


@pytest.fixture(params=["files", "webdataset"])
def cached(request, make_node, store, prefix):
    return Cached(request.param, make_node(ram_limit="8MiB", disk_limit="256MiB"), store, prefix)


@pytest.fixture(params=[None, lambda sample: sample], ids=["looked up", "read at once"])
def loader(request, cached):
    with Loader(cached.data, 16, shuffle=True, transform=request.param) as loader:
        cached.epoch(loader)
        yield loader


def test_the_daemon_reads_none_of_them_and_ram_keeps_its_share(cached, loader):
    daemon, descriptors = psutil.Process(cached.node.status()["pid"]), psutil.Process().num_fds()
    before = daemon.io_counters().read_chars
    reports = [cached.epoch(loader) for _ in range(4)]
    assert daemon.io_counters().read_chars - before < COUNT * SIZE // 4
    assert {report["hit_rate"] for report in reports} == {1}
    assert all(0.2 < report["ram_hit_rate"] < 0.4 for report in reports)
    assert len({report["served_bytes"] for report in reports}) == 1
    assert cached.store.totals()["get"] == 0
    assert psutil.Process().num_fds() <= descriptors + 2


def test_a_dataset_without_a_loader_reads_them_too(cached):
    for path in cached.segments():  # out of the page cache
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    samples = cached.data.__getitems__([*range(COUNT), 7, 7])
    assert all(sample[cached.field] == payload(sample["__key__"], SIZE) for sample in samples)
    assert cached.store.totals()["get"] == 0


@pytest.mark.parametrize("damage", ["flipped", "cut short", "deleted"])
def test_damage_in_the_middle_of_an_epoch_costs_only_requests(cached, loader, damage):
    def spoil(number):
        if number == 1 and damage == "deleted":
            shutil.rmtree(cached.segments()[0].parent)
        for path in cached.segments() if number == 1 and damage != "deleted" else ():
            with path.open("r+b") as file:
                if damage == "cut short":
                    file.truncate(path.stat().st_size // 2)
                for at in range(1000, path.stat().st_size, 150_000) if damage == "flipped" else ():
                    os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)

    cached.epoch(loader)
    cached.epoch(loader, spoil)
    cached.epoch(loader)
    assert cached.store.totals()["get"] > 0
    assert cached.node.stats()["corrupt_reads"] > 0 or damage == "deleted"  # which the daemon may notice first


def test_a_client_that_cannot_open_the_files_is_served_through_ram(cached, loader, monkeypatch):
    refused = []

    def refuse(*arguments):
        refused.append(arguments)
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(disk_tables, "open_segment", refuse)
    for _ in range(2):
        assert cached.epoch(loader)["hit_rate"] == 1
    assert refused
    assert cached.store.totals()["get"] == 0
