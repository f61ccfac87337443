"""Everything that the layers above may ask of the cache. They get a `Client` from `cache.client`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.findings import Held
from tiercache._base.objects import ObjectInfo, ObjectTable, PageQuery
from tiercache._base.progress import progress
from tiercache._base.ranges import Ints
from tiercache._base.urls import shared_start
from tiercache._client import control, derived, freshness, warming
from tiercache._client.channel import Channel, DisconnectedError
from tiercache._client.connector import Connector
from tiercache._client.files import ObjectFile
from tiercache._client.sinks import Sink
from tiercache._client.stream import Stream
from tiercache._client.wanted import Table, Wanted, checked_url
from tiercache._cost.ledger import LedgerFile
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Entry, Usage
from tiercache._protocol import messages, replies
from tiercache.errors import ConfigError, DaemonError, DatasetError


def job_name(value: object) -> str | None:
    """Check a user's `job=`. A number will do, and None or an empty name gives None."""
    if value is not None and not isinstance(value, str | int):
        raise ConfigError(f'job cannot be {value!r}: pass a name, such as "resnet"')
    return None if value in (None, "") else str(value).encode(errors="replace").decode()


class Client:
    """The cache's operations, in plain values. It is safe across threads and forks.

    A call blocks until it is done, and is repeated if its connection is lost. Unless a method says otherwise, it
    starts the daemon where none runs, and uses an engine in this process where none can be started.
    """

    def __init__(self, connector: Connector) -> None:
        self.connector = connector
        """The pool of channels, which only this package uses."""
        self.settings, self.identity, self.default_job = connector.settings, connector.identity, connector.default_job
        self.own_directory = connector.own_directory

    @property
    def job(self) -> str:
        """The job that this client's requests are charged to."""
        return self.connector.job

    def charge(self, job: str) -> None:
        """Charge `job` for the connections that are made from now on."""
        self.connector.job = job

    def assign_opening(self, job: str) -> None:
        """If this client's dataset has no job yet, charge `job` for what it has cost so far and from now on."""
        opening, self.connector.opening = self.connector.opening, ""
        if not opening:
            return
        if job != self.job:
            self.charge(job)
            self.connector.close()
        self.connector.call(messages.AssignOpening(opening), replies.Done)  # which also lets the daemon forget it

    def usage(self) -> Usage:
        """Return what this client's idle connections have asked of the store."""
        return Usage.sum(one.usage for one in self.connector.call_idle(messages.GetProgress(), replies.Progress))

    # Objects

    def read(self, wanted: Wanted, sink: Sink, indexing: bool = False) -> None:
        """Copy the ranges into `sink`. With `indexing`, the ledger gives that as the purpose of their requests."""
        self.connector.run(lambda channel: channel.read(wanted, sink, indexing))

    def stream(self, job: str | None = None, indexing: bool = False) -> Stream:
        """Return a reader that tells the daemon what it will read. The caller closes it."""
        return Stream(self.connector, job, indexing)

    def open_file(self, info: ObjectInfo) -> ObjectFile:
        """Return this version of an object as an unbuffered, seekable file."""
        return ObjectFile(self.connector, info)

    def write(self, url: str, fd: int) -> None:
        """Upload a sealed file to the store as this object."""
        self.connector.call(messages.Write(url), replies.Done, fd)

    def opening(self, is_repeat: bool = False) -> contextlib.AbstractContextManager[None]:
        """Treat the listings and HEADs in a `with` block as one open of a dataset: see `freshness.opening`."""
        return freshness.opening(self.connector, is_repeat)

    def stat(self, urls: Iterable[str | os.PathLike[str]], skips_absent: bool = False) -> list[ObjectInfo]:
        """Return the present version of each object. One that is absent or refused raises, unless `skips_absent`."""
        checked = [checked_url(url) for url in urls]
        prefix = shared_start(min(checked, default=""), max(checked, default=""))
        reply = self.connector.call(
            messages.Stat(checked, freshness.asked_after(prefix), skips_absent), replies.Objects
        )
        freshness.note_used(prefix, reply.asked_at)
        return reply.objects

    def stat_with_times(self, urls: list[str], asked_after: float | None = None) -> list[tuple[ObjectInfo, float]]:
        """Return each object with the Unix time at which it was written, or failing that at which it was last seen.

        With `asked_after`, the store must have been asked since then, unless the user has set a TTL.
        """
        reply = self.connector.call(messages.Stat(urls, asked_after), replies.Objects)
        return list(zip(reply.objects, reply.modified, strict=True))

    def browse(
        self, query: PageQuery, asked_after: float | None = None
    ) -> tuple[list[tuple[ObjectInfo, float]], list[str], str | None]:
        """Return one page of a listing: objects as `stat_with_times` gives them, folders, and the next page's token."""
        reply = self.connector.call(messages.Browse(query, asked_after), replies.Objects)
        return list(zip(reply.objects, reply.modified, strict=True)), reply.folders, reply.token

    def listing(self, prefix: str) -> ObjectTable:
        """Return the objects whose URLs start with `prefix`, sorted."""
        return ObjectTable.load(self.listing_file(prefix).arrays)

    def listing_file(self, prefix: str) -> ArrayFile:
        """Return the table of `listing` as a file, whose metadata also has the `empty_folders` under the prefix."""
        file = self._listing_file(prefix, None)
        assert file is not None
        return file

    def listing_below(self, prefix: str, limit: int) -> ObjectTable | None:
        """Return what `listing` does, or None if asking the store was given up at `limit` objects."""
        return ObjectTable.load(file.arrays) if (file := self._listing_file(prefix, limit)) else None

    def _listing_file(self, prefix: str, limit: int | None) -> ArrayFile | None:
        request = messages.List(prefix, freshness.asked_after(prefix), limit)

        def ask(channel: Channel) -> int | None:
            with progress(f"listing {prefix}", None, " objects") as bar:
                channel.on_progress = lambda count: bar.update(count - bar.n)  # type: ignore[assignment]
                try:
                    return channel.call_for_file(request, replies.Done)[1]
                finally:
                    channel.on_progress = None

        if (fd := self.connector.run(ask)) is None:
            return None
        file = ArrayFile(fd, prefix)
        freshness.note_used(prefix, file.meta.get("asked_at", 0.0))
        return file

    def endpoints(self, objects: ObjectTable) -> str:
        """Return text that tells these objects' stores from others with the same bucket names."""
        return self.connector.call(messages.GetEndpoints([root for root, _ in objects.roots()]), replies.Done).text

    # The metadata store, which keeps the files that clients make for each other, such as manifests and indexes

    def get_metadata(self, name: str) -> ArrayFile | None:
        return self.connector.run(lambda channel: _metadata(channel, name, only_look=True))

    def put_metadata(self, name: str, file: ArrayFile) -> None:
        self.connector.call(messages.Put(name), replies.Done, file.fd)

    def get_or_make_metadata(self, name: str, make: Callable[[], ArrayFile]) -> ArrayFile:
        """Return the file of this name. Where there is none, one client of the node makes it while the others wait."""

        def get_or_make(channel: Channel) -> ArrayFile:
            if (file := _metadata(channel, name, only_look=False)) is None:
                file = make()
                with contextlib.suppress(DisconnectedError):
                    channel.call(messages.Put(name), replies.Done, file.fd)
                    # The stored copy is shared with the node's other processes, and can be paged out.
                    file = _metadata(channel, name, only_look=True) or file
            return file

        return self.connector.run_claiming(get_or_make)

    # Derived data

    def make_blocks(
        self, table: Table, blocks: Ints, count: int, make: derived.MakeBlocks, insists: bool
    ) -> tuple[Ints, list[int]]:
        """Claim at most `count` of the absent blocks, call `make` with them, and hand over what it returns.

        It waits while other clients are making all of them. One that `insists` makes the first `count` with no claim.
        Return each block's length if it was cached before or else a negative number, and the blocks that did not fit.
        """
        return self.connector.run_claiming(
            lambda channel: derived.make_blocks(channel, table, blocks, count, make, insists)
        )

    def low_priority_cache(self, recipe: str) -> derived.LowPriorityCache:
        """Return the cache of one recipe's derived entries that take only room that nothing else wants."""
        return derived.LowPriorityCache(self.connector, recipe)

    # What is cached

    def forecast(self, work: warming.Work) -> warming.Outcome:
        """Return how much of the work is absent from the cache, and what fetching that would take."""
        return self.connector.run(lambda channel: warming.ask(channel, work, only_check=True))

    def warmer(
        self, urls: Sequence[str], only_check: bool = False, early_folders: Sequence[str] = ()
    ) -> warming.Warmer:
        """Return a warm of these URLs, for a `with` block. The `early_folders` are fetched while they are listed."""
        return warming.Warmer(self.connector, urls, only_check, early_folders)

    def warm(self, work: warming.Work, only_check: bool = False, pin_seconds: float = 0) -> warming.Outcome:
        """Fetch what is absent if it fits, or with `only_check` only look."""
        with self.warmer(list(dict.fromkeys(table.dataset for table, _ in work)), only_check) as warmer:
            warmer.end(outcome := warmer.run(work, pin_seconds))
        return outcome

    def contents(self, selected: ArrayFile | None) -> tuple[Held, list[Held]]:
        """Return what is cached of a selection, or of everything: in all, and for each dataset."""
        request = messages.GetContents(selected is None)
        reply = self.connector.call(request, replies.Contents, selected.fd if selected else None)
        return reply.total, reply.rows

    def evict(self, selected: ArrayFile | None) -> int:
        """Erase a selection, or everything, and return the bytes freed."""
        request = messages.Evict(selected is None)
        return self.connector.call(request, replies.Counts, selected.fd if selected else None).values[0]

    def verify(self) -> tuple[int, int]:
        """Check the disk tier's checksums, and return the bytes read and the number of damaged ranges dropped."""
        size_bytes, damaged = self.connector.call(messages.Verify(), replies.Counts).values
        return size_bytes, damaged

    # The daemon

    def connect(self) -> bool:
        """Connect now, and return whether it is to the daemon, and not to an engine in this process."""
        return self.connector.run(lambda channel: not channel.is_embedded)

    def require_daemon(self) -> None:
        """Start the daemon if need be. From now on, calls fail where they would use an engine in this process."""
        self.connector.needs_daemon = True
        self.connect()

    def limits(self) -> tuple[int, int] | None:
        """Return the daemon's RAM and disk limits in bytes, or None while this process reads by itself."""

        def ask(channel: Channel) -> tuple[int, int] | None:
            if channel.is_embedded:
                return None
            facts = channel.call(messages.GetStatus(), replies.Status).facts
            return facts["ram"]["limit_bytes"], facts["disk"]["limit_bytes"]

        return self.connector.run(ask)

    def status(self) -> dict[str, Any] | None:
        """Return what `tiercache status --json` prints, or None where no daemon runs. It starts none."""
        reply = control.ask(self.connector, messages.GetStatus(), replies.Status)
        return reply.facts if reply else None

    def ledger(self) -> list[Entry]:
        """Return the whole ledger: a running daemon's, which has the last second too, or else the file's."""
        reply = control.ask(self.connector, messages.GetLedger(), replies.Entries)
        return reply.entries if reply else LedgerFile(self.own_directory).entries()

    def ledger_and_timeline(self) -> tuple[list[Entry], Timeline]:
        """Return the whole ledger, as `ledger` does, and when its counts were made."""
        if reply := control.ask(self.connector, messages.GetLedger(with_timeline=True), replies.Entries):
            return reply.entries, reply.timeline or Timeline()
        file = LedgerFile(self.own_directory)
        return file.entries(), file.timeline()

    def fleet_ledger(self) -> tuple[list[Entry], int, dict[str, str]]:
        """Return the sum of all peers' ledgers, how many nodes that covers, and why each of the others is missing."""
        if (reply := control.ask(self.connector, messages.GetFleetLedger(), replies.Entries)) is None:
            raise DaemonError(
                "peers are asked through this node's daemon, and none runs: start it with `tiercache serve`"
            )
        return reply.entries, reply.nodes, reply.unreachable

    def suggest_peers(self, addresses: list[str]) -> None:
        """Tell a running daemon who its peers are, unless its settings name them."""
        control.ask(self.connector, messages.SuggestPeers(addresses), replies.Done)

    def stop_daemon(self) -> bool:
        """End the daemon, and wait until it has flushed and gone. Returns False if there was none."""
        return control.stop(self.connector)


def _metadata(channel: Channel, name: str, only_look: bool) -> ArrayFile | None:
    fd = channel.call_for_file(messages.GetFile(name, only_look), replies.Done)[1]
    with contextlib.suppress(DatasetError):  # a damaged file is made again
        return None if fd is None else ArrayFile(fd, name)
    return None
