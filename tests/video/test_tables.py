"""Tables that name videos, with captions and times."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import tiercache
from tests.video.helpers import frames, video
from tiercache import decoders
from tiercache.errors import ConfigError, DatasetError
from tiercache_adapters.numpy import Loader

FILES = {"video": "videos/{id}.mp4"}


@pytest.fixture
def table(store, prefix):
    store.put(prefix + "videos/a.mp4", video())
    store.put(prefix + "videos/b.mp4", video(seed=1))
    store.put(prefix + "clips.csv", b"id,caption,start,end\na,one,0.5,1.3\nb,two,3.6,\na,short,2,2.2\na,three,,0.4\n")
    return prefix + "clips.csv"


@pytest.mark.parametrize("format", ["video", "csv", "auto"])
def test_clips_lie_between_their_rows_times(table, format, tmp_path):
    data = tiercache.dataset(table, format, files=FILES, frames=4)
    with Loader(data, 8, shuffle=False, decode={"video": decoders.Video()}) as loader:
        (batch,) = loader
    assert batch["caption"] == data.column("caption").tolist() == ["one", "one", "two", "three"]
    assert batch["start_seconds"] == pytest.approx([0.5, 0.9, 3.6, 0])
    assert np.array_equal(batch["video"], [frames()[5:9], frames()[9:13], frames(seed=1)[36:], frames()[:4]])
    assert len(set(batch["__key__"])) == 4
    assert [problem[:5] for problem in data.skipped] == ["row 2"]
    data.save(path := tmp_path / "clips.tiercache")
    for again in (
        tiercache.dataset(path),
        tiercache.dataset(path, files=FILES, frames=4),
        pickle.loads(pickle.dumps(data)),
    ):
        assert (again.fingerprint, again[2]["video"]) == (data.fingerprint, data[2]["video"])


def test_a_table_in_memory_with_other_files(table, store, prefix):
    store.put(prefix + "b.txt", b"words")
    rows, files = pa.table({"id": ["b"], "start": ["0:03.5"]}), {"video": "videos/{id}.mp4", "text": "{id}.txt"}
    (sample,) = tiercache.dataset(rows, "video", files={name: prefix + text for name, text in files.items()}, frames=5)
    assert sample["text"] == b"words"
    assert np.array_equal(decoders.Video()(sample["video"]), frames(seed=1)[35:])
    with pytest.raises(ConfigError, match="which files are its videos"):
        tiercache.dataset(rows, "video")


def test_a_table_without_files_is_not_called_a_damaged_video(table):
    with pytest.raises(ConfigError, match=r"clips\.csv is a table: .* pass files="):
        tiercache.dataset(table, "video")


def test_a_metadata_file_and_files_beside_videos(table, store, prefix):
    store.put(prefix + "videos/a.txt", b"first")
    store.put(prefix + "videos/b.txt", b"second")
    data = tiercache.dataset(prefix + "videos/", frames=20, files={"caption": "{stem}.txt"})
    assert [sample["caption"] for sample in data] == [b"first", b"first", b"second", b"second"]
    store.put(prefix + "hub/b.mp4", video())
    store.put(prefix + "hub/metadata.csv", b"file_name,text,end\nb.mp4,hello,2\n")
    data = tiercache.dataset(prefix + "hub/", "video", frames=10)
    assert [(sample["__key__"], sample["text"]) for sample in data] == [("b.mp4:0", "hello"), ("b.mp4:1", "hello")]


@pytest.mark.parametrize("times", ["2,1", "-1,2", "soon,2"])
def test_times_that_make_no_sense_are_named_or_skipped(table, store, prefix, times):
    store.put(url := prefix + "bad.csv", f"id,start,end\na,0,1\nb,{times}\n".encode())
    with pytest.raises(DatasetError, match=r"row 1, .* must be seconds"):
        tiercache.dataset(url, files=FILES, frames=10)
    assert len(tiercache.dataset(url, files=FILES, frames=10, on_error="skip")) == 1
