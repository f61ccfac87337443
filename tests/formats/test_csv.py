"""CSV and TSV tables as people save them, and JSON arrays."""

import gzip
import json

import pytest

import tiercache
from tests.datasets.helpers import everything, put
from tiercache import ConfigError, DatasetError
from tiercache._formats.csv import scanning
from tiercache._formats.jsonl import arrays
from tiercache_adapters.numpy import Loader

CLEAN = 'id,caption,score,n\n00123,"a, ""b""\nc",0.5,1\n45,é; f,-1.25,2\n6,,3,3\n'
SEMICOLONS = 'id;caption;score;n\n00123;"a, ""b""\nc";0,5;1\n45;"é; f";-1,25;2\n6;;3;3\n'
ROWS = [
    {"id": "00123", "caption": 'a, "b"\nc', "score": 0.5, "n": 1},
    {"id": "45", "caption": "é; f", "score": -1.25, "n": 2},
    {"id": "6", "caption": "", "score": 3.0, "n": 3},
]


@pytest.fixture
def opened(node, tmp_path):
    def open(content, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tiercache.dataset(tmp_path / name, **options)

    return open


SAVED = {
    "clean": CLEAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "UTF-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "semicolons and decimal commas": SEMICOLONS,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t").replace("a\t ", "a, "),
    "titles": "Labels, as of March\nby the lab\n\n" + CLEAN,
    "padded titles": "Labels;;;\nExported;2024-01-01;;\n;;;\n" + SEMICOLONS,
    "empty rows and no last line break": "\n" + CLEAN.replace("\n45", "\n\n,,,\n  \n45") + ",,,",
    "empty columns": ',id,caption,score,n,,\n,00123,"a, ""b""\nc",0.5,1,,\n,45,é; f,-1.25,2,,\n,6,,3,3\n',
    "spaces": 'id, caption, score, n\n00123, "a, ""b""\nc", 0.5, 1\n45, é; f, -1.25, 2\n6, , 3, 3\n',
    "joined with cat": CLEAN.replace("\n45", "\n\ufeffid,caption,score,n\n45"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_table_as_it_is_saved_reads_like_a_clean_one(opened, monkeypatch, saved):
    monkeypatch.setattr(scanning, "_BLOCK_BYTES", 7)
    monkeypatch.setattr(scanning, "_BATCH_ROWS", 2)
    assert repr(everything(opened(SAVED[saved]))) == repr(ROWS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1 -2 +1", [1, -2, 1]),
        ("1 02", ["1", "02"]),
        ("1 1234567890123456789", [1, 1234567890123456789]),
        ("1 12345678901234567890", ["1", "12345678901234567890"]),
        ("0.5 1234567890123456789", ["0.5", "1234567890123456789"]),
        ("1 +4915112345", ["1", "+4915112345"]),
        ("1 12e45", ["1", "12e45"]),
        ("1 1e-05 .5 inf", [1.0, 1e-5, 0.5, float("inf")]),
        ("1  NA", [1, None, None]),
        ('0.5 "1,234.5" "1,234" \N{MINUS SIGN}2 #DIV/0!', [0.5, 1234.5, 1234.0, -2.0, None]),
        ("192.168.100.200 1", ["192.168.100.200", "1"]),
        ("US NA ", ["US", "NA", ""]),
        ("TRUE false", [True, False]),
        ('3 "1,2"', ["3", "1,2"]),
    ],
)
def test_a_column_has_numbers_only_if_no_cell_loses_anything(opened, cells, values):
    data = opened("x,y\n" + "".join(f"{cell},y\n" for cell in cells.split(" ")))
    assert repr([sample["x"] for sample in everything(data)]) == repr(values)


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        ("a.jpg,1\nb.jpg,2\n", "no header.*names=", {"names": ["a", "b"]}, {"a": "a.jpg", "b": 1}),
        ("a.jpg,cat\nb.jpg,dog\nc.JPG,cat\n", "no header.*names=", {"names": ["a", "b"]}, {"a": "a.jpg", "b": "cat"}),
        ("tags\ncat1|in\ncat2|out\ncat3|in\n", "'tags' is its only column", {"delimiter": ","}, {"tags": "cat1|in"}),
        ("Cats, dogs\nid,b\n" + "x.jpg,y\n" * 3, "lines 1 and 2", {"header_line": 2}, {"id": "x.jpg", "b": "y"}),
        ("a,b\r\r\nx,?\r\r\n" + "y,1\r\r\n" * 3, "lines 1 and 3", {"header_line": 1}, {"a": "x", "b": "?"}),
        ('"b"\n"x",1\n"y",2\n', "names=", {"names": ["a", "b"], "header_line": 1}, {"a": "x", "b": 1}),
        ("b,c\nx,1,1\ny,2,2\n", "row names", {"names": [*"abc"], "header_line": 1}, {"a": "x", "b": 1, "c": 1}),
        ("a,2020\nb,2\n", "header_line=1", {"header_line": 1}, {"a": "b", "2020": 2}),
        ("Cats, dogs\na,b\n" + "x,1\n" * 3, "lines 1 and 2", {"header_line": 2}, {"a": "x", "b": 1}),
        ("a,b\né,1\n".encode("cp1252"), "line 2.*not UTF-8", {"encoding": "cp1252"}, {"a": "é", "b": 1}),
        ("a;b\nx;1,234\n", "'b'.*thousands", {"decimal": ","}, {"a": "x", "b": 1.234}),
        ("a;b\nx;1.234\n", "'b'.*thousands", {"text_columns": ["b"]}, {"a": "x", "b": "1.234"}),
        ("a;b\nx;1.234,5\ny;(0,5)\n", "'b'.*for display", {"text_columns": ["b"]}, {"a": "x", "b": "1.234,5"}),
        ('a,b\nx,"1,234"\ny,5\n', "'b'.*thousands", {"decimal": "."}, {"a": "x", "b": 1234}),
        ("a;b\n1;1 234,5\nTotal;1.234,5\n;\n", "line 3.*totals", {"on_error": "skip"}, {"a": 1, "b": 1234.5}),
        ('a,b\n"x,1\ny,2\n', "line 2.*quote", {"quote": "none"}, {"a": '"x', "b": 1}),
        ("a,a\nx,1\n", "'a' more than once", {"names": ["a", "b"], "header_line": 1}, {"a": "x", "b": 1}),
        ("a,b\nx,1\ny,z,2\nw,3\nv,4\n", "line 3.*3 cells", {"on_error": "skip"}, {"a": "x", "b": 1}),
        ("a,b,c\nx,1,1\ny,2,2\nw,3", "line 4.*2 cells", {"on_error": "skip", "columns": ["b"]}, {"b": 1}),
    ],
)
def test_what_is_unclear_is_named_with_the_option_that_settles_it(opened, content, message, options, first):
    with pytest.raises((DatasetError, ConfigError), match=message):
        opened(content)
    assert opened(content, **options)[0] == first


