"""The public decoder whose results the cache keeps."""

import functools
import logging
import uuid
from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from tiercache._base.fingerprint import wary_fingerprint
from tiercache._decoders.decoder import Decoder, decoded
from tiercache._decoders.example import Example
from tiercache._decoders.images.image import Image
from tiercache._decoders.padding import Pad
from tiercache.errors import ConfigError

log = logging.getLogger("tiercache")

_VERSION = 1


class Cached(Decoder):
    """Has a loader keep a deterministic decoder's results in the cache's unused room, for later epochs and other jobs.

    A result belongs to one version of its source, to `name`, and to the function's code and the values that it uses.
    So a changed function computes its results anew. Nothing is pickled.

    Args:
        fn: A decoder or any callable. It returns arrays, CPU tensors, bytes, text or numbers, also in lists, tuples
            and dicts.
        name: Names the results. Change it when something changes that only the outside knows, such as a file that
            `fn` reads.
    """

    def __init__(self, fn: Callable[[Any], Any], name: str) -> None:
        if isinstance(fn, type) or not callable(fn):
            raise ConfigError(f'Cached cannot take {fn!r}: pass a function or a decoder, like Cached(mel, "mel-80")')
        if not isinstance(name, str) or not name:
            raise ConfigError(f'name={name!r} is not valid: Cached needs a name for the results, such as "mel-80"')
        if _is_random(fn):
            raise ConfigError(
                f"Cached would repeat one random crop or flip of {fn!r} in every epoch: pass cache=True to Image"
            )
        self.fn, self.name = fn, name
        self.ragged_axis = fn.ragged_axis if isinstance(fn, Decoder) else 0

    def __call__(self, data: bytes) -> Any:
        say_unkept("when it is called outside a loader's decode")
        return super().__call__(data)

    def __repr__(self) -> str:
        return f"Cached({self.fn!r}, {self.name!r})"

    def recipe(self) -> str:
        """Return the cache's name for how the results are made, from the function as it is now."""
        fingerprint, unseen = wary_fingerprint((self.name, self.fn))
        if unseen:
            _say_unshared(self.name, ", ".join(unseen))
        return f"results {_VERSION} {uuid.uuid4().hex if unseen else fingerprint}"

    def paddings(self, name: str) -> dict[str, Any]:
        return self.fn.paddings(name) if isinstance(self.fn, Decoder) else {}

    def decode(self, data: Any, seed: int, out: NDArray[Any] | None = None) -> Any:
        return decoded(self.fn, data, seed)


def _is_random(decoder: object) -> bool:
    if isinstance(decoder, Example):
        return any(map(_is_random, decoder.decoders.values()))
    if isinstance(decoder, Pad):
        return _is_random(decoder.decoder)
    return isinstance(decoder, Image) and (decoder.geometry.random or decoder.geometry.flip)


@functools.cache
def say_unkept(where: str) -> None:
    log.warning("tiercache: Cached keeps no results %s, so it calls its function each time", where)


@functools.cache
def _say_unshared(name: str, types: str) -> None:
    log.warning(
        "tiercache: the function of Cached(..., %r) uses an object whose settings cannot be seen (%s), so its results "
        "serve only this loader. To share them with later jobs, make that object inside a function that it calls",
        *(name, types),
    )
