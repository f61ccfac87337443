"""DALI's `.idx` files beside tar shards."""

import io
import itertools
import tarfile

import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, put
from tests.samples import payload, tar_of

pytestmark = pytest.mark.usefixtures("node")


def members_of(shard, count=8, size=20_000):
    keys = [f"{shard}/{number}" for number in range(count)]
    return [member for key in keys for member in ((f"{key}.jpg", payload(key, size)), (f"{key}.cls", b"7"))]


def samples_of(members):
    groups = itertools.groupby(members, lambda member: member[0].partition(".")[0])
    return [{"__key__": key} | {name.partition(".")[2]: data for name, data in group} for key, group in groups]


def idx_of(tar, version="v1.2", without=()):
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        groups = itertools.groupby(archive.getmembers(), lambda info: info.name.partition(".")[0])
        lines = [
            " ".join(
                f"{info.name.partition('.')[2]} {info.offset_data} {info.size}" + f" {info.name}" * (version == "v1.2")
                for info in group
            )
            for key, group in groups
            if key not in without
        ]
    return "\n".join([f"{version} {len(lines)}", *lines, ""]).encode()


@pytest.mark.parametrize(
    ("version", "ending", "format", "folder"),
    [
        ("v1.2", ".idx", tarfile.USTAR_FORMAT, "a"),
        ("v1.2", ".tar.idx", tarfile.PAX_FORMAT, "é"),
        ("v1.2", ".idx", tarfile.GNU_FORMAT, "long" * 30),
        ("v1.1", ".idx", tarfile.GNU_FORMAT, "a"),
    ],
    ids=["ustar", "pax", "long names", "v1.1"],
)
def test_it_replaces_the_scan(store, prefix, version, ending, format, folder):
    shards = [members_of(f"{folder}{shard}") for shard in range(2)]
    for shard, members in enumerate(shards):
        tar = tar_of(members, format)
        put(store, prefix, {f"{shard}.tar": tar, f"{shard}{ending}": idx_of(tar, version)})
    data = tiercache.dataset(prefix + "{0..1}.tar")
    assert len(data) == 16
    assert fetched_bytes(store, ".tar") < 32_000
    assert everything(data) == samples_of(shards[0] + shards[1])


GOOD = members_of("a")
TAR = tar_of(GOOD)


@pytest.mark.parametrize(
    "idx",
    [
        idx_of(tar_of(GOOD[:-2])),
        idx_of(tar_of(members_of("a", 9))),
        idx_of(tar_of(members_of("b"))),
        idx_of(TAR, without=["a/3"]),
        idx_of(TAR, without=[f"a/{number}" for number in range(0, 8, 2)]),
        idx_of(TAR)[:-60],
        b"",
        b"\xff\x00 something else",
    ],
    ids=["fewer", "more", "other names", "one left out", "half left out", "cut", "empty", "no index"],
)
def test_a_wrong_one_is_reported_and_the_shard_scanned(store, prefix, caplog, idx):
    put(store, prefix, {"0.tar": TAR, "0.idx": idx})
    assert everything(tiercache.dataset(prefix)) == samples_of(GOOD)
    assert f"{prefix}0.idx is stale or damaged" in caplog.text


@pytest.mark.parametrize("changed", [("a/3.jpg", b"x" * 19_999), ("a/x.jpg", b"x" * 20_000)], ids=["size", "name"])
def test_a_change_that_moves_nothing_is_found_when_it_is_read(store, prefix, changed):
    put(store, prefix, {"0.tar": tar_of([*GOOD[:6], changed, *GOOD[7:]]), "0.idx": idx_of(TAR)})
    with pytest.raises(tiercache.DatasetError, match=r"0\.tar has no member of a/3 .* run wds2idx again"):
        tiercache.dataset(prefix)[3]


def test_a_wrong_count_in_an_old_one_is_an_error(store, prefix):
    put(store, prefix, {"0.tar": TAR, "0.idx": idx_of(TAR, "v1.1", without=["a/7"])})
    with pytest.raises(tiercache.DatasetError, match=r"has 8 samples, but its \.idx file says 7"):
        tiercache.dataset(prefix)[0]
