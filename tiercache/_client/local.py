"""A whole object as a real file, for libraries that insist on a path."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tiercache._base.objects import ObjectInfo
from tiercache._base.units import MIB, format_size
from tiercache._client.channel import DisconnectedError
from tiercache._client.connector import Connector
from tiercache._client.files import ObjectFile
from tiercache._protocol import messages, replies
from tiercache.errors import StoreError, TiercacheError


def _copy(connector: Connector, info: ObjectInfo, target: BinaryIO) -> None:
    with ObjectFile(connector, info) as source:
        shutil.copyfileobj(source, target, 8 * MIB)
    target.flush()


def _file_name(url: str) -> str:
    """Return the key's last part where that is a safe name, since some libraries go by the extension."""
    return re.sub(r"[^A-Za-z0-9._-]", "_", url.rpartition("/")[2])[-100:].lstrip(".") or "object"


def _in_cache(connector: Connector, info: ObjectInfo, stack: contextlib.ExitStack) -> str | None:
    """Copy into room that the disk tier lends until the channel closes and the lock is dropped."""
    channel = connector.open()
    stack.callback(channel.close)
    try:
        lock = channel.call(messages.Reserve(info.size, info.url), replies.Done).text
        if not lock:
            return None
        fcntl.flock(stack.enter_context(open(lock)), fcntl.LOCK_SH)  # noqa: SIM115
        path = Path(lock).with_name(_file_name(info.url))
        stack.callback(path.unlink, missing_ok=True)
        with open(path, "wb") as target:
            _copy(connector, info, target)
    except (OSError, DisconnectedError) as error:
        if isinstance(error, TiercacheError):
            raise
        return None
    return str(path)


@contextlib.contextmanager
def local_copy(connector: Connector, info: ObjectInfo) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        path = _in_cache(connector, info, stack)
        if path is None:
            # The bytes are in a file with no name, so a killed process leaves none of them behind.
            try:
                file = stack.enter_context(tempfile.TemporaryFile())
                _copy(connector, info, file)
                path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), _file_name(info.url))
                os.symlink(f"/proc/{os.getpid()}/fd/{file.fileno()}", path)
            except TiercacheError:
                raise
            except OSError as error:
                raise StoreError(
                    f"no room for a copy of {info.url} ({format_size(info.size)}) in the cache or in "
                    f"{tempfile.gettempdir()} ({error.strerror}): raise TIERCACHE_DISK_LIMIT, or use cache.open"
                ) from None
        yield path
