"""One client's conversation with the engine."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tiercache._base.arrayfile import ArrayFile
from tiercache._base.extras import MissingExtraError
from tiercache._base.identity import Identity
from tiercache._base.objects import modified_at
from tiercache._base.units import format_size
from tiercache._daemon import derived, guests, spilling
from tiercache._daemon.link import Link
from tiercache._daemon.reading import Reading
from tiercache._daemon.sampling import ServedConnection
from tiercache._daemon.server import Server
from tiercache._daemon.warming import WarmRequests
from tiercache._engine import contents, erasing
from tiercache._engine.context import Caller, ObjectSource
from tiercache._engine.selection import UrlSelection
from tiercache._origins.body import FileBody
from tiercache._protocol import messages, replies, sockets
from tiercache.errors import DaemonError, TiercacheError

log = logging.getLogger("tiercache")

_MAX_JOB_CHARACTERS = 128
_MESSAGES_A_TURN = 32


def _of_objects(source: ObjectSource) -> ObjectSource:
    if source.is_derived:
        raise messages.ProtocolError("this request needs a table of objects, not of derived blocks")
    return source


async def _selection(fd: int | None) -> UrlSelection | None:
    return None if fd is None else await asyncio.to_thread(UrlSelection, ArrayFile(os.dup(fd), "the selection"))


def _other_limits(hello: messages.Hello, status: dict[str, Any]) -> Iterator[str]:
    """Yield a notice for each limit that the client has set, and that the daemon does not have."""
    for tier, asked_bytes in (("ram", hello.ram_limit), ("disk", hello.disk_limit)):
        if asked_bytes not in (None, limit_bytes := status[tier]["limit_bytes"]):
            yield (
                f"TIERCACHE_{tier.upper()}_LIMIT is {format_size(asked_bytes or 0)} here, but the running daemon keeps "
                f"its limit of {format_size(limit_bytes)}: to change it, run `tiercache stop` and start again"
            )
    if hello.has_peers and "peers" not in status:
        yield "peers are set here, but the running daemon has none: to use them, run `tiercache stop` and start again"


class Session(ServedConnection):
    """Answers one connection's requests on a task of its own, and is part of `server` until the connection ends."""

    def __init__(self, server: Server, connection: socket.socket) -> None:
        super().__init__()
        self._server, self._engine = server, server.engine
        self._peer = sockets.peer(connection)
        self._is_guest = self._peer.uid != os.geteuid()
        self._providers: guests.CredentialProviders | None = None
        # An engine in a client must not inherit that client's open, or it would send its own tables to itself.
        self.task = asyncio.create_task(self._run(), context=contextvars.Context())
        self._link = Link(connection, self.task.cancel)
        self.task.add_done_callback(self._clean_up)
        self._notices: deque[str] = deque(maxlen=8)
        self._copies: list[Path] = []
        self._listed, self._warm = 0, WarmRequests(self._engine)
        self._caller: Caller
        self._reading: Reading | None = None
        server.sessions.add(self)

    def beat(self) -> None:
        if self.request and not self._link.is_backed_up:
            self._pass_on_notices()
            self._link.send(replies.Working(self._listed or self._warm.cached_bytes))

    def _pass_on_notices(self) -> None:
        while self._notices:
            self._link.send(replies.Notice(self._notices.popleft()))

    def _clean_up(self, task: "asyncio.Task[None]") -> None:
        with contextlib.suppress(asyncio.CancelledError):
            task.exception()  # until then, the task keeps the frames of an unfinished read, with its table
        self._link.close()
        self._engine.listeners.discard(self._notices.append)
        self._warm.close()
        if self._reading:
            self._reading.close()
            # These refer back to the session, and the daemon seldom collects cycles.
            self._reading, self._caller.on_listed = None, lambda count: None
        if self._providers:
            self._providers.forget(self)
        for folder in self._copies:
            assert self._engine.local_files is not None
            self._engine.local_files.take_back(folder)
        self._server.forget(self)

    async def _run(self) -> None:
        for count in itertools.count(1):
            request, file = await self._link.receive()
            self._listed = 0
            self.begin(request)
            try:
                self._pass_on_notices()
                if reply := await self._answer(request, file.fd if file else None):
                    self._link.send(reply)
                elif not count % _MESSAGES_A_TURN:  # a mix's plan is thousands, and must not hold up the beats
                    await asyncio.sleep(0)
            except (TiercacheError, ImportError) as error:
                # An answer that nobody waits for would be taken for that of the next request.
                if isinstance(request, messages.UNANSWERED):
                    self._break_off(error)
                else:
                    self._link.send(self._refusal(error))
            except Exception as error:
                self._break_off(error)
            finally:
                self.request = file = None

    def _refusal(self, error: TiercacheError | ImportError) -> messages.Message:
        """Return the reply for an error. A missing library gets `Unfit`, since the client's Python may have it."""
        if not isinstance(error, TiercacheError):
            error = MissingExtraError(f"the daemon's installation is incomplete: {error}", error.name or "tiercache")
        if not isinstance(error, MissingExtraError) or self._engine.is_embedded:
            return replies.failure(error)
        may_replace = self._server.is_replaceable and not self._is_guest
        settings = self._engine.settings.to_environment() if may_replace else None
        return replies.Unfit(str(error), error.needs, [sys.executable, *sys.path], settings)

    def _break_off(self, error: Exception) -> None:
        """Close the connection after a fault. The client tries a new one, and in the end an engine of its own."""
        if not self._engine.is_embedded:
            log.error("a request failed unexpectedly", exc_info=error)
        self._link.send(replies.Broken(f"the daemon failed ({error!a}): see its log"))
        self._link.close()

    def _greet(self, hello: messages.Request) -> None:
        if not isinstance(hello, messages.Hello):
            raise messages.ProtocolError("a connection must start with Hello")
        engine, server = self._engine, self._server
        guests.admit(self._peer, server.gid, engine.tiers.ram.fd)
        if hello.protocol != messages.VERSION:
            raise messages.mismatch(messages.VERSION, hello.protocol)
        if hello.guest:
            stores, self._providers = server.guest_stores(self._peer.uid, hello.guest, hello.identity or Identity({}))
        elif self._is_guest:
            raise DaemonError("this daemon is another user's, and resolves no credentials for you: upgrade tiercache")
        else:
            stores = server.stores(hello.identity or server.identity)
        meter = engine.books.meter(
            hello.job[:_MAX_JOB_CHARACTERS], hello.job_cap_usd, hello.day_cap_usd, hello.opening[:_MAX_JOB_CHARACTERS]
        )
        self.job = meter.account.job
        self.client = server.clients.setdefault((self._peer.uid, hello.client), self.client)
        self._caller = Caller(stores, meter, hello.metadata_ttl, hello.retry_seconds, self.client, self._on_listed)
        if not self._is_guest:  # a guest cannot open the files
            self._caller.reads_disk_from = 0.0
        self._reading = Reading(engine, self._link, self._caller, self.current)
        engine.listeners.add(self._notices.append)
        if engine.tiers.disk and engine.tiers.disk.problem:
            self._link.send(replies.Notice(engine.tiers.disk.problem))
        for notice in () if engine.is_embedded else _other_limits(hello, server.status()):
            self._link.send(replies.Notice(notice))
        ram = engine.tiers.ram
        self._link.send(
            replies.Welcome(messages.VERSION, server.instance, ram.size_bytes, ram.pool.segment_bytes), ram.fd
        )

    async def _list(self, request: messages.List) -> None:
        """Send a listing, or nothing once it reaches the request's limit. It goes on if others wait for it too."""
        patience = asyncio.timeout(None)

        def on_listed(count: int) -> None:
            self._on_listed(count)
            if request.limit is not None and count >= request.limit and patience.when() is None:
                patience.reschedule(0)

        try:
            async with patience:
                self._caller.on_listed = on_listed
                listing = await self._engine.catalog.listing(request.prefix, self._caller, request.asked_after)
        except TimeoutError:
            if not patience.expired():
                raise
            self._link.send(replies.Done())
            return
        finally:
            self._caller.on_listed = self._on_listed
        with listing.file.descriptor() as listing_fd:
            self._link.send(replies.Done(), listing_fd)

    def _on_listed(self, count: int) -> None:
        self._listed, self.progress_at = count, time.monotonic()

    async def _answer(self, request: messages.Request, fd: int | None) -> messages.Message | None:
        engine, reading = self._engine, self._reading
        if reading is None:
            self._greet(request)
            return None
        if fd is not None and self._is_guest:
            guests.check_unchangeable(fd)
        match request:
            case messages.Read():
                await reading.read(request)
            case messages.Expect():
                await reading.expect(request)
            case messages.Advance():
                reading.advance(request)
            case messages.Waited():
                engine.activity.note_waits(self.job, request.seconds, request.waits)
            case messages.Waiting():
                return replies.Done(self._server.waits.note_loader_wait(self, request))
            case messages.SetStage():
                self.stage = request.stage
            case messages.Alive():
                pass
            case messages.Begin():
                reading.begin(request)
            case messages.GetProgress():
                return reading.progress()
            case messages.Close():
                reading.tables.pop(request.table, None)
            case messages.Open() if fd is not None:
                await reading.open(request, fd)
                return replies.Done()
            case messages.List():
                await self._list(request)
            case messages.Stat():
                found = await engine.catalog.describe(
                    request.urls, self._caller, request.asked_after, request.skips_absent
                )
                asked_at = max((seen.asked_at for seen in found), default=0.0)
                modified = [modified_at(seen.info) or seen.answered_at for seen in found]
                return replies.Objects([seen.info for seen in found], asked_at, modified)
            case messages.Browse():
                page, asked_at, ended_at = await engine.catalog.page(request.query, self._caller, request.asked_after)
                modified = [modified_at(info) or ended_at for info in page.objects]
                return replies.Objects(page.objects, asked_at, modified, list(page.folders), page.token)
            case messages.CreateFile():
                await spilling.receive_file(
                    engine.metadata_store.scratch, self._link, request.size_bytes, self._is_guest
                )
            case messages.GetFile():
                await self._claim(request)
            case messages.ClaimDerived(entries):
                return await derived.claim(engine, reading.table(entries.table), request, self._server.claims, self)
            case messages.PutDerived(entries) if fd is not None:
                try:
                    return await derived.put(engine, reading.table(entries.table), request, fd)
                finally:
                    self._server.claims.end_all(self)
            case messages.ReadDerived(entries):
                await derived.read(engine, _of_objects(reading.table(entries.table)), request, self._link)
            case _:
                return await self._answer_management(reading, request, fd)
        return None

    async def _answer_management(self, reading: Reading, request: messages.Request, fd: int | None) -> messages.Message:
        engine = self._engine
        match request:
            case messages.Put():
                if fd is not None:
                    await engine.metadata_store.put(self._metadata_name(request.name), fd, waits=False)
                self._server.claims.end(self._metadata_name(request.name), self)
                return replies.Done()
            case messages.ProvideCredentials() if self._providers:
                self.is_provider = True
                return await self._providers.next_question(self, request.answer)
            case messages.GetEndpoints():
                origins = [await self._caller.stores.origin(root) for root in request.roots]
                return replies.Done(" ".join(origin.endpoint for origin in origins))
            case messages.Write() if fd is not None:
                await engine.write(request.url, FileBody(fd), self._caller)
                return replies.Done()
            case messages.BeginWarming():
                return self._warm.begin(request, self._caller)
            case messages.Warm():
                source, ranges = await reading.resolve(request.target)
                return await self._warm.warm(_of_objects(source), ranges, request.only_check)
            case messages.FitWarming():
                return self._warm.fit(request)
            case messages.EndWarming():
                return self._warm.end(request)
            case messages.Evict() if request.everything == (fd is None):
                return replies.Counts([await erasing.evict(engine, await _selection(fd), self._caller)])
            case messages.GetContents() if request.everything == (fd is None):
                total, *rows = await contents.contents(engine, await _selection(fd), self._caller)
                return replies.Contents(total, rows)
            case messages.Verify():
                return replies.Counts(list(await engine.tiers.disk.verify()) if engine.tiers.disk else [0, 0])
            case messages.Reserve():
                files = None if self._is_guest else engine.local_files  # a guest cannot enter the directory
                folder = await files.lend(request.name, request.room_bytes, request.url) if files else None
                self._copies += [folder] if folder else []
                return replies.Done(str(folder or ""))
            case messages.AssignOpening():
                await engine.books.assign(request.opening, self._caller.meter)
                return replies.Done()
            case messages.GetLedger():
                entries = await engine.books.entries()
                return replies.Entries(entries, await engine.books.timeline() if request.with_timeline else None)
            case messages.GetFleetLedger():
                return await self._server.peer_server().ledger()
            case messages.SuggestPeers() if not self._is_guest:
                self._server.peer_server().fleet.suggest_members(" ".join(request.addresses))
                return replies.Done()
            case messages.GetStatus():
                return replies.Status(self._server.status())
            case messages.Stop():
                if self._is_guest and self._peer.uid != 0:
                    raise DaemonError(f"this daemon is user {os.geteuid()}'s: only that user or root can stop it")
                self._server.stopping.set()
                return replies.Done()
        raise messages.ProtocolError(f"{type(request).__name__} is out of place, or lacks its descriptor")

    def _metadata_name(self, name: str) -> str:
        """Return a file's name for this user alone, since a manifest decides what its reader will open."""
        return f"guest {self._peer.uid} {name}" if self._is_guest else f"client {name}"

    async def _claim(self, request: messages.GetFile) -> None:
        """Send a stored file, or else give this connection the claim to make it, once no other has that."""
        name, claims = self._metadata_name(request.name), self._server.claims
        while not ((file := self._engine.metadata_store.get(name)) or request.only_look or claims.take(name, self)):
            await claims.wait([name])
        self._link.send(replies.Done(), file.fd if file else None)
