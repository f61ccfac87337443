"""TLS with OpenSSL reading the socket itself.

The loop's own TLS copies every byte through two more buffers, which keep about 400 KB for each connection.
A few hundred connections would take the daemon's whole allowance.
"""

import asyncio
import os
import socket
import ssl
from typing import Any

from tiercache._origins.connection import Connection

_NOT_YET = (ssl.SSLWantReadError, ssl.SSLWantWriteError)


async def secured(plain: Connection, context: ssl.SSLContext, hostname: str) -> Connection:
    """Return a connection that takes over the socket of `plain`, once the server's certificate has been verified."""
    try:
        if plain.transport.is_closing():
            raise ConnectionResetError("it hung up at once")
        raw = socket.socket(fileno=os.dup(plain.transport.get_extra_info("socket").fileno()))
    finally:
        plain.abort()
    with raw:  # which wrapping leaves empty
        raw.setblocking(False)
        tls = context.wrap_socket(raw, server_hostname=hostname, do_handshake_on_connect=False)
    try:
        await _shake_hands(tls)
    except BaseException:
        tls.close()
        raise
    connection = Connection()
    connection.connection_made(_SecureTransport(tls, connection))
    return connection


async def _shake_hands(tls: ssl.SSLSocket) -> None:
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    while True:
        try:
            return tls.do_handshake()
        except ssl.SSLWantReadError:
            watch, unwatch = loop.add_reader, loop.remove_reader
        except ssl.SSLWantWriteError:
            watch, unwatch = loop.add_writer, loop.remove_writer
        is_ready.clear()
        watch(tls.fileno(), is_ready.set)
        try:
            await is_ready.wait()
        finally:
            unwatch(tls.fileno())


class _SecureTransport(asyncio.Transport):
    """An asyncio transport over a TLS socket, with only the methods that a `Connection` uses."""

    def __init__(self, tls: ssl.SSLSocket, connection: Connection) -> None:
        super().__init__({"socket": tls})
        self._tls, self._connection, self._loop = tls, connection, asyncio.get_running_loop()
        self._unsent = bytearray()
        self._is_blocked = self._is_closed = False
        self._loop.add_reader(tls.fileno(), self._receive)

    def is_closing(self) -> bool:
        return self._is_closed

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def write(self, data: Any) -> None:
        self._unsent += data
        if not self._is_blocked:
            self._send()

    def abort(self, error: OSError | None = None) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._loop.remove_reader(self._tls.fileno())
            self._loop.remove_writer(self._tls.fileno())
            self._tls.close()
            self._loop.call_soon(self._connection.connection_lost, error)

    def _send(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._tls.send(self._unsent)]
        except _NOT_YET:
            if not self._is_blocked:
                self._is_blocked = True
                self._loop.add_writer(self._tls.fileno(), self._send)
                self._connection.pause_writing()
        except OSError as error:
            self._receive()  # a refusal may have come before the server hung up
            self.abort(error)
        else:
            if self._is_blocked:
                self._is_blocked = False
                self._loop.remove_writer(self._tls.fileno())
                self._connection.resume_writing()

    def _receive(self) -> None:
        """Read until nothing is left, since the loop cannot see what OpenSSL holds."""
        try:
            while not self._is_closed:
                if not self._fill(self._connection.get_buffer(-1)):
                    self.abort()
        except _NOT_YET:
            pass
        except OSError as error:
            self.abort(error)

    def _fill(self, buffer: memoryview) -> bool:
        """Read TLS records until the buffer is full, and tell the connection once. Return False at the stream's end."""
        read, filled = self._tls.recv_into, 0
        try:
            while filled < len(buffer) and (count := read(buffer[filled:])):
                filled += count
        finally:
            if filled:
                self._connection.buffer_updated(filled)
        return filled == len(buffer)
