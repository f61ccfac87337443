"""What the user wants done to samples, and doing it to one of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.memory import check_memory
from tiercache._base.sample_errors import MisfitError, RecipeError, UserCodeError
from tiercache._datasets.base import Dataset
from tiercache._datasets.mixing import Mix
from tiercache._decoders import rates
from tiercache._decoders.decoder import Decoder, decoded
from tiercache._decoders.images.masks import MaskCheck
from tiercache._decoders.padding import paddings
from tiercache._loader.cached_fields import CachedFields, Prepared
from tiercache._loader.collation import Collator, Framework
from tiercache._loader.user_dataset import UserDataset, with_rng
from tiercache._loader.vision import vision_transform
from tiercache._loader.vision_watch import VisionWatch
from tiercache._order import seeding
from tiercache.errors import ConfigError

_WATCHED_SAMPLES = 16
_KEPT_FIELDS = ("__key__", "__source__")


@dataclass
class Pipeline:
    source: Dataset | UserDataset
    framework: Framework
    seed: int
    decode: Mapping[str, Callable[[Any], Any]]
    transform: Callable[..., Any] | None
    collate: Callable[[list[Any]], Any] | None
    skips: bool

    def __post_init__(self) -> None:
        if not isinstance(self.decode, Mapping):
            raise ConfigError('decode must map fields to decoders, like {"image": decoders.Image(224)}')
        named = {f"decode[{name!r}]": value for name, value in self.decode.items()}
        for name, value in (named | {"transform": self.transform, "collate": self.collate}).items():
            if not callable(value) and (value is not None or name in named):
                raise ConfigError(f"{name} cannot be {value!r}: it must be callable")
            if isinstance(value, type) and issubclass(value, Decoder):
                raise ConfigError(f"{name} is the class {value.__name__}: make one, like decoders.{value.__name__}()")
        self.collator = Collator(self.framework, paddings(self.decode))
        self.cached = CachedFields(
            self.source.equal if isinstance(self.source, UserDataset) else self.source, self.decode
        )
        self._with_rng = None if self.transform is None else with_rng(self.transform)
        self._with_seed = vision_transform(self.transform, self.decode)
        self._masks, self.rate_check = MaskCheck(self.decode), rates.RateCheck()
        self._watch, self._collate_watch = VisionWatch(_WATCHED_SAMPLES), VisionWatch(1)
        self.changes_samples = self.transform is not None or bool(self.decode) or isinstance(self.source, UserDataset)
        self.by_sample = self.transform is not None or self.collate is not None or isinstance(self.source, UserDataset)
        self._added = {name: one.added_fields for name, one in self.decode.items() if isinstance(one, Decoder)}
        self.by_sample |= any(self._added.values())
        self.has_work = self.changes_samples or self.by_sample
        is_mix_of_arrays = isinstance(self.source, Mix) and self.source.array_field is not None
        self.only_copies = not self.has_work and (self.source.loads_what_it_locates or is_mix_of_arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, tuple(getattr(self, field.name) for field in fields(self))

    def described(self, batch_size: int) -> str:
        return f"batches of batch_size={batch_size}" + (f" with decode={dict(self.decode)}" if self.decode else "")

    def check_batch_fits(self, batch_size: int) -> None:
        """Raise if what is known beforehand of a batch's size is more than the memory."""
        sample_bytes = sum(decoder.least_bytes() for decoder in self.decode.values() if isinstance(decoder, Decoder))
        rows = min(batch_size, len(self.source))
        check_memory(rows * sample_bytes, self.described(batch_size))

    def made(self, sample: Any, index: int, seed: int, outs: Mapping[str, NDArray[Any]]) -> tuple[Any, rates.Rates]:
        """Return the sample, decoded and transformed, and the rates of its sounds.

        The fields that `outs` names are decoded into its arrays.
        """
        found: rates.Rates = {}
        rates.current.rates = found
        try:
            if self._watch.is_due:
                return self._watch.call(self._made, sample, index, seed, outs), found
            return self._made(sample, index, seed, outs), found
        finally:
            rates.current.rates = None

    def collated(self, samples: list[Any]) -> Any:
        """Return the batch of these samples, from the user's `collate` if there is one."""
        if self.collate is None:
            return self.collator.samples(samples)
        return self._collate_watch.call(self.collate, samples) if self._collate_watch.is_due else self.collate(samples)

    def _made(self, sample: Any, index: int, seed: int, outs: Mapping[str, NDArray[Any]]) -> Any:
        rates.current.field = None
        if isinstance(self.source, UserDataset) and not sample:
            with seeding.given(lambda: np.array([seed], np.uint64)):
                sample = self.source.data[index]
            sample = dict(sample) if isinstance(sample, Mapping) else sample  # the user's own stays as it is
        if isinstance(sample, dict) and (misfit := self._masks.misfit(sample)):
            raise misfit
        for name, decoder in self.decode.items():
            rates.current.field = name
            if not isinstance(sample, dict) or name not in sample:
                has = ", ".join(map(str, sample)) if isinstance(sample, dict) else "no names"
                raise MisfitError(f"it has no field {name!r} to decode, only {has}")
            if isinstance(value := sample[name], Prepared):
                sample[name] = value.finished(decoder, seed)
            else:
                sample[name] = decoded(decoder, value, seed, outs.get(name))
            if added := self._added.get(name):
                if taken := sample.keys() & {*added}:
                    raise RecipeError(f"it has a field {min(taken)!r} already, which {decoder!r} would replace")
                sample |= zip((name, *added), sample[name].values(), strict=True)
        if self.transform is None:
            return sample
        kept = {name: sample[name] for name in _KEPT_FIELDS if name in sample} if isinstance(sample, dict) else {}
        rates.current.field = None
        if self._with_seed is not None:
            sample = self._with_seed(sample, seed)
        elif self._with_rng is None:
            sample = self.transform(sample)
        else:
            sample = self._with_rng(sample, np.random.Generator(np.random.PCG64(seed)))
        if sample is None:
            raise UserCodeError("transform returned None: it must return the sample")
        if isinstance(sample, dict) and kept.keys() - sample.keys() and self.collate is None:
            return kept | sample
        return sample
