"""Commands about the daemon itself."""

import click
from tabulate import tabulate

from tiercache._base import logs
from tiercache._base.units import format_size
from tiercache._cli.options import json_option, print_json, with_place, with_settings
from tiercache._client.cache import Cache
from tiercache.errors import DaemonError


@click.command()
@with_settings
def serve(cache: Cache) -> None:
    """Run the daemon in the foreground."""
    from tiercache._daemon import daemon

    logs.configure(cache.client.settings, to_file=False)
    daemon.serve(cache.client.settings, leaves_when_idle=False)


@click.command()
@json_option
@with_place
def status(cache: Cache, as_json: bool) -> None:
    """Describe the daemon. Exits 1 when there is none."""
    facts = cache.client.status()
    if facts is None:
        raise DaemonError(f"no daemon listens at {cache.client.settings.socket_path}: start one with `tiercache serve`")
    if as_json:
        print_json(facts)
        return
    for tier in ("ram", "disk"):
        facts[tier] = f"{format_size(facts[tier]['used_bytes'])} of {format_size(facts[tier]['limit_bytes'])}"
    if copies_bytes := facts.pop("local_copies_bytes"):
        facts["disk"] += f", and {format_size(copies_bytes)} more in local copies"
    if peers := facts.get("peers"):
        lines = [
            f"{peers['members'] - len(peers['left_out'])} of {peers['members']} in use; this is {peers['address']}"
        ]
        facts["peers"] = "\n".join(lines + [f"{name} is left out: {why}" for name, why in peers["left_out"].items()])
    rows = [(name.replace("_", " "), value) for name, value in facts.items() if value is not None]
    click.echo(tabulate(rows, tablefmt="plain", disable_numparse=True))


@click.command()
@with_place
def stop(cache: Cache) -> None:
    """End the daemon. The disk tier and the ledger stay."""
    click.echo("stopped" if cache.client.stop_daemon() else "no daemon was running")


@click.command()
@json_option
@with_settings
def verify(cache: Cache, as_json: bool) -> int:
    """Check the disk tier's checksums, and drop what is damaged. Exits 1 if anything was."""
    cache.client.require_daemon()
    size_bytes, damaged = cache.client.verify()
    if as_json:
        print_json({"bytes": size_bytes, "damaged": damaged})
    else:
        click.echo(f"checked {format_size(size_bytes)}: {damaged} damaged ranges were dropped, to be fetched again")
    return int(damaged > 0)
