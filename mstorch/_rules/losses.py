"""Losses. A mean carries sums and counts across the ranks, and divides once."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.rule import Operand, Rule, Sample, declare, example
from .._runtime.site import Site
from .._runtime.torch_private import autocast_enabled
from .._runtime.transport import accumulator
from .._sharding.signature import Signature, declaration, names, parse
from .elementwise import broadcasting


def _shifted(site: Site | None, logits: Tensor) -> Tensor:
    """The logits less each row's largest, which may lie on another rank."""
    x = logits.to(accumulator(logits.dtype))
    if x.shape[1]:
        top = x.detach().amax(1, keepdim=True)
    else:
        top = x.new_full((x.shape[0], 1, *x.shape[2:]), -torch.inf)
    return x - (site.extreme(top, "max", ["c"]) if site else top)


def _dense_labels(site: Site | None, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    z = _shifted(site, logits)
    powers, labels = z.exp(), labels.detach().to(z.dtype)
    sums = torch.stack([powers.sum(1), (labels * z).sum(1), labels.sum(1)])
    total, matched, mass = site.sum(sums) if site else sums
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
        lambda x, y: parse("n c, n c -> n, n c", [x.shape, y.shape], coded="c"),
        [example(softmax_cross_entropy, Sample("n c"), Sample("n c", "unit"))],
        _dense_labels,
    ),
)


def _is_legacy(options: dict[str, Any]) -> bool:
    unknown = options.get("reduction", "mean") not in ("none", "sum", "mean")
    return unknown or any(options.get(name) is not None for name in ("size_average", "reduce"))


def _class_signature(
    input: Operand, target: Operand, weight: Any = None, **options: Any
) -> Signature | None:
    if input.ndim < 2 or target.ndim == input.ndim or _is_legacy(options):
        return None
    rows, each = ["n", *names(input.ndim - 2)], options.get("reduction") == "none"
    inputs = [["n", "c", *rows[1:]], rows, *([["c"]] if weight else [])]
    shapes = [t.shape for t in (input, target, weight) if t]
    coded = "c" if each else " ".join(["c", *rows])
    return parse(declaration(inputs, [rows if each else []]), shapes, coded=coded)


def _check_classes(site: Site, input: Tensor, target: Tensor, *_: Any, **options: Any) -> None:
    classes = site.signature.sizes["c"]
    valid = (target >= 0) & (target < classes) | (target == options.get("ignore_index", -100))
    site.require(1, target, valid, f"is not one of the {classes} classes.", sync=False)


def _cut_classes(
    site: Site, input: Tensor, target: Tensor, weight: Tensor | None, kept: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its weight in a mean."""
    z, width = _shifted(site, input), input.shape[1]
    weights = z.new_ones(width) if weight is None else weight.to(z.dtype)
    index = target - site.box()[1].start
    here = (index >= 0) & (index < width) & kept
    if width:
        index = index.clamp(0, width - 1)
        picked, scale = z.gather(1, index.unsqueeze(1)).squeeze(1), weights[index]
    else:
        picked = scale = z.sum(1)
    terms = [z.exp().sum(1), torch.where(here, picked, 0), torch.where(here, scale, 0).detach()]
    if smoothing:
        spread = z * weights[(..., *[None] * (z.ndim - 2))]
        terms += [spread.sum(1), weights.sum().expand(target.shape)]
    total, picked, scale, *rest = site.sum(torch.stack(terms), ["c"])
    loss = (1 - smoothing) * scale * (total.log() - picked)
    if smoothing:
        loss = loss + smoothing / site.signature.sizes["c"] * (rest[1] * total.log() - rest[0])
    return torch.where(kept, loss, 0), scale


def _class_loss(
    site: Site, input: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any
) -> Tensor:
    reduction, kept = options.get("reduction", "mean"), target != options.get("ignore_index", -100)
    dtype = torch.float32 if autocast_enabled() else input.dtype
    wide = accumulator(dtype)
    if site.axes(["c"]):
        losses, scales = _cut_classes(
            site, input, target, weight, kept, options.get("label_smoothing", 0)
        )
        if reduction == "none":
            return losses.to(dtype)
        total = losses.sum()
    else:
        weight = None if weight is None else weight.to(wide)
        total = F.cross_entropy(input.to(wide), target, weight, **{**options, "reduction": "sum"})
        scales = kept if weight is None else weight[target * kept] * kept
    total, count = site.sum(
        torch.stack([total, scales.sum(dtype=total.dtype)]), site.signature.coded - {"c"}
    )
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
    ),
)


def _elementwise_signature(input: Operand, target: Operand, **options: Any) -> Signature | None:
    if _is_legacy(options) or (options.get("weight") and options.get("reduction") != "none"):
        return None
    shapes = [t.shape for t in (input, target, *options.values()) if isinstance(t, Operand)]
    each = parse(broadcasting(input, target, **options), shapes)
    if options.get("reduction") == "none":
        return each
    return Signature(each.inputs, ((),), each.sizes)


def _elementwise_loss(func: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def local(site: Site, input: Tensor, target: Tensor, **options: Any) -> Tensor:
        reduction, own = (
            options.get("reduction", "mean"),
            prod(map(site.length, site.signature.sizes)),
        )
        if reduction != "mean" or not site.layouts.cuts:
            return func(input, target, **options)
        # This rank's term of the mean. A mean of nothing would be NaN.
        loss = func(input, target, **{**options, "reduction": "mean" if own else "sum"})
        return loss * (own / max(prod(site.signature.sizes.values()), 1))

    return local


_PAIR = Sample("a b", "unit"), Sample("a b", "unit")

for _func in (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
):
    _examples = [example(_func, *_PAIR, reduction=r) for r in ("mean", "sum", "none")]
    declare(
        [_func],
        Rule(_elementwise_signature, _examples, _elementwise_loss(_func), always_local=True),
    )
