"""`on_error="skip"` is suggested for damage only, and hides no wrong field or format."""

import pytest

import tiercache
from tests.datasets.helpers import everything, put
from tests.formats.chunk_helpers import files_of
from tests.formats.records import tfrecord_of, zip_of
from tests.samples import put_shards, tar_of

pytestmark = pytest.mark.usefixtures("node")

either_way = pytest.mark.parametrize("on_error", ["raise", "skip"])


def refusal(*arguments, **options):
    with pytest.raises(tiercache.DatasetError) as caught:
        everything(tiercache.dataset(*arguments, **options))
    assert "skip" not in str(caught.value)
    return str(caught.value)


@either_way
@pytest.mark.parametrize("way", ["scan", "sizes.json", "manifest"])
def test_a_wrong_field(store, prefix, tmp_path, on_error, way):
    put_shards(store, url := prefix, [2, 2])
    if way == "sizes.json":
        store.put(prefix + way, b'{"shard-0000.tar": 2, "shard-0001.tar": 2}')
    elif way == "manifest":
        tiercache.dataset(prefix).save(url := tmp_path.parent / "advice.tiercache")
    message = refusal(url, on_error=on_error, fields={"x": "bin", "label": "txt"})
    assert "in fields, give 'label' one of bin, cls" in message


@either_way
@pytest.mark.parametrize(
    ("name", "content", "format", "true"),
    [
        ("a.zip", zip_of([("a.txt", b"a")]), "webdataset", "zip"),
        ("part", tar_of([("a.txt", b"a")]), "zip", "webdataset"),
        ("part", tfrecord_of([b"\xff\nline\n"]), "text", "tfrecord"),
        ("a.jsonl", b'{"a": 1}\n' * 3, "tfrecord", "jsonl"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_format(store, prefix, on_error, name, content, format, true):
    store.put(prefix + name, content)
    assert f'{name} holds {true} data, not {format}: pass format="{true}"' in refusal(prefix + name, format, on_error)


@either_way
@pytest.mark.parametrize(("fixture", "format"), [("mds-plain", "litdata"), ("litdata-plain", "mds")])
def test_the_other_kind_of_index(store, prefix, on_error, fixture, format):
    put(store, prefix, files_of(fixture))
    assert f'pass format="{fixture.partition("-")[0]}"' in refusal(prefix, format, on_error)


def test_an_object_of_no_known_format(store, prefix):
    store.put(prefix + "part", b"something else" * 100)
    assert "check that its format is tfrecord" in refusal(prefix, "tfrecord")
