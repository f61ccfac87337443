"""The tar reader against `tarfile` and the `webdataset` package, without a store."""

import gzip
import io
import random
import tarfile

import pytest
from webdataset import tariterators

from tests.samples import corpus, payload, tar_of
from tiercache._formats.webdataset import tar
from tiercache._formats.webdataset.shard_index import grouped


def members(raw):
    return tar.members(lambda offset, length: raw[offset : offset + length], len(raw))


def our_files(raw):
    return [(name, raw[offset : offset + size]) for name, offset, size in members(raw)]


def tarfile_files(raw):
    with tarfile.open(fileobj=io.BytesIO(raw), mode="r:") as archive:
        return [(info.name, archive.extractfile(info).read()) for info in archive if info.isreg() or info.islnk()]


def our_samples(raw):
    return [
        {"__key__": key} | {name: raw[offset : offset + size] for name, (offset, size) in fields.items()}
        for key, fields in grouped(members(raw))
    ]


def webdataset_samples(raw):
    files = tariterators.tar_file_expander([{"url": "", "stream": io.BytesIO(raw)}])
    return [
        {name: value for name, value in sample.items() if name not in ("__url__", "__local_path__")}
        for sample in tariterators.group_by_keys(files)
    ]


def entry(name, data=b"", format=tarfile.PAX_FORMAT, **facts):
    info = tarfile.TarInfo(name)
    info.size = len(data)
    for fact, value in facts.items():
        setattr(info, fact, value)
    return info.tobuf(format) + data + bytes(-len(data) % 512)


END = bytes(1024)
NAMES = [
    "a.jpg",
    "a.SEG.png",
    "a.cls",
    "b.txt",
    "v1.0/c.txt",
    "./d.txt",
    "d" * 90 + "/" + "e" * 90 + ".txt",
    "é 日.txt",
]


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_odd_members_agree_with_both_libraries(format):
    sizes = [0, 1, 511, 512, 513, 1024, 5, 9]
    raw = b"".join(
        [
            tarfile.TarInfo.create_pax_global_header({"comment": "made by a test"}),
            entry("v1.0", format=format, type=tarfile.DIRTYPE),
            *(entry(name, payload(name, size), format) for name, size in zip(NAMES, sizes, strict=True)),
            entry("link.txt", format=format, type=tarfile.SYMTYPE, linkname="b.txt"),
            entry("hard.txt", format=format, type=tarfile.LNKTYPE, linkname="b.txt"),
            *(entry(name, b"x", format) for name in ("dotless", ".hidden", "__meta__/x.json", "a.jpg")),
            entry("inner.tar", tar_of([("x.txt", b"x")]), format),
            END,
        ]
    )
    assert our_files(raw) == tarfile_files(raw)
    linked = {"__key__": "hard", "txt": payload("b.txt", 512)}  # WebDataset passes over hard links
    assert [sample for sample in our_samples(raw) if sample != linked] == webdataset_samples(raw)
    assert len(our_samples(raw)) == 9


def test_sizes_past_8_gib_in_either_spelling():
    size = 9 << 30
    for format in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        head, tail = entry("big.bin", format=format, size=size), entry("last.txt", b"x") + END
        end = len(head) + size

        def read(offset, length, head=head, tail=tail, end=end):
            return head[offset : offset + length] if offset < end else tail[offset - end :][:length]

        assert list(tar.members(read, end + len(tail))) == [("big.bin", len(head), size), ("last.txt", end + 512, 1)]


def test_a_key_that_comes_back_joins_its_latest_sample_unless_that_has_the_field():
    names = ["a.jpg", "a.cls", "b.jpg", "a.jpg", "b.cls", "a.cls"]
    assert our_samples(tar_of((name, b"%d" % number) for number, name in enumerate(names))) == [
        {"__key__": "a", "jpg": b"0", "cls": b"1"},
        {"__key__": "b", "jpg": b"2", "cls": b"4"},
        {"__key__": "a", "jpg": b"3", "cls": b"5"},
    ]


