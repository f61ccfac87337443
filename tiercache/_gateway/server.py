"""A gateway's life: its port, its key pair, its thread, and the variables that lead clients to it."""

import asyncio
import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import uvloop
from aiohttp import web

from tiercache._base import allocator
from tiercache._base.outer_environment import Replacement
from tiercache._client.client import Client
from tiercache._gateway.buckets import Buckets
from tiercache._gateway.read_ahead import CHUNK_BYTES
from tiercache._gateway.reading import Reads
from tiercache._gateway.service import HOST_NAME, Service
from tiercache._gateway.signatures import Verifier
from tiercache.errors import ConfigError

_ADDRESS = "127.0.0.1"
_THREADS = 256  # each waits for the store while its object is cold
_BACKLOG = 1024
_LAST_REPLIES_SECONDS = 0.1
# Each of these would send a client past the gateway, or have it sign with other keys.
_OVERRULING = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT", "AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN"),
    *("AWS_SECURITY_TOKEN", "AWS_CREDENTIAL_EXPIRATION", "AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"),
)
# So would these, which ~/.aws/config can turn on too.
_TURNED_OFF = ("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS", "AWS_USE_FIPS_ENDPOINT", "AWS_USE_DUALSTACK_ENDPOINT")

Variables = dict[str, str | None]
"""Environment variables to set, or with None to remove."""


def _variables(port: int, access_key: str, secret_key: str, region: str) -> Variables:
    endpoint = f"http://{_ADDRESS}:{port}"
    variables: Variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": secret_key,
        "AWS_REGION": region,
        "AWS_DEFAULT_REGION": region,
        "AWS_ALLOW_HTTP": "true",  # Polars, and whatever else is built on Rust's object_store
        "S3_ENDPOINT_URL": endpoint,  # s5cmd
        "DUCKDB_S3_ENDPOINT": f"{HOST_NAME}:{port}",
        "DUCKDB_S3_USE_SSL": "false",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        **dict.fromkeys(_TURNED_OFF, "false"),
    }
    remote = {"TYPE": "s3", "PROVIDER": "Minio", "ENV_AUTH": "true", "ENDPOINT": endpoint}
    variables |= {f"RCLONE_CONFIG_TIERCACHE_{name}": value for name, value in remote.items()}
    if any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if direct != "*":
            hosts = ",".join(filter(None, (direct, _ADDRESS, HOST_NAME, f".{HOST_NAME}")))
            variables |= {"NO_PROXY": hosts, "no_proxy": hosts}
    return variables | {name: None for name in _OVERRULING if name in os.environ}


async def _serve(listener: socket.socket, service: Service, stopping: asyncio.Event) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "tiercache-gateway"))
    server = web.Server(service.handle, access_log=None, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=_LAST_REPLIES_SECONDS)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=_BACKLOG).start()
    await stopping.wait()
    await runner.cleanup()
    left = asyncio.all_tasks() - {asyncio.current_task()}  # aiohttp forgets those whose clients have gone
    for task in left:
        task.cancel()
    await asyncio.gather(*left, return_exceptions=True)


@contextlib.contextmanager
def serving(client: Client, buckets: Buckets, port: int = 0) -> Iterator[Variables]:
    """Serve on another thread until the `with` block ends, with a new key pair. Give the variables for clients."""
    try:
        listener = socket.create_server((_ADDRESS, port), backlog=_BACKLOG)
    except OSError as error:
        raise ConfigError(f"cannot listen on port {port} ({os.strerror(error.errno or 0)}): choose another") from None
    with listener, contextlib.closing(Replacement()) as replacement:
        client.connect()
        allocator.keep_batches_of(CHUNK_BYTES)
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        access_key, secret_key = replacement.access_key, secrets.token_hex(20)
        replacement.record(variables := _variables(listener.getsockname()[1], access_key, secret_key, region))
        reads, stopping, loop = Reads(client), asyncio.Event(), uvloop.new_event_loop()
        work = _serve(listener, Service(reads, buckets, Verifier(access_key, secret_key), region), stopping)
        thread = threading.Thread(target=loop.run_until_complete, args=(work,), name="tiercache-gateway", daemon=True)
        thread.start()
        try:
            yield variables
        finally:
            loop.call_soon_threadsafe(stopping.set)
            thread.join()
            reads.close()
            loop.close()
