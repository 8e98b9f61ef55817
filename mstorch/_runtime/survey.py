"""Finding the tensors and strategies that a network can reach, before it has run."""

from __future__ import annotations

import dis
import inspect
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import numpy as np
import torch

from .rule import Strategy
from .torch_private import module_tables

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_SETS_STRATEGY = {"shard", "set_strategy"}


@dataclass
class Survey:
    tensors: dict[str, Any] = field(default_factory=dict)  # parameters, and what modules hold
    modules: list[torch.nn.Module] = field(default_factory=list)
    functions: list[Any] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)  # lists and dicts that a call may change
    generators: list[Any] = field(default_factory=list)  # of random numbers
    has_strategy: bool = False


def survey(root: object) -> Survey:
    found, seen = Survey(), set()
    queue: list[tuple[str, Any, bool]] = [("", root, False)]
    for path, item, in_module in queue:
        if id(item) in seen:
            continue
        if isinstance(item, torch.Tensor):
            if in_module or isinstance(item, torch.nn.Parameter):
                seen.add(id(item))
                found.tensors[path] = item
            continue
        seen.add(id(item))
        if isinstance(item, torch.nn.Module):
            found.modules.append(item)
        elif isinstance(item, (list, dict)):
            found.containers.append(item)
        elif isinstance(item, _GENERATORS):
            found.generators.append(item)
        elif isinstance(item, torch.optim.Optimizer):
            found.containers += [item.state, *item.state.values(), *item.param_groups]
        elif inspect.isfunction(item):
            found.functions.append(item)
            found.has_strategy |= not _SETS_STRATEGY.isdisjoint(_names(item.__code__))
        else:
            found.has_strategy |= isinstance(getattr(item, "_strategy", None), Strategy)
        owned = isinstance(item, torch.nn.Module) or (in_module and not callable(item))
        queue += [(f"{path}.{name}".lstrip("."), part, owned) for name, part in _parts(item)]
    return found


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> dict[str, bool]:
    """The names that some code uses, and for each whether it is a global and not an attribute."""
    names = dict.fromkeys(code.co_names, False)
    names |= {i.argval: True for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    for inner in (c for c in code.co_consts if isinstance(c, CodeType)):
        names |= {name: used or names.get(name, False) for name, used in _names(inner).items()}
    return names


def _parts(item: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(item, torch.nn.Module):
        for table in module_tables(item):
            yield from table.items()
        yield from (
            (k, v) for k, v in vars(item).items() if not any(v is t for t in module_tables(item))
        )
        yield from ((name, getattr(type(item), name, None)) for name in ("construct", "forward"))
    elif isinstance(item, (tuple, list)):
        if item and not isinstance(item[0], (int, float, str)):
            yield from enumerate(item)
    elif isinstance(item, dict):
        yield from ((k, v) for k, v in item.items() if not isinstance(v, (int, float, str)))
    elif isinstance(item, partial):
        yield from (("func", item.func), ("args", item.args), ("keywords", item.keywords))
    elif inspect.ismethod(item):
        yield from (("self", item.__self__), ("func", item.__func__))
    elif inspect.isfunction(item):
        yield from _variables(item)


def _variables(fn: Any) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield "defaults", fn.__defaults__
    if (fn.__module__ or "").partition(".")[0] not in ("mstorch", "torch", "numpy"):
        yield from ((n, fn.__globals__.get(n)) for n, used in _names(fn.__code__).items() if used)
