"""Sizes and durations as people write them."""

import re
from decimal import Decimal

from tiercache.errors import ConfigError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZES = {"b": 1} | {
    f"{letter}{suffix}": base**power
    for power, letter in enumerate("kmgtp", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_DURATIONS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)\s*", re.IGNORECASE)


def _parse(text: str, units: dict[str, int], advice: str) -> Decimal:
    match = _QUANTITY.fullmatch(text)
    if match and match[2].lower() in units:
        return Decimal(match[1]) * units[match[2].lower()]
    if match and not match[2] and not Decimal(match[1]):
        return Decimal(0)
    raise ConfigError(f"{text!r} {advice}")


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `8GiB` or `500MB`. Only zero may go without a unit."""
    return int(_parse(text, _SIZES, "is not a size with a unit: write 8GiB, 500MB or 500000B"))


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `30m`, `12h` or `7d`."""
    return float(_parse(text, _DURATIONS, "is not a duration with a unit: write 90s, 30m, 12h or 7d"))


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size_bytes) < 1024 or unit == "TiB":
            break
        size_bytes /= 1024
    return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"


def format_usd(dollars: float) -> str:
    """Format dollars with two decimals, or with six for an amount under a dollar."""
    dollars = round(dollars, 6) + 0.0
    digits = 2 if abs(dollars) >= 1 or not dollars else 6
    return f"{'-' if dollars < 0 else ''}${abs(dollars):,.{digits}f}"
