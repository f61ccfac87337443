"""The decoder for sound files."""

import io
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._base.units import GIB
from tiercache._data.arguments import one_of, whole_number
from tiercache._data.decoder import Decoder, checked_bytes
from tiercache.errors import SampleError

_MAX_DECODED_BYTES = 4 * GIB
_CHUNK = struct.Struct("<4sI")
# Programs that write a WAV file to a pipe cannot know its length, and state about 2 or 4 GiB.
_UNKNOWN_LENGTH = 0x7FFF0000


def _check_wav_is_whole(data: bytes) -> None:
    """libsndfile gives what is left of a cut WAV file, without complaint."""
    at, long_length = 12, None
    while at + _CHUNK.size <= len(data):
        name, length = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        if name == b"ds64":  # where RF64 keeps its lengths
            long_length = int.from_bytes(data[at + 8 : at + 16], "little")
        if name == b"data":
            length = long_length or length
            if len(data) - at < length < _UNKNOWN_LENGTH:
                raise SampleError(f"the WAV file is cut short: it has {len(data) - at} of {length} bytes of sound")
            return
        at += length + length % 2
    if data.startswith(b"data", at):
        raise SampleError("the WAV file is cut short, in its header")


class Audio(Decoder):
    """Decodes a WAV or FLAC file to float32 `[channels, frames]`, with full scale at 1. It needs the `audio` extra.

    Args:
        sample_rate: The frames a second that every file has. Nothing is resampled: another rate raises `SampleError`.
            None takes any rate.
        mono: Average the channels into one.
    """

    _ragged_axis = -1

    def __init__(self, sample_rate: int | None = None, *, mono: bool = False) -> None:
        self._sample_rate = None if sample_rate is None else whole_number(sample_rate, "sample_rate", 1)
        self._is_mono = one_of(mono, "mono", (False, True))
        require("soundfile", "audio")

    def __repr__(self) -> str:
        return f"Audio({self._sample_rate}, mono={self._is_mono})"

    def _decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> NDArray[np.float32]:
        soundfile, data = require("soundfile", "audio"), checked_bytes(data, "sound")
        if data.startswith((b"RIFF", b"RF64")):
            _check_wav_is_whole(data)
        try:
            with soundfile.SoundFile(io.BytesIO(data)) as file:
                frames = self._read(file)
        except soundfile.LibsndfileError as error:
            raise SampleError(
                f"these {len(data)} bytes are not a WAV or FLAC file, or are cut short or damaged: {error.error_string}"
            ) from None
        return np.ascontiguousarray((frames.mean(axis=1, keepdims=True) if self._is_mono else frames).T)

    def _read(self, file: Any) -> NDArray[np.float32]:
        if self._sample_rate not in (None, file.samplerate):
            raise SampleError(
                f"its sample rate is {file.samplerate} Hz, not {self._sample_rate}: "
                "give decoders.Audio that rate, or resample in a decoder of your own"
            )
        if file.frames * file.channels * 4 > _MAX_DECODED_BYTES:
            raise SampleError("the sound file states no length, or one over 4 GiB decoded: encode it again, in parts")
        frames: NDArray[np.float32] = file.read(dtype="float32", always_2d=True)
        if file.format == "FLAC" and len(frames) < file.frames:
            raise SampleError(f"the FLAC file is cut short: it has {len(frames)} of {file.frames} frames")
        return frames
