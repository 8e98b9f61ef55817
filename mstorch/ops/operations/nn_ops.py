"""Activations and dropout."""

# ruff: noqa: F403

from __future__ import annotations

from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.pointwise import elementwise, layers
from ..._rules.pointwise.constraint import constrain
from ..._rules.pointwise.dropout import apply_mask, dropout, dropout_mask, plane_dropout
from ..._rules.reduction import class_losses
from ..._runtime.dispatch import dispatch
from ...common.tensor import Tensor
from .._arguments import at, choice, ints, listed, shape_of, within
from .._types import Ints, Result, Scalar, Sizes
from ..primitive import Primitive
from ._table import Renamed

# MindSpore keeps these families in this module too.
from .attention_ops import *
from .conv_ops import *
from .image_ops import *
from .loss_ops import *
from .norm_ops import *


class ReLU(Renamed):
    """`max(x, 0)` of each element."""

    _func = staticmethod(torch.relu)


class ReLU6(Renamed):
    """Each element clamped to `[0, 6]`."""

    _func = staticmethod(F.relu6)


class Sigmoid(Renamed):
    """`1 / (1 + exp(-x))` of each element."""

    _func = staticmethod(torch.sigmoid)


class Tanh(Renamed):
    """The hyperbolic tangent of each element."""

    _func = staticmethod(torch.tanh)


class Softplus(Renamed):
    """`log(1 + exp(x))` of each element."""

    _func = staticmethod(F.softplus)


class Softsign(Renamed):
    """`x / (1 + abs(x))` of each element."""

    _func = staticmethod(F.softsign)


class SeLU(Renamed):
    """ELU of each element, with the fixed alpha and scale that make it self-normalizing."""

    _func = staticmethod(torch.selu)


class SiLU(Renamed):
    """`x * sigmoid(x)` of each element."""

    _func = staticmethod(F.silu)


class Mish(Renamed):
    """`x * tanh(softplus(x))` of each element."""

    _func = staticmethod(F.mish)


class HSwish(Renamed):
    """`x * relu6(x + 3) / 6` of each element."""

    _func = staticmethod(F.hardswish)


class HSigmoid(Renamed):
    """`relu6(x + 3) / 6` of each element."""

    _func = staticmethod(F.hardsigmoid)


class GeLU(Renamed):
    """GELU of each element, in its tanh approximation."""

    _func = staticmethod(elementwise.tanh_gelu)


Gelu = GeLU


class FastGeLU(Renamed):
    """GELU of each element, approximated by `x * sigmoid(1.702 * x)`."""

    _func = staticmethod(elementwise.fast_gelu)


FastGelu = FastGeLU


class ReLUV3(Renamed):
    """`max(x, 0)` of each element, the same as ReLU."""

    _func = staticmethod(torch.relu)


class LogSigmoid(Renamed):
    """The logarithm of the sigmoid of each element."""

    _func = staticmethod(F.logsigmoid)


class ReLUV2(Primitive):
    """ReLU, and a mask with a byte for each element: 1 where it is positive."""

    def __call__(self, input_x: torch.Tensor) -> tuple[Result, Result]:
        return self._run(layers.relu_with_mask, input_x)


class CeLU(Primitive):
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        if alpha == 0:
            raise ValueError(f"{at(self)} needs an alpha other than 0.")
        self.alpha = alpha

    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(torch.celu, x, self.alpha)


class HShrink(Primitive):
    """Zeroes the elements whose magnitude is at most `lambd`."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = max(lambd, 0.0)

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(F.hardshrink, input, self.lambd)


class SoftShrink(Primitive):
    """Shrinks each element towards zero by `lambd`, stopping at zero."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = within(self, "lambd", lambd, 0)

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(F.softshrink, input, self.lambd)


