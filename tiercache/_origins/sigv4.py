"""AWS Signature Version 4 for S3 requests.

botocore's signer derives its key anew for each request, which halves the rate of small GETs. This
one keeps the day's key. Tests hold it to botocore's signatures and to a real MinIO server.
"""

import hashlib
import hmac
import time

EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()


class Signer:
    def __init__(
        self, access_key: str, secret_key: str, token: str | None, region: str, service: str, is_session: bool = False
    ) -> None:
        """`is_session` is for the keys of an S3 Express session, whose token goes in a header of its own."""
        self._token_header = "x-amz-s3session-token" if is_session else "x-amz-security-token"
        self._access_key, self._secret_key, self._token = access_key, secret_key, token
        self._region, self._service = region, service
        self._second = -1
        self._stamp = self._scope = ""
        self._mac = hmac.new(b"", digestmod="sha256")

    def _set_time(self, second: int) -> None:
        self._second, self._stamp = second, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(second))
        scope = f"{self._stamp[:8]}/{self._region}/{self._service}/aws4_request"
        if scope != self._scope:
            key = f"AWS4{self._secret_key}".encode()
            for part in scope.split("/"):
                key = hmac.digest(key, part.encode(), "sha256")
            self._scope, self._mac = scope, hmac.new(key, digestmod="sha256")

    def headers(
        self,
        method: str,
        host: str,
        path: str,
        query: str,
        requester_pays: bool,
        now: float,
        payload: str = EMPTY_SHA256,
    ) -> str:
        """The header lines that authorise a request.

        `path` and the sorted `query` are already quoted, and `payload` is the body's SHA-256 in hex.
        """
        if int(now) != self._second:
            self._set_time(int(now))
        names = "host;x-amz-content-sha256;x-amz-date"
        lines = f"x-amz-content-sha256:{payload}\nx-amz-date:{self._stamp}\n"
        if requester_pays:
            names, lines = f"{names};x-amz-request-payer", f"{lines}x-amz-request-payer:requester\n"
        if self._token:
            names, lines = f"{names};{self._token_header}", f"{lines}{self._token_header}:{self._token}\n"
        request = f"{method}\n{path}\n{query}\nhost:{host}\n{lines}\n{names}\n{payload}"
        mac = self._mac.copy()
        digest = hashlib.sha256(request.encode()).hexdigest()
        mac.update(f"AWS4-HMAC-SHA256\n{self._stamp}\n{self._scope}\n{digest}".encode())
        return lines.replace("\n", "\r\n") + (
            f"Authorization: AWS4-HMAC-SHA256 Credential={self._access_key}/{self._scope}, "
            f"SignedHeaders={names}, Signature={mac.hexdigest()}\r\n"
        )
