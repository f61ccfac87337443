"""What the daemon's and the loader's forked workers share."""

import ctypes
import gc
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> bool:
    """Have the kernel kill this process when the thread that forked it ends. Return False if it has ended already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    return os.getppid() == parent_pid


_converters: set[object] = set()


def _hold_pyav_converters() -> None:
    """PyAV keeps a pixel converter for each thread. A child that frees or uses one waits for threads that it lacks."""
    local = getattr(sys.modules.get("av.video.frame"), "_thread_local", None)
    for by_thread in gc.get_referents(local):
        if isinstance(by_thread, dict):
            _converters.update(one.get("reformatter") for one in list(by_thread.values()) if isinstance(one, dict))


def _renew_pyav_converter() -> None:
    if local := getattr(sys.modules.get("av.video.frame"), "_thread_local", None):
        local.reformatter = None


os.register_at_fork(before=_hold_pyav_converters, after_in_child=_renew_pyav_converter)
