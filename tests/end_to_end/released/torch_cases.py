"""Samplers over the torch adapter's datasets, as both releases make them.

Run with 0.1.0 on the import path, it wrote `0.1.0/torch.json` and `0.1.0/prefetch-sampler.pt`. Never write them again.
"""

import itertools
import json
import os
import tempfile
import zipfile
from pathlib import Path

import torch
from torch.utils.data import ConcatDataset, RandomSampler, Subset

import tiercache
from benchmarks.node import Node
from benchmarks.store import Store
from tests.end_to_end.released import cases
from tiercache_adapters.torch import ImageFolder, PrefetchSampler, Sampler


class Wrapper:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        return self.data[index]


def put_objects(store):
    """`images/` has the classes `cat` and `cat-2`, which keys and torchvision sort differently. `plain/` has not."""
    cases.put_objects(store)
    with zipfile.ZipFile(cases.FOLDER / "objects.zip") as archive:
        names = [name for name in archive.namelist() if name.startswith(("images/cat/", "images/dog/"))]
        store.put_many({cases.PREFIX + name.replace("images", "plain"): archive.read(name) for name in names})
    store.put(f"{cases.PREFIX}plain/cat/notes.txt", b"no image")


def _folder(name):
    return ImageFolder(f"{cases.PREFIX}{name}/", lambda image: image.tobytes()[:6].hex())


WRAPS = {
    "itself": lambda data: data,
    "Subset": lambda data: Subset(data, range(1, 18, 2)),
    "ConcatDataset": lambda data: Subset(ConcatDataset([data, cases.opened("webdataset")]), range(2, 40)),
    "wrapper": Wrapper,
}


def dataset(folder, wrap):
    return WRAPS[wrap](_folder(folder))


def two_passes(data, sampler):
    samples = [data[index] for _ in range(2) for index in sampler]
    return [sample["__key__"] if isinstance(sample, dict) else list(sample) for sample in samples]


def prefetch_sampler(data):
    return PrefetchSampler(data, RandomSampler(data, generator=torch.Generator().manual_seed(1)))


def main(scratch):
    assert tiercache.__version__ == "0.1.0"
    facts = {}
    with Store() as store, Node(scratch / "node") as node:
        os.environ.update(store.environment() | node.environment())
        put_objects(store)
        for folder, wrap in itertools.product(("plain", "images"), WRAPS):
            data = dataset(folder, wrap)
            list(itertools.islice(sampler := Sampler(data, 4), 4))
            (resumed := Sampler(data, 4)).load_state_dict(state := sampler.state_dict())
            facts[f"{folder} {wrap}"] = {"state": state, "rest": two_passes(data, resumed)}
        data = dataset("plain", "itself")
        list(itertools.islice(sampler := prefetch_sampler(data), 4))
        torch.save(state := sampler.state_dict(), cases.FOLDER / "prefetch-sampler.pt")
        (resumed := prefetch_sampler(data)).load_state_dict(state)
        facts["PrefetchSampler"] = two_passes(data, resumed)
    (cases.FOLDER / "torch.json").write_text(json.dumps(facts) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
