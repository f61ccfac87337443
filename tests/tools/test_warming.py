"""`tiercache warm` and `tiercache evict`."""

import functools
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, keys_of, put, put_named
from tests.samples import payload, put_files, put_shards
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")

MIB = 1 << 20
TOKENS = ("--dtype", "uint16", "--seq-len", 512)


def fetched_keys(store, prefix):
    return sorted(request.url.removeprefix(prefix) for request in gets(store))


@pytest.mark.parametrize(
    ("url", "flags", "options"),
    [
        ("files/", (), {}),
        ("tars/", (), {}),
        ("tars/", ("--format", "webdataset"), {}),
        ("tars/shard-{0000..0001}.tar", (), {}),
        ("text/", (), {"dtype": "uint16", "seq_len": 512}),
        ("text/", TOKENS, {"dtype": "uint16", "seq_len": 512}),
    ],
)
def test_after_warming_the_job_makes_no_get(store, prefix, cli, url, flags, options):
    put_files(store, prefix + "files/", 20)
    put_shards(store, prefix + "tars/", [5, 5])
    put(store, prefix, {"tars/sizes.json": b'{"shard-0000.tar": 5}', "text/a.bin": payload("a", 3 * MIB + 2)})
    assert cli("warm", prefix + url, *flags, "--check").code == 1
    forecast = json.loads(cli("warm", prefix + url, *flags, "--dry-run", "--json").out)
    assert gets(store) == []
    assert cli("warm", prefix + url, *flags).code == 0
    assert (forecast["bytes"], forecast["requests"], forecast["fits"]) == (fetched_bytes(store), len(gets(store)), True)
    assert forecast["cost_usd"] == pytest.approx(len(gets(store)) * 4e-7)
    store.clear_log()
    assert cli("warm", prefix + url, *flags, "--check").code == cli("warm", prefix + url, *flags).code == 0
    with Loader(tiercache.dataset(prefix + url, **options), 64, shuffle=True) as loader:
        assert list(loader)
    assert gets(store) == []


def test_a_manifest_warms_only_its_samples(store, prefix, tmp_path, cli):
    keys = list(put_files(store, prefix + "files/", 10))
    tiercache.dataset(prefix + "files/").select([7, 2]).save(tmp_path / "some")
    assert cli("warm", tmp_path / "some").code == 0
    assert fetched_keys(store, prefix + "files/") == [keys[2], keys[7]]

    put_shards(store, prefix + "tars/", [5, 0, 5])
    assert cli("index", prefix + "tars/", "-o", tmp_path / "tars").code == 0
    assert cli("evict", tmp_path / "tars").code == 0
    assert [cli("warm", tmp_path / "tars", *flag).code for flag in (["--check"], [], ["--check"])] == [1, 0, 0]
    store.clear_log()
    assert len(keys_of(Loader(tiercache.dataset(tmp_path / "tars"), 4, shuffle=True))) == 10
    assert gets(store) == []


@pytest.mark.parametrize("shuffle", [True, False, "full"])
def test_only_this_nodes_share_is_warmed(store, prefix, cli, shuffle):
    put_files(store, prefix, 96)
    shape = ("--batch-size", 4, "--seed", 5, "--world-size", 4, "--ranks", 2, "--shuffle", str(shuffle).lower())
    assert cli("warm", prefix, *shape).code == 0
    warmed = fetched_keys(store, prefix)
    read = keys_of(Loader(tiercache.dataset(prefix), 4, shuffle=shuffle, seed=5, rank=2, world_size=4))
    assert sorted(read) == warmed
    assert len(warmed) == 24


def test_a_node_of_several_ranks_gets_its_share_of_tokens(store, prefix, cli, monkeypatch):
    store.put(prefix + "a.bin", payload("a", 32 * MIB))
    assert cli("warm", prefix, *TOKENS, "--batch-size", 64, "--world-size", 4, "--ranks", "2-3", "--seed", 1).code == 0
    assert 16 * MIB <= fetched_bytes(store) <= 18 * MIB
    store.clear_log()
    data = tiercache.dataset(prefix, dtype="uint16", seq_len=512)
    for rank in (2, 3):
        for name, value in {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank - 2, "LOCAL_WORLD_SIZE": 2}.items():
            monkeypatch.setenv(name, str(value))
        with Loader(data, 64, shuffle=True, seed=1, steps=128) as loader:
            assert sum(1 for _ in loader) == 128
    assert gets(store) == []


