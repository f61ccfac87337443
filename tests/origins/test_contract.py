"""What every origin promises the engine."""

import unicodedata
from urllib.parse import quote

import pytest

from tests.origins.conftest import PLACES
from tests.samples import payload
from tiercache import AccessError, NotFoundError, ObjectChangedError, StoreError

ODD = ["a b", "a+b", "a%20b", "100%", "a#b", "a?b=c&d", "[a]*", "it's<&>", "a;b=c,d", "~$@:", "a@b/c", "日本/語"]
ODD += [unicodedata.normalize(form, "é") for form in ("NFC", "NFD")]
NOT_PATHS = ["x//y", "x/./y", "x/../y", "x/y", "y"]


@pytest.fixture(params=PLACES)
def kind(request):
    return request.param


@pytest.fixture
def place(kind, use):
    return use(kind)


@pytest.fixture
def put(place, kind, folder):
    def put(key, data):
        place.put(folder + key, data)
        return f"{place.root}/{folder}{quote(key) if kind == 'http' else key}"

    return put


def test_ranges_give_their_bytes_and_are_counted(put, direct, kind):
    data = payload(kind, 2_500_000)
    info = direct.stat(put("a", data))
    ranges = [(0, 1), (0, len(data)), (len(data) - 1, 1), (1234, 1_100_000)]
    for offset, length in ranges:
        assert direct.read(info, offset, length) == data[offset : offset + length]
    assert direct.requests == {"fsspec": (5, 4, 0), "hub": (2, 5, 0)}.get(kind, (1, 4, 0))
    assert direct.meter.tally.bytes == sum(length for _, length in ranges)
    assert (direct.meter.tally.cost_usd == 0) == (kind in ("file", "fsspec", "http", "hub"))


def test_an_empty_object_exists(put, direct):
    assert direct.stat(put("empty", b"")).size == 0


def test_odd_keys_give_their_own_content(put, direct, kind, place, folder):
    keys = ODD + ([*NOT_PATHS, "k" * (1024 - len(folder))] if kind in ("moto", "gcs_fake") else [])
    urls = {put(key, key.encode()): key for key in keys}
    assert {url: direct.read(url).decode() for url in urls} == urls
    if kind != "http":
        assert [info.url for info in direct.list(f"{place.root}/{folder}")] == sorted(urls)
        assert [urls[info.url] for info in direct.list(f"{place.root}/{folder}a+")] == ["a+b"]


def test_listings_are_sorted_and_agree_with_stat(put, direct, kind, place, folder):
    urls = [put(key, key.encode()) for key in ("t-1", "t.x", "t/a/b", "t/c", "t0", "u")]
    prefix = f"{place.root}/{folder}"
    if kind == "http":
        with pytest.raises(AccessError, match="name the files"):
            direct.list(prefix)
        return
    assert direct.list(prefix) == [direct.stat(url) for url in urls]
    assert direct.meter.tally.list == (3 if kind == "gcs_fake" else 1)
    assert [info.url for info in direct.list(f"{prefix}t")] == urls[:5]
    assert [info.url for info in direct.list(f"{prefix}t/")] == urls[2:4]
    assert direct.list(f"{prefix}none/") == direct.list(f"{prefix}u/") == []
    if direct.origin(prefix).lists_from_key:
        assert [info.url for info in direct.list(prefix, after=f"{folder}t/c")] == urls[4:]


@pytest.mark.parametrize("size", [1000, 999, 10])
def test_an_overwrite_is_an_error_and_writes_no_byte(put, direct, kind, place, size):
    if (kind, size) == ("gcs_emulator", 1000):
        pytest.skip("the emulator's downloads ignore generations")
    old, buffer = direct.stat(put("a", b"o" * 1000)), bytearray(100)
    url = put("a", b"n" * size)
    if kind == "hub":  # it keeps the old version until its history is squashed
        place.client.squash()
    with pytest.raises(ObjectChangedError, match=url):
        direct.read(old, 500, into=buffer)
    assert not any(buffer)
    assert direct.read(url) == b"n" * size


def test_a_missing_object_is_named(put, direct, kind, place):
    earlier = len(place.client.server.log) if kind == "hub" else 0
    info = direct.stat(put("dir/a", b"data"))
    for url in (f"{info.url}bsent", info.url.removesuffix("/a")):
        with pytest.raises(NotFoundError, match=url):
            direct.stat(url)
    with pytest.raises((NotFoundError, ObjectChangedError), match="absent"):  # If-Match may be judged first
        direct.read(info._replace(url=f"{info.url}bsent"))
    if kind == "hub":  # it searches the history for the file
        assert sum(direct.requests) == len(place.client.server.log) - earlier
    else:
        assert direct.requests == (3, 1, 0)
    assert direct.meter.tally.bytes == 0


def test_what_is_written_reads_back(place, direct, kind, folder, monkeypatch):
    url = f"{place.root}/{folder}new/a b+c"
    if kind == "hub":
        constants = pytest.importorskip("huggingface_hub.constants")  # it read HF_ENDPOINT when it was imported
        monkeypatch.setattr(constants, "ENDPOINT", place.client.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    if kind == "http":
        with pytest.raises(StoreError, match="cannot write"):
            direct.write(url, b"data")
        return
    for data in (payload(1, 2_500_000), b"second"):
        direct.write(url, data)
        assert direct.read(url) == data


def test_a_daemon_serves_it(node, put, kind):
    url = put("a.bin", data := payload(kind, 100_000))
    with node.connect() as cache:
        assert cache.read_many([(url, 99_990, 100), (url, 0, None)]) == [data[-10:], data]
        assert cache.read(put("empty", b"")) == b""
