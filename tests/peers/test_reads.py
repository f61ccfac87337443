"""Real daemons that read from each other."""

import asyncio
import contextlib
import json
import os
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import MIB, gets, stopped, until
from tests.peers.conftest import SECRET, read_all
from tests.ports import own_port
from tiercache._base.settings import Settings
from tiercache._peers import messages
from tiercache._peers.channel import Channel, Keys
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.slow


def test_nodes_that_read_or_warm_one_object_together_cost_one_copy(make_fleet, store, prefix):
    store.put_many({prefix + "read": (data := os.urandom(21 * MIB)), prefix + "warmed": data})
    nodes = make_fleet(3)
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda node: node.connect().read(prefix + "read") == data, nodes))
        assert store.totals()["bytes"] == len(data)
        assert not any(
            pool.map(lambda node: node.run("warm", prefix + "warmed", "--format", "files").returncode, nodes)
        )
    assert store.totals()["bytes"] == 2 * len(data)
    for node in nodes[1:]:
        node.stop()
    assert nodes[0].connect().read(prefix + "warmed") == data
    assert store.totals()["bytes"] == 2 * len(data)


def test_caches_add_up_under_any_order(make_fleet, store, prefix):
    store.put_many({f"{prefix}{number:03d}.bin": os.urandom(50_000) for number in range(600)})
    nodes = make_fleet(3, ram_limit="4MiB", disk_limit="14MiB")
    for order, seed in ((nodes, 0), (nodes, 1), (nodes[::-1], 1)):
        for rank, node in enumerate(order):
            with Loader(
                node.dataset(prefix, "files"), 20, shuffle="full", seed=seed, rank=rank, world_size=3
            ) as loader:
                assert sum(1 for _ in loader) == 10
                assert loader.report()["peer_share"] > 0.2
    assert store.totals()["bytes"] <= 1.1 * 600 * 50_000


def test_the_ledgers_metrics_and_commands_show_peers(make_pair, files, store, cli, prefix):
    asker, owner, _ = make_pair()
    assert read_all(asker, files) == files
    size = sum(map(len, files.values()))
    own = json.loads(cli("stats", "--json").out)
    assert (own["served_bytes"], own["origin"]["get"]) == ({"ram": 0, "disk": 0, "peer": size, "origin": 0}, 0)
    assert owner.stats()["peer"] == {"received_bytes": 0, "sent_bytes": size}
    with urllib.request.urlopen(asker.status()["dashboard_url"] + "/metrics") as reply:
        assert f'tiercache_served_bytes_total{{tier="peer"}} {size}.0' in reply.read().decode()
    both = json.loads(cli("stats", "--peers", "--json").out)
    assert (both["origin"], both["nodes"]) == (store.totals(), 2)
    (row,) = json.loads(cli("cost", "--peers", "--by", "job", "--json").out)["rows"]
    assert (row["bytes"], row["served_peer_bytes"]) == (size, size)
    assert "served from peers" in cli("stats").out
    assert "1 of 1 in use" in cli("status").out

    forecasts = [
        json.loads(cli("estimate", prefix, "--format=files", "--nodes=4", "--json", flag).out)
        for flag in ("--peers", "--no-peers")
    ]
    assert [forecast["peers"] for forecast in forecasts] == [True, False]
    assert forecasts[0]["parts"]["epochs"]["bytes"] == size

    owner.stop()
    result = cli("stats", "--peers")
    assert "leave out the peer 127.0.0.1" in result.err
    assert "1 of 2 nodes" in result.out
    assert "each node's own prices" in result.out


