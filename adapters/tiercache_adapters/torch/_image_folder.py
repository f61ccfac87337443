"""torchvision's `ImageFolder`, over a prefix in a store."""

import io
import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

import tiercache
from tiercache._data.stored import Stored


class ImageFolder(Dataset[tuple[Any, Any]]):
    """Gives `(image, label)`, where `transform` gets an RGB Pillow image. `Sampler` adds prefetch.

    `root` is torchvision's name for `url`.
    """

    def __init__(
        self,
        url: str | None = None,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        *,
        root: str | None = None,
    ) -> None:
        url = root if url is None else url
        if url is None:
            raise tiercache.ConfigError("ImageFolder needs a URL, such as s3://bucket/train/")
        data = tiercache.dataset(url, format="imagefolder")
        self._tiercache_dataset = data
        self.root, self.transform, self.target_transform = url, transform, target_transform
        self.classes = data.classes
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in ("targets", "samples")}

    @cached_property
    def targets(self) -> list[int]:
        data = self._tiercache_dataset
        if isinstance(data, Stored):
            return list(data._manifest.arrays["labels"].tolist())
        return [self.class_to_idx[key.partition("/")[0]] for key in data.keys]

    @cached_property
    def samples(self) -> list[tuple[str, int]]:
        """Each image's key, relative to the prefix, and its label."""
        return list(zip(self._tiercache_dataset.keys, self.targets, strict=True))

    @property
    def imgs(self) -> list[tuple[str, int]]:
        return self.samples

    def __len__(self) -> int:
        return len(self._tiercache_dataset)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._pair(self._tiercache_dataset[operator.index(index)])

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not ImageFolder.__getitem__:  # a subclass has its own idea of a sample
            return [self[index] for index in indices]
        return list(map(self._pair, self._tiercache_dataset.__getitems__(indices)))

    def _pair(self, sample: dict[str, Any]) -> tuple[Any, Any]:
        try:
            image = Image.open(io.BytesIO(sample["image"])).convert("RGB")
        except Exception as error:  # each of Pillow's readers fails in its own way
            raise tiercache.SampleError(f"cannot decode the image {sample['__key__']}: {error}") from error
        label = sample["label"]
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )
