"""The secrets of presigned URLs reach no file, log, key, message or pickle."""

import multiprocessing.reduction
import pickle

import pytest

import tiercache
from tests.datasets import conftest
from tests.datasets.helpers import everything
from tests.samples import tar_of
from tiercache._base import signatures

unlisted = conftest.unlisted

SECRET = "hush/hush"
QUERY = f"?X-Amz-Expires=60&X-Amz-Signature={SECRET}"


def signed(server, objects):
    server.objects |= {f"/{name}{QUERY}": data for name, data in objects.items()}
    return [f"{server.endpoint}/{name}{QUERY}" for name in objects]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://a/b?sv=1&sig=x%2F&se=2", "https://a/b?<signature>"),
        (
            "in http://a/b c?Signature=x, and http://a/d?access_token=y: cut",
            "in http://a/b c?{0}, and http://a/d?{0}: cut",
        ),
        ("https://a/b?download=true&design=1", "https://a/b?download=true&design=1"),
        ("s3://a/b?token=1", "s3://a/b?token=1"),
    ],
)
def test_only_a_query_with_a_secret_is_hidden(text, expected):
    assert signatures.hidden(text) == expected.format("<signature>")


def test_nothing_keeps_the_secret(make_node, unlisted, caplog):
    node = make_node()
    urls = signed(unlisted, {"a.tar": tar_of([("a.txt", b"A")]), "b.tar": b"cut" * 200})
    with pytest.raises(tiercache.DatasetError, match=r"b\.tar") as caught:
        tiercache.dataset(urls)
    data, files = tiercache.dataset(urls, on_error="skip"), tiercache.dataset(urls, "files")
    assert everything(data) == everything(pickle.loads(pickle.dumps(data))) == [{"__key__": "a", "txt": b"A"}]
    assert [sample["__key__"] for sample in everything(files)] == files.keys == ["a.tar", "b.tar"]
    node.stop()
    assert "b.tar" in caplog.text
    assert SECRET not in f"{caught.value} {caplog.text} {data.skipped} {data} {pickle.dumps(data)}"
    assert not [path for path in node.dir.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_damage_that_is_found_later_is_named_without_it(node, unlisted):
    data = tiercache.dataset(signed(unlisted, {"a.tar": b"cut" * 200, "b.tar": tar_of([])}), samples_per_shard=1)
    with pytest.raises(tiercache.DatasetError, match=r"a\.tar") as caught:
        data[0]
    assert SECRET not in str(caught.value)


def test_a_manifest_is_refused(node, unlisted, cli, tmp_path):
    (url,) = signed(unlisted, {"a.tar": tar_of([("a.txt", b"A")])})
    data = tiercache.dataset(url)
    for each in (data, tiercache.mix([(data.select([0]), 1)])):
        with pytest.raises(tiercache.ConfigError, match=r"a\.tar\?<signature>, since .* s3://"):
            each.save(tmp_path / "saved")
    assert cli("index", url, "--part", "0/1", "-o", tmp_path / "saved").code == 2
    assert not list(tmp_path.iterdir())


def test_of_other_processes_only_a_worker_that_is_being_started_gets_it(node, unlisted, monkeypatch):
    data = tiercache.dataset(signed(unlisted, {"a": b"A"}), "files")
    kept = pickle.dumps(data)
    with monkeypatch.context() as starting:
        starting.setattr("multiprocessing.context.get_spawning_popen", object)
        piped = multiprocessing.reduction.ForkingPickler.dumps(data)
    monkeypatch.setattr(signatures, "_pickled", {})
    assert pickle.loads(piped)[0]["data"] == b"A"
    with pytest.raises(tiercache.AccessError, match="does not hold the signature of http"):
        pickle.loads(kept)
