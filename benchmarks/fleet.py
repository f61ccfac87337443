"""Nodes that read from each other. Each is a daemon with a directory of its own, on loopback."""

import contextlib
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from benchmarks.harness import IMAGES, MIB, SHARDS, Row, drain, in_processes, seconds_of
from benchmarks.wire import Wire
from tiercache._base.objects import digests_of
from tiercache._base.rules import PEER_BLOCK_BYTES
from tiercache._peers import placement
from tiercache_adapters.numpy import Loader

SECRET = "the benchmark's own secret"


def _ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _peered(port, members, secret=SECRET):
    peers = ",".join(f"127.0.0.1:{member}" for member in members)
    return {"peers": peers, "peer_listen": f"127.0.0.1:{port}", "peer_secret": secret}


@contextlib.contextmanager
def _nodes(bench, ports, members=None, **settings):
    """Running nodes at these ports. With no members they have no peers."""
    settings = {"ram_limit": "256MiB", "fetch_processes": 0} | settings
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(bench.node(**settings, **(_peered(port, members) if members else {}))) for port in ports
        ]


def _together(work, nodes):
    with ThreadPoolExecutor(len(nodes)) as pool:
        return list(pool.map(work, nodes))


def one_model(bench):
    size_bytes, ports = bench.copies("s3://bench/model/", bench.tokens, 2), _ports(8)

    def read(node):
        cache, digest = node.connect(), xxhash.xxh3_64()
        for info in cache.list("s3://bench/model/"):
            with cache.open(info.url) as file:
                while data := file.read(8 * MIB):
                    digest.update(data)
        return digest.hexdigest()

    def warm(node):
        return node.run("warm", "s3://bench/model/").returncode

    expected = xxhash.xxh3_64_hexdigest(b"".join(path.read_bytes() for path in bench.tokens * 2))
    for name, work, right, disk in (("read", read, expected, "384MiB"), ("warm", warm, 0, "1.25GiB")):
        with _nodes(bench, ports, ports, disk_limit=disk) as nodes:
            is_right = set(_together(work, nodes)) == {right}
            ratio = bench.store.totals()["bytes"] / size_bytes
        work_text = f"8 nodes {name} one model of {size_bytes / 2**30:.0f} GiB together"
        yield Row(work_text, "the store serves at most 1.1x", f"{ratio:.3f}x", is_right and ratio <= 1.1)


def _epoch(nodes, url, **options):
    """Each node reads its rank's part of an epoch, in a process of its own. Returns the slowest one's seconds."""

    def work(rank, barrier):
        with Loader(nodes[rank].dataset(url), 64, rank=rank, world_size=len(nodes), **options) as loader:
            barrier.wait()
            return seconds_of(lambda: drain(loader))

    return max(in_processes(work, len(nodes)))


def caches_add_up(bench):
    for name, url, size_bytes in (("files", IMAGES, bench.image_bytes), ("shards", SHARDS, bench.shard_bytes)):
        third, ratios = size_bytes // 3, []
        limits = {"ram_limit": f"{third // 4}B", "disk_limit": f"{third - third // 4}B"}
        for members in (ports := _ports(4), None):
            with _nodes(bench, ports, members, **limits) as nodes:
                for order, seed in ((nodes, 0), (nodes, 1), (nodes[::-1], 1)):
                    _epoch(order, url, shuffle="full", seed=seed)
                ratios.append(bench.store.totals()["bytes"] / size_bytes)
        yield Row(
            f'4 nodes that each hold a third of the {name}: `shuffle="full"`, another seed, another order of nodes',
            "at most 1.1x the data in all",
            f"{ratios[0]:.2f}x; without peers {ratios[1]:.2f}x",
            ratios[0] <= 1.1,
        )


def cold_files_with_peers(bench):
    seconds = {True: [], False: []}
    for has_peers in (True, False) * 3:
        with _nodes(bench, ports := _ports(4), ports if has_peers else None) as nodes:
            seconds[has_peers].append(_epoch(nodes, IMAGES, shuffle=True))
    peered, alone = (len(bench.images) / np.median(seconds[has_peers]) for has_peers in (True, False))
    measured = f"{peered / alone:.2f}x: {peered:,.0f} against {alone:,.0f} a second"
    yield Row("cold loose files on 4 nodes", "at least half the rate without peers", measured, peered >= alone / 2)


