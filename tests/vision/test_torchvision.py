"""`ImageFolder`, `DatasetFolder` and `Loader` beside torchvision's own classes, over the same files."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, Subset
from torchvision import datasets, transforms

import tiercache_adapters.torch as ours
from tests.adapters import folders

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|pin_memory|worker processes)")


@pytest.fixture
def local(tmp_path):
    return folders.write(tmp_path / "train")


@pytest.fixture(params=["store", "disk"])
def root(request, node, store, prefix, local):
    return folders.put(store, f"{prefix}train/") if request.param == "store" else local


def facts(data):
    def relative(samples):
        return [(path.removeprefix(os.path.join(data.root, "")), label) for path, label in samples]

    batches = DataLoader(data, 4, collate_fn=list)
    samples = [(np.asarray(sample).tolist(), label) for batch in batches for sample, label in batch]
    lists = relative(data.samples), relative(getattr(data, "imgs", [])), data.targets
    return data.classes, data.class_to_idx, data.extensions, *lists, samples


def _filter(data):
    data.samples = [(path, 1 - label) for path, label in data.samples if label < 2]


def _edit_in_place(data):
    data.imgs.reverse()
    data.samples[1] = (data.samples[4][0], 8)


def _edit_targets(data):
    data.targets[2] = 5


def _assign_the_rest(data):
    data.imgs, data.targets, data.loader, data.transform = data.imgs[:1], [4], os.path.getsize, float


@pytest.mark.parametrize("edit", [len, _filter, _edit_in_place, _edit_targets, _assign_the_rest])
def test_edits_and_copies(root, local, edit):
    for copied in (lambda data: data, copy.copy, copy.deepcopy, lambda data: pickle.loads(pickle.dumps(data))):
        results = []
        for data in (ours.ImageFolder(root), datasets.ImageFolder(local)):
            earlier = copied(data)
            edit(data)
            results.append([facts(earlier), facts(copied(data))])
        assert results[0] == results[1]


@pytest.mark.parametrize(
    "loader", [datasets.folder.default_loader, torchvision.io.read_image, torchvision.io.decode_image, Image.open]
)
def test_loaders_and_positional_arguments(root, local, loader):
    arguments = np.asarray, float, loader, lambda path: path.endswith("1.png"), True
    assert facts(ours.ImageFolder(root, *arguments)) == facts(datasets.ImageFolder(local, *arguments))


def test_dataset_folder(root, local):
    arguments = lambda path: np.fromfile(path, np.uint8), (".txt", ".png"), np.flip, str
    assert facts(ours.DatasetFolder(root, *arguments)) == facts(datasets.DatasetFolder(local, *arguments))


def test_overrides(root, local):
    class Overrides:
        def find_classes(self, directory):
            return ["dog", "cat/in"], {"dog": 3, "cat/in": 1}

        def make_dataset(self, directory, class_to_idx, **options):
            return super().make_dataset(directory, class_to_idx, **options)[::-1]

        def __getitem__(self, index):
            return self.loader(self.samples[index][0]).convert("L"), index

    our_kind, their_kind = (type("Kind", (Overrides, base), {}) for base in (ours.ImageFolder, datasets.ImageFolder))
    assert facts(our_kind(root)) == facts(their_kind(local))


def test_a_relative_path_gives_the_very_same_samples(node, local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root in ("train", "./train/", tmp_path / "train"):
        data, theirs = ours.ImageFolder(root), datasets.ImageFolder(root)
        assert (data.root, data.samples) == (theirs.root, theirs.samples)
        assert facts(data) == facts(theirs)


def test_errors_have_the_same_types(node, local):
    os.mkdir(f"{local}/empty")
    for kind in (ours.ImageFolder, datasets.ImageFolder):
        for root in (local, f"{local}/dog", f"{local}/absent"):
            with pytest.raises(FileNotFoundError):
                kind(root)


def imagenet_datasets(kind, root):
    """The two datasets of PyTorch's ImageNet example."""
    normalize = transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    training = [transforms.RandomResizedCrop(16), transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalize]
    validation = [transforms.Resize(20), transforms.CenterCrop(16), transforms.ToTensor(), normalize]
    return kind(root, transforms.Compose(training)), kind(root, transforms.Compose(validation))


def listed(loader):
    return [(images.tolist(), target.tolist()) for images, target in loader]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_imagenet_example_gets_the_same_tensors(root, local, workers):
    def run(kind, root, wrap):
        torch.manual_seed(0)
        train, val = imagenet_datasets(kind, root)
        train = ConcatDataset([train, Subset(train, [1, 7])])
        options = {"batch_size": 2, "num_workers": workers, "pin_memory": True}
        train_sampler = wrap(train, DistributedSampler(train, 3, 1))
        val_sampler = wrap(val, DistributedSampler(val, 3, 1, shuffle=False, drop_last=True))
        train_loader = DataLoader(train, sampler=train_sampler, **options)
        val_loader = DataLoader(val, sampler=val_sampler, **options)
        train_sampler.set_epoch(1)
        rest = Subset(val_loader.dataset, range(len(val_loader.sampler) * 3, len(val_loader.dataset)))
        return listed(train_loader), listed(val_loader), listed(DataLoader(rest, **options))

    theirs = run(datasets.ImageFolder, local, lambda _, sampler: sampler)
    assert run(ours.ImageFolder, root, lambda _, sampler: sampler) == theirs
    assert run(ours.ImageFolder, root, ours.PrefetchSampler) == theirs


def test_the_examples_validation_counts_each_sample_once_with_our_loader(root, local):
    _, val = imagenet_datasets(ours.ImageFolder, root)
    loaders = [ours.Loader(val, 1, drop_last=True, rank=rank, world_size=3) for rank in range(3)]
    seen = [batch for step in zip(*map(listed, loaders), strict=True) for batch in step]
    loader = loaders[0]
    rest = Subset(loader.dataset, range(len(loader.sampler) * 3, len(loader.dataset)))
    seen += listed(ours.Loader(rest, loader.batch_size))
    assert seen == listed(DataLoader(imagenet_datasets(datasets.ImageFolder, local)[1]))
