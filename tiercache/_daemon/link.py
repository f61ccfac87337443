"""The daemon's end of one connection: whole messages in and out, with their descriptors."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable

from tiercache._base.descriptors import Descriptor
from tiercache._base.units import KIB
from tiercache._protocol import framing, messages, replies, sockets

_MAX_WAITING_MESSAGES = 1024
_MAX_WAITING_FDS = 16


class Link:
    """A client's socket. It keeps reading while a request is served, so `on_close` is called as soon as it closes."""

    def __init__(self, connection: socket.socket, on_close: Callable[[], object]) -> None:
        connection.setblocking(False)
        self._socket, self._on_close = connection, on_close
        self._loop = asyncio.get_running_loop()
        self._frames = framing.Frames(messages.REQUESTS)
        self._buffer = memoryview(bytearray(64 * KIB))
        self._inbox: deque[tuple[messages.Request, bool]] = deque()
        self._fds: deque[Descriptor] = deque()
        self._outbox: deque[tuple[memoryview, Descriptor | None]] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self._reading = self._writing = self.closed = False

    @property
    def is_backed_up(self) -> bool:
        return bool(self._outbox)

    async def receive(self) -> tuple[messages.Request, Descriptor | None]:
        """Wait for the next message, and return it with the file that it brings."""
        while not self._inbox:
            if self.closed:
                raise asyncio.CancelledError
            if not self._reading:
                self._reading = True
                self._loop.add_reader(self._socket.fileno(), self._read)
            self._arrival = self._loop.create_future()
            await self._arrival
        message, has_fd = self._inbox.popleft()
        return message, self._fds.popleft() if has_fd and self._fds else None

    def send(self, message: messages.Message, fd: int | None = None) -> None:
        """Queue a message. `fd` stays the caller's."""
        if len(self._outbox) > _MAX_WAITING_MESSAGES:  # it asks and asks, and reads no answer
            self.close()
        if not self.closed:
            data = memoryview(framing.frame(message, fd is not None))
            self._outbox.append((data, None if fd is None else Descriptor(os.dup(fd))))
            self._write()

    def close(self) -> None:
        """Close the socket and any queued descriptors, so that whatever the client sends next fails."""
        if self.closed:
            return
        self.closed = True
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_writer(self._socket.fileno())
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # a forked process may share the socket
        self._socket.close()
        for queue in (self._inbox, self._fds, self._outbox):
            queue.clear()
        self._on_close()

    def _read(self) -> None:
        """Read until nothing is left: once a client has gone with a reply unread, uvloop calls this only once more."""
        try:
            while not self.closed and len(self._inbox) <= _MAX_WAITING_MESSAGES:
                data, fds = sockets.receive(self._socket, self._buffer)
                self._fds += map(Descriptor, fds)
                self._inbox += self._frames.feed(data)
                if not data or len(self._fds) > _MAX_WAITING_FDS:
                    self.close()
        except BlockingIOError:
            pass
        except messages.ProtocolError as error:
            self.send(replies.failure(error))
            self.close()
        except OSError:
            self.close()
        if len(self._inbox) > _MAX_WAITING_MESSAGES:
            self._reading = False
            self._loop.remove_reader(self._socket.fileno())
        if self._inbox and self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _write(self) -> None:
        try:
            while self._outbox:
                data, file = self._outbox[0]
                rest = data[sockets.send(self._socket, data, file.fd if file else None) :]
                self._outbox.popleft()
                if rest:
                    self._outbox.appendleft((rest, None))
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        if self._outbox and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._write)
        elif self._writing and not self._outbox:
            self._loop.remove_writer(self._socket.fileno())
        self._writing = bool(self._outbox)
