"""Normalisation of each sample, along dimensions that may be sharded."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.base.torch_private import autocast_enabled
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
from ..._sharding.signature import Dim, Mismatch, Signature, declaration, names, parse, position
from ..spatial.windows import signature_of
from .batch_norms import affine, is_local, standardised


def _trailing(x: Operand, begin: int, vectors: Sequence[Any], statistics: int = 0) -> Signature:
    """For a norm over the dimensions from `begin` on, whose parameters have the last ones."""
    factors, begin = names(x.ndim), position(begin, x.ndim)
    given = [v.shape for v in vectors if v]
    inputs = [factors, *(factors[max(x.ndim - len(shape), 0) :] for shape in given)]
    outputs = [factors, *[factors[:begin] + ["1"] * (x.ndim - begin)] * statistics]
    return parse(declaration(inputs, outputs), [x.shape, *given], custom=" ".join(factors[begin:]))


def _shaped_signature(
    input: Operand,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 0,
    *_: Any,
) -> Signature:
    shape = tuple(map(operator.index, normalized_shape))
    vectors = [v for v in (weight, bias) if isinstance(v, Operand)]
    if any(got != shape for got in (input.shape[-len(shape) :], *(v.shape for v in vectors))):
        raise Mismatch(f"The parameters and the input's last dimensions need the shape {shape}.")
    return _trailing(input, -len(shape), vectors)


def _result(y: Tensor, x: Tensor) -> Tensor:
    """On a GPU, autocast gives the norms single precision."""
    return y if x.is_cuda and autocast_enabled() else y.to(x.dtype)


def _torch_layer_norm(
    ctx: LocalContext,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    y = standardised(ctx, input, range(-len(normalized_shape), 0), eps)[0]
    return _result(affine(y, weight, bias), input)


def _layer_norm(
    ctx: LocalContext | None,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin: int,
    eps: float,
    full: bool,
) -> Any:
    dims = range(position(begin, x.ndim), x.ndim)
    if is_local(ctx, x) and not full and gamma.shape == beta.shape == x.shape[begin:]:
        return torch.layer_norm(x, gamma.shape, gamma.to(x.dtype), beta.to(x.dtype), eps)
    if not ctx:
        _trailing(Operand(tuple(x.shape)), begin, [Operand(tuple(v.shape)) for v in (gamma, beta)])
    y, mean, variance = standardised(ctx, x, dims, eps)
    y = _result(affine(y, gamma, beta), x)
    return (y, mean, variance) if full else y


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, begin: int, eps: float, full: bool) -> Any:
    """With `full`, also the mean and the variance."""
    return _layer_norm(None, x, gamma, beta, begin, eps, full)


def _sum_of_squares(ctx: LocalContext | None, x: Tensor, dims: Sequence[int]) -> Tensor:
    own = x.to(accumulator(x.dtype)).square().sum(tuple(dims), keepdim=True)
    return ctx.sum(own, reused=True) if ctx else own


def _inverse_rms(ctx: LocalContext | None, x: Tensor, dims: int, eps: float) -> Tensor:
    count = prod((ctx.held[0].shape if ctx else x.shape)[-dims:])
    return (_sum_of_squares(ctx, x, range(-dims, 0)) / count + eps).rsqrt()


def _torch_rms_norm(
    ctx: LocalContext, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Tensor:
    eps = torch.finfo(accumulator(input.dtype)).eps if eps is None else eps
    y = input * _inverse_rms(ctx, input, len(normalized_shape), eps)
    return affine(y, weight, None).to(input.dtype)


def _rms_norm(
    ctx: LocalContext | None, x: Tensor, gamma: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if x.shape[-gamma.ndim :] != gamma.shape:
        raise RuntimeError("gamma must have the input's last dimensions")
    scale = _inverse_rms(ctx, x, gamma.ndim, eps)
    return (x * scale * gamma).to(x.dtype), scale.detach().clone()


def rms_norm(x: Tensor, gamma: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and the inverse of the root mean square."""
    return _rms_norm(None, x, gamma, eps)


