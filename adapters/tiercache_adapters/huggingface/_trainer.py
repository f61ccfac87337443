"""transformers' `Trainer`, with the loader's position in its checkpoints and its report in its logs."""

import copy
import json
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from tiercache._loader.schedule import Schedule
from tiercache.errors import ConfigError, StateError
from tiercache_adapters.huggingface._inputs import Collation, EvaluationLoader, TrainingLoader, without_own_fields
from tiercache_adapters.torch import Loader
from tiercache_adapters.torch._accelerate import Pass
from tiercache_adapters.torch._ranks import group

log = logging.getLogger("tiercache")

STATE_NAME = "tiercache_state.json"
_SHUFFLES = {"random": True, "sequential": False}
_OF_TRAINING = ("batch_size", "shuffle", "seed", "drop_last", "weights", "buckets")
_SET_ELSEWHERE = {"steps": "max_steps", "collate": "data_collator"}
_PRIVATE_HOOKS = ("_init_training_state", "_load_rng_state", "_prepare_inputs", "_save_checkpoint")


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """transformers' `Trainer`, which reads its datasets through tiercache's loader. It needs the `huggingface` extra.

    It prefetches, resumes exactly in any epoch, logs the loader's report, and evaluates each sample once.

    Args:
        args, kwargs: The arguments of `transformers.Trainer`.
        loader_options: Keywords for `tiercache_adapters.torch.Loader`, such as `decode`, `transform` or `on_error`.
        eval_loader_options: The same for evaluation. By default they are those that do not decide the order.
    """

    def __init__(
        self,
        *args: Any,
        loader_options: Mapping[str, Any] | None = None,
        eval_loader_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if gone := [name for name in _PRIVATE_HOOKS if not hasattr(transformers.Trainer, name)]:
            raise ConfigError(
                f"the Trainer of transformers {transformers.__version__} has no {gone[0]}, which tiercache needs: "
                "pip install 'tiercache[huggingface]' for a version that has"
            )
        self._options = dict(loader_options or {})
        inherited = {name: value for name, value in self._options.items() if name not in _OF_TRAINING}
        self._eval_options = inherited if eval_loader_options is None else dict(eval_loader_options)
        for name in _SET_ELSEWHERE.keys() & {*self._options, *self._eval_options}:
            raise ConfigError(f"a Trainer's loader takes no {name}: give the Trainer {_SET_ELSEWHERE[name]}")
        self._loader: Loader | None = None
        self._checkpoint: Path | None = None
        self._is_strict = True
        self._resumed_at: tuple[int, int] | None = None
        self._before_step: tuple[int, Schedule] | None = None
        self._has_restored_rng = False
        super().__init__(*args, **kwargs)

    # Loaders

    def _loader_for(self, kind: type[TrainingLoader], data: Any, batch_size: int, options: dict[str, Any]) -> Loader:
        if not isinstance(data, Loader):
            if self.get_sp_size() > 1:
                raise ConfigError("this Trainer does not support DeepSpeed's sequence parallelism: use transformers'")
            peers, args = self.get_tp_size() * self.get_cp_size(), self.args
            ranks = {"rank": args.process_index // peers, "world_size": args.world_size // peers}
            batch_size //= ranks["world_size"] if self.accelerator.split_batches else 1
            # A loader that finds its rank by itself also learns which ranks share its node, and compares settings.
            is_found = peers == 1 and group() == (args.process_index, args.world_size)
            self._set_signature_columns_if_needed()
            columns = self._signature_columns if args.remove_unused_columns else None
            collation = Collation(self.data_collator, columns, args.dataloader_num_workers > 0)
            options = {"batch_size": batch_size} | ({} if is_found else ranks) | options
            data = kind(data, collation, peers, args.device, options)
        loader: Loader = self.accelerator.prepare_data_loader(data)
        return loader

    def get_train_dataloader(self) -> Any:
        args = self.args
        if not _is_for_the_loader(self.train_dataset):
            return super().get_train_dataloader()
        if args.train_sampling_strategy not in _SHUFFLES:
            raise ConfigError(
                f"train_sampling_strategy={args.train_sampling_strategy!r} would read every sample for its length: "
                'pack the text with tiercache.sequences, or pass loader_options={"buckets": ...}'
            )
        options = {
            "shuffle": _SHUFFLES[args.train_sampling_strategy],
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "drop_last": args.dataloader_drop_last,
        }
        return self._loader_for(TrainingLoader, self.train_dataset, self._train_batch_size, options | self._options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        data = self.eval_dataset[data] if isinstance(data, str) else data
        return self.get_test_dataloader(data) if _is_for_the_loader(data) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not _is_for_the_loader(test_dataset):
            return super().get_test_dataloader(test_dataset)
        return self._loader_for(EvaluationLoader, test_dataset, self.args.eval_batch_size, self._eval_options)

    def _prepare_inputs(self, inputs: Any) -> Any:
        return super()._prepare_inputs(without_own_fields(inputs))

    # Training and resuming

    def train(self, resume_from_checkpoint: Any = None, *args: Any, strict: bool = True, **kwargs: Any) -> Any:
        """Train as transformers does. A checkpoint holds the loader's position, from which training goes on.

        With `strict=False` the mix, the dataset's shards or the global batch may differ from the checkpoint's.
        """
        path = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._checkpoint, self._is_strict = Path(path) if path else None, strict
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._loader is not None:
                self._loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Restore the loader, and count the epochs and steps that are left from its position."""
        if self._loader is not None:
            self._loader.close()
        self._loader = loader = dataloader if isinstance(dataloader, Loader) else None
        self._resumed_at, self._before_step, self._has_restored_rng = None, None, False
        saved = None if loader is None or args.ignore_data_skip else self._restore(loader)
        epochs, updates, *counts, steps, max_steps = super().set_initial_training_values(args, dataloader)
        if loader is not None and saved is not None and (schedule := loader.settled_schedule()).limit is None:
            epoch, step = (schedule.epoch, schedule.step) if schedule.has_next else (schedule.epoch + 1, 0)
            accumulation = args.gradient_accumulation_steps
            self._resumed_at = epoch, step - step % accumulation
            # Steps that the Trainer has counted beyond those that this loader's position stands for.
            ahead = saved - (epoch + 1) * updates + math.ceil((steps - step) / accumulation)
            if args.max_steps > 0:
                epochs = math.ceil((max_steps - ahead) / updates)
            else:
                max_steps += ahead
        return epochs, updates, *counts, steps, max_steps

    def _restore(self, loader: Loader) -> int | None:
        """Load the checkpoint's position into the loader, and return the Trainer's step, if there is a position."""
        if self._checkpoint is None:
            return None
        if not (path := self._checkpoint / STATE_NAME).exists():
            log.warning(
                "tiercache: %s has no %s, so the loader's position is worked out from the step. "
                "If another loader made that checkpoint, the rest of the epoch repeats and misses samples",
                *(self._checkpoint, STATE_NAME),
            )
            return None
        try:
            saved = json.loads(path.read_bytes())
            state, step = saved["loader"], int(saved["global_step"])
        except (ValueError, TypeError, KeyError) as error:
            raise StateError(f"{path} is damaged ({error!r}): use an earlier checkpoint") from None
        try:
            loader.load_state_dict(state, strict=self._is_strict)
        except StateError as error:
            where = " In a Trainer, strict is an argument of train()." * ("strict=False" in str(error))
            raise StateError(f"cannot resume from {self._checkpoint}: {error}.{where}") from None
        return step

    def _init_training_state(self, *args: Any, **kwargs: Any) -> Any:
        counted = super()._init_training_state(*args, **kwargs)
        return self._resumed_at or counted

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if dataloader is self._loader:
            # The collator may draw random numbers, and transformers restores the generators only after it has run.
            self._load_rng_state(str(self._checkpoint))
            self._has_restored_rng = True
        return dataloader if self._resumed_at else super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._has_restored_rng:
            super()._load_rng_state(checkpoint)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        if self._loader is not None:
            self._before_step = self.state.global_step, copy.copy(self._loader.settled_schedule())
        return super().get_batch_samples(epoch_iterator, *args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """The position is written first, so that a checkpoint which transformers has finished has it."""
        if self._loader is not None and self.args.should_save:
            step, state = self.state.global_step, self._loader.state_dict()
            if self._before_step and self._before_step[0] == step:  # saved on a signal, before the optimizer's step
                state = self._before_step[1].state_dict()
            folder = Path(self._get_output_dir(trial=trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_NAME).write_text(json.dumps({"global_step": step, "loader": state}))
        super()._save_checkpoint(model, trial)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._loader is not None and ("loss" in logs or "train_loss" in logs):
            logs.update({f"tiercache/{name}": value for name, value in self._loader.report().items()})
        super().log(logs, *args, **kwargs)

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = self._gathered
        with dataloader:
            return super().evaluation_loop(dataloader, *args, **kwargs)

    def _gathered(self, data: Any) -> Any:
        """Gather the outputs for a batch, of which each rank may have left out another number of rows."""
        active = self.accelerator.gradient_state.active_dataloader

        if isinstance(active, Pass) and getattr(data, "shape", ()) == (self.args.eval_batch_size,):
            data = data[: active.batch_size]  # with split_batches, the loss is repeated for all ranks' rows

        def padded(rows: torch.Tensor) -> torch.Tensor:
            if rows.shape[:1] != (max(1, active.valid.sum()),):
                return rows
            return torch.cat([rows, rows.new_zeros(len(active.valid) - len(rows), *rows.shape[1:])])

        data = recursively_apply(padded, data) if isinstance(active, Pass) and not active.valid.all() else data
        return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Where the loss is a mean over all ranks' tokens, a rank that has only padding adds none."""
        active = self.accelerator.gradient_state.active_dataloader
        if not (isinstance(active, Pass) and self.args.average_tokens_across_devices and self.args.world_size > 1):
            return super().prediction_step(model, inputs, *args, **kwargs)
        self.args.average_tokens_across_devices = False
        try:
            tokens = self._get_num_items_in_batch([inputs], self.args.device)
            loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices = True
        if loss is not None and tokens is not None:
            tokens = tokens.float() * bool(active.valid.any())
            sums = self.accelerator.reduce(torch.stack([torch.where(tokens > 0, loss * tokens, 0), tokens]))
            loss = sums[0] / sums[1]
        return loss, *outputs


def _is_for_the_loader(data: Any) -> bool:
    """Streams and Hugging Face's own datasets keep the stock `DataLoader`."""
    is_theirs = isinstance(data, IterableDataset) or type(data).__module__.startswith("datasets.")
    return isinstance(data, Loader) or (not is_theirs and hasattr(data, "__len__") and hasattr(data, "__getitem__"))
