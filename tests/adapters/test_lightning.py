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
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []

    def training_step(self, batch, _):
        self.seen.append(list(batch["__key__"]))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, saver=None, checkpoint=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=saver, enable_checkpointing=bool(saver), **quiet
    )
    trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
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
