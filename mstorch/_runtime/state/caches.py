"""Where each room keeps its own state, with no need for this one to know the types."""

from __future__ import annotations

from random import Random
from typing import TYPE_CHECKING, Protocol, TypeVar
from weakref import ref

K = TypeVar("K")
V = TypeVar("V")

CACHE_LIMIT = 2048
SHAPES = 512  # of a net's inputs, for whose plans there is room
MOST_PLANS = 32768


class ByClass(dict[type, object]):
    """One instance of each class, made when it is first asked for: `rank.caches[OpPlans]`."""

    def __missing__(self, kind: type) -> object:
        return self.setdefault(kind, kind())

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[V]) -> V: ...


class Shared(ByClass):
    """What a rank has in common with itself as a member of a sub-mesh."""


class BoundedCache(dict[K, V]):
    """It drops its oldest entry when it is full."""

    __slots__ = ()

    def put(self, key: K, value: V) -> V:
        if len(self) >= CACHE_LIMIT:
            self.pop(next(iter(self)), None)
        self[key] = value
        return value


class _Adder(Protocol):
    first: bool


class PlanCache(dict[K, V]):
    """Its room follows the net: `SHAPES` times what a new shape of input adds, within limits.

    When full it drops a random entry. Dropping the oldest, or the least recently used, would miss
    every time on a cycle of shapes that is a little too long.
    """

    __slots__ = "_added", "_keys", "_random", "_step", "limit"

    def __init__(self) -> None:
        self.limit, self._added, self._random = CACHE_LIMIT, 0, Random(0)
        self._keys: list[K] = []
        self._step: ref[_Adder] | None = None  # the latest that has added entries

    def put(self, key: K, value: V, step: _Adder | None) -> V:
        if key not in self:
            self._count(step)
            self._make_room(key)
        self[key] = value
        return value

    def clear(self) -> None:
        super().clear()
        self._keys = []

    def _count(self, step: _Adder | None) -> None:
        if step is None or step.first:  # Much of what a first step adds serves every shape.
            return
        if self._step is None or self._step() is not step:
            self._step, self._added = ref(step), 0
        self._added += 1
        self.limit = min(max(self.limit, SHAPES * self._added), MOST_PLANS)

    def _make_room(self, key: K) -> None:
        if len(keys := self._keys) < self.limit:
            keys.append(key)
        else:
            place = self._random.randrange(len(keys))
            dropped, keys[place] = keys[place], key
            self.pop(dropped, None)
