"""What the array primitives do with their arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar

import torch

from ..._rules.pointwise.constraint import constrain
from ..._runtime.base import StrategyError, listing, tensors_in, user_line, with_tensors
from ..._runtime.dispatch import Strategy, dispatch
from ..._runtime.state import BoundedCache, current
from ..._sharding.arrange import Malformed, check_counts, for_tensors
from ..primitive import Primitive

_R = TypeVar("_R")


def ints(values: Any) -> tuple[int, ...]:
    """Sizes or positions, given as a number, a sequence or a tensor."""
    values = values.tolist() if isinstance(values, torch.Tensor) else values
    return tuple(map(int, values)) if hasattr(values, "__iter__") else (operator.index(values),)


class OnFirstInput(Primitive):
    """The other inputs are read as numbers, so their entries in a strategy have no effect."""

    _inputs = 2

    def _shard(self, counts: Any, out_counts: Any = None, line: str = "") -> Any:
        fits = counts and len(counts) <= self._inputs
        super()._shard(counts[:1] if fits else counts, out_counts, line)
        self.in_strategy = counts
        return self


class _Entries(BoundedCache[object, Strategy]):
    """A strategy for each single entry of another, which the ranks compare only once."""


def _in_layouts(primitive: Primitive, side: str, values: Any) -> Any:
    rank, strategy = current(), primitive._strategy
    counts = strategy and (strategy.counts if side == "input" else strategy.out_counts)
    if not (strategy and isinstance(counts, tuple) and rank.config.global_view):
        return values
    tensors, known = tensors_in(values), rank.caches[_Entries]
    shapes = [tuple(t.shape) for t in tensors]
    numbers = [None] * counts.count(())  # The entry of a number or of None is empty.
    counts = for_tensors(counts, [*shapes, *numbers])
    try:
        check_counts(counts, list(map(len, shapes)), side)
    except Malformed as why:
        raise StrategyError(
            f"{strategy.name} at {user_line()} cannot use {counts} for {listing(shapes)}.\n{why}\n"
            f"The strategy was set at {strategy.line}."
        ) from None

    def moved(tensor: torch.Tensor, entry: tuple[int, ...]) -> torch.Tensor:
        key = strategy.name, strategy.line, entry
        single = known.get(key) or known.put(
            key, replace(strategy, counts=(entry,), out_counts=None)
        )
        return dispatch(constrain, (tensor,), None, single, strategy.name)

    return with_tensors(values, map(moved, tensors, counts))


def placed(primitive: Primitive, *inputs: Any) -> Any:
    """The inputs redistributed as the strategy says, for a primitive built from others."""
    return _in_layouts(primitive, "input", inputs)


def composed(primitive: Primitive, compute: Callable[..., Any], *inputs: Any) -> Any:
    """`compute(*inputs)` from other operators. The strategies place the inputs and the results."""
    return _in_layouts(primitive, "output", compute(*placed(primitive, *inputs)))


def also(**names: str) -> Callable[[Callable[..., _R]], Callable[..., _R]]:
    """Accept other keywords for some arguments: MindSpore's releases have renamed many."""

    def decorate(func: Callable[..., _R]) -> Callable[..., _R]:
        @wraps(func)
        def wrapper(*args: Any, **kwargs: Any) -> _R:
            if not kwargs:
                return func(*args)
            return func(*args, **{names.get(name, name): value for name, value in kwargs.items()})

        return wrapper

    return decorate
