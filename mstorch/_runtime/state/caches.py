"""Where each room keeps its own state, with no need for this one to know the types."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeVar

K = TypeVar("K")
V = TypeVar("V")

CACHE_LIMIT = 2048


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
