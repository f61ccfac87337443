"""Large samples that RAM has no room to keep are read from the disk tier by the client itself."""

import contextlib
import errno
import os
import shutil

import numpy as np
import psutil
import pytest

from tests.helpers import segments, until
from tests.samples import payload, put_files, put_shards
from tiercache._base.ranges import Ranges, ints
from tiercache._client.locations import Copier, OnDisk, SavedLocations
from tiercache._protocol.segments import TABLE_ROWS
from tiercache_adapters.numpy import Loader

COUNT, SIZE = 240, 100_003
LOOKED_UP, READ_AT_ONCE = "looked up", "read at once"


class Cached:
    """A dataset of three times the RAM tier, all of it on disk."""

    def __init__(self, format, node, store, prefix, cli):
        self.node, self.store, self.field = node, store, "data" if format == "files" else "bin"
        put_files(store, prefix, COUNT, SIZE) if format == "files" else put_shards(store, prefix, [80] * 3, SIZE)
        self.data = node.dataset(prefix, format)
        assert cli("warm", prefix, "--format", format).code == 0
        node.stop()  # so that every write has ended
        self._payloads = {key: payload(key, SIZE) for key in self.data.keys}
        with Loader(self.data, 16, shuffle=True) as loader:
            self.epoch(loader)
        store.clear_log()

    def epoch(self, loader, after_batch=lambda number: None):
        keys = []
        for number, batch in enumerate(loader):
            assert batch[self.field] == [self._payloads[key] for key in batch["__key__"]]
            keys += batch["__key__"]
            after_batch(number)
        assert sorted(keys) == self.data.keys
        return loader.report()


@pytest.fixture(params=["files", "webdataset"])
def cached(request, make_node, store, prefix, cli):
    return Cached(request.param, make_node(ram_limit="8MiB", disk_limit="256MiB"), store, prefix, cli)


@pytest.fixture(params=[LOOKED_UP, READ_AT_ONCE])
def loader(request, cached):
    transform = None if request.param == LOOKED_UP else dict
    with Loader(cached.data, 16, shuffle=True, transform=transform) as loader:
        cached.epoch(loader)
        yield loader


@pytest.mark.slow
def test_the_daemon_reads_none_of_them_and_ram_keeps_its_share(cached, loader):
    daemon, descriptors = psutil.Process(cached.node.status()["pid"]), psutil.Process().num_fds()
    before = daemon.io_counters().read_chars
    reports = [cached.epoch(loader) for _ in range(4)]
    assert daemon.io_counters().read_chars - before < COUNT * SIZE // 4
    assert {report["hit_rate"] for report in reports} == {1}
    assert all(0.2 < report["ram_hit_rate"] < 0.4 for report in reports)
    assert len({report["served_bytes"] for report in reports}) == 1
    assert cached.store.totals()["get"] == 0
    until(lambda: psutil.Process().num_fds() <= descriptors + 2)


@pytest.mark.parametrize("cached", ["webdataset"], indirect=True)
def test_a_dataset_without_a_loader_reads_them_too(cached):
    for path in segments(cached.node):  # out of the page cache
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    samples = cached.data.__getitems__([*range(COUNT), 7, 7])
    assert all(sample[cached.field] == payload(sample["__key__"], SIZE) for sample in samples)
    assert cached.store.totals()["get"] == 0


def spoil(node, damage):
    """The daemon may meanwhile delete segments that it finds damaged, and write new ones."""
    if damage == "deleted":
        shutil.rmtree(segments(node)[0].parent, ignore_errors=True)
        return
    for path in segments(node):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            size = os.fstat(file.fileno()).st_size
            if damage == "cut short":
                file.truncate(size // 2)
            for at in range(1000, size, 150_000) if damage == "flipped" else ():
                os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cached", "loader", "damage"),
    [
        ("files", LOOKED_UP, "flipped"),
        ("webdataset", READ_AT_ONCE, "flipped"),
        ("webdataset", LOOKED_UP, "cut short"),
        ("files", LOOKED_UP, "deleted"),
        ("files", READ_AT_ONCE, "deleted"),
    ],
    indirect=["cached", "loader"],
)
def test_damage_in_the_middle_of_an_epoch_costs_only_requests(cached, loader, damage):
    cached.epoch(loader)
    spoilt = cached.epoch(loader, lambda number: spoil(cached.node, damage) if number == 1 else None)
    assert min(spoilt["hit_rate"], cached.epoch(loader)["hit_rate"]) < 1
    assert cached.store.totals()["get"] > 0
    assert cached.node.stats()["corrupt_reads"] > 0 or damage == "deleted"  # which the daemon may notice first


@pytest.mark.slow
@pytest.mark.parametrize(("cached", "loader"), [("files", LOOKED_UP), ("webdataset", READ_AT_ONCE)], indirect=True)
def test_a_client_that_cannot_open_the_files_is_served_through_ram(cached, loader, monkeypatch):
    refused = []

    def refuse_segments(path, *arguments, real=os.open, **options):
        if not str(path).endswith(".segment"):
            return real(path, *arguments, **options)
        refused.append(path)
        raise OSError(errno.EACCES, "Permission denied")

    monkeypatch.setattr("tiercache._native.compiled", None)  # which opens files by itself
    monkeypatch.setattr(os, "open", refuse_segments)
    for _ in range(2):
        assert cached.epoch(loader)["hit_rate"] == 1
    assert refused
    assert cached.store.totals()["get"] == 0


def test_a_lookup_in_many_parts_holds_one_descriptor_while_it_lives(tmp_path):
    def held():
        count = 0
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):  # closed meanwhile
                count += os.path.samestat(os.fstat(int(name)), tmp_path.stat())
        return count

    saved, fd = SavedLocations(Ranges.of([0], [0], [9])), os.open(tmp_path, os.O_DIRECTORY)
    saved.start(ints([9]))
    for position in range(9):
        assert Copier(saved).copy(OnDisk(fd, ints([position]), np.ones((TABLE_ROWS, 1), np.int64)))
    os.close(fd)
    assert held() == 1
    del saved
    assert held() == 0
