"""`tiercache run` and `tiercache gateway`: the cache as an S3 endpoint, for programs that know nothing of it."""

import contextlib
import gc
import logging
import os
import shlex
import signal
import subprocess
import sys
import threading
from typing import TYPE_CHECKING, NoReturn

import click

from tiercache._base import descriptors
from tiercache._base.settings import variable
from tiercache._cli.options import json_option, print_json, with_settings
from tiercache._client.cache import Cache
from tiercache._gateway.buckets import Buckets

if TYPE_CHECKING:
    from tiercache._gateway.server import Variables

_OBJECTS_A_COLLECTION = 20_000  # more than the requests in progress hold, which would else be scanned again and again
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED = (*_FROM_TERMINAL, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_CANNOT_RUN, _NOT_FOUND, _SIGNALLED = 126, 127, 128

_bucket_option = click.option(
    "--bucket",
    "named",
    metavar="NAME=URL",
    multiple=True,
    help="Show a prefix of any store as a bucket, such as photos=gs://bucket/photos/.",
)


def _serving(cache: Cache, named: tuple[str, ...], port: int = 0) -> contextlib.AbstractContextManager["Variables"]:
    from tiercache._gateway.server import serving  # aiohttp would slow down `tiercache --help`

    gc.freeze()
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    return serving(cache.client, Buckets(named), port)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _run_to_end(command: tuple[str, ...], environment: dict[str, str]) -> int:
    """Return the command's exit code as a shell would. The gateway outlasts a signal, for a last checkpoint's sake."""
    child, early = None, []

    def forward(number: int, _frame: object) -> None:
        if child is None:
            early.append(number)
        elif not (number in _FROM_TERMINAL and _is_in_foreground()):  # a terminal signals the command itself
            child.send_signal(number)

    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the command must inherit
            signal.signal(number, forward)
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        click.echo(f"tiercache: cannot run {command[0]}: {error.strerror}", err=True)
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
    descriptors.raise_limit()  # only now, so that the command keeps the limit that it was given
    for missed in early:
        child.send_signal(missed)
    code = child.wait()
    return code if code >= 0 else _SIGNALLED - code


def _leave(code: int) -> NoReturn:
    """Exit without waiting for threads that still wait for a store, on behalf of clients that have gone."""
    for thread in threading.enumerate():
        if thread.name.startswith("tiercache-gateway"):
            thread.join(0.5)
            if thread.is_alive():
                logging.shutdown()
                os._exit(code)
    sys.exit(code)


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@_bucket_option
@with_settings
def run(cache: Cache, command: tuple[str, ...], named: tuple[str, ...]) -> None:
    """Run a command whose S3 reads go through the cache, and exit as it did.

    The command gets AWS_ENDPOINT_URL and a new key pair, which point at a read-only gateway on loopback.

    \b
      tiercache run -- aws s3 cp s3://bucket/model.bin .
    """
    client, given = cache.client, {variable(name) for name, value in cache.overrides.items() if value}
    if not (client.settings.job or os.environ.get("SLURM_JOB_NAME")):
        client.charge(os.path.basename(command[0]).encode(errors="replace").decode())
    # tiercache's own clients in the command get the settings that the flags gave.
    flags = {name: value for name, value in client.settings.to_environment().items() if name in given}
    flags |= {variable("config"): os.path.abspath(str(path))} if (path := cache.overrides["config"]) else {}
    with _serving(cache, named) as variables:
        merged = {**os.environ, **flags, **variables}
        code = _run_to_end(command, {name: value for name, value in merged.items() if value is not None})
    _leave(code)


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on 127.0.0.1; by default a free one.")
@_bucket_option
@json_option
@with_settings
def gateway(cache: Cache, port: int, named: tuple[str, ...], as_json: bool) -> None:
    """Serve the cache as a read-only S3 endpoint on loopback, until stopped.

    It prints the variables that point a client at it, as lines for a shell.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    descriptors.raise_limit()
    try:
        with _serving(cache, named, port) as variables:
            if as_json:
                print_json(variables)
            else:
                lines = (
                    f"unset {name}" if value is None else f"export {name}={shlex.quote(value)}"
                    for name, value in variables.items()
                )
                click.echo("\n".join(lines))
            threading.Event().wait()
    except (SystemExit, KeyboardInterrupt) as reason:
        _leave(0 if isinstance(reason, SystemExit) else _SIGNALLED + signal.SIGINT)
