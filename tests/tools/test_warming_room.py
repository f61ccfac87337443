"""The room that a warm gets, how long its data waits, and the size that is advised."""

import gzip
import json
import os

import numpy as np
import pytest

import tiercache
from tests.dashboard.web import state, url_of
from tests.datasets.helpers import gets
from tests.formats.shards import put_compressed
from tests.samples import put_files, put_shards
from tiercache._base.units import GIB, KIB, MIB, parse_size
from tiercache._engine.sizing import Need, advise
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Pool
from tiercache._tiers.tenants import WAIT_SECONDS, Tenants
from tiercache_adapters.numpy import Loader


def read_once(url, **options):
    with Loader(tiercache.dataset(url, **options), 8, shuffle=True) as loader:
        assert sum(1 for _ in loader)


def said(cli, *arguments):
    return json.loads(cli(*arguments, "--json").out)


@pytest.mark.slow
@pytest.mark.parametrize(("ram_limit", "disk_limit"), [("2MiB", "10MiB"), ("10MiB", "0")])
def test_warmed_data_outlasts_other_passes_until_its_job_has_read_it(
    make_node, store, prefix, cli, ram_limit, disk_limit
):
    node = make_node(ram_limit=ram_limit, disk_limit=disk_limit)
    put_files(store, warmed := prefix + "warmed/", 60, 100 * KIB)
    put_files(store, prefix + "files/", 160, 100 * KIB)
    put_shards(store, prefix + "tars/", [20] * 4, 100 * KIB)
    assert cli("warm", warmed).code == 0
    if disk_limit != "0":
        node.stop()
    tiercache.dataset(warmed)[0]
    read_once(prefix + "files/")
    read_once(prefix + "tars/")
    store.clear_log()
    read_once(warmed)
    assert [request.url for request in gets(store) if request.url.startswith(warmed)] == []
    assert cli("evict", prefix + "files/").code == 0
    read_once(prefix + "files/")
    assert cli("warm", warmed, "--check").code == 1


def test_an_abandoned_warm_gives_way_in_the_end(monkeypatch):
    tenants = Tenants()
    pool, warmed, new = Pool(tenants, np.zeros(1, np.uint32), 100, 100), tenants.named("a"), tenants.named("b")
    pool.occupy(warmed, 1, 100)
    tenants.wait_for_job(warmed, WAIT_SECONDS, 50)
    for now, is_taken in ((WAIT_SECONDS - 1, False), (WAIT_SECONDS + 1, True)):
        monkeypatch.setattr("time.time", lambda now=now: now)
        assert bool(pool.append(new, 100, Precedence.RECYCLE)) == is_taken


@pytest.mark.slow
@pytest.mark.parametrize("job_files", [60, 200], ids=["a job that fits", "a job larger than the cache"])
def test_a_warm_beside_a_job_fits_or_fetches_nothing(make_node, store, prefix, cli, job_files):
    node = make_node(ram_limit="2MiB", disk_limit="12MiB")
    for name, count in (("job/", job_files), ("small/", 30), ("large/", 80)):
        put_files(store, prefix + name, count, 100 * KIB)
    with Loader(tiercache.dataset(prefix + "job/"), 4, shuffle=True) as loader:
        assert list(loader)
        next(batches := iter(loader))
        for name, fits in (("large/", False), ("small/", True)):
            assert said(cli, "warm", prefix + name, "--dry-run")["fits"] == fits
            result = cli("warm", prefix + name)
            assert (result.code, "beside what is in use" in result.err) == (1 - fits, not fits)
            assert sum(name in request.url for request in gets(store)) == 30 * fits
        advice = said(cli, "warm", prefix + "large/", "--dry-run")["advice"]
        store.clear_log()
        for one in (batches, loader, loader, loader):
            assert list(one)
        assert bool(gets(store)) == (job_files == 200)
        assert cli("warm", prefix + "small/", "--check").code == 0
        node.stop()
        make_node(dir=node.dir, ram_limit="2MiB", disk_limit=advice.removeprefix("TIERCACHE_DISK_LIMIT=")).connect()
        next(iter(loader))
        assert cli("warm", prefix + "large/").code == 0


