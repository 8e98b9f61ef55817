"""Losses over classes. A mean carries sums and counts across the ranks, and divides once."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import Function, Kwargs, accumulator, map_tensors
from ..._runtime.base.torch_private import autocast_enabled
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    require,
    rewrite,
)
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse
from ..arguments import Rewritten


def _shifted(ctx: LocalContext | None, logits: Tensor) -> Tensor:
    """The logits less each row's largest, which may lie on another rank."""
    x = logits.to(accumulator(logits.dtype))
    if x.shape[1]:
        top = x.detach().amax(1, keepdim=True)
    else:
        top = x.new_full((x.shape[0], 1, *x.shape[2:]), -torch.inf)
    return x - (ctx.extreme(top, "fmax", ["c"]) if ctx else top)


def _dense_labels(
    ctx: LocalContext | None, logits: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    z = _shifted(ctx, logits)
    powers, labels = z.exp(), labels.detach().to(z.dtype)
    sums = torch.stack([powers.sum(1), (labels * z).sum(1), labels.sum(1)])
    total, matched, mass = ctx.sum(sums) if ctx else sums
    # MindSpore's gradient is softmax - labels, even for label rows that do not sum to 1.
    loss = total.log() + (mass - 1).detach() * total.detach().log() - matched
    slope = powers.detach() / total.detach()[:, None] - labels
    return loss.to(logits.dtype), slope.to(logits.dtype)


def softmax_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its derivative."""
    if logits.ndim != 2 or logits.shape != labels.shape:
        raise RuntimeError("logits and labels must be matrices of one shape")
    return _dense_labels(None, logits, labels)


declare(
    [softmax_cross_entropy],
    Rule(
        lambda x, y: parse("n c, n c -> n, n c", [x.shape, y.shape], custom="c"),
        [example(softmax_cross_entropy, Sample("n c"), Sample("n c", "unit"))],
        _dense_labels,
    ),
)


def is_legacy(options: dict[str, Any]) -> bool:
    unknown = options.get("reduction", "mean") not in ("none", "sum", "mean")
    return unknown or any(options.get(name) is not None for name in ("size_average", "reduce"))


def _class_signature(
    input: Operand, target: Operand, weight: Any = None, **options: Any
) -> Signature | None:
    if input.ndim < 2 or target.ndim == input.ndim or is_legacy(options):
        return None
    rows, each = ["n", *names(input.ndim - 2)], options.get("reduction") == "none"
    inputs = [["n", "c", *rows[1:]], rows, *([["c"]] if weight else [])]
    shapes = [t.shape for t in (input, target, weight) if t]
    custom = "c" if each else " ".join(["c", *rows])
    return parse(declaration(inputs, [rows if each else []]), shapes, custom=custom)


def _require_classes(ctx: LocalContext | None, input: Tensor, target: Tensor, ignored: int) -> None:
    classes = ctx.signature.sizes["c"] if ctx else input.shape[1]
    valid = (target.clamp(0, classes - 1) == target) | (target == ignored)
    rank = ctx.rank if ctx and ctx.held[1].axes else None
    require(rank, target, valid, f"is not one of the {classes} classes.", sync=False)


def _check_classes(
    ctx: LocalContext, input: Tensor, target: Tensor, *_: Any, **options: Any
) -> None:
    _require_classes(ctx, input, target, options.get("ignore_index", -100))


def _row_losses(
    ctx: LocalContext | None, z: Tensor, target: Tensor, weight: Any, kept: Tensor, *options: Any
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its weight in a mean. `z` is log-probabilities, or shifted logits."""
    (smoothing, logits), width = options, z.shape[1]
    weights = z.new_ones(width) if weight is None else weight.to(z.dtype)
    index = target.long() - (ctx.box()[1].start if ctx else 0)
    here = (index >= 0) & (index < width) & kept
    if width:
        index = index.clamp(0, width - 1)
        picked, scale = z.gather(1, index.unsqueeze(1)).squeeze(1), weights[index]
    else:
        picked = scale = z.sum(1)
    terms = [torch.where(here, picked, 0), torch.where(here, scale, 0).detach()]
    if smoothing:
        spread = z * weights[(..., *[None] * (z.ndim - 2))]
        terms += [spread.sum(1), weights.sum().expand(target.shape)]
    if logits:
        terms.append(z.exp().sum(1))
    picked, scale, *rest = ctx.sum(torch.stack(terms), ["c"]) if ctx else terms
    offset = rest.pop().log() if logits else 0
    loss = (1 - smoothing) * scale * (offset - picked)
    if smoothing:
        classes = ctx.signature.sizes["c"] if ctx else width
        loss = loss + smoothing / classes * (rest[1] * offset - rest[0])
    return torch.where(kept, loss, 0), scale


def _plain_row_losses(ctx: LocalContext, z: Tensor, target: Tensor, kept: Tensor) -> Tensor:
    """`_row_losses` of shifted logits with no weights and no smoothing, in half the kernels."""
    index = target.long() - ctx.box()[1].start
    near = index.clamp(0, max(z.shape[1] - 1, 0))
    own = z.gather(1, near.unsqueeze(1)).squeeze(1) if z.shape[1] else z.sum(1)
    terms = torch.stack([torch.where(near == index, own, 0), z.exp().sum(1)])
    picked, total = ctx.sum(terms, ["c"])
    return torch.where(kept, total.log() - picked, 0)


def _class_loss(
    ctx: LocalContext, input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    shape = target.shape
    if input.ndim > 2 and input.stride(1) == 1:  # The kernels for rows then need no copy.
        input, target = input.movedim(1, -1).flatten(0, -2), target.flatten()
    reduction, kept = options.get("reduction", "mean"), target != options.get("ignore_index", -100)
    dtype = torch.float32 if autocast_enabled() else input.dtype
    wide = accumulator(dtype)
    if ctx.axes(["c"]):
        z, smoothing = _shifted(ctx, input), options.get("label_smoothing", 0)
        if weight is None and not smoothing:
            losses, scales = _plain_row_losses(ctx, z, target, kept), kept
        else:
            losses, scales = _row_losses(ctx, z, target, weight, kept, smoothing, True)
        if reduction == "none":
            return losses.to(dtype).reshape(shape) if len(shape) > 1 else losses.to(dtype)
        total = losses.sum()
    else:
        weight = None if weight is None else weight.to(wide)
        total = F.cross_entropy(input.to(wide), target, weight, **{**options, "reduction": "sum"})
        scales = kept if weight is None else weight[target * kept] * kept
    count, rows = scales.sum(dtype=total.dtype), ctx.signature.custom - {"c"}
    if ctx.axes(rows):
        total, count = ctx.sum(torch.stack([total, count]), rows)
    return (total / count if reduction == "mean" else total.clone()).to(dtype)


_LOGITS, _CLASSES = Sample("n c"), Sample("n", "index c")

declare(
    [F.cross_entropy],
    Rule(
        _class_signature,
        [
            example(F.cross_entropy, _LOGITS, _CLASSES),
            example(F.cross_entropy, _LOGITS, _CLASSES, reduction="none", ignore_index=0),
            example(F.cross_entropy, Sample("n c d"), Sample("n d", "index c"), reduction="sum"),
            example(
                F.cross_entropy,
                _LOGITS,
                _CLASSES,
                weight=Sample("c", "weights"),
                ignore_index=1,
                label_smoothing=0.2,
            ),
        ],
        _class_loss,
        check=_check_classes,
        ignores_floats=True,
    ),
)


def _unbatched(
    func: Function, x: Tensor, target: Tensor, weight: Any, options: Kwargs
) -> Rewritten:
    """One sample is a batch of one."""
    if target.ndim and not target.is_floating_point():  # torch takes one label in a vector too.
        return NotImplemented
    return func(x[None], target[None], weight, **options).reshape(())


@rewrite(F.cross_entropy)
def _probabilities(
    input: Tensor, target: Tensor, weight: Any = None, *more: Any, **options: Any
) -> Any:
    """Targets that are probabilities, with the classes sharded or not."""
    if input.ndim == 1 and not more:
        return _unbatched(F.cross_entropy, input, target, weight, options)
    if more or input.ndim != target.ndim or input.ndim < 2 or is_legacy(options):
        return NotImplemented
    if input.shape != target.shape or not target.dtype.is_floating_point:
        return NotImplemented
    smoothing, reduction = options.get("label_smoothing", 0), options.get("reduction", "mean")
    if smoothing:
        target = target * (1 - smoothing) + smoothing / input.shape[1]
    if weight is not None:
        target = target * weight[(..., *[None] * (input.ndim - 2))]
    dtype = torch.float32 if autocast_enabled() else input.dtype
    losses = -torch.sum(dispatch(torch.log_softmax, (input, 1, dtype)) * target, 1)
    return losses if reduction == "none" else getattr(torch, reduction)(losses)


def _nll_signature(x: Operand, target: Operand, weight: Any, *options: Any) -> Signature:
    _, reduction, _, counted = options
    signature = _class_signature(x, target, weight, reduction=reduction)
    if signature is None:
        raise Mismatch("The classes are dimension 1 of the input, and the labels lack it.")
    return replace(signature, outputs=signature.outputs + ((),) * counted)


def _nll(ctx: LocalContext | None, x: Tensor, target: Tensor, weight: Any, *options: Any) -> Any:
    ignored, reduction, smoothing, counted = options
    if not ctx:
        _nll_signature(*map_tensors(lambda t: Operand(t.shape), (x, target, weight, *options)))
        _require_classes(None, x, target, ignored)
    z, kept = x.to(accumulator(x.dtype)), target != ignored
    losses, scales = _row_losses(ctx, z, target, weight, kept, smoothing, False)
    count = scales.detach().sum()
    if reduction != "none":
        sums = torch.stack([losses.sum(), count])
        total, count = ctx.sum(sums, ctx.signature.custom - {"c"}) if ctx else sums
        losses = total / count if reduction == "mean" else total.clone()
    return (losses.to(x.dtype), count.detach().to(x.dtype)) if counted else losses.to(x.dtype)


def nll_loss(x: Tensor, target: Tensor, weight: Any, *options: Any) -> Any:
    """The options: the ignored label, reduction, smoothing, and whether to return the weight."""
    return _nll(None, x, target, weight, *options)


declare(
    [nll_loss],
    Rule(
        _nll_signature,
        [
            example(nll_loss, _LOGITS, _CLASSES, Sample("c", "weights"), 1, "mean", 0.2, False),
            example(nll_loss, Sample("n c d"), Sample("n d", "index c"), None, 0, "none", 0, True),
        ],
        _nll,
        check=lambda ctx, x, target, _, ignored, *__: _require_classes(ctx, x, target, ignored),
        always_local=True,
        ignores_floats=True,
    ),
)


@rewrite(F.nll_loss)
def _torch_nll(
    input: Tensor, target: Tensor, weight: Any = None, *more: Any, **options: Any
) -> Any:
    if input.ndim == 1 and not more:
        return _unbatched(F.nll_loss, input, target, weight, options)
    if more or input.ndim < 2 or is_legacy(options):
        return NotImplemented
    ignored, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
    return dispatch(nll_loss, (input, target, weight, ignored, reduction, 0, False))


def _slope(ctx: LocalContext | None, logits: Tensor, labels: Tensor) -> Tensor:
    powers, start = _shifted(ctx, logits).exp(), ctx.box()[1].start if ctx else 0
    total = powers.sum(1, keepdim=True)
    hits = labels[:, None] == torch.arange(logits.shape[1], device=logits.device) + start
    slope = powers / (ctx.sum(total, reused=True) if ctx else total) - hits.to(powers.dtype)
    return (slope / (ctx.signature.sizes["n"] if ctx else len(labels))).to(logits.dtype)


def cross_entropy_slope(logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient of the mean cross entropy."""
    _require_classes(None, logits, labels, 0)
    return _slope(None, logits, labels)


declare(
    [cross_entropy_slope],
    Rule(
        lambda x, labels: parse("n c, n -> n c", [x.shape, labels.shape], custom="c"),
        [example(cross_entropy_slope, _LOGITS, _CLASSES)],
        _slope,
        check=lambda ctx, x, labels: _require_classes(ctx, x, labels, 0),
        always_local=True,
    ),
)
