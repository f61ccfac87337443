"""Documents whose tokens are in their manifest, because no range of one object holds their text."""

from dataclasses import replace
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile, sealed_memfd
from tiercache._base.columns import Columns, as_objects
from tiercache._base.progress import progress
from tiercache._base.ranges import Flags, Ints, Ranges, ints, starts_of
from tiercache._client.cache import Cache
from tiercache._client.sinks import Sink
from tiercache._datasets.base import UNPICKLERS, Dataset
from tiercache._datasets.text import counting
from tiercache._datasets.text.documents import Documents
from tiercache._datasets.text.encoder import FIRST_ROWS, Describe, Encoder, Row
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._order.layout import Layout
from tiercache._order.lengths import Lengths
from tiercache._order.packing import Division

_READ_ROWS = 4096


class Held(Dataset, Documents):
    """A sample has a document's `input_ids`. It stands for a table in memory, or one whose rows name files."""

    name = "memory"

    def __init__(self, cache: Cache, file: ArrayFile) -> None:
        self.cache, self._file, self.fingerprint = cache, file, file.meta["fingerprint"]
        self.encoder, self.lengths = Encoder.load(file.meta["encoder"], file.arrays), Lengths(file.arrays)
        self.dtype, self.has_labels = self.encoder.dtype, self.encoder.has_labels
        self.containers = ints([0, self.lengths.count])
        self.division = Division(self.containers, ints([self.lengths.total * self.token_bytes]), None)

    @classmethod
    def of(cls, data: Dataset, given: Encoder) -> "Held":
        def rows(first: int, count: int) -> tuple[list[Row], Describe]:
            return data.__getitems__(range(len(data))[first : first + count]), lambda at: data.keys[first + at]

        encoder = given.settled(*rows(0, FIRST_ROWS), repr(data))

        def make() -> ArrayFile:
            parts = []
            with progress("counting tokens", len(data), " documents") as bar:
                for first in range(0, len(data), _READ_ROWS):
                    parts.append(encoder.encode(*rows(first, _READ_ROWS)))
                    bar.update(len(parts[-1].lengths))
            counts, (settings, arrays) = counting.joined(map(counting.counts_of, parts)), encoder.store()
            meta = {"version": manifest.VERSION, "kind": "held", "encoder": settings}
            meta["fingerprint"] = manifest.digest("held", counts["checksums"])
            return ArrayFile.build(
                meta, {**counts, **arrays, "tokens": np.concatenate([part.tokens for part in parts])}
            )

        return cls(data.cache, data.kept(["tokens", encoder.recipe], make)[1])

    def with_encoder(self, given: Encoder | None) -> "Held":
        """Return it, or raise if the user's tokenizer is another. It needs no field, since it has the tokens."""
        if given:
            self.encoder.with_given(replace(given, field=None), lambda: ([], str), self.name)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("held", self.cache, bytes(self._file.data))

    def __repr__(self) -> str:
        return f"<tiercache.Dataset of {len(self):,} tokenized documents in memory>"

    def __len__(self) -> int:
        return self.lengths.count

    @property
    def classes(self) -> list[str]:
        raise AttributeError("documents have no classes: only imagefolder does")

    def layout(self, whole_objects: bool) -> Layout:
        return Layout.of_singles(len(self), 0)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return []

    def load(self, indices: Ints, read: Read) -> Columns:
        spans = zip(self.lengths.starts(indices).tolist(), self.lengths.starts(indices + 1).tolist(), strict=True)
        return {"input_ids": as_objects([self._file.arrays["tokens"][start:end, 0].copy() for start, end in spans])}

    def keys_at(self, indices: Ints) -> list[str]:
        return list(map(str, indices.tolist()))

    def to_file(self) -> ArrayFile:
        return self._file

    def end_in(self, token: int, documents: Ints) -> Flags:
        return counting.end_in(self._file.arrays, token, documents)

    def locate_tokens(self, ranges: Ranges, runs: Ranges | None) -> list[Located]:
        return []

    def read_tokens(self, ranges: Ranges, sink: Sink, read: Read) -> None:
        data: Any = self._file.arrays["tokens"].data.cast("B")
        sink.take(data, starts_of(ranges.lengths)[:-1], ranges.offsets, ranges.lengths)


UNPICKLERS["held"] = lambda cache, data: Held(cache, ArrayFile(sealed_memfd([data]), "in a pickle"))
