"""Windows of tokens."""

import struct

import numpy as np
import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, npy_of, put
from tests.samples import corpus

pytestmark = pytest.mark.usefixtures("node")


def windows(data):
    return [sample["tokens"].tolist() for sample in everything(data)]


def megatron_idx(code, lengths, itemsize):
    lengths = np.array(lengths, "<i4")
    offsets = (lengths.cumsum() - lengths).astype("<i8") * itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, len(lengths), 2)
    return header + lengths.tobytes() + offsets.tobytes() + np.array([0, len(lengths)], "<i8").tobytes()


@pytest.mark.parametrize(("stride", "header_bytes"), [(None, None), (1, 0), (3, 1024), (9, 3)])
def test_windows_never_span_objects(store, prefix, stride, header_bytes):
    arrays = [np.arange(first, first + size, dtype="<u2") for first, size in [(0, 23), (100, 3), (200, 0), (60000, 8)]]
    put(store, prefix, {f"{n}.bin": bytes(header_bytes or 0) + array.tobytes() for n, array in enumerate(arrays)})
    put(store, prefix, {"meta.pkl": b"x" * 100, "README.md": b"x" * 100})
    data = tiercache.dataset(prefix, dtype="uint16", seq_len=4, stride=stride, header_bytes=header_bytes)
    assert windows(data) == [a[at : at + 4].tolist() for a in arrays for at in range(0, len(a) - 3, stride or 4)]
    assert data[0].keys() == {"tokens"}
    assert data[0]["tokens"].dtype == np.uint16
    assert data.keys[1] == f"0.bin:{stride or 4}"


@pytest.mark.parametrize("dtype", ["<u2", ">u4", "<i8"])
def test_npy_files_give_their_type(store, prefix, dtype):
    store.put(prefix + "a.NPY", npy_of(np.arange(12, dtype=dtype).reshape(3, 4)))
    data = tiercache.dataset(prefix, seq_len=6)
    assert windows(data) == np.arange(12).reshape(2, 6).tolist()
    assert data[1]["tokens"].dtype == np.dtype(dtype).newbyteorder("=")
    with pytest.raises(tiercache.DatasetError, match="not uint8"):
        tiercache.dataset(prefix, seq_len=6, dtype="uint8")


def test_other_projects_npy_files(store, prefix):
    store.mount(prefix, corpus("npy"))
    paths = sorted(corpus("npy").glob("*.npy"))
    data = tiercache.dataset(prefix, seq_len=3, on_error="skip")
    assert windows(data) == [
        w for path in paths if "corder" in path.name for w in np.load(path).reshape(-1, 3).tolist()
    ]
    assert ["Fortran order" in problem for problem in data.skipped] == [True]


@pytest.mark.parametrize("url", ["", "text.bin", "*.bin"])
def test_megatron_files_give_their_type(store, prefix, url):
    put(store, prefix, {"text.bin": np.arange(9, dtype="<i4").tobytes(), "text.idx": megatron_idx(4, [2, 7], 4)})
    assert windows(tiercache.dataset(prefix + url, "tokens", seq_len=4)) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    both = [prefix + "text.bin", prefix + "text.idx"]
    assert len(tiercache.dataset(both, "tokens", dtype="int32", seq_len=4)) == 2


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"bad.bin": bytes(9)}, "9 bytes are not"),
        ({"bad.npy": npy_of(np.zeros(8, "<u2"))[:-2]}, "header promises"),
        ({"bad.npy": npy_of(np.zeros(8, "<u2"))[:20]}, "not a whole token file"),
        ({"bad.npy": b""}, "not a whole token file"),
        ({"bad.npy": npy_of(np.array(["text"]))}, "not a stream of numbers"),
        ({"bad.bin": bytes(16), "bad.idx": megatron_idx(8, [4, 6], 2)}, "idx file promises 20"),
        ({"bad.bin": bytes(20), "bad.idx": megatron_idx(8, [4, 6], 2)[:40]}, "idx file is cut short"),
    ],
)
def test_a_damaged_file_raises_or_is_left_out(store, prefix, objects, message):
    put(store, prefix, objects | {"good.bin": bytes(8)})
    with pytest.raises(tiercache.DatasetError, match=rf"bad\..*{message}"):
        tiercache.dataset(prefix, dtype="uint16", seq_len=4)
    data = tiercache.dataset(prefix, dtype="uint16", seq_len=4, on_error="skip")
    assert (data.keys, len(data.skipped)) == (["good.bin:0"], 1)


def test_files_shorter_than_a_window_are_an_error(store, prefix):
    store.put(prefix + "a.bin", bytes(8))
    with pytest.raises(tiercache.DatasetError, match="no file with 5 tokens"):
        tiercache.dataset(prefix, dtype="uint16", seq_len=5)


def test_offsets_past_4_gib_are_exact_and_cost_little(store, prefix, tmp_path):
    marks = {(1 << 30) - 2: [1, 2, 3, 4], (1 << 31) - 2: [5, 6, 7, 8], (1 << 32) + 5: [9, 10, 11, 12]}
    with open(tmp_path / "sparse", "wb") as file:
        for at, values in marks.items():
            file.seek(2 * at)
            file.write(np.array(values, "<u2").tobytes())
    store.mount_files({prefix + "huge.bin": tmp_path / "sparse"})
    data = tiercache.dataset(prefix + "huge.bin", dtype="uint16", seq_len=4, stride=1)
    assert len(data) == (1 << 32) + 6
    for at, values in marks.items():
        assert data[np.int32(at) if at < 1 << 31 else at]["tokens"].tolist() == values
    assert data[np.int32(-1)]["tokens"].tolist() == [9, 10, 11, 12]
    assert fetched_bytes(store) < 8 << 20
