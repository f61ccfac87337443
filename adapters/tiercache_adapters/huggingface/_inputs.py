"""A loader whose batches are a model's keyword arguments, made by a `Trainer`'s data collator."""

import itertools
import threading
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from transformers import DataCollatorWithPadding, default_data_collator

from tiercache_adapters.torch import Loader

_IGNORED = -100
_OWN_FIELDS = ("__key__", "__source__", "__index__", "__valid__")
# Fast tokenizers fail when two threads set their padding at once.
_collating = threading.Lock()


def without_own_fields(value: Any) -> Any:
    if isinstance(value, Mapping) and any(name in value for name in _OWN_FIELDS):
        return {name: item for name, item in value.items() if name not in _OWN_FIELDS}
    return value


@dataclass
class _Samples:
    """Holds samples where the loader does not look for tensors to move."""

    samples: list[Any]


@dataclass
class Collation:
    """Calls a data collator on the `columns` that the model takes, or on all of them with None.

    A collator may draw from torch's global generator, so it runs in the loader's threads only with `runs_ahead`.
    """

    collator: Callable[[list[Any]], Any]
    columns: list[str] | None
    runs_ahead: bool

    def __call__(self, samples: list[Any]) -> dict[str, Any]:
        samples = list(map(self._narrowed, samples))
        is_pure = self._collator_for(samples) is default_data_collator
        return {"samples": _Samples(samples), "inputs": self.inputs(samples) if self.runs_ahead or is_pure else None}

    def _narrowed(self, sample: Any) -> Any:
        if self.columns is None or not isinstance(sample, Mapping):
            return without_own_fields(sample)
        return {name: value for name, value in sample.items() if name in self.columns}

    def _collator_for(self, samples: list[Any]) -> Any:
        needs_no_padding = _is_packed(samples[0]) and len({len(sample["position_ids"]) for sample in samples}) == 1
        is_default = type(self.collator) is DataCollatorWithPadding and getattr(self.collator, "padding", None) is True
        return default_data_collator if needs_no_padding and is_default else self.collator

    def inputs(self, samples: list[Any]) -> Any:
        is_packed = _is_packed(samples[0])
        with _collating:  # copies, since collators change their samples, and these may be collated again
            inputs = self._collator_for(samples)([dict(one) if isinstance(one, dict) else one for one in samples])
        mask = inputs.get("attention_mask") if is_packed and isinstance(inputs, MutableMapping) else None
        if mask is not None and mask.ndim == 2 and (mask == 1).all():
            del inputs["attention_mask"]  # given one, transformers lets a row's documents attend to each other
        return inputs


def _is_packed(sample: Any) -> bool:
    return isinstance(sample, Mapping) and "position_ids" in sample and "attention_mask" not in sample


def _unlabelled(sample: Any) -> Any:
    """Return a sample of tokens with labels that the loss ignores, and any other as it is."""
    if not (isinstance(sample, Mapping) and "input_ids" in sample and "labels" in sample):
        return sample
    labels = sample["labels"]
    if not np.ndim(labels) or np.asarray(labels).dtype.kind != "i":
        return sample
    return {**sample, "labels": [_IGNORED] * len(labels) if isinstance(labels, list) else labels * 0 + _IGNORED}


class TrainingLoader(Loader):
    """Its batches have one size on all ranks, since a loss may gather them. Tokens of padding have no labels."""

    def __init__(self, data: Any, collation: Collation, peers: int, device: Any, options: dict[str, Any]) -> None:
        super().__init__(data, collate=collation, **options)
        self._collation, self._trainer_peers, self._device = collation, peers, device

    def _peers_under(self, accelerator: Any) -> int:
        return self._trainer_peers

    def _accept(self, *arguments: Any) -> Any:
        batch = super()._accept(*arguments)
        if batch["inputs"] is not None and self._valid.all():
            return batch["inputs"]
        return send_to_device(self._collation.inputs(self._counted(batch["samples"].samples)), self._device)

    def _counted(self, samples: list[Any]) -> list[Any]:
        if not self._valid.any():  # a mean over no labels would be NaN
            return samples
        return [one if is_valid else _unlabelled(one) for one, is_valid in zip(samples, self._valid, strict=True)]


class EvaluationLoader(TrainingLoader):
    """Its batches lack the rows that are padding, but for one where a rank would otherwise have none."""

    def _counted(self, samples: list[Any]) -> list[Any]:
        valid, self._valid = self._valid, np.sort(self._valid)[::-1].copy()
        return list(itertools.compress(samples, valid)) or samples[:1]
