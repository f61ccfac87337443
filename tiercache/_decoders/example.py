"""The decoder for `tf.train.Example` records. It describes their messages to protobuf itself, without TensorFlow."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tiercache._base.extras import require
from tiercache._base.sample_errors import MisfitError
from tiercache._decoders.decoder import Decoder, Features, checked_bytes, decoded
from tiercache._decoders.images.masks import MaskCheck
from tiercache._decoders.kinds import refusal
from tiercache._decoders.padding import Pad, paddings
from tiercache.errors import ConfigError, SampleError

# Each message's fields, numbered from 1. On the wire a map is a list of pairs, and an Example is
# a SequenceExample without lists.
_MESSAGES = {
    "Bytes": ["repeated bytes value"],
    "Floats": ["repeated float value"],
    "Ints": ["repeated int64 value"],
    "Feature": ["optional Bytes bytes_list", "optional Floats float_list", "optional Ints int64_list"],
    "Named": ["optional string name", "optional Feature feature"],
    "Features": ["repeated Named entries"],
    "Steps": ["repeated Feature features"],
    "NamedSteps": ["optional string name", "optional Steps steps"],
    "Lists": ["repeated NamedSteps entries"],
    "Example": ["optional Features features", "optional Lists lists"],
}


@functools.cache
def _message_class() -> Any:
    descriptors = require("google.protobuf.descriptor_pb2", "tfrecord")
    file = descriptors.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (label, kind, field) in enumerate(map(str.split, fields), start=1):
            is_message = kind in _MESSAGES
            typed = (
                {"type": "TYPE_MESSAGE", "type_name": f".{kind}"} if is_message else {"type": f"TYPE_{kind.upper()}"}
            )
            message.field.add(name=field, number=number, label=f"LABEL_{label.upper()}", **typed)
    pool = require("google.protobuf.descriptor_pool", "tfrecord").DescriptorPool()
    pool.Add(file)
    return require("google.protobuf.message_factory", "tfrecord").GetMessageClass(pool.FindMessageTypeByName("Example"))


def _parsed(data: bytes) -> Any:
    try:
        example = _message_class().FromString(data)
    except require("google.protobuf.message", "tfrecord").DecodeError:
        example = None
    else:
        size = example.ByteSize()
        example.DiscardUnknownFields()  # protobuf takes almost any other message for this one
    if example is None or example.ByteSize() < size:
        raise refusal(
            data, "Example", f"these {len(data)} bytes are not a tf.train.Example, or are cut short or damaged"
        )
    return example


def _value(feature: Any) -> Any:
    """Return a feature's value if it has exactly one, and otherwise an array or a list of them."""
    if feature.HasField("bytes_list"):
        values = list(feature.bytes_list.value)
        return values[0] if len(values) == 1 else values
    if feature.HasField("int64_list"):
        numbers = feature.int64_list.value
        return numbers[0] if len(numbers) == 1 else np.array(numbers, np.int64)
    floats = np.array(feature.float_list.value, np.float32)
    return floats[0] if len(floats) == 1 else floats


def _steps(features: Any) -> Any:
    values = list(map(_value, features))
    is_numeric = not any(isinstance(value, bytes | list) for value in values)
    return np.array(values) if values and is_numeric and len(set(map(np.shape, values))) == 1 else values


class Example(Decoder):
    """Decodes a `tf.train.Example` or `SequenceExample` to a dict of its features. It needs the `tfrecord` extra.

    A feature with one value is a number or `bytes`; any other is an int64 or float32 array, or a list of `bytes`.
    The loader collates each feature by itself, into a dict.

    Args:
        decode: Maps a feature to a decoder or any callable. The other features are kept as they are.
    """

    def __init__(self, decode: Mapping[str, Callable[[Any], Any]] | None = None) -> None:
        if decode is not None and not (isinstance(decode, Mapping) and all(map(callable, decode.values()))):
            raise ConfigError(f'Example cannot take {decode!r}: map features to decoders, like {{"image": Image(224)}}')
        self.decoders = dict(decode or {})
        self._masks = MaskCheck(self.decoders)
        _message_class()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_masks": None}  # no private classes

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _masks=MaskCheck(state["decoders"]))

    def __repr__(self) -> str:
        return f"Example({self.decoders or ''})"

    def paddings(self, name: str) -> dict[str, Pad]:
        return paddings(self.decoders)

    def decode(self, data: bytes, seed: int, out: NDArray[Any] | None = None) -> Features:
        example = _parsed(checked_bytes(data, "an Example"))
        single = {entry.name: _value(entry.feature) for entry in example.features.entries}
        lists = {entry.name: _steps(entry.steps.features) for entry in example.lists.entries}
        if both := single.keys() & lists.keys():
            raise MisfitError(f"{min(both)!r} names both a feature and a list of them: decode it with TensorFlow")
        features = Features(sorted((single | lists).items()))
        if misfit := self._masks.misfit(features):
            raise misfit
        for name, decoder in self.decoders.items():
            if name not in features:
                raise MisfitError(f"it has no feature {name!r} to decode, only {', '.join(features)}")
            try:
                features[name] = decoded(decoder, features[name], seed)
            except SampleError as error:
                raise type(error)(f"in the feature {name!r}, {error}") from error
        return features
