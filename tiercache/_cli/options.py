"""Flags that several commands share."""

import functools
import io
import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import webencodings

from tiercache._base.urls import is_url
from tiercache._cli.directories import check_directory
from tiercache._client.cache import Cache
from tiercache._datasets.request import OpenRequest
from tiercache._formats import registry
from tiercache.errors import ConfigError

Command = Callable[..., Any]

_SETTINGS: dict[str, tuple[list[str], str]] = {
    "config": (["--config"], "A TOML file of settings."),
    "dir": (["--cache-dir", "--dir"], "The directory of all state."),
    "socket": (["--socket"], "The daemon's socket."),
    "group": (["--group"], "A Unix group whose members may use the daemon."),
    "ram_limit": (["--ram-limit"], "The RAM tier's size, such as 8GiB."),
    "disk_limit": (["--disk-limit"], "The disk tier's size; 0 turns it off."),
    "metadata_ttl": (
        ["--metadata-ttl"],
        "Trust a listing or a version for so many seconds, even an earlier one.",
    ),
    "network": (["--network"], "same-region, cross-region, nat or internet."),
    "prices": (["--prices"], "A price profile's name, or a price file."),
    "job": (["--job"], "The name that the ledger charges."),
    "listen": (["--listen"], "The address of the dashboard and the metrics, such as 127.0.0.1:9477."),
    "log_format": (["--log-format"], "text or json."),
    "job_cap": (["--job-cap"], "The dollars that this job may spend."),
    "day_cap": (["--day-cap"], "The dollars that the node may spend in a day."),
    "endpoint_url": (["--endpoint-url"], "An S3-compatible store's address."),
    "profile": (["--profile"], "An AWS profile."),
    "no_sign_request": (["--no-sign-request"], "Read a public bucket without credentials."),
    "requester_pays": (["--requester-pays"], "Accept the charges of a requester-pays bucket."),
}
_SWITCHES = ("no_sign_request", "requester_pays")
_FILES_EXAMPLE = "image=images/{id}.jpg"
_PLACE = ("config", "dir", "socket", "group")


def _flag(option: registry.Option) -> Callable[[Command], Command]:
    example = f", such as {option.example!r}" if option.example else ""
    return click.option(
        f"--{option.name.replace('_', '-')}",
        type=option.kind if option.kind in (int, float) else None,
        is_flag=option.kind is bool,
        multiple=option.kind in (list, dict),
        help=f"{', '.join(registry.taking(option))}: {option.help}{example}.",
    )


split_option = click.option("--split", metavar="NAME", help="One split, such as train, or all to merge them.")
classes_option = _flag(registry.CLASSES)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _with_settings(names: tuple[str, ...], command: Command) -> Command:
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> Any:
        chosen = {name: arguments.pop(name) or None for name in names}
        cache = Cache(chosen)
        with cache.client.opening():  # however often a command needs a listing, it asks the store once
            check_directory(click.get_current_context().command.name, cache.client.settings, bool(chosen["dir"]))
            return command(cache=cache, **arguments)

    decorated: Command = wrapper
    for name in reversed(names):
        flags, text = _SETTINGS[name]
        decorated = click.option(*flags, name, is_flag=name in _SWITCHES, help=text)(decorated)
    return decorated


def with_place(command: Command) -> Command:
    """Pass the command a `cache`, from the flags that say where the daemon is."""
    return _with_settings(_PLACE, command)


def with_settings(command: Command) -> Command:
    """Pass the command a `cache`, from a flag for each setting."""
    return _with_settings(tuple(_SETTINGS), command)


def read_input(path: str) -> str:
    """Return the text of a file that a flag names, or of stdin for `-`."""
    name = "stdin" if path == "-" else path
    try:
        raw = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return str(webencodings.decode(raw, "utf-8", "strict")[0])
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None


def listed_urls(path: str) -> list[str]:
    """Read a file with one URL or path a line. Blank lines and lines that start with # are left out."""
    urls = []
    for number, line in enumerate(map(str.strip, io.StringIO(read_input(path), newline=None)), start=1):
        if line and not line.startswith("#"):
            if not (is_url(line) or line.startswith(("/", "~/", "./", "../")) or os.path.exists(line)):
                raise ConfigError(
                    f"line {number} of {path}, {line[:80]!r}, is neither a URL like s3://bucket/key nor a path"
                )
            urls.append(line)
    return urls


def _pairs(option: registry.Option, texts: tuple[str, ...]) -> object:
    try:
        if len(texts) == 1 and texts[0].startswith("{"):
            return json.loads(texts[0])
        return dict(pair.split("=", 1) for text in texts for pair in text.split(",")) or None
    except ValueError:
        raise ConfigError(f"--{option.name} cannot be {' '.join(texts)!r}: write it like {option.example!r}") from None


def names_in(texts: tuple[str, ...]) -> list[str] | None:
    """The names that a flag was given, with commas or by repeating it."""
    return [name.strip() for text in texts for name in text.split(",")] or None


def _value(option: registry.Option, given: Any) -> object:
    """Return what a flag was given as its option's value, or None if it was left out."""
    if option.kind is object:
        return int(given) if given and re.fullmatch("-?[0-9]+", given) else given
    if option.kind is dict:
        return _pairs(option, given)
    if option.kind is list:
        return names_in(given)
    return None if given is False else given


def _templates(texts: tuple[str, ...]) -> dict[str, str]:
    if wrong := [text for text in texts if not re.match(r"[^={/]+=", text)]:
        raise ConfigError(f"--files cannot be {wrong[0]!r}: write it like {_FILES_EXAMPLE!r}")
    return dict(text.split("=", 1) for text in texts)


def with_dataset(command: Command) -> Command:
    """Pass the command a `request`, from URLs, a format and its options; or None where there is no URL."""

    @functools.wraps(command)
    def wrapper(urls: tuple[str, ...], from_file: str | None, format: str, on_error: str, **arguments: Any) -> Any:
        options = {name: _value(option, arguments.pop(name)) for name, option in registry.OPTIONS.items()}
        options |= {"split": arguments.pop("split"), "files": _templates(arguments.pop("files"))}
        named = [*urls, *(listed_urls(from_file) if from_file else [])]
        if from_file and not named:
            raise ConfigError(f"{from_file} has no URLs: write one on each line")
        return command(request=OpenRequest.of(named, format, on_error, options) if named else None, **arguments)

    decorators: list[Callable[[Command], Command]] = [
        click.argument("urls", metavar="URL...", nargs=-1),
        click.option("-f", "--from-file", metavar="FILE", help="More URLs, one a line; - is stdin."),
        click.option("--format", default="auto", help=f"auto, {', '.join(registry.NAMES)}."),
        split_option,
        click.option(
            "--files", metavar="FIELD=TEMPLATE", multiple=True, help=f"A file of each sample: {_FILES_EXAMPLE!r}."
        ),
        click.option("--on-error", type=click.Choice(["raise", "skip"]), default="raise", help="For damaged shards."),
        *map(_flag, registry.OPTIONS.values()),
    ]
    decorated: Command = wrapper
    for decorator in reversed(decorators):
        decorated = decorator(decorated)
    return decorated


def required(request: OpenRequest | None) -> OpenRequest:
    if request is None:
        raise click.UsageError("name a URL, such as s3://bucket/prefix/")
    return request


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))