def test_tables_as_programs_write_them(opened):
    assert opened(",label\n0,cat\n1,dog\n")[1] == {"column_1": 1, "label": "dog"}
    assert opened("path\ra b.jpg\rc;d.jpg\re.jpg\r")[1] == {"path": "c;d.jpg"}
    assert opened("id,mask\na," + "1 " * 100_000 + "\n")[0]["mask"] == "1 " * 100_000
    sentences = ['"Hello," he said', '"Open', 'shut"']
    data = opened("path\tsentence\n" + "".join(f"a\t{text}\n" for text in sentences), "t.tsv")
    assert data.column("sentence").tolist() == sentences


def test_a_title_above_a_table_of_text_is_told_by_the_file_names(opened):
    data = opened("Exported by,the lab\n\nfile,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat\n")
    assert (len(data), data[0]) == (3, {"file": "a.jpg", "label": "cat"})


@pytest.mark.parametrize("stray", [{5000: '"Open', 5500: 'shut"'}, {5999: '"Open'}, {5000: '"Hello," he said'}])
def test_quotes_of_a_tsv_file_that_show_only_late_to_be_text(opened, stray):
    sentences = [stray.get(number, "plain") for number in range(6000)]
    data = opened("text\tlabel\n" + "".join(f"{text}\t{at}\n" for at, text in enumerate(sentences)), "t.tsv")
    assert (data.column("text").tolist(), data.column("label").tolist()) == (sentences, list(range(6000)))


