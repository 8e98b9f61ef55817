"""Where each room keeps its own state, with no need for this one to know the types."""

from __future__ import annotations

from collections import OrderedDict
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


class BoundedCache(OrderedDict[K, V]):
    """It drops its oldest entry when it is full."""

    def put(self, key: K, value: V) -> V:
        if len(self) >= CACHE_LIMIT:
            self.popitem(last=False)
        self[key] = value
        return value
