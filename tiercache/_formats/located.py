"""Where samples are stored: the reads that a format asks for, and the function that carries them out."""

from collections.abc import Callable
from dataclasses import dataclass

from tiercache._base.objects import ObjectTable
from tiercache._base.ranges import Ints, Ranges
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Table, Wanted

Read = Callable[[Wanted, Sink], object]


@dataclass(slots=True)
class BlockReads:
    """Reads of derived blocks. Each has the tag of the located range at its anchor."""

    wanted: Wanted
    anchors: Ints
    size_bytes: int


@dataclass(slots=True)
class Located:
    """Reads, each tagged with its sample's position in the request, and the run of each where asked.

    Where samples are in derived blocks, the reads are of those blocks' sources, and a plan announces `blocks`.
    """

    wanted: Wanted
    runs: Ranges | None = None
    blocks: BlockReads | None = None

    def reads(self) -> list[tuple[int, str, int, int | None]]:
        """Each read's position, URL, offset and length, which is None for all the rest."""
        of, ranges = self.wanted.of, self.wanted.ranges
        names = ObjectTable.load(of.file.arrays).urls if isinstance(of, Table) else of
        columns = zip(
            *(part.tolist() for part in (ranges.tags, ranges.rows, ranges.offsets, ranges.lengths)),
            strict=True,
        )
        return [(at, str(names[row]), offset, None if length < 0 else length) for at, row, offset, length in columns]
