"""The Python state that a step can reach: all that its tape may silently depend on."""

from __future__ import annotations

import inspect
import random
import sys
import sysconfig
from argparse import Namespace
from collections import UserDict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..base import Function
from ..base.torch_private import MODULE_HOOKS, TENSOR_HOOKS, global_module_hooks, is_plain_memory
from ..step import globals_of

ATOMS = bool, int, float, complex, str, bytes, range, type(None), Enum, torch.dtype, torch.device
_LONGEST = 4096  # A longer container holds data. It counts as changed only if it is replaced.
_DEEPEST = 6  # objects and containers, below a module or a function
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_MACHINERY = {"torch", "numpy", *sys.stdlib_module_names}
_WITH_HARMLESS_HOOKS = "mstorch", "torch", "transformers", "accelerate", "peft"


@cache
def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in _MACHINERY or package in ("mstorch", "mindspore"):
        return True
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return package != "__main__" and path.startswith(_LIBRARY_FOLDERS)


def _home(kind: type) -> str:
    """In a proxy's class or that of Cython's functions, `__module__` is a descriptor."""
    return str(kind.__module__)


def is_opaque(kind: type) -> bool:
    """Whether its instances are machinery, such as files, loggers and the engine's caches."""
    if issubclass(kind, (Module, Namespace, SimpleNamespace, UserDict, torch.amp.GradScaler)):
        return False
    home = _home(kind)
    is_engine = home.startswith(("mstorch._", "mindspore._"))
    return is_engine or home.partition(".")[0] in _MACHINERY


def contents(holder: object) -> dict[object, object]:
    if isinstance(holder, (dict, MappingProxyType)):
        return dict(dict.items(holder) if isinstance(holder, dict) else holder)
    if isinstance(holder, CellType):
        with suppress(ValueError):
            return {"": holder.cell_contents}
        return {}
    if isinstance(holder, (list, deque, set)):
        return dict(enumerate(holder))
    slots = inspect.getmembers(type(holder), inspect.ismemberdescriptor)
    return {name: getattr(holder, name, None) for name, _ in slots}


class Table(NamedTuple):
    """A dict, list, set, cell or object with slots, and what it held."""

    path: str
    holder: object
    held: dict[object, object]
    are_attributes: bool = False
    is_whole: bool = True  # unless only the keys of `held` matter, as for globals


class _Visit(NamedTuple):
    path: str
    item: object
    depth: int = 0
    is_live: bool = False  # A replay really calls it, so only its tensors matter.


