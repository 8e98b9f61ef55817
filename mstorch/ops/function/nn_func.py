"""Activations and layers as functions."""

# ruff: noqa: F403, F405

from __future__ import annotations

import torch
import torch.nn.functional as F

from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._arguments import shape_of, within
from .._types import DTypeLike, Ints, Operand, Result
from .array_func import cast
from .image_func import *
from .loss_func import *

_relu = P.ReLU()
_logsigmoid = P.LogSigmoid()
_sigmoid = P.Sigmoid()
_tanh = P.Tanh()
_silu = P.SiLU()
_relu6 = P.ReLU6()
_selu = P.SeLU()
_mish = P.Mish()
_softsign = P.Softsign()
_fast_gelu = P.FastGeLU()
_hardswish = P.HSwish()
_hardsigmoid = P.HSigmoid()
_prelu = P.PReLU()
_bias_add = P.BiasAdd()


def logsigmoid(x: Operand) -> Result:
    """The logarithm of the sigmoid of each element."""
    return _logsigmoid(x)


def sigmoid(input: Operand) -> Result:
    """`1 / (1 + exp(-x))` of each element."""
    return _sigmoid(input)


def tanh(input: Operand) -> Result:
    """The hyperbolic tangent of each element."""
    return _tanh(input)


def silu(input: Operand, inplace: bool = False) -> Result:
    """`x * sigmoid(x)` of each element."""
    return _silu(input, inplace) if inplace else _silu(input)


def relu6(x: Operand, inplace: bool = False) -> Result:
    """Each element clamped to `[0, 6]`."""
    return _relu6(x, inplace) if inplace else _relu6(x)


def selu(input_x: Operand) -> Result:
    """ELU of each element, with the fixed alpha and scale that make it self-normalizing."""
    return _selu(input_x)


def mish(x: Operand, inplace: bool = False) -> Result:
    """`x * tanh(softplus(x))` of each element."""
    return _mish(x, inplace) if inplace else _mish(x)


def softsign(x: Operand) -> Result:
    """`x / (1 + abs(x))` of each element."""
    return _softsign(x)


def fast_gelu(x: Operand) -> Result:
    """GELU of each element, approximated by `x * sigmoid(1.702 * x)`."""
    return _fast_gelu(x)


def hardswish(input: Operand, inplace: bool = False) -> Result:
    """`x * relu6(x + 3) / 6` of each element."""
    return _hardswish(input, inplace) if inplace else _hardswish(input)


def hardsigmoid(input: Operand, inplace: bool = False) -> Result:
    """`relu6(x + 3) / 6` of each element."""
    return _hardsigmoid(input, inplace) if inplace else _hardsigmoid(input)


def prelu(input: torch.Tensor, weight: torch.Tensor) -> Result:
    """`max(x, 0) + weight * min(x, 0)`, with a weight for each channel (axis 1) or one for all."""
    return _prelu(input, weight)


def bias_add(input_x: torch.Tensor, bias: torch.Tensor) -> Result:
    """Adds a bias to each channel, along axis 1."""
    return _bias_add(input_x, bias)


def softmax(input: torch.Tensor, axis: int = -1, *, dtype: DTypeLike | None = None) -> Result:
    """Softmax along an axis, which may be sharded. Several axes are normalised together."""
    return P.Softmax(axis)(input if dtype is None else cast(input, dtype))


def log_softmax(logits: torch.Tensor, axis: int = -1) -> Result:
    """The logarithm of the softmax along an axis, which may be sharded."""
    return P.LogSoftmax(axis)(logits)


def gelu(input: torch.Tensor, approximate: str = "none") -> Result:
    """GELU of each element: exact, unless `approximate` is "tanh"."""
    return dispatch(F.gelu, (input,), {"approximate": approximate})


def elu(input_x: torch.Tensor, alpha: float = 1.0) -> Result:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return P.Elu(alpha)(input_x)


def leaky_relu(input: torch.Tensor, alpha: float = 0.2) -> Result:
    """Scales the negative elements by `alpha`, which is 0.2 by default."""
    return dispatch(F.leaky_relu, (input, alpha))


