"""Small Parquet, Arrow and HDF5 files that stand for more data than a block may have."""

import io
import struct
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pytest

import tiercache
from tests.datasets.helpers import everything
from tests.formats.tables import parquet_of
from tiercache._base.units import GIB, KIB, MIB
from tiercache._formats.arrow import sizes
from tiercache._formats.parquet import row_groups

pytestmark = pytest.mark.usefixtures("node")
PROGRAM = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (3 * 10**9, 3 * 10**9))
import tiercache
for url in sys.argv[1:]:
    try:
        tiercache.dataset(url)[0]
    except tiercache.DatasetError as error:
        print(error)
"""


def repeated(value_bytes, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["a" * value_bytes])


def arrow_of(column, **options):
    table = pa.table({"x": column})
    with pa.ipc.new_stream(file := io.BytesIO(), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as output:
        output.write_table(table)
    return file.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 19, reason="pyarrow cannot make views from buffers")
def test_ten_gibibytes_are_refused_under_a_cap_of_three_gigabytes(tmp_path):
    huge, options = repeated(MIB, 10 * KIB), {"store_schema": False, "dictionary_pagesize_limit": GIB}
    nested = pa.ListArray.from_arrays([0, 0, len(huge)], pa.StructArray.from_arrays([huge], ["text"]))
    view = pa.array(["a" * MIB], pa.string_view())
    views = pa.py_buffer(view.buffers()[1].to_pybytes() * len(huge))
    files = {
        "dictionary.parquet": parquet_of(pa.table({"x": huge}), write_statistics=False, **options),
        "nested.parquet": parquet_of(pa.table({"x": nested}), write_statistics=False, **options),
        "dictionary.arrow": arrow_of(nested),
        "runs.arrow": arrow_of(pa.RunEndEncodedArray.from_arrays([len(huge)], huge.dictionary)),
        "views.arrow": arrow_of(pa.Array.from_buffers(pa.binary_view(), len(huge), [None, views, view.buffers()[2]])),
        "compressed.arrow": arrow_of(repeated(7777, 1), compression="zstd").replace(
            struct.pack("<q", 7777), struct.pack("<q", 10 * GIB)
        ),
        "within-the-limit.parquet": parquet_of(pa.table({"x": huge[: 5 * KIB]}), write_statistics=False, **options),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with h5py.File(tmp_path / "chunks.h5", "w") as file:
        file.create_dataset("x", (1, 10 * GIB), "u1", chunks=(1, GIB), compression="gzip")
    names = [*files, "chunks.h5"]
    lines = subprocess.check_output([sys.executable, "-c", PROGRAM, *names], cwd=tmp_path, text=True).splitlines()
    for name, line in zip(names, lines, strict=True):
        assert (name in line, "8.0 GiB" in line, "skip" in line) == (True, True, False), line
        assert ("more memory" in line) == name.startswith("within"), line


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_only_what_the_values_add_up_to_counts(store, prefix, monkeypatch, options):
    for module in (sizes, row_groups):
        monkeypatch.setattr(module, "MAX_BLOCK_BYTES", 100_000)
    rare, common = ["a" * 5000] + ["b"] * 999, ["a" * 5000] * 999 + ["b"]
    store.put(prefix + "rare.parquet", parquet_of(pa.table({"x": rare}), **options))
    store.put(prefix + "common.parquet", parquet_of(pa.table({"x": common}), **options))
    assert everything(tiercache.dataset(prefix + "rare.parquet")) == [{"x": value} for value in rare]
    monkeypatch.delattr(row_groups.RowGroup, "_columns")  # it is refused before it is built
    with pytest.raises(tiercache.DatasetError, match=r"common\.parquet: it takes at least"):
        tiercache.dataset(prefix + "common.parquet")[0]
