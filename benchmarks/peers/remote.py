"""Starts a contender's process, and gives it jobs."""

import contextlib
import multiprocessing
import os
import select
import signal
import subprocess
from pathlib import Path

from benchmarks.peers import usage
from tiercache._base import linux

_TIMEOUT_SECONDS = 150


class ContenderError(Exception):
    """A contender failed, hung, or delivered the wrong samples."""


class Host:
    """It has at most one job at a time. Its output goes to a file in `home`."""

    def __init__(self, python, module, home, environment):
        self._log, self._ready, self.busy = home / "log", False, False
        self._channel, theirs = multiprocessing.Pipe()
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.peers.host", module, str(theirs.fileno())],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.pid = self._process.pid

    def wait_until_ready(self):
        if not self._ready:
            self._reply()
            self._ready = True

    def begin(self):
        self.wait_until_ready()
        self._channel.send(True)
        self._reply()
        self.busy = True

    def ask(self, name, *arguments, **options):
        self._channel.send((name, arguments, options))
        return self._reply()

    def end(self):
        """Ends the job, if there is one, and waits for all that it started."""
        if not self.busy:
            return
        self.busy = False
        with contextlib.ExitStack() as stack:
            members = []
            for process in usage.family([self.pid]):
                with contextlib.suppress(ProcessLookupError):
                    if process.pid != self.pid:
                        members.append(stack.enter_context(open(linux.open_process(process.pid), "rb", buffering=0)))
            self._channel.send(None)
            self._reply()
            for member in members:
                if not select.select([member], [], [], 2)[0]:
                    with contextlib.suppress(ProcessLookupError):
                        linux.signal_process(member.fileno(), signal.SIGKILL)

    def close(self):
        """Ends everything, in whatever state. A job that can still hear first removes its shared memory."""
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(3 if self.busy else 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()

    def _reply(self):
        try:
            error, value = self._channel.recv() if self._channel.poll(_TIMEOUT_SECONDS) else ("it hangs", None)
        except (EOFError, OSError):
            error = "its process ended"
        if error:
            raise ContenderError(f"{error}\nThe end of its output:\n{self._log.read_text(errors='replace')[-2000:]}")
        return value
