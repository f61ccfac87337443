"""One of two gloo ranks. It runs every scenario under Accelerate or the `Trainer`, and writes down what it was given.

The ranks' global seeds differ, and drift further apart, as they do in a job with dropout.
"""

import json
import random
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)
from transformers import Trainer, TrainingArguments

import tiercache
from tiercache_adapters.torch import Loader, PrefetchSampler, Sampler

BATCH = 8


def collate(samples):
    return {"numbers": torch.tensor([int(sample["tokens"][0]) // 4 for sample in samples])}


def stock(data, sampler, **options):
    return DataLoader(data, BATCH, sampler=sampler, collate_fn=collate, **options)


def batched(data, batch_sampler):
    return DataLoader(data, batch_sampler=batch_sampler, collate_fn=collate)


def measured(loader):
    len(loader)
    return loader


def own_generator():
    return torch.Generator().manual_seed(dist.get_rank())


class Around(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:
            yield from ({"tokens": tokens} for tokens in batch["tokens"])


SAMPLERS = {
    "Sampler": lambda data: Sampler(data, BATCH),
    "Sampler of another batch size": lambda data: Sampler(data, 3),
    "Sampler with its rank": lambda data: Sampler(data, BATCH, rank=dist.get_rank(), world_size=2),
    "Sampler of the whole": lambda data: Sampler(data, 2 * BATCH, rank=0, world_size=1),
    "random": lambda data: PrefetchSampler(data, RandomSampler(data)),
    "own generator": lambda data: PrefetchSampler(data, RandomSampler(data, generator=own_generator())),
    "weighted": lambda data: PrefetchSampler(data, WeightedRandomSampler([1] * len(data), len(data), False)),
    "nested": lambda data: PrefetchSampler(data, Sampler(data, BATCH)),
}
LOADERS = {
    **{name: lambda data, make=make: stock(data, make(data)) for name, make in SAMPLERS.items()},
    "workers": lambda data: stock(data, Sampler(data, BATCH), num_workers=1, multiprocessing_context="fork"),
    "batches of Sampler": lambda data: batched(data, BatchSampler(Sampler(data, BATCH), BATCH, False)),
    "random batches": lambda data: batched(
        data, PrefetchSampler(data, BatchSampler(RandomSampler(data), BATCH, False))
    ),
    "measured whole": lambda data: measured(stock(data, Sampler(data, 2 * BATCH, rank=0, world_size=1))),
    "Loader": lambda data: Loader(data, BATCH, shuffle=True, collate=collate),
}
REFUSED = {
    "distributed": lambda data: stock(data, PrefetchSampler(data, DistributedSampler(data))),
    "own list": lambda data: stock(data, PrefetchSampler(data, random.sample(range(len(data)), len(data)))),
    "own seed": lambda data: stock(data, Sampler(data, BATCH, seed=dist.get_rank(), rank=0, world_size=1)),
    "measured": lambda data: measured(stock(data, Sampler(data, BATCH))),
    "around a Loader": lambda data: stock(Around(Loader(data, BATCH)), None),
}
CONFIGURATIONS = {
    "default": {},
    "split": {"split_batches": True},
    "seedable": {"use_seedable_sampler": True},
    "dispatched": {"dispatch_batches": True},
}


def numbers_of(loader):
    torch.rand(1 + dist.get_rank())
    return [number for batch in loader for number in batch["numbers"].tolist()]


def two_epochs(accelerator, loader):
    loader = accelerator.prepare(loader)
    return {"length": len(loader), "epochs": [numbers_of(loader), numbers_of(loader)]}


def refusal(accelerator, loader):
    try:
        return {"numbers": numbers_of(accelerator.prepare(loader))}
    except tiercache.TiercacheError as error:
        return {"error": str(error)}


def evaluated(accelerator, loader):
    batches = accelerator.prepare(loader)
    return [number for batch in batches for number in accelerator.gather_for_metrics(batch["numbers"]).tolist()]


def resumed(accelerator, loader):
    loader = accelerator.prepare(loader)
    loader.set_epoch(1)
    return numbers_of(skip_first_batches(loader, 2))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, numbers, **_):
        torch.rand(1 + dist.get_rank())
        self.seen += numbers.tolist()
        return {"loss": self.weight.sum()}


def trainer_with(name):
    class WithSampler(Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return SAMPLERS[name](self.train_dataset)

    class WithLoader(Trainer):
        def get_train_dataloader(self):
            return Loader(self.train_dataset, self.args.train_batch_size, shuffle=True, collate=collate)

    return WithLoader if name == "Loader" else WithSampler


def trained(name, data, folder, checkpoint=None):
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        num_train_epochs=2,
        save_steps=6,
        use_cpu=True,
        ddp_backend="gloo",
        remove_unused_columns=False,
        report_to=[],
        disable_tqdm=True,
    )
    trainer_with(name)(model := Model(), arguments, collate, data).train(checkpoint)
    return model.seen


def main(url, folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.manual_seed(rank)
    random.seed(rank)
    whole = tiercache.dataset(url, format="tokens", dtype="int32", seq_len=4)
    data, uneven, results = whole.select(range(64)), whole.select(range(53)), {}
    for configuration, options in CONFIGURATIONS.items():
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))
        results[configuration] = {name: two_epochs(accelerator, make(data)) for name, make in LOADERS.items()}
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=False))
    results["refused"] = {name: refusal(accelerator, make(data)) for name, make in REFUSED.items()}
    results["whole Loader"] = numbers_of(accelerator.prepare(stock(Around(Loader(data, 8, world_size=1)), None)))
    results["plain"] = numbers_of(stock(data, Sampler(data, BATCH)))
    results["resumed"] = {name: resumed(accelerator, LOADERS[name](data)) for name in ("Sampler", "random")}
    samplers = [Sampler(uneven, BATCH, shuffle=False), PrefetchSampler(uneven, SequentialSampler(uneven))]
    results["evaluated"] = [evaluated(accelerator, stock(uneven, sampler)) for sampler in samplers]
    results["Trainer"] = {}
    for name in ("Sampler", "random", "Loader"):
        seen = trained(name, data, folder / name)
        results["Trainer"][name] = [seen, trained(name, data, folder / "again", str(folder / name / "checkpoint-6"))]
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
