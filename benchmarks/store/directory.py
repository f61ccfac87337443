"""How the directory buckets of S3 Express One Zone differ: sessions, and what a listing may ask for."""

import time
from datetime import UTC, datetime

from tiercache._cli.demo.store import Call, Reply, failure


def is_directory(bucket: str) -> bool:
    return bucket.endswith("--x-s3")


class Sessions:
    def __init__(self) -> None:
        self._sessions: dict[str, tuple[str, float]] = {}  # the bucket and the expiry of each access key

    def create(self, bucket: str, seconds: float) -> Reply:
        key, expires_at = f"session-{time.time_ns()}", time.time() + seconds
        self._sessions[key] = bucket, expires_at
        expiration = datetime.fromtimestamp(expires_at, UTC).isoformat().replace("+00:00", "Z")
        body = (
            '<CreateSessionResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><Credentials>'
            f"<SessionToken>token-of-{key}</SessionToken><SecretAccessKey>secret</SecretAccessKey>"
            f"<AccessKeyId>{key}</AccessKeyId><Expiration>{expiration}</Expiration></Credentials></CreateSessionResult>"
        ).encode()
        return Reply(200, "Content-Type: application/xml\r\n", body, 0, len(body))

    def refusal(self, call: Call, access_key: str) -> Reply | None:
        if b"/s3express/aws4_request" not in call.headers.get(b"authorization", b""):
            return failure(403, "AccessDenied", "Access Denied")
        if token := call.headers.get(b"x-amz-s3session-token"):
            bucket, expires_at = self._sessions.get(access_key, ("", 0))
            if token != f"token-of-{access_key}".encode() or bucket != call.bucket or time.time() >= expires_at:
                return failure(403, "AccessDenied", "Access Denied")
        if "start-after" in call.query:
            return failure(501, "NotImplemented", "This bucket does not support start-after query parameter")
        if call.query.get("prefix", "")[-1:] not in ("", "/"):
            return failure(400, "InvalidRequest", "This bucket supports only prefixes that end in a delimiter")
        return None
