"""Saving manifests."""

import re
from dataclasses import replace
from typing import Any

import click

from tiercache._base.arguments import whole_number
from tiercache._base.arrayfile import ArrayFile
from tiercache._cli.options import required, with_dataset, with_settings
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets.base import Dataset
from tiercache._datasets.locating import locate
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.saving import read_stored_manifest, write_manifest
from tiercache._datasets.sequences import documents_of, eos_of, sequences
from tiercache._datasets.text.encoder import Encoder
from tiercache._tools import counting, indexing
from tiercache.errors import ConfigError


def _part_of(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--part cannot be {text!r}: write it like 0/4, counting from 0")
    return int(match[1]), int(match[2])


def _indexed(cache: Cache, request: OpenRequest, part: str | None) -> ArrayFile:
    if not part:
        return open_dataset(cache, request).to_file()
    number, count = _part_of(part)
    if not isinstance(found := locate(cache, request), FoundObjects):
        raise ConfigError(f"{request.urls[0]} is already a manifest: name the shards")
    return indexing.index_part(cache, request, found, number, count)


def _checked(packing: dict[str, Any]) -> dict[str, Any]:
    if packing and "seq_len" not in packing:
        raise click.UsageError("--eos and --whole are for packing rows: pass --seq-len too, or leave them out")
    return packing


def _packed(documents: Dataset, packing: dict[str, Any]) -> ArrayFile:
    return (sequences(documents, **packing) if packing else documents).to_file()


def _counted(
    cache: Cache, request: OpenRequest, encoder: Encoder, packing: dict[str, Any], part: str | None
) -> ArrayFile:
    if _checked(packing):  # so that a mistake shows before the counting pass
        whole_number(packing["seq_len"], "--seq-len", 1)
        eos_of(packing.get("eos"), encoder.tokenizer)
    if part:
        return counting.count_part(cache, request, encoder, packing, *_part_of(part))
    return _packed(documents_of(open_dataset(cache, request), encoder), packing)


def _contents(file: ArrayFile) -> str:
    if file.meta["kind"] == "sequences":
        return f": sequences of {file.meta['seq_len']:,} from {file.arrays['marks'][-1]:,} tokens"
    if file.meta["kind"] == "counted":
        return f": {file.arrays['lengths.marks'][-1]:,} tokens in {len(file.arrays['lengths.short']):,} documents"
    objects = len(file.arrays.get("sizes", ()))
    samples = int(file.arrays["starts"][-1]) if "starts" in file.arrays else objects
    samples = file.arrays["file_rows"].shape[1] if "file_rows" in file.arrays else samples
    return f": {samples:,} samples in {objects:,} objects" if objects else ""


def _merged(cache: Cache, request: OpenRequest, encoder: Encoder, packing: dict[str, Any]) -> ArrayFile:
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
    if parts and parts[0][1].meta.get("kind") == "counted":
        documents, saved = counting.merged(cache, parts)
        return _packed(documents.with_encoder(encoder), _checked(saved | packing))
    if packing or encoder.tokenizer or encoder.field:
        raise ConfigError("these parts have no counts of tokens: pass --tokenizer or --field with each --part")
    return indexing.merged(parts)


@click.command()
@click.option("-o", "--output", required=True, metavar="FILE", help="A local path, or a URL in the store.")
@click.option("--part", metavar="I/N", help="Scan or count only the I-th of N parts, counting from 0.")
@click.option("--merge", is_flag=True, help="Join the manifests that --part wrote.")
@click.option("--tokenizer", help="Count each document's tokens: a tokenizer.json, its folder, or a name on the Hub.")
@click.option("--field", help="The column of text or ids to count.  [default: text]")
@click.option("--whole", is_flag=True, help="With --tokenizer and --seq-len, keep documents whole.")
@with_dataset
@with_settings
def index(
    cache: Cache,
    request: OpenRequest | None,
    output: str,
    part: str | None,
    merge: bool,
    tokenizer: str | None,
    field: str | None,
    whole: bool,
) -> None:
    """Save a manifest: every object's version, and every sample's offsets.

    With --tokenizer it has the documents' lengths too, and with --seq-len and --eos their packed rows. Run again after
    an interruption, it scans and counts only what is left.
    """
    request = replace(required(request), thorough=True)
    if merge and part:
        raise click.UsageError("--part makes one part, and --merge joins them all: pass only one")
    if request.files and (merge or part):
        raise click.UsageError(
            "--files needs the whole dataset: merge the parts, then index that manifest with --files"
        )
    counts, packing = bool(tokenizer or field or whole), {"whole": True} if whole else {}
    if counts or merge:
        packing |= {name: request.options[name] for name in ("seq_len", "eos") if name in request.options}
        request = replace(
            request, options={name: value for name, value in request.options.items() if name not in packing}
        )
    if merge:
        file = _merged(cache, request, Encoder.of(tokenizer, field, cache), packing)
    elif counts:
        file = _counted(cache, request, Encoder.of(tokenizer, field, cache), packing, part)
    else:
        file = _indexed(cache, request, part)
    write_manifest(cache, file, output)
    click.echo(f"saved {output}{_contents(file)}")
