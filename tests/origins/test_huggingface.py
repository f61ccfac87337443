"""`hf://`, against a fake of the Hub."""

import asyncio
import os
import pickle
from pathlib import Path

import pytest

import tiercache
from tests.helpers import MIB
from tests.origins.hub import Hub, blob_id
from tests.samples import payload
from tiercache import AccessError, ConfigError, NotFoundError, ObjectChangedError, StoreError
from tiercache._base.identity import Identity

REPOSITORY, URL, TOKEN = "datasets/acme/pets", "hf://datasets/acme/pets/", "hf_s3cr3tT0ken"
FILES = {
    "README.md": b"# Pets",
    **{f"data/{split}-{n}.bin": payload(f"{split}{n}", 500 * (n + 1)) for split in ("train", "val") for n in range(3)},
    "data/more/x.bin": b"x",
}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        hub.first = hub.commit(REPOSITORY, FILES)
        yield hub


def test_listings_have_whole_pages_and_agree_with_stat(hub, direct):
    listed = sorted(direct.list(URL))
    assert [(info.url, info.size) for info in listed] == sorted((URL + key, len(data)) for key, data in FILES.items())
    assert listed == [direct.stat(info.url) for info in listed]
    assert {info.url: direct.read(info) for info in listed} == {URL + key: data for key, data in FILES.items()}
    assert sorted(direct.list(URL + "data/tr")) == listed[2:5]
    assert direct.list(URL + "none/") == direct.list(URL + "README.md/") == []
    assert sum(direct.requests) == len(hub.server.log) + len(hub.cdn.log)


@pytest.mark.parametrize(
    ("start", "repository", "branch"),
    [
        ("acme/net", "models/acme/net", "main"),
        ("models/acme/net@v1.0", "models/acme/net", "v1.0"),
        ("spaces/acme/app", "spaces/acme/app", "main"),
        ("datasets/acme/pets@refs/convert/parquet", REPOSITORY, "refs/convert/parquet"),
        ("datasets/acme/pets@refs/pr/12", REPOSITORY, "refs/pr/12"),
        ("datasets/acme/pets@fix%2Fone", REPOSITORY, "fix/one"),
    ],
)
def test_each_spelling_reads_its_own_revision(hub, direct, start, repository, branch):
    hub.commit(repository, {"a/b": b"main"})
    commit = hub.commit(repository, {"a/b": b"wanted"}, branch)
    (info,) = direct.list(f"hf://{start}/")
    assert (info.url, direct.read(info), hub.resolved()) == (f"hf://{start}/a/b", b"wanted", [(commit, "a/b")])


def test_a_push_during_a_listing_does_not_show_in_it(hub, direct):
    def push(request):
        if "cursor" in request.query:
            hub.commit(REPOSITORY, dict.fromkeys(FILES, b"new"))

    hub.before = push
    assert {info.url: direct.read(info) for info in direct.list(URL)} == {URL + k: data for k, data in FILES.items()}


def test_a_version_is_found_in_the_history_or_named_as_changed(hub, direct):
    old = tiercache.ObjectInfo(URL + "data/val-0.bin", 500, blob_id(FILES["data/val-0.bin"]))
    hub.commit(REPOSITORY, {"data/val-0.bin": bytes(500)})
    hub.commit(REPOSITORY, dict.fromkeys(FILES))
    assert direct.read(old) == FILES["data/val-0.bin"]
    del hub.commits[REPOSITORY, hub.first]  # as when the history is squashed
    with pytest.raises(ObjectChangedError, match=r"val-0\.bin"):
        direct.read(old._replace(version="f" * 40))
    hub.cdn.log.clear()
    with pytest.raises(ObjectChangedError, match=URL):
        direct.read(old)


