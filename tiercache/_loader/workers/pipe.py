"""How rows cross between a loader and a process that it forked.

Each unpickles only what the other wrote. The memory file is private to them, and never reaches the daemon or a disk.
"""

import contextlib
import copyreg
import importlib
import operator
import pickle
import socket
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tiercache._base import linux

_BUFFER_BYTES = 1 << 16


class WorkerTask(NamedTuple):
    """What a worker process needs to make one sample."""

    sample: Any
    number: int
    seed: int


class Failure(NamedTuple):
    """A sample that could not be made. The traceback is kept as text, since pickling an error loses it."""

    error: BaseException
    trace: str


def _tensor_of(array: NDArray[Any]) -> Any:
    return importlib.import_module("torch").from_numpy(array)


def _reduced_tensor(tensor: Any) -> Any:
    """Pickle a tensor through NumPy, since torch's own pickle is slow and holds all of a view's storage."""
    try:
        return _tensor_of, (tensor.numpy(),)
    except (TypeError, RuntimeError):  # such as bfloat16, or a sparse layout
        return tensor.detach().clone().requires_grad_(tensor.requires_grad).__reduce_ex__(5)


def _reduced_array(array: NDArray[Any]) -> Any:
    """Make an array contiguous before pickling, or NumPy copies it three times and may change its byte order."""
    return (array if array.flags.forc else np.ascontiguousarray(array)).__reduce_ex__(5)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Look in loaded modules first, since importing a script that trains during its import would deadlock."""
        try:
            return operator.attrgetter(name)(sys.modules[module])
        except (KeyError, AttributeError):
            return super().find_class(module, name)


class Lane:
    """Carries one message at a time, each way in turn. Make it before the fork.

    The message lies in a memory file, whose pages are used again, and a byte on the socket says that it is
    there. So a writer never waits for its reader, and large values are copied once on each side, without the GIL.
    """

    def __init__(self) -> None:
        self._file = open(linux.memory_file("tiercache-rows"), "r+b", buffering=0)  # noqa: SIM115
        self.bell, self._other_bell = socket.socketpair()

    def take_side(self, is_worker: bool, timeout_seconds: float | None) -> None:
        if is_worker:
            self.bell, self._other_bell = self._other_bell, self.bell
        self._other_bell.close()
        self.bell.settimeout(timeout_seconds)

    def write(self, message: object) -> None:
        with open(self._file.fileno(), "wb", _BUFFER_BYTES, closefd=False) as file:
            file.seek(0)
            pickler = pickle.Pickler(file, 5)
            reducers: dict[Any, Any] = {**copyreg.dispatch_table, np.ndarray: _reduced_array}
            if tensor := getattr(sys.modules.get("torch"), "Tensor", None):
                reducers[tensor] = _reduced_tensor
            pickler.dispatch_table = reducers
            pickler.dump(message)

    def ring(self) -> None:
        with contextlib.suppress(ConnectionError):  # `wait` will tell
            self.bell.send(b"!", socket.MSG_NOSIGNAL)

    def wait(self) -> bool:
        """Wait for a message, and return False if the other side has closed. A timeout raises `TimeoutError`."""
        try:
            return bool(self.bell.recv(1))
        except ConnectionError:
            return False

    def read(self) -> Any:
        with open(self._file.fileno(), "rb", _BUFFER_BYTES, closefd=False) as file:
            file.seek(0)
            return _Unpickler(file).load()

    def hang_up(self) -> None:
        """End the waiting on both sides. Closing would not, since later forks have copies of the socket."""
        self.bell.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._file.truncate(0)  # those forks have the file too
        for part in (self._file, self.bell, self._other_bell):
            part.close()
