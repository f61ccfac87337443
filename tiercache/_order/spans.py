"""The steps between which a node reads each run in the first epoch, computed without going through the samples."""

from typing import NamedTuple

import numpy as np

from tiercache._base.ranges import Ints, ints, starts_of
from tiercache._order.lanes import Lanes
from tiercache._order.mixed import MixedOrder
from tiercache._order.order import Order

_MOST_RUNS = 1 << 16
_PROBES = 8


class RunSpans(NamedTuple):
    """For each run: the index of one of its samples, how many the node reads, and the steps of the first and last.

    For a large dataset it covers only the start of the epoch, or under a full shuffle one run in every `scale`.
    """

    indices: Ints
    samples: Ints
    first_steps: Ints
    last_steps: Ints
    scale: float = 1.0


def run_spans(order: Order) -> RunSpans:
    layout, count = order.layout, min(order.layout.runs, _MOST_RUNS)
    if isinstance(order, MixedOrder) and order.shuffle is True:
        sources = np.concatenate([_of_source(order, number) for number in range(len(order.sources))], axis=1)
        return RunSpans(order.indexer.index_at(sources[0]), sources[1], sources[2], sources[3])
    if order.shuffle is True:
        lanes = order.lanes_of_node()
        parts = [_of_lane(order.lanes, lane, width, _MOST_RUNS // len(lanes)) for lane, width in lanes.items()]
        places, *rest = np.concatenate(parts, axis=1)
        return RunSpans(layout.index_at(places), rest[0], rest[1], rest[2])
    starts, ends = layout.bounds(np.arange(count) * layout.runs // count if order.shuffle else np.arange(count))
    samples = np.maximum(1, (ends - starts) * len(order.ranks.node) // order.ranks.world_size)
    if order.shuffle:
        return RunSpans(layout.index_at(starts), samples, *_spread(0, order.steps, samples), layout.runs / count)
    # A selection or a mix may take a run's samples in any order.
    places = starts + (ends - starts - 1) * np.arange(_PROBES)[:, None] // (_PROBES - 1)
    steps = layout.index_at(places.reshape(-1)).reshape(places.shape) // order.global_batch
    return RunSpans(layout.index_at(starts), samples, steps.min(axis=0), steps.max(axis=0))


def _spread(start: Ints | int, end: Ints | int, samples: Ints) -> tuple[Ints, Ints]:
    """Return where the first and last of `samples` samples fall, if they are spread evenly from `start` to `end`."""
    inset = (end - start) // (2 * samples)
    return start + inset, end - 1 - inset


def _of_source(order: MixedOrder, number: int) -> Ints:
    """Return the `RunSpans` of a source's first pass as four rows, with the mix's places for indices."""
    passes, chosen, most = order.sources[number], order.node_lanes(number), _MOST_RUNS // len(order.sources)
    lanes, pool = passes.lanes(passes.leg.turn), passes.layout
    if passes.leg.window_runs:
        parts = [_of_lane(lanes, lane, 1, most // len(chosen) + 1) for lane in chosen.tolist()]
        table, pool = np.concatenate([np.empty((4, 0), np.int64), *parts], axis=1), lanes.layout
    else:
        count = min(most, pool.runs * len(chosen) // passes.leg.lanes)
        starts, ends = pool.bounds(np.arange(count))
        table = np.stack([starts, ends - starts, *_spread(0, passes.size // passes.leg.lanes, ends - starts)])
    table[0] = order.indexer.place_in(number, pool.index_at(table[0]), 0 * table[0])
    table[2:] = table[2:] * passes.leg.lanes * order.steps_a_draw[number]
    return table


def _of_lane(lanes: Lanes, lane: int, width: int, most_runs: int) -> Ints:
    """Return one lane's `RunSpans` as four rows, with places for indices. It has `width` slots in each batch."""
    turns = np.arange(min(most_runs, lanes.lane_runs[lane]))
    if not len(turns):
        return np.empty((4, 0), np.int64)
    starts, ends = lanes.runs(0, ints([lane]), turns)
    windows = (turns + lanes.window_runs - lanes.first_window_runs[lane]) // lanes.window_runs
    edges = starts_of(ends - starts)
    first, last = _spread(
        edges[windows.searchsorted(windows)], edges[windows.searchsorted(windows, "right")], ends - starts
    )
    return np.stack([starts, ends - starts, first // width, last // width])
