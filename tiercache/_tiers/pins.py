"""What the disk tier remembers of its datasets across restarts.

`pins.json` has the time until which each pinned dataset is kept. `datasets.json` has each dataset's size, its last
use, and how long its warmed data still waits for a job.
"""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tiercache._tiers.tenants import Tenant, Tenants

_PINS, _DATASETS = "pins.json", "datasets.json"


class _Dataset(msgspec.Struct):
    size_bytes: int
    used_at: float
    waits_until: float
    unread_bytes: int


def save(tenants: Tenants, cached: Iterable[Tenant], directory: Path) -> None:
    """Save every pin, and the facts of the `cached` datasets."""
    pins = {tenant.name: tenant.pinned_until for tenant in tenants.kept if tenant.pinned_until > time.time()}
    datasets = {
        tenant.name: _Dataset(tenant.known_bytes, tenant.used_at, tenant.waits_until, tenant.unread_bytes)
        for tenant in {*cached, *tenants.kept}
    }
    for name, value in ((_PINS, pins), (_DATASETS, datasets)):
        with contextlib.suppress(OSError):
            partial = (directory / name).with_suffix(".partial")
            partial.write_bytes(msgspec.json.encode(value))
            partial.replace(directory / name)


def load(tenants: Tenants, directory: Path) -> None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        for name, until in msgspec.json.decode((directory / _PINS).read_bytes(), type=dict[str, float]).items():
            tenants.pin(tenants.named(name), until)
    with contextlib.suppress(OSError, msgspec.DecodeError):
        for name, saved in msgspec.json.decode((directory / _DATASETS).read_bytes(), type=dict[str, _Dataset]).items():
            tenant = tenants.named(name)
            tenant.saved_size_bytes, tenant.saved_used_at = saved.size_bytes, saved.used_at
            if saved.waits_until:
                tenants.wait_for_job(tenant, saved.waits_until, saved.unread_bytes)
