"""Sessions of S3 Express One Zone: keys for one directory bucket, which last five minutes.

They are made and renewed as botocore does it, but through our own transport, so that the ledger counts each
CreateSession and the fetcher retries it.
"""

import functools
import time
from collections.abc import Awaitable, Callable
from datetime import datetime
from xml.etree import ElementTree

from tiercache._cost.meter import Meter
from tiercache._origins.aws_session import AwsKeys
from tiercache._origins.base import TransientError
from tiercache._origins.connection import Exchange
from tiercache._origins.replies import http_time
from tiercache._origins.single_flight import SingleFlight
from tiercache.errors import StoreError

_RENEW_EARLY_SECONDS = 45
_RENEW_AGAIN_SECONDS = 1.0


class ExpressSession:
    def __init__(self, create: Callable[[Meter], Awaitable[Exchange]]) -> None:
        """`create` sends a CreateSession request."""
        self._create = create
        self._keys: AwsKeys | None = None
        self._renew_at = self._expires_at = 0.0
        self._renewal: SingleFlight[AwsKeys] = SingleFlight()

    def ready_keys(self) -> AwsKeys | None:
        """Return the keys, unless they must be renewed first."""
        now = time.time()
        return self._keys if now < self._expires_at and (now < self._renew_at or self._renewal.is_running) else None

    async def keys(self, meter: Meter) -> AwsKeys:
        """Return valid keys. One request renews them shortly before they expire, while others use the old ones."""
        if keys := self.ready_keys():
            return keys
        keys = self._keys
        try:
            return await self._renewal.run(functools.partial(self._renew, meter))
        except StoreError:
            if keys is None or time.time() >= self._expires_at:
                raise
            self._renew_at = time.time() + _RENEW_AGAIN_SECONDS
            return keys

    def discard(self, keys: AwsKeys) -> None:
        """The bucket has refused these keys."""
        if self._keys is keys:
            self._keys = None

    async def _renew(self, meter: Meter) -> AwsKeys:
        asked_at = time.time()
        reply = await self._create(meter)
        try:
            answer = ElementTree.fromstring(bytes(reply.body))
            names = "AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration"
            access_key, secret_key, token, expiration = (answer.findtext(f".//{{*}}{name}", "") for name in names)
            expires_at = datetime.fromisoformat(expiration).timestamp()
        except (ElementTree.ParseError, ValueError):  # their messages could quote a key
            raise TransientError("the answer to CreateSession is not a session") from None
        seconds = expires_at - (http_time(reply.header(b"date")) or asked_at)  # this machine's clock may be off
        self._keys, self._expires_at = AwsKeys(access_key, secret_key, token), asked_at + seconds
        self._renew_at = self._expires_at - min(_RENEW_EARLY_SECONDS, seconds / 4)
        return self._keys
