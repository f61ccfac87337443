"""Forking beside other threads' imports.

A child gets a module that was being imported half made, and under a lock that no thread is left to release.
Loaders import their codecs on first use, so two that start together would meet this.
"""

import importlib
import sys
from typing import Any


def _locks() -> dict[str, Any]:
    """Weak references to the locks of the modules that are being imported. Python has no public way to them."""
    return getattr(importlib.import_module("importlib._bootstrap"), "_module_locks", {})


def import_mark(waiting_thread: int) -> int | None:
    """A number that changes with each import, or None while a thread other than the waiting one is in one."""
    modules = len(sys.modules)
    owners = {getattr(reference(), "owner", None) for reference in list(_locks().values())}
    return modules if owners <= {None, waiting_thread} else None


def forget_locks() -> None:
    """In a child: a script that trains while it is being imported never finishes that import here."""
    _locks().clear()
