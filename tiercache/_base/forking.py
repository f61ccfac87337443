"""What the daemon's and the loader's forked workers share."""

import ctypes
import gc
import os
import signal
import sys
import threading

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> bool:
    """Have the kernel kill this process when the thread that forked it ends. Return False if it has ended already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return os.getppid() == parent_pid


class _Forking(threading.local):
    held: tuple[object, ...] = ()


_forking = _Forking()
_never_freed: list[object] = []


def _pyav_locals() -> list[threading.local]:
    module = sys.modules.get("av.video.frame")
    return [value for value in vars(module).values() if isinstance(value, threading.local)] if module else []


def _hold_pyav_converters() -> None:
    """Keep the pixel converters that PyAV has made for the user's own code, one in each thread, through a fork.

    A child that frees or uses one waits for ever for threads that it lacks. Our decoders' converters have no threads.
    """
    tables = [table for table in gc.get_referents(*_pyav_locals()) if isinstance(table, dict)]
    _forking.held = tuple(one.copy() for table in tables for one in table.copy().values() if isinstance(one, dict))


def _release_pyav_converters() -> None:
    _forking.held = ()


def _abandon_pyav_converters() -> None:
    _never_freed.append(_forking.held)
    for local in _pyav_locals():
        vars(local).clear()


os.register_at_fork(
    before=_hold_pyav_converters, after_in_parent=_release_pyav_converters, after_in_child=_abandon_pyav_converters
)
