"""Whether the state around a step is still that in which its tape was recorded."""

import gc
import zlib
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter, is_
from sys import getsizeof
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..base import Function
from ..base.torch_private import TENSOR_HOOKS
from .survey import ATOMS, Survey, Table, contents, name_in

_ABSENT = object()
_SMALL_ARRAY = 2**12  # bytes
_BYTES_OF_TABLE = 300  # besides its copy: its path, and its share of the lists
_flags = attrgetter("requires_grad", *TENSOR_HOOKS)

Changes = dict[tuple[int, object], tuple[Table, object]]  # by holder and key, with the new value


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, ATOMS) and a == b)


def changes_in(tables: Iterable[Table]) -> Changes:
    found: Changes = {}
    for table in tables:
        now, before = contents(table.holder), table.held
        missing = _ABSENT if table.is_whole else None
        for key in {**before, **now} if table.is_whole else before:
            if not _is_same(before.get(key, missing), value := now.get(key, missing)):
                found[id(table.holder), key] = table, value
    return found


def _digest(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def places_of(tensors: Sequence[Tensor]) -> list[object]:
    """The tensors' addresses, and then their strides. Dispatch must be off."""
    return [*map(Tensor.data_ptr, tensors), *map(Tensor.stride, tensors)]


class Guards:
    """What the step itself changes is a side effect, and is not guarded.

    Holders that have not changed hold the very same objects, which the garbage collector lists in
    one call. Only if they do not are they compared key by key.
    """

    def __init__(
        self, survey: Survey, tensors: dict[str, Tensor], own: Changes, has_constants: bool
    ) -> None:
        self.names, self.ignored = survey.names, set(own)
        self.paths, self.tensors = list(tensors), list(tensors.values())
        tags = [Table(path, vars(t), contents(vars(t)), True) for path, t in tensors.items()]
        changed = {holder for holder, _ in own}
        self.tables = [
            table
            for table in (*survey.tables, *tags)
            if id(table.holder) not in changed or isinstance(table.holder, Mapping)
        ]
        self.places, self.flags = places_of(self.tensors), [*map(_flags, self.tensors)]
        self.arrays = [
            (path, array, _digest(array))
            for path, array in survey.arrays.items()
            if has_constants or array.nbytes <= _SMALL_ARRAY
        ]
        self._list_objects()

    @property
    def size(self) -> int:
        """The bytes that the guards themselves take."""
        return sum(getsizeof(table.held) + _BYTES_OF_TABLE for table in self.tables)

    def _list_objects(self) -> None:
        changed = {holder for holder, _ in self.ignored}
        self.holders, self.keys = list[object](), list[tuple[Function, list[object]]]()
        for table in self.tables:
            if table.is_whole and id(table.holder) not in changed:
                self.holders.append(table.holder)
                continue
            keys = [key for key in table.held if (id(table.holder), key) not in self.ignored]
            self.keys += [(table.holder.get, keys)] if isinstance(table.holder, Mapping) else []
        self.objects = self._objects()

    def _objects(self) -> list[object]:
        found = gc.get_referents(*self.holders)
        for get, keys in self.keys:
            found += map(get, keys)
        return found

    def moved_tensor(self) -> str | None:
        """The name of a tensor that has other memory now, which makes the tape useless."""
        if (places := places_of(self.tensors)) == self.places:
            return None
        return next(p for p, a, b in zip(self.paths * 2, places, self.places) if a != b)

    def change(self) -> str | None:
        """The name of something that has changed, other than a tensor's memory."""
        if (flags := [*map(_flags, self.tensors)]) != self.flags:
            return next(path for path, a, b in zip(self.paths, flags, self.flags) if a != b)
        for path, array, digest in self.arrays:
            if _digest(array) != digest:
                return path
        objects = self._objects()
        if len(objects) == len(self.objects) and all(map(is_, objects, self.objects)):
            return None
        return self._closer_look()

    def _closer_look(self) -> str | None:
        unread = set()
        for place, (table, _) in changes_in(self.tables).items():
            key = place[1]
            if table.are_attributes and self.names is not None and key not in self.names:
                unread |= {place} if isinstance(table.holder, dict) else set()
            elif place not in self.ignored:
                return name_in(table, key)
        self.ignored |= unread
        self._list_objects()
        return None


class Flag(NamedTuple):
    """One that a step flips in each call, as `model.train()` may. A replay does so too."""

    holder: dict[object, object]
    key: object
    value: bool


def flags_in(first: Changes, second: Changes) -> list[Flag]:
    return [
        Flag(table.holder, place[1], value)
        for place, (table, value) in second.items()
        if isinstance(value, bool) and isinstance(table.holder, dict)
        if place in first and first[place][1] is value and table.held.get(place[1]) is (not value)
    ]
