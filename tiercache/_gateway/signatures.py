"""Checking AWS Signature Version 4, in a request's headers or in a presigned URL. No I/O."""

import functools
import hashlib
import hmac
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

from tiercache._gateway.documents import S3Error

_ALGORITHM = "AWS4-HMAC-SHA256"
_HEADER = re.compile(rf"{_ALGORITHM} +Credential=([^, ]+), *SignedHeaders=([^, ]+), *Signature=(\w+)")
_CREDENTIAL = re.compile(r"([^/]+)/((\d{8})/[^/]*/s3/aws4_request)")
_STAMP = re.compile(r"\d{8}T\d{6}Z")
_EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
_SKEW_SECONDS = 15 * 60
_LONGEST_SECONDS = 7 * 24 * 3600
_REMEDY = "use the keys that this gateway gave"

Pairs = Sequence[tuple[str, str]]
Headers = Callable[[str], Iterable[str]]
"""Gives the values of a header, by its name in lower case."""


class _Claim(NamedTuple):
    credential: str
    names: str
    signature: str
    stamp: str
    payload: str
    expires_seconds: int | None = None


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _claim(query: Pairs, headers: Headers) -> _Claim:
    authorization, fields = "".join(headers("authorization")), dict(query)
    if match := _HEADER.fullmatch(authorization):
        payload = "".join(headers("x-amz-content-sha256")) or _EMPTY_SHA256
        return _Claim(match[1], match[2], match[3], "".join(headers("x-amz-date")), payload)
    if authorization.startswith(_ALGORITHM):
        raise S3Error(400, "AuthorizationHeaderMalformed", "The authorization header is malformed.")
    if fields.get("X-Amz-Algorithm") == _ALGORITHM:
        parts = ("Credential", "SignedHeaders", "Signature", "Date", "Expires")
        credential, names, signature, stamp, expires = (fields.get(f"X-Amz-{part}", "") for part in parts)
        if not re.fullmatch("[0-9]{1,6}", expires) or int(expires) > _LONGEST_SECONDS:
            raise S3Error(400, "AuthorizationQueryParametersError", "X-Amz-Expires must be at most a week, in seconds.")
        return _Claim(credential, names, signature, stamp, "UNSIGNED-PAYLOAD", int(expires))
    if authorization or "Signature" in fields:
        message = f"The authorization mechanism you have provided is not supported. Please use {_ALGORITHM}."
        raise S3Error(400, "InvalidRequest", message)
    raise S3Error(403, "AccessDenied", f"The tiercache gateway serves no unsigned request: {_REMEDY}.")


@functools.lru_cache(16)
def _time_of(stamp: str) -> float:
    try:
        return datetime.fromisoformat(stamp if _STAMP.fullmatch(stamp) else "").timestamp()
    except ValueError:
        raise S3Error(403, "AccessDenied", "AWS authentication requires a valid x-amz-date header.") from None


def _check_time(claim: _Claim, now: float) -> None:
    age_seconds = now - _time_of(claim.stamp)
    if age_seconds < -_SKEW_SECONDS or (claim.expires_seconds is None and age_seconds > _SKEW_SECONDS):
        raise S3Error(403, "RequestTimeTooSkewed", "The request's time is over 15 minutes from the current time.")
    if claim.expires_seconds is not None and age_seconds > claim.expires_seconds:
        raise S3Error(403, "AccessDenied", "Request has expired")


class Verifier:
    """Accepts the signatures of one key pair, for any region."""

    def __init__(self, access_key: str, secret_key: str) -> None:
        self._access_key, self._secret_key = access_key, secret_key
        self._mac_of = functools.lru_cache(16)(self._derive)

    def _derive(self, scope: str) -> hmac.HMAC:
        key = f"AWS4{self._secret_key}".encode()
        for part in scope.split("/"):
            key = hmac.digest(key, _bytes(part), "sha256")
        return hmac.new(key, digestmod="sha256")

    def check(self, method: str, raw_path: str, query: Pairs, headers: Headers, now: float) -> None:
        """Raise `S3Error` unless the request is signed with the key pair. `query` is decoded."""
        claim = _claim(query, headers)
        credential, names = _CREDENTIAL.fullmatch(claim.credential), claim.names.split(";")
        if not credential or "host" not in names:
            raise S3Error(400, "AuthorizationHeaderMalformed", "The signature must be for s3, and cover the host.")
        if credential[1] != self._access_key:
            raise S3Error(403, "InvalidAccessKeyId", f"The access key is not this tiercache gateway's: {_REMEDY}.")
        _check_time(claim, now)
        fields = sorted((quote(name, ""), quote(value, "")) for name, value in query if name != "X-Amz-Signature")
        rest = "\n".join(
            [
                "&".join(f"{name}={value}" for name, value in fields),
                *[f"{name}:{' '.join(','.join(headers(name)).split())}" for name in names],
                f"\n{claim.names}\n{claim.payload}",
            ]
        )
        scope = credential[2]

        def signs(path: str) -> bool:
            digest = hashlib.sha256(_bytes(f"{method}\n{path}\n{rest}")).hexdigest()
            text = _bytes(f"{_ALGORITHM}\n{claim.stamp}\n{scope}\n{digest}")
            (mac := self._mac_of(scope).copy()).update(text)
            return hmac.compare_digest(mac.hexdigest().encode(), _bytes(claim.signature))

        # Some clients send a character such as `=` as it is, and sign its escape.
        if credential[3] != claim.stamp[:8] or not (
            signs(raw_path) or signs(quote(unquote_to_bytes(_bytes(raw_path))))
        ):
            raise S3Error(403, "SignatureDoesNotMatch", f"The request's signature does not match: {_REMEDY}.")
