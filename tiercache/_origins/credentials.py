"""Credentials that a helper program resolves, once for all of an identity's processes, and renews in time."""

import asyncio
import contextlib
import json
import logging
import math
import os
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec

from tiercache._base.extras import MissingExtraError
from tiercache._base.identity import Identity
from tiercache._origins.base import CredentialProvider, TransientError
from tiercache._origins.single_flight import SingleFlight
from tiercache._origins.threads import Threads
from tiercache.errors import AccessError

log = logging.getLogger("tiercache")

_RESOLVE_SECONDS = 60
_STAT_SECONDS = 2
_RENEW_EARLY_SECONDS = 240
_RECHECK_SECONDS = 1.0


class Secret(msgspec.Struct, frozen=True, kw_only=True):
    expires_at: float | None = None
    fixed: bool = False
    """Whether resolving again can only give the same."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


S = TypeVar("S", bound=Secret)


class Login(ABC, Generic[S]):
    """Gets credentials from a helper program, which prints JSON with `credentials` (an `S`, or null) or an `error`.

    With `is_unfit`, the error is that this Python installation cannot run the helper.
    """

    cloud: str
    library: str
    """The module that the helper needs."""
    remedy: str
    """How to provide credentials."""

    def __init__(
        self, identity: Identity, kind: type[S], files: Sequence[str], provider: CredentialProvider | None
    ) -> None:
        """A change to one of `files` makes it resolve again. With a `provider`, it touches no file and runs nothing."""
        self.identity, self._kind, self._provider = identity, kind, provider
        self._files = () if provider else files
        self._keys: S | None = None
        self._problem: str | None = None
        self._lock = asyncio.Lock()
        self._helpers, self._stats = Threads(2, 2 * _RESOLVE_SECONDS), Threads(1, _STAT_SECONDS)
        self._asked_at = self._checked_at = -math.inf
        self._renew_at = math.inf
        self._stamps: list[tuple[int, int, int]] = []
        self._renewal: SingleFlight[None] = SingleFlight()

    @abstractmethod
    async def _resolve(self) -> None:
        """Call `_ask` for credentials."""

    def ready_keys(self) -> S | None:
        """Return what `keys` would, or None if that has something to check or renew first."""
        now, keys = time.time(), self._keys
        if keys is None or now >= min(self._renew_at, keys.expires_at or math.inf):
            return None
        return keys if keys.fixed or abs(now - self._checked_at) <= _RECHECK_SECONDS else None

    async def keys(self, url: str) -> S:
        """Return valid keys. They are renewed ahead of their expiry, without holding requests up."""
        now = time.time()
        if abs(now - self._checked_at) > _RECHECK_SECONDS:
            self._checked_at, keys = now, self._keys
            if keys is not None and not keys.fixed and await self._file_stamps() != self._stamps:
                await self.renew(keys)
        if self._keys is None or now >= (self._keys.expires_at or math.inf):
            await self.renew(self._keys)
        elif now >= self._renew_at:
            self._begin_renewal(self._keys)
        if self._keys is None:
            raise AccessError(
                f"no {self.cloud} credentials for {url}{f' ({self._problem})' if self._problem else ''}: "
                f"{self.remedy}, or for public data --no-sign-request (TIERCACHE_NO_SIGN_REQUEST=1)"
            )
        if self._problem and time.time() >= (self._keys.expires_at or math.inf):
            raise TransientError(f"the {self.cloud} credentials expired, and renewing them failed ({self._problem})")
        return self._keys

    async def renew(self, stale: S | None) -> bool:
        """Resolve again, unless another request has just done so. Returns whether there are other keys now."""
        if self._keys is stale and not (stale and stale.fixed):
            await asyncio.shield(self._begin_renewal(stale))  # a cancelled request must not waste the answer
        return self._keys != stale

    def _begin_renewal(self, stale: S | None) -> "asyncio.Task[None]":
        async def renew() -> None:
            async with self._lock:
                recent = time.monotonic() - self._asked_at < _RECHECK_SECONDS
                if self._keys is stale and (not recent or await self._file_stamps() != self._stamps):
                    await self._resolve()

        return self._renewal.start(renew)

    async def _file_stamps(self) -> list[tuple[int, int, int]]:
        def look() -> list[tuple[int, int, int]]:
            stamps = []
            for path in self._files:
                with contextlib.suppress(OSError):
                    found = os.stat(path)
                    stamps.append((found.st_ino, found.st_size, found.st_mtime_ns))
            return stamps

        try:
            return await self._stats.run(look, "the credentials file")
        except TransientError:  # home directories are often on NFS, which can hang
            return self._stamps

    async def _ask(self, topic: str, question: Mapping[str, object], credentials: bool = True) -> dict[str, Any]:
        """Run a helper, with `_lock` held, and keep the credentials if they were asked for."""
        stamps = await self._file_stamps()
        if self._provider:
            answer = await self._provider(topic, question)
        else:
            answer = await self._helpers.run(
                lambda: run_helper(self.identity, topic, question), "the credential helper"
            )
        has_keys = self._keys is not None and time.time() < (self._keys.expires_at or math.inf)
        if answer.get("is_unfit") and not self._provider and not (credentials and has_keys):
            raise MissingExtraError(f"cannot resolve the {self.cloud} credentials: {answer['error']}", self.library)
        if credentials:
            self._asked_at, self._stamps, self._problem = time.monotonic(), stamps, answer.get("error")
            if self._problem and self._keys:
                log.warning("cannot renew the %s credentials: %s", self.cloud, self._problem)
            if answer.get("credentials"):
                self._keys = msgspec.convert(answer["credentials"], self._kind)
            left = ((self._keys and self._keys.expires_at) or math.inf) - time.time()
            self._renew_at = time.time() + max(left - _RENEW_EARLY_SECONDS, left * 0.75)
        return answer


def run_helper(identity: Identity, topic: str, question: Mapping[str, object]) -> dict[str, Any]:
    """The answer of the program for `topic`, run as this process's user. It blocks."""
    try:
        result = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name(f"{topic}_resolver.py"))],
            input=f"{json.dumps(question)}\n".encode(),  # a line, since a fork meanwhile would keep the pipe open
            capture_output=True,
            env=identity.process_environment(),
            timeout=_RESOLVE_SECONDS,
        )
        if result.returncode:
            last_line = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return {
                "error": last_line or f"the helper ended with status {result.returncode}",
                "is_unfit": result.returncode > 0,
            }
        return msgspec.json.decode(result.stdout.rpartition(b"\n")[2], type=dict[str, Any])
    except subprocess.TimeoutExpired:
        return {"error": f"resolving them took over {_RESOLVE_SECONDS} s"}
    except FileNotFoundError:
        return {"error": f"{sys.executable} has been deleted", "is_unfit": True}
    except (OSError, msgspec.DecodeError) as error:
        return {"error": str(error)}
