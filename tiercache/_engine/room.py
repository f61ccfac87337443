"""Taking room in both tiers for the bytes that are about to be fetched, and holding it for a plan. No I/O."""

from collections.abc import Iterable, Sequence

from tiercache._base.ranges import Ints
from tiercache._engine.reasons import Reason
from tiercache._tiers.disk import DiskTier
from tiercache._tiers.eviction import Precedence
from tiercache._tiers.pool import Holds, Space
from tiercache._tiers.ram import RamTier
from tiercache._tiers.tenants import Tenant

_ADMITTED_AT_ONCE = 512


def take_room(
    ram: RamTier, disk: DiskTier | None, tenant: Tenant, lengths: Ints, until: Ints, reason: Reason, is_copy: bool
) -> list[tuple[list[Space], Sequence[Space]]]:
    """Return the spaces in RAM and on disk for as many of `lengths` as find room in RAM.

    A copy of what a peer owns takes only spare room on disk, unless a plan needs it to wait there.
    """
    is_spare = is_copy and reason.disk_precedence is Precedence.KEEP
    disk_precedence = Precedence.SPARE if is_spare else reason.disk_precedence
    rooms = list[tuple[list[Space], Sequence[Space]]]()
    while (at := len(rooms)) < len(lengths):
        length = int(lengths[at])
        on_disk = disk.append(tenant, length, disk_precedence, copy=is_copy) if disk else None
        if on_disk is None:
            disk = None  # asking again would cost another search for victims
        precedence = reason.ram_precedence if on_disk is None else max(reason.ram_precedence, Precedence.STAGE)
        if (in_ram := ram.append(tenant, length, precedence, is_copy or bool(on_disk), False)) is None:
            if disk and on_disk:
                disk.pool.give_back(on_disk)
            break
        rooms.append((in_ram, on_disk or ()))
        hold(reason.ram_holds, in_ram, int(until[at]))
        hold(reason.disk_holds, on_disk or (), int(until[at]))
        # Those that fit in the same segments evict nothing, so they are admitted together.
        if not len(more := lengths[at + 1 : at + _ADMITTED_AT_ONCE]):
            break
        more = more[: len(addresses := ram.pool.fitting_behind(in_ram[-1], more))]
        if disk and on_disk:
            more = more[: len(disk_addresses := disk.pool.fitting_behind(on_disk[-1], more))]
        if count := len(more):
            more_on_disk: Iterable[Sequence[Space]] = [()] * count
            if disk and on_disk:
                more_on_disk = disk.pool.append_behind(on_disk[-1], disk_addresses, more)
            rooms += zip(ram.pool.append_behind(in_ram[-1], addresses[:count], more), more_on_disk, strict=True)
            latest = int(until[at + 1 : at + 1 + count].max())
            hold(reason.ram_holds, in_ram[-1:], latest)
            hold(reason.disk_holds, (on_disk or [])[-1:], latest)
    return rooms


def hold(holds: Holds | None, spaces: Sequence[Space], until: int) -> None:
    if holds is not None:
        for space in spaces:
            holds.until[space.slot] = max(until, holds.until[space.slot])
