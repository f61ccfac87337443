"""The cost of opening a dataset goes to the job that uses it, and is never lost."""

import json
import pickle
import subprocess
import sys

import pytest

import tiercache
from tests.samples import put_shards
from tiercache._cost.ledger import LedgerFile
from tiercache_adapters.torch import Loader, PrefetchSampler, Sampler

GET_USD, LIST_USD = 0.0004 / 1000, 0.005 / 1000


def requests_by_job(node, prefix):
    """Also the rows of no requests, so that one left empty would show."""
    counts = {}
    for _, account, usage in node.client().ledger():
        if account.dataset.startswith(prefix):
            counts[account.job] = counts.get(account.job, 0) + usage.requests
    return counts


def read_all(data, **options):
    with Loader(data, 4, collate=list, **options) as loader:
        return sum(map(len, loader))


@pytest.mark.parametrize("through", ["itself", "select", "mix", "pickle"])
@pytest.mark.parametrize("named", ["dataset", "loader"])
def test_one_job_pays_for_opening_and_reading(node, store, prefix, through, named):
    for part in "ab":
        put_shards(store, f"{prefix}{part}/", [4, 4])
    data = tiercache.dataset(prefix + "a/", job="resnet" if named == "dataset" else None)
    if through == "mix":
        data = tiercache.mix([(tiercache.dataset(prefix + "b/"), 1), (data, 1)])
    assert sum(requests_by_job(node, prefix).values()) == len(store.log())
    data = {"select": data.select(range(4)), "pickle": pickle.loads(pickle.dumps(data))}.get(through, data)
    assert read_all(data, job="resnet" if named == "loader" else None) == len(data)
    data[0]
    assert requests_by_job(node, prefix) == {"resnet": len(store.log())}
    saved = LedgerFile(node.dir).entries()
    assert {account.job for _, account, _ in saved if account.dataset.startswith(prefix)} == {"resnet"}


def test_only_the_first_loader_pays_and_only_for_its_own_dataset(node, store, prefix):
    cache, opened = tiercache.connect(), {}
    for part in "abc":
        put_shards(store, f"{prefix}{part}/", [4], size=10)
        opened[part] = tiercache.dataset(f"{prefix}{part}/", cache=cache, job="opener" if part == "c" else None)
    for part, job in (("a", "first"), ("a", "second"), ("a", None), ("c", "reader")):
        read_all(opened[part], job=job)
    default = cache.client.job
    assert requests_by_job(node, prefix + "a/") == {"first": 2, "second": 0, default: 0}
    assert requests_by_job(node, prefix + "b/") == {default: 2}
    assert requests_by_job(node, prefix + "c/") == {"opener": 2, "reader": 0}


def test_a_first_loader_with_the_default_name_settles_the_opening_for_copies_too(node, store, prefix):
    put_shards(store, prefix, [4], size=10)
    data = tiercache.dataset(prefix)
    copy, default = pickle.loads(pickle.dumps(data)), data.cache.client.job
    read_all(data)
    read_all(copy, job="second")
    assert requests_by_job(node, prefix) == {default: 2, "second": 0}


@pytest.mark.parametrize("make", [Sampler, lambda own, job: PrefetchSampler(own.data, range(8), job=job)])
def test_a_sampler_pays_for_a_lazy_scan_and_for_a_wrapped_dataset(node, store, prefix, make):
    class Wrapper:
        def __init__(self):
            self.data = tiercache.dataset(prefix, samples_per_shard=4)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return self.data[index]

    put_shards(store, prefix, [4, 4])
    wrapper = Wrapper()
    assert len({wrapper[index]["__key__"] for index in make(wrapper, job="stock")}) == 8
    assert requests_by_job(node, prefix) == {"stock": len(store.log())}


def test_a_process_that_is_killed_before_its_loader_has_paid(node, store, prefix):
    put_shards(store, prefix, [4, 4])
    code = f"import os, tiercache; tiercache.dataset({prefix!r}); os.kill(os.getpid(), 9)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == -9
    assert requests_by_job(node, prefix) == {"c": len(store.log())}


def test_starting_again_does_not_get_round_a_cap(make_node, store, prefix, cli):
    node, cap = make_node(), 1.5 * (LIST_USD + 2 * GET_USD)

    def run(part):
        put_shards(store, f"{prefix}{part}/", [4, 4])
        return read_all(tiercache.dataset(f"{prefix}{part}/", cache=node.connect(job_cap=cap)), job="capped")

    assert run("a") == run("b") == 8
    with pytest.raises(tiercache.SpendingCapError):
        run("c")
    rows = json.loads(cli("cost", "--by", "job", "--json").out)
    assert len(costs := [row["cost_usd"] for row in rows["rows"]]) == 2
    assert max(costs) <= cap
    assert sum(requests_by_job(node, prefix).values()) == len(store.log())
