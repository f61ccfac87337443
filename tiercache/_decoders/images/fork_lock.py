"""Keeps `os.fork` out of native code that holds locks of its own."""

import os
import threading


class ForkLock:
    """Any number of threads may be inside its `with` block, and a fork waits until none is.

    It lives as long as the process, and is not reentrant.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    def __enter__(self) -> None:
        with self._entrance:
            self._inside.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._left:
            self._inside.discard(threading.get_ident())
            self._left.notify()

    def _reset(self) -> None:
        self._entrance = threading.RLock()
        self._left = threading.Condition()
        self._inside: set[int] = set()

    def _close(self) -> None:
        self._entrance.acquire()
        # A signal handler may fork on a thread that is inside, which must not wait for itself.
        with self._left:
            self._left.wait_for(lambda: self._inside <= {threading.get_ident()})

    def _open(self) -> None:
        self._entrance.release()
