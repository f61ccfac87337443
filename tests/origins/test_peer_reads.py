"""Which stores nodes read for each other."""

import pytest

from tests.helpers import MIB
from tests.origins.hub import Hub
from tests.peers.conftest import make_pair, make_peer  # noqa: F401
from tests.samples import payload

pytestmark = pytest.mark.slow

FILES = {"config.json": b"{}", "sub dir/é.txt": b"nested", "weights.bin": payload(1, 5 * MIB)}
SIZE_BYTES = sum(map(len, FILES.values()))


def read_folder(node, url):
    cache = node.connect()
    return {info.url.removeprefix(url): cache.read(info.url) for info in cache.list(url)}


@pytest.mark.parametrize(("name", "is_shared"), [("gcs_fake", True), ("azurite", True), ("file", False)])
def test_an_owner_fetches_buckets_and_never_files(make_pair, use, folder, name, is_shared):  # noqa: F811
    place = use(name)
    for key, data in FILES.items():
        place.put(folder + key, data)
    asker, owner, _ = make_pair()
    assert read_folder(asker, f"{place.root}/{folder}") == FILES
    assert owner.stats()["origin"]["bytes"] == asker.stats()["served_bytes"].get("peer", 0) == SIZE_BYTES * is_shared


def test_a_model_on_the_hub_is_fetched_once_in_the_version_that_the_asker_saw(make_pair, monkeypatch):  # noqa: F811
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        first = hub.commit("models/acme/net", FILES)
        asker, owner, _ = make_pair()
        listed = asker.connect().list("hf://acme/net/")
        hub.commit("models/acme/net", {"weights.bin": b"newer"})
        assert [asker.connect().read(info.url) for info in listed] == list(FILES.values())
        assert (first, "weights.bin") in hub.resolved()
        assert (asker.stats()["origin"]["get"], owner.stats()["peer"]["sent_bytes"]) == (0, SIZE_BYTES)
