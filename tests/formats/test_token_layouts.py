"""Token files as llm.c, datatrove, Dolma and Megatron leave them, and files that are not tokens."""

import gzip
import io
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tiercache
from tests.datasets.helpers import gets, npy_of, put
from tests.formats.records import tfrecord_of, zip_of
from tests.formats.test_tokens import megatron_idx, windows
from tests.samples import tar_of
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")

IDS = list(range(50_000, 50_008))
GPT_2, LLAMA_3 = (20240520, 1, "uint16"), (20240801, 7, "uint32")


def bare(dtype="uint16", ids=IDS):
    return np.array(ids, dtype).tobytes()


def llm_c(magic, version, dtype):
    return struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + bare(dtype)


def tokens(url, **options):
    return [token for window in windows(tiercache.dataset(url, seq_len=4, **options)) for token in window]


def assert_refused(url, message, **options):
    """A mistake of the user's is no damage."""
    for on_error in ("raise", "skip"):
        with pytest.raises(tiercache.TiercacheError, match=message) as caught:
            tiercache.dataset(url, seq_len=4, on_error=on_error, **options)
        assert "on_error" not in str(caught.value)


def table_file(write):
    write(pa.table({"text": ["a"] * 9}), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("kind", [GPT_2, LLAMA_3, (20250211, 1, "uint16")], ids=["gpt-2", "llama-3", "a fork"])
def test_llm_c_headers(store, prefix, kind):
    put(store, prefix, {"0.bin": llm_c(*kind), "1.bin": llm_c(*kind), "gpt2_tokenizer.bin": bytes(64)})
    assert tokens(prefix) == tokens(prefix, dtype=kind[2]) == IDS * 2
    assert tokens(prefix, dtype=kind[2], header_bytes=1024) == IDS * 2
    assert_refused(prefix, f"0.bin holds {kind[2]}, not int16, as its llm.c header", dtype="int16")
    assert_refused(prefix, "start at byte 1024, not 256", header_bytes=256)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"b.bin": llm_c(*GPT_2)[:-4]}, "b.bin .* llm.c header promises 1040"),
        ({"b.bin": llm_c(*GPT_2)[:100]}, "b.bin .* llm.c header promises 1040"),
        ({"b.ds": bare()[:8], "b.ds.metadata": b"gpt2|2\n8\n8 T"}, "b.ds .* .metadata file promises 16"),
        ({"b.ds": bare()[:8], "b.ds.index": bare("u8", [3, 8])}, "b.ds .* .index file promises 16"),
        ({"b.ds.index": bare("u8", [3, 8])}, "b.ds is missing"),
        ({"b.idx": megatron_idx(8, [8], 2)}, "b.bin is missing"),
        ({"b.npy": b"\0" + npy_of(np.array(IDS, "u2"))[1:]}, "b.npy .* header at byte 0 is damaged"),
        ({"b.bin": b"version https://git-lfs.github.com/spec/v1\noid"}, "b.bin .* Git LFS pointer"),
    ],
)
def test_damage(store, prefix, objects, message):
    put(store, prefix, objects | {"a.bin": bare()})
    with pytest.raises(tiercache.DatasetError, match=f'{message}.*on_error="skip"'):
        tokens(prefix, dtype="uint16")
    assert tokens(prefix, dtype="uint16", on_error="skip") == IDS


@pytest.mark.parametrize(
    ("dtype", "metadata"),
    [("uint16", b"gpt2|2\n8\n8.00 T"), ("uint32", b"a|b|4\r\n8\r\n"), ("uint16", b"gpt2\n8\n8 T"), ("uint32", None)],
)
def test_datatrove(store, prefix, dtype, metadata):
    objects = {"0.ds": bare(dtype), "0.ds.index": bare("u8", [2, 4, 6, 8]), "0.ds.loss": b"\1" * 8}
    objects |= {"0.ds.metadata": metadata, "merged.ds.metadata": metadata} if metadata else {}
    put(store, prefix, objects)
    assert tokens(prefix) == tokens(prefix + "0.ds") == tokens([prefix + key for key in objects], dtype=dtype) == IDS
    assert_refused(prefix, f"holds {dtype}, not uint8", dtype="uint8")


def test_dolma_and_olmo(store, prefix):
    put(store, prefix, {"part-0.npy": bare("u4"), "part-0.csv.gz": gzip.compress(b"0,8"), "label_mask.npy": bytes(8)})
    assert tokens(prefix, dtype="uint32") == IDS
    assert_refused(prefix, "part-0.npy has no .npy header.*dtype=")


@pytest.mark.parametrize("name", ["text_document", "pile_0.87_text_document"])
def test_megatron_by_any_name(store, prefix, tmp_path, name):
    objects = {f"{name}.bin": bare("i4"), f"{name}.idx": megatron_idx(4, [3, 5], 4)}
    objects[f"{name}_train_indexmap_9ns_4sl_1s_shuffle_idx.npy"] = npy_of(np.arange(9, dtype="i4"))
    put(store, prefix, objects)
    for key, content in objects.items():
        (tmp_path / key).write_bytes(content)
    for url in (prefix, prefix + name, [prefix + name], f"{prefix}{{{name},{name}}}", tmp_path / name):
        assert tokens(url) == IDS
    assert_refused(f"{prefix}{name}.bin", "holds int32, not uint16, as its .idx", dtype="uint16")
    assert_refused(f"{prefix}{name}.idx", "has no token files", dtype="uint16")
    assert_refused(prefix + "other", "no objects at")


