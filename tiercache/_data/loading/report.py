"""What a pass over a loader read, cost and waited for."""

import time
from dataclasses import dataclass, field

from tiercache._base.units import format_size, format_usd
from tiercache._cost.usage import Usage
from tiercache._data.loading.pump import Delivery

_NEGLIGIBLE_SHARE = 0.05
_ADVICE = {
    "store": "warm the data with `tiercache warm`, or raise TIERCACHE_DISK_LIMIT until it fits",
    "disk": "raise TIERCACHE_RAM_LIMIT, or put TIERCACHE_DIR on a faster disk",
    "decode": "give the job more cores, use the built-in decoders, or make the transform lighter",
    "copy": "the data comes as fast as memory moves it; read fewer fields, or keep batches as uint8",
    "none": "the loader keeps up",
}


@dataclass
class Tally:
    """One pass, as its consumer saw it."""

    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    batches: int = 0
    samples: int = 0
    skipped: int = 0
    waits: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("store", "disk", "decode", "copy"), 0.0))

    def note(self, delivery: Delivery, asked_at: float, now: float) -> float:
        """Share a wait among the stages that the batch was in meanwhile. Returns decoding's part."""
        read_at = min(now, max(asked_at, delivery.read_at))
        decoded_at = min(now, max(read_at, delivery.decoded_at))
        store = (read_at - asked_at) * min(1.0, delivery.store_share)
        disk = min((read_at - asked_at) * delivery.disk_share, read_at - asked_at - store)
        decode = decoded_at - read_at
        store += decode * delivery.store_share_of_decoding
        decode -= decode * delivery.store_share_of_decoding
        for cause, seconds in zip(
            self.waits, (store, disk, decode, now - asked_at - store - disk - decode), strict=True
        ):
            self.waits[cause] += max(0.0, seconds)
        self.seconds = now - self.started_at
        self.batches += 1
        self.samples += delivery.samples - len(delivery.skipped)
        self.skipped += len(delivery.skipped)
        return decoded_at - read_at


class Report(dict[str, float]):
    """A flat dict of numbers, ready for an experiment tracker, that prints as a summary."""

    @property
    def bottleneck(self) -> str:
        """What the consumer waited for most: "store", "disk", "decode" or "copy"; or "none"."""
        if self["wait_share"] < _NEGLIGIBLE_SHARE:
            return "none"
        return max(("store", "disk", "decode", "copy"), key=lambda cause: self[f"wait_{cause}_seconds"])

    @property
    def advice(self) -> str:
        return _ADVICE[self.bottleneck]

    def __str__(self) -> str:
        waits = ", ".join(
            f"{cause} {self[f'wait_{cause}_seconds']:.2f} s" for cause in ("store", "disk", "decode", "copy")
        )
        skipped = f", {self['skipped']:,} skipped" if self["skipped"] else ""
        return (
            f"epoch {self['epoch']}: {self['samples']:,} samples in {self['seconds']:.2f} s{skipped}\n"
            f"  hit rate    {self['hit_rate']:.0%} (RAM {self['ram_hit_rate']:.0%}, disk {self['disk_hit_rate']:.0%})\n"
            f"  waiting     {self['wait_seconds']:.2f} s, {self['wait_share']:.0%} of the time ({waits})\n"
            f"  requests    {self['requests']:,}, for {format_size(self['fetched_bytes'])}\n"
            f"  cost        {format_usd(self['cost_usd'])}, saved {format_usd(self['saved_usd'])}\n"
            f"  bottleneck  {self.bottleneck}: {self.advice}"
        )


def report_of(epoch: int, tally: Tally, usage: Usage, lookahead_bytes: int, threads: int) -> Report:
    served_bytes = usage.ram_bytes + usage.disk_bytes + usage.origin_bytes
    wait_seconds = sum(tally.waits.values())
    return Report(
        epoch=epoch,
        batches=tally.batches,
        samples=tally.samples,
        skipped=tally.skipped,
        seconds=tally.seconds,
        hit_rate=(usage.ram_bytes + usage.disk_bytes) / max(1, served_bytes),
        ram_hit_rate=usage.ram_bytes / max(1, served_bytes),
        disk_hit_rate=usage.disk_bytes / max(1, served_bytes),
        served_bytes=served_bytes,
        wait_seconds=wait_seconds,
        wait_share=wait_seconds / tally.seconds if tally.seconds else 0.0,
        **{f"wait_{cause}_seconds": seconds for cause, seconds in tally.waits.items()},
        requests=usage.get + usage.head + usage.list,
        fetched_bytes=usage.bytes,
        cost_usd=usage.cost_usd,
        saved_usd=usage.baseline_usd - usage.cost_usd,
        lookahead_bytes=lookahead_bytes,
        decode_threads=threads,
    )
