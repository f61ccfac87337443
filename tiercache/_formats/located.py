"""Where samples are stored: the reads that a format asks for, and the function that carries them out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tiercache._base.ranges import Ints, Ranges
from tiercache._client.sinks import Sink
from tiercache._client.wanted import Table, Wanted
from tiercache._formats.blocks import Blocks

Read = Callable[[Wanted, Sink], object]


@dataclass(slots=True)
class BlockReads:
    """Reads of the derived blocks in `index`. Each has the tag of the located range at its anchor.

    `wanted` and `anchors` leave out the blocks that this process keeps itself. `every_block` and `every_anchor` do not.
    """

    wanted: Wanted
    anchors: Ints
    size_bytes: int
    index: Blocks
    every_block: Ints
    every_anchor: Ints


@dataclass(slots=True)
class Located:
    """Reads, each tagged with its sample's position in the request, and the run of each where asked.

    Where samples are in derived blocks, the reads are of those blocks' sources, and a plan announces `blocks`.
    """

    wanted: Wanted
    runs: Ranges | None = None
    blocks: BlockReads | None = None

    def reads(self) -> list[tuple[int, str, int, int | None]]:
        """Return each read's position, URL, offset and length, which is None for all the rest."""
        of, ranges = self.wanted.of, self.wanted.ranges
        names = of.objects.urls if isinstance(of, Table) else of
        reads = np.column_stack([ranges.tags, ranges.rows, ranges.offsets, ranges.lengths]).tolist()
        return [(at, str(names[row]), offset, None if length < 0 else length) for at, row, offset, length in reads]
