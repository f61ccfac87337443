import io
import logging

import h5py
import numpy as np
import pytest
import torch

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats import tables
from tests.samples import corpus, payload
from tiercache.errors import AccessError, ConfigError, DatasetError
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")


def _file(datasets, file_options=None, **options):
    output = io.BytesIO()
    with h5py.File(output, "w", **file_options or {}) as file:
        for name, data in datasets.items():
            file.create_dataset(name, data=data, **options)
    return output.getvalue()


def _plain(value):
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _assert_equals_h5py(data, files, names):
    expected = []
    for raw in files:
        with h5py.File(io.BytesIO(raw)) as file:
            expected += [{name: _plain(file[name][row]) for name in names} for row in range(len(file[names[0]]))]
    order = np.random.default_rng(0).permutation(len(expected)).tolist()
    assert len(data) == len(expected)
    found = [{name: _plain(value) for name, value in sample.items()} for sample in data.__getitems__(order)]
    assert found == [expected[at] for at in order]


def _every_kind(rows):
    ragged = np.empty(rows, h5py.vlen_dtype(np.int16))
    ragged[:] = [np.arange(n % 4, dtype=np.int16) for n in range(rows)]
    return {
        "image": np.arange(rows * 12, dtype=np.uint8).reshape(rows, 3, 4),
        "group/big_endian": np.arange(rows, dtype=">f4"),
        "flag": np.arange(rows) % 2 == 0,
        "fixed": np.array([b"ab"[: n % 3] for n in range(rows)], "S4"),
        "text": np.array(["é" * (n % 3) for n in range(rows)], h5py.string_dtype()),
        "captions": np.array([[f"{n}", ""] for n in range(rows)], h5py.string_dtype()),
        "ragged": ragged,
        "compound": np.array([(n, (n, -n)) for n in range(rows)], [("a", "<i2"), ("b", "<f8", (2,))]),
    }


@pytest.mark.slow
def test_every_kind_of_dataset_equals_h5py_in_every_layout(store, prefix):
    files = [
        _file(_every_kind(7)),
        _file(_every_kind(9), {"libver": "latest"}, chunks=True),
        _file(_every_kind(8), {"userblock_size": 512}, compression="gzip"),
        _file(_every_kind(5), {"userblock_size": 512}),
        _file(_every_kind(6), compression="lzf"),
    ]
    put(store, prefix, {f"{number}.h5": file for number, file in enumerate(files)})
    data = tiercache.dataset(prefix)
    _assert_equals_h5py(data, files, list(_every_kind(2)))
    with Loader(data, 35, collate=list) as loader:
        assert len(next(iter(loader))) == 35
    with Loader(tiercache.dataset(prefix, columns=["/image", "group/big_endian", "text"]), 35) as loader:
        (batch,) = loader
    assert (batch["image"].dtype, batch["image"].shape) == (torch.uint8, (35, 3, 4))
    assert (batch["group/big_endian"].dtype, batch["text"][1]) == (torch.float32, "é".encode())


def test_the_corpus_equals_h5py():
    paths = sorted(corpus("hdf5").glob("*.hdf5"))
    assert paths
    for path in paths:
        with h5py.File(path) as file:
            file.visit((names := []).append)
            names = [name for name in names if isinstance(file[name], h5py.Dataset)]
        _assert_equals_h5py(tiercache.dataset(path), [path.read_bytes()], names)


def test_unwritten_rows_and_converted_types(store, prefix):
    with h5py.File(output := io.BytesIO(), "w") as file:
        file.create_dataset("never", (6, 2), "i4", fillvalue=7)
        file.create_dataset("partly", (6,), "i4", chunks=(2,), fillvalue=-1)[2:4] = 5
        file.create_dataset("empty_rows", (6, 0), "i4")
        file.create_dataset("subarray", (6,), np.dtype(("i2", (3,))))[1] = [1, 2, 3]
        spaced = h5py.h5t.C_S1.copy()
        spaced.set_size(4)
        spaced.set_strpad(h5py.h5t.STR_SPACEPAD)
        file.create_dataset("spaced", (6,), h5py.Datatype(spaced))[:] = b"ab"
        names = list(file)
    store.put(prefix + "a.h5", output.getvalue())
    _assert_equals_h5py(tiercache.dataset(prefix), [output.getvalue()], names)


