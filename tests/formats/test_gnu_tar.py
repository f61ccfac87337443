"""Shards as GNU tar writes them: members apart, hard links, and other blocking factors."""

import gzip
import json
import os
import random
import subprocess

import pytest

import tiercache
from tests.datasets.helpers import everything, fetched_bytes, gets, put
from tests.formats.test_tar_idx import idx_of
from tests.samples import payload, tar_of
from tiercache_adapters.numpy import Loader

pytestmark = pytest.mark.usefixtures("node")

FIELDS = ("__key__", "jpg", "cls")


def packed(folder, *arguments):
    return subprocess.run(["tar", "cf", "-", *arguments], cwd=folder, capture_output=True, check=True).stdout


def written(folder, count, size=3000, links=True):
    """A folder of samples, of which every fourth has the files of the one before it under new names."""
    folder.mkdir()
    samples = {}
    for number in range(count):
        key, is_link = f"{folder.name}/{number:03}", links and number % 4 == 3
        source = f"{folder.name}/{number - is_link:03}"
        samples[key] = {"__key__": key, "jpg": payload(source, size), "cls": source.encode()}
        for extension in ("jpg", "cls"):
            if is_link:
                os.link(folder.parent / f"{source}.{extension}", folder.parent / f"{key}.{extension}")
            else:
                (folder.parent / f"{key}.{extension}").write_bytes(samples[key][extension])
    return samples


def shuffled_names(samples):
    names = [f"{key}.{extension}" for key in samples for extension in ("jpg", "cls")]
    random.Random(0).shuffle(names)
    return names


def epoch(data, **options):
    with Loader(data, 8, **options) as loader:
        columns = ([batch[name] for name in FIELDS] for batch in loader)
        rows = [dict(zip(FIELDS, row, strict=True)) for batch in columns for row in zip(*batch, strict=True)]
    return sorted(rows, key=lambda row: row["__key__"])


@pytest.mark.parametrize("format", ["gnu", "posix"])
def test_a_folder_reads_whole(store, prefix, tmp_path, format):
    name = "long" * 30  # so that the links' targets need extended headers
    samples = written(tmp_path / name, 12)
    (tmp_path / name / "latest.jpg").symlink_to("000.jpg")
    store.put(prefix + "0.tar", packed(tmp_path, f"--format={format}", name))
    assert {sample["__key__"]: sample for sample in everything(tiercache.dataset(prefix))} == samples


def test_a_file_that_was_given_twice_is_one_member(store, prefix, tmp_path):
    samples = written(tmp_path / "a", 8)
    store.put(prefix + "0.tar", packed(tmp_path, "a", *shuffled_names(samples)))
    assert epoch(tiercache.dataset(prefix)) == list(samples.values())


@pytest.mark.parametrize("way", ["scan", "samples_per_shard", "sizes.json", "gzip", "lazy gzip", "manifest", "parts"])
def test_every_way_of_indexing_gives_the_same_samples(store, prefix, tmp_path, cli, way):
    expected, shards, saved = [], {}, tmp_path / "saved.tiercache"
    for shard in "abc":
        samples = written(tmp_path / shard, 12, links=shard == "a")
        names = sorted(shuffled_names(samples)) if shard == "b" else shuffled_names(samples)
        expected += [samples[key] for key in dict.fromkeys(name[:-4] for name in names)]
        shards[f"{shard}.tar"] = packed(tmp_path, *names)
    if "gzip" in way:
        shards = {name + ".gz": gzip.compress(shard) for name, shard in shards.items()}
    put(store, prefix, shards | ({way: json.dumps(dict.fromkeys(shards, 12)).encode()} if way == "sizes.json" else {}))
    url, options = prefix, {"samples_per_shard": 12} if way in ("samples_per_shard", "lazy gzip") else {}
    if way == "manifest":
        tiercache.dataset(prefix).save(url := saved)
    elif way == "parts":
        for part in range(2):
            assert cli("index", prefix, "--part", f"{part}/2", "-o", tmp_path / f"{part}.part.tiercache").code == 0
        assert cli("index", "--merge", *tmp_path.glob("*.part.tiercache"), "-o", saved).code == 0
        url = saved
    data, by_key = tiercache.dataset(url, **options), sorted(expected, key=lambda sample: sample["__key__"])
    assert epoch(data, shuffle=True) == epoch(data) == by_key
    assert everything(data) == expected
    assert data.keys == [sample["__key__"] for sample in expected]
    assert epoch(tiercache.mix([(data.select(range(0, 36, 2)), 1)]), shuffle=True) == [
        sample for sample in by_key if sample in expected[::2]
    ]
    narrow = tiercache.dataset(url, fields={"label": "cls"}, **options)
    assert everything(narrow) == [{"__key__": sample["__key__"], "label": sample["cls"]} for sample in expected]


