"""tiercache for NVIDIA DALI: an external source of encoded samples."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from tiercache._base.arguments import whole_number
from tiercache._base.extras import require
from tiercache._base.units import KIB
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters import numpy
from tiercache_adapters._arrays import PipelineFeeder, field_of, fields_of, is_numeric

__all__ = ["Loader"]

_dali = require("nvidia.dali", "dali")

_LENT_SAMPLE_BYTES = 16 * KIB  # DALI takes longer to borrow a smaller sample than to copy it


def _samples(name: object, value: Any) -> Any:
    """A field as DALI takes it: one array, or a view of each sample's bytes."""
    if is_numeric(value):
        return value
    if isinstance(value, list) and all(isinstance(item, bytes | str) for item in value):
        tensors = [_dali.tensors.TensorCPU(item.encode() if isinstance(item, str) else item) for item in value]
        return _dali.tensors.TensorListCPU(tensors, contiguous=False)  # DALI would check a list item by item
    held = {type(item).__name__ for item in value} if isinstance(value, list) else {type(value).__name__}
    raise SampleError(
        f"DALI cannot take the field {name!r}, which holds {' and '.join(sorted(held))}: "
        "make it numbers or bytes in a transform"
    )


class Loader(PipelineFeeder, numpy.Loader):
    """A `tiercache_adapters.numpy.Loader`, with the same arguments, that can feed a DALI pipeline."""

    _is_feeding = _is_named = False
    """Whether DALI is taking a pass, and whether `set_epoch` has named the latest that it began."""
    _fed_epoch: int | None = None
    _next_epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the epoch of the next pass. A pass that DALI has begun to prefetch goes on."""
        if (epoch := whole_number(epoch, "epoch", 0)) == self._fed_epoch and (self._is_feeding or not self._is_named):
            self._is_named = True
        elif self._is_feeding:
            self._next_epoch = epoch
        else:
            super().set_epoch(epoch)

    def _fed(self) -> Iterator[Any]:
        epoch, self._next_epoch = self._next_epoch, None
        if epoch is not None:
            super().set_epoch(epoch)
        self._is_named = self._schedule.is_pinned
        try:
            for batch in self:
                self._is_feeding, self._fed_epoch = True, self._tally.epoch
                yield batch
        finally:
            self._is_feeding = False

    def external_source(self, *fields: str | int, **options: Any) -> Any:
        """Return a list with a DALI node for each of `fields`. Call it inside a pipeline's definition.

        The pipeline raises `StopIteration` after each pass, and `reset()` starts the next. `options` go to
        `fn.external_source`.
        """
        pipeline, order = _dali.Pipeline.current(), self._schedule.order
        batch_size, is_large = order.batch_size, order.layout.size_bytes >= _LENT_SAMPLE_BYTES * order.layout.samples
        if pipeline is None or not fields:
            raise ConfigError('call external_source in a pipeline_def, with the fields it gives: ("image", "label")')
        if pipeline.max_batch_size < batch_size:
            raise ConfigError(
                f"the pipeline's batch_size is {pipeline.max_batch_size}, and the loader's {batch_size}: give both one"
            )
        if options.get("parallel"):
            raise ConfigError("parallel=True would hide the loader in another process: leave it out, it has threads")

        # DALI would copy each batch on the training thread, holding the GIL. So it borrows those that it has queued.
        lent: deque[list[Any]] = deque(maxlen=pipeline.cpu_queue_size * pipeline.gpu_queue_size + 1)
        defaults = {"cycle": "raise", "batch": True, "no_copy": is_large and options.get("device", "cpu") == "cpu"}

        def batches() -> Iterator[list[Any]]:
            for batch in map(fields_of, self._fed()):
                lent.append([_samples(name, field_of(batch, name)) for name in fields])
                yield lent[-1]

        return _dali.fn.external_source(batches, len(fields), **defaults | options)
