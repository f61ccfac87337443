"""Reading local files where the system gives few threads, or little address space."""

import asyncio
import subprocess
import sys
import threading

import pytest

from tiercache._origins.threads import Threads
from tiercache.errors import StoreError
from tiercache_adapters.numpy import Loader


def allow_threads(monkeypatch, name, count):
    """Refuse all but `count` threads of this name, as Python does when `pthread_create` fails."""
    start, allowed = threading.Thread.start, iter(range(count))

    def limited(thread):
        if thread.name == name and next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)


async def squares(count):
    threads = Threads(32, 60)
    return await asyncio.gather(*(threads.run(lambda n=n: n * n, "file:///a") for n in range(count)))


def test_calls_share_the_threads_that_could_start(monkeypatch):
    allow_threads(monkeypatch, "tiercache-store", 1)
    assert asyncio.run(squares(50)) == [n * n for n in range(50)]


def test_a_call_with_no_thread_names_the_limits(monkeypatch):
    allow_threads(monkeypatch, "tiercache-store", 0)
    with pytest.raises(StoreError, match=r"file:///a .* limits on threads and address space"):
        asyncio.run(squares(1))


def test_a_loader_decodes_on_the_threads_that_could_start(monkeypatch):
    allow_threads(monkeypatch, "tiercache-decode", 1)
    with Loader(range(8), 4, transform=float) as loader:
        assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_an_engine_under_a_memory_cap_leaves_the_job_its_room(tmp_path):
    for number in range(200):
        (tmp_path / f"{number}.dat").write_bytes(b"x")
    program = f"""
import os, resource
os.environ.update(OPENBLAS_NUM_THREADS="1")
resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
import mmap, pathlib, tiercache
cache = tiercache.connect(in_process=True, dir={str(tmp_path / "cache")!r})
print(len(b"".join(cache.read_many((path, 0, None) for path in pathlib.Path({str(tmp_path)!r}).glob("*.dat")))))
mmap.mmap(-1, 3 << 29)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=150, check=False)
    assert (result.stdout, result.stderr) == ("200\n", "")
