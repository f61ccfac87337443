"""Telling the padding of `tar -b` from members that were zeroed, by a shard's samples and by the other shards.

A blocking factor pads all of a dataset's shards to multiples of one record, while damage strikes few of them.
"""

import logging
import math

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.objects import ObjectInfo
from tiercache._base.ranges import ints
from tiercache._base.strings import Strings
from tiercache._base.urls import without_query
from tiercache._formats.webdataset.shard_index import ShardIndex
from tiercache._formats.webdataset.tar import Padding, TarError

log = logging.getLogger("tiercache")

_SIZES_THAT_CONFIRM = 6


def checked(padding: Padding, index: ShardIndex) -> Arrays:
    """Return the arrays that keep the padding with a shard's index, or raise if it begins inside a sample."""
    counts = np.diff(index.firsts)
    if padding.is_suspect and len(counts) > 2 and counts[-1] < counts[:-1].min():
        (_, last), (_, before) = index.sample(len(index) - 1), index.sample(len(index) - 2)
        if last.keys() < before.keys():
            raise TarError(f"it is damaged: {padding.text}, and its last sample lacks a member")
    return {"padding": ints([padding.size_bytes, padding.is_suspect]), **Strings.of([padding.text]).store("zeros")}


class Paddings:
    """The sizes and the paddings of the shards that have been scanned. It warns at most once."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._paddings: dict[str, Padding] = {}
        self._record_bytes = 0
        self._has_warned = self._has_news = False

    def add(self, shard: ObjectInfo, inflated_bytes: int, arrays: Arrays) -> None:
        self._sizes[shard.url] = size_bytes = shard.size if inflated_bytes < 0 else inflated_bytes
        record_bytes = math.gcd(self._record_bytes, size_bytes)
        self._has_news |= record_bytes != self._record_bytes or "padding" in arrays
        self._record_bytes = record_bytes
        if "padding" in arrays:
            padding_bytes, is_suspect = arrays["padding"].tolist()
            self._paddings[shard.url] = Padding(Strings.load(arrays, "zeros")[0], padding_bytes, bool(is_suspect))

    def warn_if_doubtful(self) -> None:
        """Name a padding that no common record explains, or a suspect one that the other shards do not confirm."""
        if self._has_warned or not self._has_news:
            return
        self._has_news = False
        is_common = len(self._paddings) > max(1, len(self._sizes) / 2)
        is_confirmed = is_common or len(set(self._sizes.values())) >= _SIZES_THAT_CONFIRM
        for url, padding in self._paddings.items():
            if padding.size_bytes >= self._record_bytes or (padding.is_suspect and not is_confirmed):
                self._has_warned = True
                log.warning(
                    "tiercache: in %s, %s. They are read as the padding of `tar -b`. If this shard was packed "
                    "without that option, the zeros have taken the place of members",
                    *(without_query(url), padding.text),
                )
                return
