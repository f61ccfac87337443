"""How the daemon tells one client process from another, and a busy one from a frozen one."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator

_BEAT_SECONDS = 1.0

_TOKEN = secrets.token_hex(8)


def client_id() -> str:
    """Return this process's name among the daemon's clients. A pid alone is no such name across pid namespaces."""
    return f"{_TOKEN} {os.getpid()}"


@contextlib.contextmanager
def beating(beat: Callable[[], object]) -> Iterator[None]:
    """Call `beat` from another thread once a second, until the block ends."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(_BEAT_SECONDS):
            beat()

    with contextlib.suppress(RuntimeError):  # no thread starts while the interpreter exits
        threading.Thread(target=run, name="tiercache-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
