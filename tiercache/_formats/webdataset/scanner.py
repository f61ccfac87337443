"""Scanning tar shards, and counting the samples at the start of one."""

import contextlib
from collections import Counter
from collections.abc import Generator, Sequence

from tiercache._base.arrayfile import Arrays
from tiercache._client.client import Client
from tiercache._client.wanted import Table
from tiercache._formats.reading.scanning import Method, ReadAt, Scanning, reader_of
from tiercache._formats.webdataset import padding, tar
from tiercache._formats.webdataset.shard_index import Sample, ShardIndex, consecutive


def _count(runs: list[Sample]) -> int:
    """How many samples some runs of members stand for. Where members lie apart, the commonest field tells."""
    if len({key for key, _ in runs}) == len(runs):
        return len(runs)
    return max(Counter(field for _, fields in runs for field in fields).values())


class TarMethod(Method):
    name = "tar 4"
    remedy = Method.remedy + ", or give samples_per_shard"

    def scan(self, read: ReadAt, size: int) -> Arrays:
        found: list[tar.Padding] = []
        index = ShardIndex.of_shard(tar.members(read, size, on_padding=found.append))
        return {**index.store(), **(padding.checked(found[0], index) if found else {})}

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
        for key, fields in consecutive(tar.members(read, size)):
            runs.append((key, fields))
            end = max(offset + length for offset, length in fields.values())
            if end >= least_bytes and len(runs) >= least_samples:
                return _count(runs), -(-end // tar.BLOCK) * tar.BLOCK
        return _count(runs), size


class Scanner(Scanning):
    """Scans tar shards. `inflated` has the `Scan.inflated_bytes` of each row whose index it has given."""

    def __init__(self, client: Client, table: Table) -> None:
        super().__init__(client, table, TarMethod())
        self.inflated: dict[int, int] = {}
        self._paddings = padding.Paddings()

    def indexes(self, rows: Sequence[int], announces: bool = False) -> Generator[tuple[int, ShardIndex | str]]:
        with contextlib.closing(self.results(rows, announces)) as results:
            for row, result in results:
                if isinstance(result, str):
                    yield row, result
                else:
                    self.inflated[row] = result.inflated_bytes
                    self._paddings.add(self._objects[row], result.inflated_bytes, result.arrays)
                    yield row, ShardIndex.load(result.arrays)
        self._paddings.warn_if_doubtful()
