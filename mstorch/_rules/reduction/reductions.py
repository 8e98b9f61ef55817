"""Reductions and softmax, also along dimensions that are sharded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import inf, prod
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
from ..._sharding.signature import Mismatch, Signature, declaration, names, parse, position
from ..pointwise.elementwise import Carry

Dims = int | Sequence[int] | None


def _as_dims(dim: int | Sequence[int]) -> Sequence[int]:
    return dim if isinstance(dim, Sequence) else (dim,)


def reduced(x: Operand, dim: Dims, keepdim: bool, role: str, results: int = 1) -> Signature | None:
    """`role` is that of the reduced dimensions' factors: "summed", "custom" or "replicated"."""
    if not x.ndim:
        return None
    chosen = range(x.ndim) if dim is None else _as_dims(dim) or range(x.ndim)
    factors = names(x.ndim)
    gone = [factors[position(d, x.ndim)] for d in chosen]
    if len(set(gone)) < len(gone):
        raise Mismatch(f"A dimension appears twice in {dim}.")
    if role == "custom" and any(x.shape[factors.index(f)] == 0 for f in gone):
        return None
    out = ["1" if f in gone else f for f in factors if keepdim or f not in gone]
    roles: Any = {} if role == "summed" else {role: " ".join(gone)}
    return parse(declaration([factors], [out] * results), [x.shape], **roles)


def reduction(role: str, results: int = 1) -> Callable[..., Signature | None]:
    def signature(
        input: Operand, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
    ) -> Signature | None:
        return reduced(input, dim, keepdim, role, results)

    return signature


def _truth_signature(input: Operand, *args: object, **kwargs: object) -> Signature | None:
    """For `any` and `all`, unlike for `sum`, an empty list of dimensions reduces none."""
    if any(isinstance(value, Sequence) and not value for value in (*args, *kwargs.values())):
        return None
    return reduction("custom")(input, *args, **kwargs)


def custom_dims(ctx: LocalContext) -> list[int]:
    return [
        i for i, dim in enumerate(ctx.signature.inputs[0]) if dim.factor in ctx.signature.custom
    ]


def _mean(ctx: LocalContext, input: Tensor, *_: Any, dtype: Any = None, **__: Any) -> Tensor:
    dims, dtype = custom_dims(ctx), input.new_empty(1).mean(dtype=dtype).dtype
    total = ctx.sum(input.sum(dims, dtype=accumulator(dtype)))
    count = prod(ctx.signature.inputs[0][d].size for d in dims)
    return (total / count).to(dtype).reshape(ctx.output_shape())


def neutral(x: Tensor, op: str) -> Any:
    """The value that loses every `max` or `min`."""
    if x.is_floating_point() or x.dtype == torch.bool:
        return (-inf if op == "max" else inf) if x.is_floating_point() else op == "min"
    return torch.iinfo(x.dtype).min if op == "max" else torch.iinfo(x.dtype).max


def extreme(ctx: LocalContext, x: Tensor, op: str) -> Tensor:
    """The `max` or `min` over the custom dimensions, which keep size 1. It has no gradient."""
    dims, x = custom_dims(ctx), x.detach()
    if any(x.shape[d] == 0 for d in dims):
        own = x.new_full([1 if d in dims else n for d, n in enumerate(x.shape)], neutral(x, op))
    else:
        own = x.amax(dims, True) if op == "max" else x.amin(dims, True)
    return ctx.extreme(own, op)


def _shared_by_ties(ctx: LocalContext, best: Tensor, x: Tensor, with_nan: bool) -> Tensor:
    """`best`, whose gradient the elements of `x` that equal it share evenly, wherever they lie.

    Unless NaN counts as equal to NaN, such a result has no elements, and all get NaN, as in torch.
    """
    if x.requires_grad and torch.is_grad_enabled():
        hits, wide = (x == best) | (x.isnan() & with_nan), accumulator(x.dtype)
        terms = torch.where(hits, x, 0) if with_nan else x * hits, hits
        sums = [term.sum(custom_dims(ctx), keepdim=True, dtype=wide) for term in terms]
        total, count = ctx.sum(torch.stack(sums))
        best = Carry.apply(best, (total / count.detach()).to(x.dtype))
    return best.reshape(ctx.output_shape()).clone()


