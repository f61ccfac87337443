"""A program that asks botocore where a bucket is, and for credentials, and prints them as JSON.

It runs with one client's environment. botocore reads `os.environ` in many places, so a process of
its own is the only way to give each client exactly the standard chain. It also keeps botocore's
memory and blocking calls out of the daemon. It imports nothing of tiercache, to start sooner.
"""

import json
import sys
from typing import Any


class _Captured(BaseException):
    """Carries a request out of botocore before it is sent."""


def _locate(session: Any, bucket: str, region: str | None) -> dict[str, Any]:
    import botocore
    from botocore.config import Config

    client = session.create_client("s3", region_name=region, config=Config(signature_version=botocore.UNSIGNED))
    found = {
        "region": client.meta.region_name,
        "service": "s3",
        "endpoint": client.meta.endpoint_url,
        "partition": client.meta.partition,
        "ca_bundle": session.get_config_variable("ca_bundle"),
    }

    def capture(request: Any, **_: object) -> None:
        raise _Captured(request.url)

    client.meta.events.register("before-send.s3", capture)
    try:
        client.list_objects_v2(Bucket=bucket)
    except _Captured as captured:
        found["url"] = str(captured).partition("?")[0].rstrip("/")
    if found["region"] in (None, "aws-global"):
        found["region"] = "us-east-1"
    return found


def _credentials(session: Any) -> dict[str, Any] | None:
    credentials = session.get_credentials()
    if credentials is None:
        return None
    # Asking for frozen keys would fetch short-lived ones a second time, just after the first.
    keys = getattr(credentials, "_frozen_credentials", None) or credentials.get_frozen_credentials()
    expiry = getattr(credentials, "_expiry_time", None)
    return {
        "access_key": keys.access_key,
        "secret_key": keys.secret_key,
        "token": keys.token,
        "expires_at": expiry.timestamp() if expiry else None,
        "fixed": credentials.method == "env" and not expiry,
    }


def main() -> None:
    import botocore.session

    question = json.loads(sys.stdin.readline())
    answer: dict[str, Any] = {}
    try:
        session = botocore.session.Session(profile=question["profile"])
        if question["bucket"]:
            answer["location"] = _locate(session, question["bucket"], question["region"])
        if question["credentials"]:
            answer["credentials"] = _credentials(session)
    except Exception as error:
        answer["error"] = " ".join(str(error).split())
    sys.stdout.write(f"\n{json.dumps(answer)}")  # on a line of its own, whatever a plugin printed


if __name__ == "__main__":
    main()
