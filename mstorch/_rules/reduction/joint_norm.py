"""Batch normalisation of one part of a batch, in about as many passes as torch's kernel makes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.base import accumulator, no_dispatch
from ..._runtime.base.torch_private import quick_apply, will_run


class Parts(NamedTuple):
    """How one part reaches the others."""

    stack: Callable[[Tensor], Tensor]  # all parts' values, along a new first dimension
    add: Callable[[Tensor], Tensor]  # their sum
    composed: Callable[[Tensor, Tensor, Tensor], Tensor]  # the result, for second derivatives


def joint_moments(parts: Tensor) -> Tensor:
    """The joint mean and variance. No large sums are subtracted, so an offset is harmless."""
    counts, means, squares = parts.unbind(1)
    counts = counts.detach()
    total = counts.sum(0)
    mean = (counts / total * means).sum(0)
    return torch.stack([mean, (squares + counts * (means - mean).square()).sum(0) / total])


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def _sums(values: Tensor, x: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """For each channel, in one pass: the sums of `values * (x - mean) * scale` and of `values`."""
    if not x.numel():
        return torch.zeros_like(mean), torch.zeros_like(mean)
    kernel, wanted = torch.ops.aten.native_batch_norm_backward.default, [False, True, True]
    return kernel(values, x, scale, None, None, mean, scale, True, 0.0, wanted)[1:]


def _own_moments(x: Tensor, count: int) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor] | None]:
    """The mean and the sum of squared deviations; and perhaps a centre, with `x` less that."""
    zeros = x.new_zeros(x.shape[1], dtype=accumulator(x.dtype))
    if x.numel() and not x.is_meta and not (x.is_cpu and x.dtype == zeros.dtype):
        mean, variance = torch.batch_norm_update_stats(x, zeros, zeros.clone(), 0.0)
        return mean, variance * count, None
    # torch's CPU kernel is slower than this, or with channels last loses digits to an offset.
    centre = x.sum([0, *range(2, x.ndim)], dtype=zeros.dtype) / max(count, 1)
    gaps = x - _by_channel(centre, x)
    squares, total = _sums(gaps, gaps, zeros, torch.ones_like(zeros))
    shift = total / max(count, 1)
    return centre + shift, squares - total * shift, (centre, gaps)


def _scaled(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(x - mean) * scale + shift` for each channel, in one pass."""
    if not x.numel():
        return torch.empty_like(x)
    half = torch.full_like(mean, 0.5)  # Variance and epsilon add up to 1.
    return torch.batch_norm(x, scale, shift, mean, half, False, 0.0, 0.5, False)


def _scale_(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    scale, shift = _by_channel(scale, x), _by_channel(shift, x)
    if x.stride(1) == 1:  # Otherwise a CPU does not vectorise an operator of three operands.
        return torch.addcmul(shift, x, scale, out=x)
    return x.mul_(scale).add_(shift)


class _JointNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, parts: Parts
    ) -> tuple[Tensor, ...]:
        count = x.shape[0] * x.shape[2:].numel()
        *own, centred = _own_moments(x, count)
        stacked = parts.stack(torch.stack([torch.full_like(own[0], count), *own]))
        mean, variance = joint_moments(stacked)
        inverse = (variance + eps).rsqrt_()
        scale = inverse * weight
        if centred:
            centre, gaps = centred
            y = _scale_(gaps, scale, torch.addcmul(bias, centre - mean, scale)).to(x.dtype)
        else:
            y = _scaled(x, mean, scale, bias)
        ctx.parts, total = parts, stacked[:, 0].sum(0)
        ctx.save_for_backward(x, weight, mean, inverse, total)
        ctx.mark_non_differentiable(*(statistics := (mean.clone(), variance.clone(), total)))
        return y, *statistics

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse, count = ctx.saved_tensors
        with no_dispatch():
            if torch.is_grad_enabled():
                return *_differentiable(ctx.parts, grad, x, weight), None, None
            sums = _sums(grad, x, mean, inverse)
            if not will_run(ctx.next_functions[0][0]):
                return None, *sums, None, None
            scale = inverse * weight
            slope, shift = ctx.parts.add(torch.stack(sums)) * (scale / -count)
            grad_x = _scaled(x, mean, slope * inverse, shift)
            return grad_x.addcmul_(grad, _by_channel(scale, x)), *sums, None, None


def _differentiable(parts: Parts, grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    # Asked about the tensors themselves, autograd would run their hooks.
    given = x, weight, torch.zeros_like(weight)
    inputs = [t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in given]
    return torch.autograd.grad(parts.composed(*inputs), inputs, grad, create_graph=True)


_apply = quick_apply(_JointNorm)


def joint_norm(
    parts: Parts, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    """The result, mean, variance and count. `weight` and `bias` get this part's gradients."""
    wide = accumulator(x.dtype)
    weight = x.new_ones(x.shape[1], dtype=wide) if weight is None else weight
    bias = x.new_zeros(x.shape[1], dtype=wide) if bias is None else bias
    return _apply(x, weight, bias, eps, parts)
