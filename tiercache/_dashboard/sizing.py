"""The hit rate that other cache sizes would give, and the size that is enough. No I/O."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tiercache._base.rules import transit_bytes
from tiercache._engine.engine import Engine

_ACTIVE_SECONDS = 3600


def hit_curve(datasets: Sequence[tuple[int, int]]) -> list[tuple[int, float]]:
    """Return the corners of the hit rate against the cache's size, for datasets given as their size and the bytes read.

    A dataset keeps what it has, so from its second epoch it hits the share of itself that is cached.
    Datasets get equal room, and what a small one cannot use goes to the others. The curve is
    straight between the sizes at which one more of them fits.
    """
    read_bytes = sum(read for _, read in datasets)
    return [
        (
            sum(min(size, room) for size, _ in datasets),
            sum(read * min(1.0, room / size) for size, read in datasets) / read_bytes,
        )
        for room in (sorted({0, *(size for size, _ in datasets)}) if datasets else [])
    ]


def size_advice(engine: Engine, now: float) -> dict[str, Any] | None:
    """The advice for the datasets that are kept or were used lately, with the hit rate against that one limit."""
    tiers = engine.tiers
    active = [
        tenant
        for tenant in tiers.tenants.all
        if tenant.known_bytes and (now - tenant.seen_at < _ACTIVE_SECONDS or tenant in tiers.tenants.kept)
    ]
    needs = engine.datasets.needs(sorted(active, key=lambda tenant: -tenant.known_bytes))
    sizes = {tenant: int(need.stored_bytes + need.derived_bytes) for tenant, need in needs.items()}
    if not (corners := hit_curve([(size, tenant.clock or size) for tenant, size in sizes.items() if size])):
        return None
    advice, ram_bytes = engine.advise(list(needs.values())), tiers.ram.limit_bytes
    present_bytes = tiers.disk.limit_bytes if tiers.disk else ram_bytes
    limits, rates = np.array(corners, float).T
    limits *= advice.limit_bytes / limits[-1]
    fits_in_ram = ram_bytes >= engine.advise(list(needs.values()), "ram").limit_bytes
    if tiers.disk:  # RAM adds what is not needed for data in transit, but only one tier that holds it all is enough
        kept_bytes = max(0, ram_bytes - transit_bytes(ram_bytes, present_bytes, fits=False))
        shifted = np.interp(limits + kept_bytes * (1 - limits / limits[-1]), limits, rates)
        rates = np.ones_like(rates) if fits_in_ram else np.where(limits < limits[-1], np.minimum(shifted, 0.99), 1.0)
    return {
        "curve": np.stack([limits, rates], axis=1).tolist(),
        "datasets": len(active),
        "setting": advice.setting,
        "value": advice.value,
        "present_bytes": present_bytes,
        "hit_rate": float(np.interp(present_bytes, limits, rates)),
        "is_enough": fits_in_ram or present_bytes >= advice.limit_bytes,
    }
