"""What Accelerate needs of a data loader: preparing it, skipping batches, and knowing a pass's end and padding.

Accelerate accepts only a `DataLoader`, and offers no hook for others. A real subclass would make Lightning rebuild
the loader. So the loader shows a `DataLoader`'s class and attributes only while Accelerate is the one that asks.
"""

import functools
import itertools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from tiercache._base.extras import require
from tiercache._base.ranges import Flags
from tiercache._loader.loader import BaseLoader
from tiercache.errors import ConfigError, StateError
from tiercache_adapters.torch import _lightning
from tiercache_adapters.torch._tensors import Tensors

if TYPE_CHECKING:
    from tiercache._loader.deliveries import Delivery
    from tiercache._loader.read_ahead import ReadAhead


class NotADataLoaderError(ConfigError, AttributeError):
    """A `Loader` lacks this part of a `DataLoader`. It is an AttributeError too, so that `hasattr` works."""


def _asker(module: str, function: str | None = None) -> dict[str, Any] | None:
    """Return the variables of the code that reads a property, if that is this function of Accelerate's."""
    frame = sys._getframe(2)
    is_it = frame.f_globals.get("__name__") == f"accelerate.{module}" and function in (None, frame.f_code.co_name)
    return frame.f_locals if is_it else None


@dataclass(eq=False)
class Pass:
    """An iteration, as Accelerate's `GradientState` sees it. `valid` flags the rows of the latest batch."""

    batch_size: int
    peers: int
    valid: Flags
    end_of_dataloader: bool = False
    remainder: int = 0  # Accelerate would cut padding off the end, but ours may lie in any rank's part


