"""Other people's servers, on loopback. Each gives a `Place`."""

import base64
import contextlib
import http.client
import json
import logging
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest

from tests.ports import own_port

AZURE_KEY = base64.b64encode(b"a key for tests").decode()


@dataclass
class Place:
    """A bucket. `put(key, data)` writes to it without tiercache, and `client` is whatever did that."""

    root: str
    put: Callable
    environment: dict = field(default_factory=dict)
    client: object = None


def program(variable, name):
    if found := os.environ.get(variable) or shutil.which(name):
        return found
    give_up = pytest.fail if os.environ.get("REQUIRE_SERVERS") == "1" else pytest.skip
    return give_up(f"{name} is not on PATH, and {variable} is not set")


def _status(port, path):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as server:
        server.request("GET", path)
        return server.getresponse().status
    return None


@contextlib.contextmanager
def _running(command, variables, folder, is_ready):
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)} | variables
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            assert time.monotonic() < deadline, f"{command[0]} did not start"
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


def _s3_place(port, key, secret):
    import botocore.session

    endpoint = f"http://127.0.0.1:{port}"
    client = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id=key, aws_secret_access_key=secret
    )
    client.create_bucket(Bucket="data")
    return Place(
        "s3://data",
        lambda key, data, **more: client.put_object(Bucket="data", Key=key, Body=data, **more),
        {"AWS_ENDPOINT_URL": endpoint, "AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret},
        client,
    )


@contextlib.contextmanager
def moto(folder):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", own_port(), verbose=False)
    server.start()
    try:
        yield _s3_place(server.get_host_and_port()[1], "testing", "testing")
    finally:
        server.stop()


@contextlib.contextmanager
def minio(folder):
    port = own_port()
    command = [program("MINIO_BINARY", "minio"), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    variables = dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    variables |= {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "a secret/for+tests"}
    command += ["--certs-dir", folder / "certs", folder / "data"]
    with _running(command, variables, folder, lambda: _status(port, "/minio/health/cluster") == 200):
        yield _s3_place(port, "tester", variables["MINIO_ROOT_PASSWORD"])


@contextlib.contextmanager
def azurite(folder):
    port = own_port()
    command = [program("AZURITE_BINARY", "azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    from azure.storage.blob import BlobServiceClient

    text = f"AccountName=tester;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:{port}/tester;"
    with _running(command, {"AZURITE_ACCOUNTS": f"tester:{AZURE_KEY}"}, folder, lambda: _status(port, "/")):
        client = BlobServiceClient.from_connection_string(text)
        container = client.create_container("data")
        yield Place(
            "az://data",
            lambda key, data, **more: container.upload_blob(key, data, overwrite=True, **more),
            {"AZURE_STORAGE_CONNECTION_STRING": text},
            client,
        )


@contextlib.contextmanager
def gcs_emulator(folder):
    import requests

    create_server = pytest.importorskip("gcp_storage_emulator.server").create_server
    port = own_port()
    endpoint = f"http://127.0.0.1:{port}"

    def put(key, data):
        # Its simple upload fails on an empty body.
        url, query = f"{endpoint}/upload/storage/v1/b/data/o", {"uploadType": "multipart"}
        parts = {"metadata": (None, json.dumps({"name": key}), "application/json"), "media": (None, data, "x/y")}
        requests.post(url, params=query, files=parts, timeout=60).raise_for_status()

    with create_server("127.0.0.1", port, in_memory=True, default_bucket="data"):
        yield Place("gs://data", put, {"STORAGE_EMULATOR_HOST": endpoint})