def test_a_full_shuffle_is_warmed_in_few_requests(store, prefix, cli):
    store.put(prefix + "a.bin", payload("a", 16 * MIB))
    assert cli("warm", prefix, *TOKENS, "--batch-size", 64, "--shuffle", "full").code == 0
    assert (fetched_bytes(store), len(gets(store)) < 20) == (16 * MIB, True)


def test_a_state_with_steps_or_bytes_warms_what_comes_next(store, prefix, tmp_path, cli):
    put_files(store, prefix, 100)
    data = tiercache.dataset(prefix)
    with Loader(data, 5, shuffle=True, seed=3) as loader:
        loader.set_epoch(2)
        loader.skip(6)
        (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()), "utf-8-sig")
    assert gets(store) == []
    stages = []
    for flags in (("--steps", 2), ("--bytes", "20000B"), ()):
        assert cli("warm", prefix, "--state", state, *flags).code == 0
        stages.append(fetched_keys(store, prefix))
    loader = Loader(data, 5, shuffle=True, seed=3)
    loader.load_state_dict(json.loads(state.read_text("utf-8-sig")))
    rest = keys_of(loader)
    assert stages == [sorted(rest[:10]), sorted(rest[:20]), sorted(rest)]

    put_files(store, other := f"{prefix[:-1]}-other/", 1)
    (tmp_path / "cut.json").write_text("{")
    for arguments, message in [
        ([other, "--state", state], "another dataset"),
        ([prefix, "--state", state, "--world-size", 2], "does not divide"),
        ([prefix, "--state", tmp_path / "cut.json"], "json.dump"),
    ]:
        result = cli("warm", *arguments)
        assert (result.code, message in result.err) == (1, True), result.err


def test_a_forecast_for_a_job_scans_no_shard(store, prefix, cli):
    put_shards(store, prefix, [5] * 8)
    shape = ("--batch-size", 2, "--world-size", 4, "--ranks", 0, "--json")
    result = cli("warm", prefix, *shape, "--dry-run")
    assert (result.code, json.loads(result.out)["requests"], "tiercache index" in result.err) == (0, 8, True)
    assert cli("warm", prefix, *shape, "--check").code == 1
    assert gets(store) == []
    assert cli("warm", prefix, *shape).code == cli("warm", prefix, *shape, "--check").code == 0


@pytest.mark.slow
def test_failures_are_named_and_the_rest_is_warmed(store, prefix, cli):
    keys = list(put_files(store, prefix, 20))
    store.configure(denied=[prefix + keys[3]])
    for urls in ([prefix], [prefix + key for key in keys if key != keys[3]] + [prefix + "00003.gone"]):
        result = cli("warm", *urls)
        assert (result.code, "00003." in result.err, "does not fit" in result.err) == (1, True, False)
        assert cli("warm", *urls, "--best-effort").code == 0
        assert cli("warm", *urls, "--check").code == 1
        assert sum(request.sent_bytes for request in gets(store)) == 19_000
        assert cli("evict", prefix).code == 0
        store.clear_log()
    assert cli("warm", prefix + "none/", prefix + keys[0]).code == 1
    assert fetched_keys(store, prefix) == keys[:1]


def test_lists_of_urls_read_as_editors_save_them(store, prefix, tmp_path, cli):
    put_named(store, prefix, ["cat/a b.jpg", "dog/é.jpg", "dog/unlisted.jpg"])
    text = f"{prefix}cat/a b.jpg\r\n\r\n# a note\r\n  {prefix}dog/é.jpg \r\n{prefix}dog/é.jpg"
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "urls").write_bytes(text.encode(encoding))
        for format in ("auto", "imagefolder"):
            result = cli("warm", "-f", tmp_path / "urls", "--format", format, "--json")
            assert (result.code, json.loads(result.out)["cached_bytes"]) == (0, 21)
    assert fetched_keys(store, prefix) == ["cat/a b.jpg", "dog/é.jpg"]
    for text, message in [(f"{prefix}\nnot a url", "line 2 of"), ("# nothing\n", "has no URLs")]:
        (tmp_path / "urls").write_text(text)
        result = cli("warm", "-f", tmp_path / "urls")
        assert (result.code, message in result.err) == (2, True)


