"""The baselines: a stock DataLoader on local files, which the page cache holds."""

import math
import random
import warnings

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader

WORKER_COUNTS = (0, 1, 2, 3)


class FileBytes:
    """Workers only read the bytes, and pass on their length."""

    def __init__(self, paths):
        self.paths = [str(path) for path in paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb") as file:
            return len(file.read())


class PillowCrops(FileBytes):
    def __getitem__(self, index):
        return crop(self.paths[index])


def crop(file):
    """A random resized crop to 224 and a flip, as uint8."""
    image = Image.open(file).convert("RGB")
    image = image.resize((224, 224), Image.Resampling.BILINEAR, _random_box(*image.size))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def centre(file):
    """The largest square in the middle, resized to 224, as uint8."""
    image = Image.open(file).convert("RGB")
    left, top = ((side - min(image.size)) / 2 for side in image.size)
    image = image.resize((224, 224), Image.Resampling.BILINEAR, (left, top, image.width - left, image.height - top))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _random_box(width, height):
    for _ in range(10):
        area, ratio = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


class MappedWindows:
    def __init__(self, paths, length):
        self.maps, self.length = [np.memmap(path, np.uint16, "r") for path in paths], length
        self.each = len(self.maps[0]) // length

    def __len__(self):
        return self.each * len(self.maps)

    def __getitem__(self, index):
        file, number = divmod(index, self.each)
        return torch.from_numpy(np.array(self.maps[file][number * self.length : (number + 1) * self.length]))


def loaders(dataset, batch_size, worker_counts=WORKER_COUNTS):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return [
        DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
        for workers in worker_counts
    ]
