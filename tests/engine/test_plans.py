"""What plans fetch, from the store's log."""

import numpy as np
import pytest

import tiercache
from tests.helpers import warnings_in
from tests.samples import payload, put_files
from tiercache._base.units import MIB
from tiercache_adapters.torch import Loader


def test_runs_are_fetched_whole_through_a_ram_tier_far_smaller_than_they_are(make_node, store, prefix):
    raw = payload("tokens", 32 * MIB)
    store.put(prefix + "all.bin", raw)
    data = make_node(ram_limit="8MiB").dataset(prefix, "tokens", dtype="uint16", seq_len=2048)
    with Loader(data, 256, shuffle=True, steps=2) as loader:
        for batch in loader:
            expected = np.frombuffer(raw, np.uint16).reshape(-1, 2048)[batch["__index__"]]
            assert (batch["tokens"].numpy() == expected).all()
    assert store.totals()["get"] <= 96  # 32 runs, which 64 lanes cut in two
    assert store.totals()["bytes"] <= len(raw)


def test_announcing_stops_while_all_is_in_ram_and_starts_again_when_it_is_not(make_node, store, prefix, cli):
    node, files = make_node(), put_files(store, prefix, 400, 100_000)
    with Loader(node.dataset(prefix, "files"), 20, shuffle=True) as loader:

        def lookaheads():
            seen = []
            for batch in loader:
                assert batch["data"] == [files[key] for key in batch["__key__"]]
                seen.append(loader.report()["lookahead_bytes"])
            return seen

        lookaheads()
        assert lookaheads()[-1] == 0
        assert cli("evict", "--all").code == 0
        store.clear_log()
        assert max(lookaheads()) > 0
        assert store.totals()["bytes"] == 400 * 100_000


@pytest.mark.slow
def test_more_small_objects_than_may_be_in_flight_are_each_fetched_once(node, store, prefix):
    files = put_files(store, prefix, 9000, 10)
    with Loader(node.dataset(prefix, "files"), 4500, shuffle=True) as loader:
        read = {key: data for batch in loader for key, data in zip(batch["__key__"], batch["data"], strict=True)}
    assert read == files
    assert store.totals()["bytes"] == 90_000


def _sparse_tokens(store, prefix, tmp_path, names, size_bytes):
    with open(tmp_path / "zeros", "wb") as file:
        file.truncate(size_bytes)
    store.mount_files({prefix + name: tmp_path / "zeros" for name in names})


def test_a_cache_smaller_than_the_shuffle_window_fetches_as_many_runs_as_it_holds(
    make_node, store, prefix, tmp_path, caplog
):
    """The first windows have 288 runs of 1 MiB. With room for half of them, half of the samples need no GET."""
    _sparse_tokens(store, prefix, tmp_path, [f"{number}.bin" for number in range(16)], 256 * MIB)
    data = make_node(ram_limit="48MiB", disk_limit="116MiB").dataset(prefix, "tokens", dtype="uint16", seq_len=16384)
    with Loader(data, 64, shuffle=True, steps=24) as loader:
        assert sum(len(batch["tokens"]) for batch in loader) == 1536
    gets = [request for request in store.log() if request.operation == "get"]
    assert 120 <= sum(request.length > MIB // 2 for request in gets) <= 164
    assert len(gets) < 0.7 * 1536
    (warning,) = warnings_in(caplog)
    assert "reads from 512.0 MiB of the data at a time" in warning
    assert "TIERCACHE_DISK_LIMIT=667MiB" in warning


def test_a_fully_shuffled_mix_fetches_no_runs_when_only_each_of_its_datasets_fits(make_node, store, prefix, tmp_path):
    _sparse_tokens(store, prefix, tmp_path, [f"{number}/0.bin" for number in range(8)], 32 * MIB)
    node = make_node(ram_limit="16MiB", disk_limit="64MiB")
    parts = [(node.dataset(f"{prefix}{number}/", "tokens", dtype="uint16", seq_len=2048), 1) for number in range(8)]
    store.clear_log()
    with Loader(tiercache.mix(parts), 64, shuffle="full", steps=4) as loader:
        used_bytes = sum(batch["tokens"].numpy().nbytes for batch in loader)
    assert store.totals()["bytes"] == used_bytes
