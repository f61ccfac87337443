"""Running the checks, and printing what they found."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Iterator

import click

from tiercache._base.directories import prepare_directory
from tiercache._base.identity import Identity
from tiercache._base.urls import as_url, is_url
from tiercache._cli.cost import printable
from tiercache._cli.directories import is_cache
from tiercache._cli.doctor import node
from tiercache._cli.doctor.findings import Finding
from tiercache._cli.options import json_option, print_json, with_settings
from tiercache._client.cache import Cache
from tiercache._client.client import Client
from tiercache.errors import ConfigError, TiercacheError

_COLOURS = {"ok": "green", "advice": "yellow", "problem": "red"}


async def _try_store(client: Client, url: str, status: node.Status | None) -> tuple[list[Finding], bool]:
    """The findings, and whether the credentials were refused. The requests go into the ledger."""
    from tiercache._cli.doctor.store import Probe  # it brings the origins, which other commands never load
    from tiercache._cost.books import Books
    from tiercache._origins.registry import Stores

    settings = client.settings
    priced_as = {name: status[name] for name in ("network", "prices")} if status else {}
    books = Books(settings.model_copy(update={"dir": client.own_directory, **priced_as}))
    stores = Stores(Identity.of_this_process(settings))
    probe = Probe(stores, books.meter(client.job, settings.job_cap, settings.day_cap))
    try:
        return [finding async for finding in probe.findings(url)], probe.is_refused
    finally:
        stores.close()
        # A directory that a flag names may be mistyped, so no ledger is begun there.
        if is_cache(client.own_directory) or not click.get_current_context().params["dir"]:
            with contextlib.suppress(TiercacheError):  # the directory's own check has reported it
                prepare_directory(client.own_directory)
                books.save_now()


def _store(cache: Cache, url: str, status: node.Status | None) -> list[Finding]:
    try:
        findings, is_refused = asyncio.run(_try_store(cache.client, url, status))
    except ConfigError as error:
        return [Finding("store", "problem", f"it was not tried: {error}")]
    if is_refused and status and Identity.of_this_process(cache.client.settings).is_blank:
        try:  # a client that names no credentials reads with the daemon's
            for info in cache.list(url)[:1]:
                cache.read(info.url, 0, 1)
                return [Finding("credentials", "ok", "this process has none, and the daemon's can read the data")]
        except TiercacheError as error:
            findings.append(Finding("credentials", "problem", f"the daemon's do not work either: {error}"))
    return findings


def _findings(cache: Cache, url: str | None) -> Iterator[Finding]:
    settings = cache.client.settings
    daemon, status = node.daemon(cache.client)
    yield node.directory(settings, status)
    yield from node.limits(settings, status)
    yield daemon
    yield from node.other_settings(settings, status)
    yield node.installed_extras()
    yield node.c_module()
    yield from _store(cache, url, status) if url else [node.credential_sources(settings)]


def _show(finding: Finding) -> Finding:
    status = click.style(f"{finding.status:<8}", fg=_COLOURS[finding.status])
    click.echo(f"{status} {finding.check:<12} {printable(finding.text)}")
    if finding.remedy:
        click.echo(f"{'':<21} {finding.remedy}")
    return finding


@click.command()
@click.argument("url", required=False)
@json_option
@with_settings
def doctor(cache: Cache, url: str | None, as_json: bool) -> int:
    """Check the directory, limits, daemon, extras and credentials, and say what to change.

    With a URL it also measures the store's latency and rate, past the cache, by reading up to 32 MiB.
    It starts no daemon. It exits 1 if it finds a problem, and 0 if all is well or it has only advice.
    """
    if url and not (is_url(url) or url.startswith(("/", "~/", "./", "../")) or os.path.exists(url)):
        raise ConfigError(f"{url!r} is neither a URL like s3://bucket/prefix/ nor a path that exists")
    checks = _findings(cache, url and as_url(url))
    findings = list(checks if as_json else map(_show, checks))
    problems = sum(finding.status == "problem" for finding in findings)
    if as_json:
        print_json({"ok": not problems, "checks": list(map(dataclasses.asdict, findings))})
    elif problems:
        click.echo(f"\nFound {problems} problem{'s' * (problems > 1)}.")
    else:
        is_advised = any(finding.status == "advice" for finding in findings)
        click.echo("\nJobs will work, but see the advice." if is_advised else "\nAll is well.")
    return int(problems > 0)
