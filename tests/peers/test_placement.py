import asyncio
import pickle
import socket

import numpy as np
import pytest

import tiercache
from tiercache._base.objects import digests_of
from tiercache._base.ranges import Ranges
from tiercache._base.rules import PEER_BLOCK_BYTES as BLOCK
from tiercache._base.settings import Settings
from tiercache._peers import fleet, membership, placement
from tiercache._peers.membership import Address


def _owners(names):
    rows = np.arange(20_000)
    digests = digests_of([f"object {number}" for number in range(200)])[rows // 100]
    return np.array(names)[placement.owners(placement.node_keys(names), digests, rows % 100 * BLOCK)]


def test_blocks_are_spread_evenly_and_a_node_that_leaves_moves_only_its_own():
    names = [f"node{number}:9478" for number in range(16)]
    before, after = _owners(names), _owners(names[:0:-1])
    assert np.unique(before, return_counts=True)[1].max() < 1.1 * 20_000 / 16
    assert ((before != after) == (before == names[0])).all()


def test_ranges_are_cut_where_blocks_end():
    parts = placement.cut_at_blocks(Ranges.of([0, 1], [BLOCK - 5, 0], [BLOCK + 7, BLOCK]))
    found = list(zip(parts.tags, parts.offsets, parts.lengths, strict=True))
    assert found == [(0, BLOCK - 5, 5), (0, BLOCK, BLOCK), (0, 2 * BLOCK, 2), (1, 0, BLOCK)]


def test_a_list_reads_as_people_type_it():
    found = membership.parse_peers(" Node1:1, node2\n[0:0::1]:3,,node1:1,", 9478)
    assert list(map(str, found)) == ["node1:1", "node2:9478", "[::1]:3"]
    assert Settings(peers=["a:1", "b:2"]).peers == "a:1,b:2"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peer_secret": None}, "TIERCACHE_PEER_SECRET"),
        ({"peer_secret": " "}, "TIERCACHE_PEER_SECRET"),
        ({"peer_listen": None}, "TIERCACHE_PEER_LISTEN"),
        ({"peer_listen": "127.0.0.1"}, "TIERCACHE_PEER_LISTEN"),
        *(({"peers": text}, "TIERCACHE_PEERS") for text in ("http://a:1", "a:99999", ":1", "9478", "node[1-4]:1")),
        ({"peer_tls_key": "key.pem"}, "TIERCACHE_PEER_TLS_CERT"),
        ({"peer_tls_cert": "absent.pem"}, "cannot set up TLS"),
    ],
)
def test_settings_that_cannot_work_name_the_cause(settings, cause):
    with pytest.raises(tiercache.ConfigError, match=cause):
        fleet.Fleet(Settings(**{"peers": "a:1,b:1", "peer_listen": ":1", "peer_secret": "s"} | settings), print)


def test_the_secret_is_in_no_pickle_text_or_message():
    cache = tiercache.Cache({"peer_secret": "hunter22"})
    settings = cache.client.settings
    assert "hunter22" not in repr((pickle.dumps(cache), settings, settings.to_environment()))


def test_a_dns_name_is_followed_and_a_failed_lookup_changes_nothing(monkeypatch):
    answers, warnings = [["127.0.0.1", "127.0.0.2"], None, ["127.0.0.1", "127.0.0.3"]], []

    def look_up(host, port, *_):
        assert host == "tiercache-peers"
        if (hosts := answers.pop(0) if len(answers) > 1 else answers[0]) is None:
            raise socket.gaierror("no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (one, port)) for one in hosts]

    async def members():
        settings = Settings(peers="tiercache-peers", peer_listen="127.0.0.1:7", peer_secret="s")
        nodes = fleet.Fleet(settings, lambda text: warnings.append(len(nodes.peers)))
        await nodes.start(Address("127.0.0.1", 7))
        monkeypatch.setattr(fleet, "_LOOKUP_SECONDS", 0.01)
        first = list(nodes.peers)
        while list(nodes.peers) == first:
            await asyncio.sleep(0.01)
        nodes.close()
        return first, {address.host: peer.is_self for address, peer in nodes.peers.items()}

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    first, later = asyncio.run(members())
    assert first == [("127.0.0.1", 7), ("127.0.0.2", 7)]
    assert (later, warnings) == ({"127.0.0.1": True, "127.0.0.3": False}, [2])
