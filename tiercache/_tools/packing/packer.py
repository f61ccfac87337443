"""Packing a prefix: plan every shard, write those that are missing, and then the manifest."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from tiercache._base.objects import ObjectTable
from tiercache._base.progress import progress
from tiercache._base.ranges import ints
from tiercache._base.units import GIB, MIB, format_size
from tiercache._client.cache import Cache
from tiercache._client.finding import FoundObjects, find, folders_in
from tiercache._datasets import splits
from tiercache._datasets.opening import open_dataset
from tiercache._datasets.request import OpenRequest
from tiercache._datasets.stored import Stored
from tiercache._formats import detection
from tiercache._formats.files import IMAGE_EXTENSIONS, is_classed_image
from tiercache._formats.manifest import Index, digest
from tiercache._formats.webdataset.format import WebDatasetFormat
from tiercache._formats.webdataset.shard_index import ShardIndex
from tiercache._order.hashing import hash_of
from tiercache._tools.packing.destination import CLASSES, MANIFEST, SIZES, Destination
from tiercache._tools.packing.naming import samples_of
from tiercache._tools.packing.shards import Shard, filled, members_of
from tiercache.errors import ConfigError, StoreError

_LARGEST_SHARD_BYTES = 4 * GIB  # it is held in memory, and sent in one request
_READ_BYTES = 32 * MIB
_READ_FILES = 2048


@dataclass(frozen=True)
class Options:
    """How to pack. A `seed` of None keeps the keys' order."""

    format: str
    shard_size: int | None
    samples_per_shard: int | None
    seed: int | None


@dataclass(frozen=True)
class Packed:
    """What packing did. `left_out` counts the files of other formats, and `written` the shards that this run made."""

    manifest: str
    format: str
    samples: int
    shards: int
    written: int
    size_bytes: int
    left_out: int


def _format_of(keys: list[str]) -> str:
    """Choose "imagefolder" for images in folders, unless that would leave out a picture or a caption."""
    data = [key for key in keys if "/" in key or key.lower().endswith(IMAGE_EXTENSIONS)]
    return "imagefolder" if data and all(map(is_classed_image, data)) else "files"


def _planned(data: Stored, options: Options) -> dict[str, Shard]:
    manifest = data.manifest
    labels = manifest.arrays["labels"].tolist() if options.format == "imagefolder" else None
    samples = samples_of(list(data.keys), joins=labels is None)
    if options.seed is not None:
        order = hash_of(options.seed, np.arange(len(samples))).argsort(kind="stable")
        samples = [samples[number] for number in order.tolist()]
    sizes = manifest.objects.sizes.tolist()
    members = (members_of(sample, sizes, labels) for sample in samples)
    shards = filled(members, options.shard_size, options.samples_per_shard)
    if (largest := max(shard.size_bytes for shard in shards)) > _LARGEST_SHARD_BYTES:
        raise ConfigError(
            f"a shard would have {format_size(largest)}, and the limit is 4 GiB: "
            "lower --shard-size or --samples-per-shard. Files that large need no packing"
        )
    digits = max(6, len(str(len(shards) - 1)))
    return {f"shard-{number:0{digits}}.tar": shard for number, shard in enumerate(shards)}


def _files(data: Stored, shard: Shard, field: str) -> Iterator[bytes]:
    """The contents of a shard's files. Many are asked for at once, so that the daemon fetches them together."""
    rows = ints([member.content for member in shard.members if isinstance(member.content, int)])
    weights = np.maximum(data.manifest.objects.sizes[rows], _READ_BYTES // _READ_FILES)
    for group in np.split(rows, np.flatnonzero(np.diff(weights.cumsum() // _READ_BYTES)) + 1):
        yield from (sample[field] for sample in data.__getitems__(group))


def _describe(destination: Destination, shards: dict[str, Shard], classes: list[str] | None) -> None:
    """Write what readers need beside the shards. The manifest comes last, so it marks a finished folder."""
    destination.look()
    for name, shard in shards.items():
        if not destination.has(name, shard.size_bytes):
            raise StoreError(f"{destination.url}{name} was changed or removed meanwhile: run the command again")
    counts = {name: len(shard.samples) for name, shard in shards.items()}
    destination.update_json(SIZES, counts)
    if classes:
        destination.update_json(CLASSES, classes)
    index = Index(
        ObjectTable.of([destination.objects[name] for name in shards]),
        ints(list(counts.values())),
        ShardIndex.join([shard.index() for shard in shards.values()]).store(),
        meta={"classes": classes} if classes else {},
        identity=WebDatasetFormat.identity({}),
    )
    destination.update(MANIFEST, bytes(index.to_file(WebDatasetFormat.name, {}, destination.url).data))


def _opened(cache: Cache, request: OpenRequest, found: FoundObjects) -> tuple[Stored, str, int]:
    """The source's samples, their format, and the number of files that it leaves out."""
    keys, format = list(detection.keys_of(found, objects := found.where())), request.likely_format
    if not request.split:
        splits.refuse_merging(found, format, request.classes)
    if format == "auto" and (format := _format_of(keys)) == "imagefolder":
        detection.refuse_invented_labels(found)
    data = open_dataset(cache, replace(request, format=format), found)
    assert isinstance(data, Stored)
    return data, format, len(objects) - len(data)


def _fingerprint(data: Stored) -> str:
    """Return a digest that shows whether earlier shards were made from the same files, with the same labels."""
    saved = data.manifest
    fingerprint, classes = digest(saved.root, saved.objects.portable_digests()), saved.meta.get("classes")
    if classes and classes != sorted(name for name, _ in folders_in(saved.objects, saved.root)):
        return digest(fingerprint, classes)
    return fingerprint


def pack(
    cache: Cache, source: str, url: str, options: Options, split: str | None = None, classes: list[str] | None = None
) -> Packed:
    """Write the shards of `source` that the folder `url` lacks. The same source and options give the same bytes."""
    cache = Cache(cache.overrides | {"metadata_ttl": 0})  # an old listing would hide a change, or a finished shard
    request = OpenRequest.of(source, options.format, "raise", {"split": split, "classes": classes})
    found = find(cache, request.urls)
    if found.named == set(request.urls):
        raise ConfigError(f"{source} is one file: name a folder, a prefix or a pattern of small files")
    if request.split:
        found = splits.chosen(found, request.likely_format, request.split, request.classes)
    destination = Destination(cache, url, found)
    data, format, left_out = _opened(cache, request, found)
    options, is_classed = replace(options, format=format), format == "imagefolder"
    shards = _planned(data, options)
    # The source's URL is left out of the record: it may hold a signature, and the shards may be published.
    destination.claim(asdict(options) | {"fingerprint": _fingerprint(data)})
    missing = {name: shard for name, shard in shards.items() if not destination.has(name, shard.size_bytes)}
    with progress("packing", sum(shard.size_bytes for shard in missing.values()), "B") as bar:
        for name, shard in missing.items():
            destination.write(name, shard.parts(_files(data, shard, "image" if is_classed else "data")))
            bar.update(shard.size_bytes)
    _describe(destination, shards, data.classes if is_classed else None)
    samples = sum(len(shard.samples) for shard in shards.values())
    size_bytes = sum(shard.size_bytes for shard in shards.values())
    return Packed(destination.url + MANIFEST, format, samples, len(shards), len(missing), size_bytes, left_out)