def _extremum(op: str) -> Callable[..., Tensor]:
    return lambda ctx, input, *_, **__: _shared_by_ties(ctx, extreme(ctx, input, op), input, False)


def extreme_element(x: Tensor, op: str) -> Tensor:
    """`torch.max(x)` or `torch.min(x)`. At a NaN, its gradient differs from that of `amax`."""
    return getattr(torch, op)(x)


def _truth(op: str) -> Callable[..., Tensor]:
    def local(ctx: LocalContext, input: Tensor, *_: Any, **__: Any) -> Tensor:
        dtype = input.new_empty(0).any().dtype
        return extreme(ctx, input.bool(), op).to(dtype).reshape(ctx.output_shape())

    return local


def product(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    """`torch.prod` over several dimensions, or all for (), in the input's type."""
    for dim in sorted((d % max(x.ndim, 1) for d in dims or range(x.ndim)), reverse=True):
        x = torch.prod(x, dim, keepdim, dtype=x.dtype)
    return x


def _product(ctx: LocalContext, input: Tensor, *_: Any) -> Tensor:
    parts = ctx.stack(product(input, custom_dims(ctx)))
    return parts.prod(0, dtype=input.dtype).reshape(ctx.output_shape())


def _norm_signature(
    input: Operand, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Signature | None:
    return reduced(input, dim, keepdim, "custom")


def _norm(
    ctx: LocalContext, input: Tensor, ord: float = 2, *_: Any, dtype: Any = None, **__: Any
) -> Tensor:
    dims, dtype = custom_dims(ctx), dtype or input.dtype
    real = torch.linalg.vector_norm(input.new_empty(1), dtype=dtype).dtype
    if abs(ord) == inf:
        sizes = input.to(dtype).abs()
        return _shared_by_ties(ctx, extreme(ctx, sizes, "max" if ord > 0 else "min"), sizes, True)
    if any(input.shape[d] == 0 for d in dims):
        own = input.abs().sum(dims).to(accumulator(real)) + (inf if ord < 0 else 0)
    else:
        own = torch.linalg.vector_norm(input, ord, dims, dtype=accumulator(dtype))
    # Order 0 counts the elements that are not 0, and counts add up.
    total = torch.linalg.vector_norm(ctx.stack(own), ord or 1, 0)
    return total.to(real).reshape(ctx.output_shape())


@rewrite(torch.norm, Tensor.norm)
def _old_norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    if kwargs.pop("out", None) is not None:
        return NotImplemented
    if p == "nuc":
        is_plain = not any(kwargs.values()) and (dim is not None or input.ndim == 2)
        return (
            torch.linalg.matrix_norm(input, p, dim or (0, 1), keepdim)
            if is_plain
            else NotImplemented
        )
    order = 2 if p in ("fro", None) else p
    return dispatch(torch.linalg.vector_norm, (input, order, dim, keepdim), kwargs)


def along(role: str, results: int = 1) -> Callable[..., Signature | None]:
    """The signature of an operator that works along one dimension, and keeps the shape."""

    def signature(input: Operand, dim: int = -1, *_: Any, **__: Any) -> Signature | None:
        if not input.ndim or dim is None or 0 in input.shape:
            return None
        factors = names(input.ndim)
        roles: Any = {role: factors[position(dim, input.ndim)]}
        return parse(declaration([factors], [factors] * results), [input.shape], **roles)

    return signature


@rewrite(torch.linalg.norm)
def _linalg_norm(
    input: Tensor, ord: Any = None, dim: Dims = None, keepdim: bool = False, **kwargs: Any
) -> Any:
    count = input.ndim if dim is None else len(_as_dims(dim))
    if (ord is None and (dim is None or count <= 2)) or (ord == "fro" and count == 2):
        return _old_norm(input, 2, dim, keepdim, **kwargs)
    if count == 2:
        return torch.linalg.matrix_norm(
            input, ord, (0, 1) if dim is None else dim, keepdim, **kwargs
        )
    of_vectors = count == 1 and not isinstance(ord, str)
    return _old_norm(input, ord, dim, keepdim, **kwargs) if of_vectors else NotImplemented


def _softmax(log: bool) -> Callable[..., Tensor]:
    def local(
        ctx: LocalContext, input: Tensor, dim: object = None, dtype: Any = None, **_: Any
    ) -> Tensor:
        dtype = dtype or input.dtype
        x = input.to(dtype).to(accumulator(dtype))
        shifted = x - extreme(ctx, x, "max")
        powers = shifted.exp()
        total = ctx.sum(powers.sum(custom_dims(ctx), keepdim=True), reused=True)
        return (shifted - total.log() if log else powers / total).to(dtype)

    return local


def _forms(func: Any, kind: str = "real") -> list[Any]:
    x = Sample("a b c", kind)
    return [
        example(func, x, (0, 2), True),
        example(func, Sample("a b", kind), -1),
        example(func, x),
    ]


_CUSTOM = reduction("custom")
_X = Sample("a b")

declare(
    spellings("sum nansum"),
    Rule(reduction("summed"), [*_forms(torch.sum), *_forms(torch.sum, "bool")]),
)
declare(spellings("mean"), Rule(_CUSTOM, _forms(torch.mean), _mean))
declare(
    spellings("amax"),
    Rule(_CUSTOM, [*_forms(torch.amax, "ties"), *_forms(torch.amax, "int")], _extremum("max")),
)
declare(spellings("amin"), Rule(_CUSTOM, _forms(torch.amin, "ties"), _extremum("min")))
declare(
    [extreme_element],
    Rule(
        lambda x, op: _CUSTOM(x),
        [example(extreme_element, Sample("a b", "ties"), "min")],
        lambda ctx, x, op: _shared_by_ties(ctx, extreme(ctx, x, op), x, True),
    ),
)
declare(spellings("any"), Rule(_truth_signature, _forms(torch.any, "bool"), _truth("max")))
declare(spellings("all"), Rule(_truth_signature, _forms(torch.all, "bool"), _truth("min")))
declare(
    [product],
    Rule(
        _CUSTOM,
        [example(product, _X, ()), example(product, Sample("a b", "ties"), (1,), True)],
        _product,
    ),
)
declare(
    [torch.linalg.vector_norm],
    Rule(
        _norm_signature,
        [
            *(example(torch.linalg.vector_norm, _X, *args) for args in ((), (1, 0))),
            example(torch.linalg.vector_norm, Sample("a b", "ties"), inf, 1, True),
        ],
        _norm,
    ),
)
declare(
    spellings("softmax"), Rule(along("custom"), [example(torch.softmax, _X, 1)], _softmax(False))
)
declare(
    spellings("log_softmax"),
    Rule(along("custom"), [example(torch.log_softmax, _X, 0)], _softmax(True)),
)


def _max_or_min(op: str, pairwise: Any) -> Callable[..., Any]:
    def compose(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not args and not kwargs:
            return dispatch(extreme_element, (input, op), name=op)
        if isinstance(args[0] if args else kwargs.get("other"), Tensor):
            return dispatch(pairwise, (input, *args), kwargs)
        return NotImplemented

    return compose


rewrite(*spellings("max"))(_max_or_min("max", torch.maximum))
rewrite(*spellings("min"))(_max_or_min("min", torch.minimum))


@rewrite(*spellings("prod"))
def _prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not input.ndim:
        return NotImplemented
    exact = not (input.is_floating_point() or input.is_complex())
    x = dispatch(Tensor.to, (input, dtype or (torch.int64 if exact else input.dtype)))
    return dispatch(product, (x, () if dim is None else (dim,), keepdim))
