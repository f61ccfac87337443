"""A Lightning `Trainer` resumes from its own checkpoints."""

import itertools

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tiercache_adapters.torch import Loader, Sampler

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    counts_steps = False

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.evaluated = [], []

    def training_step(self, batch, _):
        self.seen.append(list(batch.get("short", batch)["__key__"]))
        return self.weight.sum()

    def validation_step(self, batch, _):
        self.evaluated += batch["__key__"]

    test_step = predict_step = validation_step

    def configure_optimizers(self):
        if self.counts_steps:
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer_with(saver=None, **options):
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=saver, enable_checkpointing=bool(saver), **options
    )


def fit(loader, saver=None, checkpoint=None, **options):
    trainer_with(saver, **options).fit(model := Model(), loader, ckpt_path=checkpoint)
    return model.seen


def stream(data, count):
    return [batch["__key__"] for batch in Loader(data, 16, shuffle=True, steps=count)]


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 6])
@pytest.mark.parametrize("every_n_train_steps", [None, 2], ids=["at epochs", "at steps"])
def test_a_resumed_fit_sees_the_rest(shards, tmp_path, steps, every_n_train_steps):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=every_n_train_steps)
    length = steps or 4
    seen = fit(Loader(shards, 16, shuffle=True, steps=steps), saver)
    assert seen == stream(shards, 3 * length)
    for step in (length, length + 2 if every_n_train_steps else 2 * length):
        loader = Loader(shards, 16, shuffle=True, steps=steps)
        assert fit(loader, checkpoint=tmp_path / f"step={step}.ckpt") == seen[step:], step


def test_sampler_works_with_workers_that_start_before_set_epoch(shards):
    sampler = Sampler(shards, 16)
    loader = DataLoader(shards, 16, sampler=sampler, num_workers=1, multiprocessing_context="fork")
    assert list(itertools.chain(*fit(loader))) == list(itertools.chain(*stream(shards, 12)))


@pytest.mark.slow
def test_a_stream_whose_epochs_are_cut_short_resumes_as_it_ran(shards, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1)
    seen = fit(Loader(shards, 16, shuffle=True, steps=5), saver, limit_train_batches=2)
    assert seen == [batch for at, batch in enumerate(stream(shards, 15)) if at % 5 < 2]
    assert (
        fit(Loader(shards, 16, shuffle=True, steps=5), None, tmp_path / "step=2.ckpt", limit_train_batches=2)
        == seen[2:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("steps", [None, 4])
def test_a_model_that_counts_its_steps_resumes_too(shards, tmp_path, monkeypatch, steps):
    monkeypatch.setattr(Model, "counts_steps", True)
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=2)
    seen = fit(Loader(shards, 16, shuffle=True, steps=steps), saver)
    for step in (2, 4, 6):
        assert fit(Loader(shards, 16, shuffle=True, steps=steps), None, tmp_path / f"step={step}.ckpt") == seen[step:]


@pytest.mark.slow
def test_the_shorter_of_two_loaders_resumes_where_its_cycle_was(shards, tmp_path):
    def loaders():
        return {"long": Loader(shards, 8), "short": Loader(shards.select(range(24)), 8, shuffle=True)}

    seen = fit(loaders(), ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=4))
    for step in (4, 12):
        assert fit(loaders(), None, tmp_path / f"step={step}.ckpt") == seen[step:]


def test_each_validation_has_every_sample_also_after_the_sanity_check(shards):
    trainer_with(val_check_interval=0.5).fit(model := Model(), Loader(shards, 16), Loader(shards, 16))
    assert model.evaluated == [*shards.keys[:32], *list(shards.keys) * 6]


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_the_other_stages_take_a_loader(shards, stage):
    loader, model = Loader(shards, 16), Model()
    for _ in range(2):
        getattr(trainer_with(), stage)(model, loader)
    assert model.evaluated == list(shards.keys) * 2
