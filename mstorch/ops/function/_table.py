"""What the functional forms share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..._runtime.base import user_line
from ..._runtime.dispatch import dispatch
from ...common.tensor import Tensor
from ..operations._table import Renamed


class _Unset:
    def __repr__(self) -> str:
        return "<unset>"


# The default of an argument that MindSpore's releases name in two ways. Each name is a parameter.
UNSET: Any = _Unset()


def given(name: str, value: Any, other: Any = UNSET) -> Any:
    """The value of a required argument, which was passed under exactly one of its names."""
    if other is UNSET:
        if value is not UNSET:
            return value
    elif value is UNSET:
        return other
    raise TypeError(f"The call at {user_line()} needs exactly one value for {name}.")


class TorchFunction(Renamed):
    """The primitive behind a function for which MindSpore has none. Plans show it as `name`."""

    def __init__(self, name: str, func: Callable[..., Any]) -> None:
        super().__init__()
        self.name, self._func = name, func


def ours(x: Any) -> Any:
    """A tensor with MindSpore's methods."""
    return (
        x
        if isinstance(x, Tensor)
        else dispatch(torch.Tensor.view, (x, x.shape))
        if isinstance(x, torch.Tensor)
        else Tensor(x)
    )
