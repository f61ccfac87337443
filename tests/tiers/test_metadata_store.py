"""A small file is in the metadata store at once, and on its disk soon after."""

import asyncio
import os
import threading

import pytest

from tiercache._base import linux
from tiercache._base.units import MIB
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.metadata_store import MetadataStore
from tiercache._tiers.tenants import Tenants


async def put(metadata_store, name, data):
    with open(linux.memory_file(name), "wb", buffering=0) as file:
        file.write(data)
        await metadata_store.put(name, file.fileno(), waits=False)


def got(metadata_store, name):
    file = metadata_store.get(name)
    return file and os.pread(file.fd, 2 * MIB, 0)


@pytest.fixture
def held_up(tmp_path):
    """Runs a test on a metadata store whose disk does nothing until the test calls `resume`."""

    async def run(test):
        disk, may_go = DiskTier(Tenants(), tmp_path, 64 * MIB, lambda text: None), threading.Event()
        metadata_store, _ = MetadataStore(disk), disk.in_order(may_go.wait)

        async def resume():
            may_go.set()
            await disk.flushed()

        try:
            await asyncio.wait_for(test(metadata_store, disk, resume), 60)
        finally:
            may_go.set()
            await disk.close()
            metadata_store.close()

    return lambda test: asyncio.run(run(test))


def test_the_latest_small_file_is_there_before_the_disk_has_it_and_after(held_up):
    async def test(metadata_store, disk, resume):
        for name, data in [("kept", b"old"), ("kept", b"new"), ("dropped", b"gone")]:
            await put(metadata_store, name, data)
            assert got(metadata_store, name) == data
        metadata_store.discard("dropped")
        await resume()
        assert metadata_store.scratch.memory_bytes == 0
        for each in (metadata_store, MetadataStore(disk)):
            assert (got(each, "kept"), got(each, "dropped")) == (b"new", None)

    held_up(test)


@pytest.mark.parametrize(("count", "size"), [(1, MIB + 1), (50, 10)])
def test_a_large_file_or_a_backlog_waits_so_that_nothing_is_lost(held_up, count, size):
    async def test(metadata_store, disk, resume):
        async def put_all():
            for number in range(count):
                await put(metadata_store, str(number), bytes([number]) * size)

        putting = asyncio.create_task(put_all())
        await asyncio.sleep(0)
        assert not putting.done()
        await resume()
        await putting
        assert [got(metadata_store, str(number)) for number in range(count)] == [
            bytes([n]) * size for n in range(count)
        ]

    held_up(test)


def test_a_file_that_the_disk_refuses_stays_in_memory(held_up, tmp_path):
    async def test(metadata_store, disk, resume):
        (tmp_path / "shelf").touch()
        await put(metadata_store, "name", b"data")
        await resume()
        assert got(metadata_store, "name") == b"data"
        assert disk.problem

    held_up(test)