class GLU(Primitive):
    """The first half of an axis times the sigmoid of the second. That axis cannot be sharded."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(F.glu, x, self.axis)


class LRN(Primitive):
    """Local response normalisation. The channels cannot be sharded."""

    def __init__(
        self,
        depth_radius: int = 5,
        bias: float = 1.0,
        alpha: float = 1.0,
        beta: float = 0.5,
        norm_region: str = "ACROSS_CHANNELS",
    ) -> None:
        super().__init__()
        choice(self, "norm_region", norm_region, ["ACROSS_CHANNELS"])
        self._options = *ints(self, "depth_radius", depth_radius, 1, 0), bias, alpha, beta

    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(layers.response_norm, x, *self._options)


class Elu(Primitive):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(F.elu, x, self.alpha)


class Softmax(Primitive):
    """Softmax along an axis, which may be sharded. Several axes are normalised together."""

    _func: Any = staticmethod(torch.softmax)

    def __init__(self, axis: Ints = -1) -> None:
        super().__init__()
        self.axis = axis[0] if isinstance(axis, tuple) and len(axis) == 1 else axis

    def __call__(self, logits: torch.Tensor) -> Result:
        if not isinstance(self.axis, tuple):
            return self._run(self._func, logits, self.axis)
        logits = self._run(constrain, logits)
        logs = logits - torch.logsumexp(logits, self.axis, keepdim=True)
        return torch.exp(logs) if self._func is torch.softmax else logs


class LogSoftmax(Softmax):
    """The logarithm of the softmax along an axis, which may be sharded."""

    _func = staticmethod(torch.log_softmax)


class PReLU(Primitive):
    """`max(x, 0) + weight * min(x, 0)`, with a weight for each channel (axis 1) or one for all."""

    def __call__(self, x: torch.Tensor, weight: torch.Tensor) -> Result:
        return self._run(torch.prelu, x, weight)


class BiasAdd(Primitive):
    """Adds a bias to each channel: along axis 1, or along the last axis for "NHWC"."""

    def __init__(self, data_format: str = "NCHW") -> None:
        super().__init__()
        self.data_format = choice(self, "data_format", data_format, ("NCHW", "NHWC", "NCDHW"))
        self._func = layers.bias_add_last if self.data_format == "NHWC" else layers.bias_add

    def __call__(self, x: torch.Tensor, bias: torch.Tensor) -> Result:
        return self._run(self._func, x, bias)


class Dropout(Primitive):
    """Random dropout. Returns the output and the mask, which no strategy changes."""

    def __init__(self, keep_prob: float = 0.5, Seed0: int = 0, Seed1: int = 0) -> None:
        super().__init__()
        if not 0 < keep_prob <= 1:
            raise ValueError(f"{at(self)} needs 0 < keep_prob <= 1, not {keep_prob}.")
        self.keep_prob = float(keep_prob)

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        return self._run(dropout, x, self.keep_prob, True)


class Dropout2D(Primitive):
    """Drops entire channels of an NCHW tensor. Returns the output and the mask."""

    _rank = 4

    def __init__(self, keep_prob: float = 0.5) -> None:
        super().__init__()
        self.keep_prob = within(self, "keep_prob", keep_prob, 0, 1)

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        shape_of(self, x, self._rank)
        return self._run(plane_dropout, x, self.keep_prob, 2, True)


class Dropout3D(Dropout2D):
    """Drops entire channels of an NCDHW tensor. Returns the output and the mask."""

    _rank = 5


def _probability(owner: Primitive, keep_prob: Any) -> Any:
    if not isinstance(keep_prob, torch.Tensor):
        return Tensor(within(owner, "keep_prob", keep_prob, 0, 1))
    return keep_prob.reshape(()) if keep_prob.ndim else keep_prob


class DropoutGenMask(Primitive):
    """A random bit mask for a shape. Every rank draws all of it, so a strategy has no effect."""

    def __init__(self, Seed0: int = 0, Seed1: int = 0) -> None:
        super().__init__()

    def __call__(self, shape: Sizes, keep_prob: Scalar) -> Result:
        args = _probability(self, keep_prob), prod(listed(shape))
        return dispatch(dropout_mask, args, name=self.name)


class DropoutDoMask(Primitive):
    """Applies a mask from DropoutGenMask. A strategy needs only the tuple for `input_x`."""

    def _shard(self, counts: Any, *args: Any, **kwargs: Any) -> Any:
        short = isinstance(counts, tuple) and len(counts) == 1
        return super()._shard((*counts, (1,), ()) if short else counts, *args, **kwargs)

    def __call__(self, input_x: torch.Tensor, mask: torch.Tensor, keep_prob: Scalar) -> Result:
        return self._run(apply_mask, input_x, mask, _probability(self, keep_prob))


class SoftmaxCrossEntropyWithLogits(Primitive):
    """Returns each row's loss and `softmax(logits) - labels`, which is taken as its gradient."""

    def __call__(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[Result, Result]:
        return self._run(class_losses.softmax_cross_entropy, logits, labels)


__all__ = [
    "GLU", "LRN", "BiasAdd", "CeLU", "Dropout", "Dropout2D", "Dropout3D", "DropoutDoMask",
    "DropoutGenMask", "Elu", "FastGeLU", "FastGelu", "GeLU", "Gelu", "HShrink", "HSigmoid",
    "HSwish", "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "ReLUV2", "ReLUV3",
    "SeLU", "SiLU", "Sigmoid", "SoftShrink", "Softmax", "SoftmaxCrossEntropyWithLogits", "Softplus",
    "Softsign", "Tanh",
]  # fmt: skip
