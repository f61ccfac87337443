"""Where tiercache needs a private name of Python or botocore, it says so when that name is gone."""

import datetime
import importlib
import types

import botocore.credentials
import pytest

import tiercache
from tiercache._origins import aws_resolver
from tiercache_adapters.numpy import Loader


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
