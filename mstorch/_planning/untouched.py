"""Undoing what a dry run does to the program's Python objects."""

from __future__ import annotations

import copy
import inspect
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch

from .._runtime.base import Args, Kwargs
from .._runtime.step import Reachable


def own_copy(args: Args, kwargs: Kwargs, found: Reachable) -> tuple[Args, Kwargs]:
    """The net may change what it is passed, such as a cache. Tensors and modules are shared."""
    memo = {id(item): item for item in (*found.modules, *_shared_in([args, kwargs]))}

    def own(value: object) -> object:
        try:
            return copy.deepcopy(value, memo)
        except (TypeError, RuntimeError):  # It holds something like a lock or a file.
            return value

    return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}


def _shared_in(queue: list[object]) -> Iterator[object]:
    seen = set()
    for item in queue:
        if id(item) in seen or inspect.isclass(item) or inspect.ismodule(item):
            continue
        seen.add(id(item))
        if isinstance(item, (torch.Tensor, torch.nn.Module)):
            yield item
            continue
        if isinstance(item, (tuple, list, dict)):
            queue += item.values() if isinstance(item, dict) else item
        queue += getattr(item, "__dict__", {}).values()


@contextmanager
def left_as_it_was(found: Reachable) -> Iterator[None]:
    """Restore the cells' attributes, and the lists, dicts, counters and generators in reach."""
    tables: list[Any] = [vars(module) for module in found.modules]
    tables += [v for table in tables for v in table.values() if isinstance(v, (dict, list))]
    with ExitStack() as undo:
        for table in [*tables, *found.containers]:
            undo.callback(_refill, table, _items(table))
        for generator in [random, np.random, torch.default_generator, *found.generators]:
            _keep_state(undo, generator)
        for cell in (cell for fn in found.functions for cell in fn.__closure__ or ()):
            with suppress(ValueError):  # A variable may have no value yet.
                undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
        yield


def _items(table: Any) -> list[tuple[Any, Any]]:
    return list(enumerate(table) if isinstance(table, list) else table.items())


def _refill(table: Any, saved: list[tuple[Any, Any]]) -> None:
    now = _items(table)
    if len(now) == len(saved) and all(a[1] is b[1] for a, b in zip(now, saved)):
        return
    table.clear()
    if isinstance(table, list):
        table.extend(value for _, value in saved)
    else:
        table.update(dict(saved))


def _keep_state(undo: ExitStack, generator: Any) -> None:
    if isinstance(generator, np.random.Generator):
        undo.callback(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    elif hasattr(generator, "getstate"):
        with suppress(NotImplementedError):  # SystemRandom has none.
            undo.callback(generator.setstate, generator.getstate())
    else:
        undo.callback(generator.set_state, generator.get_state())
