"""What users stored with 0.1.0 opens whole: manifests, loader states, the cache directory and the ledger."""

import json
import tarfile

import pytest

import tiercache
from tests.end_to_end.released import cases
from tests.formats.shards import Inflations
from tests.helpers import gets, stored_bytes
from tests.samples import payload

FACTS = json.loads((cases.FOLDER / "facts.json").read_text())


def saved(name):
    return tiercache.dataset(cases.FOLDER / f"{name}.tiercache")


@pytest.mark.usefixtures("node")
@pytest.mark.parametrize("name", cases.NAMES)
def test_a_manifest_opens_and_its_states_resume_exactly(store, name):
    cases.put_objects(store)
    from_manifest, afresh = saved(name), cases.opened(name)
    assert cases.contents(from_manifest) == cases.contents(afresh) == FACTS[name]["contents"]
    for shuffle, resume in zip(cases.SHUFFLES, FACTS[name]["resumes"], strict=True):
        alone, second = cases.loader(from_manifest, shuffle), cases.loader(afresh, shuffle, 1, 2)
        for loader, expected in ((alone, resume["alone"]), (second, resume["second_rank"])):
            loader.load_state_dict(resume["state"])
            assert cases.two_passes(loader) == expected


def test_the_cache_directory_serves_every_format_with_no_get_and_the_ledger_is_whole(
    make_node, store, monkeypatch, tmp_path, cli
):
    with tarfile.open(cases.FOLDER / "cache.tar.xz") as archive:
        archive.extractall(tmp_path / "cache", filter="data")
    cases.put_objects(store)
    store.clear_log()
    node = make_node(dir=tmp_path / "cache")
    ledger = json.loads(cli("stats", "--json").out)
    for name in ("origin", "served_bytes", "cost_usd", "saved_usd"):
        assert ledger[name] == pytest.approx(FACTS["ledger"][name])
    inflations = Inflations(monkeypatch, tmp_path / "inflations")
    with cases.at_fixed_endpoint(store) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        for name in cases.NAMES:
            assert cases.contents(saved(name)) == FACTS[name]["contents"]
        assert (store.totals()["get"], inflations.take()) == (0, 0)

        store.clear_log()  # it kept no names, and yet evict erases exactly what is asked
        assert payload(23, 30) in stored_bytes(node)
        assert cli("evict", *(cases.PREFIX + name for name in ("files/23.dat", "tgz/"))).code == 0
        assert (store.log(), payload(23, 30) in stored_bytes(node)) == ([], False)
        node.stop()
        assert cli("evict", cases.PREFIX + "files/24.dat").code == 0
        for name in cases.NAMES:
            assert cases.contents(saved(name)) == FACTS[name]["contents"]
    fetched = {request.url.removeprefix(cases.PREFIX) for request in gets(store)}
    assert fetched == {"files/23.dat", "files/24.dat", *(f"tgz/{part}.tar.gz" for part in range(3))}
