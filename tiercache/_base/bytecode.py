"""What a function's bytecode shows: the names that it uses, tests and changes."""

import dis
import itertools
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType

_MUTATORS = frozenset(("add", "append", "appendleft", "extend", "insert", "put", "setdefault", "update"))
_STORES = ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
NAMING = ("LOAD_ATTR", "LOAD_DEREF", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_METHOD", *_STORES[:3])
_ASIDES = ("COPY", "EXTENDED_ARG", "TO_BOOL")


def codes_of(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_of(constant)


def names_in(function: FunctionType) -> set[str]:
    return {name for code in codes_of(function.__code__) for name in code.co_names}


def changed_by(function: FunctionType) -> set[tuple[str, ...]]:
    """Return what a function changes, as paths of names, fixed keys, and methods that usually change their object.

    `self.n += 1` gives ("self", "n"), `stats["n"] += 1` ("stats", "[n]"), and `calls.add(1)` ("calls", "add()").
    """
    changed = set()
    for code in codes_of(function.__code__):
        # The instructions of such an expression all start at its first name.
        starts, steps = defaultdict(list), list(dis.get_instructions(code))
        for at, step in enumerate(steps):
            if step.positions and step.positions.col_offset is not None:
                starts[step.positions.lineno, step.positions.col_offset].append(at)
        paths = {
            start: tuple(dict.fromkeys(steps[at].argval for at in places if steps[at].opname.startswith(NAMING)))
            for start, places in starts.items()
        }
        for start, places in starts.items():
            names, stores = paths[start], {steps[at].opname for at in places} & {*_STORES}
            first = next((at for at in places if steps[at].opname.startswith(NAMING)), 0)
            if "STORE_SUBSCR" in stores:
                key, then = steps[first + 1 : first + 3]
                is_fixed = key.opname == "LOAD_CONST" and then.opname in ("COPY", "STORE_SUBSCR") and len(names) == 1
                changed.add((*names, f"[{key.argval}]") if is_fixed else names)
            elif stores:  # `net = net.to(device)` keeps what it had
                reads = (path for other, path in paths.items() if other[0] == start[0] and other > start)
                if not (steps[first - 1].opname.startswith("CALL") and any(names == r[: len(names)] for r in reads)):
                    changed.add(names)
            elif names[1:] == ("setdefault",) and steps[first + 2].opname == "LOAD_CONST":
                continue  # it keeps a setting that was given
            elif names[1:] and names[-1] in _MUTATORS:
                changed.add((*names[:-1], names[-1] + "()"))
    return changed


def tested_by(function: FunctionType) -> set[str]:
    """Return the names that a function tests for being set, as `if model is None` and `self.k or 10` do."""
    return {
        load.argval
        for code in codes_of(function.__code__)
        for load, then in itertools.pairwise(step for step in dis.get_instructions(code) if step.opname not in _ASIDES)
        if load.opname.startswith(NAMING) and "JUMP" in then.opname and "_IF_" in then.opname
    }
