import importlib
import sys

import pytest

import tiercache


@pytest.mark.parametrize("extra", ["torch", "fsspec", "webdataset", "ray", "huggingface"])
def test_a_missing_library_names_its_extra(extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"tiercache_adapters.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, {"ray": "ray.data", "huggingface": "transformers"}.get(extra, extra), None)
    with pytest.raises(tiercache.TiercacheError, match=rf"pip install 'tiercache\[{extra}\]'") as caught:
        importlib.import_module(f"tiercache_adapters.{extra}")
    assert isinstance(caught.value, ImportError)