@pytest.mark.parametrize(
    "content",
    [
        "name,email\n\nann,unknown\nbob,b@x.com\ncy,c@x.com\ndi,d@x.com\n",
        "path,kind\nMakefile,make\na.py,python\nb.py,python\nc.py,python\n",
        "user1,user2\nuser7,user8\nuser9,user3\nuser4,user5\nuser6,user7\n",
    ],
)
def test_a_header_above_text_stays_the_header(opened, content):
    assert (len(data := opened(content)), list(data[0])) == (4, content.split()[0].split(","))


def test_one_late_line_does_not_outvote_the_quoted_cells_of_a_tsv_file(opened):
    start = "id\ttext\n" + '1\t"say ""hi"""\n' * 5000
    data = opened(start + '2\t"def f():\n\treturn 1"\n', "t.tsv")
    assert data.column("text").tolist() == ['say "hi"'] * 5000 + ["def f():\n\treturn 1"]
    with pytest.raises(DatasetError, match="quote that is not closed"):
        opened(start + '2\t"cu', "t.tsv")


def test_a_late_line_break_in_a_quoted_cell_of_a_tsv_file_stays_in_it(opened):
    data = opened("text\tlabel\n" + "plain\t0\n" * 5000 + '"two\nlines"\t1\n', "t.tsv")
    assert (len(data), data[5000]) == (5001, {"text": "two\nlines", "label": 1})


def test_several_files_share_their_types_and_can_be_indexed_in_parts(node, store, prefix, cli, tmp_path):
    tables = {
        "train-0.csv": b"id,n\n1,1\n",
        "train-1.tsv": b"n\tid\n\t02\n",
        "train-2.csv": b"",
        "test.csv": b"id\n3\n",
    }
    put(store, prefix, tables | {"README.md": b"notes"})
    for part in range(2):
        assert cli("index", prefix, "--split", "train", "--part", f"{part}/2", "-o", tmp_path / f"{part}").code == 0
    assert cli("index", "--merge", tmp_path / "0", tmp_path / "1", "-o", tmp_path / "all").code == 0
    for data in (tiercache.dataset(prefix, split="train"), tiercache.dataset(tmp_path / "all")):
        with Loader(data, 1) as loader:
            assert [(batch["id"], batch["n"]) for batch in loader] == [(["1"], [1]), (["02"], [None])]
    assert len(tiercache.dataset(prefix, "csv", split="test")) == 1
    with pytest.raises(DatasetError, match=r"has the column 'n', and .*test\.csv does not"):
        tiercache.dataset(prefix, split="all")


def test_a_table_beside_other_files_does_not_make_them_csv(node, store, prefix):
    put(store, prefix, {"a.txt": b"a", "b.txt": b"b", "labels.csv": CLEAN.encode()})
    assert tiercache.dataset(prefix).keys == ["a.txt", "b.txt", "labels.csv"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gzip"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array(opened, monkeypatch, encoding, indent):
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 5)
    rows = [*ROWS, {"id": "}],", "caption": {"a": [True, None]}, "score": float("inf"), "n": 123456}]
    text = json.dumps(rows, indent=indent, ensure_ascii=bool(indent)).replace("\n", "\r\n").replace("3.0", "3")
    content = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    assert repr(everything(opened(content, "t.json" + ".gz" * (encoding == "gzip")))) == repr(rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}', "line 2.*cut short"),
        ('[{"a": 1},\n{"a": "2', "line 2.*Unterminated"),
        ('[{"a": 1},\n]', "line 2.*Expecting value"),
        ('[{"a": 1}]\n[{"a": 2}]', "more after its array"),
        ('{"images": []}', "COCO"),
        ('[{"a": 1}, 2]', "item 1, at byte 11, is not a JSON object"),
        ('["a.jpg", [1]]', "not of objects. To read it, load it"),
        ("[]", "no json samples"),
    ],
)
def test_json_that_is_no_array_of_objects(opened, text, message):
    with pytest.raises(DatasetError, match=message):
        opened(text, "t.json", format="json")


@pytest.mark.parametrize("indent", [None, 1])
def test_a_coco_file_is_not_one_sample(opened, indent):
    with pytest.raises(DatasetError, match="COCO"):
        opened(json.dumps({"info": {}, "images": [{"id": 1}], "annotations": []}, indent=indent), "t.json")
