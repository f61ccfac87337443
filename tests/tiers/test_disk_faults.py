"""A job outlives its disk."""

import asyncio
import errno
import itertools
import os
import random
import resource
import shutil
import types

import numpy as np
import pytest

from tests.helpers import KIB, MIB, segments, stored_bytes, until, wait_until_on_disk, warnings_in, whole
from tests.samples import payload, put_files
from tiercache import _native
from tiercache._base import linux
from tiercache._base.ranges import ints
from tiercache._protocol.segments import read_verified, table_of
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.disk_index import RECORD, DiskIndex
from tiercache._tiers.disk_reads import DiskReads
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.extents import KEY
from tiercache._tiers.segment_files import SegmentFiles, StoredExtent, footprint
from tiercache._tiers.tenants import Tenants
from tiercache._tiers.write_queue import DiskWrite


def flip(path, position):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, position)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


def test_restarts_and_damage(make_node, store, prefix, cli):
    node, files = make_node(disk_limit="64MiB", metadata_ttl="inf"), put_files(store, prefix, 40, 50 * KIB)
    cache = node.connect()
    cache.list(prefix)

    def requests_of_an_epoch():
        store.clear_log()
        assert cache.read_many(whole(prefix, files)) == list(files.values())
        wait_until_on_disk(node, 0)
        return len({(request.operation, request.url) for request in store.log()})

    assert requests_of_an_epoch() == 40
    node.kill()
    assert requests_of_an_epoch() == 0

    node.stop()
    flip(segments(node)[0], 100)
    os.truncate(segments(node)[1], 60 * KIB)
    segments(node)[2].unlink()
    assert 3 <= requests_of_an_epoch() <= 20
    assert node.stats()["corrupt_reads"] >= 2

    flip(segments(node)[-1], 100)
    found = cli("verify", "--json")
    assert (found.code, '"damaged": 1' in found.out) == (1, True)

    node.stop()
    index = next(node.dir.rglob("index.lmdb"))
    index.write_bytes(index.read_bytes()[:8192] + random.Random(0).randbytes(index.stat().st_size - 8192))
    assert requests_of_an_epoch() == 40
    assert sum(path.stat().st_size for path in segments(node)) < 1.1 * 40 * 50 * KIB

    assert cli("evict", "--all").code == 0
    left = stored_bytes(node)
    assert not [key for key, data in files.items() if data[:32] in left or key.encode() in left]
    assert requests_of_an_epoch() >= 40


def caches_again(node, cache, store, prefix):
    data = os.urandom(1000)
    store.put(prefix + data[:8].hex(), data)
    assert cache.read(prefix + data[:8].hex()) == data
    wait_until_on_disk(node, 0)
    return data in stored_bytes(node)


@pytest.mark.parametrize("fault", ["full", "deleted"])
def test_a_failed_disk_gives_one_warning_and_caching_resumes(make_node, store, prefix, caplog, fault):
    node, files = make_node(ram_limit="1MiB"), put_files(store, prefix, 60, 100 * KIB)
    cache, reads = node.connect(), whole(prefix, files)
    cache.read_many(reads[:20])
    wait_until_on_disk(node, 0)
    pid = node.status()["pid"]
    if fault == "full":
        before = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (1, before[1]))
    else:
        shutil.rmtree(node.dir, ignore_errors=True)
    for _ in range(2):
        assert cache.read_many(reads) == list(files.values())
    if fault == "full":
        resource.prlimit(pid, resource.RLIMIT_FSIZE, before)
    until(node.status)
    until(lambda: caches_again(node, cache, store, prefix))
    assert node.status()["pid"] == pid
    assert [str(node.dir) in text for text in warnings_in(caplog)] == [True]
    assert node.stats()["origin"]["get"] > 0


def test_a_read_error_is_a_miss_and_one_warning(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    async def scenario():
        tenants, warnings, key = Tenants(), [], bytes(range(1, 25))
        disk = DiskTier(tenants, tmp_path, 8 * MIB, warnings.append)
        (space,) = disk.append(tenants.named("a"), 4, Precedence.KEEP)
        disk.write([DiskWrite(key, space, [memoryview(b"data")], tenants.named("a"), 0)])
        await disk.flushed()
        reads = DiskReads(*disk.pool.extents.everything(), ints([0]), ints([4]), ints([0]), memoryview(bytearray(4)))

        async def read():
            outcomes, damaged = await disk.read(reads)
            return outcomes.tolist(), damaged

        assert (await read(), reads.buffer) == (([True], 0), b"data")
        monkeypatch.setattr(_native, "compiled", None)  # which makes its system calls by itself
        monkeypatch.setattr(os, "preadv", fail)
        monkeypatch.setattr(linux, "read_cached", fail)
        assert [await read(), await read()] == [([False], 1), ([False], 0)]
        await disk.close()
        return warnings

    assert ["Input/output error" in text for text in asyncio.run(scenario())] == [True]


def test_a_disk_that_is_full_from_the_start_is_used_once_it_has_room(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    async def scenario():
        tenants, warnings = Tenants(), []

        async def write():
            (space,) = disk.append(tenants.named("a"), 4, Precedence.KEEP)
            disk.write([DiskWrite(bytes(24), space, [memoryview(b"data")], tenants.named("a"), 0)])
            await disk.flushed()
            disk.do_housekeeping()

        with monkeypatch.context() as patch:
            patch.setattr(os, "mkdir", full)
            disk = DiskTier(tenants, tmp_path / "new", 8 * MIB, warnings.append)
            await disk.mend()
        assert not disk.is_writable
        await disk.mend()
        with monkeypatch.context() as patch:
            patch.setattr(os, "pwritev", full)
            patch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=MIB))
            await write()
        assert (disk.pool.used_bytes, disk.pool.capacity_bytes) == (0, MIB)
        await asyncio.to_thread(until, lambda: disk.is_writable)
        await write()
        assert disk.pool.capacity_bytes > 7 * MIB
        assert (len(disk.pool.extents.everything()[0]), disk.problem) == (1, None)
        await disk.close()
        return warnings

    assert ["No space left" in text for text in asyncio.run(scenario())] == [True]


