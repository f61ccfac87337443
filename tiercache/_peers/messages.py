"""What daemons say to each other. Each reply has the `number` of its request."""

from typing import Annotated, Literal

import msgspec

from tiercache._base.objects import ObjectInfo
from tiercache._cost.usage import Entry

MAX_RANGES = 128

_Size = Annotated[int, msgspec.Meta(ge=0, lt=1 << 60)]
_Dollars = Annotated[float, msgspec.Meta(ge=0)]
Reason = Literal["no_identity", "no_access", "full", "failed"]
"""Why a read is declined. Only "failed" says nothing about the next one."""


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Hello(Message):
    """The first message each way. `instance` tells a daemon that it has called itself."""

    instance: str


class Read(Message):
    """Asks for ranges of objects in one bucket, which `store` names together with its endpoint.

    `store` is a keyed hash, so the owner can tell whether it has the same endpoint, but cannot be sent to another.
    """

    number: int
    store: bytes
    ranges: Annotated[list[tuple[ObjectInfo, _Size, _Size]], msgspec.Meta(min_length=1, max_length=MAX_RANGES)]
    dataset: str
    dataset_bytes: _Size
    job: str
    purpose: str
    job_cap_usd: _Dollars | None
    day_cap_usd: _Dollars | None
    is_for_guest: bool


class Data(Message):
    """Heads pieces of a read. Each has its position in the ranges laid end to end, and its length.

    `versions` is the checksum of the keys under which the owner read them: endpoints, URLs and versions.
    """

    number: int
    versions: int
    pieces: list[tuple[_Size, _Size]]


class Declined(Message):
    number: int
    reason: Reason


class Working(Message):
    """Sent several times a second while a read waits, so that a slow store is told from a frozen peer."""


class NewIdentity(Message):
    """Says that a job has brought the owner other credentials or endpoints, so it may serve what it has declined."""


class GetLedger(Message):
    pass


class Ledger(Message):
    """A page of a node's ledger. The last one is empty."""

    entries: list[Entry]


Any = Hello | Read | Data | Declined | Working | NewIdentity | GetLedger | Ledger
