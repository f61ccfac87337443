"""A hash of what decides a function's results: its code, and whatever that refers to. It is alike in every process.

A pickle would name a function without its code, and cloudpickle's bytes vary with paths, line numbers and hash seeds.
Here an installed package stands for all its code, by its version and the hashes of its files. What a function itself
changes, such as a counter, is left out. A doubt errs towards a new hash.
"""

import contextlib
import copyreg
import dis
import functools
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import struct
import sys
from collections.abc import Collection, Iterator, MappingView
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from tiercache._base.bytecode import NAMING, changed_by, codes_of, names_in, tested_by

_WRAPPERS = {classmethod: "__func__", staticmethod: "__func__", property: "fget", functools.cached_property: "func"}
_CALLED = frozenset(("__call__", "decode", "forward"))


def fingerprint(value: object) -> str:
    return _Walk(counts_defaults=False).hash_of(value)


def wary_fingerprint(value: object) -> tuple[str, list[str]]:
    """Return a hash for results that nothing else checks, and the names of the types whose state it cannot see.

    A variable that a function sets only if it is unset counts here, since the user may have given it a value.
    """
    walk = _Walk(counts_defaults=True)
    return walk.hash_of(value), sorted(walk.unseen)


@functools.cache
def _release(package: str) -> str | None:
    """Return what tells an installed package's code from any other, or None for the user's own sources."""
    module = sys.modules.get(package)
    if package in sys.stdlib_module_names:
        return package
    if package == "__main__" or (package != "tiercache" and "-packages/" not in _place(module)):
        return None
    try:
        found = [importlib.metadata.distribution(package)]
    except importlib.metadata.PackageNotFoundError:
        found = list(map(importlib.metadata.distribution, importlib.metadata.packages_distributions().get(package, [])))
    lines = (line for each in found for line in (each.read_text("RECORD") or "").splitlines())
    files = "".join(sorted(line for line in lines if line.startswith(package) and "sha256=" in line))
    return f"{package} {getattr(module, '__version__', '')} {xxhash.xxh3_128_hexdigest(files.encode())}"


def _place(module: ModuleType | None) -> str:
    return str(getattr(module, "__file__", None) or list(getattr(module, "__path__", ())))


def _release_of(module: object) -> str | None:
    return _release(str(module).partition(".")[0])


def _is_installed(module: str) -> bool:
    """Say whether a module is neither the user's own, nor Python's, nor ours."""
    return module.partition(".")[0] not in (*sys.stdlib_module_names, "tiercache") and _release_of(module) is not None


def _searched(function: FunctionType) -> Iterator[dict[str, Any]]:
    """Yield the user's namespaces in which a function looks up computed names, as with `getattr(module, name)`."""
    for code in codes_of(function.__code__):
        loads = (step for step in dis.get_instructions(code) if step.opname.startswith(NAMING))
        for call, argument in itertools.pairwise([*loads, None]):
            builtin = call.argval if call and call.opname == "LOAD_GLOBAL" else None
            owner = function.__globals__.get(argument.argval) if argument and builtin in ("getattr", "vars") else None
            if builtin in ("globals", "eval") or owner is sys:  # as in `sys.modules[__name__]`
                yield function.__globals__
            elif isinstance(owner, ModuleType) and _release_of(owner.__name__) is None:
                yield vars(owner)


def _definitions(namespace: dict[str, Any]) -> set[str]:
    """Return the names of a module's functions, classes and constants, any of which a computed name may be."""
    kinds = FunctionType, type, int, float, str, tuple
    return {name for name, value in namespace.items() if isinstance(value, kinds) and not name.startswith("__")}


def _defaults(kind: type) -> Iterator[Any]:
    """Yield the defaults of a class's arguments, which pydantic and msgspec keep out of its attributes."""
    with contextlib.suppress(TypeError, ValueError):
        yield from (parameter.default for parameter in inspect.signature(kind).parameters.values())


