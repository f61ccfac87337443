"""What clients say of their own work, kept for the dashboard."""

from collections.abc import Mapping


class Activity:
    def __init__(self) -> None:
        self.waits: dict[str, dict[str, float]] = {}
        self.warming: dict[str, tuple[int, int]] = {}

    def note_waits(self, job: str, seconds: float, waits: Mapping[str, float]) -> None:
        """One of the job's loaders ran for `seconds` more, and its consumer waited so long for each cause."""
        totals = self.waits.setdefault(job, {})
        for name, value in {**waits, "all": seconds}.items():
            totals[name] = totals.get(name, 0.0) + value

    def note_warming(self, dataset: str, done_bytes: int, total_bytes: int) -> None:
        self.warming[dataset] = done_bytes, total_bytes
