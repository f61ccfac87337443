"""One identity's AWS credentials and bucket locations, resolved once for all of its processes."""

import re
from typing import Any

import msgspec

from tiercache._base.identity import Identity
from tiercache._origins.base import CredentialProvider
from tiercache._origins.credentials import Login, Secret
from tiercache.errors import ConfigError

# botocore addresses all such buckets alike. Dots, capitals and AWS's reserved suffixes get rules of their own.
_PLAIN_BUCKET = re.compile(r"(?=.{3,63}$)[a-z0-9]+(?:-[a-z0-9]+)*(?<!-s3alias)")


class BucketLocation(msgspec.Struct):
    url: str
    region: str
    service: str
    endpoint: str
    partition: str
    ca_bundle: str | None
    ca_text: str | None = None
    uses_sessions: bool = False
    """Whether requests are signed with the keys of an S3 Express session."""


class AwsKeys(Secret, frozen=True):
    access_key: str
    secret_key: str
    token: str | None


class AwsSession(Login[AwsKeys]):
    cloud, library = "AWS", "botocore"
    remedy = "set AWS_PROFILE or AWS_ACCESS_KEY_ID"

    def __init__(self, identity: Identity, provider: CredentialProvider | None = None) -> None:
        files = {"AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials", "AWS_CONFIG_FILE": ".aws/config"}
        super().__init__(identity, AwsKeys, [identity.path(*file) for file in files.items()], provider)
        self._path_style: BucketLocation | None = None

    async def locate(self, bucket: str, region: str | None = None) -> BucketLocation:
        """Ask botocore where a bucket is. Further buckets of a path-style endpoint are located without it."""
        plain = region is None and _PLAIN_BUCKET.fullmatch(bucket)
        async with self._lock:
            if plain and (known := self._path_style):
                return msgspec.structs.replace(known, url=f"{known.endpoint.rstrip('/')}/{bucket}")
            answer = await self._ask_botocore(bucket, region, self._keys is None and not self.identity.anonymous)
            if "location" not in answer:
                raise ConfigError(f"cannot reach s3://{bucket}: {answer['error']}. Check the URL and the AWS settings")
            location = msgspec.convert(answer["location"], BucketLocation)
            if self._provider:  # no path of a guest's is opened
                location.ca_bundle = None
            if plain and location.url == f"{location.endpoint.rstrip('/')}/{bucket}":
                self._path_style = location
        return location

    async def _resolve(self) -> None:
        await self._ask_botocore(None, None, True)

    async def _ask_botocore(self, bucket: str | None, region: str | None, credentials: bool) -> dict[str, Any]:
        question = {"bucket": bucket, "region": region, "credentials": credentials, "profile": self.identity.profile}
        return await self._ask("aws", question, credentials)
