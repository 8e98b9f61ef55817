"""Finding the tensors and strategies that a network can reach, before it has run."""

import dis
import inspect
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType, FunctionType

import numpy as np
import torch

from ..base.torch_private import module_tables
from ..dispatch import Strategy


def _generator_types() -> tuple[type, ...]:
    """NumPy imports its `random` on demand, which takes a tenth as long as all of mstorch."""
    of_numpy = (np.random.Generator, np.random.RandomState) if "numpy.random" in sys.modules else ()
    return random.Random, torch.Generator, *of_numpy


@dataclass
class Reachable:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)  # parameters, and modules' own
    modules: list[torch.nn.Module] = field(default_factory=list)
    functions: list[FunctionType] = field(default_factory=list)
    containers: list[object] = field(default_factory=list)  # lists and dicts that a call may change
    generators: list[object] = field(default_factory=list)  # of random numbers
    has_strategy: bool = False

    @property
    def adasum_weights(self) -> frozenset[int]:
        """The ids of the weights that an AdaSum wrapper updates."""
        wrappers = (module for module in self.modules if hasattr(type(module), "_is_adasum"))
        return frozenset(id(weight) for wrapper in wrappers for weight in wrapper.parameters())

    def add(self, item: object) -> None:
        if isinstance(item, torch.nn.Module):
            self.modules.append(item)
        elif isinstance(item, (list, dict)):
            self.containers.append(item)
        elif isinstance(item, _generator_types()):
            self.generators.append(item)
        elif isinstance(item, torch.optim.Optimizer):
            self.containers += [item.state, *item.state.values(), *item.param_groups]
        elif inspect.isfunction(item):
            self.functions.append(item)
        else:
            self.has_strategy |= isinstance(getattr(item, "_strategy", None), Strategy)


def reachable(root: object) -> Reachable:
    found, seen = Reachable(), set()
    queue = [("", root, False)]
    for path, item, in_module in queue:
        is_data = isinstance(item, torch.Tensor) and not isinstance(item, torch.nn.Parameter)
        if id(item) in seen or (is_data and not in_module):
            continue
        seen.add(id(item))
        if isinstance(item, torch.Tensor):
            found.tensors[path] = item
            continue
        found.add(item)
        owned = isinstance(item, torch.nn.Module) or (in_module and not callable(item))
        queue += [(f"{path}.{name}".lstrip("."), part, owned) for name, part in _parts(item)]
    return found


def _parts(item: object) -> Iterable[tuple[object, object]]:
    if isinstance(item, torch.nn.Module):
        return _members(item)
    if isinstance(item, (tuple, list)):
        return enumerate(item) if item and not isinstance(item[0], (int, float, str)) else ()
    if isinstance(item, dict):
        return ((k, v) for k, v in item.items() if not isinstance(v, (int, float, str)))
    if isinstance(item, partial):
        return ("func", item.func), ("args", item.args), ("keywords", item.keywords)
    if inspect.ismethod(item):
        return ("self", item.__self__), ("func", item.__func__)
    if inspect.isfunction(item):
        return _variables(item)
    return [("", vars(item)["__wrapped__"])] if hasattr(type(item), "note_inner_call") else ()


def _members(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    tables = module_tables(module)
    for table in tables:
        yield from table.items()
    yield from ((k, v) for k, v in vars(module).items() if not any(v is t for t in tables))
    yield from ((name, getattr(type(module), name, None)) for name in ("construct", "forward"))


@lru_cache(maxsize=1024)
def globals_of(code: CodeType) -> list[str]:
    """The globals that some code refers to. An attribute that has such a name does not count."""
    names = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    return names + [n for c in code.co_consts if isinstance(c, CodeType) for n in globals_of(c)]


def _variables(fn: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        with suppress(ValueError):  # It may have no value yet.
            yield name, cell.cell_contents
    yield "defaults", fn.__defaults__
    if (fn.__module__ or "").partition(".")[0] not in ("mstorch", "torch", "numpy"):
        yield from ((name, fn.__globals__.get(name)) for name in globals_of(fn.__code__))
