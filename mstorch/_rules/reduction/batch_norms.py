"""Batch and instance normalisation. Only the statistics of a sharded input travel between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator, no_dispatch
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
from ..._runtime.redistribute import linear, unchanged
from ..._runtime.tensor import bare
from ..._sharding.layout import unordered
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse
from .joint_norm import Parts, joint_moments, joint_norm

_WHY = "sums the gradients of the batch's statistics"


class _Deviations(torch.autograd.Function):
    """The sums of `x - centre` and of its squares. Backward needs only `x`, not a copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, centre: Tensor, dims: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(x, centre)
        gaps = x - centre
        total = gaps.sum(dims, keepdim=True)
        return torch.stack([total, gaps.square_().sum(dims, keepdim=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, centre = ctx.saved_tensors
        with no_dispatch():
            return (x - centre).mul_(2 * grad[1]).add_(grad[0]).to(x.dtype), None, None


def _own_moments(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The count, mean and sum of squared deviations over `dims`, along a new first dimension."""
    dims, count = tuple(dims), prod(x.shape[d] for d in dims)
    centre = x.detach().sum(dims, keepdim=True, dtype=accumulator(x.dtype)) / max(count, 1)
    total, squares = _Deviations.apply(x, centre, dims)
    shift = total / max(count, 1)
    return torch.stack([torch.full_like(centre, count), centre + shift, squares - total * shift])


def _moments(ctx: LocalContext | None, x: Tensor, dims: Sequence[int]) -> Tensor:
    own = _own_moments(x, dims)
    if not (ctx and ctx.axes()):
        return joint_moments(own[None])
    peers = ctx.peers(unordered(ctx.axes()), _WHY)
    # Each rank applies the moments to its own shard, so their gradients add up.
    return linear(joint_moments(ctx.stack(own)), unchanged, peers.all_reduce)


def standardised(
    ctx: LocalContext | None, x: Tensor, dims: Sequence[int], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `dims`; and what those were, with no gradient."""
    mean, variance = _moments(ctx, x, dims)
    return (x - mean) * (variance + eps).rsqrt(), mean.detach().clone(), variance.detach().clone()


def _normalised_by(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """Batch normalisation with given statistics, which may have gradients."""
    fixed = mean.detach(), variance.detach()
    if mean.requires_grad:
        # torch's kernel takes them as constants. A factor of 1 and a term of 0 carry the gradients.
        scale = affine((variance + eps).rsqrt(), weight, None)
        weight, bias = scale * (fixed[1] + eps).sqrt(), affine(fixed[0] - mean, scale, bias)
    if not x.numel():
        return affine(x.clone(), weight, bias, x.ndim - 2).to(x.dtype)
    return torch.batch_norm(x, weight, bias, *fixed, False, 0.0, eps, torch.backends.cudnn.enabled)


def affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift. The parameters lack the last `trailing` dimensions of `y`."""
    index = (..., *[None] * trailing)
    y = y if weight is None else y * weight[index]
    return y if bias is None else y + bias[index]


def is_local(ctx: LocalContext | None, x: Tensor) -> bool:
    """Whether torch's own kernel can do this rank's work."""
    return x.numel() > 0 and not (ctx and ctx.axes())


def _channel_signature(x: Operand, *args: Any) -> Signature:
    *vectors, over, _, last = args
    if x.ndim < 2 + (over == "instance"):
        raise Mismatch("The input has too few dimensions.")
    rest, given = names(x.ndim - 2, "s"), [v.shape for v in vectors if v]
    factors = ["n", *rest, "c"] if last else ["n", "c", *rest]
    custom = {"batch": ["n", *rest], "instance": rest, "stored": []}[over]
    moments = {"batch": [["c"]], "instance": [["n", "c"]], "stored": []}[over]
    text = declaration([factors, *[["c"]] * len(given)], [factors, *moments * 2])
    return parse(text, [x.shape, *given], custom=" ".join(custom))


def _channel_norm(ctx: LocalContext | None, x: Tensor, *args: Any) -> Any:
    weight, bias, mean, variance, over, eps, last = args
    x, wide = x.movedim(-1, 1) if last else x, accumulator(x.dtype)
    weight, bias = (None if v is None else v.to(wide) for v in (weight, bias))
    if over == "stored":
        y = _normalised_by(x, weight, bias, mean.detach().to(wide), variance.detach().to(wide), eps)
        return y.movedim(1, -1) if last else y
    if over == "instance":  # Each channel of each sample is a channel of one batch.
        folded = x.reshape(1, prod(x.shape[:2]), prod(x.shape[2:]))
        weight, bias = (None if v is None else v.repeat(len(x)) for v in (weight, bias))
        y, mean, variance = _over_batch(ctx, folded, weight, bias, eps)
        y, mean, variance = y.view(x.shape), mean.view(x.shape[:2]), variance.view(x.shape[:2])
    else:
        y, mean, variance = _over_batch(ctx, x, weight, bias, eps)
    return y.movedim(1, -1) if last else y, mean, variance


def _over_batch(
    ctx: LocalContext | None, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    count, cudnn = prod(x.shape[:1] + x.shape[2:]), torch.backends.cudnn.enabled
    if is_local(ctx, x) and count > 1:
        mean, variance = (x.new_zeros(x.shape[1], dtype=accumulator(x.dtype)) for _ in range(2))
        y = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, cudnn)
        return y, mean.clone(), variance * ((count - 1) / count)

    def composed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, variance = _moments(ctx, x, [0, *range(2, x.ndim)]).flatten(1)
        return _normalised_by(x, weight, bias, mean, variance, eps)

    if ctx and ctx.axes():
        parts = Parts(ctx.stack, ctx.peers(unordered(ctx.axes()), _WHY).all_reduce, composed)
    else:
        parts = Parts(lambda own: own[None], unchanged, composed)
    return joint_norm(parts, x, weight, bias, eps)[:3]


def channel_norm(x: Tensor, *args: Any) -> Any:
    """Takes x, weight, bias, mean, variance, over, eps and whether the channels are last.

    `over` is "stored", for the given statistics, or "batch" or "instance", which compute them and
    also return them.
    """
    return _channel_norm(None, x, *args)


_VECTORS = Sample("c"), Sample("c"), Sample("c", "weights"), Sample("c", "weights")

declare(
    [channel_norm],
    Rule(
        _channel_signature,
        [
            example(channel_norm, Sample("n c h"), *_VECTORS, "batch", 0.1, False),
            example(channel_norm, Sample("n h c"), *_VECTORS, "stored", 0.1, True),
            example(channel_norm, Sample("n 2 h w"), *[None] * 4, "instance", 0.1, False),
        ],
        _channel_norm,
        always_local=True,
        ignores_floats=True,
        strides="format",
    ),
)


def update_statistics(running: Sequence[Any], new: Sequence[Any], count: Any, share: float) -> None:
    """Move the running mean and variance towards those of `count` elements."""
    unbiased = count / (count - 1 + (count == 1))
    with torch.no_grad():
        for old, value, scale in zip(running, new, (None, unbiased)):
            if old is not None:
                value = dispatch(torch.mean, (value, 0)) if value.ndim > 1 else value
                value = value if scale is None else dispatch(torch.mul, (value, scale))
                dispatch(Tensor.lerp_, (old, dispatch(Tensor.to, (value, old.dtype)), share))


def synchronised(
    gather: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Tensor, ...]:
    """In the local view: the result, and the mean, variance and count of the joint batch."""
    return dispatch(sync_batch_norm, (x, weight, bias, gather, eps))


def sync_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, gather: Any, eps: float
) -> tuple[Tensor, ...]:
    def stack(own: Tensor) -> Tensor:
        return bare(gather(own[None]))

    def composed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        mean, variance = joint_moments(stack(_own_moments(x, (0, *range(2, x.ndim))))).flatten(1)
        return _normalised_by(x, weight, bias, mean, variance, eps)

    parts, wide = Parts(stack, lambda own: stack(own).sum(0), composed), accumulator(x.dtype)
    return joint_norm(parts, x, weight.to(wide), bias.to(wide), eps)


def _tracked(
    x: Tensor, vectors: tuple[Any, ...], over: str, momentum: float, eps: float, count: int
) -> Any:
    refused = any(v is None for v in vectors[2:]) if over == "stored" else count < 2
    if refused or eps < 0:
        return NotImplemented  # torch says why.
    out = dispatch(channel_norm, (x, *vectors, over, eps, False))
    if over == "stored":
        return out
    update_statistics(vectors[2:], out[1:], count, momentum)
    return out[0]


@rewrite(F.batch_norm)
def _batch_norm(
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    vectors, count = (weight, bias, running_mean, running_var), prod(input.shape[2:]) * len(input)
    return _tracked(input, vectors, "batch" if training else "stored", momentum, eps, count)


@rewrite(torch.batch_norm)
def _aten_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    return _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@rewrite(F.instance_norm)
def _instance_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    vectors, count = (weight, bias, running_mean, running_var), prod(input.shape[2:])
    return _tracked(
        input, vectors, "instance" if use_input_stats else "stored", momentum, eps, count
    )
