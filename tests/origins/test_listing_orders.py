"""A listing has every key, in whatever order the store gives them."""

import pytest


def put_keys(store, prefix):
    """Many of them are prefixes of others, which R2 lists after those."""
    urls = sorted(f"{prefix}{number}" for number in range(2000))
    store.put_many(dict.fromkeys(urls, b"x"))
    return urls


@pytest.mark.parametrize("order", ["r2", "storj", "none", "late"])
def test_a_store_with_another_order_is_listed_page_by_page(node, store, prefix, order):
    urls = put_keys(store, prefix)
    store.configure(order=order, page_size=20)
    assert [info.url for info in node.connect().list(prefix)] == urls
    assert store.totals()["list"] == 100


@pytest.mark.parametrize("order", ["r2", "storj", "late"])
def test_a_store_that_only_calls_itself_amazon_is_found_out(node, store, prefix, order):
    urls = put_keys(store, prefix)
    store.configure(order=order, page_size=20, server="AmazonS3")
    assert [info.url for info in node.connect().list(prefix)] == urls


def test_amazon_is_listed_in_parallel(node, store, prefix):
    urls = put_keys(store, prefix)
    store.configure(page_size=20)
    assert [info.url for info in node.connect().list(prefix)] == urls
    assert 100 < store.totals()["list"] <= 200  # a walk's last page overlaps the next walk's first


@pytest.mark.slow
def test_minio_is_recognised_and_keeps_byte_order(use, direct, folder):
    place, keys = use("minio"), [f"{folder}{key}" for key in ("a-b", "a.b/c", "a/b", "a/b-c/d", "a0", "é")]
    for key in keys:
        place.put(key, b"x")
    assert [info.key for info in direct.list(f"s3://data/{folder}", after=f"{folder}a.")] == keys[1:]
    assert direct.origin("s3://data").lists_from_key
