"""What the functional forms share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ..._runtime.errors import user_line
from ...common.tensor import Tensor
from ..primitive import Primitive


def functional(kind: type[Primitive], parameters: str = "input") -> Callable[..., Any]:
    """A primitive as a function, whose arguments have the names that MindSpore gives them.

    `x|input` is one argument with two names.
    """
    primitive, spelt = kind(), [name.split("|") for name in parameters.split()]
    names = [name for name, *_ in spelt]
    places = {name: i for i, both in enumerate(spelt) for name in both}

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            given = {places.get(name): value for name, value in kwargs.items()}
            rest = range(len(args), len(args) + len(kwargs))
            if set(given) != set(rest):
                raise TypeError(
                    f"{primitive.name} at {user_line()} takes {names}, not {[*kwargs]}."
                )
            args += tuple(given[i] for i in rest)
        return primitive(*args)

    function.__doc__ = f"{primitive.name} of ({', '.join(names)})."
    function.__module__ = sys._getframe(1).f_globals["__name__"]
    return function


def ours(x: Any) -> Any:
    """A tensor with MindSpore's methods."""
    return (
        x
        if isinstance(x, Tensor)
        else dispatch(torch.Tensor.view, (x, x.shape))
        if isinstance(x, torch.Tensor)
        else Tensor(x)
    )
