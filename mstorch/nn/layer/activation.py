"""Activations as cells. Each keeps its primitive in the attribute that MindSpore uses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ... import ops
from ..._runtime.base import user_line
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
    """An activation without options, which keeps a `_primitive` under the name `_attribute`."""

    _attribute: str
    _primitive: Any

    def __init__(self) -> None:
        super().__init__()
        setattr(self, self._attribute, self._primitive())

    def construct(self, x: torch.Tensor) -> Any:
        return getattr(self, self._attribute)(x)


class ReLU(_Activation):
    """`max(x, 0)`. Its primitive is `relu`."""

    _attribute, _primitive = "relu", P.ReLU


class ReLU6(_Activation):
    """`min(max(x, 0), 6)`. Its primitive is `relu6`."""

    _attribute, _primitive = "relu6", P.ReLU6


class Sigmoid(_Activation):
    """`1 / (1 + exp(-x))`. Its primitive is `sigmoid`."""

    _attribute, _primitive = "sigmoid", P.Sigmoid


class Tanh(_Activation):
    """The hyperbolic tangent. Its primitive is `tanh`."""

    _attribute, _primitive = "tanh", P.Tanh


class SiLU(_Activation):
    """`x * sigmoid(x)`. Its primitive is `silu`."""

    _attribute, _primitive = "silu", P.SiLU


class SeLU(_Activation):
    """A scaled ELU with the constants of self-normalising networks. Its primitive is `selu`."""

    _attribute, _primitive = "selu", P.SeLU


class Mish(_Activation):
    """`x * tanh(softplus(x))`. Its primitive is `mish`."""

    _attribute, _primitive = "mish", P.Mish


class Softsign(_Activation):
    """`x / (1 + abs(x))`. Its primitive is `softsign`."""

    _attribute, _primitive = "softsign", P.Softsign


class HSwish(_Activation):
    """`x * relu6(x + 3) / 6`. Its primitive is `hswish`."""

    _attribute, _primitive = "hswish", P.HSwish


class HSigmoid(_Activation):
    """`relu6(x + 3) / 6`. Its primitive is `hsigmoid`."""

    _attribute, _primitive = "hsigmoid", P.HSigmoid


class FastGelu(_Activation):
    """`x * sigmoid(1.702 * x)`, which approximates GELU. Its primitive is `fast_gelu`."""

    _attribute, _primitive = "fast_gelu", P.FastGeLU


class ELU(Cell):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`. Its primitive is `elu`."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.elu = P.Elu(alpha)

    def construct(self, x: torch.Tensor) -> Any:
        return self.elu(x)


class Softmax(Cell):
    """`exp(x)`, scaled to sum to 1 along `axis`. Its primitive is `softmax`."""

    def __init__(self, axis: int | tuple[int, ...] = -1) -> None:
        super().__init__()
        self.softmax = P.Softmax(axis)

    def construct(self, x: torch.Tensor) -> Any:
        return self.softmax(x)


class LogSoftmax(Cell):
    """The logarithm of the softmax along `axis`. Its primitive is `log_softmax`."""

    def __init__(self, axis: int | tuple[int, ...] = -1) -> None:
        super().__init__()
        self.log_softmax = P.LogSoftmax(axis)

    def construct(self, x: torch.Tensor) -> Any:
        return self.log_softmax(x)


class CELU(Cell):
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`. Its primitive is `celu`."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.celu = P.CeLU(alpha)

    def construct(self, x: torch.Tensor) -> Any:
        return self.celu(x)


class HShrink(Cell):
    """`x` where `abs(x) > lambd`, else 0. Its primitive is `hshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.hshrink = P.HShrink(lambd)

    def construct(self, x: torch.Tensor) -> Any:
        return self.hshrink(x)


class SoftShrink(Cell):
    """`sign(x) * max(abs(x) - lambd, 0)`. Its primitive is `softshrink`."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.softshrink = P.SoftShrink(lambd)

    def construct(self, x: torch.Tensor) -> Any:
        return self.softshrink(x)


class LogSigmoid(_Activation):
    """`log(sigmoid(x))`. Its primitive is `log_sigmoid`."""

    _attribute, _primitive = "log_sigmoid", P.LogSigmoid


class GLU(Cell):
    """The first half of `axis` times the sigmoid of the second half. Its primitive is `glu`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.glu = P.GLU(axis)

    def construct(self, x: torch.Tensor) -> Any:
        return self.glu(x)


class LRN(Cell):
    """Normalises by the squares of the channels within `depth_radius`. Its primitive is `lrn`."""

    def __init__(
        self,
        depth_radius: int = 5,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        norm_region: str = "ACROSS_CHANNELS",
    ) -> None:
        super().__init__()
        self.lrn = P.LRN(depth_radius, bias, alpha, beta, norm_region)

    def construct(self, x: torch.Tensor) -> Any:
        return self.lrn(x)


class Softmin(Softmax):
    """The softmax of `-x`."""

    def construct(self, x: torch.Tensor) -> Any:
        return self.softmax(-x)


class Softmax2d(Softmax):
    """The softmax over the channels of an image, which are the third axis from the end."""

    def __init__(self) -> None:
        super().__init__(-3)


class Tanhshrink(Cell):
    """`x - tanh(x)`."""

    def construct(self, x: torch.Tensor) -> Any:
        return ops.tanhshrink(x)


class Hardtanh(Cell):
    """Clamps each element to the range from `min_val` to `max_val`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0) -> None:
        super().__init__()
        self.min_val, self.max_val = min_val, within(self, "max_val", max_val, min_val)

    def construct(self, x: torch.Tensor) -> Any:
        return ops.hardtanh(x, self.min_val, self.max_val)


class Threshold(Cell):
    """`x` where it is above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float) -> None:
        super().__init__()
        self.threshold, self.value = threshold, value

    def construct(self, input_x: torch.Tensor) -> Any:
        return ops.threshold(input_x, self.threshold, self.value)


class RReLU(Cell):
    """A leaky ReLU with random slopes between `lower` and `upper`.

    As in MindSpore, the slopes are random whether or not it is training.
    """

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3) -> None:
        super().__init__()
        self.lower, self.upper = lower, within(self, "upper", upper, lower)

    def construct(self, x: torch.Tensor) -> Any:
        return ops.rrelu(x, self.lower, self.upper)


class GELU(Cell):
    """The Gaussian error linear unit. Unlike torch's, it uses the tanh approximation by default."""

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        self.approximate, self.gelu = approximate, P.GeLU()

    def construct(self, x: torch.Tensor) -> Any:
        return self.gelu(x) if self.approximate else self.gelu._run(F.gelu, x)


class LeakyReLU(Cell):
    """`x` where it is positive, else `alpha * x`. Give a strategy to its primitive `select_op`."""

    def __init__(self, alpha: float = 0.2) -> None:
        super().__init__()
        self.alpha, self.select_op = alpha, P.Maximum()

    def construct(self, x: torch.Tensor) -> Any:
        if self.select_op.in_strategy:
            x = P.Identity().shard(self.select_op.in_strategy[:1])(x)
        return ops.leaky_relu(x, self.alpha)


class PReLU(Cell):
    """A ReLU with a learned slope `w` for each channel."""

    def __init__(
        self, channel: int = 1, w: float | Sequence[float] | torch.Tensor | np.ndarray = 0.25
    ) -> None:
        super().__init__()
        slopes = Tensor(np.full(channel, w) if isinstance(w, (int, float)) else w, torch.float32)
        if slopes.shape != (channel,):
            raise ValueError(f"PReLU at {user_line()} needs {channel} slopes, not {slopes.shape}.")
        self.w, self.prelu = Parameter(slopes, name="a"), P.PReLU()

    def construct(self, x: torch.Tensor) -> Any:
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
