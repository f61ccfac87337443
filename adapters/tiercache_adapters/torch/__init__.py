"""tiercache for PyTorch: a loader, augmentation, samplers for the stock `DataLoader`, and an `ImageFolder`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("tiercache_adapters.torch needs PyTorch: pip install 'tiercache[torch]'", name="torch")

from tiercache_adapters.torch._augment import Augment
from tiercache_adapters.torch._image_folder import ImageFolder
from tiercache_adapters.torch._loader import Loader
from tiercache_adapters.torch._prefetch_sampler import PrefetchSampler
from tiercache_adapters.torch._samplers import Sampler

__all__ = ["Augment", "ImageFolder", "Loader", "PrefetchSampler", "Sampler"]
