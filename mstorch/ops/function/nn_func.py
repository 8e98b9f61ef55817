"""Activations and layers as functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._arguments import shape_of, within
from ..operations._table import defined_in
from . import image_func
from ._table import functional
from .array_func import cast
from .image_func import *  # noqa: F403
from .loss_func import *  # noqa: F403

_relu = functional(P.ReLU)
logsigmoid = functional(P.LogSigmoid, "x")
sigmoid = functional(P.Sigmoid)
tanh = functional(P.Tanh)
silu = functional(P.SiLU)
relu6 = functional(P.ReLU6, "x")
selu = functional(P.SeLU, "input_x")
mish = functional(P.Mish, "x")
softsign = functional(P.Softsign, "x")
fast_gelu = functional(P.FastGeLU, "x")
hardswish = functional(P.HSwish)
hardsigmoid = functional(P.HSigmoid)
prelu = functional(P.PReLU, "input weight")
bias_add = functional(P.BiasAdd, "input_x bias")


def softmax(input: Any, axis: int = -1, *, dtype: Any = None) -> Any:
    return P.Softmax(axis)(input if dtype is None else cast(input, dtype))


def log_softmax(logits: Any, axis: int = -1) -> Any:
    return P.LogSoftmax(axis)(logits)


def gelu(input: Any, approximate: str = "none") -> Any:
    return dispatch(F.gelu, (input,), {"approximate": approximate})


def elu(input_x: Any, alpha: float = 1.0) -> Any:
    return P.Elu(alpha)(input_x)


def leaky_relu(input: Any, alpha: float = 0.2) -> Any:
    return dispatch(F.leaky_relu, (input, alpha))


def softplus(input: Any, beta: float = 1, threshold: float = 20) -> Any:
    return dispatch(F.softplus, (input, beta, threshold))


def dropout(input: Any, p: float = 0.5, training: bool = True, seed: int | None = None) -> Any:
    return dispatch(F.dropout, (input, p, training))


def dense(input: Any, weight: Any, bias: Any = None) -> Any:
    return dispatch(F.linear, (input, weight, bias))


def relu(input: Any, inplace: bool = False) -> Any:
    return dispatch(torch.relu_, (input,)) if inplace else _relu(input)


def celu(x: Any, alpha: float = 1.0) -> Any:
    return P.CeLU(alpha)(x)


def hardshrink(input: Any, lambd: float = 0.5) -> Any:
    return P.HShrink(lambd)(input)


def softshrink(input: Any, lambd: float = 0.5) -> Any:
    return P.SoftShrink(lambd)(input)


soft_shrink = softshrink


def tanhshrink(input: Any) -> Any:
    return dispatch(F.tanhshrink, (input,))


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    return dispatch(F.hardtanh, (input, min_val, max_val))


def threshold(input: Any, thr: float, value: float) -> Any:
    return dispatch(torch.threshold, (input, thr, value))


def softmin(x: Any, axis: int = -1, *, dtype: Any = None) -> Any:
    return softmax(-(x if dtype is None else cast(x, dtype)), axis)


def glu(x: Any, axis: int = -1) -> Any:
    return P.GLU(axis)(x)


def swiglu(input: Any, dim: int = -1) -> Any:
    """The SiLU of the first half of an axis, times the second half."""
    gate, value = dispatch(torch.unflatten, (input, dim, (2, -1))).unbind(dim - (dim < 0))
    return silu(gate) * value


def rrelu(input: Any, lower: float = 1 / 8, upper: float = 1 / 3) -> Any:
    """Each negative element gets a random slope between the two."""
    within("rrelu", "upper", upper, lower)
    slopes = dispatch(torch.rand_like, (input,)) * (upper - lower) + lower
    return dispatch(torch.where, (input > 0, input, slopes * input))


def dropout1d(input: Any, p: float = 0.5, training: bool = True) -> Any:
    return dispatch(F.dropout1d, (input, p, training))


def dropout2d(input: Any, p: float = 0.5, training: bool = True) -> Any:
    shape_of("dropout2d", input, 4)
    return dispatch(F.dropout2d, (input, p, training))


def dropout3d(input: Any, p: float = 0.5, training: bool = True) -> Any:
    shape_of("dropout3d", input, 5)
    return dispatch(F.dropout3d, (input, p, training))


def lrn(
    x: Any,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    norm_region: str = "ACROSS_CHANNELS",
) -> Any:
    return P.LRN(depth_radius, bias, alpha, beta, norm_region)(x)


def batch_norm(
    input_x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    return P.BatchNorm(training, eps, momentum)(input_x, weight, bias, running_mean, running_var)[0]


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    return dispatch(F.layer_norm, (input, shape, weight, bias, eps))


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    return P.GroupNorm()(input, num_groups, weight, bias, eps)


def rms_norm(x: Any, gamma: Any, epsilon: float = 1e-6) -> tuple[Any, Any]:
    return P.RmsNorm(epsilon)(x, gamma)


__all__ = defined_in(globals())
__all__ += image_func.__all__
