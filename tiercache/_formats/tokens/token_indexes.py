"""What the side files of Megatron and datatrove say of the token files beside them."""

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tiercache._base.objects import ObjectInfo
from tiercache._base.units import KIB
from tiercache._formats.base import Indexing

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = dict(enumerate(("u1", "i1", "<i2", "<i4", "<i8", "<f8", "<f4", "<u2"), start=1))
# The tokenizer's name and the bytes of a token, which early releases left out, and then the count of tokens.
_DATATROVE_METADATA = re.compile(rb"[^\n]*?(?:\|([24]))?[ \t\r]*(?:\n(?:(\d{1,18})[ \t\r]*(?:\n|\Z))?|\Z)")
_HEAD_BYTES = 16 * KIB
_LOOKED_FOR_SINGLY = 8


class Described(NamedTuple):
    """What `source` says of a token file: its type, if that is known, and how many tokens it has at least."""

    source: str
    dtype: np.dtype[Any] | None
    tokens: int


def _idx_url(url: str) -> str:
    return url.rpartition(".")[0] + ".idx"


def side_files(job: Indexing, urls: Sequence[str]) -> list[ObjectInfo]:
    """The `.idx` of each `.bin`, and the `.metadata` of each `.ds`, or else its `.index`."""

    def beside(wanted: list[str]) -> list[ObjectInfo]:
        groups = [[url] for url in wanted] if len(wanted) <= _LOOKED_FOR_SINGLY else [wanted]
        return [info for group in groups for info in job.beside(group, search=True)]

    datatrove = [url for url in urls if url.lower().endswith(".ds")]
    metadata = beside([url + ".metadata" for url in datatrove])
    known = {info.url for info in metadata}
    indexes = beside([url + ".index" for url in datatrove if url + ".metadata" not in known])
    return beside([_idx_url(url) for url in urls if url.lower().endswith(".bin")]) + metadata + indexes


def _megatron(job: Indexing, pairs: list[tuple[ObjectInfo, ObjectInfo]]) -> dict[str, Described | None]:
    heads = job.read([(idx, 0, _HEAD_BYTES) for _, idx in pairs], exact=True)
    described: dict[str, Described | None] = {}
    filled, reads, size = [], [], MEGATRON_HEADER.size
    for (info, idx), head in zip(pairs, heads, strict=True):
        if not head.startswith(_MEGATRON_MAGIC):
            continue
        _, _, code, count, _ = MEGATRON_HEADER.unpack_from(head.ljust(size, b"\0"))
        if code not in _MEGATRON_TYPES or size + 12 * count > idx.size:
            described[info.url] = None
            continue
        dtype = np.dtype(_MEGATRON_TYPES[code])
        described[info.url] = Described("its .idx file", dtype, 0)
        if count:  # the length of the last sequence, and its offset
            filled.append((info.url, dtype))
            reads += [(idx, size + 4 * (count - 1), 4), (idx, size + 12 * count - 8, 8)]
    values = [int.from_bytes(raw, "little") for raw in job.read(reads, exact=True)]
    for (url, dtype), tokens, offset in zip(filled, values[::2], values[1::2], strict=True):
        described[url] = Described("its .idx file", dtype, offset // dtype.itemsize + tokens)
    return described


def _datatrove(info: ObjectInfo, side: ObjectInfo, raw: bytes) -> Described:
    """An `.index` lists where each document ends, as uint64, so its last entry counts the tokens."""
    if side.url.endswith(".index"):
        width, tokens = 0, 0 if side.size % 8 else int.from_bytes(raw, "little")
    else:
        match = _DATATROVE_METADATA.match(raw)
        assert match is not None
        width, tokens = int(match[1] or 0), int(match[2] or 0)
    width = width or next((width for width in (2, 4) if tokens and tokens * width == info.size), 0)
    return Described(f"its .{side.url.rpartition('.')[2]} file", np.dtype(f"<u{width}") if width else None, tokens)


def descriptions(job: Indexing, objects: Sequence[ObjectInfo]) -> dict[str, Described | None]:
    """By URL, what the job's side files say of these objects, or None where the side file is damaged."""
    sides = {info.url: info for info in job.side_files}
    megatron, datatrove = [], []
    for info in objects:
        if side := sides.get(info.url + ".metadata") or sides.get(info.url + ".index"):
            datatrove.append((info, side))
        elif info.url.lower().endswith(".bin") and (side := sides.get(_idx_url(info.url))):
            megatron.append((info, side))
    reads = [(side, max(0, side.size - 8) * side.url.endswith(".index"), _HEAD_BYTES) for _, side in datatrove]
    contents = zip(datatrove, job.read(reads, exact=True), strict=True)
    return _megatron(job, megatron) | {info.url: _datatrove(info, side, raw) for (info, side), raw in contents}


def report_missing(job: Indexing) -> None:
    """A side file without its token file shows that a part of the dataset is lost."""
    found, orphans = job.found, []
    for info in found.where(lambda key: key.endswith((".idx", ".ds.index"))).rows():
        url = info.url.removesuffix(".index") if info.url.endswith(".index") else info.url[:-4] + ".bin"
        if url.startswith(tuple(found.listings)) and not found.neighbour(url):
            orphans.append((info, url))
    heads = job.read([(info, 0, len(_MEGATRON_MAGIC)) for info, _ in orphans], exact=True)
    for (info, url), head in zip(orphans, heads, strict=True):
        if head == _MEGATRON_MAGIC or url.endswith(".ds"):
            job.damaged(f"{url} is missing, though {info.url} describes it")
