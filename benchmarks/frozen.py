"""How long a client that is stopped in the middle of shared work holds the others up."""

import contextlib
import gzip
import io
import os
import signal
import subprocess
import sys
import tarfile
import time

from benchmarks.harness import Row, seconds_of
from benchmarks.node import Node

UNSHARE = ("unshare", "--pid", "--fork", "--kill-child")
_OPENER = """
import sys, time, tiercache
from tiercache._formats.reading import compression

def inflate(*arguments, real=compression.inflate):
    print("inflating", flush=True)
    sys.stdin.readline()
    return real(*arguments)

compression.inflate = inflate
print(len(tiercache.dataset(sys.argv[1])), flush=True)
"""


def compressed_shard(samples):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for number in range(samples):
            archive.addfile(tarfile.TarInfo(f"{number}.bin"))
    return gzip.compress(file.getvalue())


@contextlib.contextmanager
def serving(node, wrapper=()):
    """Run the node's daemon under `wrapper`. With `UNSHARE` it sees no client's pid, as in a pod of its own."""
    command = [*wrapper, sys.executable, "-m", "tiercache", "serve"]
    with subprocess.Popen(command, env=os.environ | node.environment(), stderr=subprocess.DEVNULL) as daemon:
        try:
            while not node.status():
                assert daemon.poll() is None, "the daemon did not start"
                time.sleep(0.05)
            yield
        finally:
            daemon.kill()


@contextlib.contextmanager
def opening(node, url):
    """Start a process that has claimed the shard at `url`, and goes on when it is given a line."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _OPENER, url], env=os.environ | node.environment(), **pipes) as job:
        try:
            assert job.stdout.readline() == "inflating\n"
            yield job
        finally:
            job.kill()


def frozen_client(bench):
    bench.store.put(url := "s3://bench/frozen/0.tar.gz", compressed_shard(100))
    for place, wrapper in (("on one host", ()), ("across pid namespaces", UNSHARE)):
        with bench.scratch() as folder, serving(node := Node(folder), wrapper), opening(node, url) as job:
            job.send_signal(signal.SIGSTOP)
            seconds = seconds_of(lambda node=node: node.dataset(url)[99])
        work = f"a client that is stopped while it indexes a compressed shard, {place}"
        yield Row(work, "others wait under 15 s", f"{seconds:.1f} s", seconds < 15)


CASES = (frozen_client,)
