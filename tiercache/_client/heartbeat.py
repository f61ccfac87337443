"""How the daemon tells one client process from another, and a busy one from a frozen one."""

import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator

_BEAT_SECONDS = 1.0

_client_id = secrets.token_hex(8)


def client_id() -> str:
    """Return this process's name among the daemon's clients. A pid is no such name across pid namespaces."""
    return _client_id


def _choose_another_id() -> None:
    global _client_id
    _client_id = secrets.token_hex(8)


os.register_at_fork(after_in_child=_choose_another_id)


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
