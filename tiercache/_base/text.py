"""Reading text files that people wrote, whatever editor saved them."""

import codecs
from pathlib import Path

from tiercache.errors import ConfigError


def decode_text(raw: bytes, name: str) -> str:
    """UTF-8, or UTF-16 with a byte order mark; every kind of line ending becomes a newline."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
