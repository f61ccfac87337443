"""An authenticated connection between two daemons.

Each side sends a random nonce, and both derive a key for each direction from those and the secret. Every frame then
carries an HMAC over its number and its contents, so a frame that was changed, replayed or reordered is refused before
any of it is used. The caller proves the secret first, so a stranger who connects gets nothing to test guesses against.
"""

import asyncio
import hashlib
import hmac
import itertools
import secrets
import ssl
import struct

import msgspec

from tiercache._base.settings import Settings
from tiercache._base.units import MIB
from tiercache._peers import messages
from tiercache.errors import ConfigError

BUFFER_BYTES = MIB // 2

_MAGIC = b"tiercache peer 1"
_NONCE_BYTES, _SHORT_MAC_BYTES, _MAC_BYTES = 16, 8, 32
_LENGTHS = struct.Struct("<II")
_HEAD_BYTES = _LENGTHS.size + _SHORT_MAC_BYTES
_MAX_FRAME_BYTES = 16 * MIB
_STRETCHING_ROUNDS = 100_000
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(messages.Any).decode


class NotAuthenticError(Exception):
    """What arrived was not made with the secret, or was changed on its way."""


class StrangerError(NotAuthenticError):
    """The other side did not prove the secret when the connection began."""


BROKEN = (OSError, EOFError, UnicodeError, NotAuthenticError)
"""Everything that a connection can raise."""


def _tls(settings: Settings, side: "ssl._SSLMethod") -> ssl.SSLContext | None:
    """Return a context in which both sides show a certificate. Names are not checked, as nodes may share one."""
    if not settings.peer_tls_cert:
        if settings.peer_tls_key or settings.peer_tls_ca:
            raise ConfigError("TLS between peers needs a certificate too: set TIERCACHE_PEER_TLS_CERT")
        return None
    context = ssl.SSLContext(side)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(settings.peer_tls_cert, settings.peer_tls_key, password="")
        context.load_verify_locations(settings.peer_tls_ca or settings.peer_tls_cert)
    except OSError as error:
        raise ConfigError(
            f"cannot set up TLS between peers ({error}): TIERCACHE_PEER_TLS_CERT, TIERCACHE_PEER_TLS_KEY and "
            "TIERCACHE_PEER_TLS_CA must name readable PEM files, and the key must have no password"
        ) from None
    return context


class Keys:
    """What this daemon proves itself with."""

    def __init__(self, settings: Settings) -> None:
        secret = settings.peer_secret.get_secret_value().strip() if settings.peer_secret else ""
        if not secret:
            raise ConfigError(
                "peers need TIERCACHE_PEER_SECRET: give all nodes the same one, such as from `openssl rand -hex 32`"
            )
        self._key = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="surrogateescape"), _MAGIC, _STRETCHING_ROUNDS)
        self.client_tls = _tls(settings, ssl.PROTOCOL_TLS_CLIENT)
        self.server_tls = _tls(settings, ssl.PROTOCOL_TLS_SERVER)
        self.instance = secrets.token_hex(8)

    def derive(self, text: bytes) -> bytes:
        return hmac.digest(self._key, text, "sha256")

    def store_id(self, endpoint: str, root: str) -> bytes:
        """Return a name for a bucket at an endpoint that does not show the endpoint, which may hold a password."""
        return self.derive(f"store {root} {endpoint}".encode(errors="surrogateescape"))[:16]


class Channel:
    """One end of a connection. Call `greet` before anything else."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sent, self._received = itertools.count(), itertools.count()
        self.instance = ""
        """That of the daemon at the other end."""

    @classmethod
    async def open(cls, host: str, port: int, keys: Keys) -> "Channel":
        channel = cls(*await asyncio.open_connection(host, port, ssl=keys.client_tls, limit=BUFFER_BYTES))
        try:
            await channel.greet(keys, is_caller=True)
        except BaseException:
            channel.close()
            raise
        return channel

    async def greet(self, keys: Keys, is_caller: bool) -> None:
        ours = secrets.token_bytes(_NONCE_BYTES)
        self._write(_MAGIC + ours)
        if await self._reader.readexactly(len(_MAGIC)) != _MAGIC:
            raise StrangerError("it does not speak this version's protocol, or only one side has TLS")
        theirs = await self._reader.readexactly(_NONCE_BYTES)
        nonces = ours + theirs if is_caller else theirs + ours
        both = [hmac.new(keys.derive(side + nonces), digestmod="sha256") for side in (b"caller ", b"callee ")]
        self._sending, self._receiving = both if is_caller else both[::-1]
        if is_caller:
            self.send(messages.Hello(keys.instance))
        try:
            hello, _ = await self.receive()
        except NotAuthenticError:
            hello = None
        if not isinstance(hello, messages.Hello):
            self._write(bytes(_HEAD_BYTES))  # which fails the caller's check, and so tells it why
            raise StrangerError("its TIERCACHE_PEER_SECRET is not this node's")
        if not is_caller:
            self.send(messages.Hello(keys.instance))
        self.instance = hello.instance

    def _write(self, *parts: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection has closed")
        self._writer.writelines(parts)

    def send(self, message: messages.Message, data: bytes = b"") -> None:
        text, mac = _encode(message), self._sending.copy()
        lengths = _LENGTHS.pack(len(text), len(data))
        mac.update(next(self._sent).to_bytes(8, "little") + lengths)
        head = lengths + mac.digest()[:_SHORT_MAC_BYTES]
        mac.update(text)
        mac.update(data)
        self._write(head + text, data, mac.digest())

    async def drain(self) -> None:
        await self._writer.drain()

    async def receive(self) -> tuple[messages.Message, memoryview]:
        """Return the next message and its data. The lengths are checked first, so a stranger takes no memory."""
        head, mac = await self._reader.readexactly(_HEAD_BYTES), self._receiving.copy()
        mac.update(next(self._received).to_bytes(8, "little") + head[: _LENGTHS.size])
        text_bytes, data_bytes = _LENGTHS.unpack_from(head)
        is_signed = hmac.compare_digest(head[_LENGTHS.size :], mac.digest()[:_SHORT_MAC_BYTES])
        if not is_signed or text_bytes + data_bytes > _MAX_FRAME_BYTES:
            raise NotAuthenticError("a message's head failed its checksum")
        body = memoryview(await self._reader.readexactly(text_bytes + data_bytes + _MAC_BYTES))
        mac.update(body[:-_MAC_BYTES])
        if not hmac.compare_digest(body[-_MAC_BYTES:], mac.digest()):
            raise NotAuthenticError("a message failed its checksum")
        try:
            return _decode(body[:text_bytes]), body[text_bytes:-_MAC_BYTES]
        except msgspec.DecodeError as error:
            raise NotAuthenticError(f"a message is malformed: {error}") from None

    def close(self) -> None:
        self._writer.transport.abort()
