"""tiercache for PyTorch: a loader, augmentation, samplers for the stock `DataLoader`, and folder datasets."""

from typing import TYPE_CHECKING

from tiercache._base.extras import require

if not TYPE_CHECKING:
    require("torch", "torch")

from tiercache_adapters.torch._augment import Augment
from tiercache_adapters.torch._concat import add_batched_reads
from tiercache_adapters.torch._image_folder import DatasetFolder, ImageFolder
from tiercache_adapters.torch._loader import Loader
from tiercache_adapters.torch._prefetch_sampler import PrefetchSampler
from tiercache_adapters.torch._samplers import Sampler

__all__ = ["Augment", "DatasetFolder", "ImageFolder", "Loader", "PrefetchSampler", "Sampler"]

add_batched_reads()
