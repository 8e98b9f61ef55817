"""Variances, sums of squares and other statistics, also along dimensions that are sharded."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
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
    spellings,
)
from ..._sharding.signature import Signature, declaration, names
from .reductions import Dims, custom_dims, extreme, reduced, reduction


def _variance_arguments(
    dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> tuple[Dims, float, bool]:
    """torch's several forms of `var` as (dim, correction, keepdim)."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    correction = unbiased if correction is None else correction
    return dim, 1.0 if correction is None else float(correction), keepdim


def _variance_signature(input: Operand, *args: Any, **kwargs: Any) -> Signature | None:
    dim, _, keepdim = _variance_arguments(*args, **kwargs)
    return reduced(input, dim, keepdim, "custom")


def _variance(root: bool) -> Callable[..., Tensor]:
    """The mean is taken first: the mean square less the squared mean would lose digits."""

    def local(ctx: LocalContext, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        dims, dtype = custom_dims(ctx), input.new_empty(1).mean().abs().dtype
        x = input.to(accumulator(input.dtype))
        count = prod(ctx.signature.inputs[0][d].size for d in dims)
        deviations = x - ctx.sum(x.sum(dims, keepdim=True), reused=True) / count
        squares = ctx.sum((deviations.abs() if x.is_complex() else deviations).square().sum(dims))
        result = squares / max(count - _variance_arguments(*args, **kwargs)[1], 0)
        if root:  # As in torch, the gradient at 0 is 0.
            zero = result == 0
            result = torch.where(zero, 0, torch.where(zero, 1, result).sqrt())
        return result.to(dtype).reshape(ctx.output_shape())

    return local


def _with_mean(func: Any) -> Callable[..., Any]:
    def compose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        dim, correction, keepdim = _variance_arguments(*args, **kwargs)
        options = {"correction": correction, "keepdim": keepdim}
        return dispatch(func, (input, dim), options), dispatch(torch.mean, (input, dim, keepdim))

    return compose


rewrite(torch.var_mean)(_with_mean(torch.var))
rewrite(torch.std_mean)(_with_mean(torch.std))


def _logsumexp(ctx: LocalContext, input: Tensor, *_: Any, **__: Any) -> Tensor:
    dtype = input.new_empty(0).exp().dtype
    x = input.to(accumulator(dtype))
    shift = extreme(ctx, x.real, "max").nan_to_num(0.0, 0.0, 0.0)
    total = ctx.sum((x - shift).exp().sum(custom_dims(ctx), keepdim=True))
    return (total.log() + shift).to(dtype).reshape(ctx.output_shape())


@rewrite(*spellings("aminmax"))
def _aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    call = input, () if dim is None else dim, keepdim
    return torch.return_types.aminmax((dispatch(torch.amin, call), dispatch(torch.amax, call)))


@rewrite(*spellings("nanmean"))
def _nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = dtype or input.dtype
    total = dispatch(torch.nansum, (input, dim, keepdim), {"dtype": accumulator(dtype)})
    return (total / dispatch(torch.sum, (dispatch(torch.eq, (input, input)), dim, keepdim))).to(
        dtype
    )


def square_sums(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return torch.sum(x * x), torch.sum(y * y)


_X, _CUBE = Sample("a b"), Sample("a b c")

declare(
    spellings("var"),
    Rule(
        _variance_signature,
        [example(torch.var, _CUBE, (0, 2), correction=0, keepdim=True)],
        _variance(False),
    ),
)
declare(
    spellings("std"),
    Rule(
        _variance_signature,
        [example(torch.std, Sample("a 5")), example(torch.std, Sample("a b", "ties"), 1, False)],
        _variance(True),
    ),
)
declare(
    [*spellings("logsumexp"), torch.special.logsumexp],
    Rule(reduction("custom"), [example(torch.logsumexp, _CUBE, (0, 1))], _logsumexp),
)
declare(
    spellings("count_nonzero"),
    Rule(reduction("summed"), [example(torch.count_nonzero, Sample("a b", "int"), 1)]),
)
declare(
    [square_sums],
    Rule(lambda x, y: declaration([names(x.ndim)] * 2, [[], []]), [example(square_sums, _X, _X)]),
)
