"""The environment as it was before a gateway's variables replaced the store's, so that clients do not loop through it.

What was replaced may be secret, so it is neither printed nor passed on. The gateway keeps it in a memory file, which
only its own user can open, through /proc. Its access key says where: the process and the descriptor.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path

from tiercache._base import linux

_ACCESS_KEY = re.compile(r"TIERCACHE([0-9A-F]{6})([0-9A-F]{5})([0-9A-F]{12})")


class Replacement:
    """A new `access_key`, which leads this user's processes back to the present environment until `close`."""

    def __init__(self) -> None:
        name = secrets.token_hex(6).upper()
        self._fd = linux.memory_file(name)
        os.fchmod(self._fd, 0o600)
        self.access_key = f"TIERCACHE{int(os.readlink('/proc/self')):06X}{self._fd:05X}{name}"

    def record(self, variables: Mapping[str, str | None]) -> None:
        """Note the variables that are about to be set, or with None removed."""
        outer, inner = outer_environment(), {**os.environ, **variables}
        changes = {name: (outer.get(name), inner.get(name)) for name in {*outer, *inner}}  # also an outer gateway's
        with open(self._fd, "w", closefd=False) as file:
            json.dump({name: pair for name, pair in changes.items() if pair[0] != pair[1]}, file)

    def close(self) -> None:
        os.close(self._fd)


def outer_environment() -> dict[str, str]:
    """Return this process's variables, with those that a running gateway of this user has set put back."""
    environment = dict(os.environ)
    if key := _ACCESS_KEY.fullmatch(environment.get("AWS_ACCESS_KEY_ID", "")):
        path = Path(f"/proc/{int(key[1], 16)}/fd/{int(key[2], 16)}")
        with contextlib.suppress(OSError):  # to any other user or container, a gateway is a store like any other
            if os.readlink(path).startswith(f"/memfd:{key[3]}"):
                for name, (before, after) in json.loads(path.read_bytes()).items():
                    if environment.get(name) == after:
                        environment.pop(name, None)
                        environment |= {} if before is None else {name: before}
    return environment
