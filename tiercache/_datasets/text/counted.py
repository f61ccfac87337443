"""A dataset whose documents have been counted, which is what `tiercache index --tokenizer` saves."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.columns import Columns
from tiercache._base.ranges import Flags, Ints, Ranges, ints
from tiercache._base.urls import without_query
from tiercache._client.sinks import Sink
from tiercache._datasets.base import UNPICKLERS, Dataset
from tiercache._datasets.stored import Reopener
from tiercache._datasets.text import counting
from tiercache._datasets.text.blocks import TokenBlocks, checksum_of
from tiercache._datasets.text.documents import Documents
from tiercache._datasets.text.encoder import Encoder
from tiercache._formats import manifest
from tiercache._formats.located import Located, Read
from tiercache._formats.reading.derived import Derived
from tiercache._order.hashing import Words
from tiercache._order.layout import Layout
from tiercache._order.lengths import Lengths
from tiercache._order.packing import Division
from tiercache.errors import ConfigError, DatasetError

Count = Callable[[TokenBlocks, Encoder], Arrays]
"""Returns the counts of all blocks, as `counting.joined` has them."""


class Counted(Dataset, Documents):
    """Its samples are those of `base`. `counts` has the arrays and the metadata of `described`.

    `encoder` is the one that made the counts, or one that `Encoder.with_given` found to be the same.
    """

    def __init__(self, base: Dataset, counts: ArrayFile, encoder: Encoder | None, reopener: Reopener | None) -> None:
        self.base, self.cache, self._counts, self._reopener = base, base.cache, counts, reopener
        self.prefers_whole_objects, arrays = base.prefers_whole_objects, counts.arrays
        self.encoder = encoder or Encoder.load(counts.meta["encoder"], arrays)
        self.blocks, self.lengths = TokenBlocks(base, arrays), Lengths(arrays)
        self.dtype, self.has_labels = self.encoder.dtype, self.encoder.has_labels
        self.containers, self.name = self.blocks.blocks.starts, self.blocks.name
        self._shard_blocks = np.append(np.flatnonzero(self.blocks.blocks.numbers == 0), len(self.blocks))
        stored = self.blocks.blocks.sources(self.blocks.sources[:-1]).coalesced()  # row groups may share a footer
        shard_bytes = ints(np.bincount(stored.rows, stored.lengths)[self.blocks.blocks.rows[self._shard_blocks[:-1]]])
        self.division = Division(self.containers[self._shard_blocks], shard_bytes, self.containers[self.blocks.sources])
        self._asked = self.encoder
        self.fingerprint = manifest.digest("counted", base.fingerprint, self.containers, arrays["checksums"])

    @classmethod
    def of(cls, base: Dataset, given: Encoder, count: Count | None = None) -> "Counted":
        """Count a dataset that `TokenBlocks` takes, unless the node has. One client does it while the others wait."""
        blocks, client = TokenBlocks(base), base.cache.client
        objects = blocks.stored.manifest.objects
        # Only its results tell what a function took from elsewhere, such as a file.
        given = given.settled(*blocks.first_rows(), blocks.name) if callable(given.field) and not given.probe else given

        def build() -> ArrayFile:
            encoder = given if given.probe else given.settled(*blocks.first_rows(), blocks.name)
            counts = count(blocks, encoder) if count else counting.count(blocks, encoder, range(len(blocks)))
            meta, arrays = described(blocks, encoder, counts)
            return ArrayFile.build(meta | {"url": without_query(objects.urls[0])}, arrays)  # by which `evict` finds it

        where = client.endpoints(objects), objects.digests, base.fingerprint
        file = client.get_or_make_metadata(f"counted {manifest.digest(*where, blocks.recipe, given.recipe)}", build)
        counted = cls(base, file, None, None).with_encoder(given)
        counted._asked = given  # so that its pickle finds this very file
        return counted

    def with_encoder(self, given: Encoder | None) -> "Counted":
        """Return it with the user's tokenizer and field, or raise if the counts are of others."""
        if given is None:
            return self
        encoder = self.encoder.with_given(given, self.blocks.first_rows, self.blocks.name)
        return Counted(self.base, self._counts, encoder, self._reopener)

    def __reduce__(self) -> tuple[Any, ...]:
        origin = Saved(self._reopener, self.fingerprint) if self._reopener else self.base
        return Dataset.from_pickle, ("counted", origin, self._asked, self.fingerprint)

    def __repr__(self) -> str:
        return f"<{self.lengths.total:,} tokens counted in {self.base!r}>"

    def __len__(self) -> int:
        return len(self.base)

    def parts(self) -> list[Dataset]:
        return [self.base]

    def layout(self, whole_objects: bool) -> Layout:
        return self.base.layout(whole_objects)

    def locate(self, indices: Ints, run_ends: Ints | None = None, exact: bool = False) -> list[Located]:
        return self.base.locate(indices, run_ends, exact)

    def load(self, indices: Ints, read: Read) -> Columns:
        return self.base.load(indices, read)

    def load_field(self, name: str, indices: Ints, read: Read) -> Columns:
        return self.base.load_field(name, indices, read)

    def keys_at(self, indices: Ints) -> list[str]:
        return self.base.keys_at(indices)

    def to_file(self) -> ArrayFile:
        meta = {name: self._counts.meta[name] for name in ("encoder", "counted_with", "empty")}
        arrays = {name: array for name, array in self._counts.arrays.items() if name != "part0"}
        with self.cache.client.opening():
            return manifest.composite("counted", [self.base.to_file()], arrays, meta)

    @property
    def skipped(self) -> list[str]:
        empty = self._counts.meta["empty"]
        return self.base.skipped + [f"{empty:,} documents of {self.blocks.name} are null or empty"] * (empty > 0)

    def shard_digests(self) -> Words:
        firsts = self._shard_blocks[:-1]
        objects = self.blocks.stored.manifest.objects.portable_digests()[self.blocks.blocks.rows[firsts], 0]
        return np.asarray(objects ^ np.add.reduceat(self._counts.arrays["checksums"].view(np.uint64), firsts))

    def end_in(self, token: int, documents: Ints) -> Flags:
        return counting.end_in(self._counts.arrays, token, documents)

    @cached_property
    def _derived(self) -> Derived:
        blocks, encoder, checksums = self.blocks, self.encoder, self._counts.arrays["checksums"]

        def tokens(block: int, parts: list[bytes]) -> bytes:
            if checksum_of(encoded := blocks.encoded(encoder, block, parts, False)) != checksums[block]:
                raise DatasetError(
                    f"wrong tokenizer or field: the documents from {blocks.first_rows(block)[1](0)} on give other "
                    "tokens than when they were counted. Pass the ones that counted them, or count them again"
                )
            return encoded.tokens.tobytes()

        recipe = counting.token_recipe(blocks, encoder, self._counts.meta["counted_with"])
        return blocks.derived(recipe, np.diff(self.lengths.starts(self.containers)) * self.token_bytes, tokens)

    def locate_tokens(self, ranges: Ranges, runs: Ranges | None) -> list[Located]:
        return [self._derived.locate(ranges)]

    def read_tokens(self, ranges: Ranges, sink: Sink, read: Read) -> None:
        if missing := self.encoder.missing:
            raise ConfigError(
                f"a manifest holds no code, so the tokens of {self.blocks.name} need {' and '.join(missing)} again: "
                "pass that to tiercache.dataset when you open the manifest"
            )
        self._derived.read(ranges, sink, read)


def described(blocks: TokenBlocks, encoder: Encoder, counts: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the metadata and the arrays that describe counted documents."""
    meta, arrays = encoder.store()
    empty = len(counts["lengths.short"]) - int(np.count_nonzero(counts["lengths.short"]))
    return {"encoder": meta, "counted_with": encoder.recipe, "empty": empty}, {**blocks.store(), **counts, **arrays}


class Saved:
    """Its pickle comes back as the dataset with this fingerprint, from the manifest that `reopener` describes."""

    def __init__(self, reopener: Reopener, fingerprint: str) -> None:
        self._reopener, self._fingerprint = reopener, fingerprint

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset.from_pickle, ("stored", *self._reopener(), self._fingerprint)


def _unpickled(origin: Dataset, encoder: Encoder, fingerprint: str) -> Counted:
    if isinstance(origin, Counted):
        return Counted(origin.base, origin._counts, encoder, origin._reopener)
    with origin.cache.client.opening(is_repeat=True):
        counted = Counted.of(origin, encoder)
    if counted.fingerprint != fingerprint:
        raise DatasetError(
            f"the tokens of {counted.blocks.name} have changed since this dataset was pickled: save a manifest"
        )
    return counted


UNPICKLERS["counted"] = _unpickled
