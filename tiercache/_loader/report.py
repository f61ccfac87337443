"""What a pass over a loader read, cost and waited for."""

import time
from collections import Counter
from dataclasses import dataclass, field

from tiercache._base.units import format_size, format_usd
from tiercache._client.metering import Spent
from tiercache._cost.usage import Usage
from tiercache._loader.deliveries import Delivery
from tiercache._loader.read_ahead import ReadAhead
from tiercache._loader.workers.threads import core_share

_CAUSES = ("store", "disk", "decode", "copy")
_NEGLIGIBLE_SHARE = 0.05
_ADVICE = {
    "store": "warm the data with `tiercache warm`, or raise TIERCACHE_DISK_LIMIT until it fits",
    "disk": "raise TIERCACHE_RAM_LIMIT, or put TIERCACHE_DIR on a faster disk",
    "decode": "give the job more cores, use the built-in decoders and cache=True, or make the transform lighter",
    "copy": "the data comes as fast as memory moves it; read fewer fields, or keep batches as uint8",
    "none": "the loader keeps up",
}
_IN_PROCESSES_ADVICE = "raise processes if cores are idle, give the job more cores, or make the transform lighter"
_OWN_READS_ADVICE = (
    "your own code reads from the store with no prefetch; add reads(i) to your dataset, "
    "which lists the (url, offset, length) that sample i will read"
)
_ONE_CORE = (0.4, 1.25)
_STANDING_BY = 1.4
_OWN_REQUESTS_SHARE = 0.25


@dataclass(frozen=True)
class Totals:
    """What a loader's read-ahead threads have used, and their decoding threads' work.

    `own_requests`, `store_seconds` and `disk_seconds` are of the reads that a user's dataset or transform made.
    """

    usage: Usage = field(default_factory=Usage)
    own_requests: int = 0
    store_seconds: float = 0.0
    disk_seconds: float = 0.0
    busy_seconds: float = 0.0
    cpu_seconds: float = 0.0

    def plus(self, read_ahead: ReadAhead | None) -> "Totals":
        if read_ahead is None:
            return self
        planned, own = read_ahead.stream.spent if read_ahead.stream else Spent(), read_ahead.workers.meter.spent
        # The plan of a user's dataset is credited with what that reads on threads of its own.
        waited = own.plus(planned) if read_ahead.only_plans else own
        return Totals(
            Usage.sum((self.usage, planned.usage, own.usage)),
            self.own_requests + own.usage.requests,
            self.store_seconds + waited.store_seconds,
            self.disk_seconds + waited.disk_seconds,
            self.busy_seconds + read_ahead.workers.all_busy_seconds,
            self.cpu_seconds + read_ahead.workers.all_cpu_seconds,
        )


