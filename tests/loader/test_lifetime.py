"""However a loader ends, it leaves no thread and never hangs."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.loader.helpers import eventually, fetched, indices, loader_threads
from tiercache import ConfigError, SampleError
from tiercache_adapters.torch import Loader, Sampler


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before = loader_threads()
    yield
    eventually(lambda: loader_threads() <= before)


def test_close_ends_the_threads_and_iterating_starts_them_again(files):
    with Loader(files, 8, decode={"data": len}) as loader:
        batches = iter(loader)
        next(batches)
        loader.close()
        loader.close()
        assert list(batches) == []
        assert len(list(loader)) == 7


@pytest.mark.parametrize("kind", [Loader, Sampler])
def test_a_second_iterator_does_not_end_the_first_in_silence(files, kind):
    loader = kind(files, 8)
    next(first := iter(loader))
    next(iter(loader))
    with pytest.raises(ConfigError, match="make a second one"):
        next(first)
    finished = iter(loader)
    assert all(next(finished) is not None for _ in range(len(loader)))
    next(iter(loader))
    assert list(finished) == []


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_an_abandoned_loader_is_collected(files, in_a_cycle):
    batches = iter(loader := Loader(files, 4, decode={"data": len}))
    assert indices([next(batches)]) == [[0, 1, 2, 3]]
    if in_a_cycle:
        loader.batches = batches
    del loader, batches
    if in_a_cycle:
        gc.collect()


def test_close_from_another_thread_frees_a_consumer_that_waits_for_the_store(files, store, prefix):
    store.configure(latency_seconds=600)
    loader = Loader(files, 8)
    with ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(list, loader)
        eventually(lambda: fetched(store, prefix))
        loader.close()
        assert consumer.result(60) == []


def test_close_from_a_transform():
    loader = Loader(range(100), 10, transform=lambda sample: loader.close() or sample)
    assert list(loader) == []


def test_close_does_not_finish_the_batches_under_way():
    started, release, calls = threading.Event(), threading.Event(), []

    def transform(sample):
        calls.append(threading.get_ident())
        started.set()
        release.wait(60)
        return sample

    loader = Loader(range(10_000), 1000, transform=transform)
    with ThreadPoolExecutor(2) as pool:
        consumer = pool.submit(list, loader)
        assert started.wait(60)
        pool.submit(loader.close)
        assert consumer.result(60) == []
        release.set()
    assert len(calls) == len(set(calls))


@pytest.mark.parametrize(("error", "seen"), [(KeyError, SampleError), (SystemExit, SystemExit)])
def test_an_error_reaches_the_consumer_and_ends_the_threads(error, seen):
    def transform(sample):
        raise error

    loader = Loader(range(100), 10, transform=transform)
    with pytest.raises(seen):
        list(loader)


@pytest.mark.slow
def test_the_interpreter_exits_cleanly_with_loaders_under_way(files, prefix):
    program = f"""
import os, time, tiercache
from tiercache_adapters.torch import Loader
data = tiercache.dataset("{prefix}files/", format="files")
passes = [iter(Loader(data, 2, steps=10**6, decode=decode)) for decode in (None, {{"data": lambda _: time.sleep(.01)}})]
for batches in passes:
    next(batches)
if not os.fork():
    raise SystemExit(next(passes[0])["__index__"].tolist() != [2, 3])
print(os.wait()[1])
"""
    command = [sys.executable, "-W", "ignore", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "0\n", "")


def test_an_exit_handler_can_still_read(files, prefix):
    program = f"""
import atexit
atexit.register(lambda: print(data[3]["__key__"], len(data[3]["data"])))
import tiercache
data = tiercache.dataset("{prefix}files/", format="files")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=150, check=False)
    assert (result.stdout, result.stderr) == (f"{files[3]['__key__']} {len(files[3]['data'])}\n", "")
