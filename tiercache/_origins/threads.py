"""Threads for calls that may never return, such as a read from a hung mount.

Each store has its own, so that it can starve no other. They are daemon threads, unlike an
executor's, so that a stuck one does not keep the process from ending.
"""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from tiercache._base.memory import address_space_bytes
from tiercache._base.units import GIB
from tiercache._origins.base import NoAnswerError
from tiercache.errors import StoreError

T = TypeVar("T")

_IDLE_SECONDS = 10
_SLOWEST_BYTES_A_SECOND = 1_000_000


class Threads:
    def __init__(self, limit: int, timeout_seconds: float) -> None:
        # A thread reserves about 72 MiB for its stack and its heap, and under `ulimit -v` the job needs that room.
        self._limit = min(limit, max(2, address_space_bytes() // GIB))
        self._timeout_seconds = timeout_seconds
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0

    async def run(self, call: Callable[[], T], url: str, size_bytes: int = 0) -> T:
        """Run `call` on a thread. It runs on after a timeout or a cancellation, so it must own what it writes to.

        One that moves `size_bytes` gets more time.
        """
        seconds = self._timeout_seconds + size_bytes // _SLOWEST_BYTES_A_SECOND
        future: Future[T] = Future()
        with self._lock:
            if self._threads < min(self._unfinished + 1, self._limit):
                self._add_thread(url)
            self._unfinished += 1
            self._calls.put((future, call))
        try:
            async with asyncio.timeout(seconds) as timeout:
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if timeout.expired():
                raise NoAnswerError(f"{url} gave no answer for {seconds:g} s") from None
            raise

    def _add_thread(self, url: str) -> None:
        """Start a thread. Where the system refuses, calls wait for the threads that there are."""
        try:
            threading.Thread(target=self._work, name="tiercache-store", daemon=True).start()
            self._threads += 1
        except RuntimeError as error:
            if not self._threads:
                raise StoreError(
                    f"cannot start a thread for {url} ({error}): raise the limits on threads and address space"
                ) from None

    def _work(self) -> None:
        while True:
            try:
                self._complete(*self._calls.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads -= 1
                        return

    def _complete(self, future: Future[T], call: Callable[[], T]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:
            future.set_exception(error)
        finally:
            with self._lock:
                self._unfinished -= 1