def _l2_normalize(ctx: LocalContext | None, x: Tensor, axis: int, eps: float) -> Tensor:
    return (x * _sum_of_squares(ctx, x, [axis]).clamp(min=eps).rsqrt()).to(x.dtype)


def l2_normalize(x: Tensor, axis: int, eps: float) -> Tensor:
    return _l2_normalize(None, x, axis, eps)


def _l2_signature(x: Operand, axis: int, eps: float) -> Signature:
    factors = names(x.ndim)
    custom = factors[position(axis, x.ndim)]
    return parse(declaration([factors], [factors]), [x.shape], custom=custom)


def _group_signature(
    input: Operand, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 0, *_: Any
) -> Signature:
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise Mismatch(f"The channels do not make {num_groups} groups.")
    batch, width, *lengths = input.shape
    # A rank takes whole groups. A single group is sharded like the spatial dimensions.
    channels = Dim("g", width, width // num_groups) if num_groups > 1 else Dim("sc", width)
    vectors = [v for v in (weight, bias) if v]
    if any(v.shape != (width,) for v in vectors):
        raise Mismatch(f"The parameters need the shape {(width,)}.")
    dims = (Dim("n", batch), channels, *map(Dim, names(len(lengths), "s"), lengths))
    return signature_of([dims, *[(channels,)] * len(vectors)], [dims])


def _group_norm(
    ctx: LocalContext,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    groups = ctx.length("g") if num_groups > 1 else 1
    if is_local(ctx, input):
        return torch.group_norm(input, groups, weight, bias, eps)
    grouped = input.unflatten(1, (groups, input.shape[1] // max(groups, 1)))
    y = standardised(ctx, grouped, range(2, grouped.ndim), eps)[0].flatten(1, 2)
    return _result(affine(y, weight, bias, input.ndim - 2), input)


_ROWS, _WEIGHT = Sample("a 3 5"), Sample("3 5")

declare(
    [F.layer_norm, torch.layer_norm],
    Rule(
        _shaped_signature,
        [example(F.layer_norm, _ROWS, (3, 5), weight=_WEIGHT, bias=_WEIGHT)],
        _torch_layer_norm,
        ignores_floats=True,
    ),
)
declare(
    [layer_norm],
    Rule(
        lambda x, gamma, beta, begin, eps, full: _trailing(x, begin, (gamma, beta), 2 * full),
        [
            example(layer_norm, Sample("a b c"), Sample("b c"), Sample("b c"), 2, 0.1, True),
            example(layer_norm, Sample("a b"), Sample("b"), Sample("b"), -1, 0.1, False),
        ],
        _layer_norm,
        always_local=True,
        ignores_floats=True,
    ),
)
declare(
    [F.rms_norm, torch.rms_norm],
    Rule(
        _shaped_signature,
        [example(F.rms_norm, _ROWS, (3, 5), _WEIGHT)],
        _torch_rms_norm,
        ignores_floats=True,
    ),
)
declare(
    [rms_norm],
    Rule(
        lambda x, gamma, eps: _trailing(x, -gamma.ndim, [gamma], 1),
        [example(rms_norm, Sample("a b"), Sample("b"), 0.1)],
        _rms_norm,
        ignores_floats=True,
    ),
)
declare(
    [l2_normalize],
    Rule(
        _l2_signature,
        [example(l2_normalize, Sample("a b"), 0, 0.5)],
        _l2_normalize,
        ignores_floats=True,
    ),
)
declare(
    [F.group_norm, torch.group_norm],
    Rule(
        _group_signature,
        [
            example(F.group_norm, Sample("n 6 h"), 3, Sample("6"), Sample("6")),
            example(torch.group_norm, Sample("n c 3"), 1),
        ],
        _group_norm,
        always_local=True,
        ignores_floats=True,
    ),
)


@rewrite(F.normalize)
def _normalize(
    input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12, out: Any = None
) -> Any:
    if out is not None:
        return NotImplemented
    norm = dispatch(torch.linalg.vector_norm, (input, p, dim, True))
    return dispatch(torch.div, (input, dispatch(torch.clamp_min, (norm, eps))))
