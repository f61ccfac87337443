"""Where cached pixels live, and what they give way to."""

import json

import numpy as np
import pytest

import tiercache
from tests.loader.pixels.helpers import CROP, assert_same, epoch, hit_rate, put_images
from tests.samples import put_files
from tiercache._loader.derived_entries import LookupBackoff
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Pool
from tiercache._tiers.tenants import LOW_PRIORITY_PREFIX, Tenants
from tiercache.decoders import Image
from tiercache_adapters.numpy import Loader

MIB = 1 << 20
LARGE = (320, 240)


@pytest.mark.slow
@pytest.mark.parametrize(("ram_mib", "disk_mib"), [(4, 8), (10, 0)])
def test_they_never_cost_a_request(store, prefix, make_node, caplog, ram_mib, disk_mib):
    """The files and the other dataset fit together. The pixels alone are more than the cache."""
    node = make_node(ram_limit=f"{ram_mib}MiB", disk_limit=f"{disk_mib}MiB")
    put_images(store, prefix + "images/", 64, LARGE)
    put_files(store, prefix + "other/", 40, MIB // 8)
    images, other = tiercache.dataset(prefix + "images/"), tiercache.dataset(prefix + "other/")
    rates = [hit_rate(images, number) for number in range(2)]
    for number in range(2):
        epoch(other, {}, batch_size=2)
        rates.append(hit_rate(images, number))
    assert store.totals()["get"] == 64 + 40
    assert 0 == rates[0] <= rates[3] < rates[1] < 1
    assert node.disk_bytes() <= disk_mib * MIB or not disk_mib
    assert "no room to spare" in caplog.text


def test_a_new_versions_pixels_replace_the_old_ones(store, prefix, make_node):
    node = make_node(ram_limit="8MiB", disk_limit="0", metadata_ttl=0)
    for first_seed in (0, 100):
        put_images(store, prefix, 24, LARGE, first_seed)
        data = node.dataset(prefix)
        rates = [epoch(data, {"image": Image(**CROP, cache=True)}, number, 4)[1] for number in range(5)]
        assert (rates[0], rates[-1]) == (0, 1)


def test_they_outlive_a_daemon_and_a_job_outlives_both(store, prefix, make_node):
    node = make_node(ram_limit="4MiB", disk_limit="64MiB")
    files = put_images(store, prefix, 48, LARGE)
    data = tiercache.dataset(prefix)
    expected, size = epoch(data, {"image": Image(**CROP)}, batch_size=2)[0], sum(map(len, files.values()))
    assert epoch(data, {"image": Image(**CROP, cache=True)})[1] == 0
    node.stop()
    assert epoch(data, {"image": Image(**CROP, cache=True)}, batch_size=2)[1] == 1
    stats = node.stats()
    assert (stats["origin"]["get"], sum(stats["served_bytes"].values())) == (48, 3 * size)

    for segment in (node.dir / "cache-v1" / "segments").iterdir():
        with segment.open("r+b") as file:
            file.write(bytes(segment.stat().st_size))
    assert hit_rate(data) < 1

    alone = tiercache.dataset(prefix, cache=node.connect(autostart=False))
    with Loader(alone, 2, shuffle=True, decode={"image": Image(**CROP, cache=True)}) as loader:
        first = next(batches := iter(loader))
        node.kill()
        assert_same([first, *batches], expected)


def test_warm_fills_them_and_evict_drops_them(store, prefix, node, cli):
    files = put_images(store, prefix, 40)
    store.put(prefix + "c0/cut.jpg", b"\xff\xd8")
    flags = prefix, "--pixels", "image", "--max-side", 32
    assert cli("warm", *flags, "--check").code == 1
    assert cli("warm", prefix).code == 0
    result = cli("warm", *flags, "--check")
    assert (result.code, "0 of 40 images" in result.out) == (1, True)
    result = cli("warm", *flags, "--batch-size", 5, "--steps", 2, "--shuffle=false", "--json")
    assert (result.code, json.loads(result.out)["cached_images"]) == (0, 10)
    assert "40 of 40 images have their pixels cached; 1 more do not decode" in cli("warm", *flags).out
    assert cli("warm", *flags, "--check").code == 0
    data = tiercache.dataset(list(files), format="files")
    assert hit_rate(data, field="data", **CROP, max_side=32) == 1
    assert store.totals()["get"] == 41
    assert cli("evict", prefix).code == 0
    assert hit_rate(data, field="data", **CROP, max_side=32) == 0

    assert "only __key__, image, label" in cli("warm", prefix, "--pixels", "jpg").err
    for wrong in (["--max-side", 3], ["--pixels", "image", "--dry-run"], ["--pixels", "image", "--max-side", 0]):
        assert cli("warm", prefix, *wrong).code == 2


def test_an_image_that_a_batch_repeats_is_stored_once(store, prefix, node):
    files = put_images(store, prefix, 2, (48, 40))
    data = tiercache.dataset(prefix).select([0, 1] * 8)
    before = node.client().status()["ram"]["used_bytes"]
    assert [hit_rate(data, number) for number in range(2)][1] == 1
    assert node.client().status()["ram"]["used_bytes"] - before == sum(map(len, files.values())) + 2 * 48 * 40 * 3


def test_a_cache_with_next_to_no_pixels_is_seldom_asked():
    def asked(useful):
        count = 0
        for _ in range(720):
            if backoff.allows(32):
                backoff.note(32, useful)
                count += 1
        return count

    backoff = LookupBackoff()
    assert [asked(useful) for useful in (2, 1, 32)] == [720, 80, 720]


def _filled(*owners):
    """A full tier with one segment for each `(name, is_copy)`, whose owners have all gone idle."""
    tenants = Tenants()
    pool = Pool(tenants, np.zeros(len(owners), np.uint32), 100, 100)
    for generation, (name, is_copy) in enumerate(owners, 1):
        pool.occupy(tenants.named(name), generation, 100, is_copy, name.startswith(LOW_PRIORITY_PREFIX))
    return tenants, pool


def test_low_priority_entries_go_before_even_an_idle_datasets_bytes():
    tenants, pool = _filled(("idle", False), (LOW_PRIORITY_PREFIX + "a", False))
    assert [pool.append(tenants.named("new"), 100, Precedence.KEEP)[0].slot for _ in range(2)] == [1, 0]


def test_low_priority_entries_displace_only_their_kind_and_copies():
    tenants, pool = _filled(("idle", False), ("idle", True), (LOW_PRIORITY_PREFIX + "abandoned", False))
    new = tenants.named(LOW_PRIORITY_PREFIX + "new")
    assert [pool.room_bytes(new, Precedence.KEEP, False, owed_bytes) for owed_bytes in (0, 1)] == [100, 0]
    assert pool.append(new, 100, Precedence.KEEP)[0].slot == 2
    assert pool.append(new, 100, Precedence.DEMAND) is None
    assert pool.append(new, 100, Precedence.STAGE, copy=True)[0].slot == 1
    assert pool.append(new, 100, Precedence.DEMAND, copy=True) is None
