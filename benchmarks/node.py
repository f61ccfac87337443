"""One node's cache directory and daemon, for benchmarks and tests."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import tiercache
from tiercache._base import linux


class Node:
    """Its daemon starts with the first client, as a user's does. `settings` are those of `tiercache.connect`."""

    def __init__(self, directory, **settings):
        self.dir = Path(directory)
        self.settings = {"dir": str(directory), "ram_limit": "256MiB", "disk_limit": "1GiB", "idle_seconds": 60}
        self.settings |= settings

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def environment(self):
        """The variables that make another process use this node."""
        return {f"TIERCACHE_{name.upper()}": str(value) for name, value in self.settings.items() if value is not None}

    def connect(self, **overrides):
        return tiercache.connect(**self.settings | overrides)

    def dataset(self, url, *arguments, **options):
        return tiercache.dataset(url, *arguments, cache=self.connect(), **options)

    def run(self, *arguments, stdin=None, environment=None):
        """Run the `tiercache` command."""
        command = [sys.executable, "-m", "tiercache", *map(str, arguments)]
        variables = os.environ | self.environment() | (environment or {})
        return subprocess.run(command, input=stdin, env=variables, capture_output=True, text=True, check=False)

    def json(self, *arguments):
        result = self.run(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def client(self):
        return tiercache.Cache(self.settings).client

    def status(self):
        """What `tiercache status --json` prints, or None where there is no daemon."""
        return self.client().status()

    def stats(self):
        """What `tiercache stats --json` prints."""
        from tiercache._cost.ledger import total

        return total(self.client().ledger()).summary()

    def stop(self):
        self.client().stop_daemon()

    def kill(self):
        """`kill -9` the daemon, if there is one, and wait until it has gone."""
        with contextlib.suppress(ProcessLookupError, tiercache.DaemonError):
            if status := self.status():
                with open(linux.open_process(status["pid"]), "rb", buffering=0) as process:
                    linux.signal_process(process.fileno(), signal.SIGKILL)
                    select.select([process], [], [])

    def disk_bytes(self):
        """The blocks allocated under the directory.

        A single pass over a busy cache could count both a file and the one that took its room. So each file is
        looked at twice, and the lesser sizes were all there together between the passes.
        """
        paths = [os.path.join(folder, name) for folder, _, names in os.walk(self.dir) for name in names]
        first = list(map(_allocated_bytes, paths))
        return sum(map(min, first, map(_allocated_bytes, paths)))


def _allocated_bytes(path):
    try:
        return os.lstat(path).st_blocks * 512
    except FileNotFoundError:
        return 0
