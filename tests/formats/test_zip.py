import io
import zipfile

import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, put
from tests.formats.records import flipped, zip_of
from tests.samples import payload

pytestmark = pytest.mark.usefixtures("node")

MEMBERS = [("b/é.bin", payload("b", 3000)), ("a.txt", b"text " * 500), ("empty", b"")]
STORED, DEFLATED = zip_of(MEMBERS), zip_of(MEMBERS, zipfile.ZIP_DEFLATED)
DIRECTORY = STORED.index(b"PK\1\2")


def members(url, **options):
    return [(sample["__key__"], sample["data"]) for sample in everything(tiercache.dataset(url, **options))]


class _Unseekable(io.BytesIO):
    """Makes `zipfile` write the sizes after each member's data."""

    def seek(self, *_):
        raise OSError


def test_archives_as_zipfile_writes_them(store, prefix, monkeypatch):
    streamed, reordered = _Unseekable(), io.BytesIO()
    with zipfile.ZipFile(streamed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in MEMBERS:
            with archive.open(name, "w", force_zip64=True) as member:  # its local header is longer than the directory's
                member.write(data)
    reordered.write(STORED)
    with zipfile.ZipFile(reordered, "a") as archive:
        archive.comment = b"a comment"
        archive.filelist.reverse()
    archives = [STORED, DEFLATED, streamed.getvalue(), reordered.getvalue(), b"#!/bin/sh\n" + STORED]
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    archives.append(zip_of(MEMBERS))
    assert b"PK\6\6" in archives[-1]
    put(store, prefix, {f"{number}.ZIP": raw for number, raw in enumerate([*archives, zip_of([])])})
    assert members(prefix) == MEMBERS * len(archives)


def test_a_member_beyond_4_gib(store, prefix, tmp_path):
    with open(tmp_path / "a.zip", "wb") as file:
        file.seek(5 << 30)
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("far", b"away")
    store.mount_files({prefix + "a.zip": tmp_path / "a.zip"})
    assert members(prefix) == [("far", b"away")]


def test_folders_links_and_clutter_are_left_out(store, prefix):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    clutter = [(name, b"") for name in ("b/", "__MACOSX/b/._x.jpg", "b/.DS_Store", "README.md", link)]
    store.put(prefix + "a.zip", zip_of(clutter + MEMBERS))
    assert members(prefix) == MEMBERS


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_the_other_methods_of_zipfile(store, prefix, method):
    archive = zip_of(MEMBERS, method)
    put(store, prefix, {"whole/a.zip": archive, "damaged/a.zip": flipped(archive, 100)})
    assert members(prefix + "whole/") == MEMBERS
    with pytest.raises(tiercache.DatasetError, match=r"a\.zip, the member b/é\.bin at byte 0"):
        members(prefix + "damaged/")


def test_only_the_directory_is_fetched_to_index(store, prefix):
    store.put(prefix + "a.zip", zip_of((str(number), payload(number, 100_000)) for number in range(50)))
    assert len(tiercache.dataset(prefix)) == 50
    assert fetched_bytes(store) <= 128 << 10


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (flipped(STORED, 100), "fails its checksum"),
        (flipped(DEFLATED, 100), "fails its checksum"),
        (flipped(DEFLATED, 39), "cannot be inflated"),
        (flipped(STORED, 0), "disagrees"),
        (flipped(STORED, 30), "disagrees"),
    ],
    ids=range(5),
)
def test_a_damaged_member_raises_when_read(store, prefix, content, message):
    store.put(prefix + "a.zip", content)
    data = tiercache.dataset(prefix)
    assert data[1]["data"] == MEMBERS[1][1]
    with pytest.raises(tiercache.DatasetError, match=rf"a\.zip, the member b/é\.bin at byte 0 .*{message}"):
        data[0]


@pytest.mark.parametrize(
    ("content", "message", "kept"),
    [
        (STORED[:-30], f"end at byte {len(STORED) - 30}", []),
        (b"", "no sound zip directory", []),
        (flipped(STORED, DIRECTORY), "no sound zip directory", []),
        (flipped(STORED, DIRECTORY + 33), "has 1 entries .* but promises 3", []),
        (flipped(STORED, DIRECTORY + 8), "b/é.bin at byte 0 is encrypted", MEMBERS[1:]),
        (flipped(STORED, DIRECTORY + 22), "b/é.bin at byte 0 overlaps", MEMBERS[1:]),
        (flipped(STORED, DIRECTORY + 10), "compression method 1 ", MEMBERS[1:]),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_named_or_left_out(store, prefix, content, message, kept):
    put(store, prefix, {"a.zip": content, "b.zip": STORED})
    with pytest.raises(tiercache.DatasetError, match=rf"a\.zip.*{message}"):
        tiercache.dataset(prefix)
    assert members(prefix, on_error="skip") == kept + MEMBERS


def test_a_refusal_by_the_store_is_not_taken_for_damage(store, prefix):
    put(store, prefix, {"a.zip": STORED, "b.zip": STORED})
    store.configure(denied=[prefix + "a.zip"])
    with pytest.raises(tiercache.AccessError, match=r"a\.zip"):
        tiercache.dataset(prefix, on_error="skip")