@dataclass
class Tally:
    """One pass, as its consumer saw it.

    With `is_first`, the wait for its first batch to be made is start-up, such as importing codecs.
    """

    epoch: int = 0
    at_start: Totals = field(default_factory=Totals)
    is_first: bool = False
    started_at: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    batches: int = 0
    samples: int = 0
    skipped: int = 0
    pixel_hits: int = 0
    pixel_reads: int = 0
    told_seconds: float = 0.0
    _sources: Counter[str] = field(default_factory=Counter)
    _waits: list[float] = field(default_factory=lambda: [0.0] * len(_CAUSES))
    _first_decode_seconds: float = 0.0
    _first_copy_seconds: float = 0.0
    _told: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_CAUSES, 0.0))

    def note(self, delivery: Delivery, asked_at: float, now: float) -> float:
        """Share a wait among the stages that the batch was in meanwhile. Returns decoding's part."""
        read_at = min(now, max(asked_at, delivery.read_at))
        decode = min(now, max(read_at, delivery.decoded_at)) - read_at
        store = (read_at - asked_at) * min(1.0, delivery.store_share)
        disk = min((read_at - asked_at) * delivery.disk_share, read_at - asked_at - store)
        copy = max(0.0, now - asked_at - store - disk - decode)
        waits = self._waits
        self._waits = [waits[0] + store, waits[1] + disk, waits[2] + decode, waits[3] + copy]
        if self.is_first and not self.batches:
            self._first_decode_seconds, self._first_copy_seconds = decode, copy
        self.seconds = now - self.started_at
        self.batches += 1
        self.samples += delivery.samples - len(delivery.skipped)
        self.skipped += len(delivery.skipped)
        self.pixel_hits += delivery.pixel_reads[0]
        self.pixel_reads += delivery.pixel_reads[1]
        self._sources.update(delivery.sources)
        return decode

    def of_sources(self, passes: dict[str, float]) -> dict[str, float]:
        """Return a report's entries for a mix's named sources."""
        samples = dict.fromkeys(passes, 0) | {name: n for name, n in self._sources.items() if isinstance(name, str)}
        return {f"samples/{name}": samples[name] for name in samples} | {f"passes/{n}": passes[n] for n in passes}

    def waits(self, totals: Totals) -> dict[str, float]:
        """The seconds waited for each cause, without start-up."""
        store, disk, decode, copy = self._waits
        # The wait for decoding is shared out as the decoding threads spent their time.
        for_store = totals.store_seconds - self.at_start.store_seconds
        for_disk = totals.disk_seconds - self.at_start.disk_seconds
        busy = max(totals.busy_seconds - self.at_start.busy_seconds, for_store + for_disk, 1e-9)
        store, disk = store + decode * for_store / busy, disk + decode * for_disk / busy
        own_share = 1.0 - (for_store + for_disk) / busy
        seconds = store, disk, (decode - self._first_decode_seconds) * own_share, copy - self._first_copy_seconds
        return {cause: max(0.0, value) for cause, value in zip(_CAUSES, seconds, strict=True)}

    def startup_seconds(self, totals: Totals) -> float:
        return max(0.0, sum(self._waits) - sum(self.waits(totals).values()))

    def is_held_to_one_core(self, totals: Totals) -> bool:
        """Whether several threads had work, yet computed on about one core between them, as under the GIL."""
        cpu_seconds = totals.cpu_seconds - self.at_start.cpu_seconds
        busy_seconds = totals.busy_seconds - self.at_start.busy_seconds
        cores = cpu_seconds / max(self.seconds, 1e-9)
        return _ONE_CORE[0] < cores < _ONE_CORE[1] and busy_seconds > _STANDING_BY * cpu_seconds

    def news(self, totals: Totals) -> tuple[float, dict[str, float]]:
        """The seconds that have passed since the last call, and those waited in them."""
        seconds, self.told_seconds = self.seconds - self.told_seconds, self.seconds
        told, self._told = self._told, self.waits(totals)
        return seconds, {cause: max(0.0, self._told[cause] - told[cause]) for cause in _CAUSES}