def test_a_local_directory_is_warmed(tmp_path, cli):
    (tmp_path / "a.dat").write_bytes(bytes(1000))
    assert [cli("warm", tmp_path, *flag).code for flag in (["--check"], [], ["--check"])] == [1, 0, 0]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["warm"], 2, "name a URL"),
        (["warm", "s3://no-such-bucket/"], 1, "no-such-bucket"),
        (["warm", "{}none/"], 1, "no objects at"),
        (["warm", "no/such/path"], 1, "like s3://"),
        (["warm", "{}", "--bytes", "100"], 2, "size with a unit"),
        (["warm", "{}", "--pin", "5"], 2, "duration with a unit"),
        (["warm", "{}", "--format", "nope"], 2, "no format 'nope'"),
        (["warm", "{}", "--steps", "3"], 2, "--batch-size"),
        (["warm", "{}", "--batch-size", "0"], 2, "at least 1"),
        (["warm", "{}", "--batch-size", "1", "--ranks", "1"], 2, "--world-size 1"),
        (["warm", "{}", "--batch-size", "1", "--world-size", "4", "--ranks", "0,2"], 2, "not consecutive"),
        (["warm", "{}", "--state", "no-such-file"], 2, "cannot read no-such-file"),
        (["warm", "{}", "--fields", "jpg"], 2, "write it like"),
        (["evict"], 2, "--all"),
        (["evict", "{}", "--all"], 2, "--all"),
    ],
)
def test_bad_input_gets_a_remedy_and_an_exit_code(store, prefix, cli, arguments, code, message):
    put_files(store, prefix, 4)
    result = cli(*(argument.format(prefix) for argument in arguments))
    assert (result.code, message in result.err, result.out) == (code, True, ""), result.err


@pytest.mark.slow
def test_an_interrupted_run_goes_on_where_it_stopped(store, prefix, cli):
    put_files(store, prefix, 300, 100)
    tiercache.connect().list(prefix)
    store.configure(error_share=0.95, error=(500, "InternalError"), seed=1)
    command = [sys.executable, "-m", "tiercache", "warm", prefix]
    # A shell that runs the tests in the background makes them ignore SIGINT.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        while store.totals()["bytes"] < 1000 and process.poll() is None:
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    arrived = {request.url for request in gets(store) if request.sent_bytes}
    store.reset()
    assert cli("warm", prefix).code == cli("warm", prefix, "--check").code == 0
    assert len(arrived) < 300
    assert arrived - {request.url for request in gets(store)}


def test_what_does_not_fit_is_refused_unless_best_effort(store, prefix, cli, make_node):
    make_node(ram_limit="16MiB", disk_limit="32MiB")
    put_files(store, prefix, 48, MIB)
    assert json.loads(cli("warm", prefix, "--dry-run", "--json").out)["fits"] is False
    result = cli("warm", prefix)
    assert (result.code, "does not fit" in result.err, gets(store)) == (1, True, [])
    assert cli("warm", prefix, "--bytes", "4MiB").code == 0
    assert fetched_keys(store, prefix) == [f"{number:05d}.dat" for number in range(4)]
    result = cli("warm", prefix, "--best-effort", "--json")
    assert result.code == 0
    assert 16 * MIB <= json.loads(result.out)["cached_bytes"] <= fetched_bytes(store) <= 48 * MIB


@pytest.mark.slow
def test_a_pin_outlasts_pressure_and_a_restart_until_it_is_evicted(store, prefix, cli, make_node):
    node = make_node(ram_limit="4MiB", disk_limit="12MiB")
    pinned, other = prefix + "pinned/", prefix + "other/"
    put_files(store, pinned, 16, MIB // 4)
    put_files(store, other, 64, MIB // 4)

    def press():
        data = tiercache.dataset(other)
        for indices in np.arange(192).reshape(-1, 4) % 64:
            data.__getitems__(indices)

    assert cli("warm", pinned, "--pin", "1h").code == 0
    node.stop()
    press()
    store.clear_log()
    assert len(everything(tiercache.dataset(pinned))) == 16
    assert gets(store) == []

    assert cli("evict", pinned).out.startswith("freed 4")
    assert json.loads(cli("warm", pinned, "--check", "--json").out)["cached_bytes"] == 0
    assert cli("warm", pinned).code == 0
    press()
    assert cli("warm", pinned, "--check").code == 1
    assert cli("evict", "--all").code == 0
    assert json.loads(cli("warm", other, "--check", "--json").out)["cached_bytes"] == 0
