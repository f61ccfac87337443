"""Built-in decoders, for `Loader(decode=...)` or to call on a file's bytes."""

from tiercache._decoders.audio import Audio
from tiercache._decoders.caching.cached import Cached
from tiercache._decoders.example import Example
from tiercache._decoders.images.image import Image
from tiercache._decoders.padding import Pad
from tiercache._decoders.plain import Json, Npy, Text
from tiercache._decoders.tensors import Npz, Pt, Safetensors
from tiercache._decoders.video import Video

__all__ = ["Audio", "Cached", "Example", "Image", "Json", "Npy", "Npz", "Pad", "Pt", "Safetensors", "Text", "Video"]

# Pickles name these classes here, so that they outlive a move of the private modules.
for _name in __all__:
    globals()[_name].__module__ = __name__
