"""A gateway in this process, and signed requests to any S3 endpoint."""

import contextlib
import http.client
from types import SimpleNamespace
from urllib.parse import urlsplit

import botocore.session
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials

from tiercache._gateway.buckets import Buckets
from tiercache._gateway.server import serving

_session = botocore.session.Session()


class Endpoint:
    def __init__(self, variables):
        self.variables, self.url = variables, variables["AWS_ENDPOINT_URL"]
        self.keys = variables["AWS_ACCESS_KEY_ID"], variables["AWS_SECRET_ACCESS_KEY"]

    def sdk(self):
        keys = dict(zip(("aws_access_key_id", "aws_secret_access_key"), self.keys, strict=True))
        config = Config(signature_version="s3v4", retries={"total_max_attempts": 1})
        return _session.create_client("s3", "us-east-1", endpoint_url=self.url, config=config, **keys)

    def signed(self, target, method="GET", headers=None, keys=None):
        request = AWSRequest(method, self.url + target, headers or {})
        S3SigV4Auth(Credentials(*keys or self.keys), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    @contextlib.contextmanager
    def opened(self, target, method, headers):
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            connection.request(method, target, headers=headers)
            yield connection.getresponse()

    def send(self, target, method="GET", headers=None):
        with self.opened(target, method, headers or {}) as reply:
            body = reply.read()
        code = body.partition(b"<Code>")[2].partition(b"<")[0].decode() if reply.status >= 400 else None
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=body, code=code)

    def ask(self, target, method="GET", headers=None, keys=None):
        return self.send(target, method, self.signed(target, method, headers, keys))


@contextlib.contextmanager
def gateway_of(node, *named, **settings):
    with node.connect(**settings) as cache, serving(cache.client, Buckets(named)) as variables:
        yield Endpoint(variables)


def listed(sdk, operation, **arguments):
    """The objects and folders of each page that has any."""
    return [
        (
            [(row["Key"], row["Size"], row["ETag"], row["LastModified"]) for row in page.get("Contents", [])],
            [row["Prefix"] for row in page.get("CommonPrefixes", [])],
        )
        for page in sdk.get_paginator(operation).paginate(**arguments)
        if "Contents" in page or "CommonPrefixes" in page
    ]