def _batches(node, midway=lambda: None):
    """Return a digest for each batch of an epoch, and the longest wait for one after `midway` was called."""
    digests, longest = [], 0.0
    with Loader(node.dataset(IMAGES), 64, shuffle=True) as loader:
        asked_at = time.monotonic()
        for number, batch in enumerate(loader):
            longest = max(longest, time.monotonic() - asked_at) if number > len(loader) // 3 else 0.0
            digests.append(xxhash.xxh3_64_hexdigest(b"".join(batch["image"])))
            if number == len(loader) // 3:
                midway()
            asked_at = time.monotonic()
    return digests, longest


def losing_a_peer(bench):
    """The first node keeps little but its own share, and reads everything twice. The second time, the last changes."""
    small = {"ram_limit": "32MiB", "disk_limit": f"{bench.image_bytes * 2 // 5}B"}
    for event in ("killed", "frozen", "cut off", "added"):
        ports = _ports(4)
        with contextlib.closing(Wire(ports[3])) as wire, contextlib.ExitStack() as stack:
            members = [*ports[:3], wire.port]
            nodes = stack.enter_context(_nodes(bench, ports, members, **small))
            last, pid = nodes[3], nodes[3].status()["pid"]

            def freeze(pid=pid, stack=stack):
                os.kill(pid, signal.SIGSTOP)
                stack.callback(os.kill, pid, signal.SIGCONT)

            def add(last=last, first=nodes[0]):
                last.connect().list("s3://bench/nothing/")
                while first.status()["peers"]["left_out"]:
                    time.sleep(0.05)

            if event == "added":
                last.stop()
            calm, _ = _batches(nodes[0])
            bench.store.clear_log()
            cut = lambda wire=wire: setattr(wire, "mode", "cut")  # noqa: E731
            digests, stall = _batches(
                nodes[0], {"killed": last.kill, "frozen": freeze, "cut off": cut, "added": add}[event]
            )
            again = bench.store.totals()["bytes"] / (bench.image_bytes / 4)
        yield Row(
            f"one peer of 4 {event} in mid-epoch",
            "the same batches; a stall under 2 s; at most 1.2x its share fetched again",
            f"{'the same' if digests == calm else 'other'} batches; {stall:.1f} s; {again:.2f}x",
            digests == calm and stall < 2 and again <= 1.2,
        )


def strangers(bench):
    ports = _ports(3)
    with contextlib.closing(Wire(ports[1])) as wire, _nodes(bench, ports[:2], [ports[0], wire.port, ports[2]]) as nodes:
        wire.mode = "damaging"
        with bench.node(**_peered(ports[2], ports, "another secret")) as outsider:
            with socket.create_connection(("127.0.0.1", ports[0])) as connection:
                connection.sendall(b"GET /bench/jpegs/ HTTP/1.1\r\nHost: localhost\r\n\r\n")
            values = (
                nodes[0].connect().read_many([(info.url, 0, None) for info in nodes[0].connect().list(IMAGES)[:500]])
            )
            own, theirs = nodes[0].status()["peers"], outsider.status()["peers"]
    wrong = sum(value != path.read_bytes() for value, path in zip(values, bench.images, strict=False))
    counts = theirs["refused"], own["refused"], own["failures"]["damaged"]
    yield Row(
        "a wrong secret, an unsigned request, a damaged reply",
        "refused and counted; no wrong byte",
        f"counted {', '.join(map(str, counts))}; {wrong} of {len(values)} files wrong",
        all(counts) and not wrong,
    )


def balance(bench):
    blocks, rows = 1 << 20, np.arange(1 << 20)
    digests = digests_of([f"s3://bench/shard-{number:06d}.tar" for number in range(blocks // 256)])[rows // 256]
    fullest = {}
    for count in (64, 256, 1024):
        keys = placement.node_keys([f"10.0.{number // 256}.{number % 256}:9478" for number in range(count)])
        fullest[count] = (
            np.bincount(placement.owners(keys, digests, rows % 256 * PEER_BLOCK_BYTES)).max() * count / blocks - 1
        )
    yield Row(
        f"the placement of {blocks * PEER_BLOCK_BYTES >> 40} TiB on 64, 256 and 1,024 nodes, simulated",
        "the fullest node within 15% of the mean",
        ", ".join(f"{share:.1%}" for share in fullest.values()),
        max(fullest.values()) <= 0.15,
    )


CASES = [one_model, caches_add_up, cold_files_with_peers, losing_a_peer, strangers, balance]
