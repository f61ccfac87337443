"""What clients ask of the daemon. The answers are in `replies`. No I/O.

Fields that a side does not know are ignored, so adding one with a default needs no new version.
A client has one request open at a time. `Working` and `Notice` may come before any reply.
"""

from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from tiercache import errors
from tiercache._base.findings import WarmingOutcome
from tiercache._base.identity import Guest, Identity
from tiercache._base.objects import ObjectInfo, PageQuery
from tiercache._base.ranges import Ints, Ranges
from tiercache._cost.usage import Counting

VERSION = 3
YOURS, NOT_YOURS, UNSTAGED = -1, -2, -3

_Count = Annotated[int, msgspec.Meta(ge=0)]
Stage = Literal["job", "read", "decode", "command"]
"""Who makes a request: a job's own code, a loader that reads ahead or decodes, or a `tiercache` command."""


class ProtocolError(errors.DaemonError):
    """The other side sent something that is not this protocol."""


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    pass


class Target(msgspec.Struct, omit_defaults=True):
    """Packed ranges, whose rows number an opened table, exact `objects`, or the current versions of `urls`.

    Ranges of `urls` are clipped to their objects, and a negative length reads to the end.
    """

    ranges: bytes
    table: int = 0
    objects: list[ObjectInfo] | None = None
    urls: list[str] | None = None


class Hello(Message):
    """Opens a connection. `Welcome` answers, with the arena. Both keep the field `protocol` in every version."""

    protocol: int
    identity: Identity | None = None
    job: str = ""
    metadata_ttl: float | None = None
    retry_seconds: float = 300
    job_cap_usd: float | None = None
    day_cap_usd: float | None = None
    guest: Guest | None = None
    client: str = ""
    """The same on all of one process's connections."""
    ram_limit: int | None = None
    disk_limit: int | None = None
    opening: str = ""
    """A random name for the opening of a dataset that has no job yet, to which this connection's counts belong."""
    has_peers: bool = False


class AssignOpening(Message):
    """Move the counts of an opening to this connection's job. Answered by `Done`."""

    opening: str


class Alive(Message):
    """The client is not frozen, so it keeps its claims. No reply."""


class Open(Message):
    """Brings an array file with a table of objects, to be known by this number on this connection.

    The rows of a table that has `derived.*` arrays are blocks of its objects: see `engine.context.BlockSource`.
    """

    table: int
    dataset: str
    size_bytes: _Count


class Close(Message):
    """Forgets a table. No reply."""

    table: int


class Read(Message):
    """Answered by `Pieces`, each of which is met with `Release`. With a step, it follows the plan.

    Of derived blocks only the cached parts come. For a read that `is_exact`, no neighbouring bytes are fetched.
    """

    target: Target
    indexing: bool = False
    epoch: int = 0
    step: int = -1
    is_exact: bool = False
    counting: Counting = Counting.SERVED
    is_metered: bool = False
    """Whether the client counts this read itself. The reply then has `Progress`, and no other plan is credited."""


class Release(Message):
    has_failed: bool = False


class Begin(Message):
    """Replaces this connection's plan with an empty one. No reply."""

    window_bytes: _Count = 0
    is_scan: bool = False
    """Whether it reads objects from start to end at full speed, so that its look-ahead needs no tuning."""


class Expect(Message):
    """Adds reads to the plan, as `engine.plans.Steps` describes them. No reply."""

    target: Target
    epoch: int
    step: _Count
    epoch_bytes: _Count = 0
    runs: bytes = b""
    indexing: bool = False


class Advance(Message):
    """Everything due by `step` has been read. No reply."""

    epoch: int
    step: int


class Waited(Message):
    """A loader ran for so long since it last said, and its consumer waited for these causes. No reply."""

    seconds: float
    waits: dict[str, float]


class Waiting(Message):
    """A loader's consumer has waited for `whole_seconds` so far, of which `seconds` are new, for a batch in `stage`.

    `Done` names the cause that was counted: what that stage's reads wait for, and `otherwise` if they do not wait.
    """

    seconds: float
    whole_seconds: float
    stage: Stage
    otherwise: str


class SetStage(Message):
    """Says who makes the following requests. A connection starts with "job". No reply."""

    stage: Stage


class GetProgress(Message):
    pass


class List(Message):
    """Lists a prefix. `Done` answers, with a table of objects. Only an open has `asked_after`: see `freshness`."""

    prefix: str
    asked_after: float | None = None
    limit: int | None = None
    """Once the store has listed so many objects, the listing is given up, and the answer has no table."""


class Browse(Message):
    """Asks for one page of a listing. `Objects` answers."""

    query: PageQuery
    asked_after: float | None = None


class Stat(Message):
    urls: list[str]
    asked_after: float | None = None
    skips_absent: bool = False


class CreateFile(Message):
    """Asks for a scratch file, which `WriteFile` then fills. `Counts` answers both: 1 to go on, or 0 to give up."""

    size_bytes: Annotated[int, msgspec.Meta(ge=1)]


class WriteFile(Message):
    offset: _Count
    data: bytes


class FinishFile(Message):
    """Ends the writing of a scratch file. `Done` answers, with that file for reading."""


class GetEndpoints(Message):
    roots: list[str]


class Write(Message):
    """Uploads the file that comes with it to the store, as this object."""

    url: str


