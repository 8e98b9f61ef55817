"""Activations as cells. Each keeps its primitive in the attribute that MindSpore uses."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ... import ops
from ..._runtime.errors import user_line
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops import operations as P
from ..cell import Cell

__all__ = [
    "ELU",
    "GELU",
    "FastGelu",
    "HSigmoid",
    "HSwish",
    "LeakyReLU",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SeLU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softsign",
    "Tanh",
    "get_activation",
]


class _Activation(Cell):
    _attribute: str
    _primitive: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        setattr(self, self._attribute, self._primitive(*args, **kwargs))

    def construct(self, x: Any) -> Any:
        return getattr(self, self._attribute)(x)


class ReLU(_Activation):
    _attribute, _primitive = "relu", P.ReLU


class ReLU6(_Activation):
    _attribute, _primitive = "relu6", P.ReLU6


class Sigmoid(_Activation):
    _attribute, _primitive = "sigmoid", P.Sigmoid


class Tanh(_Activation):
    _attribute, _primitive = "tanh", P.Tanh


class SiLU(_Activation):
    _attribute, _primitive = "silu", P.SiLU


class SeLU(_Activation):
    _attribute, _primitive = "selu", P.SeLU


class Mish(_Activation):
    _attribute, _primitive = "mish", P.Mish


class Softsign(_Activation):
    _attribute, _primitive = "softsign", P.Softsign


class HSwish(_Activation):
    _attribute, _primitive = "hswish", P.HSwish


class HSigmoid(_Activation):
    _attribute, _primitive = "hsigmoid", P.HSigmoid


class FastGelu(_Activation):
    _attribute, _primitive = "fast_gelu", P.FastGeLU


class ELU(_Activation):
    _attribute, _primitive = "elu", P.Elu


class Softmax(_Activation):
    _attribute, _primitive = "softmax", P.Softmax


class LogSoftmax(_Activation):
    _attribute, _primitive = "log_softmax", P.LogSoftmax


class GELU(Cell):
    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate, self.gelu = approximate, P.GeLU()

    def construct(self, x: Any) -> Any:
        return self.gelu(x) if self.approximate else ops.gelu(x)


class LeakyReLU(Cell):
    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha = alpha

    def construct(self, x: Any) -> Any:
        return ops.leaky_relu(x, self.alpha)


class PReLU(Cell):
    """A ReLU with a learned slope `w` for each channel."""

    def __init__(self, channel: int = 1, w: Any = 0.25) -> None:
        super().__init__()
        slopes = Tensor(np.full(channel, w) if isinstance(w, (int, float)) else w, torch.float32)
        if slopes.shape != (channel,):
            raise ValueError(f"PReLU at {user_line()} needs {channel} slopes, not {slopes.shape}.")
        self.w, self.prelu = Parameter(slopes, name="a"), P.PReLU()

    def construct(self, x: Any) -> Any:
        return self.prelu(x, self.w.astype(x.dtype))


def get_activation(name: str | None, prim_name: str | None = None) -> Any:
    """The activation cell of this name, in any case and with or without underscores."""
    if name is None:
        return None
    kinds = {kind.lower(): globals()[kind] for kind in __all__ if kind[0].isupper()}
    if name.lower().replace("_", "") not in kinds:
        raise KeyError(
            f"The activation {name!r} at {user_line()} is not one of {', '.join(kinds)}."
        )
    return kinds[name.lower().replace("_", "")]()
