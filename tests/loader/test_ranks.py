"""Many ranks: in one process, as real gloo ranks, and on several daemons."""

import json
import multiprocessing

import pytest
import torch
import torch.distributed as dist

import tiercache
from tests.loader.helpers import indices, valid_indices
from tests.samples import put_files
from tiercache_adapters.torch import Loader


@pytest.mark.slow
@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 4), (7, 3), (60, 1)])
def test_ranks_are_even_and_padding_is_a_flagged_real_sample(shards, world_size, batch_size):
    ranks = []
    for rank in range(world_size):
        with Loader(shards, batch_size, shuffle=True, rank=rank, world_size=world_size) as loader:
            ranks.append(list(loader))
            assert len(ranks[-1]) == len(loader) == -(-53 // (world_size * batch_size))
    batches = [batch for rank in ranks for batch in rank]
    assert sorted(valid_indices(batches)) == list(range(53))
    assert len({len(rank[-1]["bin"]) for rank in ranks}) == 1
    assert all(batch["__key__"] == [shards.keys[index] for index in batch["__index__"]] for batch in batches)


def test_the_launchers_variables_give_the_rank(files, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert indices(Loader(files, 4, shuffle=True)) == indices(Loader(files, 4, shuffle=True, rank=1, world_size=3))


def _gloo_rank(rank, data, folder):
    early = Loader(data, 4, shuffle=True)  # as under a trainer that starts the group later
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    result = {"errors": []}
    if rank == 0:
        result["alone"] = len(list(Loader(data, 4, rank=0, world_size=1)))
    for name, loader in [("early", early), ("late", Loader(data, 4, shuffle=True))]:
        result[name] = torch.zeros(len(data))
        for batch in loader:
            counts = torch.zeros(len(data)).index_add(0, batch["__index__"], batch["__valid__"].float())
            dist.all_reduce(counts)
            result[name] += counts
        result[name] = result[name].tolist()
    for view, seed in [(data.select(range(50 + rank)), 0), (data, rank)]:
        try:
            Loader(view, 4, shuffle=True, seed=seed)
        except tiercache.DatasetError as error:
            result["errors"].append(str(error))
    dist.destroy_process_group()
    (folder / f"{rank}.json").write_text(json.dumps(result))


@pytest.mark.slow
def test_gloo_ranks_share_an_epoch_and_all_fail_when_they_disagree(shards, tmp_path):
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_gloo_rank, args=(rank, shards, tmp_path), daemon=True) for rank in (0, 1)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(80)
        process.kill()
    results = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    assert results[0]["alone"] == 14
    for result in results:
        assert result["early"] == result["late"] == [1] * 53
        assert "different manifests" in result["errors"][0]
        assert "seed 1 against 0" in result["errors"][1]


@pytest.mark.parametrize("format", ["files", "tokens"])
def test_each_node_fetches_its_share_once(make_node, store, prefix, monkeypatch, format):
    total_bytes = 48 << 20 if format == "tokens" else 240_000
    if format == "tokens":
        store.put_many({f"{prefix}{n}.bin": bytes(total_bytes // 4) for n in range(4)})
    else:
        put_files(store, prefix, 240)
    options = {"dtype": "uint8", "seq_len": 16384} if format == "tokens" else {}
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    seen = []
    for first in (0, 2):
        data, loaders = make_node().dataset(prefix, format=format, **options), []
        for rank in (first, first + 1):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("LOCAL_RANK", str(rank - first))
            loaders.append(Loader(data, 16, shuffle=True))
        if format != "tokens":  # whose first bytes are read at opening, and stay cached
            store.clear_log()
        seen += [index for step in zip(*loaders, strict=True) for index in valid_indices(step)]
        assert total_bytes / 2 <= store.totals()["bytes"] <= 1.15 * total_bytes / 2
        store.clear_log()
        for loader in loaders:
            with loader:
                list(loader)
        assert store.totals()["get"] == 0
    assert sorted(seen) == list(range(len(data)))
