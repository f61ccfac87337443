"""The counting pass, which tokenizes every document once to learn its length, and leaves the tokens in the cache.

Its results are kept on the node a task at a time, so a pass that is interrupted, or that meets more files, goes on.
"""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from tiercache._base import machine
from tiercache._base.arrayfile import ArrayFile, Arrays
from tiercache._base.progress import progress
from tiercache._base.ranges import Flags, Ints, ints, starts_of
from tiercache._base.rules import SCAN_AHEAD_BYTES
from tiercache._base.units import MIB
from tiercache._base.urls import without_query
from tiercache._client.stream import Expected
from tiercache._client.wanted import Wanted
from tiercache._datasets.text.blocks import TokenBlocks, checksum_of
from tiercache._datasets.text.encoder import Encoded, Encoder
from tiercache._formats.manifest import digest
from tiercache._order.lengths import Lengths

_TASK_BYTES, _TASKS_AN_OBJECT, _FILES_A_TASK = 16 * MIB, 8, 256
_AHEAD_BLOCKS = 512
_MOST_THREADS = 32  # each holds a block's text. A fast tokenizer spreads their work over any further cores
_HANDED_BYTES = 4 * MIB


def token_recipe(blocks: TokenBlocks, encoder: Encoder, counted_with: str) -> object:
    """Name the tokens. Those of an encoder that did not count them are made apart, and checked against the counts."""
    return ["tokens", blocks.recipe, encoder.recipe, counted_with, encoder.is_text, encoder.has_labels]


def joined(parts: Iterable[Arrays]) -> Arrays:
    """Join the counts of neighbouring blocks. `lasts` holds a token plus one, and is empty where all would be 0."""
    parts = list(parts)
    lasts = [np.empty(0, np.uint8)]
    if any(len(part["lasts"]) for part in parts):
        lasts = [
            part["lasts"] if len(part["lasts"]) else np.zeros(len(part["lengths.short"]), np.uint8) for part in parts
        ]
    checksums = np.concatenate([ints([]), *(part["checksums"] for part in parts)])
    return Lengths.joined(parts).store() | {"lasts": np.concatenate(lasts), "checksums": checksums}


def end_in(counts: Arrays, token: int, documents: Ints) -> Flags:
    """Say which of these documents end in this token."""
    lasts = counts["lasts"]
    return ints(lasts[documents]) == token + 1 if len(lasts) else np.zeros(len(documents), bool)


def counts_of(encoded: Encoded) -> Arrays:
    most = int(encoded.lasts.max(initial=-1)) + 1
    lasts = (encoded.lasts[: None if most else 0] + 1).astype(np.min_scalar_type(most))
    return Lengths.part(encoded.lengths) | {"lasts": lasts, "checksums": ints([checksum_of(encoded)])}


def _tasks(blocks: TokenBlocks, chosen: range) -> list[range]:
    """Cut the blocks into tasks, which depend only on their own object unless each object is one document."""
    index = blocks.blocks
    if blocks.stored.manifest.starts is None:
        is_first = np.arange(len(index)) % _FILES_A_TASK == 0
    else:
        ends, firsts = starts_of(index.sizes), np.arange(len(index)) - index.numbers
        object_bytes = ends[index.rows.searchsorted(index.rows, "right")] - ends[firsts]
        turns = (ends[:-1] - ends[firsts]) // (object_bytes // _TASKS_AN_OBJECT).clip(1, _TASK_BYTES)
        is_first = (index.numbers == 0) | (np.diff(turns, prepend=0) > 0)
    inner = np.flatnonzero(is_first[chosen.start + 1 : chosen.stop]) + chosen.start + 1
    return [range(*ends) for ends in itertools.pairwise([chosen.start, *inner.tolist(), chosen.stop]) if chosen]


