"""Real processes of other Unix users. The numbers need no entry in /etc/passwd or /etc/group."""

import functools
import json
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

OWNER, ALICE, BOB, OUTSIDER, TEAM = 61001, 61002, 61003, 61004, 61000

_PATH = os.pathsep.join([str(Path(__file__).parents[3]), *(path for path in sys.path if path.endswith("-packages"))])
_SHELL = """
import json, os, sys, tiercache
from tiercache._client import control
from tiercache._protocol import messages, replies
start = dict(os.environ)
for line in sys.stdin:
    code, variables = json.loads(line)
    os.environ.clear()
    os.environ.update(start | variables)
    try:
        result = None
        exec(code)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    print(json.dumps(result), flush=True)
"""


@functools.cache
def interpreter():
    """This Python may live in root's home, which others cannot enter. The system's of that version will do."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    probe = "from importlib.util import find_spec; assert find_spec('tiercache') and find_spec('msgspec')"
    for path in (sys.executable, f"/usr/bin/python3.{sys.version_info.minor}"):
        try:
            subprocess.run([path, "-c", probe], user=OUTSIDER, group=OUTSIDER, extra_groups=[], cwd="/",
                           env={"PYTHONPATH": _PATH}, capture_output=True, check=True)  # fmt: skip
            return path
        except (OSError, subprocess.SubprocessError):
            continue
    return pytest.skip("other users can run no Python that has tiercache")


class User:
    def __init__(self, base, uid, gid, groups, variables):
        self.uid, self.home = uid, base / f"home{uid}"
        self.home.mkdir(mode=0o700)
        os.chown(self.home, uid, gid)
        self._ids = {"user": uid, "group": gid, "extra_groups": groups}
        self._variables = variables | {"HOME": str(self.home), "PATH": os.defpath, "PYTHONPATH": _PATH}
        self._processes, self._shell = [], None

    def write(self, name, text, mode=0o600):
        """A file that only this user can read."""
        path = self.home / name
        path.write_text(text)
        path.chmod(mode)
        os.chown(path, self.uid, -1)
        return str(path)

    def start(self, *arguments, variables=None, **options):
        environment = self._variables | (variables or {})
        command = [interpreter(), *arguments]
        self._processes.append(subprocess.Popen(command, env=environment, cwd="/", text=True, **self._ids, **options))
        return self._processes[-1]

    def do(self, code, **variables):
        """Run code in this user's one long-lived process. Gives its `result`, or its error's kind and text."""
        self._shell = self._shell or self.start("-c", _SHELL, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        print(json.dumps([code, variables]), file=self._shell.stdin, flush=True)
        assert select.select([self._shell.stdout], [], [], 120)[0], f"no answer to {code}"
        return json.loads(self._shell.stdout.readline())

    def read(self, url, **variables):
        return self.do(f"result = tiercache.connect().read({url!r}).decode()", **variables)

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()
