"""Decoders for text, JSON and NumPy's files."""

import io
import json
import re
from typing import Any

import numpy as np
import webencodings
from numpy.typing import NDArray

from tiercache._base.arguments import one_of
from tiercache._base.sample_errors import MisfitError, UnrecognisedError
from tiercache._decoders.decoder import Decoder, checked_bytes
from tiercache._decoders.kinds import refusal
from tiercache.errors import SampleError

_WHOLE_NUMBER = re.compile(r"\s*[0-9]+\s*")


def _text(data: object, what: str, decoder: str) -> str:
    if isinstance(data, str):
        return data
    try:
        text: str = webencodings.decode(raw := checked_bytes(data, what), "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        raise refusal(raw, decoder, f"{what} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Text(Decoder):
    """Decodes UTF-8 or UTF-16 text to a `str`, without a byte order mark, and with every line ending as a newline."""

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> str:
        return _text(data, "the field", "Text")


class Json(Decoder):
    """Decodes a JSON value. It also reads WebDataset's `.cls` files, which hold a number."""

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Any:
        text = _text(data, "the JSON", "Json")
        try:
            return int(text) if _WHOLE_NUMBER.fullmatch(text) else json.loads(text)  # JSON forbids the zeros of 007
        except (ValueError, RecursionError) as error:
            kind = SampleError if text.lstrip().startswith(("{", "[")) else UnrecognisedError
            raise kind(f"the JSON is not valid ({error}): it starts with {text[:20]!r}") from None


class Npy(Decoder):
    """Decodes a `.npy` file to a NumPy array.

    Args:
        allow_pickle: Load arrays of Python objects, which can run any code. Only for data that you trust.
    """

    def __init__(self, *, allow_pickle: bool = False) -> None:
        self._allows_pickle = one_of(allow_pickle, "allow_pickle", (False, True))

    def __repr__(self) -> str:
        return f"Npy(allow_pickle={self._allows_pickle})"

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> NDArray[Any]:
        file = io.BytesIO(data := checked_bytes(data, "an array"))
        if not data.startswith(np.lib.format.MAGIC_PREFIX):
            raise refusal(data, "Npy", f"these {len(data)} bytes are not a .npy file: they start with {data[:12]!r}")
        try:
            array = np.lib.format.read_array(file, allow_pickle=self._allows_pickle)
        except Exception as error:  # a damaged header fails in many ways, and with a huge shape as MemoryError
            if "allow_pickle=False" in str(error):
                raise MisfitError(
                    "the array is pickled, so loading it could run any code: "
                    "if you trust it, use decoders.Npy(allow_pickle=True)"
                ) from None
            raise SampleError(f"the .npy file is cut short or damaged: {error}") from error
        if file.tell() < len(data):
            raise SampleError(f"the .npy file is damaged: {len(data) - file.tell()} bytes follow its array")
        return array
