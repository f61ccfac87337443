"""A daemon under a supervisor: SIGTERM drains, flushes, and logs the ledger's totals."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.dashboard.web import eventually, get
from tests.end_to_end.deploy.programs import DEPLOY, SEARCH_PATH, program
from tests.helpers import gets
from tests.samples import put_files


@pytest.mark.slow
def test_sigterm_flushes_and_logs_the_totals(make_node, store, prefix):
    node, files = make_node(autostart=False), put_files(store, prefix, 20)
    command = [sys.executable, "-m", "tiercache", "serve", "--log-format", "json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert get(eventually(node.status)["dashboard_url"], "/readyz").status == 200
            cache = node.connect()
            assert [cache.read(prefix + key) for key in files] == list(files.values())
        finally:
            daemon.terminate()
        lines = [json.loads(line) for line in daemon.stderr]
    assert daemon.returncode == 0
    assert {line["level"] for line in lines} == {"info"}
    ledger = lines[-1]["ledger"]
    assert (ledger["origin"]["get"], ledger["origin"]["bytes"]) == (store.totals()["get"], 20_000)
    assert ledger == node.stats()

    store.clear_log()
    cache = make_node(dir=node.dir, autostart=True).connect()
    assert [cache.read(prefix + key) for key in files] == list(files.values())
    assert store.totals()["get"] == 0


def test_a_read_in_flight_outlives_sigterm(make_node, store, prefix):
    node = make_node()
    store.put(prefix + "key", b"data")
    cache = node.connect()
    cache.list(prefix)
    pid = node.status()["pid"]
    store.configure(latency_seconds=600)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(cache.read, prefix + "key")
        eventually(lambda: gets(store))
        store.configure(latency_seconds=0)
        os.kill(pid, signal.SIGTERM)
        assert reading.result() == b"data"


@pytest.mark.slow
def test_the_slurm_wrapper_serves_its_command_and_exits_as_it_does(make_node, store, prefix):
    program("tiercache")
    node = make_node()
    put_files(store, prefix, 3)
    result = subprocess.run(
        [DEPLOY / "slurm/with-tiercache.sh", "bash", "-c", f"tiercache warm {prefix} && exit 7"],
        env=os.environ | {"PATH": SEARCH_PATH},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 7, result.stderr
    assert "the ledger has 3 GET" in result.stderr
    assert node.status() is None
