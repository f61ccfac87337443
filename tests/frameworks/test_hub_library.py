"""`huggingface_hub` reads the fake Hub as tiercache does, and transformers loads what `cache.local` gives."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import HfApi, HfFileSystem

import tiercache
from tests.origins.hub import Hub
from tests.samples import payload
from tiercache._origins.filesystems import _version

FILES = {"README.md": b"# Pets", **{f"data/{n}/a b.bin": payload(n, 400 * (n + 1)) for n in range(5)}}


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "hf_token")
        for name, value in {"ENDPOINT": hub.url, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        )
        yield hub


@pytest.mark.parametrize("revision", ["", "@refs/convert/parquet"])
def test_the_library_sees_the_same_files_and_versions(hub, node, tmp_path, revision):
    """Its filesystem's versions are those in the manifests of release 0.1.0."""
    hub.commit("datasets/acme/pets", FILES)
    hub.commit("datasets/acme/pets", FILES | {"extra": b"1"}, "refs/convert/parquet")
    hub.tokens["datasets/acme/pets"] = "hf_token"
    url, cache = f"hf://datasets/acme/pets{revision}/", node.connect()
    theirs = HfFileSystem(endpoint=hub.url, token="hf_token", skip_instance_cache=True)
    found = sorted(theirs.find(url, detail=True).items())
    assert cache.list(url) == [tiercache.ObjectInfo(f"hf://{name}", one["size"], _version(one)) for name, one in found]
    assert [cache.read(f"hf://{name}") for name, _ in found] == [theirs.cat_file(name) for name, _ in found]
    api = HfApi(hub.url, token="hf_token")
    path = api.snapshot_download("acme/pets", repo_type="dataset", cache_dir=tmp_path)
    assert {key: Path(path, key).read_bytes() for key in FILES} == FILES
    assert len(api.list_repo_commits("acme/pets", repo_type="dataset")) == 1
    assert api.get_paths_info("acme/pets", ["README.md"], repo_type="dataset")[0].size == 6


@pytest.mark.parametrize(("scheme", "in_process"), [("s3", False), ("hf", False), ("s3", True)])
def test_from_pretrained(hub, node, store, prefix, tmp_path, scheme, in_process):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    files = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert "model.safetensors.index.json" in files
    store.put_many({f"{prefix}model/{name}": data for name, data in files.items()})
    hub.commit("models/acme/tiny", files)
    with node.connect(in_process=in_process).local(f"{prefix}model/" if scheme == "s3" else "hf://acme/tiny") as path:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(path)
    ids = torch.arange(8)[None]
    assert torch.equal(loaded(ids).logits, model(ids).logits)
