"""Each work, and who takes part in it."""

from dataclasses import dataclass, field, replace

OURS, OURS_PIXELS, LOCAL = "tiercache", "tiercache, cache=True", "local DataLoader"
LITDATA, LITDATA_RAW = "LitData", "LitData raw"
MOSAIC, WEBDATASET, CONNECTOR, BOTO = "MosaicML Streaming", "WebDataset", "S3 Connector", "boto3 + diskcache"
OBSTORE, SPDL, DALI, ENERGON = "obstore + asyncio", "SPDL", "DALI on the CPU", "Energon"
MODULES = {
    OURS: "ours",
    OURS_PIXELS: "ours",
    LOCAL: "local_files",
    LITDATA: "lit",
    LITDATA_RAW: "lit",
    MOSAIC: "mosaic",
    WEBDATASET: "wds",
    CONNECTOR: "connector",
    BOTO: "boto",
    OBSTORE: "obstore_asyncio",
    SPDL: "spdl_pipeline",
    DALI: "dali",
    ENERGON: "energon",
}


@dataclass(frozen=True)
class Contender:
    name: str
    source: str
    workers: int | None = None  # where the search for its best count starts; None if it takes no such number
    ram_share: float = 3  # tiercache's RAM limit, as a multiple of the data's size
    decoder: dict = field(default_factory=dict)

    @property
    def ours(self):
        return MODULES[self.name] == "ours"


@dataclass(frozen=True)
class Work:
    name: str
    title: str
    samples: str  # as in `Job`
    state: str  # "cold"; "first", which is cold and ends at the first batch; "warm"; or "dropped" from the page cache
    rounds: int
    contenders: tuple[Contender, ...]
    # Where a slow peer's pace is steady, its epoch is cut short after this long, and projected. Never for bytes from
    # shards: a loader that is filling its shuffle buffer is slower than it will be.
    cut_seconds: float | None = None

    @property
    def warm(self):
        return self.state in ("warm", "dropped")


def _loose(obstore, raw, connector, boto):
    return (
        Contender(OURS, "jpegs"),
        Contender(OBSTORE, "jpegs", obstore),
        Contender(LITDATA_RAW, "raw-jpegs", raw),
        Contender(CONNECTOR, "jpegs", connector),
        Contender(BOTO, "jpegs", boto),
    )


def _tokens(workers):
    return (
        Contender(OURS, "tokens"),
        Contender(LITDATA, "litdata-tokens", workers),
        Contender(MOSAIC, "mds-tokens", workers),
    )


def _warm_images(workers, reading_workers):
    """Loaders that only read a file or a row for each sample are best with no workers, unless they also decode."""
    return (
        Contender(OURS, "jpegs"),
        Contender(LOCAL, "jpegs", reading_workers),
        Contender(LITDATA, "litdata-dicts", reading_workers),
        Contender(LITDATA_RAW, "raw-jpegs", workers),
        Contender(MOSAIC, "mds", workers),
        Contender(WEBDATASET, "shards", workers),
        Contender(ENERGON, "energon", workers),
        Contender(BOTO, "jpegs", reading_workers),
    )


def _decoders(source):
    return Contender(SPDL, source, 2), Contender(DALI, source, 2)


def _own_loader(name, title, peer, source, workers):
    contenders = Contender(OURS, source), Contender(peer, source, workers)
    return Work(name, f"{title}, warm", "bytes", "warm", 3, contenders)


_SHARDS = (
    Contender(OURS, "shards"),
    Contender(LITDATA, "litdata-dicts", 3),
    Contender(MOSAIC, "mds", 8),
    Contender(WEBDATASET, "shards", 8),
    Contender(CONNECTOR, "shards", 4),
    Contender(SPDL, "shards", 12),
    Contender(ENERGON, "energon", 6),
)
_PIXELS = Contender(OURS_PIXELS, "jpegs", ram_share=10, decoder={"cache": True})
_PHOTOGRAPHS = Contender(OURS, "photographs"), Contender(LOCAL, "photographs", 2), *_decoders("photographs")
_FROM_DISK = Contender(OURS, "jpegs", ram_share=0.1), Contender(LOCAL, "jpegs", 0)
_DROPPED = _FROM_DISK[0], replace(_FROM_DISK[1], workers=16)
_ONE_FILE = Contender(OURS, "one-file"), Contender(CONNECTOR, "one-file")

OWN_LOADERS = (
    _own_loader("mds", "MDS shards of JPEG bytes", MOSAIC, "mds", 4),
    _own_loader("litdata_dicts", "LitData chunks of JPEG bytes in dicts (Arrow rows)", LITDATA, "litdata-dicts", 0),
    _own_loader("litdata_tuples", "LitData chunks of JPEG bytes in tuples", LITDATA, "litdata-tuples", 3),
)
WORKS = {
    work.name: work
    for work in (
        Work("cold_files", "loose JPEG files, cold", "bytes", "cold", 3, _loose(256, 4, 48, 32), 3.5),
        Work("cold_shards", "JPEGs in shards, cold", "bytes", "cold", 3, _SHARDS),
        Work("cold_tokens", "token windows, cold", "windows", "cold", 3, _tokens(3), 3.5),
        Work("warm_bytes", "JPEG bytes, warm", "bytes", "warm", 5, _warm_images(3, 0)),
        Work(
            "warm_tokens",
            "token windows, warm",
            "windows",
            "warm",
            3,
            (*_tokens(2), Contender(LOCAL, "tokens", 0)),
            2.5,
        ),
        Work("disk", "JPEG bytes from disk, in the page cache", "bytes", "warm", 5, _FROM_DISK),
        Work("disk_dropped", "JPEG bytes from disk, not in the page cache", "bytes", "dropped", 3, _DROPPED),
        Work(
            "crops",
            "decoded 224 crops, warm",
            "crops",
            "warm",
            3,
            (_PIXELS, *_warm_images(3, 3), *_decoders("jpegs")),
            2,
        ),
        Work("photographs", "centre crops of 2-megapixel photographs, warm", "centres", "warm", 3, _PHOTOGRAPHS, 2),
        Work("first_files", "first batch of loose files, cold", "bytes", "first", 3, _loose(64, 0, 0, 0)),
        Work("first_tokens", "first batch of tokens, cold", "windows", "first", 3, _tokens(0)),
        Work("open_file", "one file read through, cold", "pieces", "cold", 3, _ONE_FILE),
        *OWN_LOADERS,
    )
}
