import bz2
import gzip
import lzma
import math

import pytest

import tiercache
from tests.datasets.helpers import everything, gets, put
from tests.formats.records import jsonl_of
from tiercache._formats.jsonl import format as jsonl
from tiercache._formats.reading.scanning import reader_of
from tiercache_adapters.torch import Loader

pytestmark = pytest.mark.usefixtures("node")

ROWS = [
    {"text": "one\u2028line\x85é", "label": 1, "meta": {"tags": ["a", None]}},
    {"text": "two\nlines", "label": 2**70, "meta": None},
    {"text": "", "label": -0.5, "meta": []},
]
CLEAN = jsonl_of(ROWS)
BOM = b"\xef\xbb\xbf"
SAVED_AS = {
    "clean": lambda raw: raw,
    "bom": lambda raw: BOM + raw,
    "joined-with-boms": lambda raw: BOM + raw.replace(b"\n", b"\n" + BOM),
    "crlf": lambda raw: raw.replace(b"\n", b"\r\n"),
    "cr": lambda raw: raw.replace(b"\n", b"\r"),
    "blank-lines": lambda raw: b"\n" + raw.replace(b"\n", b"\n \t\r\n\n"),
    "no-final-newline": lambda raw: raw[:-1],
    "utf-16": lambda raw: raw.decode().encode("utf-16"),
    "gzip": gzip.compress,
    "two-gzip-members": lambda raw: gzip.compress(raw[:20]) + gzip.compress(raw[20:]),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def test_every_way_of_saving_reads_like_clean_text(store, prefix):
    lines = ["  indented ", "one\u2028line\x0cand\x85more", "é"]
    for name, saved in SAVED_AS.items():
        put(store, prefix, {f"{name}.jsonl": saved(CLEAN), f"{name}.txt": saved("\n".join([*lines, ""]).encode())})
    put(store, prefix, {"empty.jsonl": b"", "blank.txt": BOM + b"\n", "LICENSE.txt": b"MIT"})
    assert everything(tiercache.dataset(prefix)) == ROWS * len(SAVED_AS)
    assert everything(tiercache.dataset(prefix, "text")) == [{"text": line} for line in lines] * len(SAVED_AS)


@pytest.mark.parametrize("block_bytes", [1, 2, 3, 5, 64])
def test_lines_are_the_same_wherever_blocks_end(monkeypatch, block_bytes):
    raw = BOM + b"ab\r\n\r\ncde\rf\n\n  \ng"
    monkeypatch.setattr(jsonl, "_BLOCK_BYTES", block_bytes)
    assert list(jsonl._lines(reader_of(raw), len(raw))) == [
        (1, 3, b"ab"),
        (3, 9, b"cde"),
        (4, 13, b"f"),
        (7, 19, b"g"),
    ]


def test_what_python_writes_is_read_back(store, prefix):
    store.put(prefix + "a.jsonl", b'{"x": NaN, "y": -Infinity, "\\ud800": "\\udc00"}\n{}\n')
    first, empty = everything(tiercache.dataset(prefix))
    assert (math.isnan(first["x"]), first["y"], first["\ud800"], empty) == (True, -math.inf, "\udc00", {})


def test_columns(store, prefix):
    rows = [{"a": 1, "b": "x"}, {"a": 2, "rare": True}]
    store.put(prefix + "a.jsonl", jsonl_of(rows))
    assert everything(tiercache.dataset(prefix)) == rows
    assert everything(tiercache.dataset(prefix, columns=["rare", "a"])) == [
        {"rare": None, "a": 1},
        {"rare": True, "a": 2},
    ]
    assert tiercache.dataset(prefix, columns="rare")[1] == {"rare": True}
    with Loader(tiercache.dataset(prefix), 2) as loader:
        (batch,) = loader
    assert (batch["a"].tolist(), batch["b"]) == ([1, 2], ["x", None])
    for columns, message in [
        (["rear"], "did you mean 'rare'"),
        (["z"], "it has a, b, rare"),
        ([], "list"),
        (3, "list"),
    ]:
        with pytest.raises(tiercache.ConfigError, match=message):
            tiercache.dataset(prefix, columns=columns)
    assert len(gets(store)) == 1


@pytest.mark.parametrize(
    ("format", "line", "message"),
    [
        ("jsonl", b'{"text": "cut', "is not JSON"),
        ("jsonl", b'{"a": 1}{"a": 2}', "is not JSON"),
        ("jsonl", b"[1, 2]", "is not a JSON object"),
        ("jsonl", b'{"a": "\xe9"}', "is not UTF-8"),
        ("jsonl", b'{"a":' + b"[" * 100_000, "is nested too deeply"),
        ("text", b"caf\xe9", "is not UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_or_left_out(store, prefix, format, line, message):
    store.put(prefix + "a.data", CLEAN + b"\n" + line + b"\n" + CLEAN)
    problem = f"in {prefix}a.data, line 5, at byte {len(CLEAN) + 1}, {message}"
    with pytest.raises(tiercache.DatasetError, match=problem):
        tiercache.dataset(prefix, format)
    data = tiercache.dataset(prefix, format, "skip")
    assert (len(everything(data)), len(data.skipped), data.skipped[0].startswith(problem)) == (6, 1, True)


def test_many_bad_lines_are_counted(store, prefix):
    store.put(prefix + "a.jsonl", b"no\n" * 1500 + CLEAN)
    data = tiercache.dataset(prefix, on_error="skip")
    assert (everything(data), len(data.skipped), "500 more" in data.skipped[-1]) == (ROWS, 1001, True)


def test_a_cut_compressed_object_is_never_read_in_part(store, prefix):
    put(store, prefix, {"a.jsonl.gz": gzip.compress(CLEAN * 100)[:-12], "b.jsonl": CLEAN})
    with pytest.raises(tiercache.DatasetError, match=r"a\.jsonl\.gz.*cut short"):
        tiercache.dataset(prefix)
    assert everything(tiercache.dataset(prefix, on_error="skip")) == ROWS


def test_looser_names_are_taken_where_there_are_no_others(store, prefix):
    put(store, prefix, {"json/train.json": CLEAN, "json/dataset_info.json": b"{\n}", "wiki/wiki_00": b"a\nb"})
    put(store, prefix, {"wiki/stats.json": b"{}", "notes/a.md": b"# a"})
    assert everything(tiercache.dataset(prefix + "json/", "jsonl")) == ROWS
    assert tiercache.dataset(prefix + "wiki/", "text").keys == ["wiki_00:0", "wiki_00:1"]
    assert everything(tiercache.dataset(prefix + "notes/", "text")) == [{"text": "# a"}]
    with pytest.raises(tiercache.DatasetError, match="has no jsonl files"):
        tiercache.dataset(prefix + "notes/", "jsonl")
