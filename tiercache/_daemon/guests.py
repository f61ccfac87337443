"""Clients of other users: who is let in, and how the daemon asks them for their credentials."""

import asyncio
import fcntl
import os
import stat
import time
from collections.abc import Mapping
from typing import Any

from tiercache._base import linux
from tiercache._base.arrayfile import SEALS
from tiercache._protocol import replies
from tiercache._protocol.sockets import Peer
from tiercache.errors import DaemonError

_ARENA_SEALS = linux.SEAL_SHRINK | linux.SEAL_GROW | linux.SEAL_FUTURE_WRITE
_ANSWER_SECONDS = 75.0
_NEXT_PROVIDER_SECONDS = 10.0
_POLL_SECONDS = 0.05

Answer = dict[str, Any]


def admit(peer: Peer, gid: int | None, arena_fd: int) -> None:
    """Raise unless the peer is this user, root, or in the daemon's group."""
    if peer.uid in (os.geteuid(), 0):
        return
    if gid is None:
        raise DaemonError(
            "this daemon belongs to another user: give TIERCACHE_DIR a directory of your own, "
            "or have the daemon started with TIERCACHE_GROUP"
        )
    if gid not in peer.groups:
        raise DaemonError(f"this daemon is for the group {gid}, and user {peer.uid} is not in it: join the group")
    if not linux.has_seals(arena_fd, _ARENA_SEALS):
        raise DaemonError("this kernel cannot keep clients from writing the cache: a group needs Linux 5.1")


def check_unchangeable(fd: int) -> None:
    """Raise if the sender can still change this file, which would corrupt it for others or crash whoever maps it."""
    found = os.fstat(fd)
    is_from_metadata_store = (
        stat.S_ISREG(found.st_mode)
        and found.st_uid == os.geteuid()
        and not found.st_mode & 0o022
        and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    )
    if not (is_from_metadata_store or linux.has_seals(fd, SEALS)):
        raise DaemonError("a file from another user must be a sealed memfd")


class CredentialProviders:
    """The processes of one guest identity that wait to be asked. One answer serves them all."""

    def __init__(self) -> None:
        self._waiting: dict[object, asyncio.Future[replies.Question]] = {}
        self._asked: dict[object, asyncio.Future[Answer]] = {}

    async def next_question(self, provider: object, answer: Answer | None) -> replies.Question:
        """Take a credential provider's answer to its last question, and wait until there is another for it."""
        if (asked := self._asked.pop(provider, None)) and answer is not None and not asked.done():
            asked.set_result(answer)
        self._waiting[provider] = asyncio.get_running_loop().create_future()
        return await self._waiting[provider]

    def forget(self, provider: object) -> None:
        self._waiting.pop(provider, None)
        self._asked.pop(provider, None)

    async def ask(self, topic: str, question: Mapping[str, object]) -> Answer:
        """Ask one of a guest's processes for credentials, and the others in turn if it does not answer."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        started = asked_at = time.monotonic()
        while not answer.done():
            if (now := time.monotonic()) > started + _ANSWER_SECONDS:
                return {"error": f"the job did not resolve them within {_ANSWER_SECONDS:g} s"}
            if self._waiting and (answer not in self._asked.values() or now > asked_at + _NEXT_PROVIDER_SECONDS):
                provider, waiting = self._waiting.popitem()
                if not waiting.done():
                    waiting.set_result(replies.Question(topic, dict(question)))
                    self._asked[provider], asked_at = answer, now
            await asyncio.wait([answer], timeout=_POLL_SECONDS)
        return answer.result()
