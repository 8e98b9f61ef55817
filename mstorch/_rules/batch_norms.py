"""Batch and instance normalisation. Only the statistics of a cut input travel between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.dispatch import dispatch
from .._runtime.linear import linear, unchanged
from .._runtime.rule import Operand, Rule, Sample, declare, example, rewrite
from .._runtime.site import Site
from .._runtime.transport import accumulator
from .._sharding.layout import unordered
from .._sharding.signature import Mismatch, Signature, declaration, names, parse


def own_moments(x: Tensor, dims: Sequence[int]) -> Tensor:
    """The count, mean and sum of squared deviations over `dims`, along a new first dimension."""
    dims, count = tuple(dims), prod(x.shape[d] for d in dims)
    mean = x.sum(dims, keepdim=True) / max(count, 1)
    squares = (x - mean).square().sum(dims, keepdim=True)
    return torch.stack([torch.full_like(mean, count), mean, squares])


def joint_moments(parts: Tensor) -> Tensor:
    """The joint mean and variance. No large sums are subtracted, so an offset is harmless."""
    counts, means, squares = parts.unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    mean = (counts / total * means).sum(0)
    return torch.stack([mean, (squares + counts * (means - mean).square()).sum(0) / total])


def standardised(
    site: Site | None, x: Tensor, dims: Sequence[int], eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` with mean 0 and variance 1 over `dims`; and what those were, with no gradient."""
    x = x.to(accumulator(x.dtype))
    own = own_moments(x, dims)
    if site and site.axes():
        group, transport = site.group(unordered(site.axes()), "normalises"), site.rank.transport
        # Each rank applies the moments to its own shard, so their gradients add up.
        moments = linear(
            site.rank,
            joint_moments(site.stack(own)),
            unchanged,
            lambda grad: transport.all_reduce(torch.detach(grad), group)(),
        )
    else:
        moments = joint_moments(own[None])
    mean, variance = moments
    return (x - mean) * (variance + eps).rsqrt(), mean.detach().clone(), variance.detach().clone()


def affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift. The parameters lack the last `trailing` dimensions of `y`."""
    index = (..., *[None] * trailing)
    y = y if weight is None else y * weight[index]
    return y if bias is None else y + bias[index]


def is_local(site: Site | None, x: Tensor) -> bool:
    """Whether torch's own kernel can do this rank's work."""
    return x.numel() > 0 and not (site and site.axes())


def _channel_signature(x: Operand, *args: Any) -> Signature:
    *vectors, over, _, last = args
    if x.ndim < 2 + (over == "instance"):
        raise Mismatch("The input has too few dimensions.")
    rest, given = names(x.ndim - 2, "s"), [v.shape for v in vectors if v]
    factors = ["n", *rest, "c"] if last else ["n", "c", *rest]
    coded = {"batch": ["n", *rest], "instance": rest, "stored": []}[over]
    moments = {"batch": [["c"]], "instance": [["n", "c"]], "stored": []}[over]
    text = declaration([factors, *[["c"]] * len(given)], [factors, *moments * 2])
    return parse(text, [x.shape, *given], coded=" ".join(coded))


def _channel_norm(site: Site | None, x: Tensor, *args: Any) -> Any:
    weight, bias, mean, variance, over, eps, last = args
    x, wide = x.movedim(-1, 1) if last else x, accumulator(x.dtype)
    weight, bias = (None if v is None else v.to(wide) for v in (weight, bias))
    count, cudnn = prod(x.shape[:1] + x.shape[2:]), torch.backends.cudnn.enabled
    if over == "stored":
        mean, variance = mean.detach().to(wide), variance.detach().to(wide)
        if x.numel():
            y = torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, cudnn)
        else:
            y = affine(x.clone(), weight, bias, x.ndim - 2).to(x.dtype)
        return y.movedim(1, -1) if last else y
    if over == "batch" and is_local(site, x) and count > 1:
        mean, variance = (x.new_zeros(x.shape[1], dtype=wide) for _ in range(2))
        y = torch.batch_norm(x, weight, bias, mean, variance, True, 1.0, eps, cudnn)
        mean, variance = mean.clone(), variance * ((count - 1) / count)
    else:
        dims = [0] * (over == "batch") + list(range(2, x.ndim))
        y, mean, variance = standardised(site, x, dims, eps)
        y = affine(y, weight, bias, x.ndim - 2).to(x.dtype)
        mean, variance = mean.squeeze(dims), variance.squeeze(dims)
    return y.movedim(1, -1) if last else y, mean, variance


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
    ),
)


def update_statistics(running: Sequence[Any], new: Sequence[Any], count: Any, share: float) -> None:
    """Move the running mean and variance towards those of `count` elements."""
    with torch.no_grad():
        for old, value, scale in zip(running, new, (1, count / (count - 1 + (count == 1)))):
            if old is not None:
                value = dispatch(torch.mean, (value, 0)) if value.ndim > 1 else value
                value = dispatch(Tensor.to, (dispatch(torch.mul, (value, scale)), old.dtype))
                dispatch(Tensor.lerp_, (old, value, share))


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
