"""Saving manifests."""

import re
from dataclasses import replace

import click

from tiercache._base.arrayfile import ArrayFile
from tiercache._cli.options import required, with_dataset, with_settings
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets.opening import OpenRequest, locate, open_dataset
from tiercache._datasets.saving import read_stored_manifest, write_manifest
from tiercache._tools import indexing
from tiercache.errors import ConfigError


def _part(cache: Cache, request: OpenRequest, text: str) -> ArrayFile:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--part cannot be {text!r}: write it like 0/4, counting from 0")
    if not isinstance(found := locate(cache, request), FoundObjects):
        raise ConfigError(f"{request.urls[0]} is already a manifest: name the shards")
    return indexing.index_part(cache, request, found, int(match[1]), int(match[2]))


def _merged(cache: Cache, request: OpenRequest) -> ArrayFile:
    parts = []
    for url in request.urls:
        found = locate(cache, replace(request, urls=(url,)))
        if not isinstance(found, FoundObjects):
            parts.append((url, found))
            continue
        for info in found.objects.rows():
            if (file := read_stored_manifest(cache, info, is_expected=False)) is None:
                raise ConfigError(f"{info.url} is not a manifest: --merge takes the files that --part wrote")
            parts.append((info.url, file))
    return indexing.merged(parts)


@click.command()
@click.option("-o", "--output", required=True, metavar="FILE", help="A local path, or a URL in the store.")
@click.option("--part", metavar="I/N", help="Index only the I-th of N parts of the shards, counting from 0.")
@click.option("--merge", is_flag=True, help="Join the manifests that --part wrote.")
@with_dataset
@with_settings
def index(cache: Cache, request: OpenRequest | None, output: str, part: str | None, merge: bool) -> None:
    """Save a manifest: every object's version, and every sample's offsets.

    Run again after an interruption, it scans only the shards that are left.
    """
    request = replace(required(request), thorough=True)
    if merge and part:
        raise click.UsageError("--part makes one part, and --merge joins them all: pass only one")
    if request.files and (merge or part):
        raise click.UsageError(
            "--files needs the whole dataset: merge the parts, then index that manifest with --files"
        )
    if merge:
        file = _merged(cache, request)
    else:
        file = _part(cache, request, part) if part else open_dataset(cache, request).to_file()
    write_manifest(cache, file, output)
    objects = len(file.arrays.get("sizes", ()))
    samples = int(file.arrays["starts"][-1]) if "starts" in file.arrays else objects
    samples = file.arrays["file_rows"].shape[1] if "file_rows" in file.arrays else samples
    click.echo(f"saved {output}" + (f": {samples:,} samples in {objects:,} objects" if objects else ""))
