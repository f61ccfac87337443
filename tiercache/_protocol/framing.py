"""Messages as bytes. No I/O.

A frame is a u32 length, a byte that says whether a descriptor travels with it, and a MessagePack map.
"""

import struct
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from tiercache import errors
from tiercache._base.units import MIB
from tiercache._protocol.messages import VERSION, Message, ProtocolError

MAX_FRAME_BYTES = 64 * MIB
_HEADER = struct.Struct("<I?")
_ENCODER = msgspec.msgpack.Encoder()

T = TypeVar("T")


def frame(message: Message, has_fd: bool = False) -> bytes:
    try:
        body = _ENCODER.encode(message)
    except UnicodeEncodeError as error:
        raise errors.ConfigError(f"{error.object!r} is not valid Unicode, as keys and names must be") from None
    if len(body) > MAX_FRAME_BYTES:
        raise errors.ConfigError("a request is over 64 MiB: ask for fewer ranges in one call")
    return _HEADER.pack(len(body), has_fd) + body


class Frames(Generic[T]):
    """Turns a stream of bytes into messages."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[T]") -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> Iterator[tuple[T, bool]]:
        """Yield each message that is now whole, and whether a descriptor goes with it."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER.size:
            length, has_fd = _HEADER.unpack_from(buffer)
            if length > MAX_FRAME_BYTES:
                raise ProtocolError(f"a message of {length} bytes is over the limit of 64 MiB")
            end = _HEADER.size + length
            if len(buffer) < end:
                return
            try:
                message = self._decoder.decode(buffer[_HEADER.size : end])
            except (ValueError, RecursionError, msgspec.MsgspecError) as error:
                raise ProtocolError(f"a message is not of protocol {VERSION}: {error}") from None
            del buffer[:end]
            yield message, has_fd
