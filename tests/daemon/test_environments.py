"""The virtual environment that started the daemon never fails a job in another."""

import contextlib
import os
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import tiercache
from tests.helpers import until, warnings_in

pytestmark = pytest.mark.usefixtures("real_launcher")


def environment_without(folder, *lacking):
    """Make a virtual environment with all of this one's packages but some, and return its interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name not in lacking:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin/python"


def run(python, code):
    result = subprocess.run([python, "-c", f"import tiercache\n{code}"], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


@pytest.fixture
def zipped(tmp_path, monkeypatch):
    """A URL that only fsspec reads."""
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("top/a", b"zipped")
    monkeypatch.setenv("FSSPEC_ZIP_FO", str(tmp_path / "a.zip"))
    return "zip://top/a"


@pytest.mark.slow
def test_a_daemon_whose_environment_was_deleted_is_replaced_and_keeps_its_limits_and_data(
    make_node, store, prefix, tmp_path, monkeypatch
):
    node = make_node(disk_limit="300MiB")
    store.put(url := prefix + "a", b"data")
    assert run(environment_without(tmp_path / "venv"), f"print(tiercache.connect().read({url!r}))") == "b'data'\n"
    before = node.status()
    shutil.rmtree(tmp_path / "venv")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    monkeypatch.delenv("TIERCACHE_DISK_LIMIT")
    assert tiercache.connect().read(url) == b"data"
    after = node.status()
    assert after["pid"] != before["pid"]
    assert after["disk"]["limit_bytes"] == 300 << 20
    assert store.totals()["get"] == 1


def test_a_daemon_that_lacks_an_extra_is_replaced_only_by_a_client_that_has_it(make_node, zipped, tmp_path, caplog):
    node = make_node()
    code = f"tiercache.connect().read({zipped!r})"
    assert "pip install 'tiercache[fsspec]'" in run(environment_without(tmp_path / "venv", "fsspec"), code)
    before = node.status()["pid"]
    with pytest.raises(tiercache.ConfigError, match="typo"):
        node.connect().read("typo://a/b")
    assert node.status()["pid"] == before
    assert node.connect().read(zipped) == b"zipped"
    assert node.status()["pid"] != before
    assert warnings_in(caplog) == []


def test_a_served_daemon_that_lacks_an_extra_is_done_without(make_node, zipped, tmp_path, caplog, cli, monkeypatch):
    monkeypatch.setattr("tiercache._client.connector._PROBE_EVERY_SECONDS", 0)
    node, python = make_node(), environment_without(tmp_path / "venv", "fsspec")
    with subprocess.Popen([python, "-m", "tiercache", "serve"]) as daemon, contextlib.ExitStack() as stack:
        stack.callback(daemon.terminate)
        until(node.status)
        cache = node.connect()
        assert [cache.read(zipped) for _ in range(3)] == [b"zipped"] * 3
        (warning,) = warnings_in(caplog)
        assert "lacks zip://, which this process has" in warning
        warmed = cli("warm", zipped)
        assert (warmed.code, "lacks zip://" in warmed.err, "pip install" in warmed.err) == (1, True, False)
        assert node.status()["pid"] == daemon.pid


@pytest.mark.slow
def test_a_daemon_that_cannot_log_in_does_not_tell_a_client_to_install_what_it_has(make_node, tmp_path, monkeypatch):
    node = make_node()
    monkeypatch.setenv("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{os.environ['AWS_ENDPOINT_URL']}/storage/v1/")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    code = "tiercache.connect().read('gs://data/a')"
    assert "pip install 'tiercache[gcs]'" in run(environment_without(tmp_path / "venv", "google"), code)
    with pytest.raises(tiercache.AccessError, match=r"absent\.json was not found"):
        node.connect().read("gs://data/a")
