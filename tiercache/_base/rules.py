"""The constants and formulas that decide what is fetched. The engine and the cost estimates share them."""

from tiercache._base.units import GIB, KIB, MIB

MAX_GET_BYTES = 8 * MIB
# Among peers, each block of this size has one owner. All nodes must agree on it.
PEER_BLOCK_BYTES = 4 * MIB
# Wide enough for the tar headers between two samples, and too narrow for a sample that is not wanted.
TIGHT_GAP_BYTES = 3 * KIB
# Smaller samples cost too much to read from disk singly.
SMALL_READ_BYTES = 32 * KIB
# A scan reads as fast as the store allows, so it stages this much from its start.
SCAN_AHEAD_BYTES = 256 * MIB
# Whole runs are fetched where a shuffle window takes at most this much of a tier.
WINDOW_SHARE = 0.8
# In less room some runs still are, if an epoch has this many windows. With fewer, keeping data for the next saves more.
MIN_WINDOWS = 4
# Derived blocks are held in at most this much of a tier. The rest is for the source bytes of the next ones.
HELD_SHARE = 0.75
# Low-priority entries up to this size in all are handed over in a file that the client reuses, and the daemon copies.
REUSED_FILE_BYTES = 16 * MIB
# Ranges of a derived block lie below this offset, and its end mark above.
BLOCK_SPAN_BYTES = 1 << 41
# This is past the end of any derived block. A plan puts a read here until its offset in the block is known.
UNKNOWN_OFFSET = BLOCK_SPAN_BYTES // 2


def transit_bytes(ram_bytes: int, disk_bytes: int, fits: bool) -> int:
    """Return how much RAM a dataset may use to stage prefetched data that will not stay cached.

    That room could have held data for the next epoch, so a dataset that is larger than the cache gets little.
    """
    return min(GIB, ram_bytes // 2, ram_bytes if fits else (ram_bytes + disk_bytes) // 16)


def whole_run_share(window_bytes: int, epoch_bytes: float, ram_bytes: int, disk_bytes: int) -> float:
    """Estimate the share of a dataset's runs that a plan fetches whole. The others take a request for each sample."""
    tier_bytes = max(ram_bytes, disk_bytes)
    if epoch_bytes <= tier_bytes or window_bytes <= tier_bytes * WINDOW_SHARE:
        return 1.0
    if epoch_bytes < MIN_WINDOWS * window_bytes:
        return 0.0
    room_bytes = ram_bytes + disk_bytes - 2 * transit_bytes(ram_bytes, disk_bytes, fits=False)
    return min(1.0, room_bytes / (window_bytes * 9 / 8))  # an eighth of the lanes are starting their next window


FROZEN_SECONDS = 6.0
"""A client beats once a second while others may be waiting for its work. After this much silence, they go on."""
