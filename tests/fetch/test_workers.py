"""Fetch workers give what the daemon alone would: the same bytes, errors and ledger."""

import os

import pytest

import tiercache
from tests.fetch.helpers import ledger, through_workers, workers
from tests.helpers import GIB, MIB, open_files, whole
from tests.origins.fakes import Gcs, Site
from tests.samples import payload, put_files
from tiercache._fetch.workers import default_count

DATA = payload("workers", 3_000_000)


def test_through_503s_and_cuts_the_bytes_and_the_ledger_are_exact(crewed, store, prefix):
    files, cache = put_files(store, prefix, 60, 50_000), crewed.connect(job=prefix)
    store.configure(error_share=0.2, cut_share=0.2, seed=1)
    with through_workers(crewed, 60 * 50_000):
        assert cache.read_many(whole(prefix, files)) == list(files.values())
    assert store.totals()["get"] > len(files)
    assert ledger(crewed, prefix) == store.totals()


def test_a_worker_passes_on_retry_after(crewed, store, prefix):
    bucket = f"s3://{prefix.split('/')[3]}/"
    store.put(bucket + "a", DATA)
    cache = crewed.connect(retry_seconds=0.3)
    cache.list(bucket)
    store.configure(error_share=1, error=(400, "ThrottlingException"), retry_after="3600")
    with pytest.raises(tiercache.StoreError, match=r"400 ThrottlingException\. The store is overloaded"):
        cache.read(bucket + "a", 0, 10)
    assert store.totals()["get"] <= 2


def test_the_checksums_that_workers_make_verify(crewed, store, prefix):
    store.put(prefix + "long", DATA * 4)  # across segments of both tiers
    files, cache = put_files(store, prefix, 20, 20_000), crewed.connect()
    assert cache.read_many(whole(prefix, [*files, "long"])) == [*files.values(), DATA * 4]
    read_bytes, damaged = crewed.client().verify()
    assert (read_bytes >= 4 * len(DATA), damaged) == (True, 0)


def test_a_store_that_ignores_ranges(crewed, store, prefix):
    store.put(prefix + "a", DATA)
    store.configure(ignore_range=True)
    assert crewed.connect().read(prefix + "a", MIB + 5, 1000) == DATA[MIB + 5 :][:1000]


def test_refusals_keep_their_kind_and_the_stores_words(crewed, store, prefix):
    store.put(prefix + "cold", b"x", "GLACIER")
    store.put_many({prefix + name: b"old" for name in ("changed", "gone")})
    cache = crewed.connect(metadata_ttl="inf")
    changed, gone = (cache.open(prefix + name) for name in ("changed", "gone"))
    store.put(prefix + "changed", b"new")
    store.delete(prefix + "gone")
    with pytest.raises(tiercache.AccessError, match="archived"):
        cache.read(prefix + "cold")
    with changed, pytest.raises(tiercache.ObjectChangedError):
        changed.read()
    with gone, pytest.raises(tiercache.NotFoundError, match="gone"):
        gone.read()


def test_a_worker_refuses_another_version_that_the_server_sends_regardless(crewed, serve):
    server = serve(site := Site(conditions=False))
    site.put("a", b"old")
    with crewed.connect().open(f"{server.url}/a") as file:
        site.put("a", b"new")
        with pytest.raises(tiercache.ObjectChangedError, match="/a changed"):
            file.read()


def test_redirects_and_other_clouds(crewed, serve, monkeypatch):
    site, bucket = Site(), Gcs()
    site.put("a", DATA)
    bucket.put("a", DATA)
    web, google = serve(site), serve(bucket)
    moved = serve(lambda request: (302, {"Location": f"{web.url}/a"}, b""))
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", google.url)
    cache = crewed.connect(no_sign_request=True)
    for url in (f"{moved.url}/old", "gs://data/a"):
        with through_workers(crewed, len(DATA)):
            assert cache.read(url) == DATA


def test_tls_through_a_proxy_with_the_jobs_own_bundle_and_login(crewed, serve, authority, monkeypatch):
    site = Site()
    site.put("a", DATA)
    server = serve(site, authority.server())
    proxy = serve(lambda request: (200 if request.headers["Proxy-Authorization"] else 407, {}, b""))
    monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//me:hush-hush@"))
    monkeypatch.setenv("SSL_CERT_FILE", authority.bundle)
    with through_workers(crewed, len(DATA)):
        assert crewed.connect().read(f"{server.url}/a") == DATA
    assert len(proxy.log) > 1  # the daemon's tunnel for the HEAD, and a worker's
    assert not any("hush" in str((process.cmdline(), process.environ())) for process in workers(crewed))


def test_a_bundle_that_has_gone_since_the_daemon_loaded_it(crewed, serve, authority, tmp_path, monkeypatch):
    site, bundle = Site(), tmp_path / "ca.pem"
    site.put("a", DATA)
    os.link(authority.bundle, bundle)
    monkeypatch.setenv("SSL_CERT_FILE", str(bundle))
    with crewed.connect().open(f"{serve(site, authority.server()).url}/a") as file:
        bundle.unlink()
        assert file.read(1000) == DATA[:1000]


def test_workers_hold_none_of_the_daemons_files(crewed):
    def held(pid):
        """Its sockets, pipes and files, by the kernel's names for them."""
        return {name for name, _ in open_files(pid) if name != os.devnull and not name.startswith("anon_inode:")}

    daemons, crew = held(crewed.status()["pid"]), workers(crewed)
    assert str(crewed.dir / "daemon.lock") in daemons
    for pid in (crew[0].ppid(), *(worker.pid for worker in crew)):
        assert not held(pid) & daemons


@pytest.mark.parametrize(
    ("cores", "ram_gib", "count"), [(2, 6, 0), (15, 64, 0), (16, 16, 1), (96, 256, 6), (224, 512, 8), (96, 1, 0)]
)
def test_the_default_follows_the_machine(cores, ram_gib, count):
    assert default_count(cores, ram_gib * GIB) == count


@pytest.mark.parametrize("value", ["-1", "65", "1.5", "many"])
def test_a_bad_count_names_the_setting(monkeypatch, value):
    monkeypatch.setenv("TIERCACHE_FETCH_PROCESSES", value)
    with pytest.raises(tiercache.ConfigError, match="TIERCACHE_FETCH_PROCESSES"):
        tiercache.connect()
