"""One of two gloo ranks. It runs a prepared `Loader` and our `Trainer`, and writes down what they were given."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator, skip_first_batches

from tests.frameworks.huggingface_jobs import classified, evaluated, numbered, trained
from tiercache_adapters.torch import Loader

SIZES = (1, 16, 17, 21, 23)


def numbers_of(loader):
    return [batch["number"].tolist() for batch in loader]


def resumed(data, folder, saved_after, skips=False, **options):
    """Return three passes of an unbroken loop, and the rest of those from a checkpoint after so many batches."""
    accelerator, unbroken = Accelerator(cpu=True), []
    loader = accelerator.prepare(Loader(data, 4, shuffle=True, **options))
    for _ in range(3):
        for batch in loader:
            unbroken.append(batch["number"].tolist())
            if len(unbroken) == saved_after:
                accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator, rest = Accelerator(cpu=True), []
    loader = accelerator.prepare(Loader(data, 4, shuffle=True, **options))
    accelerator.load_state(folder)
    first_pass, done = divmod(saved_after, len(loader))
    for number in range(first_pass, 3):
        rest += numbers_of(accelerator.skip_first_batches(loader, done) if skips and number == first_pass else loader)
    return [unbroken[saved_after:], rest]


def skipped(accelerator, data):
    loader = accelerator.prepare(Loader(data, 4, shuffle=True))
    epochs = [numbers_of(loader) for _ in range(3)]
    loader.set_epoch(1)
    before, rest = torch.get_rng_state(), skip_first_batches(loader, 2)
    seen = [(batch["number"].tolist(), loader.state_dict()["position"]) for batch in rest]
    facts = {"length": len(rest), "keeps_rng": torch.equal(before, torch.get_rng_state())}
    return {"epochs": epochs, "seen": seen, "next": numbers_of(loader), **facts}


def as_tuple(samples):
    return torch.tensor([sample["number"] for sample in samples]), [f"n{sample['number']}" for sample in samples]


def failing_at_5(sample):
    if sample["number"] == 5:
        raise ValueError("bad")
    return sample


def gathered(accelerator, data, **options):
    found = {"tensors": [], "objects": [], "repeated": 0}
    for numbers, names in accelerator.prepare(Loader(data, 4, collate=as_tuple, **options)):
        found["tensors"] += accelerator.gather_for_metrics({"pair": (numbers, -numbers)})["pair"][0].tolist()
        found["objects"] += accelerator.gather_for_metrics(names)
        found["repeated"] += len(accelerator.gather_for_metrics(torch.ones(()).repeat(4)))
    return found


def accumulated(data):
    accelerator, syncs = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    model, optimizer, loader, other = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 1), Loader(data, 4), Loader(data, 64)
    )
    for epoch in range(2):
        for batch in skip_first_batches(loader, 2) if epoch else loader:
            with accelerator.accumulate(model):
                accelerator.backward(-model(batch["__valid__"].float()[:, None]).sum())
                optimizer.step()
                optimizer.zero_grad()
            syncs.append(accelerator.sync_gradients)
            next(iter(other))  # an evaluation that is left early
    return {"syncs": syncs, "weight": model.module.weight.item(), "is_in": accelerator.gradient_state.in_dataloader}


def main(url, folder, rank):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    data, accelerator = numbered(url, 37), Accelerator(cpu=True)
    results = {
        "resumed": {
            f"{after} {skips} {steps}": resumed(
                data, folder / f"state-{after}{skips}{steps}", after, skips, steps=steps
            )
            for after, steps in ((2, None), (5, None), (8, None), (9, 7))
            for skips in (False, True)
        },
        "skipped": skipped(accelerator, data),
        "gathered": {size: gathered(accelerator, numbered(url, size)) for size in SIZES},
        "shuffled": gathered(accelerator, data, shuffle=True, transform=failing_at_5, on_error="skip"),
        "accumulated": accumulated(data),
        "trained": trained(data, folder / "run"),
    }
    dist.barrier()
    results["from"] = {step: trained(data, folder / "again", folder / f"run/checkpoint-{step}") for step in (2, 3, 7)}
    results["evaluated"] = {size: evaluated(numbered(url, size), folder) for size in SIZES}
    results["classified"] = {size: classified(numbered(url, size), folder) for size in SIZES}
    results["split"] = classified(numbered(url, 17), folder, accelerator_config={"split_batches": True})["loss"]
    (folder / f"{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
