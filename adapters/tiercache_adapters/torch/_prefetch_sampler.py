"""The daemon's prefetch for a sampler of the user's own."""

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data

from tiercache._base.ranges import ints
from tiercache._datasets.base import SampleSource, checked_indices
from tiercache._formats import manifest
from tiercache._loader import jobs
from tiercache._loader.planner import NEVER_STEP
from tiercache._loader.prefetching import Prefetcher
from tiercache._loader.user_dataset import UserDataset, has_reordered_folder, source_of
from tiercache._order import seeding
from tiercache._order.order import Block
from tiercache.errors import ConfigError, StateError
from tiercache_adapters.torch._ranks import compare_with_rank_0, group
from tiercache_adapters.torch._sharding import Sharding, sharding_of_caller

_GROUP_INDICES = 64
_STATE_VERSION = 2


def _nested(sampler: Any) -> Iterator[Any]:
    """A sampler, and those inside it."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _generators(sampler: Any) -> list[torch.Generator]:
    return [made for link in _nested(sampler) if isinstance(made := getattr(link, "generator", None), torch.Generator)]


def _saved(value: Any) -> Any:
    return copy.deepcopy(value.state_dict()) if hasattr(value, "state_dict") else None


def _sorted_out(given: tuple[Any, ...], data: Any, sampler: Any) -> tuple[SampleSource, Any]:
    """Tell the dataset from the sampler, in either order. The dataset is the one that says what it reads."""
    if len(given) + (data is not None) + (sampler is not None) != 2:
        raise ConfigError("PrefetchSampler takes a dataset and a sampler: call PrefetchSampler(data, sampler)")
    if data is not None:
        pairs = [(data, given[0] if given else sampler)]
    else:
        pairs = [(given[0], sampler)] if sampler is not None else [(given[0], given[1]), (given[1], given[0])]
    for data, sampler in pairs:
        if hasattr(data, "__getitem__") and isinstance(sampler, Iterable) and (source := source_of(data)).cache:
            return source, sampler
    raise ConfigError(
        f"PrefetchSampler got a {' and a '.join(type(value).__name__ for value in pairs[0])}: it needs a sampler, "
        "and a dataset that says what it reads, which is one of tiercache's or your own with reads(i)"
    )


def _is_batch(item: Any) -> bool:
    return isinstance(item, Iterable) and getattr(item, "ndim", 1) > 0


def _indices_in(item: Any) -> list[int]:
    return list(map(int, item)) if _is_batch(item) else [int(item)]


def _seeded(item: Any, seed: int) -> Any:
    """Return an index, or a batch of them, with the seeds under which their ranges are prefetched."""
    indices = _indices_in(item)
    indices = seeding.seeded(indices, seeding.sample_seeds(seed, 0, ints(indices)))
    return indices if _is_batch(item) else indices[0]


def _checked_across_ranks(items: Iterator[Any], sharding: Sharding) -> Iterator[Any]:
    """Return the same items, once every rank has found that they begin alike."""
    head = list(itertools.islice(items, _GROUP_INDICES))
    if compare_with_rank_0({"order": manifest.digest(list(map(_indices_in, head)))})[1]:
        line = "PrefetchSampler(data, RandomSampler(data))"
        line += ", or Trainer(use_distributed_sampler=False)" if sharding.is_lightning else ""
        raise ConfigError(
            f"{'Lightning' if sharding.is_lightning else 'Accelerate'} divides one order among the ranks, and the "
            "wrapped sampler gives each rank its own, so samples would be lost. Wrap one that is not distributed and "
            f"has the same seed on every rank: write {line}"
        )
    return itertools.chain(head, items)


def _blocks(
    source: SampleSource, items: Iterator[tuple[int, Any]], groups: deque[list[Any]], sharding: Sharding
) -> Iterator[Block]:
    """Yield the indices that this rank will read of the numbered items. Each block's items are added to `groups`."""
    layout = source.layout(False)
    reads_index = sharding.reads_indices(np.arange(sharding.cycle)).tolist()
    for step in itertools.count():
        drawn, flat = [], list[int]()
        for position, item in items:
            drawn.append(item)
            if _is_batch(item):
                flat += sharding.part_of_batch(position, _indices_in(item))
            elif reads_index[position % len(reads_index)]:
                flat.append(int(item))
            if len(flat) >= _GROUP_INDICES:
                break
        if not drawn:
            return
        groups.append(drawn)
        indices = checked_indices(flat or _indices_in(drawn[0]), len(source))[None]
        runs = None
        if layout.dense and not layout.is_singles:  # fetched whole only where the whole dataset fits
            runs = np.stack([*layout.run_ends(indices[0]), np.full(indices.size, NEVER_STEP)])[:, None]
        yield Block(0, step, indices, np.ones(indices.shape, bool), runs)


