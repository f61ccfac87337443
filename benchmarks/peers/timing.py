"""Times one epoch, or projects it from its start."""

import time
from typing import NamedTuple

from benchmarks.peers.job import marks


class Epoch(NamedTuple):
    seconds: float  # from the start to the last batch taken
    samples: int
    marks: list[int]
    pace: float | None  # samples a second when it was cut short; None for a whole epoch


def pace(rounds):
    """Samples a second over these (time, samples so far), or over their later half if that is higher.

    A loader that downloads ahead gets faster as it goes, and should have the benefit.
    """
    last_at, last = rounds[-1]
    return max((last - count) / (last_at - at) for at, count in (rounds[0], rounds[(len(rounds) - 1) // 2]))


def run(job, loader, started, total, *, cut_seconds=None, batches=None, every=False):
    """Takes an epoch, or so many `batches`, or stops `cut_seconds` after each worker has delivered one.

    Workers deliver in bursts, so a cut falls only after a round of one batch from each.
    """
    samples, seen, rounds, at = 0, [], [], started
    for number, batch in enumerate(loader, 1):
        at = time.perf_counter()
        samples += len(batch)
        seen += marks(job, batch, every)
        if number == batches:
            break
        if cut_seconds and number % (job.workers or 1) == 0:
            rounds.append((at, samples))
            if at - rounds[0][0] > cut_seconds and samples < 0.8 * total:
                return Epoch(at - started, samples, seen, pace(rounds))
    return Epoch(at - started, samples, seen, None)
