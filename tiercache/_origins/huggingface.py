"""Repositories of the Hugging Face Hub, as `hf://[datasets/|spaces/]owner/name[@revision]/path`.

A file's version is its git blob id, so a commit that leaves it alone leaves it cached. Each listing is of one commit,
and a file is only ever downloaded from a commit in which the Hub has shown that version.
"""

import asyncio
import contextlib
import os
import re
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlencode, urlsplit

import msgspec
import webencodings
import xxhash

from tiercache._base.identity import Identity
from tiercache._base.objects import ObjectInfo
from tiercache._base.recent import put_last
from tiercache._cost.meter import Meter
from tiercache._cost.usage import Account
from tiercache._origins.base import Access, Origin, Page, changed, is_plain_bucket
from tiercache._origins.body import Body
from tiercache._origins.connection import Exchange
from tiercache._origins.filesystems import FsspecOrigin
from tiercache._origins.replies import failure
from tiercache._origins.rest import escape
from tiercache._origins.single_flight import SingleFlight
from tiercache._origins.threads import Threads
from tiercache._origins.transport import user_agent
from tiercache._origins.web import WebOrigin
from tiercache.errors import AccessError, ConfigError, NotFoundError, ObjectChangedError, StoreError

T = TypeVar("T")

_DEFAULT_ENDPOINT = "https://huggingface.co"
_URL = re.compile(
    r"hf://(?:(models|datasets|spaces|kernels)/)?+(\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.ASCII | re.DOTALL,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(rb'<([^>]*)>\s*;\s*rel="?next')
_MAX_REDIRECTS = 5
_MAX_PINS = 100_000
_MAX_REPOSITORIES = 1024
_PATHS_A_LOOKUP = 100
_SEARCHED_COMMITS = 20
_TOKEN_FILE_SECONDS = 10
_DENIED = "check the repository's name, and if it is private or gated, set HF_TOKEN to a token that may read it"


class _Entry(msgspec.Struct):
    type: str
    path: str
    oid: str = ""
    size: int = 0


class _Revision(msgspec.Struct):
    sha: str


class _Commit(msgspec.Struct):
    id: str


class _Place(NamedTuple):
    """A URL in parts. `start` is what comes before the path, as the user spelled it."""

    url: str
    start: str
    kind: str
    repository: str
    revision: str
    path: str

    @classmethod
    def of(cls, url: str) -> "_Place":
        if (match := _URL.fullmatch(url)) is None:
            raise ConfigError(f"{url} names no repository: write hf://datasets/OWNER/NAME/, or hf://OWNER/NAME/")
        kind, repository, revision, path = match.groups("")
        start = url.removesuffix(path) if path else url.removesuffix("/") + "/"
        return cls(url, start, kind or "models", repository, unquote(revision) or "main", path)

    @property
    def folder(self) -> str:
        return self.path.rpartition("/")[0]

    def api(self, call: str, revision: str, path: str = "") -> str:
        target = f"/api/{self.kind}/{self.repository}/{call}/{quote(revision, safe='')}"
        return f"{target}/{escape(path, safe='')}" if path else target


class _Lookup(NamedTuple):
    """Paths that are gathered until `flight` begins to run, on the loop's next turn."""

    paths: list[str]
    flight: SingleFlight[dict[str, ObjectInfo]]


class _NoEntryError(NotFoundError):
    """The repository and the revision exist, but not the path."""


class _Server(WebOrigin):
    """The Hub's host. Like any web server's login, the token goes to this scheme, host and port alone."""

    def __init__(self, endpoint: str, identity: Identity) -> None:
        parts = urlsplit(endpoint)
        super().__init__(f"{parts.scheme}://{parts.netloc}", identity)
        self.base_path = escape(parts.path, safe="/%")
        self._redirects.are_usual = True  # so the first ranges of a file already share one `/resolve/` call

    def log_in(self, token: str) -> None:
        if not re.fullmatch(r"[!-~]*", token):
            raise ConfigError("the Hugging Face token has a space or a character that is not ASCII: copy it again")
        self._login = f"Authorization: Bearer {token}\r\n" if token else ""

    async def ask(
        self, operation: str, url: str, target: str, kind: type[T], meter: Meter, form: bytes = b""
    ) -> tuple[T, str | None]:
        """Return the API's answer about `url`, and the target of its next page. A `form` is posted."""
        headers = f"Accept-Encoding: identity\r\nUser-Agent: {user_agent(meter.account)}\r\n{self._login}"
        if form:
            headers += f"Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {len(form)}\r\n"
        target = self.base_path + target
        for _ in range(_MAX_REDIRECTS):  # a repository that was renamed redirects
            reply = Exchange()
            try:
                await self._transport(self.root).send("POST" if form else "GET", target, headers, reply, form)
            finally:
                if reply.sent:
                    meter.request(self.price_profile, "STANDARD", operation, reply.status, reply.body_bytes)
            if reply.status not in (301, 302, 307, 308) or b"location" not in reply.headers:
                break
            root, target = self._next_hop(self.root, target, reply.headers[b"location"], url)
            if root != self.root:
                raise StoreError(f"{self.root} sends requests for {url} on to {root}: set HF_ENDPOINT to that")
        if reply.status != 200:
            raise self._failure(reply, url)
        try:
            answer = msgspec.json.decode(reply.body, type=kind)
        except msgspec.DecodeError:
            raise StoreError(f"{self.root} does not answer for {url} as the Hub does: check HF_ENDPOINT") from None
        if (link := _NEXT_PAGE.search(reply.headers.get(b"link", b""))) is None:
            return answer, None
        # A mirror passes on links that name the Hub itself, so only their query is used.
        query = quote(link[1].partition(b"?")[2], safe="%&=+/:,")
        return answer, f"{target.removeprefix(self.base_path).partition('?')[0]}?{query}"

    def _failure(self, reply: Exchange, url: str) -> StoreError:
        code = reply.header(b"x-error-code")
        if code == "RevisionNotFound":
            return NotFoundError(f"the revision of {url} does not exist: check the branch, tag or commit after the @")
        if code == "GatedRepo":
            return AccessError(f"{url} is gated: accept its terms on the Hub, and set HF_TOKEN to that user's token")
        if reply.status == 404 and code == "RepoNotFound":
            return NotFoundError(f"the repository of {url} does not exist at {self.root}: {_DENIED}")
        if reply.status == 404:
            return _NoEntryError(f"{url} does not exist at {self.root}: check the path")
        return failure(reply, self.root, url, False, "", _DENIED)


def _options(identity: Identity) -> dict[str, object]:
    """Return the endpoint and the token. fsspec's variables for `hf` come first, as they do for its filesystem."""
    variables = identity.environment
    options: dict[str, object] = {
        "endpoint": variables.get("HF_ENDPOINT"),
        "token": variables.get("HF_TOKEN") or variables.get("HUGGING_FACE_HUB_TOKEN"),
    }
    try:
        options |= msgspec.json.decode(variables.get("FSSPEC_HF") or "{}", type=dict[str, object])
    except msgspec.DecodeError:
        raise ConfigError("FSSPEC_HF is not a JSON object: unset it, and use HF_TOKEN and HF_ENDPOINT") from None
    return {name: variables.get(f"FSSPEC_HF_{name.upper()}", options[name]) for name in ("endpoint", "token")}


def saved_token(identity: Identity) -> str:
    """Return the token that `hf auth login` has saved, if any. This blocks."""
    caches = os.environ.get("XDG_CACHE_HOME") or identity.path("XDG_CACHE_HOME", ".cache")
    home = identity.environment.get("HF_HOME") or f"{caches}/huggingface"
    path = identity.environment.get("HF_TOKEN_PATH") or f"{home}/token"
    try:
        return str(webencodings.decode(Path(path).read_bytes(), "utf-8", "strict")[0])
    except OSError:
        return ""
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: run `hf auth login` again") from None


def _pin_name(info: ObjectInfo) -> int:
    return xxhash.xxh3_128_intdigest(f"{info.version} {info.url}".encode(errors="surrogateescape"))


class HubOrigin(Origin):
    price_profile = "free"
    serves_guests = True

    @classmethod
    def serves_peers(cls, root: str, identity: Identity) -> bool:
        return is_plain_bucket(root) and root != "hf://buckets"

    @classmethod
    async def open(cls, root: str, access: Access) -> Origin:
        if not re.fullmatch(r"hf://\w[\w.-]*", root, re.ASCII):
            raise ConfigError("an hf:// URL starts hf://datasets/OWNER/NAME or hf://OWNER/NAME, and has no token in it")
        origin = cls(root, access)
        return await origin._through_fsspec() if root == "hf://buckets" else origin

    def __init__(self, root: str, access: Access) -> None:
        options = _options(access.identity)
        self._hub = str(options["endpoint"] or _DEFAULT_ENDPOINT).strip().rstrip("/")
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", self._hub):
            raise ConfigError("HF_ENDPOINT must be like https://hub.example.com, with no login or query in it")
        self._server, self._access = _Server(self._hub, access.identity), access
        # Cache directories have the Hub's files under the name that `FsspecOrigin` gives these options.
        chosen = [] if self._hub == _DEFAULT_ENDPOINT else [("endpoint", self._hub)]
        self.root, self.endpoint = root, f"{root} {xxhash.xxh3_64_hexdigest(repr(chosen).encode())}"
        is_anonymous = access.identity.anonymous or options["token"] is False
        self._token = "" if is_anonymous or not isinstance(options["token"], str) else options["token"].strip()
        self._uses_saved_token = not (is_anonymous or self._token)
        self._threads = Threads(1, _TOKEN_FILE_SECONDS)
        self._lookups: dict[tuple[str, Account], _Lookup] = {}
        self._pins = OrderedDict[int, str]()
        """For each version of a file, a commit that has it."""
        self._found_in = OrderedDict[str, str]()
        """For each revision, the commit at which the last search ended."""
        self._searching = asyncio.Lock()

    def close(self) -> None:
        self._server.close()

    async def _log_in(self) -> None:
        """Take the present token, since a daemon may outlive a login."""
        if self._uses_saved_token:
            self._token = (await self._saved_token()).strip()
        self._server.log_in(self._token)

    async def _saved_token(self) -> str:
        if self._access.provider is None:
            return await self._threads.run(lambda: saved_token(self._access.identity), "the Hugging Face token")
        if "error" in (answer := await self._access.provider("hub", {})):
            raise ConfigError(f"cannot look up the Hugging Face token: {answer['error']}")
        return str(answer["token"])

    async def _commit(self, place: _Place, meter: Meter) -> str:
        """Return the commit that the revision means now."""
        await self._log_in()
        if _COMMIT.fullmatch(place.revision):
            return place.revision
        target = place.api("revision", place.revision) + "?expand=sha"
        return (await self._server.ask("head", place.url, target, _Revision, meter))[0].sha

    def _pinned(self, place: _Place, commit: str, entries: list[_Entry]) -> list[ObjectInfo]:
        files = [ObjectInfo(place.start + one.path, one.size, one.oid) for one in entries if one.type == "file"]
        for info in files:
            name = _pin_name(info)  # an earlier pin stays, and with it the address that `/resolve/` gave
            put_last(self._pins, name, self._pins.get(name, commit), _MAX_PINS)
        return files

    async def stat(self, key: str, meter: Meter) -> ObjectInfo:
        place = _Place.of(f"{self.root}/{key}")
        if place.path:
            # The Hub limits calls to its API, so the files that one job asks for together share theirs, and a commit.
            lookup = self._lookups.get(name := (place.start, meter.account))
            if lookup is None or len(lookup.paths) >= _PATHS_A_LOOKUP:
                lookup = self._lookups[name] = _Lookup([], SingleFlight())
            lookup.paths.append(place.path)
            if info := (await lookup.flight.run(lambda: self._look_up(place.start, lookup.paths, meter))).get(
                place.url
            ):
                return info
        raise NotFoundError(f"{place.url} does not exist as a file at {self._hub}: check the path")

    async def _look_up(self, start: str, paths: list[str], meter: Meter) -> dict[str, ObjectInfo]:
        """Return those of a revision's paths that are files, by URL."""
        self._lookups.pop((start, meter.account), None)  # whoever asks from now on must get a later answer
        commit = await self._commit(place := _Place.of(start), meter)
        form = urlencode({"paths": paths}, doseq=True, errors="surrogateescape").encode()
        entries, _ = await self._server.ask("head", start, place.api("paths-info", commit), list[_Entry], meter, form)
        return {info.url: info for info in self._pinned(place, commit, entries)}

    async def list_page(self, prefix: str, after: str | None, token: str | None, meter: Meter) -> Page:
        if not _URL.fullmatch(url := f"{self.root}/{prefix}"):
            raise AccessError(f"cannot list {url}, which is no repository: write hf://datasets/OWNER/NAME/")
        place = _Place.of(url)
        if token is None:
            commit = await self._commit(place, meter)
            target = place.api("tree", commit, place.folder) + "?recursive=true"
        else:
            commit, _, target = token.partition(" ")
        try:
            entries, following = await self._server.ask("list", place.url, target, list[_Entry], meter)
        except _NoEntryError:
            if token is not None:
                raise
            return Page([], None)
        wanted = [entry for entry in entries if entry.path.startswith(place.path)]
        return Page(sorted(self._pinned(place, commit, wanted)), following and f"{commit} {following}")

    async def read(self, info: ObjectInfo, offset: int, into: Sequence[memoryview], meter: Meter) -> None:
        place, name = _Place.of(info.url), _pin_name(info)
        commit = self._pins.get(name) or await self._search(place, name, meter)
        try:
            await self._server.read(self._download(place, commit, info.size), offset, into, meter)
        except ObjectChangedError:
            raise changed(info.url) from None
        except NotFoundError:  # the history was rewritten, and a later commit may still have the file
            if self._pins.get(name) == commit:
                del self._pins[name]
            commit = await self._search(place, name, meter)
            await self._server.read(self._download(place, commit, info.size), offset, into, meter)

    def _download(self, place: _Place, commit: str, size_bytes: int) -> ObjectInfo:
        """Return a file as the web server has it. A commit never changes, so only the size is left to check."""
        kind = "" if place.kind == "models" else f"/{place.kind}"
        path = f"{kind}/{place.repository}/resolve/{quote(commit, safe='')}/{escape(place.path)}"
        return ObjectInfo(self._server.root + self._server.base_path + path, size_bytes, "unknown ")

    async def _search(self, place: _Place, name: int, meter: Meter) -> str:
        """Return a commit with a version that this origin has not listed, such as a manifest's.

        Whole folders are asked for, which pins the neighbours that are read next.
        """
        async with self._searching, contextlib.aclosing(self._candidates(place, meter)) as commits:
            searched = set[str]()
            while name not in self._pins:
                if (commit := await anext(commits, None)) is None:
                    raise changed(place.url)
                target = None if commit in searched else place.api("tree", commit, place.folder)
                searched.add(commit)
                with contextlib.suppress(NotFoundError):
                    while target:
                        entries, target = await self._server.ask("list", place.url, target, list[_Entry], meter)
                        self._pinned(place, commit, entries)
            return put_last(self._found_in, place.start, self._pins[name], _MAX_REPOSITORIES)

    async def _candidates(self, place: _Place, meter: Meter) -> AsyncGenerator[str, None]:
        if last := self._found_in.get(place.start):
            yield last
        yield (head := await self._commit(place, meter))
        if head != place.revision:
            history: list[_Commit] = []
            with contextlib.suppress(NotFoundError):  # a mirror may have no history
                history, _ = await self._server.ask("list", place.url, place.api("commits", head), list[_Commit], meter)
            for commit in history[:_SEARCHED_COMMITS]:
                yield commit.id

    async def write(self, key: str, body: Body, meter: Meter) -> None:
        await (await self._through_fsspec()).write(key, body, meter)

    async def _through_fsspec(self) -> Origin:
        """Return `huggingface_hub`'s filesystem, which makes commits and reads the Hub's storage buckets."""
        if self._access.provider:
            raise AccessError(
                "the daemon is another user's, and only reads hf:// repositories for you: "
                "use tiercache.connect(in_process=True), or a daemon of your own"
            )
        await self._log_in()
        options = msgspec.json.encode({"endpoint": self._hub, "token": self._token or False}).decode()
        origin = await FsspecOrigin.open(self.root, Access(Identity({"FSSPEC_HF": options}), None))
        origin.endpoint = self.endpoint
        return origin