def test_a_cold_node_fetches_each_byte_once(store, prefix, tmp_path, make_node, cli):
    samples, saved = written(tmp_path / "a", 400, size=20_000, links=False), tmp_path / "saved.tiercache"
    shard = packed(tmp_path, *(f"{key}.{extension}" for extension in ("jpg", "cls") for key in samples))
    store.put(prefix + "0.tar", shard)
    tiercache.dataset(prefix).save(saved)
    make_node()
    store.clear_log()
    assert tiercache.dataset(saved)[200] == samples["a/200"]
    assert fetched_bytes(store) < 300_000
    assert epoch(tiercache.dataset(saved), shuffle=True) == list(samples.values())
    assert fetched_bytes(store) <= len(shard)
    assert len(gets(store)) < 40

    assert cli("evict", prefix).code == cli("warm", saved).code == 0
    store.clear_log()
    assert everything(tiercache.dataset(saved)) == list(samples.values())
    assert gets(store) == []


def test_an_estimate_counts_a_sample_once(store, prefix, tmp_path, cli):
    store.put(prefix + "0.tar", packed(tmp_path, *shuffled_names(written(tmp_path / "a", 40, 300, links=False))))
    assert json.loads(cli("estimate", prefix, "--json").out)["samples"] == pytest.approx(40, rel=0.25)


@pytest.mark.parametrize("version", ["v1.1", "v1.2"])
def test_idx_files_list_a_sample_in_pieces(store, prefix, tmp_path, caplog, version):
    samples = written(tmp_path / "a", 8, links=False)
    shard = packed(tmp_path, *shuffled_names(samples))
    put(store, prefix, {"0.tar": shard, "0.idx": idx_of(shard, version)})
    assert epoch(tiercache.dataset(prefix)) == list(samples.values())
    assert not caplog.text


def test_idx_files_leave_hard_links_out(store, prefix, tmp_path, caplog):
    expected = []
    for name in "ab":
        samples = written(tmp_path / name, 8, links=name == "a")
        shard = packed(tmp_path, *sorted(shuffled_names(samples)))
        put(store, prefix, {f"{name}.tar": shard, f"{name}.idx": idx_of(shard, without=["a/003", "a/007"])})
        expected += samples.values()
    assert everything(tiercache.dataset(prefix)) == expected
    assert not caplog.text


@pytest.mark.parametrize("factor", [1, 7, 63, 100, 333, 2000])
def test_any_blocking_factor_reads(store, prefix, tmp_path, factor):
    samples = written(tmp_path / "a", 4)
    store.put(prefix + "0.tar", packed(tmp_path, "-b", str(factor), "a"))
    assert epoch(tiercache.dataset(prefix)) == list(samples.values())


def test_a_zeroed_end_is_never_silent(store, prefix, caplog):
    """Each sample takes 5 blocks and the shard 200, so `tar -b 200` could explain any zeros."""
    shard = tar_of(member for n in range(39) for member in ((f"{n}.jpg", b"x" * 1000), (f"{n}.cls", b"1")))
    for block in range(100, 105):
        store.put(url := f"{prefix}{block}.tar", shard[: block * 512].ljust(len(shard), b"\0"))
        if block == 100:  # these very bytes are also a sound shard of 20 samples
            assert len(tiercache.dataset(url)) == 20
            assert f"{url}, bytes 51200 to 102400, after 19.cls, are zeros" in caplog.text
        else:
            with pytest.raises(tiercache.DatasetError, match=f"{block}.tar: it is damaged: bytes .* are zeros"):
                tiercache.dataset(url)


def shard_of(count, record_blocks=20, kept=None):
    """Each sample takes 2 blocks. Those after the first `kept` are zeroed."""
    raw = tar_of((f"{n}.cls", b"1") for n in range(count))[: count * 1024]
    size = -(-(len(raw) + 1024) // (record_blocks * 512)) * record_blocks * 512
    return raw[: kept and kept * 1024].ljust(size, b"\0")


@pytest.mark.parametrize(
    "shards",
    [[shard_of(39, kept=25)], [shard_of(159, kept=130)], [shard_of(60, 1), shard_of(49, 1, kept=20)]],
    ids=["under two records", "a multiple of 32 KiB", "beside a shard with no padding"],
)
def test_zeros_that_could_be_padding_are_named(store, prefix, caplog, shards):
    put(store, prefix, {f"{number}.tar": shard for number, shard in enumerate(shards)})
    tiercache.dataset(prefix)
    assert f"in {prefix}{len(shards) - 1}.tar, bytes" in caplog.text


@pytest.mark.parametrize("counts", [(5, 9, 48), (5, 98, 148, 198, 248, 298)])
def test_padding_that_the_other_shards_confirm_gets_no_warning(store, prefix, caplog, counts):
    put(store, prefix, {f"{count}.tar": shard_of(count, 100) for count in counts})
    assert (len(tiercache.dataset(prefix)), caplog.text) == (sum(counts), "")


def test_a_note_at_the_end_of_a_padded_shard_is_no_damage(store, prefix):
    members = [(f"{n}.{field}", b"1") for n in range(3) for field in ("jpg", "cls")]
    store.put(prefix + "0.tar", tar_of([*members, ("stats.json", b"{}")]).ljust(51200, b"\0"))
    assert len(tiercache.dataset(prefix)) == 4
