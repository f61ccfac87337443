"""Image folders whose order in torchvision is not the order of their keys, and subclasses that can be pickled."""

import os

from tests.samples import image_of
from tiercache_adapters.torch import ImageFolder

# In torchvision's order: by class, then by folder, and then by name.
KEYS = [
    "cat/1.png",
    "cat/10.PNG",
    "cat/z.png",
    "cat/in/1.png",
    "cat/in-2/1.png",
    "cat/in/deep/1.png",
    "cat-2/1.png",
    "cat-2/2.png",
    "dog/a b.png",
    "dog/é.png",
]
LABELS = [0, 0, 0, 0, 0, 0, 1, 1, 2, 2]
# The image of `KEYS[n]` is `n + 1` pixels wide.
FILES = {key: image_of(number, (number + 1, 4), "PNG") for number, key in enumerate(KEYS)}
FILES |= {"cat/notes.txt": b"no image", "top.png": image_of(0, (40, 4), "PNG")}


def write(folder):
    for key, content in FILES.items():
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(content)
    return str(folder)


def put(store, prefix):
    store.put_many({prefix + key: content for key, content in FILES.items()})
    return prefix.removesuffix("/")


def number_of(image):
    return image.width - 1


def pairs(data):
    return [data[index] for index in range(len(data))]


class WithPaths(ImageFolder):
    def __getitem__(self, index):
        path, _ = self.samples[index]
        return number_of(self.loader(path)), os.path.basename(path)
