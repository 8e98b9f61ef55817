"""What the array primitives do with their arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

import torch

from ..primitive import Primitive

_R = TypeVar("_R")


def ints(values: Any) -> tuple[int, ...]:
    """Sizes or positions, given as a number, a sequence or a tensor."""
    values = values.tolist() if isinstance(values, torch.Tensor) else values
    return tuple(map(int, values)) if hasattr(values, "__iter__") else (operator.index(values),)


def _same(*inputs: Any) -> Any:
    return inputs


def placed(primitive: Primitive, *inputs: Any) -> Any:
    """The inputs redistributed as the strategy says, for a primitive built from others."""
    return primitive._run(_same, *inputs) if primitive.in_strategy else inputs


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
