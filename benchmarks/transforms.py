"""Transforms that hold the GIL: in threads, in processes, and in a stock DataLoader on local files."""

import contextlib
import functools
import itertools

import torch

from benchmarks import local
from benchmarks.harness import TOKEN_OPTIONS, TOKENS, Row, interleaved_rates
from tiercache._base import machine
from tiercache_adapters.torch import Loader

_SAMPLES = 2048
_BATCH_SIZE = 64


def _merged(tokens, shape):
    """Pure Python, like a tokenizer's passes over pairs. The result is a tensor of `shape`."""
    values = tokens.tolist()
    for _ in range(4):
        values = [(31 * left + right) % 50_257 for left, right in itertools.pairwise(values)]
    result = torch.zeros(shape)
    result.view(-1)[: len(values)] = torch.tensor(values)
    return result


class _Transformed:
    def __init__(self, windows, transform):
        self.windows, self.transform = windows, transform

    def __len__(self):
        return _SAMPLES

    def __getitem__(self, index):
        return self.transform(self.windows[index])


def _compared(work, data, windows, shape):
    cores, transform = machine.core_count(), functools.partial(_merged, shape=shape)
    baselines = local.loaders(_Transformed(windows, transform), _BATCH_SIZE, (cores, cores + 1))
    with contextlib.ExitStack() as stack:
        loaders = [
            stack.enter_context(
                Loader(data, _BATCH_SIZE, shuffle=True, transform=lambda s: transform(s["tokens"]), processes=count)
            )
            for count in (0, cores)
        ]
        threads, processes, *stock = interleaved_rates([*loaders, *baselines], _SAMPLES, 3)
    return Row(
        work,
        "faster than threads; 0.9x local",
        f"{processes / threads:.2f}x threads, {processes / max(stock):.2f}x local "
        f"({processes:,.0f} a second in {cores} processes against {threads:,.0f} and {max(stock):,.0f})",
        processes > threads and processes >= 0.9 * max(stock),
    )


def python_transforms(bench):
    windows = local.MappedWindows(bench.tokens, TOKEN_OPTIONS["seq_len"])
    with bench.node() as node:
        data = node.dataset(TOKENS, **TOKEN_OPTIONS).select(range(_SAMPLES))
        yield _compared("pure-Python transform, warm, 8 KB results", data, windows, (2048,))
        yield _compared("pure-Python transform, warm, 600 KB results", data, windows, (3, 224, 224))


CASES = (python_transforms,)
