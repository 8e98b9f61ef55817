"""Running sums and products. Along a sharded dimension the ranks exchange only their totals."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.dispatch import LocalContext, Rule, Sample, declare, example, spellings
from ..._sharding.layout import block_of, count_of
from .reductions import along, custom_dims


def scan(x: Tensor, dim: int, product: bool, exclusive: bool, reverse: bool) -> Tensor:
    """In the input's type. With `exclusive`, an element is left out of its own result."""
    if not x.ndim:
        return scan(x[None], dim, product, exclusive, reverse)[0]
    x = torch.flip(x, [dim]) if reverse else x
    if exclusive:
        shape = list(x.shape)
        length, shape[dim] = shape[dim], 1
        x = torch.cat([x.new_full(shape, int(product)), x], dim).narrow(dim, 0, length)
    out = (torch.cumprod if product else torch.cumsum)(x, dim, dtype=x.dtype)
    return torch.flip(out, [dim]) if reverse else out


def _scan(
    ctx: LocalContext, x: Tensor, dim: int, product: bool, exclusive: bool, reverse: bool
) -> Tensor:
    wide, axes = x.to(accumulator(x.dtype)), ctx.axes()
    fold: Any = torch.prod if product else torch.sum
    total, own = fold(wide, dim, keepdim=True, dtype=wide.dtype), block_of(axes, ctx.rank.index)
    # A sum gathers them, since each rank uses the totals differently and so has its own gradient.
    places = [total if block == own else torch.zeros_like(total) for block in range(count_of(axes))]
    totals = ctx.sum(torch.stack(places), reused=True)
    before = fold(totals[own + 1 :] if reverse else totals[:own], 0, dtype=wide.dtype)
    out = scan(wide, dim, product, exclusive, reverse)
    return (out * before if product else out + before).to(x.dtype)


def _torch_scan(product: bool) -> Callable[..., Tensor]:
    def local(ctx: LocalContext, input: Tensor, *_: Any, dtype: Any = None, **__: Any) -> Tensor:
        x = input.to(dtype or input.new_empty(0).sum().dtype)
        return _scan(ctx, x, custom_dims(ctx)[0], product, False, False)

    return local


_X, _TIES = Sample("a b"), Sample("a b", "ties")

declare(
    [scan],
    Rule(
        along("custom"),
        [example(scan, _X, 0, False, True, True), example(scan, _TIES, -1, True, True, False)],
        _scan,
    ),
)
declare(
    spellings("cumsum"),
    Rule(
        along("custom"),
        [example(torch.cumsum, _X, 1), example(torch.cumsum, Sample("a", "bool"), 0)],
        _torch_scan(False),
    ),
)
declare(
    spellings("cumprod"),
    Rule(along("custom"), [example(torch.cumprod, _TIES, 0)], _torch_scan(True)),
)
declare(spellings("logcumsumexp"), Rule(along("replicated"), [example(torch.logcumsumexp, _X, 1)]))
declare(spellings("cummax cummin"), Rule(along("replicated", 2), [example(torch.cummax, _TIES, 0)]))
