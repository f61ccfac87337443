"""Memory over a long run."""

import os
import time

from benchmarks.harness import IMAGES, Row, memory_bytes
from tiercache_adapters.torch import Loader

_MINUTES = 30


def soak(bench):
    """Two thirds of the data fit, so that every epoch fetches, evicts, and reads both tiers."""
    third = f"{bench.image_bytes // 3}B"
    with (
        bench.node(ram_limit=third, disk_limit=third) as node,
        Loader(node.dataset(IMAGES), 64, shuffle=True) as loader,
    ):
        pids, deadline, peaks = (node.status()["pid"], os.getpid()), time.monotonic() + 60 * _MINUTES, []
        while time.monotonic() < deadline:
            sizes = []
            for _ in loader:
                time.sleep(0.1)
                sizes.append([memory_bytes(pid, "VmRSS") for pid in pids])
            peaks.append([max(column) for column in zip(*sizes, strict=True)])
    daemon, trainer = (max(column[1:]) / column[0] - 1 for column in zip(*peaks, strict=True))
    yield Row(
        f"{_MINUTES} minutes of epochs ({len(peaks)}), two thirds cached",
        "peak memory within 5% of the first epoch's",
        f"daemon {daemon:+.1%}, trainer {trainer:+.1%}",
        max(daemon, trainer) <= 0.05,
    )


CASES = (soak,)
