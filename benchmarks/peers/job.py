"""What a contender is asked to load, and the work that it does on each sample."""

import io
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

WINDOW = 2048
PIECE_BYTES = 1_000_000
DECODED = ("crops", "centres")
_TAIL_BYTES = 8


@dataclass(frozen=True)
class Job:
    source: str  # the name of a data set in `stage`
    url: str
    directory: Path  # the same files, on the local disk
    samples: str  # "bytes", random "crops", "centres", "windows", or "pieces" of one file
    cache: Path  # a directory that is this contender's alone
    warm: bool
    workers: int | None
    options: dict = field(default_factory=dict)

    @property
    def batch_size(self):
        return 256 if self.samples == "windows" else 64


def mark(data):
    """Tells one sample's bytes from another's, at almost no cost."""
    return hash((int.from_bytes(data[-_TAIL_BYTES:]), len(data)))


def _read(data):
    """A peer's worker makes real `bytes`, and need not send them to the trainer: it sends their mark."""
    return mark(bytes(data))


def transform(job):
    """What every peer does to a JPEG's bytes."""
    if job.samples == "bytes":
        return _read
    from benchmarks.local import centre, crop

    cut = crop if job.samples == "crops" else centre
    return lambda data: cut(io.BytesIO(data))


def marks(job, batch, every):
    """The marks of a batch's first sample, or of every one. Raises for a batch of the wrong kind."""
    chosen = batch if every else batch[:1]
    if isinstance(chosen, list):
        if any(type(sample) is not bytes for sample in chosen):
            raise TypeError(f"a batch holds {type(chosen[0]).__name__}, not bytes")
        return [mark(sample) for sample in chosen]
    array = chosen.numpy()
    expected = {"bytes": ((), np.int64), "windows": ((WINDOW,), np.uint16)}
    expected |= dict.fromkeys(DECODED, ((3, 224, 224), np.uint8))
    if (array.shape[1:], array.dtype) != expected[job.samples]:
        raise TypeError(f"a batch of {job.samples} holds {array.dtype} {array.shape[1:]}")
    if job.samples == "bytes":
        return array.tolist()
    if job.samples in DECODED:
        return [hash(sample[:, ::32, ::32].tobytes()) for sample in array]
    return [mark(sample.tobytes()) for sample in array]
