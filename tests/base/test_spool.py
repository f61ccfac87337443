"""Listings and large tables pass through scratch files, and come out as they would from memory."""

import asyncio
import os
import random
import tempfile

import numpy as np
import pytest

from tiercache._base import arrayfile, objects, spool
from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._base.units import MIB
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.metadata_store import MetadataStore
from tiercache._tiers.scratch import ScratchSpace
from tiercache._tiers.tenants import Tenants


def made_up(count):
    return [
        ObjectInfo(f"s3://b/{n:03d}{'é' * (n % 3)}", n, f"v{n}", "COLD" if n % 7 else "STANDARD") for n in range(count)
    ]


def assert_holds(table, wanted):
    assert table.rows() == wanted
    assert (table.digests == ObjectTable.of(wanted).digests).all()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("is_ordered", [True, False])
@pytest.mark.parametrize("count", [0, 1, 95])
def test_spooled_pages_join_into_the_sorted_table(monkeypatch, count, is_ordered, is_large):
    if is_large:  # several scratch files, and several passes of merging
        for name, value in {"_BUFFER_BYTES": 1000, "LARGE_BYTES": 0, "_MERGE_RUNS": 3, "_PAGE_ROWS": 7}.items():
            monkeypatch.setattr(spool, name, value)
    wanted = made_up(count)
    listed = wanted if is_ordered else random.Random(0).sample(wanted, count) + wanted[: count // 20]

    async def run():
        pages = spool.Spool(ScratchSpace(None).create)
        for first in reversed(range(0, len(listed), 5)):
            await pages.add(sorted(listed[first : first + 5]))
        return ArrayFile(await pages.finish(dict), "listing")

    assert_holds(ObjectTable.load(asyncio.run(run()).arrays), wanted)


@pytest.mark.parametrize("is_spilled", [False, True])
def test_rows_are_taken_and_joined_alike_in_memory_and_in_files(monkeypatch, request, is_spilled):
    monkeypatch.setattr(objects, "_BLOCK_ROWS", 8)
    spilled = []
    if is_spilled:
        for module in (objects, arrayfile):
            monkeypatch.setattr(module, "LARGE_BYTES", 0)
        token = arrayfile.spill.set(spilled.append)
        request.addfinalizer(lambda: arrayfile.spill.reset(token))
    table = ObjectTable.of(rows := made_up(50))
    assert table.take(np.ones(50, bool)) is table.take(range(50)) is table.take(np.arange(50)) is table
    assert_holds(table.take(np.arange(50) % 20 > 16), rows[17:20] + rows[37:40])
    assert_holds(table.take(range(3, 41)), rows[3:41])
    assert_holds(table.take(np.arange(50)[::-1]), rows[::-1])
    assert_holds(table.take(range(0)), [])
    for parts in ([rows[30:], [], rows[:30]], [rows[::2], rows[1::2], rows[5:25]]):
        assert_holds(ObjectTable.union(list(map(ObjectTable.of, parts))), rows)
    assert bool(spilled) == is_spilled


def on_a_disk_tier(folder, test):
    async def run():
        disk = DiskTier(tenants := Tenants(), folder, 32 * MIB, lambda text: None)
        disk.release(disk.append(tenants.named("data"), 30 * MIB, Precedence.KEEP))
        metadata_store = MetadataStore(disk)
        try:
            await test(metadata_store, disk)
        finally:
            await disk.close()
            metadata_store.close()

    asyncio.run(run())


def write_mark(fd):
    os.pwrite(fd, b"mark", 0)


def test_a_file_takes_room_from_cached_data_until_its_last_user_has_gone(tmp_path):
    async def test(metadata_store, disk):
        def taken_mib():
            metadata_store.scratch.sweep()
            return round((whole_bytes - disk.pool.capacity_bytes) / MIB)

        whole_bytes = disk.pool.capacity_bytes
        reader = (await metadata_store.scratch.create(6 * MIB, write_mark)).read_only()
        assert (taken_mib(), metadata_store.scratch.memory_bytes) == (6, 0)
        assert disk.pool.used_bytes <= 26 * MIB
        await metadata_store.put("name", reader)
        assert taken_mib() == 6
        assert [path.stat().st_ino for path in (tmp_path / "shelf").iterdir()] == [os.fstat(reader).st_ino]
        metadata_store.clear()
        assert (taken_mib(), os.pread(reader, 4, 0)) == (6, b"mark")
        os.close(reader)
        await disk.flushed()
        assert (taken_mib(), list((tmp_path / "shelf").iterdir())) == (0, [])

    on_a_disk_tier(tmp_path, test)


@pytest.mark.parametrize("trouble", ["too large", "failing"])
def test_what_the_disk_tier_cannot_take_goes_to_the_temporary_folder_or_is_counted(tmp_path, monkeypatch, trouble):
    async def test(metadata_store, disk):
        size_bytes = 17 * MIB if trouble == "too large" else MIB
        if trouble == "failing":
            (tmp_path / "shelf").touch()
        (tmp_path / "temporary").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
        file = await metadata_store.scratch.create(size_bytes, write_mark)
        assert os.readlink(f"/proc/self/fd/{file.fd}").startswith(tempfile.tempdir)
        assert (os.pread(file.fd, 4, 0), os.listdir(tempfile.tempdir)) == (b"mark", [])
        os.rmdir(tempfile.tempdir)
        file = await metadata_store.scratch.create(size_bytes, write_mark)
        assert (os.pread(file.fd, 4, 0), metadata_store.scratch.memory_bytes) == (b"mark", size_bytes)

    on_a_disk_tier(tmp_path, test)
