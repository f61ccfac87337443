"""Starts the store's process, and controls it over a private channel that the log never sees."""

import hashlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from benchmarks.store.service import Config, Request
from tiercache._cli.demo.store import DemoObject


def _split(url: str) -> tuple[str, str]:
    bucket, _, key = url.removeprefix("s3://").partition("/")
    if not url.startswith("s3://") or not bucket:
        raise ValueError(f"{url!r} is not like s3://bucket/key")
    return bucket, key


def _mounted(path: str | Path) -> DemoObject:
    path, stat = os.path.abspath(path), os.stat(path)
    # Hashing the content would take minutes for large files, and clients treat ETags as opaque.
    identity = os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns}")
    return DemoObject(path, stat.st_size, hashlib.md5(identity, usedforsecurity=False).hexdigest())


class Store:
    """A store that answers at `endpoint` until the `with` block, or this process, ends.

    Every method has taken effect when it returns. Threads may share the handle; forked children may not.
    """

    endpoint: str
    pid: int

    def __init__(self, latency_seconds: float = 0, bytes_per_second: float = 0, certificate: str | None = None) -> None:
        """With `certificate`, a PEM file that has the key too, it speaks HTTPS."""
        self._certificate = certificate
        self._initial = {"latency_seconds": latency_seconds, "bytes_per_second": bytes_per_second}
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._channel, theirs = multiprocessing.Pipe()
        with theirs:
            arguments = theirs.fileno(), os.getpid(), self._certificate
            program = f"from benchmarks.store.server import main; main{arguments!r}"
            self._process = subprocess.Popen(
                [sys.executable, "-c", program],
                cwd=Path(__file__).parents[2],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the parent, which may need the store to wind down
            )
        self.pid = self._process.pid
        try:
            self.endpoint = f"{'https' if self._certificate else 'http'}://127.0.0.1:{self._channel.recv()}"
            self.configure(**self._initial)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def environment(self) -> dict[str, str]:
        """Variables that point a client here, and keep it from looking for a metadata server."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
        }

    def put(self, url: str, data: bytes, storage_class: str = "STANDARD") -> None:
        """Stores an object, making its bucket. GLACIER and DEEP_ARCHIVE objects refuse to be read."""
        self._ask("put", [(*_split(url), DemoObject.of(bytes(data), storage_class))])

    def put_many(self, objects: Mapping[str, bytes]) -> None:
        self._ask("put", [(*_split(url), DemoObject.of(bytes(data))) for url, data in objects.items()])

    def invent(self, bucket: str, count: int) -> str:
        """Serves a new bucket of so many small objects, which it makes up when asked. Returns the bucket's URL."""
        self._ask("invent", bucket, count)
        return f"s3://{bucket}/"

    def delete(self, url: str) -> None:
        self._ask("delete", *_split(url))

    def mount(self, prefix: str, directory: str | Path) -> None:
        """Serves the files now under `directory`, as `mount_files` does."""
        if not os.path.isdir(directory):
            raise NotADirectoryError(f"{directory} is not a directory")
        self._ask("make_bucket", _split(prefix)[0])
        files = (path for path in Path(directory).rglob("*") if path.is_file())
        prefix = prefix.removesuffix("/")
        self.mount_files({f"{prefix}/{path.relative_to(directory)}": path for path in files})

    def mount_files(self, files: Mapping[str, str | Path]) -> None:
        """Serves files in place. Sizes and ETags are fixed now, so mount a file again after changing it."""
        stored = {path: _mounted(path) for path in set(files.values())}
        self._ask("put", [(*_split(url), stored[path]) for url, path in files.items()])

    def configure(self, **changes: Any) -> None:
        """Changes the named fields of `Config`, for requests that arrive from now on."""
        Config(**changes)  # an unknown name raises here, where the caller can see it
        self._ask("configure", changes)

    def reset(self) -> None:
        """Restores the constructor's speed, ends every fault and empties the log. Objects stay."""
        self._ask("reset")
        self.configure(**self._initial)

    def log(self) -> list[Request]:
        return [Request(*row) for row in self._ask("log")]

    def clear_log(self) -> None:
        """Empties the log, and with it the totals."""
        self._ask("clear_log")

    def totals(self) -> dict[str, int]:
        """The log's "get", "head" and "list" requests, failed ones included, and its sent "bytes"."""
        return self._ask("totals")

    def _ask(self, method: str, *arguments: object) -> Any:
        with self._lock:
            self._channel.send((method, arguments))
            return self._channel.recv()
