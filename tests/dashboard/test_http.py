"""Where the daemon listens, whom it answers, and clients that behave badly."""

import asyncio
import contextlib
import socket
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

import pytest

from tests.dashboard.web import dial, get, url_of
from tiercache._base.settings import load_settings
from tiercache._dashboard import connections
from tiercache._dashboard.address import Address
from tiercache._dashboard.site import Site
from tiercache._engine.engine import Engine
from tiercache.errors import ConfigError


@pytest.fixture
def url(node):
    return url_of(node)


def with_site(directory, check, **settings):
    """Call `check(site, url)` on a thread, beside a site in this process."""

    async def main():
        engine = Engine(load_settings({"dir": directory, "ram_limit": "1MiB", "disk_limit": "0", **settings}))
        site = Site(engine, dict)
        try:
            await asyncio.to_thread(check, site, await site.start())
        finally:
            await site.close()
            await engine.close()

    asyncio.run(main())


def test_a_path_can_be_added_to_the_url_in_any_way(url):
    assert url.startswith("http://127.0.0.1:")
    for address in (url + "/metrics", url + "//metrics", urljoin(url, "metrics"), urljoin(url, "/metrics?x=1")):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as response:
            assert b"tiercache_served_bytes_total" in response.read()


def test_daemons_with_default_settings_do_not_collide(url, tmp_path):
    def check(_, other):
        assert other != url
        assert get(other, "/healthz").status == get(url, "/healthz").status == 200

    with_site(tmp_path, check)


def test_the_default_address_stays_the_same_where_it_is_free(tmp_path):
    urls = []

    def check(_, url):
        assert get(url, "/readyz").status == 200
        urls.append(url)

    with_site(tmp_path, check)
    with_site(tmp_path, check)
    with socket.create_server(("127.0.0.1", int(urls[0].rpartition(":")[2]))):
        with_site(tmp_path, check)
    with_site(tmp_path, check)
    assert urls[0] == urls[1] != urls[2] == urls[3]
    (tmp_path / "dashboard.port").write_bytes(b"\xff")
    with_site(tmp_path, check)


def test_it_can_be_turned_off(make_node):
    assert url_of(make_node(listen="off")) is None


@pytest.mark.parametrize(
    ("text", "address"),
    [
        (None, ("127.0.0.1", 0)),
        ("9477", ("127.0.0.1", 9477)),
        (" LocalHost:80 ", ("localhost", 80)),
        (":9477", ("", 9477)),
        ("0.0.0.0:9477", ("0.0.0.0", 9477)),
        ("[::1]:9477", ("::1", 9477)),
    ],
)
def test_addresses(text, address):
    assert Address.parse(text) == Address(*address)


@pytest.mark.parametrize("text", ["localhost", "localhost:", "a:65536", "a:-1", "::1:80", "http://localhost:80", "a:²"])
def test_a_bad_address_names_the_setting(text):
    with pytest.raises(ConfigError, match=r"TIERCACHE_LISTEN.*cannot be.*127\.0\.0\.1:9477"):
        Address.parse(text)


def test_a_busy_address_is_a_clear_error(make_node):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        listen = f"127.0.0.1:{busy.getsockname()[1]}"
        result = make_node().run("serve", "--listen", listen)
    assert result.returncode == 2
    assert f"cannot listen at {listen} (Address already in use)" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_chosen_address_is_used_and_is_free_again_at_once(tmp_path):
    urls = []

    def check(_, url):
        assert get(url, "/readyz").status == 200
        urls.append(url)

    with_site(tmp_path, check, listen="127.0.0.7:0")
    with_site(tmp_path, check, listen=urls[0].removeprefix("http://"))
    assert urls[0] == urls[1]
    assert urls[0].startswith("http://127.0.0.7:")


def test_beyond_loopback_any_name_is_answered():
    everywhere = Address("0.0.0.0", 9477)
    assert everywhere.answers(everywhere, "pod.example:9477")
    assert everywhere.url(everywhere) == Address("", 9477).url(Address("::", 9477)) == "http://127.0.0.1:9477"


@pytest.mark.parametrize("path", ["/", "/state.json", "/metrics", "/healthz"])
def test_on_loopback_a_foreign_host_is_refused(url, path):
    for host in ("site.example", "localhost.example", "127.0.0.1.example:80", "localhost@site.example", ""):
        assert get(url, path, Host=host).status == 403, host
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:9477"):
        assert get(url, path, Host=host).status == 200, host


def test_it_is_read_only_and_serves_only_its_own_files(url):
    assert {get(url, "/", method).status for method in ("POST", "PUT", "DELETE")} == {405}
    assert {get(url, path).status for path in ("/nothing", "/../site.py", "/%2e%2e/site.py")} == {404}
    page, head = get(url, "/"), get(url, "/", "HEAD")
    assert int(head.headers["Content-Length"]) == len(page.text.encode())
    assert "default-src 'none'" in page.headers["Content-Security-Policy"]
    assert "unsafe" not in page.headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\nHost: site.example\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nCookie: ".ljust(64 * 1024, b"x"), 431),
        ((b"GET / HTTP/1.1\r\n" + (b"Cookie: ".ljust(8000, b"x") + b"\r\n") * 9)[: 64 * 1024], 431),
        (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nCookie: ".ljust(60_000, b"x") + b"\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n" * 3, 200),
    ],
    ids=["tls", "no host", "two hosts", "endless", "many headers", "long cookie", "http 1.0", "upgrade", "pipelined"],
)
def test_an_odd_request_gets_one_answer(url, sent, status):
    with dial(url) as connection, connection.makefile("rb") as replies:
        connection.sendall(sent)
        connection.shutdown(socket.SHUT_WR)
        answer = replies.read()
    assert answer.startswith(b"HTTP/1.1 %d " % status)
    assert answer.count(b"HTTP/1.1 ") == 1


def test_stalled_clients_lock_nobody_out(url, node, store, prefix):
    store.put(prefix + "key", b"data")
    with contextlib.ExitStack() as stack:
        for _ in range(2 * connections.MAX_CONNECTIONS):
            stack.enter_context(dial(url)).sendall(b"GET / HT")
        assert get(url, "/healthz").status == 200
        assert node.connect().read(prefix + "key") == b"data"


def test_a_daemon_that_gets_no_request_does_not_load_aiohttp(make_node):
    node = make_node()
    url = url_of(node)
    maps = Path(f"/proc/{node.status()['pid']}/maps")
    assert "aiohttp" not in maps.read_text()
    assert get(url, "/healthz").status == 200
    assert "aiohttp" in maps.read_text()


def test_a_silent_client_is_dropped(tmp_path, monkeypatch):
    def check(_, url):
        with dial(url) as connection:
            assert connection.recv(1) == b""

    monkeypatch.setattr(connections, "DEADLINE_SECONDS", 0.05)
    with_site(tmp_path, check)


def test_a_draining_daemon_is_alive_and_not_ready(tmp_path):
    def check(site, url):
        assert get(url, "/readyz").status == 200
        site._serving.get_loop().call_soon_threadsafe(site.drain)
        assert [get(url, path).status for path in ("/readyz", "/healthz")] == [503, 200]

    with_site(tmp_path, check)
