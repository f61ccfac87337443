"""Labels are never invented, and a label means the same class wherever it is used."""

import pytest

import tiercache
from tests.datasets.helpers import everything, put, put_named
from tiercache._datasets.mixing import Mix

pytestmark = pytest.mark.usefixtures("node")


def labels(data):
    return [sample["label"] for sample in everything(data)]


@pytest.mark.parametrize(
    "folders",
    [
        "images masks",
        "photos masks",
        "Images annotations labels",
        "JPEGImages SegmentationClass SegmentationObject",
        "images masks overlays",
        "PNGImages PedMasks",
        "imagesTr imagesTs labelsTr",
        "scans masks",
        "Task1_Input Task1_GroundTruth",
        "train_images test_images",
        "img_align_celeba",
        "train/cat",
    ],
)
def test_auto_makes_no_classes_of_other_folders(store, prefix, folders, cli, tmp_path):
    keys = [f"{folder}/1.png" for folder in folders.split()]
    put_named(store, prefix, keys)
    with pytest.raises(tiercache.ConfigError, match=r'format="files".*format="imagefolder"'):
        tiercache.dataset(prefix)
    assert 'format="files"' in cli("pack", prefix, tmp_path).err
    assert len(tiercache.dataset(prefix, "files")) == len(tiercache.dataset(prefix, "imagefolder").classes) == len(keys)


@pytest.mark.parametrize(
    "folders",
    [
        "mask no_mask",
        "WithMasks WithoutMasks",
        "gloves masks",
        "fake_images real_images",
        "0 1",
        "cat dog images",
    ],
)
def test_auto_takes_classes_with_such_words_in_their_names(store, prefix, folders):
    put_named(store, prefix, [f"{folder}/1.png" for folder in folders.split()])
    assert tiercache.dataset(prefix).classes == folders.split()


@pytest.mark.parametrize("placeholder", ["b/", "b/deeper/", "b/.keep", "b/.gitkeep", "b_$folder$"])
def test_an_empty_class_keeps_its_number(store, prefix, placeholder):
    others = ["a/1.jpg", "c/1.jpg", "annotations/a.json", ".ipynb_checkpoints/1.jpg", "__MACOSX/a/._1.jpg"]
    put(store, prefix, dict.fromkeys(others, b"x") | {placeholder: b""})
    data = tiercache.dataset(prefix)
    assert (data.classes, labels(data)) == (["a", "b", "c"], [0, 2])
    assert labels(tiercache.dataset(prefix, classes=["a", "c"])) == [0, 1]


def test_an_empty_last_class_changes_no_label_and_so_no_fingerprint(store, prefix):
    put(store, prefix, {"a/1.jpg": b"x", "b/1.jpg": b"x", "c/": b""})
    data = tiercache.dataset(prefix)
    assert data.classes == ["a", "b", "c"]
    assert data.fingerprint == tiercache.dataset(prefix, classes=["a", "b"]).fingerprint


def test_an_empty_directory_keeps_its_number_also_when_it_is_new(tmp_path, monkeypatch):
    monkeypatch.setenv("TIERCACHE_METADATA_TTL", "0")
    for name in ("val/a/1.jpg", "val/c/1.jpg", "train/a/1.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"x")
    assert labels(tiercache.dataset(tmp_path, split="val")) == [0, 1]
    (tmp_path / "val/b").mkdir()
    assert labels(tiercache.dataset(tmp_path, split="val")) == labels(tiercache.dataset(tmp_path / "val")) == [0, 2]
    assert labels(tiercache.dataset(tmp_path, split="all")) == [0, 0, 2]


def test_classes_gives_the_training_sets_numbers(store, prefix, tmp_path):
    put_named(store, prefix, ["train/ant/1.jpg", "train/bee/1.jpg", "train/cat/1.jpg", "val/cat/1.jpg"])
    classes = tiercache.dataset(prefix, split="train").classes
    val = tiercache.dataset(prefix, split="val", classes=classes)
    assert (val.classes, labels(val)) == (classes, [2])
    assert labels(tiercache.dataset(prefix + "train", classes={"cat": 0, "ant": 1, "bee": 2})) == [1, 2, 0]
    val.save(tmp_path / "val.tiercache")
    assert labels(tiercache.dataset(tmp_path / "val.tiercache", classes=classes)) == [2]
    with pytest.raises(tiercache.ConfigError, match="another classes"):
        tiercache.dataset(tmp_path / "val.tiercache", classes=["cat"])
    for wrong, message in ((["ant"], "not in classes.*cat"), ("cat", "cannot be"), (["cat", "cat"], "more than once")):
        with pytest.raises(tiercache.ConfigError, match=message):
            tiercache.dataset(prefix + "val", classes=wrong)


def test_mix_refuses_classes_that_disagree_but_a_saved_one_opens(store, prefix, tmp_path):
    put_named(store, prefix, ["x/cat/1.jpg", "x/dog/1.jpg", "y/dog/1.jpg", "y/eel/1.jpg"])
    x, y = (tiercache.dataset(prefix + name) for name in "xy")
    with pytest.raises(tiercache.ConfigError, match=r"label 0 is 'cat'.*'dog'.*classes="):
        tiercache.mix([(x, 1), (y.select([0]), 1)])
    mixed = tiercache.mix([(x, 1), (tiercache.dataset(prefix + "y", classes=["cat", "dog", "eel"]), 1)])
    assert [mixed.classes[label] for label in labels(mixed)] == [key[:3] for key in mixed.keys]
    Mix([x, y], [2, 2]).save(tmp_path / "old.tiercache")
    assert len(tiercache.dataset(tmp_path / "old.tiercache")) == 4


def test_a_mask_of_the_wrong_length_says_so(store, prefix):
    put_named(store, prefix, ["a", "b", "c"])
    with pytest.raises(tiercache.ConfigError, match="mask has length 2, but the dataset has 3"):
        tiercache.dataset(prefix).select([True, False])
