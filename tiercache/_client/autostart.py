"""Starting the node's daemon."""

import contextlib
import fcntl
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from tiercache._base.identity import is_store_variable
from tiercache._base.settings import Settings, variable
from tiercache._protocol import framing, replies
from tiercache.errors import DaemonError

_START_SECONDS = 120
_TURN_SECONDS = 10.0
_SECRET_NAME = re.compile(r"SECRET|TOKEN(_|$)|PASSW|CREDENTIAL|(_|API)KEY(_|$)", re.IGNORECASE)
_CLIENT_SETTINGS = ("job", "job_cap", "day_cap", "endpoint_url", "profile", "no_sign_request", "requester_pays")
# Forking at once leaves a daemon that is nobody's child: it outlives the job, and leaves no zombie.
_LAUNCHER = """
import os, runpy, sys
if not os.fork():
    sys.path[:] = sys.argv[1:]
    runpy.run_module("tiercache._daemon", run_name="__main__")
"""


@contextlib.contextmanager
def turn_to_start(settings: Settings) -> Iterator[None]:
    """Let one client at a time start a daemon, so that the others find it running and start none.

    The one whose turn it is may have been stopped, so the wait is bounded. The daemon's own lock decides.
    """
    fd = os.open(settings.dir / "start.lock", os.O_CREAT | os.O_RDWR, 0o600)
    try:
        deadline = time.monotonic() + _TURN_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(0.01)
        yield
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a process forked meanwhile shares the lock
        os.close(fd)


def installation() -> list[str]:
    """Return the interpreter and the import path of a daemon that this process starts.

    The path has this very package, and none of the job's own modules, which might shadow a library.
    """
    return [sys.executable, *(path for path in sys.path[1:] if os.path.isabs(path)), str(Path(__file__).parents[2])]


def start_daemon(settings: Settings, inherited: dict[str, str] | None = None) -> None:
    """Return when it listens, or when it finds that another has the directory.

    It gets none of this job's credentials: every client brings its own. A daemon that replaces another gets the
    settings that are `inherited` from that one, in place of this job's.
    """
    chosen = settings.to_environment()
    if settings.prices and os.path.exists(prices := os.path.expanduser(settings.prices)):
        chosen[variable("prices")] = os.path.abspath(prices)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TIERCACHE_")}
    environment |= (inherited or chosen) | {"OPENBLAS_NUM_THREADS": "1"}
    private = {variable(name) for name in _CLIENT_SETTINGS}
    environment = {
        name: value
        for name, value in environment.items()
        if name.startswith(variable("peer_"))
        or not (is_store_variable(name) or name in private or _SECRET_NAME.search(name))
    }
    if settings.peer_secret:
        environment[variable("peer_secret")] = settings.peer_secret.get_secret_value()
    python, *paths = installation()
    try:
        result = subprocess.run(
            [python, "-P", "-c", _LAUNCHER, *paths],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            env=environment,
            start_new_session=True,
            timeout=_START_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise DaemonError(f"cannot start a daemon: {error}") from None
    for reply, _ in framing.Frames(replies.REPLIES).feed(result.stdout):
        if isinstance(reply, replies.Failed):
            raise replies.raised(reply)
    if b"Traceback" in result.stderr:
        raise DaemonError(f"cannot start a daemon: {result.stderr.decode(errors='replace').splitlines()[-1]}")
