"""Datasets that overlap count once, also where only samples of their tables are kept."""

import asyncio
from types import SimpleNamespace

import pytest

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.objects import ObjectInfo, ObjectTable
from tiercache._engine import datasets
from tiercache._engine.context import ObjectSource
from tiercache._tiers.tenants import Tenant


def test_tables_too_large_to_keep_whole_are_joined_from_samples(monkeypatch):
    monkeypatch.setattr(datasets, "_SAMPLE_OBJECTS", 4096)
    objects = [ObjectInfo(f"s3://b/{n:05d}", 10**9 if n % 5000 == 0 else 1000 + n, "v") for n in range(30_000)]

    async def size_of(*parts):
        known, tenant = datasets.Datasets(None), Tenant("s3://b/", 0)
        for table in map(ObjectTable.of, parts):
            source = ObjectSource(table, tenant, [(SimpleNamespace(endpoint="e"), 0)], None)
            known.note_opened(source, ArrayFile.build({}, table.store()))
        await asyncio.gather(*known._sampling)
        return known.size_bytes([tenant])

    size_bytes = sum(info.size for info in objects)
    assert asyncio.run(size_of(objects, objects[5::2])) == size_bytes
    assert asyncio.run(size_of(objects[:20_000], objects[10_000:])) == pytest.approx(size_bytes, rel=0.02)
