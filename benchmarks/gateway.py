"""The S3 gateway: what real clients cost the store, and its speed beside `rclone serve s3`. It needs `.ci/tools.sh`."""

import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time

import httptools
import psutil
import uvloop

from benchmarks import s3_clients
from benchmarks.harness import MIB, Row, seconds_of
from tiercache._origins.sigv4 import Signer

_LARGE_OBJECTS, _LARGE_BYTES = 4, 128 * MIB
_SMALL_OBJECTS, _SMALL_BYTES = 3000, 100_000


class _Getter(asyncio.BufferedProtocol):
    """A connection that asks for one path after another, and costs little, since it shares the cores."""

    def __init__(self, requests, size_bytes, done):
        self._requests, self._size_bytes, self._done = requests, size_bytes, done
        self._room = memoryview(bytearray(MIB))

    def connection_made(self, transport):
        self._transport = transport
        self._ask()

    def _ask(self):
        self._head, self._left = b"", None
        if request := next(self._requests, None):
            self._transport.write(request.encode())
        else:
            self._done.set_result(None)

    def get_buffer(self, _):
        return self._room[:4096] if self._left is None else self._room

    def buffer_updated(self, count):
        if self._left is None:
            self._head += self._room[:count]
            head, has_ended, body = self._head.partition(b"\r\n\r\n")
            if not has_ended:
                return
            (parser := httptools.HttpResponseParser(None)).feed_data(head + has_ended)
            if parser.get_status_code() != 200:
                self._done.set_exception(RuntimeError(self._head.decode(errors="replace")))
            self._left, count = self._size_bytes, len(body)
        self._left -= count
        if self._left <= 0:  # rclone has been seen to send 512 bytes more than it declared
            self._ask()

    def connection_lost(self, error):
        if not self._done.done():
            self._done.set_exception(error or ConnectionError(f"closed {self._left} bytes short: {self._head[:500]}"))


def _get_all(variables, paths, size_bytes, connections):
    host = variables["AWS_ENDPOINT_URL"].removeprefix("http://")
    signer = Signer(variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"], None, "us-east-1", "s3")
    requests = (
        f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{signer.headers('GET', host, path, '', False, time.time())}\r\n"
        for path in paths
    )

    async def connection():
        done = (loop := asyncio.get_running_loop()).create_future()
        transport, _ = await loop.create_connection(lambda: _Getter(requests, size_bytes, done), *host.split(":"))
        await done
        transport.close()

    async def run():
        await asyncio.gather(*(connection() for _ in range(connections)))

    uvloop.run(run())


@contextlib.contextmanager
def _running(command, variables, **options):
    with subprocess.Popen(command, env=os.environ | variables, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def _gateway(node):
    command = [sys.executable, "-m", "tiercache", "gateway", "--json"]
    command += [f"--bucket={name}=s3://gateway/{name}/" for name in ("large", "small")]  # as rclone shows folders
    with _running(command, node.environment(), stdout=subprocess.PIPE, text=True) as process:
        lines = list(iter(process.stdout.readline, "}\n"))
        yield json.loads("".join(lines) + "}"), [process.pid, node.status()["pid"]]


@contextlib.contextmanager
def _rclone(bench):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    remote = {"RCLONE_S3_PROVIDER": "Minio", "RCLONE_S3_ENV_AUTH": "true", "RCLONE_S3_ENDPOINT": bench.store.endpoint}
    with bench.scratch() as folder:
        command = f"rclone serve s3 :s3:gateway -q --addr 127.0.0.1:{address[1]} --auth-key key,secret".split()
        command += ["--vfs-cache-mode", "full", "--cache-dir", folder, "--use-server-modtime", "--vfs-fast-fingerprint"]
        with _running([*command, "--config", os.devnull], remote) as process:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(address):
                    break
                time.sleep(0.05)
            keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
            yield keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{address[1]}"}, [process.pid]


def _put(bench, folder, name, count, size_bytes):
    (folder / name).write_bytes(os.urandom(size_bytes))
    bench.store.mount_files({f"s3://gateway/{name}/{number}": folder / name for number in range(count)})
    return [f"/{name}/{number}" for number in range(count)]


def _warm_seconds(bench, servers, paths, size_bytes, connections):
    """For each server, the median wall and CPU time of passes that take turns, after one that fills its cache."""

    def one_pass(variables, pids):
        def cpu_seconds():
            return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

        before = cpu_seconds()
        return seconds_of(lambda: _get_all(variables, paths, size_bytes, connections)), cpu_seconds() - before

    for server in servers:
        one_pass(*server)
    bench.store.clear_log()
    rounds = [[one_pass(*server) for server in servers] for _ in range(5)]
    assert bench.store.totals()["get"] == 0
    return [[statistics.median(times) for times in zip(*passes, strict=True)] for passes in zip(*rounds, strict=True)]


def gateway_clients(bench):
    files, total = s3_clients.table()
    size_bytes = sum(map(len, files.values()))
    with bench.node() as node, bench.scratch() as folder:
        for client in (*s3_clients.PROGRAMS, *s3_clients.LIBRARIES):
            url, runs = f"s3://gateway/{client}/", []
            bench.store.put_many({url + key: data for key, data in files.items()})
            for run in range(2):
                bench.store.clear_log()
                is_right = s3_clients.sum_read(node, client, url, folder / f"{client}{run}") == total
                runs.append((is_right, [row.sent_bytes for row in bench.store.log() if row.operation == "get"]))
            is_right, (first, second) = all(right for right, _ in runs), (gets for _, gets in runs)
            measured = f"{'right' if is_right else 'wrong'}; {sum(first) / size_bytes:.2f}x, then {len(second)} GETs"
            target = "the store's bytes; no GET the second time"
            yield Row(f"{client}, run twice", target, measured, is_right and not second)


def gateway_large(bench):
    with bench.scratch() as folder:
        paths = _put(bench, folder, "large", _LARGE_OBJECTS, _LARGE_BYTES)
        with bench.node() as node, _gateway(node) as ours, _rclone(bench) as theirs:
            times = _warm_seconds(bench, [ours, theirs], paths, _LARGE_BYTES, 4)
    gigabytes = _LARGE_OBJECTS * _LARGE_BYTES / 1e9
    (rate, cpu), (rival, rival_cpu) = ((gigabytes / wall, cpu / gigabytes) for wall, cpu in times)
    yield Row(
        "large warm objects through the gateway",
        "1 GB a second, and ahead of `rclone serve s3` with its cache",
        f"{rate:.2f} GB a second against {rival:.2f}; {cpu:.2f} s of CPU a GB against {rival_cpu:.2f}",
        rate >= 1 and rate > rival,
    )


def gateway_small(bench):
    with bench.scratch() as folder:
        paths = _put(bench, folder, "small", _SMALL_OBJECTS, _SMALL_BYTES)
        with bench.node() as node, _gateway(node) as ours:
            ((wall, cpu),) = _warm_seconds(bench, [ours], paths, _SMALL_BYTES, 32)
    measured = f"{len(paths) / wall:,.0f} a second; {cpu / len(paths) * 1e6:.0f} µs of CPU each"
    yield Row("warm 100 KB objects through the gateway", "3,000 a second", measured, len(paths) / wall >= 3000)


CASES = [gateway_clients, gateway_large, gateway_small]
