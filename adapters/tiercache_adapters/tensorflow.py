"""tiercache for TensorFlow: the loader as a `tf.data.Dataset`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._loader.collation import Positional
from tiercache.decoders import Pad
from tiercache.errors import ConfigError, SampleError
from tiercache_adapters import numpy
from tiercache_adapters._arrays import PipelineFeeder, field_of, fields_of, is_numeric

__all__ = ["Loader"]

_tf = require("tensorflow", "tensorflow")


def _array(name: object, value: Any) -> Any:
    """A field as TensorFlow takes it. Strings are objects, since NumPy's own lose their trailing zero bytes."""
    if is_numeric(value):
        return value
    if isinstance(value, Mapping):
        return {key: _array(key, item) for key, item in value.items()}
    if isinstance(value, Positional | tuple):
        return tuple(_array(number, item) for number, item in enumerate(value))
    if isinstance(value, list) and all(isinstance(item, bytes | str) for item in value):
        return np.array(value, object)
    if not isinstance(value, list) and is_numeric(array := np.asarray(value)):
        return array
    held = {type(item).__name__ for item in value} if isinstance(value, list) else {type(value).__name__}
    raise SampleError(
        f"the field {name!r} makes no tensor, since it holds {' and '.join(sorted(held))}: "
        "make it numbers or strings in a transform, or name only the other fields in to_dataset"
    )


def _element(batch: Any, fields: Any) -> Any:
    if fields is None:
        return _array(0, batch)
    named = fields_of(batch)
    if isinstance(fields, str | int):
        return _array(fields, field_of(named, fields))
    return _tf.nest.map_structure(lambda name: _array(name, field_of(named, name)), fields)


def _leaves(value: Any, path: str = "batch") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{path}[{key!r}]")
    else:
        yield path, value


def _open_axes(fields: Mapping[Any, Any], pads: Mapping[str, Pad]) -> Iterator[tuple[int, int]]:
    """The id of each array that is padded to its batch's longest, and the axis."""
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _open_axes(value, pads)
        elif name in pads and pads[name].length is None and is_numeric(value):
            yield id(value), 1 + pads[name].axis % max(1, value.ndim - 1)


def _options() -> Any:
    options = _tf.data.Options()
    # Either would read ahead unasked, and so put the loader's state ahead of the training loop.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    options.experimental_distribute.auto_shard_policy = _tf.data.experimental.AutoShardPolicy.OFF
    return options


class _Passes:
    """The generator under `repeat().take(len(loader))`, which states a cardinality without asserting it.

    A resumed pass is shorter. `repeat` then starts the generator again at once, and ends if it is empty.
    """

    def __init__(self, loader: "Loader", fields: Any, spec: Any) -> None:
        self._loader, self._fields = loader, fields
        self._specs = dict(_leaves(spec))
        self._has_run_out = False
        self._fitting_form: object = None

    def __call__(self) -> Iterator[Any]:
        has_run_out, self._has_run_out = self._has_run_out, False
        count = 0
        for batch in () if has_run_out else self._loader:
            count += 1
            yield self._checked(_element(batch, self._fields))
        self._has_run_out = count > 0

    def _checked(self, element: Any) -> Any:
        """Check a batch against the element spec, since TensorFlow's own error names neither field nor remedy."""
        arrays = dict(_leaves(element))
        form = [(path, array.dtype, array.shape) for path, array in arrays.items()]
        if form == self._fitting_form:
            return element
        if arrays.keys() != self._specs.keys():
            raise SampleError(
                f"a batch has the fields {list(arrays)}, and the element spec {list(self._specs)}: "
                "give every sample the same fields, or name those that all have in to_dataset"
            )
        for path, spec in self._specs.items():
            array = arrays[path]
            if not spec.shape.is_compatible_with(array.shape) or not _fits(array, spec.dtype):
                raise SampleError(
                    f"{path} is {array.dtype} of shape {array.shape}, which does not fit {spec}: "
                    "pass to_dataset a spec with the widest dtype, and None for the sizes that vary"
                )
        self._fitting_form = form
        return element


def _fits(array: NDArray[Any], dtype: Any) -> bool:
    is_text = array.dtype == object
    return is_text == (dtype == _tf.string) and np.can_cast(array.dtype, dtype.as_numpy_dtype, "same_kind")


class Loader(PipelineFeeder, numpy.Loader):
    """A `tiercache_adapters.numpy.Loader`, with the same arguments, that can become a `tf.data.Dataset`."""

    def to_dataset(self, fields: Any = None, *, spec: Any = None) -> Any:
        """Return a `tf.data.Dataset` of batches. Each iteration is the loader's next pass.

        `fields` is a field's name, or tuples and dicts of names, and each element has that structure. By default it is
        the whole batch. Unless `spec` gives the element spec, the first batch is read now to learn it.
        """
        fields = tuple(fields) if isinstance(fields, list) else fields
        if spec is None:
            spec = self._spec(fields)
        elif not all(isinstance(part, _tf.TensorSpec) for part in _tf.nest.flatten(spec)):
            raise ConfigError(f"spec cannot be {spec!r}: it must be tf.TensorSpecs, in the form of an element")
        passes = _tf.data.Dataset.from_generator(_Passes(self, fields, spec), output_signature=spec)
        return passes.repeat().take(len(self)).with_options(_options())

    def _spec(self, fields: Any) -> Any:
        order = self.settled_schedule().order
        if not order.steps:
            raise ConfigError(f"{order.layout.samples} samples make no batch to learn the element spec from: pass spec")
        with copy.copy(self) as probe:
            probe._schedule = schedule = copy.copy(self._schedule)
            schedule.restart(schedule.epoch)
            schedule.limit = 1
            batch = next(iter(probe))
        open_axes = dict(_open_axes(fields_of(batch), self._pipeline.collator.pads))
        is_even = order.is_even(self._schedule.epoch)

        def spec_of(array: NDArray[Any]) -> Any:
            rows = order.batch_size if is_even and array.shape[:1] == (order.batch_size,) else None
            dtype = _tf.string if array.dtype == object else _tf.as_dtype(array.dtype)
            sizes = [None if axis == open_axes.get(id(array)) else size for axis, size in enumerate(array.shape)]
            return _tf.TensorSpec([rows, *sizes[1:]] if sizes else [], dtype)

        return _tf.nest.map_structure(spec_of, _element(batch, fields))
