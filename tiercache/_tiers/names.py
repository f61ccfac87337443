"""The URLs of the objects in a segment. No I/O.

Lookups know an object only by its digest. So that the cache can also say what it holds, and erase by URL, each
segment has a list of names, which goes when the segment does. An object's *id* is the first half of its digest.
It stands for one version, and the blocks and pixels that are derived from that version share it.
"""

import numpy as np
from numpy.typing import NDArray

from tiercache._base.ranges import Ints, ints
from tiercache._base.urls import without_query
from tiercache._tiers.extents import Keys

Ids = NDArray[np.uint64]


def ids_of(keys: Keys) -> Ids:
    return np.ascontiguousarray(keys).view(np.uint64)[::3]


def encode(object_id: int, size_bytes: int, url: str) -> bytes:
    """Return one entry of a list of names. Entries are joined end to end."""
    name = without_query(url).replace("\0", " ").encode(errors="surrogateescape")
    return b"%x %d %b\0" % (object_id, size_bytes, name)


def decode(entries: bytes) -> tuple[Ids, Ints, list[str]]:
    """Return the ids, the sizes and the URLs in a list of names."""
    rows = [entry.split(" ", 2) for entry in entries.decode(errors="surrogateescape").split("\0")[:-1]]
    ids = np.array([int(row[0], 16) for row in rows], np.uint64)
    return ids, ints([int(row[1]) for row in rows]), [row[2] for row in rows]


def without(entries: bytes, ids: Ids) -> bytes:
    """Return the entries of all objects but these, whose ids are sorted."""
    is_gone = among(decode(entries)[0], ids).tolist()
    return b"".join(entry + b"\0" for entry, gone in zip(entries.split(b"\0"), is_gone, strict=False) if not gone)


def among(values: NDArray[np.integer], ordered: NDArray[np.integer]) -> NDArray[np.bool_]:
    """Do what `np.isin` does, for a second array that is sorted already."""
    if not len(ordered):
        return np.zeros(len(values), bool)
    found: NDArray[np.bool_] = ordered.take(ordered.searchsorted(values), mode="clip") == values
    return found
