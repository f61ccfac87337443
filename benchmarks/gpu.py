"""How busy each loader keeps a GPU that trains ResNet-50.

Utilisation is the rate of training from the loader, over the rate of training on one batch that is already on the
device. So what augmentation and decoding take from the GPU counts against the loader.
"""

import importlib.util
import itertools
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from benchmarks import local
from benchmarks.harness import IMAGES, Row, drain
from tiercache import decoders
from tiercache._base import machine
from tiercache_adapters.torch import Augment, Loader

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TARGET = 0.95
_WORK = "ResNet-50 utilisation, warm"


def _convolution(inputs, outputs, side, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs))


class _Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.body = nn.Sequential(
            _convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            _convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            _convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else _convolution(inputs, 4 * width, 1, stride)

    def forward(self, features):
        return (self.body(features) + self.shortcut(features)).relu_()


def resnet50():
    """Version 1.5, which strides in its 3x3 convolutions. It has 25,557,032 parameters."""
    layers, inputs = [_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            layers.append(_Bottleneck(inputs, width, 1 if block else stride))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


class _Trainer:
    """SGD in mixed precision and channels-last, which asks the most of a loader."""

    def __init__(self, device, dtype):
        self._device, self._dtype = device, dtype
        self._model = resnet50().to(device, memory_format=torch.channels_last)
        self._optimizer = torch.optim.SGD(self._model.parameters(), 0.001, momentum=0.9)

    def _train(self, batches):
        """Returns the number of images, once the device has finished with them."""
        count = 0
        for images, labels in batches:
            with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                loss = nn.functional.cross_entropy(self._model(images), labels)
            self._optimizer.zero_grad()
            loss.backward()
            self._optimizer.step()
            count += len(images)
        getattr(torch, self._device.type).synchronize()
        return count

    def rate(self, batches, warm_up, steps):
        self._train(itertools.islice(batches, warm_up))
        started = time.perf_counter()
        return self._train(itertools.islice(batches, steps)) / (time.perf_counter() - started)


class _LabelledCrops(local.PillowCrops):
    def __getitem__(self, index):
        return super().__getitem__(index), index % 1000


def _stock(paths, device, dtype, batch_size, steps, workers):
    """At its best: uint8 through pinned memory, normalised on the device, with no pause between epochs."""
    data = _LabelledCrops(paths)
    sampler = RandomSampler(data, num_samples=steps * batch_size)
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))
    for images, labels in DataLoader(
        data, batch_size, sampler=sampler, num_workers=workers, pin_memory=device.type != "cpu"
    ):
        images = (images.to(device, non_blocking=True) - mean).div_(std)
        yield images.to(dtype, memory_format=torch.channels_last), labels.to(device, non_blocking=True)


def _ours(data, device, batch_size, steps, **options):
    with Loader(data, batch_size, shuffle=True, drop_last=True, steps=steps, device=device, **options) as loader:
        for batch in loader:
            yield batch["image"], batch["label"]


def utilisation(node, paths, device, dtype, batch_size=256, warm_up=40, steps=200, rounds=3):
    """The rows for `paths`, which the store has under `IMAGES`. Rates are medians of runs that take turns."""
    data, total, workers = node.dataset(IMAGES), warm_up + steps, min(machine.core_count(), 16)
    with Loader(data, 64) as loader:
        drain(loader)
    normalise = {"mean": MEAN, "std": STD, "dtype": dtype, "memory_format": torch.channels_last}
    recipes = {
        "decoded on the CPU": {
            "decode": {"image": decoders.Image(224, crop="random", flip=True)},
            "augment": {"image": Augment(**normalise)},
        }
    }
    if importlib.util.find_spec("torchvision"):
        recipes["decoded on the GPU"] = {"augment": {"image": Augment(224, "random", flip=True, **normalise)}}
    (resident,) = _ours(data, device, batch_size, 1, **recipes["decoded on the CPU"])
    trainer, rates = _Trainer(device, dtype), []
    for _ in range(rounds):
        feeds = [
            (resident for _ in range(total)),
            _stock(paths, device, dtype, batch_size, total, workers),
            *(_ours(data, device, batch_size, total, **recipe) for recipe in recipes.values()),
        ]
        rates.append([])
        for feed in feeds:
            rates[-1].append(trainer.rate(feed, warm_up, steps))
            feed.close()
    ceiling, stock, *ours = map(statistics.median, zip(*rates, strict=True))
    for name, rate in zip(recipes, ours, strict=True):
        measured = (
            f"{rate / ceiling:.0%} ({rate:,.0f} images a second of {ceiling:,.0f}); "
            f"a stock DataLoader on local files, with {workers} workers, {stock / ceiling:.0%}"
        )
        yield Row(f"{_WORK}, {name}", f"{TARGET:.0%}", measured, rate >= TARGET * ceiling)
    if len(recipes) == 1:
        yield Row(f"{_WORK}, decoded on the GPU", f"{TARGET:.0%}", "skipped: torchvision is not installed")


def resnet_on_gpu(bench):
    has_accelerator = hasattr(torch, "accelerator") and torch.accelerator.is_available()
    if not has_accelerator and not torch.cuda.is_available():
        yield Row(_WORK, f"{TARGET:.0%}", "skipped: there is no GPU")
        return
    device = torch.accelerator.current_accelerator() if has_accelerator else torch.device("cuda")
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0)
    torch.backends.cudnn.benchmark = True
    with bench.node() as node:
        yield from utilisation(node, bench.images, device, torch.float16 if lacks_bfloat16 else torch.bfloat16)


CASES = (resnet_on_gpu,)