@pytest.mark.parametrize("shape", [(8, 1), (1, 8), (1, 8, 1)])
def test_fortran_order_where_it_is_also_c_order(store, prefix, shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": True, "shape": shape})
    store.put(prefix + "a.npy", file.getvalue() + bare())
    assert tokens(prefix) == IDS


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.parquet", table_file(pq.write_table), "parquet"),
        ("a.arrow", table_file(lambda table, file: pa.ipc.new_stream(file, table.schema).write(table)), "arrow"),
        ("a.tar", tar_of([("a.txt", b"a")]), "webdataset"),
        ("a.zip", zip_of([("a.txt", b"a")]), "zip"),
        ("a.tfrecord", tfrecord_of([b"ab"]), "tfrecord"),
        ("a.jsonl", b'{"text": "a"}\n', "jsonl"),
        ("a.safetensors", b'\x10\0\0\0\0\0\0\0{"a":{"dtype":"I32"}}', "safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name_and_by_content(store, prefix, name, content, kind):
    put(store, prefix, {f"named/{name}": content, "bare/part": content, "mixed/a.bin": bare(), "mixed/b.bin": content})
    for url in ("named/", f"named/{name}", "bare/", "mixed/"):
        assert_refused(prefix + url, f"holds {kind} data", dtype="uint16")


def test_tokens_that_start_like_a_magic_number(store, prefix):
    starts = [b"PAR1", b"\x1f\x8b\x08\0\0\0\0\0\0\0\xff\xff", b"PK\3\4", b"BZh9"]
    put(store, prefix, {f"{number}.bin": start.ljust(16, b"\xee") for number, start in enumerate(starts)})
    assert len(tokens(prefix, dtype="uint16")) == 32


def test_notes_beside_files_of_any_name(store, prefix):
    notes = ["tokenizer.model", "prepare.py", "MD5SUMS", "stats.parquet", "logs/completions/00000", ".cache/a"]
    put(store, prefix, dict.fromkeys(notes, bytes(64)) | {"shard-00000-of-00001": bare()})
    assert tokens(prefix, dtype="uint16") == IDS


def test_text_is_tokens_only_as_bytes(store, prefix):
    store.put(prefix + "input.txt", b"To be or")
    assert bytes(tokens(prefix + "input.txt", dtype="uint8")) == b"To be or"
    assert_refused(prefix + "input.txt", "has no token files", dtype="uint16")


def test_a_dtype_that_many_sizes_contradict(store, prefix):
    put(store, prefix, {f"{count}.bin": bytes(2 * count) for count in range(20, 24)})
    assert_refused(prefix, "Check dtype", dtype="uint32")


def test_short_files_are_counted(store, prefix, caplog):
    put(store, prefix, {"a.bin": bare(), "b.bin": bare()[:6], "c.bin": b""})
    data = tiercache.dataset(prefix, dtype="uint16", seq_len=4)
    assert data.skipped == [
        f"{prefix}{name} is shorter than a window: {count} of 4 tokens" for name, count in [("b.bin", 3), ("c.bin", 0)]
    ]
    assert "left 2 parts out" in caplog.text


def test_one_header_among_hundreds_of_bare_files_is_found(store, prefix):
    put(store, prefix, {f"{number:03}.bin": bare() for number in range(200)} | {"001.bin": llm_c(*GPT_2)})
    assert tokens(prefix, dtype="uint16") == IDS * 200


def test_many_bare_files_cost_few_requests(store, prefix, cli, tmp_path):
    store.put_many({f"{prefix}{number:04}.bin": llm_c(*GPT_2) if number == 1 else bare() for number in range(1025)})
    data = tiercache.dataset(prefix, dtype="uint16", seq_len=4)
    assert len(gets(store)) <= 64
    assert data[1]["tokens"].tolist() == IDS[4:]
    for index in (2, 3, 100):  # each is inside the header
        with pytest.raises(tiercache.DatasetError, match=r"0001\.bin does not start with bare tokens"):
            data[index]
    with pytest.raises(tiercache.DatasetError, match="bare tokens"), Loader(data.select([0, 9]), 2) as loader:
        list(loader)
    assert cli("index", prefix, "--dtype", "uint16", "--seq-len", 4, "-o", tmp_path / "saved.tiercache").code == 0
    assert tokens(tmp_path / "saved.tiercache") == IDS * 1025


def test_a_file_of_another_name_among_many_is_looked_into(store, prefix):
    put(store, prefix, {f"{letter}{number}.bin": bare() for letter in "ac" for number in range(50)})
    store.put(prefix + "b.bin", llm_c(*GPT_2))
    assert tokens(prefix, dtype="uint16") == IDS * 101
