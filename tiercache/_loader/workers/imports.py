"""Forking safely while other threads may be importing modules.

A child gets a module that was being imported half made, and under a lock that no thread is left to release.
Loaders import their codecs on first use, so two that start together would meet this.
"""

import importlib
import sys
from typing import Any

from tiercache.errors import ConfigError


def _locks() -> dict[str, Any]:
    """Return weak references to the locks of the modules that are being imported. They have no public name."""
    try:
        locks: dict[str, Any] = importlib.import_module("importlib._bootstrap")._module_locks
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"this Python does not show which modules are being imported ({error}), so forked workers could hang: "
            "upgrade tiercache, or leave processes out"
        ) from None
    return locks


def import_mark(waiting_thread: int) -> int | None:
    """Return a number that changes with each import, or None while any thread but the waiting one is importing."""
    modules = len(sys.modules)
    owners = {lock.owner for reference in list(_locks().values()) if (lock := reference())}
    return modules if owners <= {None, waiting_thread} else None


def forget_locks() -> None:
    """Drop the import locks in a child. A script that trains while it is being imported would hold its own for ever."""
    _locks().clear()