def test_which_datasets_are_columns(store, prefix, caplog):
    x, y = np.zeros((6, 9)), np.arange(6)
    files = {"a.h5": {"x": x, "y": y, "names": y[:2], "version": 1}, "b.h5": {"x": x, "y": y[:5]}, "c.h5": {"x": y}}
    put(store, prefix, {key: _file(datasets) for key, datasets in files.items()})
    with caplog.at_level(logging.WARNING):
        assert tiercache.dataset(prefix + "a.h5")[5].keys() == {"x", "y"}
    assert "are not columns: names" in caplog.text
    with pytest.raises(DatasetError, match=r"b\.h5 differ in rows \(x has 6, y has 5\)"):
        tiercache.dataset(prefix + "b.h5")
    with pytest.raises(ConfigError, match="no column 'name': did you mean 'names'"):
        tiercache.dataset(prefix, columns=["name"])
    with pytest.raises(DatasetError, match=r"'x' is int64 in .*c\.h5, but float64 of shape \(9,\) in .*a\.h5"):
        tiercache.dataset(prefix, columns=["x"])
    with pytest.raises(DatasetError, match=r"c\.h5 lacks the column 'y'"):
        tiercache.dataset(prefix, columns=["y"])


def test_no_other_file_is_read(store, prefix, tmp_path):
    (tmp_path / "other.h5").write_bytes(_file({"x": np.arange(4)}))
    with h5py.File(output := io.BytesIO(), "w") as file:
        file["id"], file["link"] = np.arange(4), h5py.ExternalLink(str(tmp_path / "other.h5"), "x")
        file["loop"] = file["/"]
        file.create_dataset("outside", (4,), "u1", external=[(str(tmp_path / "other.h5"), 0, 4)])
    store.put(prefix + "a.h5", output.getvalue())
    with pytest.raises(ConfigError, match=r"'outside' of .* is stored in other files"):
        tiercache.dataset(prefix)
    with pytest.raises(ConfigError, match="no column 'link'"):
        tiercache.dataset(prefix, columns=["link"])
    assert tiercache.dataset(prefix, columns=["id"])[3] == {"id": 3}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"chunks": True, "compression": "gzip", "compression_opts": 1}])
def test_only_the_chosen_columns_are_fetched_and_once(store, prefix, options):
    pixels = np.random.default_rng(0).integers(0, 256, (600, 64, 64), np.uint8)
    file = _file({"id": np.arange(600), "pixels": pixels}, **options)
    put(store, prefix, {"one/a.h5": file, "all/a.h5": file})
    tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix + "one/", columns=["id"]), 30_000)
    tables.assert_warms(store, tiercache.dataset(prefix + "one/"), len(file))
    data = tables.assert_fetches_once(store, lambda: tiercache.dataset(prefix + "all/"), len(file))
    assert np.array_equal([sample["pixels"] for sample in everything(data)], pixels)


def test_variable_length_data_is_fetched_ahead_in_few_requests(store, prefix):
    blobs = np.empty(300, h5py.vlen_dtype(np.uint8))
    blobs[:] = [np.frombuffer(payload(n, 10_000), np.uint8) for n in range(300)]
    file = _file({"jpeg": blobs})
    put(store, prefix, {"a.h5": file, "b.h5": file})
    tables.assert_warms(store, tiercache.dataset(prefix + "a.h5"), len(file))
    data = tiercache.dataset(prefix + "b.h5")
    tables.indices_of(data)
    assert store.totals()["get"] < 30
    assert [sample["jpeg"].tobytes() for sample in everything(data)] == [blob.tobytes() for blob in blobs]


def test_it_works_as_any_dataset(store, prefix, tmp_path):
    put(store, prefix, {"a.h5": _file({"id": np.arange(9)}), "b.h5": _file({"id": np.arange(9, 20)}, chunks=(4,))})
    tables.assert_works_as_a_dataset(tiercache.dataset(prefix), "id", tmp_path)


def test_a_damaged_file_is_named_or_skipped(store, prefix):
    file = _file({"id": np.arange(1000)})
    put(store, prefix, {"a.h5": file, "b.h5": file[:-1], "c.h5": b"", "d.h5": b"text" * 999})
    with pytest.raises(DatasetError, match=r"b\.h5: .*byte \d+"):
        tiercache.dataset(prefix)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (len(data), len(data.skipped)) == (1000, 3)


def test_a_damaged_chunk_is_named_when_it_is_read(store, prefix):
    file = bytearray(_file({"id": np.arange(1000)}, chunks=(1000,), fletcher32=True))
    with h5py.File(io.BytesIO(file)) as opened:
        at = opened["id"].id.get_chunk_info(0).byte_offset
    file[at + 50] ^= 1
    store.put(prefix + "a.h5", file)
    with pytest.raises(DatasetError, match=rf"'id' in .*a\.h5: .*byte {at}"):
        tiercache.dataset(prefix)[0]


def test_a_refusal_by_the_store_is_not_damage(store, prefix):
    store.put(prefix + "a.h5", _file({"first": np.zeros(9000), "second": np.arange(9000)}, chunks=True))
    tiercache.connect().read(prefix + "a.h5", 0, 1)
    store.configure(denied=[prefix + "a.h5"])
    with pytest.raises(AccessError):
        tiercache.dataset(prefix, on_error="skip")