def _imported(function: FunctionType) -> Iterator[ModuleType]:
    """Import and yield the user's own modules that a function imports in its body, but no installed ones."""
    for code in codes_of(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (level.argval or _is_own(step.argval.partition(".")[0])):
                with contextlib.suppress(ImportError):  # the function may have another way
                    yield __import__(step.argval, function.__globals__, {}, members.argval, level.argval)


def _is_own(package: str) -> bool:
    if package in sys.modules or package in sys.stdlib_module_names:
        return _release(package) is None
    spec = importlib.util.find_spec(package)
    return spec is not None and "-packages/" not in str(spec.origin or spec.submodule_search_locations)


def _is_state(value: object, name: str, changed: Collection[tuple[str, ...]]) -> bool:
    """Say whether all of the value that has this name is something that a function changes.

    `np.add(x, y)` and `mean.add(x)` only look like changes, and a method of the user's shows itself what it changes.
    """
    if isinstance(value, ModuleType) or hasattr(type(value), "shape"):
        return False
    ways = {path[1] for path in changed if len(path) == 2 and path[0] == name}
    methods = {way[:-2] for way in ways if way.endswith("()")}
    return (
        (name,) in changed
        or bool(methods and methods - dict(_members(type(value))).keys())
        or (type(value) is not dict and any(way.startswith("[") for way in ways))
    )


def _within(name: str, changed: Collection[tuple[str, ...]]) -> set[tuple[str, ...]]:
    return {path[1:] for path in changed if path[:1] == (name,)}


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and constants of a class and its bases, but for installed ones."""
    for base in kind.__mro__:
        for name, member in vars(base).items() if _release_of(base.__module__) is None else ():
            inner = getattr(member, _WRAPPERS[type(member)]) if type(member) in _WRAPPERS else member
            if isinstance(inner, FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, inner


class _Walk:
    def __init__(self, counts_defaults: bool) -> None:
        self._digest, self._counts_defaults = xxhash.xxh3_128(), counts_defaults
        self.unseen: set[str] = set()
        self._seen: dict[int, tuple[int, object]] = {}  # it keeps the objects alive, so that no id is used twice
        self._names: set[str] = set()
        """The globals and attributes that the user's functions have named so far."""
        self._called = set(_CALLED)
        """Those of them that a call may reach: a class's other methods, such as `__init__`, name its setters too."""
        self._followed: set[tuple[int, str]] = set()

    def hash_of(self, value: object) -> str:
        self.add((sys.implementation.cache_tag, value))
        return self._digest.hexdigest()

    def _write(self, *parts: object) -> None:
        self._digest.update(ascii(parts).encode())

    def _changed(self, function: FunctionType) -> set[tuple[str, ...]]:
        counted = tested_by(function) if self._counts_defaults else set()
        return {path for path in changed_by(function) if counted.isdisjoint(path[-1:])}

    def add(self, value: Any, without: Collection[tuple[str, ...]] = ()) -> None:
        """Add a value, but for what these paths from it lead to."""
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            self._write(value)
        elif type(value) in (tuple, list):
            self._write(type(value).__name__, len(value))
            for item in value if type(value) is tuple or self._is_new(value) else ():
                self.add(item)
        elif isinstance(value, set | frozenset):
            self._write("set", sorted(map(fingerprint, value)))
        elif isinstance(value, CodeType):
            self.add((value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable))
        elif isinstance(value, MethodType):
            self._called.add(value.__name__)
            self.add((value.__self__, value.__func__))
        elif isinstance(value, ModuleType):
            self._add_module(value)
        elif self._is_new(value):
            self._add_object(value, without)

    def _is_new(self, value: object) -> bool:
        if seen := self._seen.get(id(value)):
            self._write("again", seen[0])
        else:
            self._seen[id(value)] = len(self._seen), value
        return not seen

    def _add_module(self, module: ModuleType) -> None:
        self._write(release := _release_of(module.__name__), release and module.__name__)
        # Of the user's own module, only what some function names counts.
        for name in sorted(self._names & vars(module).keys()) if release is None else ():
            if (mark := (id(module), name)) not in self._followed:
                self._followed.add(mark)
                self.add((name, vars(module)[name]))

    def _add_object(self, value: Any, without: Collection[tuple[str, ...]]) -> None:
        torch = sys.modules.get("torch")
        if isinstance(value, FunctionType):
            self._add_function(value, without)
        elif isinstance(value, type):
            release = _release_of(value.__module__)
            self.add(
                (release, release and value.__qualname__, *_members(value), *(() if release else _defaults(value)))
            )
        elif type(value) in (dict, MappingProxyType):
            self.add(("dict", *(item for item in value.items() if not without or (f"[{item[0]}]",) not in without)))
        elif isinstance(value, MappingView | memoryview | struct.Struct):  # these have no pickle
            self.add(value.format if isinstance(value, struct.Struct) else tuple(value))  # type: ignore[arg-type]
        elif torch and isinstance(value, torch.ScriptModule | torch.ScriptFunction):
            self._write(xxhash.xxh3_128_hexdigest(value.save_to_buffer()))
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            self._write(value.dtype, value.shape, xxhash.xxh3_128_hexdigest(value.tobytes()))
        elif torch and isinstance(value, torch.Tensor):  # its pickle holds its address
            dense = value.detach().to_dense().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense
            self._write(value.dtype, value.shape)
            self.add(dense.new_empty(dense.numel()).copy_(dense.reshape(-1)).view(torch.uint8).numpy())
        elif hasattr(type(value), "apply_chat_template") and hasattr(type(value), "get_vocab"):
            self._add_tokenizer(value, without)
        else:
            self._add_instance(value, without)

    def _add_tokenizer(self, tokenizer: Any, without: Collection[tuple[str, ...]]) -> None:
        """Add a tokenizer of transformers, but for what it remembers of its calls."""
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            self._write(json.dumps(json.loads(backend.to_str()) | {"truncation": None, "padding": None}))
        self._add_instance(tokenizer, {*without, ("_tokenizer",), ("cache",), ("deprecation_warnings",)})

    def _add_function(self, function: FunctionType, without: Collection[tuple[str, ...]]) -> None:
        code, release = function.__code__, _release_of(function.__globals__.get("__name__"))
        used = {}
        if release is None:
            self._names |= (names := names_in(function).union(*map(_definitions, _searched(function))))
            is_method = "." in function.__qualname__.rpartition("<locals>.")[2]
            self._called |= names if not is_method or function.__name__ in self._called else set()
            used = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
            used |= {f"import {module.__name__}": module for module in _imported(function)}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                used[name] = cell.cell_contents
        self.add((release, code, function.__defaults__, function.__kwdefaults__))
        changed = self._changed(function)
        for name, value in used.items():
            if not _is_state(value, name, changed):
                self.add(value, _within(name, changed))
        own = {*without, *(path[1:] for path in changed)}
        for name in sorted(self._names & vars(function).keys()) if release is None else ():
            if not _is_state(value := vars(function)[name], name, own):
                self.add((name, value))

    def _add_instance(self, value: Any, without: Collection[tuple[str, ...]]) -> None:
        """Add an object's class, and the state that its pickle would hold."""
        without = {*without, *self._changed_attributes(type(value))}
        self.add(type(value))
        if isinstance(value, Iterator):  # such as a file or a counter
            return
        try:
            reduce = copyreg.dispatch_table.get(type(value))  # as for a regular expression
            parts = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception:  # such as a lock or a connection
            parts = None, (), getattr(value, "__dict__", None)
            if any(_is_installed(base.__module__) for base in type(value).__mro__):
                self.unseen.add(f"{type(value).__module__}.{type(value).__qualname__}")
        if isinstance(parts, str):  # a function in C, or one that is wrapped
            owner = getattr(value, "__module__", None)
            self.add((parts, _release_of(owner), getattr(value, "__wrapped__", None)))
            return
        make, arguments, state, items, entries = (*parts, None, None, None)[:5]
        if type(state) is dict:
            for name, attribute in state.items():
                if not _is_state(attribute, name, without):
                    self.add(name)
                    self.add(attribute, _within(name, without))
            state = None
        self.add((make, arguments, state, tuple(items or ()), tuple(entries or ())))

    def _changed_attributes(self, kind: type) -> set[tuple[str, ...]]:
        """Return the paths from an instance that the methods change which a call may reach."""
        left = [(name, member) for name, member in _members(kind) if isinstance(member, FunctionType)]
        names, changed = set(self._called), set[tuple[str, ...]]()
        while reached := [method for name, method in left if name in names]:
            left = [(name, method) for name, method in left if name not in names]
            for method in reached:
                names |= names_in(method)
                changed |= _within("".join(method.__code__.co_varnames[:1]), self._changed(method))
        return changed
