"""Losses as functions."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.pointwise import losses as formulas
from ..._rules.reduction import class_losses
from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._arguments import choice, within
from .._types import Result, Scalar
from ..operations.loss_ops import REDUCTIONS
from ._table import ours
from .array_func import broadcast_to, cast


def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Result:
    """Softmax cross entropy on class indices or probabilities. Rows and classes may be sharded."""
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
        shape = torch.broadcast_shapes(input.shape, target.shape)
        input, target = broadcast_to(input, shape), broadcast_to(target, shape)
    if input.dtype != target.dtype:
        common = torch.promote_types(input.dtype, target.dtype)
        input, target = cast(input, common), cast(target, common)
    return dispatch(func, (input, target), {"reduction": reduction})


def mse_loss(input: torch.Tensor, target: torch.Tensor, reduction: str = "mean") -> Result:
    """The squared error. The inputs are broadcast and promoted to one type."""
    return _regression(F.mse_loss, input, target, reduction)


def l1_loss(input: torch.Tensor, target: torch.Tensor, reduction: str = "mean") -> Result:
    """The absolute error. The inputs are broadcast and promoted to one type."""
    return _regression(F.l1_loss, input, target, reduction)


def binary_cross_entropy_with_logits(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    pos_weight: torch.Tensor | None = None,
    reduction: str = "mean",
) -> Result:
    """Binary cross entropy on logits, with optional weights for elements and positives."""
    return P.BCEWithLogitsLoss(reduction)(input, target, weight, pos_weight)


def binary_cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: str = "mean",
) -> Result:
    """Binary cross entropy on probabilities, with optional weights."""
    return P.BinaryCrossEntropy(reduction)(logits, labels, weight)


def kl_div(logits: torch.Tensor, labels: torch.Tensor, reduction: str = "mean") -> Result:
    """KL divergence from log-probabilities. "batchmean" divides the sum by the batch size."""
    return P.KLDivLoss(reduction)(logits, labels)


def smooth_l1_loss(
    input: torch.Tensor, target: torch.Tensor, beta: float = 1.0, reduction: str = "none"
) -> Result:
    """A loss that is quadratic for errors below `beta` and linear above. Unreduced by default."""
    return P.SmoothL1Loss(beta, reduction)(input, target)


def soft_margin_loss(input: torch.Tensor, target: torch.Tensor, reduction: str = "mean") -> Result:
    """The logistic loss `log(1 + exp(-target * input))`, for targets of 1 and -1."""
    return P.SoftMarginLoss(reduction)(input, target)


def nll_loss(
    inputs: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Result:
    """The negative log-likelihood of log-probabilities. Rows and classes may be sharded."""
    reduction = choice("nll_loss", "reduction", reduction, REDUCTIONS)
    if inputs.ndim == 1:
        inputs, target = ours(inputs)[None], ours(target).reshape(1)
        return nll_loss(inputs, target, weight, ignore_index, reduction, label_smoothing).sum()
    options = ignore_index, reduction, label_smoothing, False
    return dispatch(class_losses.nll_loss, (inputs, target, weight, *options))


def _reduced(name: str, formula: Any, reduction: str, *args: Any) -> Any:
    reduction = choice(name, "reduction", reduction, REDUCTIONS)
    return dispatch(formulas.pointwise_loss, (formula, reduction, *args), name=name)


def huber_loss(
    input: torch.Tensor, target: torch.Tensor, reduction: str = "mean", delta: float = 1.0
) -> Result:
    """Half the squared error up to `delta`, continued linearly beyond it."""
    delta = within("huber_loss", "delta", delta, 0)
    return _reduced("huber_loss", formulas.huber, reduction, input, target, delta)


def margin_ranking_loss(
    input1: torch.Tensor,
    input2: torch.Tensor,
    target: torch.Tensor,
    margin: float = 0.0,
    reduction: str = "mean",
) -> Result:
    """`max(0, margin - target * (input1 - input2))`."""
    args = input1, input2, target, margin
    return _reduced("margin_ranking_loss", formulas.ranking_margin, reduction, *args)


def hinge_embedding_loss(
    inputs: torch.Tensor, targets: torch.Tensor, margin: float = 1.0, reduction: str = "mean"
) -> Result:
    """The input where the target is 1, and `max(0, margin - input)` where it is -1."""
    return _reduced("hinge_embedding_loss", formulas.hinge, reduction, inputs, targets, margin)


def gaussian_nll_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    var: torch.Tensor,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Result:
    """The negative log-likelihood of `target` under normals of mean `x` and variance `var`."""
    var = ours(var)[..., None] if tuple(var.shape) == tuple(x.shape[:-1]) else var
    return _reduced("gaussian_nll_loss", formulas.gaussian, reduction, x, target, var, full, eps)


def _length(x: Any, axis: int, order: float = 2) -> Any:
    x = x if x.dtype.is_floating_point else cast(x, torch.float32)
    return dispatch(torch.linalg.vector_norm, (x, order, axis))


def cosine_similarity(
    x1: torch.Tensor, x2: torch.Tensor, dim: int = 1, eps: float = 1e-8
) -> Result:
    """The cosine of the angle between vectors that lie along `dim`."""
    shape = torch.broadcast_shapes(x1.shape, x2.shape)
    x1, x2 = (ours(x) if tuple(x.shape) == shape else broadcast_to(x, shape) for x in (x1, x2))
    return (x1 * x2).sum(dim) / torch.clamp_min(_length(x1, dim) * _length(x2, dim), eps)


def cosine_embedding_loss(
    input1: torch.Tensor,
    input2: torch.Tensor,
    target: torch.Tensor,
    margin: float = 0.0,
    reduction: str = "mean",
) -> Result:
    """`1 - cosine` where the target is 1, and `max(0, cosine - margin)` where it is -1."""
    name, cosine = "cosine_embedding_loss", cosine_similarity(input1, input2)
    margin = within(name, "margin", margin, -1, 1)
    return _reduced(name, formulas.cosine_margin, reduction, cosine, target, margin)


def _triplet(distance: Any, triple: Any, margin: Any, swap: bool, reduction: str) -> Any:
    anchor, positive, negative = map(ours, triple)
    far = distance(anchor, negative)
    far = torch.minimum(far, distance(positive, negative)) if swap else far
    gap = distance(anchor, positive) - far + margin
    return _reduced("triplet_margin_loss", torch.relu, reduction, gap)


def triplet_margin_loss(
    anchor: torch.Tensor,
    positive: torch.Tensor,
    negative: torch.Tensor,
    margin: Scalar = 1.0,
    p: int = 2,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: str = "mean",
) -> Result:
    """`max(0, d(anchor, positive) - d(anchor, negative) + margin)` in the `p`-norm."""
    triple = anchor, positive, negative
    return _triplet(lambda a, b: _length(a - b + eps, 1, p), triple, margin, swap, reduction)


def multilabel_soft_margin_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: str = "mean",
) -> Result:
    """Binary cross entropy on logits, averaged over the classes of each sample."""
    rows = binary_cross_entropy_with_logits(input, target, weight, None, "none").mean(-1)
    return _reduced("multilabel_soft_margin_loss", torch.positive, reduction, rows)


def multi_margin_loss(
    input: torch.Tensor,
    target: torch.Tensor,
    p: int = 1,
    margin: float = 1,
    weight: torch.Tensor | None = None,
    reduction: str = "mean",
) -> Result:
    """The multi-class hinge loss, for one true class per sample."""
    name, target = "multi_margin_loss", cast(target, torch.int64)
    right = -nll_loss(input, target, reduction="none")[:, None]
    others = target[:, None] != torch.arange(input.shape[1], device=right.device)
    rows = (torch.relu(margin - right + input) ** choice(name, "p", p, (1, 2)) * others).mean(1)
    return _reduced(name, torch.mul, reduction, rows, 1 if weight is None else ours(weight)[target])


def multilabel_margin_loss(
    input: torch.Tensor, target: torch.Tensor, reduction: str = "mean"
) -> Result:
    """The multi-class hinge loss, for a list of true classes that ends at -1."""
    args = input, cast(target, torch.int64)
    return dispatch(F.multilabel_margin_loss, args, {"reduction": reduction})


__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "gaussian_nll_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
]
