"""However a loader or its process ends, it leaves no worker and never hangs."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.loader.helpers import eventually
from tiercache import ConfigError, TiercacheError
from tiercache._loader.workers import processes
from tiercache_adapters.numpy import Loader

SCRIPT = """
import os, signal, sys, time
from tiercache_adapters.numpy import Loader

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"checkpoint\\n"))
loader = Loader(range(64), 4, transform=lambda _: os.getpid(), processes=2)
workers = lambda: sorted({pid for batch in loader for pid in batch.tolist()})
first = workers()
if not os.fork():
    sys.exit(bool(set(workers()) & set(first)))
assert os.wait()[1] == 0
try:
    os.write(1, b"%d %d\\n" % tuple(first))
    for _ in range(12_000):
        time.sleep(0.01)
except KeyboardInterrupt:
    print(workers() == first)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


def loader_of_pids():
    return Loader(range(64), 4, transform=lambda _: os.getpid(), processes=2)


def workers_of(loader):
    return {pid for batch in loader for pid in batch.tolist()}


def lane_files():
    files = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            files |= {path.stat().st_ino} if "tiercache-rows" in os.readlink(path) else set()
    return files


def test_workers_last_across_passes_and_end_with_close():
    before = lane_files()
    with loader_of_pids() as loader:
        workers = workers_of(loader)
        assert len(workers) == 2
        assert workers_of(loader) == workers
        loader.set_epoch(7)
        assert workers_of(loader) == workers
        assert lane_files() - before
        loader.close()
        assert not any(map(is_running, workers))
        assert lane_files() <= before
        assert len(workers_of(loader) - workers) == 2


def test_workers_outlast_the_thread_that_began_the_pass_but_not_the_loader():
    loader = loader_of_pids()
    with ThreadPoolExecutor(1) as pool:
        workers = pool.submit(workers_of, loader).result(60)
    assert workers_of(loader) == workers
    del loader
    gc.collect()
    eventually(lambda: not any(map(is_running, workers)))


def test_nothing_is_forked_where_samples_need_no_work(files):
    before = lane_files()
    with Loader(files, 8, collate=len, processes=2) as loader:
        assert sum(loader) == 50
        assert lane_files() <= before


def test_close_ends_a_worker_that_is_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr("tiercache._loader.read_ahead._CLOSE_SECONDS", 0)
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0)

    def transform(_):
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    loader = Loader(range(8), 4, transform=transform, processes=1)
    with ThreadPoolExecutor(1) as pool:
        consumer = pool.submit(list, loader)
        eventually(lambda: any(tmp_path.iterdir()))
        loader.close()
        assert consumer.result(60) == []
    assert not is_running(next(tmp_path.iterdir()).name)


@pytest.mark.parametrize(
    ("die", "told"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL, as when memory runs out"),
        (lambda: os._exit(9), "exited with status 9"),
    ],
)
def test_a_death_names_the_sample_and_the_next_pass_has_new_workers(files, tmp_path, die, told):
    def transform(sample):
        if sample["__key__"] == files.keys[13] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()
        return sample

    with Loader(files, 4, transform=transform, on_error="skip", processes=2) as loader:
        with pytest.raises(TiercacheError, match=rf"at the sample {files.keys[13]} \(index 13\) {told}"):
            list(loader)
        loader.set_epoch(0)
        assert [key for batch in loader for key in batch["__key__"]] == list(files.keys)


def test_a_fork_that_fails_is_explained(monkeypatch):
    forks = [os.fork]

    def fork():
        if not forks:
            raise BlockingIOError(11, "Resource temporarily unavailable")
        return forks.pop()()

    with loader_of_pids() as loader:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fork", fork)
            with pytest.raises(TiercacheError, match=r"cannot start 2 worker processes .*temporarily unavailable"):
                list(loader)
        assert len(workers_of(loader)) == 2


def test_a_daemonic_process_is_told_what_to_do(monkeypatch):
    monkeypatch.setitem(multiprocessing.current_process()._config, "daemon", True)
    with pytest.raises(ConfigError, match="make the loader in an ordinary process"):
        list(loader_of_pids())


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The file of a module that no test has imported, `scratch_module`."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "scratch_module.py"
    sys.modules.pop("scratch_module", None)


def test_a_fork_waits_for_another_threads_import(module, monkeypatch):
    limiter = types.SimpleNamespace(entered=threading.Event(), opened=threading.Event())
    monkeypatch.setitem(sys.modules, "scratch_gate", limiter)
    module.write_text("import scratch_gate as gate\ngate.entered.set()\ngate.opened.wait(60)\nVALUE = 7")

    def import_mark(thread, real=processes.import_mark):
        mark = real(thread)
        limiter.opened.set()
        return mark

    def value(_):
        return importlib.import_module("scratch_module").VALUE

    monkeypatch.setattr(processes, "import_mark", import_mark)
    with ThreadPoolExecutor(1) as pool, Loader(range(2), 2, transform=value, processes=1) as loader:
        pool.submit(value, None)
        assert limiter.entered.wait(60)
        assert [batch.tolist() for batch in loader] == [[7, 7]]


def test_a_module_may_load_its_own_classes_while_it_is_imported(module):
    module.write_text(
        "import collections\nfrom tiercache_adapters.numpy import Loader\n"
        "Point = collections.namedtuple('Point', 'x')\n"
        "with Loader(range(2), 2, transform=Point, collate=list, processes=1) as loader:\n    (points,) = loader"
    )
    assert [point.x for point in importlib.import_module("scratch_module").points] == [0, 1]


@contextlib.contextmanager
def script():
    """One with no `__main__` guard, in a process group of its own, and its workers."""
    command, pipe = [sys.executable, "-W", "ignore", "-c", SCRIPT], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, start_new_session=True) as process:
        try:
            workers = process.stdout.readline().split()
            assert len(workers) == 2, process.stderr.read()
            yield process, workers
        finally:
            process.kill()


def test_signals_to_the_group_are_the_parents_alone_and_exit_is_clean():
    with script() as (process, workers):
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "checkpoint\n"
        os.killpg(process.pid, signal.SIGINT)
        assert (process.stdout.read(), process.stderr.read(), process.wait()) == ("True\n", "", 0)
        assert not any(map(is_running, workers))


def test_workers_die_with_a_killed_parent():
    with script() as (process, workers):
        for pid in workers:
            os.kill(int(pid), signal.SIGSTOP)  # so it cannot be they who notice
        process.kill()
        eventually(lambda: not any(map(is_running, workers)))
