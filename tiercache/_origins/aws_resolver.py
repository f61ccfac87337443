"""A program that asks botocore where a bucket is, and for credentials, and prints them as JSON.

It runs with one client's environment. botocore reads `os.environ` in many places, so a process of
its own is the only way to give each client exactly the standard chain. It also keeps botocore's
memory and blocking calls out of the daemon. It imports nothing of tiercache, to start sooner.
"""

import json
import os
import re
import sys
from typing import Any


class _Captured(BaseException):
    """Carries a request out of botocore before it is sent."""


def _region_of_zone(session: Any, bucket: str) -> str | None:
    """Return the region that a directory bucket's name abbreviates, as `name--apne1-az4--x-s3` does ap-northeast-1."""
    zone = re.search(r"--([a-z]+[0-9]+)-(?:[a-z0-9]+-)?az[0-9]+--x-s3$", bucket)
    for partition in session.get_available_partitions() if zone else ():
        for region in session.get_available_regions("s3", partition):
            short = re.sub("north|south|east|west|central|gov", lambda word: word[0][0], region).replace("-", "")
            if zone and short == zone[1]:
                return str(region)
    return None


def _locate(session: Any, bucket: str, region: str | None) -> dict[str, Any]:
    import botocore
    from botocore.config import Config

    region = region or _region_of_zone(session, bucket)  # a zone's host has no address under another region's name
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

    def note_signing(request: Any, **_: object) -> None:
        properties = request.context.get("endpoint_properties", {})
        if properties.get("backend") == "S3Express":
            found["service"] = "s3express"
            found["uses_sessions"] = properties["authSchemes"][0]["name"] == "sigv4-s3express"

    client.meta.events.register("request-created.s3", note_signing)
    client.meta.events.register("before-send.s3", capture)
    try:
        client.list_objects_v2(Bucket=bucket)
    except _Captured as captured:
        found["url"] = str(captured).partition("?")[0].rstrip("/")
    if found["region"] in (None, "aws-global"):
        found["region"] = "us-east-1"
    return found


def _credentials(session: Any) -> dict[str, Any] | None:
    import botocore.credentials

    credentials = session.get_credentials()
    if credentials is None:
        return None
    if not isinstance(credentials, botocore.credentials.RefreshableCredentials):
        keys, expiry = credentials.get_frozen_credentials(), None
    elif missing := {"_frozen_credentials", "_expiry_time"}.difference(dir(credentials)):
        raise RuntimeError(
            f"botocore {botocore.__version__} has no {min(missing)}, so tiercache cannot tell when temporary keys "
            "expire: upgrade tiercache, or install an earlier botocore"
        )
    else:  # botocore has no public name for the expiry, and its public getter would fetch short-lived keys twice
        keys = credentials._frozen_credentials or credentials.get_frozen_credentials()
        expiry = credentials._expiry_time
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
    # botocore ignores AWS_REGION, which the AWS CLI and other SDKs put first. The region `auto` is R2's, and stays.
    if os.environ.get("AWS_REGION") and os.environ.get("AWS_DEFAULT_REGION") != "auto":
        os.environ["AWS_DEFAULT_REGION"] = os.environ["AWS_REGION"]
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
