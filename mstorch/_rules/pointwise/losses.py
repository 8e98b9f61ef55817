"""Losses of single elements. Under a mean, a rank's sum is divided by the global count."""

from __future__ import annotations

from collections.abc import Callable
from math import log, pi, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
)
from ..._sharding.signature import Signature, parse
from ..reduction.class_losses import is_legacy
from .elementwise import broadcasting


def _reduced(reduction: str, *args: Any) -> Signature:
    each = parse(broadcasting(*args), [t.shape for t in args if isinstance(t, Operand)])
    return each if reduction == "none" else Signature(each.inputs, ((),), each.sizes)


def _pointwise(ctx: LocalContext | None, formula: Any, reduction: str, *args: Any) -> Tensor:
    losses = formula(*args)
    if reduction == "none":
        return losses
    dtype = losses.dtype if losses.is_floating_point() or reduction == "sum" else torch.float32
    total = losses.sum(dtype=accumulator(dtype))
    count = prod(ctx.signature.sizes.values()) if ctx else losses.numel()
    return (total / count if reduction == "mean" else total).to(dtype)


def pointwise_loss(formula: Any, reduction: str, *args: Any) -> Tensor:
    """The elementwise `formula(*args)`, or its sum or mean."""
    return _pointwise(None, formula, reduction, *args)


def _weighted(losses: Tensor, weight: Tensor | None) -> Tensor:
    return losses if weight is None else losses * weight


def half_square(x: Tensor) -> Tensor:
    return x.square() / 2


def smooth_l1(x: Tensor, target: Tensor, beta: float) -> Tensor:
    gap = (x - target).abs()
    return torch.where(gap < beta, gap.square() / (2 * beta), gap - beta / 2) if beta else gap


def huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    return delta * smooth_l1(x, target, delta)


def divergence(log_q: Tensor, p: Tensor) -> Tensor:
    """Where `p` is not positive, it is 0."""
    used = p > 0
    return torch.where(used, p * (p.where(used, 1).log() - log_q.where(used, 0)), 0)


def binary_entropy(p: Tensor, target: Tensor, weight: Tensor | None) -> Tensor:
    wide = p.to(accumulator(p.dtype))
    losses = -target * (wide + 1e-12).log() - (1 - target) * (1 - wide + 1e-12).log()
    return _weighted(losses, weight).to(p.dtype)


def logit_entropy(x: Tensor, target: Tensor, weight: Any = None, pos_weight: Any = None) -> Tensor:
    x, target = torch.broadcast_tensors(x, target.to(x.dtype))
    losses = F.binary_cross_entropy_with_logits(x, target, reduction="none")
    if pos_weight is not None:
        losses = losses - (pos_weight - 1) * target * F.logsigmoid(x)
    return _weighted(losses, weight)


def soft_margin(x: Tensor, target: Tensor) -> Tensor:
    return -F.logsigmoid(x * target)


def ranking_margin(first: Tensor, second: Tensor, target: Tensor, margin: float) -> Tensor:
    return (margin - target * (first - second)).clamp(min=0)


def hinge(x: Tensor, target: Tensor, margin: float) -> Tensor:
    return x.where(target == 1, 0) + (margin - x).clamp(min=0).where(target == -1, 0)


def cosine_margin(cosine: Tensor, target: Tensor, margin: float) -> Tensor:
    return hinge(1 - cosine, target, 1 - margin)


def gaussian(x: Tensor, target: Tensor, variance: Tensor, full: bool, eps: float) -> Tensor:
    variance = variance.clamp(min=eps)
    return (variance.log() + (x - target).square() / variance + full * log(2 * pi)) / 2


def poisson(x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float) -> Tensor:
    target = target.to(x.dtype)
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if not full:
        return losses
    count = target.clamp(min=1)
    return losses + ((count + 0.5) * count.log() - count + log(2 * pi) / 2).where(target > 1, 0)


_PAIR = Sample("a b", "unit"), Sample("a b", "unit")

declare(
    [pointwise_loss],
    Rule(
        lambda _, reduction, *args: _reduced(reduction, *args),
        [
            example(pointwise_loss, binary_entropy, "mean", *_PAIR, Sample("b")),
            example(pointwise_loss, divergence, "none", *_PAIR),
            example(pointwise_loss, half_square, "sum", Sample("a b")),
        ],
        _pointwise,
        always_local=True,
        ignores_floats=True,
    ),
)


def _torch_signature(input: Operand, target: Operand, **options: Any) -> Signature | None:
    if is_legacy(options):
        return None
    return _reduced(options.get("reduction", "mean"), input, target, *options.values())


def _unweighted_signature(input: Operand, target: Operand, **options: Any) -> Signature | None:
    """The means of some losses divide by the sum of their weights."""
    weighted = options.get("weight") and options.get("reduction", "mean") == "mean"
    return None if weighted else _torch_signature(input, target, **options)


def _torch_loss(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def local(ctx: LocalContext, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        own = prod(map(ctx.length, ctx.signature.sizes))
        if options.get("reduction", "mean") != "mean" or not ctx.layouts.cuts:
            return func(input, target, **options)
        # This rank's term of the mean. A mean of nothing would be NaN.
        loss = func(input, target, **{**options, "reduction": "mean" if own else "sum"})
        return loss * (own / max(prod(ctx.signature.sizes.values()), 1))

    return local


def _declare_torch_loss(func: Any, signature: Any, reductions: str, **options: Any) -> None:
    pair = _PAIR[0], Sample("a b", "weights") if func is F.soft_margin_loss else _PAIR[1]
    examples = [example(func, *pair, **options, reduction=r) for r in reductions.split()]
    declare(
        [func], Rule(signature, examples, _torch_loss(func), always_local=True, ignores_floats=True)
    )


_func: Any
_declare_torch_loss(F.mse_loss, _unweighted_signature, "mean sum none")
for _func in (F.l1_loss, F.smooth_l1_loss, F.huber_loss):
    _declare_torch_loss(_func, _unweighted_signature, "mean")
for _func in (F.binary_cross_entropy, F.binary_cross_entropy_with_logits):
    _declare_torch_loss(_func, _torch_signature, "mean", weight=Sample("b", "weights"))
for _func in (F.kl_div, F.soft_margin_loss, F.hinge_embedding_loss, F.poisson_nll_loss):
    _declare_torch_loss(_func, _torch_signature, "sum")


@rewrite(F.kl_div)
def _batch_mean(input: Tensor, target: Tensor, *_: Any, **options: Any) -> Any:
    if options.get("reduction") != "batchmean" or not input.ndim:
        return NotImplemented
    total = dispatch(F.kl_div, (input, target), {**options, "reduction": "sum"})
    return dispatch(torch.div, (total, input.shape[0]))
