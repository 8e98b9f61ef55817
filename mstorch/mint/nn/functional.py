"""torch.nn.functional under MindSpore's name for it. Labels may be of any integer type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import flatten, sigmoid, tanh, threshold_
from torch.nn.functional import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    batch_norm,
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose2d,
    cosine_embedding_loss,
    dropout,
    dropout2d,
    elu,
    elu_,
    embedding,
    fold,
    gelu,
    glu,
    grid_sample,
    group_norm,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    interpolate,
    kl_div,
    l1_loss,
    layer_norm,
    leaky_relu,
    linear,
    log_softmax,
    logsigmoid,
    max_unpool2d,
    mish,
    mse_loss,
    normalize,
    pad,
    pixel_shuffle,
    prelu,
    relu,
    relu6,
    relu_,
    selu,
    silu,
    smooth_l1_loss,
    soft_margin_loss,
    softmax,
    softplus,
    softshrink,
    threshold,
    unfold,
)

from ..._missing import explain_missing
from ...ops._types import Ints, Result


# torch's own max pooling functions are closures, which cannot be pickled.
def max_pool2d(
    input: torch.Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each 2-D window, and with `return_indices` also its index."""
    pool: Any = F.max_pool2d  # Its overloads need a literal `return_indices`.
    return pool(
        input,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode=ceil_mode,
        return_indices=return_indices,
    )


def adaptive_max_pool1d(
    input: torch.Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """1-D max pooling with windows that are chosen to give `output_size`."""
    pool: Any = F.adaptive_max_pool1d
    return pool(input, output_size, return_indices=return_indices)


def adaptive_max_pool2d(
    input: torch.Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """2-D max pooling with windows that are chosen to give `output_size`."""
    pool: Any = F.adaptive_max_pool2d
    return pool(input, output_size, return_indices=return_indices)


def _labels(target: Any) -> Any:
    return target if target.dtype.is_floating_point else target.long()


def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Result:
    """Softmax cross entropy on class indices of any integer type, or on probabilities."""
    return F.cross_entropy(
        input,
        _labels(target),
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Result:
    """The negative log-likelihood of log-probabilities, for labels of any integer type."""
    return F.nll_loss(
        input, _labels(target), weight, ignore_index=ignore_index, reduction=reduction
    )


def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> Result:
    """One-hot encodes integers along a new last axis. -1 infers the number of classes."""
    return F.one_hot(_labels(tensor), num_classes)


__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "conv1d", "conv2d", "conv3d",
    "conv_transpose2d", "cosine_embedding_loss", "cross_entropy", "dropout", "dropout2d", "elu",
    "elu_", "embedding", "flatten", "fold", "gelu", "glu", "grid_sample", "group_norm",
    "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_", "interpolate", "kl_div",
    "l1_loss", "layer_norm", "leaky_relu", "linear", "log_softmax", "logsigmoid", "max_pool2d",
    "max_unpool2d", "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "pixel_shuffle",
    "prelu", "relu", "relu6", "relu_", "selu", "sigmoid", "silu", "smooth_l1_loss",
    "soft_margin_loss", "softmax", "softplus", "softshrink", "tanh", "threshold", "threshold_",
    "unfold",
]  # fmt: skip

explain_missing(__name__)
