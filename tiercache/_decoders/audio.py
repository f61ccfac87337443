"""The decoder for sound files."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError, RecipeError
from tiercache._base.units import GIB
from tiercache._decoders import rates
from tiercache._decoders.decoder import Decoder, checked_bytes
from tiercache._decoders.kinds import refusal
from tiercache._decoders.wav import with_true_sizes
from tiercache.errors import SampleError

_MAX_DECODED_BYTES = 4 * GIB


class Audio(Decoder):
    """Decodes a WAV or FLAC file to float32 `[channels, frames]`, with full scale at 1. It needs the `audio` extra.

    Args:
        sample_rate: The frames a second that every file has. Nothing is resampled: another rate raises `SampleError`.
            None takes any rate, but a loader refuses a batch that mixes rates.
        mono: Average the channels into one.
    """

    ragged_axis = -1

    def __init__(self, sample_rate: int | None = None, *, mono: bool = False) -> None:
        self._sample_rate = None if sample_rate is None else whole_number(sample_rate, "sample_rate", 1)
        self._is_mono = one_of(mono, "mono", (False, True))
        require("soundfile", "audio")

    def __repr__(self) -> str:
        return f"Audio({self._sample_rate}, mono={self._is_mono})"

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> NDArray[np.float32]:
        soundfile, data = require("soundfile", "audio"), checked_bytes(data, "sound")
        try:
            with soundfile.SoundFile(io.BytesIO(with_true_sizes(data))) as file:
                frames = self._read(file)
        except soundfile.LibsndfileError as error:
            problem = f"these {len(data)} bytes are not a WAV or FLAC file, or are cut short or damaged"
            raise refusal(data, "Audio", f"{problem}: {error.error_string}") from None
        return np.ascontiguousarray((frames.mean(axis=1, keepdims=True) if self._is_mono else frames).T)

    def _read(self, file: Any) -> NDArray[np.float32]:
        if self._sample_rate not in (None, file.samplerate):
            raise RecipeError(
                f"its sample rate is {file.samplerate} Hz, not {self._sample_rate}: "
                "give decoders.Audio that rate, or resample in a decoder of your own"
            )
        if file.frames * file.channels * 4 > _MAX_DECODED_BYTES:
            raise MisfitError("the sound file states no length, or one over 4 GiB decoded: encode it again, in parts")
        frames: NDArray[np.float32] = file.read(dtype="float32", always_2d=True)
        if file.format == "FLAC" and len(frames) < file.frames:
            raise SampleError(f"the FLAC file is cut short: it has {len(frames)} of {file.frames} frames")
        rates.note(file.samplerate)
        return frames
