"""tiercache for PyTorch: a loader, augmentation, samplers for the stock `DataLoader`, and an `ImageFolder`."""

from typing import TYPE_CHECKING

from tiercache._base.extras import require

if not TYPE_CHECKING:
    require("torch", "torch")

from tiercache_adapters.torch._augment import Augment
from tiercache_adapters.torch._image_folder import ImageFolder
from tiercache_adapters.torch._loader import Loader
from tiercache_adapters.torch._prefetch_sampler import PrefetchSampler
from tiercache_adapters.torch._samplers import Sampler

__all__ = ["Augment", "ImageFolder", "Loader", "PrefetchSampler", "Sampler"]