class PrefetchSampler(torch_data.Sampler[Any]):
    """Wraps your own `sampler`, or batch sampler, over `data`. It yields the same indices, and prefetches them.

    `data` and `sampler` may be `given` in either order, or by name. `job` is the name that requests are charged to.
    Other attributes, such as `set_epoch`, are the wrapped sampler's.
    """

    def __init__(self, *given: Any, data: Any = None, sampler: Any = None, job: str | None = None) -> None:
        self._source, self.sampler = _sorted_out(given, data, sampler)
        self._job = jobs.claim(self._source, job)
        self._prefetcher: Prefetcher | None = None
        self._is_restored = False
        self._seed = torch.initial_seed()
        """The present pass's seed, for samples whose ranges are random. Each follows from the one before."""
        self._shared_seed: int | None = None
        self._shared_pass: tuple[int | None, int] = (None, -1)
        self._begin()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "sampler":
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prefetcher": None}

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Any]:
        is_restored, self._is_restored = self._is_restored, False
        if is_restored and self._yielded:
            # At once, since even a pass that is never read on must leave the generators as it left them.
            return self._items(self._replay())
        self._begin()
        return self._items(None)

    def _begin(self) -> None:
        self._yielded = 0
        self._start: dict[str, Any] = {"generators": [made.get_state() for made in _generators(self.sampler)]}

    @contextlib.contextmanager
    def _seeded_alike(self, epoch: int | None, is_only_drawer: bool) -> Iterator[None]:
        """Seed torch's generators for the block with a number that all ranks share.

        It follows from rank 0's seed and the epoch, so a resumed job can skip the batches that it has seen.
        """
        # With no group, Accelerate aligns several ranks' generators.
        generators = _generators(self.sampler) if group() or is_only_drawer else []
        if self._shared_seed is None:
            # Generators with one seed keep two datasets in step. Without any, each dataset gets an order of its own.
            own_seed = int(manifest.digest(torch.initial_seed(), self._source.fingerprint)[:15], 16)
            seed = generators[0].initial_seed() if generators else own_seed
            if not is_only_drawer:
                seed = compare_with_rank_0({"seed": seed})[0]["seed"] if group() else 0
            self._shared_seed = seed
        # Accelerate does not count a pass that ends early, and the next must not repeat it.
        self._shared_pass = epoch, self._shared_pass[1] + 1 if self._shared_pass[0] == epoch else 0
        with torch.random.fork_rng(devices=[]):
            for number, generator in enumerate([torch.default_generator, *generators]):
                generator.manual_seed(int(manifest.digest(self._shared_seed, self._shared_pass, number)[:15], 16))
            yield

    def _draw_for_all_ranks(self, sharding: Sharding) -> Iterator[Any]:
        """Start a pass that is the same on every rank, as a framework that divides it needs."""
        if isinstance([*_nested(self.sampler)][-1], torch_data.SequentialSampler | range):
            return self._draw()
        with self._seeded_alike(sharding.epoch, sharding.is_dispatched):
            items = self._draw()
        return _checked_across_ranks(items, sharding) if group() and not sharding.is_dispatched else items

    def _draw(self) -> Iterator[Any]:
        """Start a pass of the wrapped sampler, and note what would bring it back.

        A sampler's own state is taken after its first item, since before that it may be the last pass's.
        """
        self._begin()
        before = torch.get_rng_state()
        items = iter(self.sampler)
        first = list(itertools.islice(items, 1))
        rng = None if before.equal(torch.get_rng_state()) else before
        self._start = self._start | {"rng": rng, "sampler": _saved(self.sampler), "iterator": _saved(items)}
        return itertools.chain(first, items)

    def _replay(self) -> Iterator[Any]:
        start = self._start
        with torch.random.fork_rng(devices=[]):
            if start["rng"] is not None:
                torch.set_rng_state(start["rng"].cpu())
            if start["sampler"] is not None:
                self.sampler.load_state_dict(copy.deepcopy(start["sampler"]))
            items: Any = iter(self.sampler)
            if start["iterator"] is not None:
                items.load_state_dict(copy.deepcopy(start["iterator"]))
            behind = self._yielded - (start["sampler"] is not None or start["iterator"] is not None)
            return itertools.chain(list(itertools.islice(items, behind, behind + 1)), items)

    def _items(self, items: Iterator[Any] | None) -> Iterator[Any]:
        if isinstance(self._source, UserDataset) and self._source.is_outdated:
            self._source.update()
        groups, sharding = deque[list[Any]](), sharding_of_caller(counts_one_rank=True)
        if items is None:
            items = self._draw_for_all_ranks(sharding) if sharding else self._draw()
            self._seed = int(manifest.digest(self._seed)[:15], 16)
        seed = self._seed if self._source.is_seeded() else None
        size_bytes = self._source.layout(False).size_bytes
        blocks = _blocks(self._source, enumerate(items, self._yielded), groups, sharding or Sharding())
        # It is kept after the last index, which the workers have yet to read.
        self._prefetcher = Prefetcher(self._source, blocks, 0, size_bytes, size_bytes, self._job, seed)
        for _ in self._prefetcher:
            for item in groups.popleft():
                self._yielded += 1
                yield item if seed is None else _seeded(item, seed)

    def state_dict(self) -> dict[str, Any]:
        """Return the position in this pass. The state has tensors, so save it with `torch.save`."""
        return {"version": _STATE_VERSION, "start": self._start, "yielded": self._yielded, "seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state` that `state_dict` returned."""
        if not isinstance(state, Mapping) or state.get("version") not in (1, _STATE_VERSION) or "start" not in state:
            raise StateError("this is not a PrefetchSampler's state: pass what its state_dict() returned")
        if state["version"] == 1 and state["yielded"] and has_reordered_folder(getattr(self._source, "data", None)):
            raise StateError(
                "the state is from tiercache 0.1.0, whose ImageFolder numbered these samples in another order: "
                "finish the epoch with 0.1.0, or start the next epoch without the sampler's state"
            )
        generators, saved = _generators(self.sampler), state["start"]["generators"]
        if len(generators) != len(saved):
            raise StateError("the state is from another kind of sampler: wrap the same kind, with the same arguments")
        for generator, value in zip(generators, saved, strict=True):
            generator.set_state(value.cpu())
        self._start, self._yielded, self._is_restored = state["start"], state["yielded"], True
        self._seed = state.get("seed", self._seed)
