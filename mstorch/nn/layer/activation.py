"""Activations as cells. Each keeps its primitive in the attribute that MindSpore uses."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ... import ops
from ..._runtime.errors import user_line
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops import operations as P
from ...ops._arguments import within
from ..cell import Cell

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "LRN",
    "FastGelu",
    "HShrink",
    "HSigmoid",
    "HSwish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SeLU",
    "SiLU",
    "Sigmoid",
    "SoftShrink",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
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


class CELU(_Activation):
    _attribute, _primitive = "celu", P.CeLU


class HShrink(_Activation):
    _attribute, _primitive = "hshrink", P.HShrink


class SoftShrink(_Activation):
    _attribute, _primitive = "softshrink", P.SoftShrink


class LogSigmoid(_Activation):
    _attribute, _primitive = "log_sigmoid", P.LogSigmoid


class GLU(_Activation):
    _attribute, _primitive = "glu", P.GLU


class LRN(_Activation):
    _attribute, _primitive = "lrn", P.LRN


class Softmin(Softmax):
    def construct(self, x: Any) -> Any:
        return self.softmax(-x)


class Softmax2d(Softmax):
    """Over the channels of an image."""

    def __init__(self) -> None:
        super().__init__(-3)


class Tanhshrink(Cell):
    def construct(self, x: Any) -> Any:
        return ops.tanhshrink(x)


class Hardtanh(Cell):
    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        super().__init__()
        self.min_val, self.max_val = min_val, within(self, "max_val", max_val, min_val)

    def construct(self, x: Any) -> Any:
        return ops.hardtanh(x, self.min_val, self.max_val)


class Threshold(Cell):
    def __init__(self, threshold: float, value: float) -> None:
        super().__init__()
        self.threshold, self.value = threshold, value

    def construct(self, input_x: Any) -> Any:
        return ops.threshold(input_x, self.threshold, self.value)


class RReLU(Cell):
    """As in MindSpore, the slopes are random whether or not it is training."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3) -> None:
        super().__init__()
        self.lower, self.upper = lower, within(self, "upper", upper, lower)

    def construct(self, x: Any) -> Any:
        return ops.rrelu(x, self.lower, self.upper)


class GELU(Cell):
    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate, self.gelu = approximate, P.GeLU()

    def construct(self, x: Any) -> Any:
        return self.gelu(x) if self.approximate else self.gelu._run(F.gelu, x)


class LeakyReLU(Cell):
    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha, self.select_op = alpha, P.Maximum()

    def construct(self, x: Any) -> Any:
        if self.select_op.in_strategy:
            x = P.Identity().shard(self.select_op.in_strategy[:1])(x)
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
