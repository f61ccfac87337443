"""Scanning tar shards, and counting the samples at the start of one."""

import contextlib
import logging
from collections import Counter
from collections.abc import Generator, Sequence

import numpy as np

from tiercache._base.arrayfile import Arrays
from tiercache._base.objects import ObjectTable
from tiercache._base.strings import Strings
from tiercache._client.client import Client
from tiercache._client.wanted import Table
from tiercache._formats.reading.scanning import Method, ReadAt, ScanError, Scanning, reader_of
from tiercache._formats.webdataset import tar
from tiercache._formats.webdataset.shard_index import Sample, ShardIndex, consecutive

log = logging.getLogger("tiercache")


def _count(runs: list[Sample]) -> int:
    """How many samples some runs of members stand for. Where members lie apart, the commonest field tells."""
    if len({key for key, _ in runs}) == len(runs):
        return len(runs)
    return max(Counter(field for _, fields in runs for field in fields).values())


class TarMethod(Method):
    name = "tar 3"
    remedy = Method.remedy + ", or give samples_per_shard"

    def scan(self, read: ReadAt, size: int) -> Arrays:
        doubts: list[str] = []
        try:
            index = ShardIndex.of_shard(tar.members(read, size, doubt=doubts.append))
        except tar.TarError as error:
            raise ScanError(str(error)) from None
        counts = np.diff(index.firsts)
        if doubts and len(counts) > 2 and counts[-1] < counts[:-1].min():
            raise ScanError(f"it is damaged: {doubts[0]}, and its last sample lacks a member")
        return index.store() | Strings.of(doubts).store("doubts")

    def is_packed(self, head: bytes) -> bool:
        return super().is_packed(head) and head[257:262] != b"ustar"  # a member's name may look like any magic

    def count(self, head: bytes) -> tuple[int, int]:
        runs, end = [], 0
        with contextlib.suppress(tar.TarError):
            for key, fields in consecutive(tar.members(reader_of(head), len(head))):
                runs.append((key, fields))
                end = max(end, *(offset + size for offset, size in fields.values()))
        return _count(runs), -(-end // tar.BLOCK) * tar.BLOCK

    def count_by_headers(self, read: ReadAt, size: int, least_bytes: int, least_samples: int) -> tuple[int, int]:
        runs = []
        try:
            for key, fields in consecutive(tar.members(read, size)):
                runs.append((key, fields))
                end = max(offset + length for offset, length in fields.values())
                if end >= least_bytes and len(runs) >= least_samples:
                    return _count(runs), -(-end // tar.BLOCK) * tar.BLOCK
        except tar.TarError as error:
            raise ScanError(str(error)) from None
        return _count(runs), size


class Scanner(Scanning):
    """Scans tar shards. `inflated` has the `Scan.inflated_bytes` of each row whose index it has given."""

    def __init__(self, client: Client, table: Table, objects: ObjectTable) -> None:
        super().__init__(client, table, objects, TarMethod())
        self.inflated: dict[int, int] = {}
        self._has_warned = False

    def indexes(self, rows: Sequence[int], announces: bool = False) -> Generator[tuple[int, ShardIndex | str]]:
        with contextlib.closing(self.results(rows, announces)) as results:
            for row, result in results:
                if isinstance(result, str):
                    yield row, result
                else:
                    self.inflated[row] = result.inflated_bytes
                    if not self._has_warned and (doubts := list(Strings.load(result.arrays, "doubts"))):
                        self._has_warned = True
                        log.warning(
                            "tiercache: in %s, %s. They are read as the padding of `tar -b`. If these shards were "
                            "packed without that option, the zeros have taken the place of members",
                            *(self._objects.urls[row], doubts[0]),
                        )
                    yield row, ShardIndex.load(result.arrays)
