"""Einstein sums, the products that are such sums, and distances between rows."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import ShapeError, user_line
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
from ..._sharding.layout import Shape
from ..._sharding.signature import Signature, declaration, parse
from ..arguments import listed
from ..pointwise.elementwise import Carry


def _letters(term: str) -> list[str]:
    return ["..." if letter == "." else letter for letter in term.replace("...", ".")]


def _bound(equation: str, shapes: Sequence[Shape]) -> Signature | None:
    """An equation is nearly a signature. A letter broadcasts, and a diagonal is never sharded."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = [_letters(term) for term in left.split(",")]
    used = [letter for term in terms for letter in term]
    once = sorted(letter for letter in used if letter != "..." and used.count(letter) == 1)
    out = _letters(right) if arrow else ["..."] * ("..." in used) + once
    known = set(out) <= set(used) <= {*ascii_letters, "..."} and len(set(out)) == len(out)
    if not known or len(terms) != len(shapes) or any(term.count("...") > 1 for term in terms):
        return None
    repeated = {letter for term in terms for letter in term if term.count(letter) > 1}
    loose = [[letter if letter == "..." else f"{letter}?" for letter in term] for term in terms]
    return parse(declaration(loose, [out]), shapes, replicated=" ".join(repeated))


def _einsum_signature(equation: Any, *operands: Any) -> Signature | None:
    if not isinstance(equation, str) or not operands:
        return None
    return _bound(equation, [operand.shape for operand in listed(operands)])


def _einsum_flops(out: Tensor, equation: str, *operands: Any) -> int:
    signature = _bound(equation, [tuple(operand.shape) for operand in listed(operands)])
    return 2 * prod(signature.sizes.values()) if signature else out.numel()


def dot_equation(a: Shape, b: Shape, axes: Any) -> str:
    """The Einstein sum over paired axes: two lists, or how many of a's last and b's first."""
    axes = axes.tolist() if isinstance(axes, Tensor) else axes
    sides = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    sides = [[side] if isinstance(side, int) else list(side) for side in sides]
    fits = (
        len(sides) == 2
        and len(sides[0]) == len(sides[1])
        and (not isinstance(axes, int) or axes >= 0)
    )
    for side, shape in zip(sides, (a, b)):
        fits = fits and all(-len(shape) <= axis < len(shape) for axis in side)
        fits = fits and len({axis % len(shape) for axis in side}) == len(side)
    if not fits or any(a[i] != b[j] for i, j in zip(*sides)):
        raise ShapeError(f"At {user_line()}, {axes} does not pair axes of shapes {a} and {b}.")
    first, second = ascii_letters[: len(a)], list(ascii_letters[len(a) : len(a) + len(b)])
    for i, j in zip(*sides):
        second[j] = first[i]
    out = [letter for letter in (*first, *second) if (letter in first) != (letter in second)]
    return f"{first},{''.join(second)}->{''.join(out)}"


@rewrite(torch.tensordot)
def _tensordot(a: Tensor, b: Tensor, dims: Any = 2, out: Any = None) -> Any:
    try:
        equation = dot_equation(tuple(a.shape), tuple(b.shape), dims)
    except ShapeError:  # torch takes a few more forms, and says why not.
        return NotImplemented
    return dispatch(torch.einsum, (equation, a, b)) if out is None else NotImplemented


@rewrite(*spellings("inner"))
def _inner(input: Tensor, other: Tensor, **kwargs: Any) -> Any:
    if kwargs:
        return NotImplemented
    if not (input.ndim and other.ndim):
        return torch.mul(input, other)
    return _tensordot(input, other, ([-1], [-1]))


def _distance_signature(x1: Operand, x2: Operand, *_: Any, **__: Any) -> Signature:
    text = "... p m, ... r m -> ... p r"
    return parse(text, [x1.shape, x2.shape], custom="m", last="p r m")


def _distance(
    ctx: LocalContext, x1: Tensor, x2: Tensor, p: float = 2.0, *args: Any, **kwargs: Any
) -> Tensor:
    """The norm of the norms of the parts. Order 0 counts, and counts add up."""
    parts = ctx.stack(torch.cdist(x1, x2, p, *args, **kwargs))
    distances = torch.linalg.vector_norm(parts, p or 1, 0)
    if p == inf:  # torch gives each of several greatest differences the full gradient.
        return Carry.apply(distances, torch.where(parts == distances, parts, 0).sum(0))
    return distances


declare(
    [torch.einsum],
    Rule(
        _einsum_signature,
        [
            example(torch.einsum, "bhqd,bhkd->bhqk", Sample("b 1 q d"), Sample("b h k d")),
            example(torch.einsum, "...ji, j, k", [Sample("a j i"), Sample("j"), Sample("k")]),
            example(torch.einsum, "iij,k->j", Sample("i i j"), Sample("k")),
        ],
        flops=_einsum_flops,
    ),
)
declare(
    spellings("outer ger"), Rule("m, n -> m n", [example(torch.outer, Sample("m"), Sample("n"))])
)
declare(
    [torch.cdist],
    Rule(
        _distance_signature,
        [
            example(torch.cdist, Sample("p m"), Sample("r m")),
            example(torch.cdist, Sample("b p m"), Sample("r m"), 1.5),
            example(torch.cdist, Sample("p m", "ties"), Sample("r m", "ties"), inf),
        ],
        _distance,
    ),
)