def softplus(input: torch.Tensor, beta: float = 1, threshold: float = 20) -> Result:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` exceeds `threshold`."""
    return dispatch(F.softplus, (input, beta, threshold))


def dropout(
    input: torch.Tensor, p: float = 0.5, training: bool = True, seed: int | None = None
) -> Result:
    """Zeroes elements with probability `p`, and rescales the rest. `seed` has no effect."""
    return dispatch(F.dropout, (input, p, training))


def dense(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Result:
    """`input @ weight.T + bias`."""
    return dispatch(F.linear, (input, weight, bias))


def relu(input: torch.Tensor, inplace: bool = False) -> Result:
    """`max(x, 0)` of each element."""
    return dispatch(torch.relu_, (input,)) if inplace else _relu(input)


def celu(x: torch.Tensor, alpha: float = 1.0) -> Result:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    return P.CeLU(alpha)(x)


def hardshrink(input: torch.Tensor, lambd: float = 0.5) -> Result:
    """Zeroes the elements whose magnitude is at most `lambd`."""
    return P.HShrink(lambd)(input)


def softshrink(input: torch.Tensor, lambd: float = 0.5) -> Result:
    """Shrinks each element towards zero by `lambd`, stopping at zero."""
    return P.SoftShrink(lambd)(input)


soft_shrink = softshrink


def tanhshrink(input: torch.Tensor) -> Result:
    """`x - tanh(x)` of each element."""
    return dispatch(F.tanhshrink, (input,))


def hardtanh(input: torch.Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Result:
    """Each element clamped to `[min_val, max_val]`."""
    return dispatch(F.hardtanh, (input, min_val, max_val))


def threshold(input: torch.Tensor, thr: float, value: float) -> Result:
    """Keeps the elements above `thr`, and replaces the others with `value`."""
    return dispatch(torch.threshold, (input, thr, value))


def softmin(x: torch.Tensor, axis: int = -1, *, dtype: DTypeLike | None = None) -> Result:
    """The softmax of `-x` along an axis."""
    return softmax(-(x if dtype is None else cast(x, dtype)), axis)


def glu(x: torch.Tensor, axis: int = -1) -> Result:
    """The first half of an axis times the sigmoid of the second. That axis cannot be sharded."""
    return P.GLU(axis)(x)


def swiglu(input: torch.Tensor, dim: int = -1) -> Result:
    """The SiLU of the first half of an axis, times the second half."""
    gate, value = dispatch(torch.unflatten, (input, dim, (2, -1))).unbind(dim - (dim < 0))
    return silu(gate) * value


def rrelu(input: torch.Tensor, lower: float = 1 / 8, upper: float = 1 / 3) -> Result:
    """Scales each negative element by a random slope between `lower` and `upper`."""
    within("rrelu", "upper", upper, lower)
    slopes = dispatch(torch.rand_like, (input,)) * (upper - lower) + lower
    return dispatch(torch.where, (input > 0, input, slopes * input))


def dropout1d(input: torch.Tensor, p: float = 0.5, training: bool = True) -> Result:
    """Zeroes entire channels of a sequence with probability `p`, and rescales the rest."""
    return dispatch(F.dropout1d, (input, p, training))


def dropout2d(input: torch.Tensor, p: float = 0.5, training: bool = True) -> Result:
    """Zeroes entire channels of an NCHW tensor with probability `p`, and rescales the rest."""
    shape_of("dropout2d", input, 4)
    return dispatch(F.dropout2d, (input, p, training))


def dropout3d(input: torch.Tensor, p: float = 0.5, training: bool = True) -> Result:
    """Zeroes entire channels of an NCDHW tensor with probability `p`, and rescales the rest."""
    shape_of("dropout3d", input, 5)
    return dispatch(F.dropout3d, (input, p, training))


def lrn(
    x: torch.Tensor,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    norm_region: str = "ACROSS_CHANNELS",
) -> Result:
    """Local response normalisation. The channels cannot be sharded."""
    return P.LRN(depth_radius, bias, alpha, beta, norm_region)(x)


def batch_norm(
    input_x: torch.Tensor,
    running_mean: torch.Tensor,
    running_var: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    """Normalises each channel. Training uses the global batch and updates the running values."""
    return P.BatchNorm(training, eps, momentum)(input_x, weight, bias, running_mean, running_var)[0]


def layer_norm(
    input: torch.Tensor,
    normalized_shape: Ints,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Result:
    """Normalises over the trailing dimensions, whose sizes are `normalized_shape`."""
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    return dispatch(F.layer_norm, (input, shape, weight, bias, eps))


def group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
) -> Result:
    """Normalises each of `num_groups` groups of channels in each sample."""
    return P.GroupNorm()(input, num_groups, weight, bias, eps)


def rms_norm(x: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6) -> tuple[Result, Result]:
    """Divides by the root mean square and scales by `gamma`. Also returns the inverse root."""
    return P.RmsNorm(epsilon)(x, gamma)


__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm", "bias_add", "bounding_box_decode", "bounding_box_encode", "celu", "check_valid",
    "conv1d", "conv2d", "conv3d", "crop_and_resize", "deformable_conv2d", "dense", "dropout",
    "dropout1d", "dropout2d", "dropout3d", "elu", "fast_gelu", "gelu", "glu", "grid_sample",
    "group_norm", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "interpolate", "iou",
    "layer_norm", "leaky_relu", "log_softmax", "logsigmoid", "lp_pool1d", "lp_pool2d", "lrn",
    "max_pool2d", "max_pool3d", "mish", "pad", "pixel_shuffle", "pixel_unshuffle", "prelu", "relu",
    "relu6", "rms_norm", "rrelu", "selu", "sigmoid", "silu", "soft_shrink", "softmax", "softmin",
    "softplus", "softshrink", "softsign", "swiglu", "tanh", "tanhshrink", "threshold", "upsample",
]  # fmt: skip
