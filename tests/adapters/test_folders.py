"""`ImageFolder` and `DatasetFolder` behave as torchvision's do. tests/vision compares them with torchvision itself."""

import copy
import io
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, UnidentifiedImageError
from torch.utils.data import DataLoader, RandomSampler

import tiercache
from tests.adapters import folders
from tests.adapters.folders import FILES, KEYS, LABELS, WithPaths, number_of, pairs
from tests.loader.helpers import eventually, fetched
from tiercache_adapters.torch import DatasetFolder, ImageFolder, Loader, PrefetchSampler, Sampler

ALL = list(enumerate(LABELS))


@pytest.fixture
def url(node, store, prefix):
    return folders.put(store, f"{prefix}train/")


@pytest.fixture(params=["store", "disk"])
def root(request, node, tmp_path):
    return request.getfixturevalue("url") if request.param == "store" else folders.write(tmp_path / "train")


def batched(data, **options):
    return [sample for batch in DataLoader(data, 4, collate_fn=list, **options) for sample in batch]


def test_the_attributes_and_the_order_are_torchvisions(root):
    data = ImageFolder(root, number_of)
    assert pairs(data) == batched(data) == list(data) == ALL
    assert (data.root, data.classes, data.class_to_idx["cat-2"]) == (root, ["cat", "cat-2", "dog"], 1)
    assert data.samples == [(f"{root}/{key}", label) for key, label in zip(KEYS, LABELS, strict=True)]
    assert data.imgs is data.samples
    assert data.targets == LABELS
    assert pairs(data) == ALL
    assert data[-1] == ImageFolder(url=root, transform=number_of)[np.int32(-1)] == (9, 2)


def _assign(data):
    data.samples = [(Path(path) if path[0] == "/" else path, 7) for path, _ in data.samples[:5:-2]]
    return [(9, 7), (7, 7)]


def _edit_in_place(data):
    del data.imgs[2:]
    data.samples[0] = (data.samples[0][0], 5)
    data.samples.append(data.samples[0])
    return [(0, 5), (1, 0), (0, 5)]


def _relabel_with_floats(data):
    data.samples[:] = [(path, float(label)) for path, label in data.samples]
    return [(number, float(label)) for number, label in ALL]


def _replace_functions(data):
    data.loader, data.transform, data.target_transform = os.path.getsize, str, str
    return [(str(len(FILES[key])), str(label)) for key, label in zip(KEYS, LABELS, strict=True)]


