"""`addmm` and its kin: `beta` times a term, plus `alpha` times a product."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ..._runtime.base import Function
from ..._runtime.dispatch import (
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._runtime.state import current
from ..._runtime.tensor import held_layout
from ..._sharding.signature import Signature, parse
from ..arguments import Rewritten

# For each operator: its product, the names of the two factors, and their and the result's indices.
_PRODUCTS: dict[str, tuple[Function, str, str]] = {
    "addmm": (torch.matmul, "mat1 mat2", "mk,kn->mn"),
    "baddbmm": (torch.matmul, "batch1 batch2", "bmk,bkn->bmn"),
    "addmv": (torch.matmul, "mat vec", "mk,k->m"),
    "addr": (torch.outer, "vec1 vec2", "m,n->mn"),
    "addbmm": (partial(torch.einsum, "bmk,bkn->mn"), "batch1 batch2", "bmk,bkn->mn"),
}


def _indices(name: str) -> tuple[list[str], str, set[str]]:
    """Those of the factors, of the result, and those that are summed."""
    factors, result = _PRODUCTS[name][2].split("->")
    return factors.split(","), result, set(factors) - {*result, ","}


def _fused_signature(
    name: str, input: Operand, a: Operand, b: Operand, /, *, beta: float = 1, alpha: float = 1
) -> Signature:
    factors, result, summed = _indices(name)
    term = [f"{index}?" for index in result[max(len(result) - input.ndim, 0) :]]
    text = f"{', '.join(map(' '.join, (term, *factors)))} -> {' '.join(result)}"
    return parse(text, [input.shape, a.shape, b.shape], replicated=" ".join(summed))


def _stays_fused(name: str, a: Tensor, b: Tensor, is_scaled: bool) -> bool:
    """torch's kernel rounds once. In 16 bits, each further rounding shows in the result."""
    if a.dtype not in (torch.bfloat16, torch.float16):
        return False
    factors, _, summed = _indices(name)
    layouts = [held.in_use or held for held in (held_layout(current(), t) for t in (a, b))]
    cuts = [pair for indices, t in zip(factors, layouts) for pair in zip(indices, t.cuts)]
    return is_scaled or not any(cut.axes for index, cut in cuts if index in summed)


def _composed(
    name: str, input: Tensor, *args: Tensor, beta: float = 1, alpha: float = 1, **kwargs: Tensor
) -> Rewritten:
    product, keywords, _ = _PRODUCTS[name]
    args += tuple(kwargs.pop(key) for key in keywords.split()[len(args) :] if key in kwargs)
    factors, result, _ = _indices(name)
    if kwargs or [getattr(arg, "ndim", None) for arg in args] != list(map(len, factors)):
        return NotImplemented
    a, b = args
    if _stays_fused(name, a, b, (alpha, beta) != (1, 1)):
        return NotImplemented
    sizes = {i: n for indices, t in zip(factors, args) for i, n in zip(indices, t.shape)}
    fits = all(n in (1, sizes[i]) for i, n in zip(reversed(result), reversed(input.shape)))
    if not fits or input.ndim > len(result):
        return NotImplemented
    out = product(a, b)
    out = out if alpha == 1 else out * alpha
    term = dispatch(Tensor.to, (input, out.dtype))
    # The term comes after the reduction: before it, each rank would add a copy. Where beta is 0,
    # torch ignores even a NaN.
    term = term if beta else term.nan_to_num(0, 0, 0)
    return dispatch(torch.add, (out, term), {} if beta == 1 else {"alpha": beta})


for _name in _PRODUCTS:
    _factors, _result, _ = _indices(_name)
    _samples = [Sample(" ".join(indices)) for indices in (_result[-1], *_factors)]
    _example = example(getattr(torch, _name), *_samples, beta=0.5, alpha=2.0)
    _rule = Rule(
        partial(_fused_signature, _name),
        [_example],
        ignores_floats=True,
        flops=lambda out, _, a, *__: 2 * out.numel() * a.shape[-1],
    )
    declare(spellings(_name), _rule)
    rewrite(*spellings(_name))(partial(_composed, _name))
