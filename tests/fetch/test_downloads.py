"""GETs that start in a batch, with no task: each still has its own fate, and is sent and counted once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiercache
from tests.helpers import KIB, gets, until, whole
from tests.samples import put_files
from tiercache._base.ranges import ints
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Pool
from tiercache._tiers.segment_files import footprint
from tiercache._tiers.tenants import Tenants


@pytest.fixture(params=["node", "crewed"])
def cache(request, prefix):
    return request.getfixturevalue(request.param).connect(job=prefix, metadata_ttl="inf")


def test_a_refusal_costs_one_request_and_spares_the_rest_of_its_batch(cache, store, prefix):
    files = put_files(store, prefix, 40, 2000)
    cache.list(prefix)
    files.pop(refused := sorted(files)[17])
    store.configure(denied=[prefix + refused])
    with pytest.raises(tiercache.AccessError, match=refused):
        cache.read_many(whole(prefix, [*files, refused]))
    assert cache.read_many(whole(prefix, files)) == list(files.values())
    assert sorted(request.url for request in gets(store)) == sorted(prefix + key for key in [*files, refused])
    ours = [
        usage for _, account, usage in cache.client.ledger() if account.job == prefix and account.purpose != "hedge"
    ]
    assert sum(usage.get for usage in ours) == 40


def test_a_stalled_object_holds_up_only_its_own_readers(cache, store, prefix):
    files = put_files(store, prefix, 40, 2000)
    cache.list(prefix)
    stuck, *others = sorted(files)
    store.configure(error_share=1, error=(500, "InternalError"), error_prefix=prefix + stuck)
    with ThreadPoolExecutor() as pool:
        everything = pool.submit(cache.read_many, whole(prefix, files))
        until(lambda: len(gets(store)) >= 40)
        assert cache.read_many(whole(prefix, others)) == [files[key] for key in others]
        assert not everything.done()
        store.configure(error_share=0)
        assert everything.result(60) == list(files.values())
    assert sum(request.url != prefix + stuck for request in gets(store)) == 39


def test_pieces_admitted_together_lie_where_single_ones_would():
    lengths = np.random.default_rng(0).integers(1, 40 * KIB, 300)
    tenant = (tenants := Tenants()).named("a")
    single, bulk = (Pool(tenants, np.zeros(64, np.uint32), 256 * KIB, 1 << 32, footprint) for _ in range(2))
    expected, spaces = [single.append(tenant, length, Precedence.KEEP) for length in lengths.tolist()], []
    while len(spaces) < len(lengths):
        spaces.append(bulk.append(tenant, int(lengths[len(spaces)]), Precedence.KEEP))
        addresses = bulk.fitting_behind(spaces[-1][-1], more := ints(lengths[len(spaces) :]))
        if len(addresses):
            spaces += bulk.append_behind(spaces[-1][-1], addresses, more[: len(addresses)])
    assert spaces == expected
    assert bulk.segments.pins.tolist() == single.segments.pins.tolist()