class Survey:
    """`names` are the attributes that are worth following; None stands for all."""

    def __init__(self, roots: Mapping[str, object], names: set[str] | None = None) -> None:
        self.names = names
        self.tables: list[Table] = []
        self.tensors: dict[str, Tensor] = {}
        self.arrays: dict[str, np.ndarray] = {}
        self.generators: list[object] = []
        self.hooks: list[Function] = []
        self.seen: dict[int, object] = {}
        queue = [_Visit(*root) for root in roots.items()]
        for table in global_module_hooks():
            self._hooks("the hooks of all modules", table)
        for visit in queue:
            if not isinstance(visit.item, ATOMS) and id(visit.item) not in self.seen:
                self.seen[id(visit.item)] = visit.item
                queue += self._parts(visit)

    def _parts(self, visit: _Visit) -> Iterable[_Visit]:
        path, item = visit[:2]
        if isinstance(item, Tensor):
            self._tensor(path, item)
        elif isinstance(item, np.ndarray):
            self.arrays[path] = item
        elif isinstance(item, random.Random) or _home(type(item)).startswith("numpy.random"):
            self.generators.append(item)
        elif isinstance(item, Optimizer):
            return self._optimizer(path, item)
        elif isinstance(item, FunctionType):
            return self._function(item)
        elif isinstance(item, partial):
            return [_Visit(path, part) for part in (item.func, item.args, item.keywords)]
        elif inspect.ismethod(item):
            return _Visit(path, item.__self__), _Visit(path, item.__func__)
        elif isinstance(item, (ModuleType, type)):
            return self._namespace(item)
        elif visit.depth < _DEEPEST or isinstance(item, Module):
            return [*self._items(visit), *self._attributes(visit)]
        return ()

    def _table(self, table: Table, visit: _Visit) -> list[_Visit]:
        if not visit.is_live:
            self.tables.append(table)
        return [
            _Visit(name_in(table, key), value, visit.depth + 1, visit.is_live)
            for key, value in table.held.items()
            if not isinstance(value, ATOMS) and self._follows(table, key, value)
        ]

    def _follows(self, table: Table, key: object, value: object) -> bool:
        is_named = self.names is None or not table.are_attributes or key in self.names
        return is_named or isinstance(value, (Module, Tensor))

    def _items(self, visit: _Visit) -> list[_Visit]:
        path, item = visit[:2]
        if not isinstance(item, (tuple, list, dict, set, deque)):
            return []
        first = next(iter(dict.values(item) if isinstance(item, dict) else item), None)
        if len(item) > _LONGEST and not isinstance(first, (Module, torch.nn.Parameter)):
            return []
        if isinstance(item, tuple):
            pairs = enumerate(item)
            return [_Visit(f"{path}[{i}]", part, visit.depth, visit.is_live) for i, part in pairs]
        return self._table(Table(path, item, contents(item)), visit)

    def _attributes(self, visit: _Visit) -> Iterator[_Visit]:
        path, item, kind = *visit[:2], type(visit.item)
        if is_opaque(kind):
            yield _Visit(path, getattr(item, "__dict__", {}).get("__wrapped__"))
            return
        if isinstance(item, Module):
            is_live = self.names is None and hasattr(kind, "_is_host_call")
            visit = _Visit(path, item, 0, is_live)
            for name in MODULE_HOOKS:
                self.hooks += vars(item).get(name, {}).values()
        yield _Visit(path, kind)
        holders = [vars(item)] if hasattr(item, "__dict__") else []
        for holder in holders + [item] * bool(getattr(kind, "__slots__", ())):
            yield from self._table(Table(path, holder, contents(holder), True), visit)

    def _tensor(self, path: str, tensor: Tensor) -> None:
        if not is_plain_memory(tensor):  # A step that uses it is refused.
            return
        self.tensors[path if path not in self.tensors else f"{path} {id(tensor)}"] = tensor
        for name in TENSOR_HOOKS if tensor.requires_grad else ():
            if (table := getattr(tensor, name)) is not None:
                self._hooks(f"the hooks of {path}", table)

    def _hooks(self, path: str, table: dict[int, Function]) -> None:
        self.tables.append(Table(path, table, contents(table)))
        self.hooks += table.values()

    def _optimizer(self, path: str, optimizer: Optimizer) -> list[_Visit]:
        """Only which weights it has is a part of a tape."""
        groups = optimizer.param_groups
        self.tables.append(Table(f"{path}.param_groups", groups, contents(groups)))
        if "param_groups" in vars(optimizer):
            self.tables.append(Table(path, vars(optimizer), {"param_groups": groups}, True, False))
        weights = [_Visit(f"{path}'s weights", group["params"]) for group in groups]
        return [*weights, _Visit(path, vars(optimizer), is_live=True)]

    def _function(self, function: FunctionType) -> list[_Visit]:
        visit, parts = _Visit("", function), list[_Visit]()
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            parts += self._table(Table(name, cell, contents(cell)), visit)
        if not is_library(str(function.__globals__.get("__name__"))):
            scope = function.__globals__
            held: dict[object, object] = {n: scope.get(n) for n in globals_of(function.__code__)}
            parts += self._table(Table("", scope, held, is_whole=False), visit)
            defaults = function.__defaults__, function.__kwdefaults__, vars(function)
            parts += [_Visit(function.__name__, part) for part in defaults]
        return parts

    def _namespace(self, owner: ModuleType | type) -> list[_Visit]:
        """A class or a Python module of the user's."""
        name = owner.__name__
        if is_library(_home(owner) if isinstance(owner, type) else name):
            return []
        held: dict[object, object] = {
            key: value
            for key, value in vars(owner).items()
            if (self.names is None or key in self.names or callable(value))
            and key != "__builtins__"
        }
        parts = self._table(Table(name, vars(owner), held, is_whole=False), _Visit(name, owner))
        inner = [getattr(part.item, kind, None) for part in parts for kind in ("__func__", "fget")]
        bases = owner.__bases__ if isinstance(owner, type) else ()
        return parts + [_Visit(name, item) for item in (*bases, *inner) if item is not None]

    def users_hook(self) -> Function | None:
        """A hook that is there for its side effects, which a replay would not have."""
        for hook in map(_innermost, self.hooks):
            home = getattr(hook, "__module__", None) or ""
            if home.partition(".")[0] not in _WITH_HARMLESS_HOOKS:
                return hook
        return None


def _innermost(hook: Function) -> Function:
    """The function inside torch's and mstorch's wrappers."""
    while isinstance(hook, partial):
        hook = hook.func
    if isinstance(hook, FunctionType) and "hook" in hook.__code__.co_freevars:
        return _innermost(inspect.getclosurevars(hook).nonlocals["hook"])
    return _innermost(inner) if callable(inner := getattr(hook, "hook", None)) else hook


def name_in(table: Table, key: object) -> str:
    path = table.path.removesuffix("._modules").removesuffix("._parameters")
    if isinstance(key, Tensor):
        return path
    if isinstance(key, str) and (table.are_attributes or not table.is_whole or path != table.path):
        return f"{path}.{key}".lstrip(".")
    return path if key == "" else f"{path}[{key!r}]"
