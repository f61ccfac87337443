"""The decoder for sound files."""

import io
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.arguments import one_of, whole_number
from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError, RecipeError
from tiercache._decoders.decoder import Decoder, checked_bytes
from tiercache._decoders.kinds import refusal
from tiercache._decoders.sound_tracks import MAX_DECODED_BYTES, TOO_LONG, Sound, planar, sound_of_file
from tiercache._decoders.wav import with_true_sizes
from tiercache.errors import ConfigError, SampleError

_MPEG_4_OR_AAC = re.compile(rb"....ftyp(?!avi[fs]|hei|m[is]f1)|\xff[\xf0\xf1\xf8\xf9]", re.DOTALL)
_MAX_RATE_RATIO = 1000


def _tag_bytes(data: bytes) -> int:
    """Return the length of the ID3 tag that a file starts with, whose size has seven bits in each of four bytes."""
    return 10 + sum(byte << 7 * place for place, byte in enumerate(data[9:5:-1])) if data.startswith(b"ID3") else 0


class Audio(Decoder):
    """Decodes a WAV or FLAC file to float32 `[channels, frames]`, with full scale at 1. It needs the `audio` extra.

    With the `video` extra too, it decodes M4A and AAC files, and the sound of an MP4 file.

    Args:
        sample_rate: The frames a second of every result. Without `resample`, another rate raises `SampleError`.
            None takes any rate, but a loader refuses a batch that mixes rates.
        mono: Average the channels into one.
        resample: Convert files of other rates to `sample_rate`, with soxr's high quality.
    """

    ragged_axis = -1

    def __init__(self, sample_rate: int | None = None, *, mono: bool = False, resample: bool = False) -> None:
        self._sample_rate = None if sample_rate is None else whole_number(sample_rate, "sample_rate", 1)
        self._is_mono = one_of(mono, "mono", (False, True))
        self._resamples = one_of(resample, "resample", (False, True))
        if self._resamples and sample_rate is None:
            raise ConfigError("resample=True needs the rate to convert to, as in Audio(16000, resample=True)")
        for module in ("soundfile", *["soxr"] * self._resamples):
            require(module, "audio")

    def __repr__(self) -> str:
        return f"Audio({self._sample_rate}, mono={self._is_mono}, resample={self._resamples})"

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> NDArray[np.float32]:
        data = checked_bytes(data, "sound")
        read = sound_of_file if _MPEG_4_OR_AAC.match(data, _tag_bytes(data)) else self._read
        return self._converted(*read(data))[0]

    def _read(self, data: bytes) -> Sound:
        soundfile = require("soundfile", "audio")
        try:
            with soundfile.SoundFile(io.BytesIO(with_true_sizes(data))) as file:
                self._check(file.samplerate, file.frames * file.channels)
                frames = file.read(dtype="float32", always_2d=True)
                if file.format == "FLAC" and len(frames) < file.frames:
                    raise SampleError(f"the FLAC file is cut short: it has {len(frames)} of {file.frames} frames")
                return frames, file.samplerate
        except soundfile.LibsndfileError as error:
            problem = f"these {len(data)} bytes are not a WAV or FLAC file, or are cut short or damaged"
            raise refusal(data, "Audio", f"{problem}: {error.error_string}") from None

    def _check(self, stored_rate: int, values: int) -> None:
        rate = self._sample_rate or stored_rate
        if rate != stored_rate and not self._resamples:
            raise RecipeError(
                f"its sample rate is {stored_rate} Hz, not {self._sample_rate}: "
                "give decoders.Audio that rate, or resample=True"
            )
        if not 1 / _MAX_RATE_RATIO <= rate / stored_rate <= _MAX_RATE_RATIO:
            raise MisfitError(f"its sample rate of {stored_rate} Hz is over {_MAX_RATE_RATIO} times from {rate} Hz")
        if values * max(1, rate / stored_rate) * 4 > MAX_DECODED_BYTES:
            raise MisfitError(TOO_LONG)

    def _converted(self, frames: NDArray[np.float32], rate: int) -> tuple[NDArray[np.float32], int]:
        """Return decoded `[frames, channels]` as this decoder gives them, and their rate then."""
        self._check(rate, frames.size)
        frames = frames.mean(axis=1, keepdims=True) if self._is_mono else frames
        if self._sample_rate not in (None, rate):
            frames = require("soxr", "audio").resample(frames, rate, self._sample_rate, "HQ")
        return planar(frames, self._sample_rate or rate)
