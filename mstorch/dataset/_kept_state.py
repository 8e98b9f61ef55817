"""What a program's function keeps between calls, which a worker process could not hand back."""

from __future__ import annotations

import dis
import logging
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain, islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType

import numpy as np
import torch

_MOST_OBJECTS, _MOST_ITEMS, _MOST_BYTES = 4000, 64, 1024
# Their code keeps nothing of a program's, and their objects' private attributes are caches.
_LIBRARIES = {*sys.stdlib_module_names, "PIL", "h5py", "mstorch", "numpy", "pandas", "torch"}
_VALUES = bool, int, float, complex, str, bytes, np.generic, type(None)
_CONTAINERS = list, tuple, set, frozenset, deque


def _is_librarys(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in _LIBRARIES


@lru_cache(1024)
def _global_names(code: CodeType) -> list[str]:
    names = [step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname]
    inner = (_global_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return [*dict.fromkeys(chain(names, *inner))]


def _used_by(function: FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    yield from function.__defaults__ or ()
    yield from vars(function).values()
    if not _is_librarys(function):
        yield from map(function.__globals__.get, _global_names(function.__code__))


def _parts(value: object) -> Iterable[object]:
    if isinstance(value, (*_VALUES, ModuleType, logging.Logger, torch.Tensor)):
        return ()
    if isinstance(value, (dict, *_CONTAINERS)):
        return islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
    if isinstance(value, FunctionType):
        return _used_by(value)
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return value.__self__, getattr(value, "__func__", None)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type):
        return () if _is_librarys(value) else (*vars(value).values(), *value.__bases__)
    members, is_open = getattr(value, "__dict__", {}), not _is_librarys(type(value))
    return type(value), *(v for k, v in members.items() if is_open or not str(k).startswith("_"))


def _reachable(roots: Iterable[object]) -> list[object]:
    """The nearest objects first, and only so many, since a source may hold all its rows."""
    found, seen = list(roots), set()
    for value in found:
        if len(found) < _MOST_OBJECTS and id(value) not in seen:
            seen.add(id(value))
            found += _parts(value)
    return found


def _mark(value: object) -> object:
    if isinstance(value, _VALUES):
        return value if value == value else "nan"
    if isinstance(value, (dict, *_CONTAINERS)):
        return len(value)
    if isinstance(value, np.ndarray) and value.nbytes <= _MOST_BYTES:
        return value.tobytes()
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return repr(value.get_state(legacy=False))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    return type(value)


def snapshot(functions: Iterable[object]) -> list[object]:
    """It changes with the numbers, lengths and generators that these functions can reach."""
    return [_mark(value) for value in _reachable(functions)]


def holds_a_position(functions: Iterable[object]) -> bool:
    """Whether they reach an iterator or an open file, whose position no snapshot shows."""
    return any(
        isinstance(value, Iterator)
        and (_is_librarys(type(value)) or not hasattr(value, "__dict__"))
        and not getattr(value, "closed", False)
        and all(value is not stream for stream in (sys.stdout, sys.stderr))
        for value in _reachable(functions)
    )
