"""Values as MessagePack, with their types. Reading one runs no code.

A number, a text, bytes or None stands for itself. Any other value is a list that starts with the name of its kind.
"""

import sys
from typing import Any

import msgspec
import numpy as np

from tiercache._base.extras import require
from tiercache._decoders.decoder import Features

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "Features": Features, "bytearray": bytearray}


def encoded(value: Any) -> bytes:
    """Return a value's bytes, or raise `TypeError`, which says what could not be encoded."""
    try:
        return msgspec.msgpack.encode(_tree(value))
    except (OverflowError, UnicodeError) as error:
        raise TypeError(f"a number or a text that MessagePack cannot hold ({error})") from None


def value_of(data: bytes) -> Any:
    """Return a new copy of the value that was encoded."""
    return _value(msgspec.msgpack.decode(data))


def _tree(value: Any) -> Any:
    # A subclass would come back as its base, so only the very types are taken.
    if (kind := type(value)) in _PLAIN:
        return value
    if kind in _CONTAINERS.values():
        return [kind.__name__, *map(_tree, value.items() if isinstance(value, dict) else value)]
    if kind is np.ndarray or isinstance(value, np.generic):
        if value.dtype.kind not in "biufcmMSU":
            raise TypeError(f"an array of the dtype {value.dtype}")
        return ["array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape, value.tobytes()]
    if (torch := sys.modules.get("torch")) and kind is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        flat = value.new_empty(value.numel()).copy_(value.detach().reshape(-1))
        return ["tensor", str(value.dtype).removeprefix("torch."), [*value.shape], flat.view(torch.uint8).numpy().data]
    raise TypeError(f"a {kind.__name__}" + (f" on {value.device}" if getattr(value, "is_cuda", False) else ""))


def _value(tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, *parts = tree
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(_value, parts))
    dtype, shape, data = parts
    if kind == "tensor":
        torch = require("torch", "torch")
        flat = torch.empty(shape, dtype=getattr(torch, dtype)).reshape(-1)
        flat.view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
        return flat.reshape(shape)
    array = np.ndarray(shape, dtype, data).copy()
    return array if kind == "array" else array[()]
