"""Where tiercache needs a private name of Python, botocore or torch, it says so when that name is gone."""

import datetime
import importlib
import netrc
import types

import botocore.credentials
import pytest
import torch.distributed as dist

import tiercache
from tiercache._origins import aws_resolver, web
from tiercache_adapters.numpy import Loader
from tiercache_adapters.torch import _ranks


def test_forked_workers_are_refused_without_the_import_locks(monkeypatch):
    real = importlib.import_module
    monkeypatch.setattr(
        importlib,
        "import_module",
        lambda name, *rest: object() if name == "importlib._bootstrap" else real(name, *rest),
    )
    with (
        pytest.raises(tiercache.TiercacheError, match=r"_module_locks.*leave processes out"),
        Loader(range(2), 1, transform=abs, collate=list, processes=1) as loader,
    ):
        list(loader)


@pytest.mark.parametrize("name", ["_expiry_time", "_frozen_credentials"])
def test_temporary_keys_are_never_taken_for_lasting_ones(name):
    expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
    keys = botocore.credentials.RefreshableCredentials("key", "secret", "token", expiry, None, "assume-role")
    session = types.SimpleNamespace(get_credentials=lambda: keys)
    assert aws_resolver._credentials(session)["expires_at"] == expiry.timestamp()
    delattr(keys, name)
    with pytest.raises(RuntimeError, match=f"botocore .* has no {name}.*upgrade tiercache"):
        aws_resolver._credentials(session)


def test_a_login_is_never_dropped_for_want_of_the_netrc_parser(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pass")
    monkeypatch.delattr(netrc.netrc, "_parse")
    with pytest.raises(AttributeError, match="_parse"):
        web.netrc_login(str(tmp_path / "netrc"), "127.0.0.1")


def test_ranks_are_never_left_uncompared_for_want_of_the_store(monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.delattr(dist.distributed_c10d, "_get_default_store")
    with pytest.raises(AttributeError, match="_get_default_store"):
        _ranks.compare_with_rank_0({})
