"""Making one batch: decode, transform, mend and collate. Many threads may work on its rows at once."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.columns import ABSENT, Columns, samples_of
from tiercache._base.ranges import Flags, Ints, ints
from tiercache._base.sample_errors import MisfitError, RecipeError, UnrecognisedError, UserCodeError
from tiercache._datasets.base import Dataset
from tiercache._decoders.decoder import Decoder
from tiercache._decoders.rates import Rates
from tiercache._loader.collation import Positional
from tiercache._loader.pipeline import Pipeline
from tiercache._loader.user_dataset import UserDataset
from tiercache._loader.workers.pipe import Failure, WorkerTask
from tiercache._loader.workers.processes import Processes
from tiercache._order import seeding
from tiercache._order.hashing import hash_of
from tiercache._order.order import Block
from tiercache.errors import DaemonError, DatasetError, SampleError, SpendingCapError, StoreError

_SUBSTITUTES = 32
_WRONG_DECODER = ". No other sample that was tried loads either, so check that this is the right decoder for the field"


def _has_any(column: list[Any] | NDArray[Any]) -> bool:
    """Batches are read several at a time, and a field that only its neighbours have is not this one's."""
    return isinstance(column, np.ndarray) or any(value is not ABSENT for value in column)


class Batch:
    """Call `work` for every row, on any threads, and then `finish`. With `processes`, the threads wait for those."""

    def __init__(
        self,
        pipeline: Pipeline,
        epoch: int,
        indices: Ints,
        valid: Flags,
        columns: Columns,
        processes: Processes | None,
        repeats: Ints | None = None,
    ) -> None:
        self._pipeline, self._epoch, self._columns, self._processes = pipeline, epoch, columns, processes
        self._indices, self.valid = indices.copy(), valid.copy()
        self._repeats = repeats
        self.size, self.samples = len(indices), int(valid.sum())
        self.failures: dict[int, BaseException] = {}
        self.skipped: list[Exception] = []
        self._pixel_hits: list[int] = []
        self._samples: list[Any] = []
        self._buffers: dict[str, tuple[Any, NDArray[Any]]] = {}
        if not pipeline.has_work:
            return
        self._seeds: list[int] = seeding.sample_seeds(pipeline.seed, epoch, indices, repeats).tolist()
        self._samples = samples_of(columns, self.size)
        self._rates: list[Rates] = [{}] * self.size
        for name, decoder in () if pipeline.by_sample or processes else pipeline.decode.items():
            if isinstance(decoder, Decoder) and (layout := decoder.layout_for(columns.get(name, []))):
                self._buffers[name] = pipeline.framework.empty((self.size, *layout[0]), layout[1])

    def device_seeds(self) -> NDArray[np.uint64]:
        """For choices made on the device, apart from those of decoders and transforms."""
        return hash_of(self._pipeline.seed, 11, self._epoch, seeding.salted(self._indices, self._repeats))

    @property
    def sources(self) -> list[str]:
        """Each valid sample's `__source__`, or `ABSENT`."""
        names = self._columns.get("__source__")
        if not isinstance(names, list):
            return []
        return list(compress(names, self.valid)) if self.failures or self.samples < self.size else names[:]

    @property
    def pixel_reads(self) -> tuple[int, int]:
        """How many images came from cached pixels, and how many could have."""
        return sum(self._pixel_hits), self.size * len(self._pipeline.cached)

    def work(self, rows: range, is_wanted: Callable[[], bool] = lambda: True) -> None:
        outs = [{name: array[row] for name, (_, array) in self._buffers.items()} for row in rows]
        if self._pipeline.cached and is_wanted():
            self._render_cached(slice(rows.start, rows.stop), outs)
        if self._processes:
            self._hand_over(self._processes, list(rows) if is_wanted() else [])
            return
        for row, out in zip(rows, outs, strict=True):
            if not is_wanted():
                return
            try:
                self._samples[row], self._rates[row] = self._pipeline.made(*self._job(row), out)
            except Exception as error:
                self.failures[row] = error

    def _render_cached(self, rows: slice, outs: list[dict[str, NDArray[Any]]]) -> None:
        source, indices = self._pipeline.source, self._indices[rows]
        if isinstance(source, UserDataset) and source.equal is not None:
            with contextlib.suppress(DatasetError, SampleError):  # each is then read alone, and the bad one named
                self._samples[rows] = source.equal.__getitems__(indices)
        self._pixel_hits.append(self._pipeline.cached.prepare(self._samples[rows], indices, self._seeds[rows], outs))

    def _job(self, row: int) -> WorkerTask:
        return WorkerTask(self._samples[row], int(self._indices[row]), self._seeds[row])

    def _hand_over(self, processes: Processes, rows: list[int]) -> None:
        for row, result in zip(rows, processes.made([self._job(row) for row in rows]), strict=True):
            if isinstance(result, Failure):
                self.failures[row] = result.error
            else:
                self._samples[row], self._rates[row] = result

    def finish(self) -> Any:
        pipeline, framework = self._pipeline, self._pipeline.framework
        if self.failures:
            self._mend()
        if pipeline.has_work and any(self._rates):
            pipeline.rate_check.check(self._rates, self._key)
        if pipeline.by_sample:
            batch = pipeline.collated(self._samples)
        else:
            names = [name for name, column in self._columns.items() if _has_any(column)]
            batch = {key: value for name in names for key, value in self._entries(name).items()}
        flags = {"__index__": framework.tensor(self._indices), "__valid__": framework.tensor(self.valid)}
        if isinstance(batch, MutableMapping):
            batch.update(flags)
        elif isinstance(batch, Positional):
            batch.flags = flags
        return batch

    def _entries(self, name: str) -> dict[str, Any]:
        column, pipeline = self._columns[name], self._pipeline
        if name in self._buffers:
            return {name: self._buffers[name][0]}
        if isinstance(column, np.ndarray) and column.dtype == object and name not in pipeline.decode:
            kept = (sample.get(name) for sample in self._samples) if self.failures else column
            return {name: [None if value is ABSENT else value for value in kept]}
        is_numeric = isinstance(column, np.ndarray) and column.dtype.kind in "biufc"
        if name in pipeline.decode or self.failures:
            values = [sample.get(name, ABSENT) for sample in self._samples]
            if name in pipeline.decode or not is_numeric:
                return pipeline.collator.entries(name, values, self._columns)
            column = np.array(values, np.asarray(column).dtype)
        if isinstance(column, np.ndarray):
            if is_numeric:
                return {name: pipeline.framework.tensor(column)}
            column = column.tolist()
        return pipeline.collator.entries(name, column, self._columns)

    def _key(self, row: int) -> str:
        return self._pipeline.source.keys_at(self._indices[row : row + 1])[0]

    def _named(self, row: int, advice: str = "") -> Exception:
        """Return the row's error with the sample's key, as a `SampleError` of the kind that decides on skipping."""
        error = self.failures[row]
        if isinstance(error, StoreError | DaemonError | SpendingCapError | MemoryError):
            return error
        cause = str(error) if isinstance(error, SampleError) else f"{type(error).__name__}: {error}"
        if isinstance(error, KeyError) and self._columns:
            fields = (name for name, column in self._columns.items() if column[row] is not ABSENT)
            cause += f". The sample's fields are {', '.join(map(str, fields))}"
        is_misfit = isinstance(error, MisfitError | KeyError)
        kind = RecipeError if isinstance(error, RecipeError) else MisfitError if is_misfit else SampleError
        named = kind(f"cannot load the sample {self._key(row)} (index {self._indices[row]}): {cause}{advice}")
        named.__cause__ = error
        return named

    def _advice(self, row: int) -> str:
        """Skipping is advice only for damage. Bytes of no known format are that only if other samples load."""
        error = self.failures[row]
        if isinstance(error, UnrecognisedError) and len(self.failures) == self.size and self._substitute() is None:
            return _WRONG_DECODER
        is_damage = isinstance(error, SampleError) and not isinstance(error, MisfitError | RecipeError | UserCodeError)
        return '. Mend it, or pass on_error="skip" to the loader' if is_damage else ""

    def _mend(self) -> None:
        """Put a good sample in each failed one's place. The store's failures are never skipped:
        they would differ between runs.
        """
        for row in sorted(self.failures):
            if not self._pipeline.skips:
                raise self._named(row, self._advice(row))
            if not isinstance(error := self._named(row), SampleError) or isinstance(error, RecipeError):
                raise error
            self.skipped += [error] if self.valid[row] else []
        good = next((row for row in range(self.size) if row not in self.failures), None)
        donor, good = (self._substitute(), 0) if good is None else (self, good)
        if donor is None:
            raise self._all_bad()
        for row in self.failures:
            self._samples[row], self._indices[row] = donor._samples[good], donor._indices[good]
            self.valid[row] = False
            for name, (_, array) in self._buffers.items():
                array[row] = donor._buffers[name][1][good]
        if donor is not self:
            self._columns = donor._columns

    def _all_bad(self) -> Exception:
        if isinstance(self.failures[0], UnrecognisedError):
            return self._named(0, _WRONG_DECODER)
        if isinstance(error := self._named(0), MisfitError):
            return error
        return SampleError(f"too many samples are bad to skip: a whole batch and {_SUBSTITUTES} more. {error}")

    def _substitute(self) -> "Batch | None":
        """Return a batch of one good sample from elsewhere in the dataset, if one is soon found."""
        source = self._pipeline.source
        for word in hash_of(int(self._indices[0]), np.arange(_SUBSTITUTES)).tolist():
            index = ints([word % len(source)])
            columns = source.load(index, source.read_now) if isinstance(source, Dataset) else {}
            batch = Batch(self._pipeline, self._epoch, index, np.zeros(1, bool), columns, self._processes)
            batch.work(range(1))
            if not batch.failures:
                return batch
        return None


def batches_of(
    pipeline: Pipeline, block: Block, columns: Columns, processes: Processes | None = None
) -> Iterator[Batch]:
    """A batch for each of the block's rows, whose samples `columns` has one after another."""
    width = block.indices.shape[1]
    for row in range(len(block)):
        part = {name: column[row * width : (row + 1) * width] for name, column in columns.items()}
        repeats = None if block.repeats is None else block.repeats[row]
        yield Batch(pipeline, block.epoch, block.indices[row], block.valid[row], part, processes, repeats)
