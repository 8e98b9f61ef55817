"""What the functional forms share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ..._runtime.errors import user_line
from ...common.tensor import Tensor
from ..primitive import Primitive


def functional(kind: type[Primitive], parameters: str = "input") -> Callable[..., Any]:
    """A primitive as a function, whose arguments have the names that MindSpore gives them."""
    primitive, names = kind(), parameters.split()

    def function(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if set(kwargs) != set(rest := names[len(args) : len(args) + len(kwargs)]):
                raise TypeError(
                    f"{primitive.name} at {user_line()} takes {names}, not {[*kwargs]}."
                )
            args += tuple(kwargs[name] for name in rest)
        return primitive(*args)

    function.__doc__ = f"{primitive.name} of ({', '.join(names)})."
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
