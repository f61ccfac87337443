import contextlib
import multiprocessing
import os
import signal
import time
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def until(condition, seconds=60):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def gets(store):
    return [request for request in store.log() if request.operation == "get"]


def whole(prefix, files):
    return [(prefix + key, 0, None) for key in files]


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "tiercache" and record.levelno >= 30]


def segments(node):
    return sorted(node.dir.rglob("*.segment"))


def lose_data(node):
    """Empty the tiers, but keep the listings and the indexes."""
    node.stop()
    for path in segments(node):
        path.unlink()


def stored_bytes(node):
    """Everything in the node's files."""
    parts = []
    for path in node.dir.rglob("*"):
        with contextlib.suppress(OSError):
            parts.append(path.read_bytes())
    return b"".join(parts)


def open_files(pid):
    """The kernel's name for each file that a process has open, and a path to it that holds until the next one.

    The process may close a descriptor or reuse its number at any time, so each file is held while it is looked at.
    """
    for link in Path(f"/proc/{pid}/fd").iterdir():
        try:
            fd = os.open(link, os.O_PATH)
        except FileNotFoundError:
            continue
        try:
            yield os.readlink(path := Path(f"/proc/self/fd/{fd}")), path
        finally:
            os.close(fd)


def wait_until_on_disk(node, size_bytes):
    """A `verify` answers once the queued writes are done."""
    assert node.client().verify()[0] >= size_bytes


def arenas():
    """The arenas that this process maps."""
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "tiercache-arena" in line}


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def in_processes(function, arguments, method="fork"):
    with multiprocessing.get_context(method).Pool(len(arguments)) as pool:
        return pool.starmap_async(function, arguments, chunksize=1).get(120)
