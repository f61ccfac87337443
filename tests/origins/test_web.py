from concurrent.futures import ThreadPoolExecutor

import pytest

import tiercache
from tests.origins.fakes import Site
from tests.samples import payload, tar_of

DATA = payload("web", 200_000)


def site_with_data(**behaviour):
    site = Site(**behaviour)
    site.put("a", DATA)
    site.put("empty", b"")
    return site


@pytest.mark.parametrize("conditions", [True, False])
@pytest.mark.parametrize(
    "behaviour",
    [{"ranges": False}, {"head": False}, {"head": False, "ranges": False}, {"etag": "weak"}, {"etag": None}],
    ids=str,
)
def test_lesser_servers_give_right_bytes_or_an_error(serve, direct, behaviour, conditions):
    server = serve(site := site_with_data(conditions=conditions, **behaviour))
    assert direct.stat(f"{server.url}/empty").size == 0
    info = direct.stat(f"{server.url}/a")
    assert direct.read(info, 70_000, 100) == DATA[70_000:70_100]
    site.put("a", DATA[::-1])
    with pytest.raises(tiercache.ObjectChangedError):
        direct.read(info, 0, 10)
    methods = [request.method for request in server.log]
    assert direct.requests == (methods.count("HEAD"), methods.count("GET"), 0)
    assert methods.count("HEAD") == (2 if site.head else 1)


def test_without_validators_nothing_stale_outlives_the_ttl(serve, node):
    server = serve(site := site_with_data(etag=None, dates=False))
    cache = node.connect(metadata_ttl=0)
    assert cache.read(f"{server.url}/a") == DATA
    site.put("a", DATA[::-1])
    assert cache.read(f"{server.url}/a") == DATA[::-1]


def test_chunked_bodies(serve, direct):
    site = site_with_data(ranges=False)
    server = serve(site)
    info = direct.stat(f"{server.url}/a")
    server.answer = lambda request: (200, {"Transfer-Encoding": "chunked"}, DATA)
    assert direct.read(info, 20_000, 10) == DATA[20_000:20_010]
    assert direct.meter.tally.bytes < len(DATA)
    assert direct.read(info) == DATA
    with pytest.raises(tiercache.StoreError, match="no size"):
        direct.stat(info.url)


def test_a_login_stays_with_its_host(serve, direct, tmp_path, monkeypatch):
    far = serve(site_with_data())
    hops = {"/start": "next?x=a b", "/next": f"{far.url}/a?signature=a%2Fb#part"}
    near = serve(lambda request: (302, {"Location": hops[request.path]}, b"moved"))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pass\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert direct.read(f"{near.url}/start", 5) == DATA[5:]
    assert {request.headers["Authorization"] for request in near.log} == {"Basic bWU6cGFzcw=="}
    assert {(request.target, request.headers["Authorization"]) for request in far.log} == {("/a?signature=a%2Fb", None)}
    assert direct.requests == (3, 3, 0)
    assert direct.meter.tally.bytes == len(DATA) - 5


class Hub:
    """It redirects to a signed address on another host, which takes only the latest signature."""

    def __init__(self, serve, data):
        self.site, self.signature = Site(), 0
        self.site.put("a", data)
        self.far = serve(lambda seen: self.site(seen) if seen.query["sig"] == str(self.signature) else (403, {}, b""))
        self.near = serve(lambda seen: (302, {"Location": f"{self.far.url}{seen.path}?sig={self.signature}"}, b""))
        self.url = f"{self.near.url}/a"

    def lookups(self):
        return sum(request.method == "GET" for request in self.near.log)


def test_a_redirects_target_is_used_until_it_is_refused(serve, node, tmp_path, monkeypatch):
    hub = Hub(serve, data := payload("hub", 8 << 20))
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pass\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    cache = node.connect()
    for start, lookups in ((0, 1), (4 << 20, 2)):
        offsets = range(start, start + (4 << 20), 1 << 19)
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(lambda offset: cache.read(hub.url, offset, 100), offsets))
        assert found == [data[offset : offset + 100] for offset in offsets]
        assert hub.lookups() == lookups
        hub.signature += 1
    assert {request.headers["Authorization"] for request in hub.far.log} == {None}


def test_a_remembered_target_hides_no_new_version(serve, direct):
    far, latest = serve(site := Site()), ["1"]
    site.put("1", b"one")
    site.put("2", b"two")
    near = serve(lambda request: (302, {"Location": f"{far.url}/{latest[0]}"}, b""))
    old = direct.stat(f"{near.url}/latest")
    assert direct.read(old) == b"one"
    latest[0] = "2"
    assert direct.read(f"{near.url}/latest") == b"two"
    with pytest.raises(tiercache.ObjectChangedError):
        direct.read(old)


@pytest.mark.parametrize(
    ("start", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("# logins\r\n\r\n", "utf-8"), ("", "utf-16"), ("\ufeff# a\r", "utf-16-be")],
)
def test_netrc_files_as_editors_leave_them(serve, direct, tmp_path, monkeypatch, start, encoding):
    server = serve(site_with_data())
    (tmp_path / "netrc").write_text(f"{start}machine 127.0.0.1\r\n login me\r\n password pass", encoding)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    direct.stat(f"{server.url}/a")
    assert server.log[0].headers["Authorization"] == "Basic bWU6cGFzcw=="


@pytest.mark.parametrize(("location", "words"), [("/again", "more than 10"), ("file:///a", "less safe")])
def test_bad_redirects_are_refused(serve, direct, location, words):
    server = serve(lambda request: (307, {"Location": location}, b""))
    with pytest.raises(tiercache.StoreError, match=words):
        direct.stat(f"{server.url}/a")


def test_a_presigned_url(use, node, folder):
    place = use("minio")
    place.put(f"{folder}a b", DATA)
    url = place.client.generate_presigned_url("get_object", {"Bucket": "data", "Key": f"{folder}a b"})
    assert node.connect().read(url, 10) == DATA[10:]
    with pytest.raises(tiercache.AccessError, match="expired") as caught:
        node.connect().read(url.replace("Signature=", "Signature=0"))
    assert "Signature" not in str(caught.value)


def test_a_login_in_the_url_is_refused_unquoted(direct, nowhere):
    with pytest.raises(tiercache.ConfigError, match="netrc") as caught:
        direct.stat(f"http://me:hush@{nowhere}/a")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(("name", "count"), [("s-{0..2}.tar", 3), ("s-1.tar", 1), ("s-1.tar?signature=x", 1)])
def test_datasets_need_no_listing(serve, node, name, count):
    server = serve(site := Site())
    for number in range(3):
        site.put(f"s-{number}.tar", tar_of([(f"{number}.bin", b"data")]))
    data = node.dataset(f"{server.url}/{name}", "webdataset")
    assert (len(data), data[0]["bin"]) == (count, b"data")
