"""Built-in decoders, for `Loader(decode=...)` or to call on a file's bytes."""

from tiercache._data.decoding.audio import Audio
from tiercache._data.decoding.example import Example
from tiercache._data.decoding.padding import Pad
from tiercache._data.decoding.plain import Json, Npy, Text
from tiercache._data.images.image import Image

__all__ = ["Audio", "Example", "Image", "Json", "Npy", "Pad", "Text"]
