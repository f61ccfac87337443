"""Arrow types: which ones mean the same, and the common type of two that have drifted apart."""

from typing import Any

import numpy as np

from tiercache._base.extras import require

pa = require("pyarrow", "parquet")

TEXTS = (pa.string(), pa.large_string(), pa.string_view())
BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())
LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
LISTS = (pa.ListType, pa.MapType, pa.LargeListType, *LIST_VIEWS)
_UNITS = ("s", "ms", "us", "ns")
_DECIMAL128_DIGITS, _DECIMAL256_DIGITS = 38, 76


class ConflictError(Exception):
    """No type holds the values of both."""


def stored(kind: Any) -> Any:
    """The type of the values themselves, whatever wraps or encodes them."""
    if isinstance(kind, pa.BaseExtensionType):
        return stored(kind.storage_type)
    return stored(kind.value_type) if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType) else kind


def signature(kind: Any) -> str:
    """Return a name that is equal for types that differ only in encoding, and whose records are therefore alike."""
    kind = stored(kind)
    if kind in TEXTS or kind in BINARIES:
        return "string" if kind in TEXTS else "binary"
    if isinstance(kind, pa.MapType):
        return f"map<{signature(kind.key_type)}, {signature(kind.item_type)}>"
    if isinstance(kind, LISTS):
        return f"list<{signature(kind.value_type)}>"
    if isinstance(kind, pa.FixedSizeListType):
        return f"list<{signature(kind.value_type)}>[{kind.list_size}]"
    if isinstance(kind, pa.StructType):
        return f"struct<{', '.join(f'{field.name}: {signature(field.type)}' for field in kind)}>"
    return str(kind)


def has_union(kind: Any) -> bool:
    kind = stored(kind)
    return isinstance(kind, pa.UnionType) or any(has_union(kind.field(at).type) for at in range(kind.num_fields))


def container(kind: Any) -> str | None:
    """Return "map", "list" or "struct" for a stored type of that kind, and None for any other."""
    if isinstance(kind, pa.MapType | pa.StructType):
        return "map" if isinstance(kind, pa.MapType) else "struct"
    return "list" if isinstance(kind, (*LISTS, pa.FixedSizeListType)) else None


def number_type(kind: Any) -> np.dtype[Any] | None:
    """NumPy's type for a column of plain integers, floats or booleans."""
    if isinstance(kind, pa.BaseExtensionType):
        return None
    kind = stored(kind)
    if kind == pa.bool_():
        return np.dtype(bool)
    letter = "f" if pa.types.is_floating(kind) else "i" if pa.types.is_signed_integer(kind) else "u"
    return np.dtype(f"{letter}{kind.bit_width // 8}") if letter == "f" or pa.types.is_integer(kind) else None


def common(kind: Any, other: Any) -> Any:
    """The narrowest type for the values of both, or a `ConflictError`.

    It holds every value exactly, except where 64-bit integers meet floats or integers of the other sign, and where
    durations get a finer unit. Those conversions are checked value by value.
    """
    if signature(kind) == signature(other) or stored(other) == pa.null():
        return kind
    if stored(kind) == pa.null():
        return other
    kind, other = stored(kind), stored(other)
    if container(kind) != container(other):
        raise ConflictError
    match container(kind):
        case "struct":
            return _common_struct(kind, other)
        case "map":
            return pa.map_(common(kind.key_type, other.key_type), common(kind.item_type, other.item_type))
        case "list":
            sizes = {getattr(each, "list_size", -1) for each in (kind, other)}
            return pa.list_(common(kind.value_type, other.value_type), sizes.pop() if len(sizes) == 1 else -1)
    return _common_value(kind, other)


def _common_struct(kind: Any, other: Any) -> Any:
    ours, theirs = ({field.name: field.type for field in each} for each in (kind, other))
    if len(ours) < kind.num_fields or len(theirs) < other.num_fields:  # fields of one name cannot be matched
        raise ConflictError
    return pa.struct([(name, common(ours.get(name, pa.null()), theirs.get(name, pa.null()))) for name in ours | theirs])


def _common_value(kind: Any, other: Any) -> Any:
    types = pa.types

    def both(*tests: Any) -> bool:
        return all(any(test(each) for test in tests) for each in (kind, other))

    if both(types.is_integer, types.is_floating):
        dtype = np.result_type(number_type(kind), number_type(other))
        return pa.int64() if both(types.is_integer) and dtype.kind == "f" else pa.from_numpy_dtype(dtype)
    if both(types.is_integer, types.is_decimal):
        return _common_decimal(kind, other)
    if both(types.is_fixed_size_binary, BINARIES.__contains__):
        return pa.binary()
    if both(types.is_date):
        return pa.date64()
    if both(types.is_time) or both(types.is_duration):
        return max(kind, other, key=lambda each: _UNITS.index(each.unit))
    # A time without a zone is not an instant, so it has no common type with one that is.
    if both(types.is_timestamp) and (kind.tz is None) == (other.tz is None):
        return pa.timestamp(max(kind.unit, other.unit, key=_UNITS.index), kind.tz if kind.tz == other.tz else "UTC")
    raise ConflictError


def _common_decimal(kind: Any, other: Any) -> Any:
    def digits(each: Any) -> tuple[int, int]:
        """Return how many digits a type has before the point, and after it."""
        if pa.types.is_decimal(each):
            return each.precision - each.scale, each.scale
        return len(str(1 << each.bit_width)), 0

    whole, scale = map(max, digits(kind), digits(other))
    if whole + scale > _DECIMAL256_DIGITS:
        raise ConflictError
    return (pa.decimal128 if whole + scale <= _DECIMAL128_DIGITS else pa.decimal256)(whole + scale, scale)
