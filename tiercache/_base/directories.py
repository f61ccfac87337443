"""What both the daemon and its clients do in local directories: checking the cache's, and writing a file whole."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from tiercache._base import machine
from tiercache.errors import ConfigError, DaemonError


def is_anothers(path: Path) -> bool:
    """Return whether a path is another user's. Root's count as ours if we can write there, as in a container."""
    try:
        owner = path.stat().st_uid
    except PermissionError:
        return True
    except OSError:
        return False
    return os.geteuid() not in (owner, 0) and (owner != 0 or not os.access(path, os.W_OK))


def prepare_directory(directory: Path) -> None:
    """Make the cache directory if need be, or raise an error that says why it cannot be used."""
    if is_anothers(directory):
        raise ConfigError(f"{directory} belongs to another user: set TIERCACHE_DIR to a directory of your own")
    if kind := machine.network_filesystem(directory):
        raise ConfigError(
            f"{directory} is on a network filesystem ({kind}), where locks and LMDB are not safe: "
            "set TIERCACHE_DIR to a directory on a local disk"
        )
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        # A full or failing disk is no mistake of the user's, and a job goes on without it.
        kind_of_error = DaemonError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else ConfigError
        raise kind_of_error(f"cannot make {directory} ({error.strerror}): set TIERCACHE_DIR to another") from None


def write_atomically(path: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Write a file and its folders, so that readers see the old file or the new one, whoever else writes it too."""
    partial = path.parent / f".{secrets.token_hex(8)}.tiercache"
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(partial, "xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