def shares(blocks: TokenBlocks, count: int) -> list[range]:
    """Divide the blocks among `count` machines, in shares of about equal bytes that split no source."""
    ends = starts_of(blocks.blocks.sizes + 1)[blocks.sources]
    edges = blocks.sources[(ends[:-1] + ends[1:]).searchsorted(np.arange(count + 1) * 2 * int(ends[-1]) // count)]
    return [range(*pair) for pair in itertools.pairwise(edges.tolist())]


def _encoded(blocks: TokenBlocks, encoder: Encoder, todo: Ints) -> Generator[Encoded]:
    """Yield the tokens of these blocks in order. Threads make them, while the daemon fetches ahead."""
    client, table, index = blocks.stored.cache.client, blocks.stored.manifest.table, blocks.blocks
    ends, threads = index.sizes[todo].cumsum(), min(_MOST_THREADS, machine.core_count())
    starts_source = np.isin(todo, blocks.sources) | (np.diff(todo, prepend=-2) > 1)
    pending: deque[Future[Encoded]] = deque()
    pool, planned = ThreadPoolExecutor(threads, "tiercache-count"), 0
    with contextlib.closing(client.stream(indexing=True)) as stream:
        stream.begin(is_scan=True)
        try:
            for step in range(len(todo)):
                horizon = min(int(ends.searchsorted(ends[step] + SCAN_AHEAD_BYTES, "right")), step + _AHEAD_BLOCKS)
                for later in (later for later in range(planned, horizon) if starts_source[later]):
                    ranges = index.sources(todo[later : later + 1]).nonempty().cut(_TASK_BYTES)
                    stream.expect(Expected(Wanted(table, ranges), 0, later))
                planned = max(planned, horizon)
                stream.flush()
                for block in todo[step + len(pending) : step + 2 * threads].tolist():
                    pending.append(pool.submit(blocks.encoded, encoder, block, [], True))
                yield pending.popleft().result()
                stream.passed(0, step)
        finally:
            pool.shutdown(cancel_futures=True)


def count(blocks: TokenBlocks, encoder: Encoder, chosen: range, shows_progress: bool = True) -> Arrays:
    """Return the counts of these blocks. `encoder` must be settled."""
    client, index, objects = blocks.stored.cache.client, blocks.blocks, blocks.stored.manifest.objects
    recipe, tasks = token_recipe(blocks, encoder, encoder.recipe), _tasks(blocks, chosen)
    whose = client.endpoints(objects), recipe
    table = blocks.derived(recipe, index.sizes, lambda block, parts: b"").table

    def name(task: range) -> str:
        part = slice(task.start, task.stop)
        where = objects.digests[index.rows[part]], index.numbers[part], index.samples[part]
        return f"token counts {digest(*whose, *where)}"

    def hand_over(tokens: dict[int, bytes]) -> None:
        if tokens:
            client.make_blocks(table, ints(list(tokens)), len(tokens), lambda _: tokens, insists=True)
        tokens.clear()

    def size_of(some: Sequence[range]) -> int:
        return sum(int(index.starts[task.stop] - index.starts[task.start]) for task in some)

    done: dict[range, Arrays] = {}
    for task in tasks:
        if file := client.get_metadata(name(task)):  # copies, since each mapped file takes a descriptor
            done[task] = {key: array.copy() for key, array in file.arrays.items()}
    left = [task for task in tasks if task not in done]
    results = _encoded(blocks, encoder, ints([block for task in left for block in task]))
    bar = progress(
        f"counting the tokens of {blocks.name}", size_of(left), " documents", 1 if shows_progress else math.inf
    )
    with bar, contextlib.closing(results):
        for task in left:
            parts, tokens = [], dict[int, bytes]()
            for block, encoded in zip(task, results, strict=False):
                parts.append(counts_of(encoded))
                if len(encoded.tokens):
                    tokens[block] = encoded.tokens.tobytes()
                if sum(map(len, tokens.values())) >= _HANDED_BYTES:
                    hand_over(tokens)
                bar.update(len(encoded.lengths))
            hand_over(tokens)
            done[task] = joined(parts)
            url = without_query(objects.urls[int(index.rows[task.start])])  # by which `evict` finds it
            client.put_metadata(name(task), ArrayFile.build({"url": url}, done[task]))
    return joined(done[task] for task in tasks)
