"""`tiercache estimate`, against real runs and against arithmetic."""

import json

import pytest
from click.testing import CliRunner

from benchmarks.accounting import estimate_against_run
from tests.samples import payload, put_files, put_shards
from tiercache._cli.main import cli
from tiercache.errors import DatasetError, NotFoundError

MIB = 1 << 20
GET_USD, LIST_USD = 0.0004 / 1000, 0.005 / 1000
TOKENS = {"format": "tokens", "dtype": "uint16", "seq_len": 32768}
ALL, HALF = {"ram_limit": "64MiB", "disk_limit": "64MiB"}, {"ram_limit": "4MiB", "disk_limit": "8MiB"}


@pytest.fixture
def say(store, tmp_path):
    def invoke(*arguments):
        flags = ["--dir", tmp_path, "--ram-limit", "64MiB", "--disk-limit", "0", *arguments]
        result = CliRunner().invoke(cli, ["estimate", *map(str, flags)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return invoke


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "limits"), [("files", HALF), ("tar", HALF), ("tokens", ALL), ("tokens", HALF)], ids=str
)
def test_it_is_close_to_the_real_run(store, prefix, make_node, kind, limits):
    if kind == "files":
        put_files(store, prefix, 400, 60_000)
    elif kind == "tar":
        put_shards(store, prefix, [100] * 4, 60_000)
    else:
        store.put_many({f"{prefix}{number}.bin": payload(number, 6 * MIB) for number in range(4)})
    options = TOKENS if kind == "tokens" else {"format": "files" if kind == "files" else "webdataset"}
    found = estimate_against_run(store, make_node(**limits), prefix, 4, **options)
    assert found["bytes_ratio"] == pytest.approx(1, abs=0.05)
    assert found["requests_ratio"] == pytest.approx(1, abs=0.1)


def test_files_by_arithmetic_with_no_get_and_no_daemon(store, prefix, say, tmp_path):
    put_files(store, prefix, 1280, 1000)
    flags = ("--format", "files", "--network", "internet", "--epochs", 10, "--nodes", 4, "--json")
    said, byte_usd = say(prefix, *flags), 0.09 / (1 << 30)
    assert (said["requests"], said["bytes"]) == (4 * 2 + 1280, 1_280_000)
    assert said["cost_usd"] == pytest.approx(8 * LIST_USD + 1280 * GET_USD + 1_280_000 * byte_usd)
    assert said["without_cache"] == pytest.approx(
        {"requests": 12_800, "bytes": 12_800_000, "cost_usd": 12_800 * GET_USD + 12_800_000 * byte_usd}
    )
    assert said["saved_usd"] == pytest.approx(said["without_cache"]["cost_usd"] - said["cost_usd"])
    sizes = [other["bytes"] for other in said["other_sizes"]]
    assert len(sizes) > 1
    assert sizes == sorted(sizes, reverse=True)
    assert store.totals() == {"get": 0, "head": 0, "list": 2, "bytes": 0}
    assert not (tmp_path / "daemon.sock").exists()


def test_every_node_scans_unindexed_shards_and_the_sampling_is_owned_up_to(store, prefix, say):
    put_shards(store, prefix, [200] * 8, 5000)
    said, sampled_bytes = say(prefix, "--nodes", 4, "--json"), store.totals()["bytes"]
    assert said["samples"] == pytest.approx(1600, rel=0.02)
    assert said["bytes"] == said["parts"]["indexing"]["bytes"] == 4 * said["size_bytes"]
    assert sampled_bytes < 0.1 * said["size_bytes"]
    assert "judged from" in say(prefix)


def test_counts_and_manifests_need_no_sampling(store, prefix, say, node, tmp_path):
    put_shards(store, prefix, [20, 20, 10], 5000)
    node.dataset(prefix).save(tmp_path / "saved.tiercache")
    store.clear_log()
    counted, saved = say(prefix, "--samples-per-shard", 20, "--json"), say(tmp_path / "saved.tiercache", "--json")
    assert store.totals()["get"] == 0
    assert counted["samples"] == pytest.approx(50, abs=1)
    assert (saved["samples"], saved["parts"]["indexing"]["requests"]) == (50, 0)
    assert counted["notes"] == saved["notes"] == []


@pytest.mark.slow
def test_a_storage_class_and_a_running_daemons_settings_count(store, prefix, make_node):
    store.put(prefix + "a.dat", bytes(MIB), "GLACIER_IR")
    node = make_node(ram_limit="32MiB", network="internet")
    node.connect().list(prefix)
    shell = {"TIERCACHE_RAM_LIMIT": "1GiB", "TIERCACHE_NETWORK": "nat"}
    said = json.loads(node.run("estimate", prefix, "--format", "files", "--json", environment=shell).stdout)
    assert (said["ram_bytes"], said["network"]) == (32 * MIB, "internet")
    assert said["cost_usd"] == pytest.approx(LIST_USD + 0.01 / 1000 + (0.03 + 0.09) / 1024)


def test_odd_jobs(store, prefix, say):
    put_files(store, prefix + "few/", 3)
    store.put(prefix + "empty/a.dat", b"")
    few = say(prefix + "few/", "--format", "files", "--nodes", 1000, "--epochs", 10**6, "--json")
    assert few["without_cache"]["requests"] == 3 * 10**6
    assert say(prefix + "empty/", "--format", "files", "--json")["bytes"] == 0


def test_bad_data_is_named(store, prefix, say):
    with pytest.raises(NotFoundError, match=prefix):
        say(prefix)
    store.put(prefix + "a.tar", b"not a tar" * 1000)
    with pytest.raises(DatasetError, match=r"a\.tar"):
        say(prefix)
