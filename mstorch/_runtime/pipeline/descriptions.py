"""What a unit returns and changes, in a form from which every stage can repeat that with ghosts.

A unit is the call of a stage's module, or of an operator between those. Its results are pickled,
with numbers in place of the tensors and of the objects that all stages have.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from operator import is_not
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..._sharding.layout import Layout
from ..base import SCALARS, ParallelError, tensors_in, user_line
from ..base.torch_private import module_tables
from ..tensor import global_shape
from .draws import Draws
from .ghosts import Slot, ghost_of, memory_of

Container = dict[object, object] | list[object]
Attribute = tuple[int, object]  # the number of a module's dict, and a key in it
Changes = tuple[list[tuple[int, Container]], list[object]]  # new contents, and attributes' values
_PLAIN = {*SCALARS, float, torch.device, slice}
_DEPTH = 6  # of the objects among a module's arguments, such as a cache's layers


class Outline(NamedTuple):
    """What must be the same each time that a description is used."""

    pickled: bytes
    slots: tuple[Slot, ...]  # of the new tensors
    written: tuple[tuple[int, Slot], ...]  # the arguments that the unit changes in place
    weights: tuple[int, ...]  # likewise, by their numbers
    tokens: int  # how many random operators it runs


class Description(NamedTuple):
    outline: Outline
    layouts: tuple[Layout, ...]  # of the new tensors, and then of those that it changes
    views: tuple[int | None, ...]  # for each new one, the argument or new one whose memory it has
    attributes: tuple[Attribute, ...]  # in which its modules keep tensors
    draws: Draws | None  # where it leaves the generators, if counting tokens does not tell
    is_reusable: bool  # whether it depends on no tensor's values


def containers_in(values: Iterable[object]) -> list[Container]:
    """The lists and dicts that a call could change, an object's attributes among them."""
    found: dict[int, Container] = {}
    level = list(values)
    for _ in range(_DEPTH):
        inner: list[object] = []
        for value in level:
            if type(value) in _PLAIN or isinstance(value, (Tensor, ModuleType)) or callable(value):
                continue
            table = value if isinstance(value, (dict, list)) else getattr(value, "__dict__", None)
            if isinstance(value, tuple):
                inner += value
            elif table is not None and id(table) not in found:
                found[id(table)] = table
                inner += table.values() if isinstance(table, dict) else table
        level = inner
    return list(found.values())


def _values(table: Container) -> Iterable[object]:
    return table.values() if isinstance(table, dict) else table


def _is_written(value: object, written: set[UntypedStorage]) -> bool:
    return bool(written) and memory_of(value) in written


class Surroundings:
    """What a unit may change besides tensors: its arguments' containers, and its modules."""

    def __init__(
        self, given: list[Tensor], objects: list[object], modules: list[torch.nn.Module]
    ) -> None:
        self.containers, self.modules = containers_in(objects), modules
        reached = (v for table in self.containers for v in _values(table))
        self.known = [*given, *(v for v in (*objects, *reached) if type(v) not in _PLAIN)]
        self.before: list[Container] = []
        self.attributes: list[dict[object, object]] = []

    def _table(self, number: int) -> dict[object, object]:
        module = self.modules[number // 2]
        return module_tables(module)[1] if number % 2 else vars(module)  # type: ignore[return-value]

    def remember(self, with_modules: bool) -> None:
        self.before = [table.copy() for table in self.containers]
        count = 2 * len(self.modules) * with_modules
        self.attributes = [dict.copy(self._table(number)) for number in range(count)]

    def kept_tensors(self, written: set[UntypedStorage]) -> tuple[Attribute, ...]:
        """The modules' attributes that have been given tensors, or whose tensors have changed."""
        return tuple(
            (number, key)
            for number, before in enumerate(self.attributes)
            for key, value in dict.items(self._table(number))
            if (before.get(key) is not value and tensors_in(value)) or _is_written(value, written)
        )

    def changes(
        self, attributes: Sequence[Attribute], written: set[UntypedStorage]
    ) -> tuple[Changes, list[object]]:
        """What the unit has changed, and the written tensors in that, which become new ghosts."""
        changed: list[tuple[int, Container]] = []
        renewed: list[object] = []
        for number, (table, before) in enumerate(zip(self.containers, self.before)):
            own = [value for value in _values(table) if _is_written(value, written)]
            is_other = len(table) != len(before) or any(map(is_not, *map(_values, (table, before))))
            if own or is_other:
                changed.append((number, dict(table) if isinstance(table, dict) else list(table)))
                renewed += own
        return (changed, [dict.get(self._table(n), key) for n, key in attributes]), renewed

    def apply(self, changes: Changes, attributes: Sequence[Attribute]) -> None:
        for number, contents in changes[0]:
            (table := self.containers[number]).clear()
            if isinstance(table, list):
                table += contents
            elif isinstance(contents, dict):
                table.update(contents)
        for (number, key), value in zip(attributes, changes[1]):
            self._table(number)[key] = value


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, known: Mapping[int, tuple[str, int]]) -> None:
        super().__init__(file)
        self.fast = True  # With a memo, equal results might not give equal bytes.
        self.known, self.new = dict(known), list[Tensor]()

    def persistent_id(self, value: object) -> tuple[str, int] | None:
        if isinstance(value, Tensor) and id(value) not in self.known:
            self.known[id(value)] = "new", len(self.new)
            self.new.append(value)
        return self.known.get(id(value))


def pickled(value: object, known: Mapping[int, tuple[str, int]]) -> tuple[bytes, list[Tensor]]:
    """The bytes, and the tensors that are not `known` by their id."""
    writer = _Pickler(file := io.BytesIO(), known)
    try:
        writer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ParallelError(
            f"The call at {user_line()} gives something that its pipeline stage cannot describe to "
            f"the others: {error}. Return tensors, in containers that can be pickled."
        ) from error
    return file.getvalue(), writer.new


class _Unpickler(pickle.Unpickler):
    lists: Mapping[str, Sequence[object]]

    def persistent_load(self, name: tuple[str, int]) -> object:
        return self.lists[name[0]][name[1]]


def unpickled(data: bytes, **lists: Sequence[object]) -> tuple[object, Changes]:
    reader = _Unpickler(io.BytesIO(data))
    reader.lists = lists
    return reader.load()


def key_of(value: object) -> object:
    """Equal for arguments that are likely to give equal descriptions."""
    if type(value) in SCALARS or isinstance(value, Integral):
        return value
    if isinstance(value, float):
        return float, 0 < value < 1  # as a rate of dropout
    if isinstance(value, Tensor):
        name = ghost.name if (ghost := ghost_of(value)) else None
        return global_shape(value), value.dtype, value.requires_grad, name
    if isinstance(value, (tuple, list)):
        return tuple(map(key_of, value))
    if isinstance(value, dict):
        return *map(str, value), *map(key_of, value.values())
    return key_of((value.start, value.stop, value.step)) if type(value) is slice else type(value)
