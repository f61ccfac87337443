"""Pins on disk: a JSON object of dataset names, and the times until which they are kept."""

import contextlib
import time
from pathlib import Path

import msgspec

from tiercache._tiers.tenants import Tenants

_FILE = "pins.json"


def save(tenants: Tenants, directory: Path) -> None:
    live = {tenant.name: tenant.pinned_until for tenant in tenants.all if tenant.pinned_until > time.time()}
    with contextlib.suppress(OSError):
        partial = (directory / _FILE).with_suffix(".partial")
        partial.write_bytes(msgspec.json.encode(live))
        partial.replace(directory / _FILE)


def load(tenants: Tenants, directory: Path) -> None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        for name, until in msgspec.json.decode((directory / _FILE).read_bytes(), type=dict[str, float]).items():
            tenants.named(name).pinned_until = until
