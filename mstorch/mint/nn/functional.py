"""torch.nn.functional under MindSpore's name for it. Labels may be of any integer type."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._missing import explain_missing

_TORCHS = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d avg_pool1d avg_pool2d avg_pool3d batch_norm binary_cross_entropy
    binary_cross_entropy_with_logits conv1d conv2d conv3d conv_transpose2d cosine_embedding_loss
    dropout dropout2d elu elu_ embedding fold gelu glu grid_sample group_norm hardshrink hardsigmoid
    hardswish hardtanh hardtanh_ interpolate kl_div l1_loss layer_norm leaky_relu linear log_softmax
    logsigmoid max_pool2d max_unpool2d mish mse_loss normalize pad pixel_shuffle prelu relu relu6
    relu_ selu silu smooth_l1_loss soft_margin_loss softmax softplus softshrink threshold
    threshold_ unfold"""
globals().update({name: getattr(F, name) for name in _TORCHS.split()})

flatten, sigmoid, tanh = torch.flatten, torch.sigmoid, torch.tanh


def _labels(target: Any) -> Any:
    return target if target.dtype.is_floating_point else target.long()


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    return F.cross_entropy(
        input,
        _labels(target),
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def nll_loss(
    input: Any, target: Any, weight: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    return F.nll_loss(
        input, _labels(target), weight, ignore_index=ignore_index, reduction=reduction
    )


def one_hot(tensor: Any, num_classes: int = -1) -> Any:
    return F.one_hot(_labels(tensor), num_classes)


__all__ = ["cross_entropy", "flatten", "nll_loss", "one_hot", "sigmoid", "tanh"]
__all__ += _TORCHS.split()

explain_missing(__name__)
