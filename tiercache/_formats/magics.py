"""Recognising a file's format by its first bytes. No I/O.

Tokens can have any bytes, so each pattern is long enough, or is checked further, to make a chance match negligible.
"""

import re
import struct

from tiercache._formats.reading import compression
from tiercache._formats.registry import FORMATS

HEAD_BYTES = 1024

_PATTERNS = {
    **{name: entry.magic for name, entry in FORMATS.items()},
    "safetensors": rb".{4}\0{4}\{\s*\"(?:__metadata__\"|[ -~]{0,400}\"(?:dtype|shape|data_offsets)\")",
    "pickle": rb"\x80[\x04\x05]\x95.{3}\0{5}[\]}(\x8c]|\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19",
    "SQLite": rb"SQLite format 3\0",
    "GGUF": rb"GGUF[\x01-\x03]\0\0\0",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff[\xe0\xe1]..(?:JFIF|Exif)\0|\xff\xd8\xff\xdb\0[\x43\x84]\0",
    "RIFF": rb"RIFF.{4}(?:WAVE|WEBP|AVI )",
    "FLAC": rb"fLaC[\0\x80]\0\0\x22",
    "MP4": rb"\0\0\0.ftyp",
    "PDF": rb"%PDF-\d\.\d",
    "Megatron index": rb"MMIDIDX\0\0",
}
_MAGICS = {name: re.compile(pattern, re.DOTALL) for name, pattern in _PATTERNS.items()}
_RECORD_HEADER = struct.Struct("<8sI")


def _is_tfrecord(head: bytes) -> bool:
    """Check the masked CRC-32C of the first record's length, in Python, since the library for that is an extra."""
    length, stated = _RECORD_HEADER.unpack_from(head.ljust(_RECORD_HEADER.size, b"\0"))
    if not length.endswith(bytes(4)) or stated >> 20 == 0:  # small tokens, or a length of over 4 GiB
        return False
    crc = 0xFFFFFFFF
    for byte in length:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return bool(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF == stated)


def format_of(head: bytes) -> str | None:
    """The format of the file that starts so: its name in `format=`, where tiercache reads it."""
    name = next((name for name, magic in _MAGICS.items() if magic.match(head)), None)
    return name or ("tfrecord" if _is_tfrecord(head) else None)


def codec_of(head: bytes) -> str | None:
    """The compression of the file that starts so. gzip's magic is only three bytes, so its stream must inflate too."""
    if (codec := compression.by_magic(head)) == "gzip":
        try:
            compression.inflate_start(head, 1)
        except compression.CompressionError:
            return None
    return codec