def test_an_estimate_counts_what_the_owners_keep_together(make_node, store, prefix, cli, monkeypatch):
    store.put_many({f"{prefix}{number}.bin": bytes(10 * MIB) for number in range(6)})
    monkeypatch.setenv("TIERCACHE_PEERS", "a:1,b:1,c:1")
    make_node(ram_limit="8MiB", disk_limit="8MiB")

    def passes(*flags):
        tokens = "--format=tokens", "--dtype=uint16", "--seq-len=32768", "--batch-size=4", "--epochs=3"
        return json.loads(cli("estimate", prefix, *tokens, "--json", *flags).out)["bytes"] / (60 * MIB)

    assert passes() == pytest.approx(1.6, abs=0.2)  # as in a real run
    assert passes("--nodes=1") == pytest.approx(passes(), abs=0.05)
    assert passes("--nodes=1", "--no-peers") > 2.4


def test_a_daemon_without_peers_says_so(node, cli):
    assert "has no peers" in cli("stats", "--peers").err
    assert "peer" not in cli("stats", "--json").out


@pytest.mark.parametrize(
    ("fault", "kind"), [("killed", "connection"), ("cut", "timeout"), ("slow", "timeout"), ("damaging", "damaged")]
)
def test_a_failing_peer_is_waited_for_once_and_the_store_serves(make_pair, files, fault, kind):
    asker, owner, wire = make_pair(is_patient=kind != "timeout")
    read_all(owner, files)
    first, *rest = files
    assert asker.connect().read(first) == files[first]
    wire.mode = fault
    if fault == "killed":
        owner.kill()
    for some in (rest[:30], rest[30:]):
        assert read_all(asker, some) == {url: files[url] for url in some}
    assert {name: count for name, count in asker.status()["peers"]["failures"].items() if count} == {kind: 1}
    assert asker.stats()["served_reads"] == {"ram": 0, "disk": 0, "peer": 1, "origin": 39}


def test_a_frozen_peer_is_left_out(make_pair, files):
    asker, owner, _ = make_pair(is_patient=False)
    with stopped(owner.status()["pid"]):
        assert read_all(asker, files) == files
        assert asker.status()["peers"]["left_out"]


def test_a_peer_that_is_late_with_every_small_reply_is_left_out(make_pair, store, prefix):
    store.put_many(files := {f"{prefix}{number}": os.urandom(30_000) for number in range(30)})
    asker, owner, wire = make_pair(is_patient=False)
    read_all(owner, files)
    wire.mode = "slow"
    assert {url: asker.connect().read(url) for url in files} == files
    assert asker.status()["peers"]["failures"]["timeout"]
    assert asker.stats()["served_reads"]["origin"] >= 20


def test_a_peer_that_cannot_reach_the_store_is_waited_for_once(make_peer, files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("http_proxy", f"http://127.0.0.1:{own_port()}")
        patch.setenv("no_proxy", "")
        patch.delenv("NO_PROXY", raising=False)
        make_peer(port := own_port(), [port])
    asker, urls = make_peer(own_port(), [port]), list(files)[:3]
    assert [asker.connect().read(url) for url in urls] == [files[url] for url in urls]
    status = asker.status()["peers"]
    assert (sum(status["failures"].values()), list(status["left_out"])) == (1, [f"127.0.0.1:{port}"])


def test_a_peer_that_lacked_access_is_asked_again_once_a_job_brings_it(make_peer, files, store, monkeypatch):
    store.configure(allowed_keys=["testing"])
    with monkeypatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "another")
        owner = make_peer(port := own_port(), [port])
    asker, (first, second, *rest) = make_peer(own_port(), [port]), files
    assert [asker.connect().read(url) for url in (first, second)] == [files[first], files[second]]
    assert asker.status()["peers"]["failures"]["no_access"] == 1
    owner.connect()
    until(lambda: not asker.status()["peers"]["left_out"])
    assert read_all(asker, rest) == {url: files[url] for url in rest}
    assert asker.stats()["served_reads"]["peer"] == 38


def test_a_peer_with_no_room_to_keep_anything_still_serves(make_pair, store, prefix):
    store.put(prefix + "a", data := os.urandom(20 * MIB))
    asker, _, _ = make_pair(ram_limit="4MiB", disk_limit=0)
    assert asker.connect().read(prefix + "a") == data
    assert (asker.stats()["served_bytes"]["peer"], store.totals()["bytes"]) == (len(data), len(data))


