"""Activations, dropout and losses."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._rules import elementwise, layers, losses
from ..._rules.dropout import dropout
from ..._runtime.errors import user_line
from .._arguments import choice
from ..primitive import Primitive
from ._table import renamed

ReLU = renamed("ReLU", torch.relu)
ReLU6 = renamed("ReLU6", F.relu6)
Sigmoid = renamed("Sigmoid", torch.sigmoid)
Tanh = renamed("Tanh", torch.tanh)
Softplus = renamed("Softplus", F.softplus)
Softsign = renamed("Softsign", F.softsign)
SeLU = renamed("SeLU", torch.selu)
SiLU = renamed("SiLU", F.silu)
Mish = renamed("Mish", F.mish)
HSwish = renamed("HSwish", F.hardswish)
HSigmoid = renamed("HSigmoid", F.hardsigmoid)
GeLU = Gelu = renamed("GeLU", elementwise.tanh_gelu)
FastGeLU = FastGelu = renamed("FastGeLU", elementwise.fast_gelu)


class Elu(Primitive):
    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = alpha

    def __call__(self, x: Any) -> Any:
        return self._run(F.elu, x, self.alpha)


class Softmax(Primitive):
    """The axis may be cut."""

    _func: Any = staticmethod(torch.softmax)

    def __init__(self, axis: Any = -1) -> None:
        super().__init__()
        (self.axis,) = axis if isinstance(axis, tuple) else (axis,)

    def __call__(self, logits: Any) -> Any:
        return self._run(self._func, logits, self.axis)


class LogSoftmax(Softmax):
    _func = staticmethod(torch.log_softmax)


class PReLU(Primitive):
    """`max(x, 0) + weight * min(x, 0)`, with a weight for each channel (axis 1) or one for all."""

    def __call__(self, x: Any, weight: Any) -> Any:
        return self._run(torch.prelu, x, weight)


class BiasAdd(Primitive):
    def __init__(self, data_format: str = "NCHW") -> None:
        super().__init__()
        self.data_format = choice(self, "data_format", data_format, ("NCHW", "NHWC", "NCDHW"))
        self._func = layers.bias_add_last if self.data_format == "NHWC" else layers.bias_add

    def __call__(self, x: Any, bias: Any) -> Any:
        return self._run(self._func, x, bias)


class Dropout(Primitive):
    """Returns the output and the mask. Both are the same under every strategy."""

    def __init__(self, keep_prob: float = 0.5, Seed0: int = 0, Seed1: int = 0) -> None:
        super().__init__()
        if not 0 < keep_prob <= 1:
            raise ValueError(f"Dropout at {user_line()} needs 0 < keep_prob <= 1, not {keep_prob}.")
        self.keep_prob = float(keep_prob)

    def __call__(self, x: Any) -> tuple[Any, Any]:
        return self._run(dropout, x, self.keep_prob, True)


class SoftmaxCrossEntropyWithLogits(Primitive):
    """Returns each row's loss and `softmax(logits) - labels`, which is taken as its gradient."""

    def __call__(self, logits: Any, labels: Any) -> tuple[Any, Any]:
        return self._run(losses.softmax_cross_entropy, logits, labels)


__all__ = [
    "BiasAdd",
    "Dropout",
    "Elu",
    "FastGeLU",
    "FastGelu",
    "GeLU",
    "Gelu",
    "HSigmoid",
    "HSwish",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SeLU",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropyWithLogits",
    "Softplus",
    "Softsign",
    "Tanh",
]
