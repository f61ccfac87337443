"""What a `Loader` does for Lightning, which calls it without saying who it is."""

from types import FrameType
from typing import Any

_PACKAGES = ("lightning.", "pytorch_lightning.", "lightning_fabric.")


def is_caller(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGES)


def _loop(frame: FrameType) -> Any:
    """Return the loop that has called the function which sets a sampler's epoch."""
    return frame.f_back.f_locals.get("self") if frame.f_back else None


def is_within_an_epoch(frame: FrameType) -> bool:
    """Say whether the fit loop is going on with an epoch that it had begun before its checkpoint."""
    progress = getattr(getattr(_loop(frame), "epoch_loop", None), "batch_progress", None)
    return bool(progress and progress.current.ready and not progress.is_last_batch)


def restore_pending_states(frame: FrameType) -> None:
    """Have the fit loop that is starting an epoch load the checkpoint's loader states, if it has not yet.

    It loads them when it sets up its data. A model that reads `estimated_stepping_batches` has that done before the
    checkpoint is read, and the epoch would then begin again at its first batch.
    """
    if getattr(loop := _loop(frame), "_combined_loader_states_to_load", None):
        loop._load_combined_loader_states()
