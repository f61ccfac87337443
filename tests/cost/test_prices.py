"""List prices, users' changes to them, and what follows from a price."""

import codecs

import pytest

import tiercache
from tiercache._cost.ledger import total
from tiercache._cost.prices import Prices
from tiercache._protocol import messages, replies
from tiercache.errors import ConfigError

GIB = 1 << 30
FILE = """date = 2027-01-31
use = "lab"
[profiles.lab]
transfer = { internet = 1 }
classes.standard = { get = 2, list = 3.5 }
"""


@pytest.mark.parametrize(
    ("profile", "storage_class", "network", "expected"),
    [
        ("s3", "STANDARD", "same-region", (0.0004, 0.005, 0)),
        ("s3", "INTELLIGENT_TIERING", "cross-region", (0.0004, 0.005, 0.02)),
        ("s3", "STANDARD_IA", "nat", (0.001, 0.005, 0.055)),
        ("s3", "GLACIER_IR", "internet", (0.01, 0.005, 0.12)),
        ("s3", "EXPRESS_ONEZONE", "same-region", (0.00003, 0.00113, 0.0006)),
        ("gcs", "STANDARD", "internet", (0.0004, 0.005, 0.12)),
        ("gcs", "NEARLINE", "same-region", (0.001, 0.01, 0.01)),
        ("gcs", "COLDLINE", "cross-region", (0.01, 0.02, 0.04)),
        ("gcs", "Archive", "same-region", (0.05, 0.05, 0.05)),
        ("r2", "STANDARD", "internet", (0.00036, 0.0045, 0)),
        ("r2", "STANDARD_IA", "internet", (0.0009, 0.009, 0.01)),
        ("azure", "Hot", "internet", (0.00044, 0.0055, 0.087)),
        ("free", "STANDARD", "internet", (0, 0, 0)),
        (None, "STANDARD", "internet", (0.0004, 0.005, 0.09)),
    ],
)
def test_list_prices(profile, storage_class, network, expected):
    rate = Prices(None, network).rate(profile, storage_class)
    assert (rate.get_usd * 1000, rate.list_usd * 1000, rate.byte_usd * GIB) == pytest.approx(expected)


def test_which_failures_are_billed():
    s3, gcs = (Prices(None, "same-region").rate(name) for name in ("s3", "gcs"))
    statuses = (0, 200, 206, 301, 403, 404, 412, 416, 500, 503)
    assert [status for status in statuses if s3.request_usd("get", status)] == [0, 200, 206, 403, 404, 412]
    assert [status for status in statuses if gcs.request_usd("head", status)] == [0, 200, 206]


@pytest.mark.parametrize(
    "raw",
    [FILE.encode(), codecs.BOM_UTF8 + FILE.replace("\n", "\r\n").encode(), FILE.encode("utf-16")],
    ids=["plain", "bom-crlf", "utf-16"],
)
def test_a_users_own_profile(tmp_path, raw):
    (tmp_path / "prices.toml").write_bytes(raw)
    prices = Prices(str(tmp_path / "prices.toml"), "internet")
    rate = prices.rate(None)
    assert (rate.get_usd, rate.list_usd, rate.byte_usd, prices.date) == (0.002, 0.0035, 1 / GIB, "2027-01-31")
    assert not prices.is_guess(None)


def test_a_file_changes_only_what_it_names(tmp_path):
    (tmp_path / "prices.toml").write_text("profiles.s3.transfer.internet = 0.05")
    rate = Prices(str(tmp_path / "prices.toml"), "internet").rate("s3")
    assert (rate.get_usd * 1000, rate.byte_usd * GIB) == pytest.approx((0.0004, 0.05))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("profiles.s3.classes.STANDARD.get = -1", "profiles.s3.classes.STANDARD.get"),
        ('profiles.s3.classes.STANDARD.get = "$0.1"', "profiles.s3.classes.STANDARD.get"),
        ("profiles.s3.classes.STANDARD.get = true", "profiles.s3.classes.STANDARD.get"),
        ("profiles.s3.classes.STANDARD.list = nan", "profiles.s3.classes.STANDARD.list"),
        ("profiles.s3.classes.NEW = { gets = 1, list = 1 }", "profiles.s3.classes.NEW.gets"),
        ("profiles.s3.transfer.moon = 1", "profiles.s3.transfer.moon in"),
        ("profiles = 3", "profiles in"),
        ("version = 2", "version in"),
        ('use = "nope"', "use in"),
        ("profiles.S3.classes.STANDARD = { get = 1, list = 1 }", "profiles.S3 in"),
        ('use = "x"\nprofiles.x.classes.COLD = { get = 1, list = 1 }', "profiles.x.classes in"),
        ("get = 0,5", "line 1"),
    ],
)
def test_a_wrong_file_names_the_field(tmp_path, text, named):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(ConfigError) as raised:
        Prices(str(tmp_path / "mine.toml"), "same-region")
    assert named in str(raised.value)
    assert "mine.toml" in str(raised.value)


def test_an_unknown_profile_lists_the_known():
    with pytest.raises(ConfigError, match=r"TIERCACHE_PRICES.*gcs.*free"):
        Prices("wasabi", "same-region")


def spent(directory, reads, **settings):
    """The ledger after some reads through an engine in this process."""
    cache = tiercache.Cache({"dir": directory, "ram_limit": "16MiB", **settings}, in_process=True)
    cache.read_many(reads)
    return total(cache.client.connector.call(messages.GetLedger(), replies.Entries).entries)


@pytest.mark.parametrize(("network", "gets"), [("same-region", 1), ("cross-region", 2), ("nat", 3), ("internet", 3)])
def test_the_coalescing_gap_follows_the_price(store, prefix, tmp_path, network, gets):
    store.put(prefix + "a", bytes(1 << 20))
    reads = [(prefix + "a", offset, 100) for offset in (0, 17_000, 200_000)]
    used = spent(tmp_path, reads, network=network)
    assert len([request for request in store.log() if request.operation == "get"]) == used.get == gets
    assert (used.bytes > 200_000) == (network == "same-region")


def test_retrieval_and_transfer_are_billed_and_savings_may_be_negative(store, prefix, tmp_path):
    store.put(prefix + "cold", bytes(1 << 20), "GLACIER_IR")
    summary = spent(tmp_path, [(prefix + "cold", 0, None)], network="internet").summary()
    head, get = 0.0004 / 1000, 0.01 / 1000 + (0.03 + 0.09) / 1024
    assert summary["cost_usd"] == pytest.approx(head + get)
    assert summary["saved_usd"] == pytest.approx(-head, rel=1e-4)
    assert summary["prices_guessed"]
