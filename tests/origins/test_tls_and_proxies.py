import pytest

import tiercache
from tests.origins.fakes import Site
from tests.samples import payload

DATA = payload("tls", 1_500_000)
LOGIN = "Basic bWU6cEBzcw=="


@pytest.fixture
def site():
    site = Site()
    site.put("data/a", DATA)
    return site


@pytest.fixture
def make_proxy(serve, site, authority, monkeypatch):
    def answer(request):
        if request.headers["Proxy-Authorization"] != LOGIN:
            return 407, {}, b""
        return (200, {}, b"") if request.method == "CONNECT" else site(request)

    def make(variable, secure=False, login="me:p%40ss@"):
        proxy = serve(answer, authority.server() if secure else None)
        monkeypatch.setenv(variable, proxy.url.replace("//", f"//{login}"))
        monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
        monkeypatch.delenv("no_proxy")
        return proxy

    return make


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_certificates_are_verified_against_the_bundle(serve, site, authority, direct, monkeypatch, variable):
    good, misnamed = serve(site, authority.server()), serve(site, authority.server("other.invalid"))
    with pytest.raises(tiercache.StoreError, match=r"not trusted.*SSL_CERT_FILE"):
        direct.stat(f"{good.url}/data/a")
    monkeypatch.setenv(variable, authority.bundle)
    assert direct.read(f"{good.url}/data/a", 7) == DATA[7:]
    with pytest.raises(tiercache.StoreError, match=r"not trusted.*mismatch"):
        direct.stat(f"{misnamed.url}/data/a")
    assert misnamed.log == []


@pytest.mark.slow
@pytest.mark.parametrize("in_profile", [False, True])
def test_the_aws_bundle_is_for_s3_alone(serve, site, authority, direct, tmp_path, monkeypatch, in_profile):
    (tmp_path / "config").write_text(f"[default]\nca_bundle = {authority.bundle}\n")
    monkeypatch.setenv(
        *("AWS_CONFIG_FILE", str(tmp_path / "config")) if in_profile else ("AWS_CA_BUNDLE", authority.bundle)
    )
    monkeypatch.setenv("AWS_ENDPOINT_URL", url := serve(site, authority.server()).url)
    monkeypatch.setenv("TIERCACHE_NO_SIGN_REQUEST", "1")
    assert direct.read("s3://data/a") == DATA
    with pytest.raises(tiercache.StoreError, match="not trusted"):
        direct.stat(f"{url}/data/a")


def test_https_never_redirects_to_http(serve, site, authority, direct, monkeypatch):
    plain = serve(site)
    secure = serve(lambda request: (301, {"Location": f"{plain.url}/data/a"}, b""), authority.server())
    monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
    with pytest.raises(tiercache.StoreError, match="less safe"):
        direct.stat(f"{secure.url}/a")
    assert plain.log == []


@pytest.mark.parametrize("secure", [False, True])
def test_http_goes_through_the_proxy(make_proxy, serve, site, direct, secure):
    proxy, server = make_proxy("http_proxy", secure), serve(site)
    assert direct.read(f"{server.url}/data/a") == DATA
    assert {request.target for request in proxy.log} == {f"{server.url}/data/a"}
    assert server.log == []


@pytest.mark.parametrize("secure", [False, True])
def test_https_goes_through_a_tunnel(make_proxy, serve, site, authority, direct, secure):
    proxy, server = make_proxy("https_proxy", secure), serve(site, authority.server())
    assert direct.read(f"{server.url}/data/a") == DATA
    assert [request.method for request in proxy.log] == ["CONNECT"]
    assert not any(request.headers["Proxy-Authorization"] for request in server.log)
    with pytest.raises(tiercache.StoreError, match="not trusted"):
        direct.stat(f"{serve(site, authority.server('other.invalid')).url}/data/a")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxy_wants_its_login_unless_bypassed(make_proxy, serve, site, authority, direct, monkeypatch, scheme):
    make_proxy(f"{scheme}_proxy", login="")
    url = f"{serve(site, authority.server() if scheme == 'https' else None).url}/data/a"
    with pytest.raises(tiercache.AccessError, match="user:password@"):
        direct.stat(url)
    monkeypatch.setenv("NO_PROXY", "example.invalid, 127.0.0.1")
    assert direct.read(url) == DATA


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("https_proxy", "socks5://me:hush@{}", "the proxy socks5://127"),
        ("https_proxy", "127.0.0.1:port", "the proxy"),
        ("SSL_CERT_FILE", "/nonexistent.pem", "CA bundle /nonexistent.pem"),
    ],
)
def test_bad_settings_are_named(direct, nowhere, monkeypatch, variable, value, words):
    monkeypatch.delenv("no_proxy")
    monkeypatch.setenv(variable, value.format(nowhere))
    with pytest.raises(tiercache.ConfigError, match=words):
        direct.stat(f"https://{nowhere}/a")
