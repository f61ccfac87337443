"""Counting tokens on several machines: each counts a part of the documents, and the parts are merged."""

from collections.abc import Sequence

from tiercache._base.arrayfile import ArrayFile
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects
from tiercache._datasets.indexing import format_of
from tiercache._datasets.locating import locate
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.restoring import saved_dataset
from tiercache._datasets.stored import Stored
from tiercache._datasets.text import counting
from tiercache._datasets.text.blocks import TokenBlocks
from tiercache._datasets.text.counted import Counted, described
from tiercache._datasets.text.encoder import Encoder
from tiercache._formats import manifest
from tiercache._formats.common.scanned import ShardedFormat
from tiercache._order.layout import Layout
from tiercache._tools import indexing
from tiercache.errors import ConfigError, DatasetError


def count_part(
    cache: Cache, request: OpenRequest, encoder: Encoder, packing: dict[str, object], number: int, count: int
) -> ArrayFile:
    """Count one of `count` parts. `packing` has the arguments of `sequences` that the merged manifest is to have."""
    found = locate(cache, request)
    kind = format_of(cache, request, found) if isinstance(found, FoundObjects) else None
    if (
        isinstance(found, FoundObjects)
        and kind
        and issubclass(kind, ShardedFormat)
        and len(kind.objects_of(found)) >= count
    ):
        base = indexing.index_part(cache, request, found, number, count)  # so that no machine scans all shards
        data, whole = saved_dataset(cache, base), base.meta["part"][2]
    else:
        data = open_dataset(cache, request, found)
        base, whole = data.to_file(), data.fingerprint
    if (
        type(data) is not Stored  # or it has files attached
        or data.format.name in ("tokens", "documents")
        or data.layout(False).index_at is not Layout.index_at
    ):
        raise ConfigError(f"{data!r} cannot be counted in parts: leave --part out")
    job = manifest.digest(whole, encoder.tokenizer and encoder.tokenizer.facts.digest, encoder.field, packing)
    counts = counting.joined([])
    if len(data):  # a part may have only empty shards
        blocks = TokenBlocks(data)
        if chosen := range(len(blocks)) if "part" in base.meta else counting.shares(blocks, count)[number]:
            encoder = encoder.settled(*blocks.first_rows(chosen.start), blocks.name)
            counts = counting.count(blocks, encoder, chosen)
    settings, arrays = encoder.store()
    meta = {"encoder": settings, "packing": packing, "part": [number, count, job]}
    return manifest.composite("counted", [base], {**counts, **arrays}, meta)


def _encoder(parts: Sequence[ArrayFile]) -> Encoder:
    """Return the encoder that each part with any documents settled on."""
    first, *others = (
        Encoder.load(part.meta["encoder"], part.arrays) for part in parts if len(part.arrays["checksums"])
    )
    for other in others:
        if (other.field, other.is_text, other.has_labels) != (first.field, first.is_text, first.has_labels):
            raise DatasetError(
                f"the parts have different kinds of documents, in the columns {first.field!r} and {other.field!r}: "
                "pass --field, or index each kind by itself"
            )
    return first


def merged(cache: Cache, named: Sequence[tuple[str, ArrayFile]]) -> tuple[Counted, dict[str, object]]:
    """Return the documents as one machine would have counted them, and the `packing` that the parts were given."""
    parts = indexing.in_order(named)
    bases = [(f"the part {number}", manifest.parts_of(part)[0]) for number, part in enumerate(parts)]
    data = saved_dataset(cache, indexing.merged(bases) if "part" in bases[0][1].meta else bases[0][1])
    blocks, encoder = TokenBlocks(data), _encoder(parts)
    meta, arrays = described(blocks, encoder, counting.joined(part.arrays for part in parts))
    if len(arrays["checksums"]) != len(blocks):
        raise DatasetError(
            f"{named[0][0]} and the other parts come from another version of tiercache: count them again"
        )
    return Counted(data, ArrayFile.build(meta, arrays), None, None), parts[0].meta["packing"]
