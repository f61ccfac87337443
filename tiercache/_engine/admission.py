"""Which runs a plan fetches whole, when the tiers have room for only a part of its shuffle window.

A run is fetched whole if there is room to hold it until its window ends, and otherwise sample by sample. So the
requests grow in proportion to the room that is missing, and no byte is fetched twice.
"""

import numpy as np

from tiercache._base.ranges import Flags, Ranges
from tiercache._tiers.tenants import Tenant


class RunAdmission:
    """Decides once for each run whether to fetch it whole. Fetching it later would repeat samples already read."""

    def __init__(self) -> None:
        self._decided: dict[tuple[int, int, int], tuple[bool, int]] = {}

    def admits(self, tenant: Tenant, runs: Ranges, room_bytes: int) -> Flags:
        """Say for each run whether it is fetched whole. Runs may repeat, and are tagged with their last step."""
        admitted = []
        columns = (runs.rows, runs.offsets, runs.lengths, runs.tags)
        for row, offset, length, until in zip(*(column.tolist() for column in columns), strict=True):
            if (run := (tenant.id, row, offset)) not in self._decided:
                self._decided[run] = length <= room_bytes, until
                room_bytes -= length * (length <= room_bytes)
            admitted.append(self._decided[run][0])
        return np.array(admitted, bool)

    def passed(self, step: int) -> None:
        """Forget the runs that were finished by this step."""
        self._decided = {run: decision for run, decision in self._decided.items() if decision[1] > step}
