"""Dropout, whose mask depends on an element's position and so not on the sharding."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import ShapeError, user_line
from ..._runtime.dispatch import LocalContext, Rule, Sample, declare, dispatch, example, rewrite
from ..._runtime.state import current
from ..._runtime.tensor.rng import BITS, fill_bits, fill_mask, new_token
from ..._sharding.layout import Box, Shape
from ..._sharding.signature import parse
from ..arguments import place_of


def _drop(x: Tensor, keep: float, with_mask: bool, box: Box, shape: Shape) -> Any:
    scale = 1 / keep if keep else 0.0
    kept = 1 if with_mask else scale
    if tracer := current().tracer:
        mask = tracer.mask(x, box, shape, keep, kept)
    else:
        mask = fill_mask(x.new_empty(x.shape), box, shape, new_token(), keep, kept)
    return (x * (mask * scale), mask) if with_mask else x * mask


def dropout(x: Tensor, keep: float, with_mask: bool) -> Any:
    return _drop(x, keep, with_mask, *place_of(None, x))


def _local(ctx: LocalContext, x: Tensor, keep: float, with_mask: bool) -> Any:
    return _drop(x, keep, with_mask, ctx.box(), ctx.held[0].shape)


declare(
    [dropout],
    Rule(
        lambda x, keep, with_mask: "... -> ..., ..." if with_mask else "... -> ...",
        [example(dropout, Sample("a b c"), 0.7, True), example(dropout, Sample("a"), 0.5, False)],
        _local,
        always_local=True,
        ignores_floats=True,
    ),
)


@rewrite(F.dropout, everywhere=True)
def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    out = dispatch(dropout, (input, 1.0 - p, False))
    return dispatch(Tensor.copy_, (input, out)) if inplace else out


@rewrite(torch.dropout, everywhere=True)
def _aten_dropout(input: Tensor, p: float, train: bool) -> Any:
    return _dropout(input, p, train)


def _drop_planes(
    ctx: LocalContext | None, x: Tensor, keep: float, dims: int, with_mask: bool
) -> Any:
    box, shape = place_of(ctx, x)
    scale, mask = _drop(x.new_ones(x.shape[:dims]), keep, True, box[:dims], shape[:dims])
    planes = (..., *[None] * (x.ndim - dims))
    out = x * scale[planes].to(x.dtype)
    return (out, mask[planes].expand(x.shape).bool()) if with_mask else out


def plane_dropout(x: Tensor, keep: float, dims: int, with_mask: bool) -> Any:
    """One draw for each position in the first `dims` dimensions."""
    return _drop_planes(None, x, keep, dims, with_mask)


declare(
    [plane_dropout],
    Rule(
        lambda x, keep, dims, with_mask: "... -> ..., ..." if with_mask else "... -> ...",
        [example(plane_dropout, Sample("a b c"), 0.6, 2, True)],
        _drop_planes,
        always_local=True,
        ignores_floats=True,
    ),
)


def _by_channel(batched: int, unbatched: bool) -> Callable[..., Any]:
    """`unbatched`: whether an input of fewer dimensions than `batched` begins with channels."""

    def compose(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if not 0 <= p <= 1 or input.ndim not in (batched - 1, batched):
            return NotImplemented
        if not training or p == 0:
            return input
        dims = 1 if unbatched and input.ndim < batched else 2
        out = dispatch(plane_dropout, (input, 1.0 - p, dims, False))
        return dispatch(Tensor.copy_, (input, out)) if inplace else out

    return compose


rewrite(F.dropout1d, everywhere=True)(_by_channel(3, True))
rewrite(F.dropout2d, everywhere=True)(_by_channel(4, False))
rewrite(F.dropout3d, everywhere=True)(_by_channel(5, True))


def dropout_mask(keep: Tensor, count: int) -> Tensor:
    """At least `count` random bits, eight to a byte, of which the share `keep` is set."""
    bits = keep.new_empty(-(-count // 128) * 128, dtype=torch.int32)
    bits = fill_bits(bits, *place_of(None, bits), new_token())
    limit = (keep.detach().float() * 2**BITS).round() - 2 ** (BITS - 1)
    mask = (bits < limit).to(torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask.view(-1, 8) << places).sum(1, dtype=torch.uint8)


def _masked(ctx: LocalContext | None, x: Tensor, mask: Tensor, keep: Tensor) -> Tensor:
    box, shape = place_of(ctx, x)
    if mask.ndim != 1 or 8 * len(mask) < prod(shape):
        raise ShapeError(f"The mask at {user_line()} has too few bits for shape {shape}.")
    at = torch.zeros((), dtype=torch.int64, device=x.device)
    for span, length in zip(box, shape):
        at = at[..., None] * length + torch.arange(span.start, span.stop, device=x.device)
    return (x * (mask[at >> 3] >> (at & 7) & 1) / keep.detach()).to(x.dtype)


def apply_mask(x: Tensor, mask: Tensor, keep: Tensor) -> Tensor:
    return _masked(None, x, mask, keep)


declare(
    [apply_mask],
    Rule(
        lambda *tensors: parse("..., m, -> ...", [t.shape for t in tensors], replicated="m"),
        [example(apply_mask, Sample("a b"), Sample("16", "index 256"), Sample("", "weights"))],
        _masked,
        always_local=True,
    ),
)