class Report(dict[str, float]):
    """A flat dict of numbers, ready for an experiment tracker, that prints as a summary."""

    _advice = _ADVICE

    @property
    def bottleneck(self) -> str:
        """What the consumer waited for most: "store", "disk", "decode" or "copy"; or "none"."""
        if self["wait_share"] < _NEGLIGIBLE_SHARE:
            return "none"
        return max(_CAUSES, key=lambda cause: self[f"wait_{cause}_seconds"])

    @property
    def advice(self) -> str:
        return self._advice[self.bottleneck]

    def __str__(self) -> str:
        waits = ", ".join(f"{cause} {self[f'wait_{cause}_seconds']:.2f} s" for cause in _CAUSES)
        if "wait_usd" in self:
            waits += f"; {format_usd(self['wait_usd'])} of GPU time"
        skipped = f", {self['skipped']:,} skipped" if self["skipped"] else ""
        pixels = f"; decoded pixels {self['pixel_hit_rate']:.0%}" if "pixel_hit_rate" in self else ""
        peers = f"; from peers {self['peer_share']:.0%}" if "peer_share" in self else ""
        return (
            f"epoch {self['epoch']}: {self['samples']:,} samples in {self['seconds']:.2f} s{skipped}\n"
            f"  hit rate    {self['hit_rate']:.0%} (RAM {self['ram_hit_rate']:.0%}, disk {self['disk_hit_rate']:.0%})"
            f"{peers}{pixels}\n"
            f"  waiting     {self['wait_seconds']:.2f} s, {self['wait_share']:.0%} of the time ({waits})\n"
            f"  requests    {self['requests']:,}, for {format_size(self['fetched_bytes'])}\n"
            f"  cost        {format_usd(self['cost_usd'])}, saved {format_usd(self['saved_usd'])}\n"
            f"  bottleneck  {self.bottleneck}: {self.advice}"
        ) + "".join(self._source_line(key.removeprefix("samples/")) for key in self if key.startswith("samples/"))

    def _source_line(self, name: str) -> str:
        samples, passes = self[f"samples/{name}"], self.get(f"passes/{name}")
        line = f"\n  source      {name}: {samples:,} samples ({samples / max(1, self['samples']):.1%})"
        return line if passes is None else f"{line}, {passes:,.2f} passes so far"


def _decode_advice(tally: Tally, totals: Totals, processes: int) -> str:
    if processes:
        return _IN_PROCESSES_ADVICE
    if (cores := core_share()) > 1 and tally.is_held_to_one_core(totals):
        return f"the threads share one core, as when a transform holds the GIL; pass processes={cores} to the loader"
    return _ADVICE["decode"]


def _store_advice(tally: Tally, totals: Totals) -> str:
    """Advise `reads(i)` where the user's own reads made many of the requests, which no plan had announced."""
    own_requests = totals.own_requests - tally.at_start.own_requests
    requests = totals.usage.requests - tally.at_start.usage.requests
    is_waited_for = totals.store_seconds > tally.at_start.store_seconds
    return _OWN_READS_ADVICE if is_waited_for and _OWN_REQUESTS_SHARE * requests <= own_requests else _ADVICE["store"]


def report_of(
    tally: Tally, totals: Totals, lookahead_bytes: int, threads: int, processes: int, gpu_price: float | None
) -> Report:
    usage, waits = totals.usage.since(tally.at_start.usage), tally.waits(totals)
    served_bytes = usage.served_bytes
    wait_seconds, startup_seconds = sum(waits.values()), tally.startup_seconds(totals)
    report = Report(
        epoch=tally.epoch,
        batches=tally.batches,
        samples=tally.samples,
        skipped=tally.skipped,
        seconds=tally.seconds,
        hit_rate=(usage.ram_bytes + usage.disk_bytes) / max(1, served_bytes),
        ram_hit_rate=usage.ram_bytes / max(1, served_bytes),
        disk_hit_rate=usage.disk_bytes / max(1, served_bytes),
        **({"peer_share": usage.peer_bytes / max(1, served_bytes)} if totals.usage.has_peers else {}),
        **({"pixel_hit_rate": tally.pixel_hits / tally.pixel_reads} if tally.pixel_reads else {}),
        served_bytes=served_bytes,
        wait_seconds=wait_seconds,
        wait_share=min(1.0, wait_seconds / max(tally.seconds - startup_seconds, 1e-9)),
        **{f"wait_{cause}_seconds": seconds for cause, seconds in waits.items()},
        **({} if gpu_price is None else {"wait_usd": wait_seconds / 3600 * gpu_price}),
        startup_seconds=startup_seconds,
        requests=usage.requests,
        fetched_bytes=usage.bytes,
        cost_usd=usage.cost_usd,
        saved_usd=usage.baseline_usd - usage.cost_usd,
        lookahead_bytes=lookahead_bytes,
        decode_threads=threads,
    )
    report._advice = _ADVICE | {
        "store": _store_advice(tally, totals),
        "decode": _decode_advice(tally, totals, processes),
    }
    return report
