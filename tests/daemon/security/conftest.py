import contextlib
import socket
import stat
import tempfile
import time
from pathlib import Path

import pytest

from tests.daemon.security.users import ALICE, BOB, OUTSIDER, OWNER, TEAM, User, interpreter
from tests.origins import fakes


class Machine:
    """An owner whose daemon is shared with a team, two members of the team, and an outsider."""

    def __init__(self, base, stack, store):
        self.base, self.store = base, store
        # A request for any host but this one goes to a proxy of ours that refuses it.
        nowhere = stack.enter_context(socket.socket())
        nowhere.bind(("127.0.0.1", 0))
        variables = dict.fromkeys(("http_proxy", "https_proxy"), f"http://127.0.0.1:{nowhere.getsockname()[1]}")
        variables |= {"no_proxy": "127.0.0.1", "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
        self.dir = base / f"home{OWNER}" / "cache"
        self.socket = self.dir / "daemon.sock"
        variables |= {"TIERCACHE_SOCKET": str(self.socket), "TIERCACHE_RAM_LIMIT": "16MiB"}
        variables |= {"TIERCACHE_DISK_LIMIT": "64MiB", "TIERCACHE_RETRY_SECONDS": "5", "TIERCACHE_IDLE_SECONDS": "20"}

        def user(*ids):
            return stack.enter_context(contextlib.closing(User(base, *ids, variables)))

        self.owner, self.outsider = user(OWNER, OWNER, [TEAM]), user(OUTSIDER, OUTSIDER, [])
        self.alice, self.bob = user(ALICE, TEAM, []), user(BOB, BOB, [TEAM])
        self.owner.home.chmod(0o755)

    def keys(self, name):
        return self.store.environment() | {"AWS_ACCESS_KEY_ID": name}

    def serve(self):
        variables = self.keys("daemons") | {"AZURE_STORAGE_ACCOUNT_KEY": "ZGFlbW9ucw=="}
        arguments = "-m", "tiercache", "serve", "--dir", str(self.dir), "--group", str(TEAM)
        self.daemon = self.owner.start(*arguments, variables=variables)
        deadline = time.monotonic() + 60
        while not self._is_listening():
            assert self.daemon.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def _is_listening(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return not probe.connect_ex(str(self.socket)) and stat.S_ISSOCK(self.socket.stat().st_mode)


@pytest.fixture(scope="package")
def _machine(_store):
    interpreter()
    with contextlib.ExitStack() as stack:
        base = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # others cannot enter pytest's
        base.chmod(0o755)
        machine = Machine(base, stack, _store)
        machine.serve()
        yield machine


@pytest.fixture
def machine(_machine, store):
    return _machine


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda answer, tls=None: stack.enter_context(fakes.Server(answer, tls))