def test_an_owner_that_is_short_of_ram_keeps_an_asker_whose_reads_queue(make_peer, store, prefix):
    store.put(prefix + "a", bytes(48 * MIB))
    owner = make_peer(port := own_port(), [port], ram_limit="16MiB", disk_limit=0)
    (info,), keys = owner.client().stat([prefix + "a"]), Keys(Settings(peer_secret=SECRET))

    async def receive_late():
        with contextlib.closing(await Channel.open("127.0.0.1", port, keys)) as channel:
            named, size_bytes = keys.store_id(store.endpoint, "s3://data"), 0
            for number in range(12):
                ranges = [(info, number * 4 * MIB, 4 * MIB)]
                channel.send(messages.Read(number, named, ranges, "", 0, "job", "demand", None, None, False))
            await asyncio.sleep(3)  # longer than a client may hold a lease
            while size_bytes < info.size:
                reply, data = await channel.receive()
                assert not isinstance(reply, messages.Declined)
                size_bytes += len(data)

    asyncio.run(receive_late())


def test_a_slow_store_is_not_taken_for_a_frozen_peer(make_pair, files, store):
    asker, owner, _ = make_pair(is_patient=False)
    first, second = list(files)[:2]
    owner.connect().read(first)
    asker.connect().read(first)
    store.configure(latency_seconds=1.7)
    assert asker.connect().read(second) == files[second]
    assert asker.stats()["served_reads"]["peer"] == 2


def test_a_node_that_starts_late_is_taken_in(make_peer, files):
    asker, urls = make_peer(own_port(), [port := own_port()], is_patient=False), list(files)
    read_all(asker, urls[:10])
    read_all(make_peer(port, [port]), files)
    until(lambda: not asker.status()["peers"]["left_out"])
    assert read_all(asker, files) == files
    assert asker.stats()["served_reads"]["peer"] == 30


def test_an_owner_asks_no_third_node(make_peer, files, store):
    ports = own_port(), own_port()
    first, second = make_peer(ports[0], ports[1:]), make_peer(ports[1], ports[:1])
    assert read_all(first, files) == files
    assert (first.stats()["origin"]["get"], second.stats()["origin"]["get"], len(gets(store))) == (0, 40, 40)


def test_a_changed_object_is_never_served_in_its_old_version(make_pair, store, prefix):
    asker, owner, _ = make_pair({"metadata_ttl": 0})
    store.put(prefix + "a", b"old" * 100)
    owner.connect().read(prefix + "a")
    store.put(prefix + "a", b"new" * 100)
    assert asker.connect().read(prefix + "a") == b"new" * 100
    assert asker.stats()["served_bytes"]["peer"] == 300


def test_a_scheduler_can_name_the_members(make_peer, files):
    asker, _ = make_peer(own_port(), [], peers=None), make_peer(port := own_port(), [], peers=None)
    asker.client().suggest_peers([f"127.0.0.1:{port}"])
    assert read_all(asker, files) == files
    assert asker.stats()["served_reads"]["peer"] == 40


def test_peers_that_cannot_work_are_named_by_doctor_and_to_the_job(make_node, cli, monkeypatch, caplog):
    node = make_node()
    with monkeypatch.context() as patch:
        patch.setenv("TIERCACHE_PEER_LISTEN", "127.0.0.1:0")
        assert "no daemon can start: peers need TIERCACHE_PEER_SECRET" in " ".join(cli("doctor").out.split())
    with node.connect():
        monkeypatch.setenv("TIERCACHE_PEER_LISTEN", "127.0.0.1:0")
        node.connect(peer_listen="127.0.0.1:0")
        assert "the running daemon has none" in caplog.text
        assert cli("doctor").code == 1