@pytest.mark.slow
@pytest.mark.parametrize("content", [b"x" * 700, bytes(700)], ids=["any members", "members of zeros"])
def test_every_blocking_factor_reads(content):
    raw = b"".join(entry(f"{number}.bin", content) for number in range(30)) + END
    for factor in [*range(1, 513), 640, 777, 1000, 1500, 2048, 4095, 5001, 10_000]:
        assert len(list(members(raw + bytes(-len(raw) % (512 * factor))))) == 30, factor


def test_macos_companions_split_no_sample():
    raw = tar_of([("d/._a.jpg", b"m"), ("d/a.jpg", b"j"), ("d/._a.cls", b"m"), ("d/a.cls", b"1")])
    assert our_samples(raw) == [{"__key__": "d/a", "jpg": b"j", "cls": b"1"}]


def test_archives_joined_with_cat_are_read_to_the_end():
    assert [name for name, _ in our_files(tar_of([("a.x", b"1")]) + tar_of([("b.x", b"2")]))] == ["a.x", "b.x"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (tar_of([("a.jpg", b""), ("a.JPG", b"")]), "a.JPG .* repeats a field"),
        (entry("b.jpg", type=tarfile.LNKTYPE, linkname="a.jpg") + END, "b.jpg at byte 0 is a hard link to a.jpg"),
        (entry("a.bin", format=tarfile.GNU_FORMAT, type=tarfile.GNUTYPE_SPARSE) + END, "a.bin .* sparse"),
        (entry("a.bin", pax_headers={"GNU.sparse.size": "9"}) + END, "a.bin .* sparse"),
        (entry("a.bin", bytes(900))[:1000], "cut short at byte 1000, in a.bin"),
        (entry("a.bin", b"x"), "after a.bin: it lacks a tar's end marker"),
        (entry("a.x", b"1") + END + entry("c.x", b"3") + END, "1024 to 2048, after a.x, are zeros"),
        (gzip.compress(tar_of([("a.x", b"")])), "compressed with gzip"),
        (b"<html>" * 200, "not a tar"),
        (b"", "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_where(raw, message):
    with pytest.raises(tar.TarError, match=message):
        our_samples(raw)


def assert_damage_never_loses_members(raw, seed):
    whole, chance = list(members(raw)), random.Random(seed)
    for _ in range(150):
        at = chance.randrange(len(raw))
        block = at // 512 * 512
        for damaged in (
            raw[:at],
            raw[:block],
            raw[:at] + bytes([raw[at] ^ 1 << chance.randrange(8)]) + raw[at + 1 :],
            raw[:block] + chance.randbytes(512) + raw[block + 512 :],
            raw[:at] + raw[at + 1 :],
        ):
            try:
                assert len(list(members(damaged))) == len(whole), at
            except tar.TarError:
                continue


def test_seeded_damage_never_loses_members():
    raw = b"".join(entry(f"{number}.bin", payload(number, number * 97 + 1)) for number in range(20)) + END
    assert_damage_never_loses_members(raw, 0)


def test_zeroed_blocks_never_lose_members():
    raw = b"".join(entry(f"{number}.bin", b"x") for number in range(9)) + END
    for first in range(0, 8 * 1024, 1024):
        for end in range(first + 512, 8 * 1024 + 1, 512):
            with pytest.raises(tar.TarError):
                our_files(raw[:first] + bytes(end - first) + raw[end:])


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["tar", "webdataset"])
def test_other_projects_archives(folder):
    paths = [path for path in corpus(folder).iterdir() if path.suffix in (".tar", ".tgz")]
    assert paths
    for path in paths:
        raw = gzip.decompress(path.read_bytes()) if path.suffix == ".tgz" else path.read_bytes()
        assert our_files(raw) == tarfile_files(raw), path.name
        if folder == "webdataset" and path.name != "compressed.tar":
            assert our_samples(raw) == webdataset_samples(raw), path.name
        assert_damage_never_loses_members(raw, path.name)
