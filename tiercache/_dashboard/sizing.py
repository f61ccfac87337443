"""A model of the hit rate that other cache sizes would give. No I/O."""

from collections.abc import Sequence


def hit_curve(datasets: Sequence[tuple[int, int]]) -> list[tuple[int, float]]:
    """The corners of the hit rate against the cache's size, for datasets given as their size and the bytes read.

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
