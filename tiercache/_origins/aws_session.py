"""One identity's AWS credentials and bucket locations, resolved once for all of its processes."""

import asyncio
import contextlib
import json
import logging
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from tiercache._base.identity import Identity
from tiercache._origins.base import TransientError
from tiercache.errors import AccessError, ConfigError

log = logging.getLogger("tiercache")

_RESOLVER = str(Path(__file__).with_name("aws_resolver.py"))
_RESOLVE_SECONDS = 60
_RENEW_EARLY_SECONDS = 240
_RECHECK_SECONDS = 1.0


class Location(msgspec.Struct):
    url: str
    region: str
    service: str
    endpoint: str
    partition: str
    ca_bundle: str | None


class Keys(msgspec.Struct, frozen=True):
    access_key: str
    secret_key: str
    token: str | None
    expires_at: float | None

    def __repr__(self) -> str:
        return "Keys(...)"


class _Answer(msgspec.Struct):
    location: Location | None = None
    credentials: Keys | None = None
    error: str | None = None


class AwsSession:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self._keys: Keys | None = None
        self._problem: str | None = None
        self._lock = asyncio.Lock()
        self._asked_at = -math.inf
        self._renew_at = math.inf
        self._checked_at = 0.0
        self._files: list[tuple[int, int]] = []
        self._renewal: asyncio.Task[None] | None = None

    async def locate(self, bucket: str, region: str | None = None) -> Location:
        async with self._lock:
            answer = await self._ask(bucket, region, self._keys is None and not self.identity.anonymous)
        if answer.location is None:
            raise ConfigError(f"cannot reach s3://{bucket}: {answer.error}. Check the URL and the AWS settings")
        return answer.location

    async def keys(self, url: str) -> Keys:
        """Valid keys. They are renewed ahead of their expiry, without holding requests up."""
        now = time.time()
        if now - self._checked_at > _RECHECK_SECONDS:
            self._checked_at = now
            if self._keys is not None and self._file_stamps() != self._files:
                await self.renew(self._keys)
        if self._keys is None or now >= (self._keys.expires_at or math.inf):
            await self.renew(self._keys)
        elif now >= self._renew_at and (self._renewal is None or self._renewal.done()):
            self._renewal = asyncio.create_task(self.renew(self._keys))
        if self._keys is None:
            raise AccessError(
                f"no AWS credentials for {url}{f' ({self._problem})' if self._problem else ''}: set AWS_PROFILE "
                "or AWS_ACCESS_KEY_ID, or for a public bucket --no-sign-request (TIERCACHE_NO_SIGN_REQUEST=1)"
            )
        if self._problem and time.time() >= (self._keys.expires_at or math.inf):
            raise TransientError(f"the AWS credentials expired, and renewing them failed ({self._problem})")
        return self._keys

    async def renew(self, stale: Keys | None) -> None:
        """Resolve again, unless another request has just done so."""
        async with self._lock:
            recent = time.monotonic() - self._asked_at < _RECHECK_SECONDS
            if self._keys is stale and (not recent or self._file_stamps() != self._files):
                await self._ask(None, None, True)

    def differs(self, keys: Keys | None) -> bool:
        return self._keys != keys

    def _file_stamps(self) -> list[tuple[int, int]]:
        environment = self.identity.environment
        stamps = []
        for name, default in (("AWS_SHARED_CREDENTIALS_FILE", "credentials"), ("AWS_CONFIG_FILE", "config")):
            with contextlib.suppress(OSError):
                found = os.stat(environment.get(name) or f"{environment.get('HOME')}/.aws/{default}")
                stamps.append((found.st_ino, found.st_mtime_ns))
        return stamps

    async def _ask(self, bucket: str | None, region: str | None, credentials: bool) -> _Answer:
        question = {
            "bucket": bucket,
            "region": region,
            "credentials": credentials,
            "profile": self.identity.profile,
        }
        stamps = self._file_stamps()
        answer = await asyncio.to_thread(self._run_resolver, json.dumps(question).encode())
        if credentials:
            self._asked_at, self._files, self._problem = time.monotonic(), stamps, answer.error
            if answer.error and self._keys:
                log.warning("cannot renew AWS credentials: %s", answer.error)
            self._keys = answer.credentials or self._keys
            left = ((self._keys and self._keys.expires_at) or math.inf) - time.time()
            self._renew_at = time.time() + max(left - _RENEW_EARLY_SECONDS, left * 0.75)
        return answer

    def _run_resolver(self, question: bytes) -> _Answer:
        try:
            result = subprocess.run(
                [sys.executable, "-P", _RESOLVER],
                input=question,
                capture_output=True,
                env=self.identity.process_environment(),
                timeout=_RESOLVE_SECONDS,
            )
            if result.returncode:
                return _Answer(error=result.stderr.decode(errors="replace").strip().rpartition("\n")[2])
            return msgspec.json.decode(result.stdout, type=_Answer)
        except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
            return _Answer(error=str(error))
