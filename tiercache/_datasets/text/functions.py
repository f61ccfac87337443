"""A name for what a user's function computes, so that tokens made by an earlier form of it are never served."""

import logging
import pickle
import secrets
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import xxhash

log = logging.getLogger("tiercache")

_LOCKS = type(threading.Lock()), type(threading.RLock())
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def _is_installed(module_name: object) -> bool:
    """Say whether a module is a library's, which its version stands for, and not one that the user may have edited."""
    if module_name in sys.builtin_module_names:
        return True
    path = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return path.startswith(_STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def _version(module_name: str) -> str:
    return str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", ""))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _reached(scope: dict[str, Any], names: list[str], seen: tuple[object, ...] = ()) -> list[object]:
    """Return the values that these names may mean in a module, and in the user's own modules that it imports."""
    reached: list[object] = []
    for name in (name for name in names if name in scope and not name.startswith("__")):
        reached.append((name, value := scope[name]))
        if isinstance(value, types.ModuleType) and not _is_installed(value.__name__) and value not in seen:
            reached.append(_reached(vars(value), names, (*seen, value)))
    return reached


class _Hasher(pickle.Pickler):
    """Pickles into a hash. A user's functions and classes go by their code and all that it refers to."""

    def __init__(self) -> None:
        self.state, self._seen = xxhash.xxh3_128(), set[int]()
        super().__init__(types.SimpleNamespace(write=self.state.update), protocol=5)
        self.fast = True  # no memo, which would tell equal values that are one object from those that are two

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, types.ModuleType):
            return value.__name__, _version(value.__name__)
        if isinstance(value, types.FunctionType | type):
            return self._definition(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, _LOCKS):
            return "lock"
        if isinstance(value, property):
            return (value.fget,)
        if hasattr(type(value), "__wrapped__") or (callable(value) and "__wrapped__" in getattr(value, "__dict__", ())):
            return (value.__wrapped__,)
        if hasattr(type(value), "apply_chat_template") and hasattr(value, "backend_tokenizer"):
            # Its other attributes change as it is used.
            return value.backend_tokenizer, getattr(value, "chat_template", None), repr(value.special_tokens_map)
        return None

    def _definition(self, value: types.FunctionType | type) -> object:
        if id(value) in self._seen:
            return value.__qualname__
        self._seen.add(id(value))
        if isinstance(value, type):
            if _is_installed(value.__module__):
                return value.__module__, value.__qualname__, _version(value.__module__)
            members = {name: member for name, member in vars(value).items() if name[0] != "_" or callable(member)}
            return value.__bases__, members
        names = sorted(set(_names(value.__code__)))
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_installed(module := value.__globals__.get("__name__")):
            return module, value.__code__, _version(str(module)), value.__defaults__, cells
        enclosed = [_reached({names[0]: cell}, names) for cell in cells if names and isinstance(cell, types.ModuleType)]
        used = _reached(value.__globals__, names)
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, enclosed, used


def recipe_of(function: Callable[..., Any]) -> str:
    """Return a digest of a function's code and of the values that it uses, or a new name where that cannot be told."""
    try:
        (hasher := _Hasher()).dump(function)
    except Exception as error:  # pickling calls the user's own code
        log.warning(
            "tiercache: cannot tell whether the function %s has changed, since it uses a value that does not pickle "
            "(%s). So each process makes its tokens anew. To share them, create that value inside the function",
            *(getattr(function, "__qualname__", function), error),
        )
        return secrets.token_hex(16)
    return hasher.state.hexdigest()
