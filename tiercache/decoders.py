"""Built-in decoders, for `Loader(decode=...)` or to call on a file's bytes."""

from tiercache._data.images.image import Image

__all__ = ["Image"]