def test_an_expired_address_is_resolved_again_and_a_renamed_repository_is_followed(hub, direct):
    hub.renamed["datasets/acme/old"] = "acme/pets"
    info = direct.stat("hf://datasets/acme/old/data/val-2.bin")
    assert direct.read(info, 0, 10) == FILES["data/val-2.bin"][:10]
    hub.signature = "second"
    assert direct.read(info) == FILES["data/val-2.bin"]


@pytest.mark.parametrize(
    ("url", "error", "text"),
    [
        (URL + "absent", NotFoundError, "absent does not exist"),
        (URL + "data", NotFoundError, "does not exist as a file"),
        ("hf://datasets/acme/pets@nope/README.md", NotFoundError, "revision"),
        ("hf://datasets/acme/private/a", AccessError, "HF_TOKEN"),
        ("hf://acme/gated/a", AccessError, "accept its terms"),
        ("hf://datasets/pets", ConfigError, "OWNER/NAME"),
        ("hf://datasets/../../a", ConfigError, "OWNER/NAME"),
        (f"hf://me:{TOKEN}@datasets/acme/pets/a", ConfigError, "no token"),
    ],
)
def test_errors_name_their_cause(hub, direct, url, error, text):
    for repository in ("datasets/acme/private", "models/acme/gated"):
        hub.commit(repository, {"a": b"a"})
        hub.tokens[repository] = TOKEN
    hub.gated.add("models/acme/gated")
    with pytest.raises(error, match=text) as caught:
        direct.read(url)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("name", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "FSSPEC_HF_TOKEN", "FSSPEC_HF", "HF_HOME"])
def test_the_token_goes_to_the_hub_alone(hub, direct, monkeypatch, tmp_path, name):
    hub.tokens[REPOSITORY] = TOKEN
    (tmp_path / "token").write_text(TOKEN + "\r\n", "utf-8-sig")
    monkeypatch.setenv(name, {"FSSPEC_HF": f'{{"token": "{TOKEN}"}}', "HF_HOME": str(tmp_path)}.get(name, TOKEN + "\n"))
    assert [direct.read(URL + key) for key in FILES] == list(FILES.values())
    assert {seen.headers["Authorization"] for seen in hub.cdn.log} == {None}
    hub.cdn.log.clear()
    hub.before = lambda request: (307, {"Location": hub.cdn.url + request.target}, b"")
    with pytest.raises(StoreError, match="set HF_ENDPOINT"):
        direct.list(URL)
    assert hub.cdn.log == []


def test_a_link_to_another_host_gives_only_its_query(hub, direct):
    hub.url = hub.cdn.url
    assert (len(direct.list(URL)), hub.cdn.log) == (len(FILES), [])


@pytest.mark.parametrize(("name", "value"), [("HF_TOKEN", f"{TOKEN}\r\nX: y"), ("HF_ENDPOINT", f"{TOKEN}@127.0.0.1")])
def test_a_malformed_variable_is_refused_unquoted(hub, direct, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError) as caught:
        direct.list(URL)
    assert (TOKEN in str(caught.value), hub.server.log) == (False, [])


def test_a_token_for_the_hub_changes_nothing_about_other_stores():
    daemons = Identity({"AWS_PROFILE": "node", "HF_ENDPOINT": "http://mirror", "HF_TOKEN": "node's"})
    assert Identity({"HF_TOKEN": "own"}).is_blank
    assert Identity({"HF_TOKEN": "own"}).beside(daemons).environment == {"AWS_PROFILE": "node", "HF_TOKEN": "own"}
    assert Identity({"AWS_PROFILE": "own"}).beside(daemons).environment == daemons.environment | {"AWS_PROFILE": "own"}


def test_a_jobs_own_endpoint_is_never_mixed_with_its_daemons_endpoint_or_token():
    plain, for_fsspec = {"HF_ENDPOINT": "http://one", "HF_TOKEN": "one's"}, {"FSSPEC_HF_ENDPOINT": "http://two"}
    assert Identity(plain).beside(Identity(for_fsspec)).environment == plain
    assert Identity(for_fsspec).beside(Identity(plain)).environment == for_fsspec


