"""The orders in which stores other than Amazon's list keys, each as a sort key."""

import hashlib
from collections.abc import Callable
from typing import Any


def _digest(text: str) -> bytes:
    return hashlib.md5(text.encode(), usedforsecurity=False).digest()


ORDERS: dict[str, Callable[[str], Any]] = {
    # A key comes after the keys that it is a prefix of.
    "r2": lambda key: key + "\U0010ffff",
    # Each part of a path is encrypted, and the ciphertexts are sorted.
    "storj": lambda key: [_digest(part) for part in key.split("/")],
    # S3 Express One Zone's directory buckets.
    "none": _digest,
    # Byte order on the first pages, and then the keys that end in 7, as if from a second index.
    "late": lambda key: (key.endswith("7"), key),
}
