"""A shard's table: u32 N, then N + 1 u32 offsets. A description in JSON may lie between it and the items. No I/O."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, starts_of
from tiercache._base.units import GIB, MIB

MAX_SHARD_BYTES = 4 * GIB - 1
Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_SHARD_BYTES)]
_MAX_DESCRIPTION_BYTES = 16 * MIB


class ShardError(Exception):
    """A shard is damaged, or is not as its index says. The text reads on from its URL."""


def table_bytes(items: int) -> int:
    return 8 + 4 * items


def offsets_of(head: bytes, items: int, size: int | None) -> NDArray[np.uint32]:
    """The checked table at the start of `head`. The last item must end at `size`, where that is known."""
    if len(head) >= 4 and (count := int.from_bytes(head[:4], "little")) != items:
        raise ShardError(f"says at byte 0 that it has {count} items, but its index.json says {items}")
    if len(head) < table_bytes(items):
        raise ShardError(f"ends at byte {len(head)}, within its table of {items} items")
    offsets = np.frombuffer(head, "<u4", items + 1, 4)
    if not 0 <= int(offsets[0]) - table_bytes(items) <= _MAX_DESCRIPTION_BYTES:
        raise ShardError(f"has a damaged table: at byte 4 it says that its items start at {offsets[0]}")
    if len(falls := np.flatnonzero(offsets[1:] < offsets[:-1])):
        raise ShardError(f"has a damaged table: its offsets fall at byte {8 + 4 * falls[0]}")
    if size is not None and offsets[-1] != size:
        raise ShardError(f"ends at byte {size}, but its table says that its last item ends at {offsets[-1]}")
    return offsets


def shard_of(lengths: Ints, parts: Sequence[bytes], description: bytes = b"") -> bytes:
    """A shard of items this long, whose bytes are `parts` laid end to end."""
    offsets = starts_of(lengths) + table_bytes(len(lengths)) + len(description)
    if offsets[-1] > MAX_SHARD_BYTES:
        raise ShardError(f"unpacks to {offsets[-1]} bytes, over the limit of 4 GiB")
    return b"".join([np.append(len(lengths), offsets).astype("<u4").tobytes(), description, *parts])