def _gather_for_metrics(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gather as Accelerate does, and leave out the rows whose `__valid__` is false."""
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    if not isinstance(active := accelerator.gradient_state.active_dataloader, Pass):
        return gathered
    ranks, utils = accelerator.num_processes, require("accelerate.utils", "huggingface")
    own = torch.tensor(active.valid & (accelerator.process_index % active.peers == 0), dtype=torch.uint8)
    valid = accelerator.gather(own.to(accelerator.device)).view(ranks, -1).cpu().bool()

    def kept(rows: Any) -> Any:
        each, rest = divmod(len(rows) if getattr(rows, "ndim", 1) else 0, ranks)
        if rest or each not in (len(own), active.batch_size):  # scripts repeat a loss `batch_size` times
            return rows
        if (mask := torch.nn.functional.pad(valid, (0, each - len(own))).flatten()).all():
            return rows
        return rows[mask] if isinstance(rows, torch.Tensor | np.ndarray) else list(itertools.compress(rows, mask))

    try:
        utils.recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    is_rows = use_gather_object and isinstance(gathered, list | tuple | np.ndarray | torch.Tensor)
    return kept(gathered) if is_rows else utils.recursively_apply(kept, gathered)


class _Rest:
    """The batch sampler and `collate_fn` of the `DataLoader` that `skip_first_batches` makes.

    That drops the first `skipped` lists of indices. Each later one is empty, and stands for a batch of the loader.
    """

    def __init__(self, loader: "Accelerated", skipped: int) -> None:
        self._loader, self._skipped = loader, skipped
        self._ready: list[Any] = []

    def __len__(self) -> int:
        return len(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        schedule = self._loader.present_schedule()
        if schedule.limit is None and schedule.has_delivered and schedule.has_next:  # the loop was left midway
            schedule.set_epoch(schedule.epoch)
        if schedule.limit is None and schedule.is_placed and self._skipped >= len(schedule):
            schedule.set_epoch(schedule.epoch)  # a state from an epoch's end has skipped that epoch, and not the next
        schedule.begin_pass()
        # A restored state has passed these batches already.
        done = schedule.step if schedule.limit is None else schedule.steps_done
        schedule.skip(max(0, min(self._skipped, len(schedule)) - done))
        yield from itertools.repeat([], self._skipped)
        for batch in self._loader if schedule.has_next else ():
            self._ready.append(batch)
            yield []

    def collate(self, _: object) -> Any:
        return self._ready.pop()


class Accelerated(BaseLoader):
    """The side of the torch loader that Accelerate sees."""

    use_stateful_dataloader = True  # so that `save_state` and `load_state` take its state
    prefetch_factor = None  # which `skip_first_batches` copies, and would otherwise take for 2
    _peers = 0
    """How many processes get each batch, once it is prepared."""
    _valid: Flags
    _rest: _Rest | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self) if _asker("accelerator") is None else DataLoader

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this first. If it is true, it registers the loader for checkpoints, and returns it."""
        if (asker := _asker("accelerator", "prepare_data_loader")) is not None:
            accelerator, placement = asker["self"], asker["device_placement"]
            self._prepare(accelerator, accelerator.device_placement if placement is None else placement)
        return bool(self._peers)

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    def _peers_under(self, accelerator: Any) -> int:
        config = getattr(accelerator, "parallelism_config", None)
        return int(config.tp_size * config.cp_size) if config else 1

    def _prepare(self, accelerator: Any, places_batches: bool) -> None:
        peers, processes = self._peers_under(accelerator), accelerator.num_processes
        world_size = self.settled_schedule().order.ranks.world_size
        if peers > 1 and world_size != processes // peers:
            raise ConfigError(
                f"with this parallelism, each {peers} processes need the same batches: give the Loader "
                f"rank=accelerator.process_index // {peers}, world_size={processes // peers}"
            )
        if world_size == 1 < processes // peers:
            raise ConfigError(
                f"this Loader has world_size=1, and prepare does not divide it, so all {processes} processes would "
                "get the same samples: leave out its rank and world_size, or do not prepare it"
            )
        self._peers = peers
        accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)
        tensors = self._pipeline.framework
        assert isinstance(tensors, Tensors)
        if places_batches and (placed := tensors.with_default_device(accelerator.device)) is not tensors:
            self.close()
            self._pipeline = replace(self._pipeline, framework=placed)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Resume from a `state` that `state_dict` returned, on any number of ranks with the same global batch size.

        `strict=False` also accepts another global batch, added shards, and a mix's new weights and sources. Every
        source goes on where it was, and nothing in its pass is repeated or lost. `accelerator.load_state` takes it too.
        """
        if (asker := _asker("checkpointing", "load_accelerator_state")) is None:
            super().load_state_dict(state, strict)
            return
        facts = self.settled_schedule().facts()
        # Accelerate saves evaluation loaders too. Between unshuffled epochs, any batch size is the same run.
        is_between = not facts["shuffle"] and state.get("position") in (0, facts["samples"])
        is_unchanged = is_between and state.get("dataset") == facts["dataset"]
        try:
            super().load_state_dict(state, asker["load_model_func_kwargs"].get("strict", True) and not is_unchanged)
        except StateError as error:
            where = " Under Accelerate, strict is an argument of load_state()." * ("strict=False" in str(error))
            raise StateError(f"cannot resume from {asker['input_dir']}: {error}.{where}") from None

    def _accept(self, read_ahead: "ReadAhead", delivery: "Delivery", asked_at: float) -> Any:
        batch = super()._accept(read_ahead, delivery, asked_at)
        assert delivery.valid is not None
        self._valid = delivery.valid
        return batch

    def _watched(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, and keep Accelerate's `GradientState` told of each."""
        state = require("accelerate.state", "huggingface").GradientState()
        active = Pass(self._schedule.order.batch_size, self._peers, np.ones(0, bool))
        state._add_dataloader(active)
        try:
            for batch in batches:
                active.valid, active.end_of_dataloader = self._valid, not self._schedule.has_next
                yield batch
        finally:
            state._remove_dataloader(active)

    @property
    def batch_sampler(self) -> Any:
        """Only `skip_first_batches` gets one, and then takes the `collate_fn` that goes with it.

        Lightning reads it before it evaluates, and takes None for a loader that batches by itself.
        """
        if _lightning.is_caller(sys._getframe(1)):
            return None
        if (asker := _asker("data_loader", "skip_first_batches")) is None:
            raise NotADataLoaderError(
                "a Loader has no batch_sampler, since it divides the samples among ranks by itself: "
                "iterate it as it is. To pass over batches, write loader.set_epoch(epoch); loader.skip(batches)"
            )
        self._rest = _Rest(self, asker["num_batches"])
        return self._rest

    @property
    def collate_fn(self) -> Any:
        rest, self._rest = self._rest, None
        if rest is None:
            raise NotADataLoaderError("a Loader has no collate_fn: pass collate= when you make it")
        return rest.collate

    @property
    def generator(self) -> torch.Generator:
        """A `DataLoader` would otherwise draw from the global generator, and so change a resumed run's dropout."""
        return torch.Generator()
