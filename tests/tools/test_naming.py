"""Any keys come out of a shard as they went in, under the `webdataset` package's own grouping."""

import io
from urllib.parse import unquote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from webdataset.tariterators import group_by_keys, tar_file_expander

from tiercache._formats.webdataset import tar
from tiercache._formats.webdataset.shard_index import grouped
from tiercache._tools.packing.naming import samples_of
from tiercache._tools.packing.shards import filled, members_of


def packed(keys, joins=True):
    """Each file holds its own key. Returns the samples that WebDataset finds, by key."""
    sizes = [len(key.encode()) for key in keys]
    (shard,) = filled((members_of(sample, sizes, None) for sample in samples_of(keys, joins)), None, None)
    data = b"".join(shard.parts(keys[member.content].encode() for member in shard.members))
    assert len(data) == shard.size_bytes
    scanned = grouped(tar.members(lambda at, length: data[at : at + length], len(data)))
    assert list(scanned) == list(map(shard.index().sample, range(len(shard.samples))))
    samples = list(group_by_keys(tar_file_expander([{"url": "", "stream": io.BytesIO(data)}])))
    assert len(samples) == len(shard.samples)
    return {
        sample["__key__"]: {name: value.decode() for name, value in sample.items() if not name.startswith("__")}
        for sample in samples
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"a": {"jpg": "a.JPG", "seg.png": "a.seg.png", "txt": "a.txt"}, "a-b": {"jpg": "a-b.jpg"}},
        {"v1.0/x%2E1": {"jpg": "v1.0/x.1.jpg", "json": "v1.0/x.1.json"}, "v1.0/x%2E2": {"jpg": "v1.0/x.2.jpg"}},
        {"cat": {"txt": "cat.txt"}, "cat%2E1": {"jpg": "cat.1.jpg"}},
        {"a": {"jpg": "a.JPG"}, "a%-2": {"jpg": "a.jpg"}},
        {"plain": {"bin": "plain"}, "d/%2Ehidden": {"bin": "d/.hidden"}, "Dr%2E No": {"bin": "Dr. No"}},
        {"%5F_meta__/a": {"txt": "__meta__/a.txt"}, "%2E./a": {"txt": "../a.txt"}, "%2Fa": {"txt": "/a.txt"}},
        {"é" * 200: {"txt": "é" * 200 + ".txt"}, "100%25": {"txt": "100%.txt"}, "a%2Eb%2F": {"bin": "a.b/"}},
    ],
)
def test_names(expected):
    assert packed(sorted(key for fields in expected.values() for key in fields.values())) == expected


def test_images_that_share_a_stem_stay_apart():
    assert packed(["c/1.jpg", "c/1.png"], joins=False) == {"c/1": {"jpg": "c/1.jpg"}, "c/1%-2": {"png": "c/1.png"}}


PARTS = st.sampled_from(["a", "A", "1", ".", "/", "__", "%", "%2E", "%-2", ".bin", ".jpg", "\n", " ", "é", "x" * 48])


@pytest.mark.slow
@settings(max_examples=60, deadline=None, database=None)
@given(st.sets(st.lists(PARTS, min_size=1, max_size=5).map("".join), min_size=1, max_size=12), st.booleans())
def test_no_file_is_lost_or_misnamed(keys, joins):
    samples = packed(sorted(keys), joins)
    assert sorted(value for fields in samples.values() for value in fields.values()) == sorted(keys)
    for key, fields in samples.items():
        assert all(value.startswith(unquote(key.partition("%-")[0])) for value in fields.values())
        assert ".." not in key.split("/")
