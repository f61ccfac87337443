"""Telling a cache that is empty from a directory that is no cache, as when its name is mistyped."""

import contextlib
import difflib
import os
from pathlib import Path

import click

from tiercache._base.settings import Settings
from tiercache.errors import ConfigError

_SIGNS = ("daemon.lock", "start.lock", "ledger.sqlite", "cache-v1")
_NEED_A_CACHE = ("cost", "evict", "ls", "stats", "verify")
_ASK_THE_DAEMON = ("status", "stop")
_SAY_IT_THEMSELVES = ("doctor", "serve")


def is_cache(directory: Path) -> bool:
    return any(os.path.exists(directory / name) for name in _SIGNS)


def why_no_cache(settings: Settings) -> str | None:
    """Say what is at a directory that the user chose, unless it is a cache, is empty, or is closed to this user."""
    directory = settings.dir
    if "dir" not in settings.model_fields_set or os.path.exists(settings.socket_path) or is_cache(directory):
        return None
    try:
        if not os.listdir(directory):
            return None
        reason, near = "holds other files, but no cache", directory
    except FileNotFoundError:
        reason, near = "does not exist", directory.parent
    except NotADirectoryError:
        return f"{directory} is not a directory"
    except OSError:
        return None
    with contextlib.suppress(OSError):
        caches = [path.name for path in near.iterdir() if is_cache(path)]
        for name in caches[:1] if near == directory else difflib.get_close_matches(directory.name, caches, 1):
            return f"{directory} {reason} (did you mean {near / name}?)"
    return f"{directory} {reason}"


def check_directory(command: str | None, settings: Settings, is_flag: bool) -> None:
    """Refuse a `--cache-dir` that is no cache where the command needs one, and otherwise say that it is none.

    `TIERCACHE_DIR` and the config file are often set before the first job, so they are never refused.
    """
    if command in _SAY_IT_THEMSELVES or not (reason := why_no_cache(settings)):
        return
    if is_flag and command in _NEED_A_CACHE:
        raise ConfigError(f"{reason}: check --cache-dir")
    if command in (*_NEED_A_CACHE, *_ASK_THE_DAEMON):
        click.echo(f"tiercache: {reason}: check {'--cache-dir' if is_flag else 'TIERCACHE_DIR'}", err=True)
    elif is_flag:
        click.echo(f"tiercache: {reason}, so the cache starts empty", err=True)
