"""Tables that keep only their latest entries."""

from collections import OrderedDict
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def put_last(table: OrderedDict[K, V], key: K, value: V, limit: int) -> V:
    """Make this the newest entry, drop the oldest if there are then over `limit`, and return `value`."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)
    return value
