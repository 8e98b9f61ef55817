"""The rarer forms in which torch accepts arguments."""

from __future__ import annotations

from collections.abc import Iterable
from functools import wraps
from types import NotImplementedType

from torch import Tensor

from .._runtime.base import Function
from .._runtime.dispatch import Operand

Rewritten = Tensor | NotImplementedType  # the result of a rewrite that may decline


def count_operands(values: Iterable[object]) -> int:
    """How many tensors a signature function finds among these arguments, in lists too."""
    return sum(
        count_operands(value) if isinstance(value, (tuple, list)) else type(value) is Operand
        for value in values
    )


def torch_keywords(compose: Function) -> Function:
    """Let a rewrite take `out=None`, as torch's built-in functions do.

    A call that has a tensor for `out` is declined, and so left to the dispatcher.
    """

    @wraps(compose)
    def composed(*args: object, **kwargs: object) -> object:
        if kwargs.pop("out", None) is not None:
            return NotImplemented
        return compose(*args, **kwargs)

    return composed
