"""Losses as functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._runtime.dispatch import dispatch
from .array_func import broadcast_to, cast


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Softmax cross entropy on class indices or probabilities. Rows and classes may be cut."""
    if not target.dtype.is_floating_point and target.dtype != torch.int64:
        target = cast(target, torch.int64)
    options = {
        "ignore_index": ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
    }
    return dispatch(F.cross_entropy, (input, target), {"weight": weight, **options})


def _regression(func: Any, input: Any, target: Any, reduction: str) -> Any:
    if tuple(input.shape) != tuple(target.shape):
        whole = torch.broadcast_shapes(input.shape, target.shape)
        input, target = broadcast_to(input, whole), broadcast_to(target, whole)
    if input.dtype != target.dtype:
        common = torch.promote_types(input.dtype, target.dtype)
        input, target = cast(input, common), cast(target, common)
    return dispatch(func, (input, target), {"reduction": reduction})


def mse_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _regression(F.mse_loss, input, target, reduction)


def l1_loss(input: Any, target: Any, reduction: str = "mean") -> Any:
    return _regression(F.l1_loss, input, target, reduction)


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, pos_weight: Any = None, reduction: str = "mean"
) -> Any:
    options = {"weight": weight, "pos_weight": pos_weight, "reduction": reduction}
    return dispatch(F.binary_cross_entropy_with_logits, (input, cast(target, input.dtype)), options)


__all__ = ["binary_cross_entropy_with_logits", "cross_entropy", "l1_loss", "mse_loss"]