def test_a_filesystem_that_cannot_read_without_waiting_still_serves(tmp_path, monkeypatch):
    def preadv(fd, buffers, position, flags=0, real=os.preadv):
        if flags:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real(fd, buffers, position)

    async def scenario():
        tenants, data = Tenants(), payload(1, 50_000)
        disk = DiskTier(tenants, tmp_path, 64 * MIB, pytest.fail)
        (space,) = disk.append(tenants.named("a"), len(data), Precedence.KEEP)
        disk.write([DiskWrite(bytes(range(1, 25)), space, [memoryview(data)], tenants.named("a"), 0)])
        await disk.flushed()
        reads = DiskReads(*disk.pool.extents.everything(), ints([7]), ints([99]), ints([0]), memoryview(bytearray(99)))
        outcomes, damaged = await disk.read(reads)
        await disk.close()
        assert (outcomes.tolist(), damaged, reads.buffer) == ([True], 0, data[7:106])

    monkeypatch.setattr(_native, "compiled", None)
    monkeypatch.setattr(os, "preadv", preadv)
    asyncio.run(scenario())


@pytest.mark.parametrize(("backlog_bytes", "may_wait"), [(60_000, True), (40_000, False)])
def test_a_late_write_bypasses_the_page_cache_only_while_ram_has_room(tmp_path, monkeypatch, backlog_bytes, may_wait):
    choices = []
    monkeypatch.setattr("tiercache._tiers.disk.time", types.SimpleNamespace(monotonic=lambda: 100.2))
    monkeypatch.setattr(SegmentFiles, "write", lambda *_, may_wait: choices.append(may_wait))

    async def scenario():
        tenants, views = Tenants(), [memoryview(payload(1, 50_000))]
        disk, tenant = DiskTier(tenants, tmp_path, 64 * MIB, pytest.fail, backlog_bytes), tenants.named("a")
        for number in (1, 2):
            (space,) = disk.append(tenant, 50_000, Precedence.KEEP)
            disk.write([DiskWrite(bytes([number] * 24), space, views, tenant, 0, queued_at=100.0)])
            await disk.flushed()
        await disk.close()

    asyncio.run(scenario())
    assert choices == [may_wait] * 2


def split(view, rng):
    cuts = sorted({0, len(view), *(rng.randrange(len(view)) for _ in range(rng.randrange(4)))})
    return [view[start:end] for start, end in itertools.pairwise(cuts)]


def verified(files, where, skip, length):
    """The bytes of part of an extent, or None. A client's way of reading must agree with the daemon's."""
    numbers = ints([[where.generation], [where.position], [where.length], [skip], [length]])
    table, into = table_of(np.array([where.key], KEY), *numbers), memoryview(bytearray(length))
    (value,) = read_verified(files.directory_fd, table, 1)
    (outcome,) = read_verified(files.directory_fd, table, 1, into, ints([0]))
    assert (into if outcome == b"" else outcome) == value
    return None if value == 0 else value


def test_any_part_of_an_extent_verifies_and_any_flipped_bit_does_not(tmp_path):
    rng, files = random.Random(0), SegmentFiles(tmp_path)
    files.open()
    for generation in range(1, 150):
        data = payload(generation, rng.choice([1, 16 * KIB, 32 * KIB, rng.randrange(1, 70_000)]))
        where = StoredExtent(generation, rng.randrange(100), len(data), payload(-generation, 24))
        files.write(generation, [(where, split(memoryview(data), rng))])
        skip = rng.randrange(len(data))
        length = rng.randint(1, len(data) - skip)
        assert verified(files, where, skip, length) == data[skip:][:length]
        assert verified(files, where._replace(key=bytes(24)), skip, length) is None
        flip(tmp_path / f"{generation:08x}.segment", where.position + rng.randrange(footprint(len(data))))
        assert verified(files, where, 0, len(data)) is None
    files.close()


@pytest.mark.parametrize("damage", ["empty", "cut", "noise", "flipped"])
def test_a_damaged_index_gives_only_true_records(tmp_path, damage):
    path, records = tmp_path / "index", {n: np.frombuffer(payload(n, 320), RECORD) for n in range(1, 100)}
    index = DiskIndex(path)
    index.open()
    index.add([(generation, "name", extents) for generation, extents in records.items()])
    index.close()
    raw = path.read_bytes()
    damaged = {
        "empty": b"",
        "cut": raw[:9000],
        "noise": payload(0, len(raw)),
        "flipped": raw.replace(payload(7, 320), payload(7, 319) + b"?"),
    }
    path.write_bytes(damaged[damage])
    index.open()
    found = {generation: extents.tobytes() for generation, _, extents in index.records()}
    index.close()
    assert found == {n: records[n].tobytes() for n in records if damage == "flipped" and n != 7}
