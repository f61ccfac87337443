"""One contender's runs of one work, each checked against the true samples."""

import contextlib
import shutil
from collections import Counter
from dataclasses import replace

from benchmarks.harness import MIB
from benchmarks.peers.job import DECODED, Job
from benchmarks.peers.remote import ContenderError
from benchmarks.peers.stage import back_memory, drop_pages, read_pages
from benchmarks.peers.usage import Usage
from benchmarks.peers.works import BOTO, LITDATA_RAW

_SHORTEST_WARM_RUN_SECONDS = 0.5
_FILLING_WORKERS = 24
_RUN_BYTES = 1536 * MIB  # about the most that a cold run takes, with the page cache


def check(epoch, truth, total, whole):
    """Raises unless the epoch's samples are real, none comes twice, and a `whole` epoch has them all."""
    if whole and epoch.samples != total:
        raise ContenderError(f"it delivered {epoch.samples:,} samples of {total:,}")
    seen = Counter(epoch.marks)
    if truth is None:  # crops can only be told apart
        if len(seen) < 0.99 * len(epoch.marks):
            raise ContenderError(f"only {len(seen):,} of {len(epoch.marks):,} crops differ")
    elif wrong := seen - truth:
        raise ContenderError(f"{wrong.total():,} of its samples are repeated, or are not in the data")


class Runner(contextlib.ExitStack):
    """Within its `with` block, the contender is ready to `run`."""

    def __init__(self, stage, work, contender, host, place, every):
        super().__init__()
        self._stage, self._work, self._contender, self._host, self._every = stage, work, contender, host, every
        marks = stage.marks("bytes" if work.samples == "crops" else work.samples)
        self._total, self._truth = len(marks), None if work.samples in DECODED else Counter(marks)
        self._job = Job(contender.source, *place, work.samples, None, work.warm, None)
        self._daemon = []

    def prepare(self):
        """Fills a warm work's cache, and brings the files that will be read into the page cache."""
        read_pages(self._job.directory)
        if self._work.warm and self._contender.name in (BOTO, LITDATA_RAW):
            self._fill_kept_cache()
        elif self._work.warm:
            self.enter_context(self._empty_cache())
        elif self._contender.name == LITDATA_RAW:
            # Its first user leaves an index in the bucket, which saves all later ones the listing.
            with self._empty_cache():
                self._epoch(replace(self._job, workers=0), batches=1)
        if self._work.warm and self._contender.ours:
            self._epoch(self._job, every=True)
            self._host.end()

    def _fill_kept_cache(self):
        """These caches are slow to fill, so they stay in the data directory."""
        self._job = replace(self._job, cache=self._stage.kept / f"cache-{self._contender.source}")
        stamp, recipe = self._job.cache / ".complete", str(sum(self._stage.marks("bytes")))
        if not (stamp.exists() and stamp.read_text() == recipe):
            shutil.rmtree(self._job.cache, ignore_errors=True)
            filling = replace(self._job, samples="bytes", workers=_FILLING_WORKERS)
            self._host.begin()
            # The second epoch lets writes that lag behind the first finish.
            for _ in range(2):
                self._host.ask("epoch", filling, self._total)
            self._host.end()
            stamp.write_text(recipe)
        read_pages(self._job.cache)

    @contextlib.contextmanager
    def _empty_cache(self):
        with contextlib.ExitStack() as stack:
            if self._contender.ours:
                size = sum(path.stat().st_size for path in self._job.directory.rglob("*"))
                ram_bytes = max(round(size * self._contender.ram_share), 8 * MIB)
                node = stack.enter_context(self._stage.node(ram_limit=f"{ram_bytes}B", idle_seconds=300))
                options = {"settings": node.settings, "decoder": self._contender.decoder}
                self._job, self._daemon = replace(self._job, cache=node.dir, options=options), [node.status()["pid"]]
            else:
                self._job = replace(self._job, cache=stack.enter_context(self._stage.scratch()))
            yield
            self._host.end()

    def _epoch(self, job, **limits):
        if not self._host.busy:
            self._host.begin()
        epoch = self._host.ask("epoch", job, self._total, **{"every": self._every} | limits)
        check(epoch, self._truth, self._total, whole=not (epoch.pace or limits.get("batches")))
        return epoch

    def run(self, workers, cut_seconds):
        """The figures of one run, for one epoch. A peer's is cut short after `cut_seconds`, if it lasts so long."""
        limits = {"cut_seconds": None if self._contender.ours else cut_seconds}
        if workers != self._job.workers:
            self._host.end()
            self._job = replace(self._job, workers=workers)
        if not self._work.warm:
            with self._empty_cache():
                return self._measured(batches=1) if self._work.state == "first" else self._measured(**limits)
        if not self._host.busy:
            # A job's first epoch is not warm, but for the pace that it settles at.
            run = self._measured(**limits, once=True)
            if run["projected"]:
                return run
        return self._measured(**limits)

    def _measured(self, once=False, **limits):
        store, state = self._stage.store, self._work.state
        if not self._host.busy:
            self._host.begin()
        if state == "dropped":
            drop_pages(self._job.cache if self._contender.ours else self._job.directory)
        if state != "warm":
            back_memory(round(_RUN_BYTES * self._stage.scale))
        store.clear_log()
        with Usage([self._host.pid, *self._daemon]) as usage:
            epochs = [self._epoch(self._job, **limits)]
            while not once and state == "warm" and sum(epoch.seconds for epoch in epochs) < _SHORTEST_WARM_RUN_SECONDS:
                epochs.append(self._epoch(self._job, **limits))
        last, seconds = epochs[-1], sum(epoch.seconds for epoch in epochs) / len(epochs)
        if last.pace:
            self._host.end()
            rest = (self._total - last.samples) / last.pace
            seconds = self._total / last.pace if self._work.warm else last.seconds + rest
        # A cut epoch is taken to go on using the same share of the cores.
        one_epoch = seconds / sum(epoch.seconds for epoch in epochs)
        return {
            "seconds": seconds,
            "samples": last.samples if state == "first" else self._total,
            "projected": bool(last.pace),
            "cpu_seconds": sum(usage.cpu_seconds) * one_epoch,
            "daemon_cpu_seconds": sum(usage.cpu_seconds[1:]) * one_epoch,
            "peak_bytes": usage.peak_bytes,
            "gets": store.totals()["get"],
        }