def test_an_open_dataset_stays_at_its_commit(hub, node):
    data = tiercache.dataset(URL + "data/train-*.bin", format="files")
    hub.commit(REPOSITORY, {"data/train-1.bin": bytes(1000), "data/train-2.bin": None})
    wanted = [FILES[f"data/train-{n}.bin"] for n in range(3)]
    assert [sample["data"] for sample in data] == wanted
    assert [sample["data"] for sample in tiercache.dataset(URL + "data/train-*.bin", format="files")] == [
        wanted[0],
        bytes(1000),
    ]
    assert len(hub.resolved()) == 4  # the file that the commit left alone was not downloaded again
    assert len(tiercache.dataset(f"{URL[:-1]}@{hub.first}/data/train-*.bin", format="files")) == 3
    with pytest.raises(NotFoundError, match="absent"):
        node.connect().read(URL + "absent")


def test_files_that_are_named_together_share_their_lookup(hub, direct):
    hub.commit(REPOSITORY, files := {f"class{n}/a b.bin": bytes(n) for n in range(140)})
    origin = direct.origin(URL)

    async def stat_all():
        stats = (origin.stat(f"acme/pets/{key}", direct.meter) for key in (*files, "absent"))
        return await asyncio.gather(*stats, return_exceptions=True)

    *infos, absent = direct.run(stat_all())
    assert [(info.url, info.size) for info in infos] == [(URL + key, len(data)) for key, data in files.items()]
    assert (type(absent), len(hub.server.log), direct.requests) == (NotFoundError, 4, (4, 0, 0))


@pytest.mark.slow
def test_a_model_costs_one_resolve_for_each_file_and_leaves_no_token(hub, make_node, monkeypatch, real_launcher):
    files = {"config.json": b"{}", "model.safetensors": payload(1, 40 * MIB)}
    commit, hub.tokens["models/acme/net"] = hub.commit("models/acme/net", files), TOKEN
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    node = make_node(disk_limit="256MiB")
    with (cache := node.connect()).local("hf://acme/net") as path:
        assert {name: Path(path, name).read_bytes() for name in os.listdir(path)} == files
    assert sorted(hub.resolved()) == [(commit, name) for name in files]
    assert len(hub.cdn.log) > 1
    data = tiercache.dataset("hf://acme/net/", format="files")
    left = [pickle.dumps((cache, data)), Path(f"/proc/{node.status()['pid']}/environ").read_bytes()]
    node.stop()
    left += [file.read_bytes() for file in node.dir.rglob("*") if file.is_file()]
    assert not any(TOKEN.encode() in some for some in left)


@pytest.mark.slow
def test_a_manifest_reads_its_commit_on_another_node(hub, make_node, tmp_path):
    make_node()
    tiercache.dataset(URL + "data/val-*", format="files").save(tmp_path / "val.tiercache")
    hub.commit(REPOSITORY, {"data/val-1.bin": bytes(1000)})
    make_node()
    samples = tiercache.dataset(tmp_path / "val.tiercache")
    assert [sample["data"] for sample in samples] == [FILES[f"data/val-{n}.bin"] for n in range(3)]


@pytest.mark.parametrize(
    ("read", "typed", "is_erased"),
    [
        ("acme/net@main", "acme/net", True),
        ("acme/net", "acme/net@main", True),
        ("acme/net", "models/acme/net", True),
        ("acme/net@{}", "acme/net", True),
        ("acme/net", "acme/net@{}", False),
    ],
)
def test_evict_knows_a_repository_by_its_other_spellings(hub, node, cli, read, typed, is_erased):
    commit = hub.commit("models/acme/net", {"weights": b"data"})
    with node.connect().local("hf://" + read.format(commit)) as path:
        assert os.listdir(path) == ["weights"]
    assert (cli("evict", "hf://" + typed.format(commit)).code, os.path.exists(path)) == (0, not is_erased)
