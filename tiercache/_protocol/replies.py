"""What the daemon answers to the requests in `messages`. No I/O."""

from typing import Any

import msgspec

from tiercache import errors
from tiercache._base.findings import Fit, Held
from tiercache._base.objects import ObjectInfo
from tiercache._cost.timeline import Timeline
from tiercache._cost.usage import Entry, Usage
from tiercache._protocol.messages import Message


class Welcome(Message):
    protocol: int
    instance: str
    arena_bytes: int
    segment_bytes: int = 0


class Done(Message):
    text: str = ""


class Counts(Message):
    values: list[int]


class Failed(Message):
    kind: str
    text: str


class Unfit(Message):
    """The daemon's Python installation lacks what this request `needs`: see `extras.is_installed`.

    `settings` are the variables with which a client may start another daemon in its place, where one may.
    """

    text: str
    needs: str
    installation: list[str]
    settings: dict[str, str] | None = None


class Broken(Message):
    """The daemon met a fault of its own, and closes the connection. The request may work on another."""

    text: str


class Working(Message):
    """The daemon is alive, and a listing has found this many objects, or a warm has this many bytes cached."""

    count: int = 0


class Notice(Message):
    text: str


class Progress(Message):
    """What this connection has used and waited for so far, and how far ahead its plan is staged."""

    usage: Usage
    store_seconds: float
    disk_seconds: float
    lookahead_bytes: int


class Pieces(Message):
    """Locations in RAM: packed positions, addresses and lengths. Reads of `urls` also get each range's length.

    Those `on_disk` are positions and then a `segments.table_of`, and bring the directory of segments.
    They are never the last, and after a `Release` that has failed they come again, through RAM.
    """

    pieces: bytes
    last: bool
    lengths: bytes = b""
    progress: Progress | None = None
    on_disk: bool = False


class Objects(Message):
    """The objects that `Stat` asked about. `asked_at` is the latest time at which the store was asked for one."""

    objects: list[ObjectInfo]
    asked_at: float = 0.0
    modified: list[float] = msgspec.field(default_factory=list)
    """When each was written. Where the store does not say, it is when the store was asked, which cannot be earlier."""
    folders: list[str] = msgspec.field(default_factory=list)
    token: str | None = None
    """With `folders`, the rest of the page that `Browse` asked for."""


class Warmed(Message):
    """What is still absent, and what fetching it would take."""

    absent_bytes: int
    requests: int
    cost_usd: float
    capacity_bytes: int
    errors: list[str]
    is_capped: bool = False


class Fitted(Message):
    fit: Fit


class Contents(Message):
    total: Held
    rows: list[Held]


class Entries(Message):
    entries: list[Entry]
    timeline: Timeline | None = None
    nodes: int = 1
    unreachable: dict[str, str] = msgspec.field(default_factory=dict)
    """The peers whose ledgers are left out, and why."""


class Question(Message):
    """Asks a guest to resolve credentials, as `origins.guest_credentials.answer` describes."""

    topic: str
    details: dict[str, Any]


class Status(Message):
    facts: dict[str, Any]


Reply = (
    Welcome | Done | Counts | Failed | Broken | Working | Notice | Progress | Pieces | Objects | Warmed | Entries
    | Status | Question | Unfit | Fitted | Contents
)  # fmt: skip
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def failure(error: errors.TiercacheError) -> Failed:
    kind = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in errors.__all__)
    return Failed(kind, str(error).encode(errors="backslashreplace").decode())


def raised(reply: Failed) -> errors.TiercacheError:
    kind: type[errors.TiercacheError] = (
        getattr(errors, reply.kind) if reply.kind in errors.__all__ else errors.TiercacheError
    )
    return kind(reply.text)