@pytest.mark.parametrize("edit", [_assign, _edit_in_place, _relabel_with_floats, _replace_functions])
def test_an_edit_takes_effect_also_in_copies_and_workers(root, edit):
    data = ImageFolder(root, number_of)
    expected = edit(data)
    for same in (data, copy.copy(data), copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        assert repr(pairs(same)) == repr(batched(same)) == repr(expected)
    with Loader(data, 4, collate=list) as loader:
        assert [sample for batch in loader for sample in batch] == expected
    if edit is _edit_in_place:
        assert batched(data, num_workers=1, multiprocessing_context="fork") == expected


def test_targets_and_imgs_are_plain_attributes(url):
    data = ImageFolder(url, number_of)
    data.targets[0], data.imgs = 9, []
    same = pickle.loads(pickle.dumps(data))
    assert (same.targets[:2], same.imgs, pairs(same)) == ([9, 0], [], ALL)


def test_a_shallow_copy_shares_the_list_and_a_deep_one_does_not(url):
    data = ImageFolder(url, number_of)
    shallow, deep, assigned = copy.copy(data), copy.deepcopy(data), copy.copy(data)
    assigned.samples = assigned.samples[:2]
    data.samples.pop()
    assert [len(each) for each in (data, shallow, deep, assigned)] == [9, 9, 10, 2]


def test_an_unedited_folder_pickles_no_paths(url):
    data = ImageFolder(url)
    size = len(pickle.dumps(data))
    assert len(data.samples) == len(data.targets) == 10
    assert len(pickle.dumps(data)) == size
    assert b"deep/1.png" not in pickle.dumps(data)


READERS = {
    "Sampler": lambda data: Sampler(data, 1),
    "PrefetchSampler": lambda data: PrefetchSampler(data, RandomSampler(data)),
    "Loader": lambda data: Loader(data, 1, collate=list),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after the reader was made"])
def test_prefetch_follows_an_edit(url, store, reader, is_late):
    data = ImageFolder(url)
    early = READERS[reader](data)
    data.samples = data.samples[::-3]
    items = iter(early if is_late else READERS[reader](data))
    next(items)
    eventually(lambda: len(fetched(store, url)) >= 4)
    assert len(list(items)) == 3
    assert sorted(fetched(store, url)) == sorted(path for path, _ in data.samples)


def test_samples_from_another_root_are_read_and_prefetched(url, store, prefix, tmp_path):
    data, other = ImageFolder(url, number_of), ImageFolder(folders.put(store, f"{prefix}more/"))
    data.samples = [data.samples[3], other.samples[8], (f"{folders.write(tmp_path)}/dog/é.png", 4)]
    sampler = Sampler(data, 1)
    next(iter(sampler))
    eventually(lambda: len(fetched(store, prefix)) == 2)
    assert batched(data) == [(3, 0), (8, 2), (9, 4)]


def _through_open(path):
    with open(path, "rb") as file:
        return Image.open(file).convert("RGB")


@pytest.mark.parametrize("loader", [Image.open, _through_open, lambda path: Image.open(str(Path(path).resolve()))])
def test_a_loader_gets_a_file_that_it_can_open(root, loader):
    data = ImageFolder(root, lambda image: np.asarray(image).shape[1] - 1, None, loader)
    assert pairs(data) == batched(data) == ALL
    assert data.loader == loader
    assert batched(WithPaths(root, loader=loader))[:2] == [(0, "1.png"), (1, "10.PNG")]


def test_a_copy_has_the_objects_name_and_url_and_is_deleted(url):
    path, _ = ImageFolder(url, loader=lambda path: path)[8]
    assert (Path(path).parts[-2:], path.url) == (("dog", "a b.png"), f"{url}/dog/a b.png")
    assert not Path(path).parent.parent.exists()


def test_a_subclass_has_its_own_samples_in_batches(root):
    assert batched(WithPaths(root))[5:7] == [(5, "1.png"), (6, "1.png")]


def test_dataset_folder_takes_any_files(node, store, prefix):
    for number, key in enumerate(["a/1.npy", "b/1.NPY", "b/2.txt"]):
        np.save(file := io.BytesIO(), number)
        store.put(prefix + key, file.getvalue())
    assert batched(DatasetFolder(prefix, np.load, ".npy", int)) == [(0, 0), (1, 1)]
    for options in ({}, {"extensions": (".npy",), "is_valid_file": bool}):
        with pytest.raises(ValueError, match="extensions and is_valid_file"):
            DatasetFolder(prefix, np.load, **options)


def _opens(path):
    try:
        with Image.open(path) as image:
            return image.width % 2
    except OSError:
        return False


@pytest.mark.parametrize(
    ("is_valid_file", "numbers"),
    [
        (lambda path: path.endswith(("/1.png", "b.png")), [0, 3, 4, 5, 6, 8]),
        (lambda path: os.path.getsize(path) > 20, range(10)),
        (_opens, [0, 2, 4, 6, 8]),
    ],
    ids=["by name", "by size", "by content"],
)
def test_is_valid_file_chooses_the_samples(root, is_valid_file, numbers):
    assert pairs(ImageFolder(root, number_of, is_valid_file=is_valid_file)) == [ALL[number] for number in numbers]


def test_images_of_other_kinds_are_not_left_out_silently(url, store, caplog):
    store.put(f"{url}/dog/1.GIF", b"a picture")
    assert len(ImageFolder(url)) == 10
    assert "dog/1.GIF" in caplog.text


def test_a_filter_by_name_fetches_nothing(url, store):
    assert len(ImageFolder(url, is_valid_file=lambda path: path.endswith(".png"))) == 9
    assert not fetched(store, url)


def test_an_empty_class_is_refused_or_keeps_its_number(root, store):
    if root.startswith("s3://"):
        store.put_many({f"{root}/bee/": b"", f"{root}/.ipynb_checkpoints/1.png": FILES["top.png"]})
    else:
        os.mkdir(f"{root}/bee")
    with pytest.raises(FileNotFoundError, match=r"classes bee .*allow_empty=True"):
        ImageFolder(root)
    assert ImageFolder(root, allow_empty=True).targets == [label + 1 for label in LABELS]


class Chosen(ImageFolder):
    def find_classes(self, directory):
        classes = super().find_classes(directory)[0][::-2]
        return classes, {name: 10 * number for number, name in enumerate(classes)}


class Scanned(ImageFolder):
    def find_classes(self, directory):
        classes = sorted((entry.name for entry in os.scandir(directory) if entry.name in ("cat", "dog")), reverse=True)
        return classes, {name: 10 * number for number, name in enumerate(classes)}


class EveryOther(ImageFolder):
    def make_dataset(self, directory, class_to_idx, **options):
        return super().make_dataset(directory, class_to_idx, **options)[::2]


@pytest.mark.parametrize("kind", [Chosen, Scanned])
def test_find_classes_can_be_overridden(root, kind):
    data = pickle.loads(pickle.dumps(kind(root, number_of)))
    assert data.classes == ["dog", "cat"]
    assert batched(data) == [*((number, 10) for number in range(6)), (8, 0), (9, 0)]


def test_make_dataset_can_be_overridden(root):
    data = pickle.loads(pickle.dumps(EveryOther(root, number_of)))
    assert (batched(data, sampler=Sampler(data, 4, shuffle=False)), data.targets) == (ALL[::2], LABELS[::2])


def test_splits_are_not_classes_but_one_class_may_be_a_train(node, store, prefix):
    store.put_many({f"{prefix}{key}/1.png": FILES["top.png"] for key in ("a/train/x", "a/val/x", "b/train", "b/car")})
    with pytest.raises(tiercache.DatasetError, match=r"splits train, val.*a/train"):
        ImageFolder(f"{prefix}a")
    assert ImageFolder(f"{prefix}b").classes == ["car", "train"]


def test_a_manifest_or_a_pattern_keeps_its_samples(url, tmp_path):
    tiercache.dataset(url, format="imagefolder").select([9, 0, 1]).save(tmp_path / "some.tiercache")
    data = ImageFolder(tmp_path / "some.tiercache", number_of)
    assert pairs(data) == [(9, 2), (6, 1), (7, 1)]
    data.samples.reverse()
    assert batched(data, sampler=Sampler(data, 4, shuffle=False)) == [(7, 1), (6, 1), (9, 2)]
    assert sorted(pairs(ImageFolder(f"{url}/cat*/", number_of))) == ALL[:8]


def test_a_folder_has_the_state_and_the_order_of_the_imagefolder_format(node, store, prefix):
    store.put_many({f"{prefix}{name}/{number}.png": FILES["top.png"] for name in "ab" for number in range(6)})
    ours, plain = (Sampler(data, 4) for data in (ImageFolder(prefix), tiercache.dataset(prefix, "imagefolder")))
    assert ours.state_dict().items() <= plain.state_dict().items()  # which also sums up its files
    ours.load_state_dict(plain.state_dict())
    assert list(ours) == list(plain)


def test_a_damaged_image_raises_pillows_error_too(node, store, prefix):
    store.put(f"{prefix}a/bad.jpg", b"not an image")
    with pytest.raises(UnidentifiedImageError, match=r"a/bad\.jpg"):
        ImageFolder(prefix)[0]


def test_the_loader_has_what_a_ddp_script_uses(url):
    data = ImageFolder(url, number_of)
    loader = Loader(data, 2, shuffle=True, rank=1, world_size=3)
    assert (loader.batch_size, loader.drop_last, loader.dataset, len(loader.sampler)) == (2, False, data, 4)
    assert len(Loader(data, 4, steps=4).sampler) == 14
    loader.sampler.set_epoch(3)
    assert loader.state_dict()["epoch"] == 3