class GetFile(Message):
    """Asks for a stored file. `Done` without one means that the caller should make it, and `Put` it."""

    name: str
    only_look: bool = False


class Put(Message):
    """Ends the claim that `GetFile` gave. If a file comes with it, the daemon stores that under the name."""

    name: str


class DerivedEntries(msgspec.Struct, omit_defaults=True):
    """Rows of an opened table of blocks, or low-priority entries that are made from rows of a table of objects.

    Only low-priority entries have a `recipe` and `names`. Blocks have `lengths` only once they are made.
    """

    table: int
    rows: list[_Count]
    lengths: list[_Count] = []
    recipe: str = ""
    names: list[int] = []


class ClaimDerived(Message):
    """Claims at most so many of these blocks. It waits until one of them is whole, or can be claimed.

    Answered by `Counts`, for each block: its length where it is whole, else `YOURS` or `NOT_YOURS`.
    """

    entries: DerivedEntries
    most: Annotated[int, msgspec.Meta(ge=1)]


class PutDerived(Message):
    """Ends the connection's claims, and brings a file: these entries end to end, and then one byte.

    With `is_reused`, the file may be longer, and the client writes it again once it has the answer.
    Answered by `Counts`: the entries that the cache has no room for.
    """

    entries: DerivedEntries
    is_reused: bool = False


class ReadDerived(Message):
    """Asks for `spans` (packed offsets and lengths) of low-priority entries. Without spans, it only looks for them.

    Answered like `Read`. The reply's `lengths` has for each entry: its span's length where that comes; `UNSTAGED`
    where it is cached, but does not come now; `YOURS` where the cache would keep it; and otherwise `NOT_YOURS`.
    """

    entries: DerivedEntries
    spans: bytes = b""
    source_bytes: _Count = 0


class BeginWarming(Message):
    """Starts this connection's warm, which ends with `EndWarming`, or else is interrupted with the connection."""

    urls: list[str]
    only_check: bool = False
    early_folders: list[str] = []
    """It takes all the data in these, so fetching may start while this process lists them."""


class Warm(Message):
    """Checks one part of a warm, or after `FitWarming` fetches it. A check also works outside any warm."""

    target: Target
    only_check: bool = False


class FitWarming(Message):
    """Asks whether the parts checked so far fit. If they do, or with `best_effort`, a warm that fetches starts."""

    pin_seconds: float = 0
    best_effort: bool = False
    derived_share: Annotated[float, msgspec.Meta(ge=0, le=1e6)] = 0
    """How many bytes a job is expected to decode from each stored byte. It changes only the size advice."""


class EndWarming(Message):
    outcome: WarmingOutcome
    detail: str = ""
    cached_bytes: int | None = None


class Evict(Message):
    """Erases `everything`, or the `UrlSelection` whose file comes with it. `Counts` answers, with the bytes."""

    everything: bool = False


class GetContents(Message):
    """Asks what is cached of some objects, which it selects as `Evict` does. `Contents` answers."""

    everything: bool = False


class Verify(Message):
    """Checks the whole disk tier. `Counts` answers, with the bytes read and the extents found damaged."""


class Reserve(Message):
    """Asks for a local copy's folder, which `Done` names. Until the connection closes, it may be left half written."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    room_bytes: _Count
    url: str = ""


class GetLedger(Message):
    with_timeline: bool = False


class GetFleetLedger(Message):
    """Asks for the ledgers of this node and its peers, added up."""


class SuggestPeers(Message):
    """Names the nodes that a scheduler knows of, for a daemon whose settings name none."""

    addresses: list[str]


class GetStatus(Message):
    pass


class ProvideCredentials(Message):
    """A guest's answer to the last `Question`, if there was one. The next comes when the daemon has one."""

    answer: dict[str, Any] | None = None


class Stop(Message):
    pass


Request = (
    Hello | Open | Close | Read | Release | Begin | Expect | Advance | Waited | List | Stat
    | Browse | GetFile | Put | Warm
    | Evict | Verify | Reserve | GetProgress | GetLedger | GetStatus | GetEndpoints | Write | ProvideCredentials
    | Stop | ClaimDerived | PutDerived | ReadDerived
    | Alive | Waiting | SetStage | BeginWarming | FitWarming | EndWarming | GetContents
    | AssignOpening | CreateFile | WriteFile | FinishFile
    | GetFleetLedger | SuggestPeers
)  # fmt: skip
UNANSWERED = (SetStage, Close, Release, Begin, Expect, Advance, Waited, Alive)

REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)


def pack(*columns: NDArray[Any]) -> bytes:
    return np.concatenate(columns, dtype=np.int64).tobytes()


def unpack(raw: bytes, count: int) -> Ints:
    """Return the `count` columns that `pack` was given, read-only."""
    if len(raw) % (8 * count):
        raise ProtocolError("a message has columns of unequal lengths")
    return np.frombuffer(raw, np.int64).reshape(count, -1)


def pack_ranges(ranges: Ranges) -> bytes:
    return pack(ranges.rows, ranges.offsets, ranges.lengths)


def mismatch(daemon_version: int, client_version: int) -> errors.DaemonError:
    return errors.DaemonError(
        f"the daemon speaks protocol {daemon_version}, and this client {client_version}: "
        "run `tiercache stop`, or give this job another TIERCACHE_DIR"
    )
