"""Ray's nodes become peers, where their daemons listen for some."""

import pytest

from benchmarks.ray_cluster import ray_cluster
from tests.samples import put_files

pytestmark = pytest.mark.timeout(600)


def test_rays_nodes_read_from_each_other(store, make_node, prefix):
    files = put_files(store, prefix, 100)
    *nodes, _driver = (make_node(peer_listen="127.0.0.1:0", peer_secret="shared") for _ in range(3))
    with ray_cluster(nodes):
        from tiercache_adapters.ray import read

        assert {row["__key__"]: row["data"] for row in read(prefix).take_all()} == files
    assert [node.status()["peers"]["members"] for node in nodes] == [2, 2]
    assert all(node.stats()["served_bytes"]["peer"] for node in nodes)
    assert store.totals()["get"] == 100
