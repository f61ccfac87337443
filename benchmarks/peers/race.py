"""Finds each peer's best worker count, then has the contenders take turns."""

import contextlib
import json
import os
import sys
import time

from benchmarks.peers.job import DECODED
from benchmarks.peers.remote import ContenderError, Host
from benchmarks.peers.runner import Runner
from benchmarks.peers.works import MODULES

WORKER_COUNTS = (0, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_WORTHWHILE = 0.97
# Nothing but these and the store's variables reaches a peer, so it knows no proxy and no real credentials.
_OFFLINE = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_REQUEST_CHECKSUM_CALCULATION": "when_required",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def sweep(seconds_with, starts):
    """Seconds by worker count: `starts`, then the neighbours of the best for as long as that brings a real gain."""
    tried = {count: seconds_with(count) for count in starts}
    while True:
        best = min(tried, key=tried.get)
        at = WORKER_COUNTS.index(best)
        for count in reversed(WORKER_COUNTS[max(at - 1, 0) : at + 2]):
            if count not in tried:
                tried[count] = seconds_with(count)
                if tried[count] < _WORTHWHILE * tried[best]:
                    break
        else:
            return tried


def _say(text):
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _blaming(name):
    try:
        yield
    except ContenderError as error:
        raise ContenderError(f"{name}: {error}") from None


class Race(contextlib.ExitStack):
    """`whole` cuts no epoch short, and `every` checks every sample.

    Worker counts are searched for once and remembered. `sweeps` may be "again", or "never" to take those in `works`.
    """

    def __init__(self, stage, python=sys.executable, *, whole=False, every=False, sweeps="once", rounds=None):
        super().__init__()
        self._stage, self._python, self._hosts = stage, python, {}
        self._whole, self._every, self._sweeping, self._rounds = whole, every, sweeps, rounds
        self._sweeps = stage.kept / f"workers-on-{len(os.sched_getaffinity(0))}-cores.json"

    def _host(self, name):
        if name not in self._hosts:
            home = self.enter_context(self._stage.scratch())
            self.callback(self._close_hosts)  # before its home goes
            self._hosts[name] = Host(self._python, MODULES[name], home, self._environment(name, home))
        return self._hosts[name]

    def _environment(self, name, home):
        if MODULES[name] == "ours":
            return os.environ  # the running daemon has found the credentials for these very variables
        own = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home)}
        return _OFFLINE | self._stage.store.environment() | own

    def _close_hosts(self):
        while self._hosts:
            self._hosts.popitem()[1].close()

    def _writer(self, module):
        return self._host(next(name for name in MODULES if MODULES[name] == module))

    def _runners(self, work, contenders, stack):
        hosts = [self._host(contender.name) for contender in contenders]  # they import at the same time
        runners = {}
        for contender, host in zip(contenders, hosts, strict=True):
            with _blaming(contender.name):
                place = self._stage.serve(contender.source, self._writer)
                runner = stack.enter_context(Runner(self._stage, work, contender, host, place, self._every))
                host.wait_until_ready()
                runner.prepare()
                runners[contender.name] = runner
        return runners

    def _best_workers(self, work, contender, runner, cut):
        """The start of a contender's result. Sweeps are remembered."""
        if contender.workers is None or self._sweeping == "never":
            return {"workers": contender.workers, "runs": []}
        known = json.loads(self._sweeps.read_text()) if self._sweeps.exists() else {}
        key, trials = f"{work.name}: {contender.name}", {}

        def seconds_with(workers):
            trials[workers] = runner.run(workers, cut / 2 if cut and work.warm else cut)
            return trials[workers]["seconds"]

        if self._sweeping == "again" or key not in known:
            # Where a sample costs little, no workers can beat a few, and yet lose to more.
            starts = {contender.workers} | ({0} if work.state == "warm" and work.samples not in DECODED else set())
            known[key] = sweep(seconds_with, starts)
            self._sweeps.write_text(json.dumps(known, indent=1))
            _say(f"  {contender.name}: " + ", ".join(f"{n} workers {s:.2f} s" for n, s in sorted(known[key].items())))
        workers = int(min(known[key], key=known[key].get))
        # Cold runs are long, so the winning trial is also the first round, which can only favour the peer.
        return {"workers": workers, "sweep": known[key], "runs": [trials[workers]] if trials and not work.warm else []}

    @contextlib.contextmanager
    def _ready(self, work, contenders):
        """Each contender's runner, by its name."""
        _say(f"{work.name}...")
        started = time.monotonic()
        with contextlib.ExitStack() as stack:
            try:
                yield self._runners(work, contenders, stack)
                for host in self._hosts.values():
                    host.end()
            except BaseException:
                self._close_hosts()  # their state is unknown
                raise
        _say(f"{work.name} took {time.monotonic() - started:.0f} s")

    def prepare(self, work):
        """Makes all that the work keeps in the data directory, but for the worker counts."""
        with self._ready(work, [contender for contender in work.contenders if not contender.ours]):
            pass

    def measure(self, work, contenders):
        """Each contender's worker count and runs, by its name."""
        results, cut = {}, None if self._whole else work.cut_seconds
        with self._ready(work, contenders) as runners:
            for contender in contenders:
                with _blaming(contender.name):
                    results[contender.name] = self._best_workers(work, contender, runners[contender.name], cut)
            for number in range(self._rounds or work.rounds):
                for name in reversed(results) if number % 2 else results:
                    if len(runs := results[name]["runs"]) == number:
                        with _blaming(name):
                            runs.append(runners[name].run(results[name]["workers"], cut))
        return results
