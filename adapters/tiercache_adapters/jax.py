"""tiercache for JAX: batches that are on their devices before they are asked for."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._loader.collation import Positional
from tiercache._loader.loader import BaseLoader
from tiercache.errors import ConfigError, DatasetError, SampleError
from tiercache_adapters._arrays import NumpyArrays, fields_of, is_numeric

__all__ = ["Loader"]

_jax = require("jax", "jax")


def _mapped(value: Any, change: Callable[[object, Any], Any], name: object = 0) -> Any:
    """`value` with each field in it changed. A list is one field, with an entry for each sample."""
    if isinstance(value, Mapping):
        return {key: _mapped(item, change, key) for key, item in value.items()}
    if not isinstance(value, Positional | tuple):
        return change(name, value)
    items = [_mapped(item, change, number) for number, item in enumerate(value)]
    if isinstance(value, tuple):
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return _positional(None, (items, _mapped(value.flags, change)))


def _positional(_: None, parts: Any) -> Positional:
    batch = Positional(parts[0])
    batch.flags = parts[1]
    return batch


_jax.tree_util.register_pytree_node(Positional, lambda batch: ((list(batch), dict(batch.flags)), None), _positional)


def _padded(batch: Any, sizes: list[int]) -> Any:
    """Pad a short batch to the next of the `sizes` by repeating its last sample, where it has flags to say so."""
    have = len(fields_of(batch).get("__valid__", range(sizes[0])))
    if have == (size := next((size for size in sizes if size >= have), have)):
        return batch
    rows = np.minimum(np.arange(size), have - 1)

    def pad(name: object, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.shape[:1] == (have,):
            return value[rows] & (np.arange(size) < have) if name == "__valid__" else value[rows]
        return [value[row] for row in rows] if isinstance(value, list) and len(value) == have else value

    return _mapped(batch, pad)


def _narrowed(name: object, array: NDArray[Any]) -> NDArray[Any]:
    """Convert to the dtype that JAX would use, and raise where JAX would silently wrap a large integer."""
    dtype = _jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    narrow: NDArray[Any] = array.astype(dtype)
    if dtype.kind in "iu" and (narrow != array).any():
        raise SampleError(
            f"the field {name!r} holds {array[narrow != array][0]}, which JAX's {dtype} cannot: "
            "set jax_enable_x64, or change the field in a transform"
        )
    return narrow


def _thread_settings() -> tuple[object, ...]:
    config = _jax.config
    return config.jax_enable_x64, config.jax_default_device, config.jax_transfer_guard_host_to_device


class _DeviceArrays(NumpyArrays):
    """Delivers batches to `device`, which is a device, a sharding, or None for JAX's default."""

    def __init__(self, device: Any, batch_sizes: list[int], world_size: int) -> None:
        self._batch_sizes, self._world_size = batch_sizes, world_size
        device = _jax.devices()[0] if device is None and _jax.device_count() == 1 else device
        self._sharding = _jax.sharding.SingleDeviceSharding(device) if isinstance(device, _jax.Device) else device
        self._is_split = device is not None and not self._sharding.is_fully_replicated
        self._settings: tuple[object, ...] | None = None

    def adopt_thread(self) -> None:
        self._settings = _thread_settings()

    def suits_this_thread(self) -> bool:
        """Say whether this thread's JAX settings would give the same batches as the loader's threads do."""
        return self._sharding is not None and self._settings == _thread_settings()

    def send(self, batch: Any) -> Any:
        return _mapped(_padded(batch, self._batch_sizes) if self._is_split else batch, self._put)

    def _put(self, name: object, value: Any) -> Any:
        if name == "__index__" or not is_numeric(value):  # indices need more than JAX's 32 bits
            return value
        array = _narrowed(name, value)
        try:
            if self._sharding is None:  # uncommitted, so that it goes wherever a computation is
                return _jax.device_put(array)
            if self._sharding.is_fully_addressable:  # in under half of `device_put`'s time
                return _jax.make_array_from_callback(array.shape, self._sharding, array.__getitem__)
            shape = (len(array) * self._world_size, *array.shape[1:]) if array.ndim else ()
            made = _jax.make_array_from_process_local_data(self._sharding, array)
        except ValueError as error:
            raise ConfigError(
                f"the field {name!r} of shape {array.shape} does not fit the sharding ({error}): "
                "split only the first axis, among a number of devices that divides batch_size"
            ) from None
        if made.shape != shape:
            raise ConfigError(
                f"the sharding makes {made.shape} of {self._world_size} ranks' {array.shape} in the field {name!r}: "
                "give the same rank to processes that hold the same rows, with rank and world_size"
            )
        return made


def _checked(device: Any) -> Any:
    """Call it in the thread that makes the loader, since `jax.default_device` holds only there."""
    device = _jax.config.jax_default_device if device is None else device
    if isinstance(device, str):
        try:
            return _jax.local_devices(backend=device)[0]
        except RuntimeError as error:
            raise ConfigError(f"device cannot be {device!r}: {error}") from None
    if device is not None and not isinstance(device, _jax.sharding.Sharding) and device not in _own_devices(device):
        raise ConfigError(f"device cannot be {device!r}: give one of jax.local_devices(), a platform or a sharding")
    return device


def _own_devices(device: Any) -> list[Any]:
    return list(_jax.local_devices(backend=device.client)) if isinstance(device, _jax.Device) else []


class Loader(BaseLoader):
    """Iterates over batches of JAX arrays. It takes the arguments of `tiercache_adapters.numpy.Loader`, and `device`.

    `device` is a device, a platform's name or a sharding that splits the first axis. A rank is a JAX process.
    """

    def __init__(
        self,
        data: Any,
        batch_size: int | Mapping[Any, int],
        *,
        shuffle: bool | Literal["full"] = False,
        seed: int = 0,
        drop_last: bool = False,
        steps: int | None = None,
        weights: Any = None,
        buckets: Any = None,
        decode: Mapping[str, Callable[[Any], Any]] | None = None,
        transform: Callable[..., Any] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        device: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        job: str | None = None,
        processes: int = 0,
    ) -> None:
        super().__init__(data, batch_size, shuffle, seed, drop_last, steps, rank, world_size, job, weights, buckets)
        order = self._schedule.order
        arrays = _DeviceArrays(_checked(device), order.batch_sizes, order.ranks.world_size)
        self._set_up(arrays, decode, transform, collate, on_error, processes)
        self.dataset = data

    def _group(self) -> tuple[int, int] | None:
        return (_jax.process_index(), _jax.process_count()) if _jax.process_count() > 1 else None

    def _check_agreement(self, facts: dict[str, Any]) -> None:
        digests = np.array([zlib.crc32(repr(value).encode()) for value in facts.values()], np.uint32)
        gathered = require("jax.experimental.multihost_utils", "jax").process_allgather(digests)
        if names := [name for name, column in zip(facts, gathered.T, strict=True) if len(set(column)) > 1]:
            raise DatasetError(
                f"JAX's processes see different manifests or loader settings ({', '.join(names)}): "
                "save one manifest with `tiercache index`, and open it in every process"
            )
