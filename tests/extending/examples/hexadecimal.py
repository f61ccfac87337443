"""A decoder for bytes that are written as hexadecimal digits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._decoders.decoder import Decoder, checked_bytes
from tiercache._decoders.kinds import refusal


class Hex(Decoder):
    """Hexadecimal digits as an array of uint8."""

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> NDArray[np.uint8]:
        data = checked_bytes(data, "the digits")
        try:
            return np.frombuffer(bytes.fromhex(data.decode()), np.uint8)
        except ValueError as error:
            raise refusal(data, "Hex", f"these are not hexadecimal digits: {error}") from None
