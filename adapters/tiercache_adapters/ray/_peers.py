"""Telling the nodes' daemons of each other, where they listen for peers and their settings name none."""

import contextlib
from collections.abc import Iterable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tiercache import Cache, TiercacheError

_WAIT_SECONDS = 60


def _peer_address(node_ip: str, settings: dict[str, Any]) -> str | None:
    """Return where other nodes reach this node's daemon, or None if it takes no peers.

    Connecting starts the daemon if need be, and gives it the job's endpoint and profile before any peer asks.
    """
    client = Cache(settings).client
    with contextlib.suppress(TiercacheError):  # its reads meet the same error, and report it
        if client.settings.has_peers:
            client.connect()
        if peers := (client.status() or {}).get("peers"):
            host, _, port = peers["address"].rpartition(":")
            if host in ("0.0.0.0", "[::]"):
                host = f"[{node_ip}]" if ":" in node_ip else node_ip
            return f"{host}:{port}"
    return None


def _suggest(addresses: list[str]) -> None:
    with contextlib.suppress(TiercacheError):
        Cache({}).client.suggest_peers(addresses)


def _on(node: dict[str, Any], function: Any, *arguments: object) -> Any:
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(function).options(num_cpus=0, scheduling_strategy=strategy).remote(*arguments)


def introduce(nodes: Iterable[dict[str, Any]], settings: dict[str, Any]) -> None:
    """Make peers of these nodes. If one fails meanwhile, the daemons keep the members that they had."""
    nodes = list(nodes)
    with contextlib.suppress(ray.exceptions.RayError):
        asked = [_on(node, _peer_address, node["NodeManagerAddress"], settings) for node in nodes]
        found = ray.get(asked, timeout=_WAIT_SECONDS)
        addresses = sorted(set(filter(None, found)))
        listening = [node for node, address in zip(nodes, found, strict=True) if address]
        ray.get([_on(node, _suggest, addresses) for node in listening], timeout=_WAIT_SECONDS)
