"""The store's process: paces replies onto sockets, and obeys the handle that started it."""

import asyncio
import os
import resource
import socket
import ssl
import time
from multiprocessing.connection import Connection as Channel

import uvloop

from benchmarks.store.service import FaultyService, Plan
from tiercache._cli.demo.store import Call, StoreConnection

# A limited rate releases this much time's worth of a body at once, so small bodies need one timer.
_BURST_SECONDS = 0.01


class PacedConnection(StoreConnection):
    """Sends one reply at a time, straight to the socket.

    uvloop's transports have no sendfile and don't say how much they have written, so replies go through
    a duplicate of the descriptor, which the loop is willing to watch.
    """

    def __init__(self, service: FaultyService) -> None:
        super().__init__(service)
        self._faulty = service
        self._plan: Plan | None = None
        self._timer: asyncio.Handle | None = None
        self._file: int | None = None
        self._blocked = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._socket = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        self._socket.setblocking(False)

    def connection_lost(self, error: Exception | None) -> None:
        self._release()
        self._socket.close()

    def respond(self, call: Call, keep_alive: bool) -> None:
        # No S3 client pipelines, so one that does is dropped.
        plan = None if self._plan else self._faulty.plan(call)
        if plan is None:
            self._drop()
            return
        self._plan, self._keep_alive = plan, keep_alive and not plan.cut
        self._head, self._sent_bytes, self._due_bytes = plan.reply.head(), 0, 0
        self._rate = self._faulty.config.bytes_per_second
        self._first_byte_at = time.monotonic() + plan.delay_seconds
        self._schedule(plan)

    def _schedule(self, plan: Plan) -> None:
        """Sends the next burst at the time when its last byte would have arrived."""
        due_at = self._first_byte_at
        if self._rate:
            self._due_bytes = min(self._due_bytes + int(self._rate * _BURST_SECONDS) + 1, plan.body_bytes)
            due_at += self._due_bytes / self._rate
        else:
            self._due_bytes = plan.body_bytes
        wait_seconds = due_at - time.monotonic()
        if wait_seconds > 0 or self._sent_bytes:
            self._timer = self.loop.call_later(max(wait_seconds, 0), self._read_ahead, plan)
        else:
            self._read_ahead(plan)

    def _read_ahead(self, plan: Plan) -> None:
        self._timer = None
        try:
            self._send(plan)
        except BlockingIOError:
            if not self._blocked:
                self.loop.add_writer(self._socket.fileno(), self._read_ahead, plan)
                self._blocked = True
            return
        except (OSError, EOFError):  # the client left, or a mounted file did
            self._drop()
            return
        if self._sent_bytes < plan.body_bytes:
            self._unblock()
            self._schedule(plan)
        else:
            self._release()
            if not self._keep_alive:
                self.transport.close()

    def _send(self, plan: Plan) -> None:
        """Writes all that is due, or raises BlockingIOError."""
        content = plan.reply.content
        while self._head:
            # MSG_MORE lets the head share a packet, and so the client's wake-up, with the body.
            flags = socket.MSG_MORE if self._due_bytes else 0
            self._head = self._head[self._socket.send(self._head, flags) :]
        while (count := self._due_bytes - self._sent_bytes) > 0:
            offset = plan.reply.offset + self._sent_bytes
            if isinstance(content, bytes):
                sent = self._socket.send(memoryview(content)[offset : offset + count])
            else:
                if self._file is None:
                    self._file = os.open(content, os.O_RDONLY)
                sent = os.sendfile(self._socket.fileno(), self._file, offset, count)
                if not sent:
                    raise EOFError(content)
            self._sent_bytes += sent
            if plan.log:
                plan.log.count(plan.row, sent)
            if sent < count:
                raise BlockingIOError  # gives other connections their turn

    def _unblock(self) -> None:
        if self._blocked:
            self.loop.remove_writer(self._socket.fileno())
            self._blocked = False

    def _release(self) -> None:
        self._unblock()
        if self._timer is not None:
            self._timer.cancel()
        if self._file is not None:
            os.close(self._file)
        self._plan = self._timer = self._file = None

    def _drop(self) -> None:
        self._release()
        self.transport.abort()


class SecureConnection(PacedConnection):
    """Sends through the loop's TLS, which takes each burst whole however slow the client is."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.loop = transport, asyncio.get_running_loop()

    def connection_lost(self, error: Exception | None) -> None:
        self._release()

    def _send(self, plan: Plan) -> None:
        content, count = plan.reply.content, self._due_bytes - self._sent_bytes
        offset = plan.reply.offset + self._sent_bytes
        if isinstance(content, bytes):
            burst = content[offset : offset + count]
        else:
            if self._file is None:
                self._file = os.open(content, os.O_RDONLY)
            burst = os.pread(self._file, count, offset)
        if len(burst) < count or self.transport.is_closing():
            raise EOFError(content)
        self.transport.writelines([self._head, burst])
        self._head, self._sent_bytes = b"", self._due_bytes
        if plan.log:
            plan.log.count(plan.row, count)


async def _serve(channel: Channel, parent_pid: int, certificate: str | None) -> None:
    loop, service = asyncio.get_running_loop(), FaultyService()

    def obey() -> None:
        try:
            method, arguments = channel.recv()
            channel.send(getattr(service, method)(*arguments))
        except (EOFError, OSError):
            os._exit(0)

    kind, tls = PacedConnection, None
    if certificate:
        kind, tls = SecureConnection, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    server = await loop.create_server(lambda: kind(service), "127.0.0.1", 0, backlog=4096, ssl=tls)
    channel.send(server.sockets[0].getsockname()[1])
    loop.add_reader(channel.fileno(), obey)
    os.set_blocking(channel.fileno(), True)  # watching it changed that, but messages are read whole
    # The channel alone can't tell of the parent's death: its forked children hold the other end too.
    while os.getppid() == parent_pid:
        await asyncio.sleep(0.5)
    os._exit(0)


def main(channel_fd: int, parent_pid: int, certificate: str | None) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_serve(Channel(channel_fd), parent_pid, certificate))
