"""`tiercache run` and `tiercache gateway`, as processes."""

import shlex
import signal
import subprocess
import sys

import botocore.session
import pytest

import tiercache
from tests.gateway.helpers import Endpoint, gateway_of
from tiercache._base.identity import Identity
from tiercache._base.settings import load_settings
from tiercache._cost.ledger import total

TIERCACHE = [sys.executable, "-m", "tiercache"]


def test_own_clients_get_the_identity_from_before(node, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a real token")
    before = Identity.of_this_process(load_settings())

    def enter(gateway):
        for name, value in gateway.variables.items():
            monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
        assert "a real token" not in str(gateway.variables)
        assert Identity.of_this_process(load_settings()) == before

    with gateway_of(node) as outer:
        enter(outer)
        with gateway_of(node) as inner:
            enter(inner)
            assert inner.keys[0] != outer.keys[0]
            assert inner.keys[1] != outer.keys[1]


def test_no_config_file_leads_a_client_past_the_gateway(gateway, tmp_path, monkeypatch):
    options = ("ignore_configured_endpoint_urls", "use_fips_endpoint", "use_dualstack_endpoint")
    (tmp_path / "config").write_text("[default]\n" + "".join(f"{name} = true\n" for name in options))
    for name, value in (gateway.variables | {"AWS_CONFIG_FILE": str(tmp_path / "config")}).items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    url = botocore.session.Session().create_client("s3").generate_presigned_url("list_buckets")
    assert url.startswith(gateway.url)


@pytest.mark.slow
def test_run_serves_more_connections_than_its_command_may_open(node):
    program = """
import http.client, os, resource
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
connections = [http.client.HTTPConnection(os.environ["AWS_ENDPOINT_URL"][7:], timeout=60) for _ in range(200)]
print(soft, {one.request("GET", "/") or one.getresponse().status for one in connections})"""
    command = ["sh", "-c", 'ulimit -Sn 128; exec "$@"', "sh", *TIERCACHE, "run", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True) == "128 {403}\n"


@pytest.mark.slow
def test_run_ends_quietly_after_an_abandoned_upload(node):
    program = """
import http.client, os
connection = http.client.HTTPConnection(os.environ["AWS_ENDPOINT_URL"][7:], timeout=60)
connection.request("PUT", "/data/key", headers={"Content-Length": "1000", "Expect": "100-continue"})
print(connection.getresponse().status)"""
    result = node.run("run", sys.executable, "-c", program)
    assert (result.stdout, result.stderr) == ("403\n", "")


@pytest.mark.slow
def test_run_charges_its_job_and_shares_the_cache_with_own_clients(node, store, prefix):
    store.put(f"{prefix}one", bytes(5000))
    program = f"""
import os, sys, botocore.session, tiercache
assert os.environ["AWS_SECRET_ACCESS_KEY"] != "testing"
sdk = botocore.session.Session().create_client("s3")
assert sdk.get_object(Bucket="data", Key="{prefix[10:]}one")["Body"].read() == tiercache.connect().read("{prefix}one")
print(sys.stdin.read(), sys.argv[1:])
sys.exit(7)"""
    result = node.run("run", "--job", job := prefix[10:-1], sys.executable, "-c", program, "--job", stdin="in")
    assert (result.returncode, result.stdout, result.stderr) == (7, "in ['--job']\n", "")
    assert store.totals()["get"] == 1
    usage = total(row for row in node.client().ledger() if row[1].job == job)
    assert (usage.origin_bytes, usage.ram_bytes) == (5000, 5000)
    assert tiercache.connect().read(f"{prefix}one") == bytes(5000)
    assert store.totals()["get"] == 1


@pytest.mark.slow
def test_run_exits_as_a_shell_would_and_forwards_signals(node):
    assert node.run("run", "--", "/no/such/program").returncode == 127
    assert node.run("run", "--", "sh", "-c", "kill -9 $$").returncode == 137
    script = "trap 'exit 5' TERM; echo ready; for n in $(seq 600); do sleep 0.1; done"
    with subprocess.Popen([*TIERCACHE, "run", "--", "sh", "-c", script], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        process.terminate()
        assert process.wait() == 5


@pytest.mark.slow
def test_gateway_prints_its_variables_and_outlives_the_daemon(make_node, store, prefix):
    node = make_node()
    store.put(f"{prefix}one", b"1")
    with subprocess.Popen([*TIERCACHE, "gateway"], stdout=subprocess.PIPE, text=True) as process:
        try:
            gateway = Endpoint(dict(shlex.split(process.stdout.readline())[1].split("=", 1) for _ in range(3)))
            assert gateway.ask(f"/{prefix[5:]}one").body == b"1"
            node.kill()
            assert gateway.ask(f"/{prefix[5:]}one").body == b"1"
            taken = node.run("gateway", "--port", gateway.url.rpartition(":")[2])
            assert (taken.returncode, "cannot listen on port" in taken.stderr) == (2, True)
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