def test_a_pin_covers_what_was_cached_under_another_name(make_node, store, prefix, cli):
    node = make_node(ram_limit="2MiB", disk_limit="10MiB")
    for name, count in (("all/a/", 30), ("all/b/", 30), ("other/", 60), ("large/", 80)):
        put_files(store, prefix + name, count, 100 * KIB)
    assert said(cli, "warm", prefix + "all/", prefix + "all/a/")["total_bytes"] == 6000 * KIB
    assert cli("warm", prefix + "all/a/", "--pin", "1h").code == 0
    node.stop()
    assert [cli("warm", prefix + name).code for name in ("large/", "other/")] == [1, 0]
    assert [cli("warm", prefix + name, "--check").code for name in ("all/a/", "all/b/")] == [0, 1]


KINDS = {
    "small files": lambda store, prefix: put_files(store, prefix, 2000, 500),
    "shards": lambda store, prefix: put_shards(store, prefix, [200] * 6, 500),
    "derived blocks": lambda store, prefix: put_compressed(store, prefix, 6, 40, 30_000),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tier"), [*((kind, "disk") for kind in KINDS), ("derived blocks", "ram")])
def test_the_advised_size_is_enough(make_node, store, prefix, cli, kind, tier):
    KINDS[kind](store, prefix)
    limits = {"ram_limit": "512KiB", "disk_limit": "512KiB" if tier == "disk" else "0"}
    node = make_node(**limits)
    tiercache.dataset(prefix)[0]
    page = state(url_of(node))["sizing"]
    setting, _, estimated = said(cli, "estimate", prefix)["advice"].partition("=")
    assert (page["setting"], page["is_enough"], page["hit_rate"] < 1) == (
        f"TIERCACHE_{tier.upper()}_LIMIT",
        False,
        True,
    )
    refusal = said(cli, "warm", prefix, "--dry-run")["advice"]
    values = sorted([page["value"], estimated, refusal.removeprefix(f"{setting}=")], key=parse_size)
    assert parse_size(values[-1]) <= 1.25 * parse_size(values[0]) + MIB

    make_node(**limits | {f"{tier}_limit": values[0]})
    assert cli("warm", prefix).code == 0
    store.clear_log()
    read_once(prefix)
    read_once(prefix)
    assert gets(store) == []


def test_decoded_blocks_that_ram_can_hold_leave_warmed_bytes_on_disk(make_node, store, prefix, cli):
    node = make_node(ram_limit="32MiB", disk_limit="3MiB")
    put_compressed(store, prefix, 6, 40, 30_000)
    assert cli("warm", prefix).code == 0
    read_once(prefix)
    node.stop()
    assert cli("warm", prefix, "--check").code == 0


def test_the_advice_for_large_data_is_close_to_its_size():
    advice = advise("disk", [Need(140 * GIB, 1_281_167, 60)])
    assert str(advice) == "TIERCACHE_DISK_LIMIT=148GiB"


def test_the_advice_for_compressed_data_has_room_for_its_blocks_before_any_job(make_node, store, prefix, cli):
    lines = [json.dumps({"text": os.urandom(500).hex()}) + "\n" for _ in range(6000)]
    store.put_many({f"{prefix}{n}.jsonl.gz": gzip.compress("".join(lines[n::3]).encode(), 1) for n in range(3)})
    node = make_node(ram_limit="2MiB", disk_limit="2MiB")
    advice = said(cli, "warm", prefix, "--dry-run")["advice"].removeprefix("TIERCACHE_DISK_LIMIT=")
    assert parse_size(advice) > sum(map(len, lines)) + said(cli, "warm", prefix, "--dry-run")["total_bytes"]
    node.stop()
    node = make_node(ram_limit="2MiB", disk_limit=advice)
    assert cli("warm", prefix).code == 0
    assert parse_size(state(url_of(node))["sizing"]["value"]) >= parse_size(advice)
    store.clear_log()
    with Loader(tiercache.dataset(prefix), 100, shuffle=True, collate=list) as loader:
        assert sum(map(len, loader)) == len(lines)
    assert store.totals()["get"] == 0
