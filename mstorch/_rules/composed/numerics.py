"""Differences, integrals, distances, comparisons, and the in-place forms of other operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from ..._runtime.base import Function
from ..._runtime.dispatch import dispatch
from ..._sharding.signature import position
from ..arguments import Rewritten, composed
from ..indexing.entries import Address, scattered_sums

_IN_PLACE = """addbmm addmm addmv addr baddbmm cumprod cumsum masked_scatter put renorm tril triu"""


def _neighbours(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """All but the first element along a dimension, and all but the last."""
    length = max(x.shape[dim] - 1, 0)
    return torch.narrow(x, dim, x.shape[dim] - length, length), torch.narrow(x, dim, 0, length)


def _diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Rewritten:
    if n < 1:
        return NotImplemented if n else torch.clone(input)
    x = torch.cat([t for t in (prepend, input, append) if t is not None], dim)
    for _ in range(n):
        x = (torch.logical_xor if x.dtype == torch.bool else torch.sub)(*_neighbours(x, dim))
    return x


def _trapezoid(
    total: Function, y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1
) -> Rewritten:
    at = position(dim, max(y.ndim, 1))
    if not y.ndim or not y.shape[at] or y.dtype == torch.bool:
        return NotImplemented
    if x is None:
        return total(torch.add(*_neighbours(y, at)) * (dx / 2), at)
    if x.ndim > y.ndim or x.dtype == torch.bool or (x.ndim == 1 and len(x) != y.shape[at]):
        return NotImplemented
    after = y.ndim - at - 1 if x.ndim == 1 else 0
    x = x.reshape((*[1] * (y.ndim - x.ndim - after), *x.shape, *[1] * after))
    return total(torch.add(*_neighbours(y, at)) * torch.sub(*_neighbours(x, at)), at) / 2


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    dtype, units = torch.result_type(x1, x2), []
    for x in torch.broadcast_tensors(x1.to(dtype), x2.to(dtype)):
        norm = vector_norm(x, 2, dim, True)
        # As in torch, the lower limit does not stop the gradient.
        units.append(x / torch.where(norm < eps, norm - norm.detach() + eps, norm))
    return torch.sum(units[0] * units[1], dim)


def _pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return vector_norm(x1 - x2 + eps, p, -1, keepdim)


def _renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Rewritten:
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        return NotImplemented
    others = [d for d in range(input.ndim) if d != position(dim, input.ndim)]
    norm = vector_norm(input, p, others, True)
    is_long = norm > maxnorm
    return input * torch.where(is_long, maxnorm / (torch.where(is_long, norm, 1) + 1e-7), 1)


def _conjugate(x: Tensor) -> Tensor:
    return torch.conj_physical(x) if x.is_complex() else x


def _vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Rewritten:
    is_valid = x.dtype == y.dtype and (x.is_floating_point() or x.is_complex())
    return torch.sum(_conjugate(x) * y, dim) if is_valid else NotImplemented


def _multi_dot(tensors: Sequence[Tensor]) -> Rewritten:
    """Always the product next that removes the longest dimension."""
    chain = list(tensors)
    if len(chain) < 2 or any(t.ndim != 2 for t in chain[1:-1]) or max(t.ndim for t in chain) > 2:
        return NotImplemented
    while len(chain) > 1:
        at = max(range(1, len(chain)), key=lambda i: chain[i].shape[0])
        chain[at - 1 : at + 1] = [torch.matmul(chain[at - 1], chain[at])]
    return chain[0]


def _matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Rewritten:
    """Those that need no singular values."""
    if len(dim) != 2 or input.ndim < 2 or not input.numel():
        return NotImplemented
    if ord == "fro":
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, torch.inf):
        return NotImplemented
    sums = vector_norm(input, 1, dim[abs(ord) != 1], True, dtype=dtype)
    return (torch.amax if ord > 0 else torch.amin)(sums, tuple(dim), keepdim)


def _covariance(input: Tensor, *, correction: int = 1) -> Rewritten:
    if input.ndim > 2 or not input.is_floating_point() or input.shape[-1] <= max(correction, 0):
        return NotImplemented
    rows = input if input.ndim == 2 else input[None]
    rows = rows - torch.mean(rows, 1, True)
    return torch.squeeze(torch.matmul(rows, rows.t()) / (rows.shape[1] - correction))


def _correlation(input: Tensor) -> Rewritten:
    covariance = _covariance(input)
    if covariance is NotImplemented:
        return NotImplemented
    if not covariance.ndim:
        return covariance / covariance
    spread = torch.sqrt(torch.diag(covariance))
    return torch.clamp(covariance / spread[:, None] / spread, -1, 1)


def _transform(
    name: str,
    last: Sequence[int] | None,
    input: Tensor,
    s: Sequence[int] | None = None,
    dim: int | Sequence[int] | None = None,
    norm: str | None = None,
) -> Rewritten:
    """A Fourier transform along one dimension after another, so that the others stay sharded."""
    dim = last if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [position(d, input.ndim) for d in dim or range(-len(s or input.shape), 0)]
    sizes = [None] * len(dims) if s is None else s
    if dim == () or len(set(dims)) != len(dims) or len(sizes) != len(dims):
        return NotImplemented
    lengths = [input.shape[d] if n == -1 else n for d, n in zip(dims, sizes)]
    inner = "ifft" if name.startswith("i") else "fft"
    steps = [(inner, n, d) for n, d in zip(lengths, dims)]
    if name != inner:  # The real side comes first or last.
        special = name, *steps.pop()[1:]
        steps = [special, *steps] if name in ("rfft", "ihfft") else [*steps, special]
    for step, n, d in steps:
        input = getattr(torch.fft, step)(input, n, d, norm)
    return input


def _cross(input: Tensor, other: Tensor, dim: int | None = None) -> Rewritten:
    if dim is None and 3 not in input.shape:
        return NotImplemented
    return torch.linalg.cross(input, other, dim=input.shape.index(3) if dim is None else dim)


def _bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Rewritten:
    fits = weights is None or (weights.shape == input.shape and not weights.requires_grad)
    if input.ndim != 1 or not len(input) or input.is_floating_point() or minlength < 0 or not fits:
        return NotImplemented
    terms = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    terms = terms if weights is None or weights.dtype == torch.float32 else terms.double()
    shape = (max(int(torch.max(input)) + 1, minlength),)
    return dispatch(scattered_sums, (input, terms, Address(wraps=False), shape), name="bincount")


def _in_place(func: Function, input: Tensor, *args: object, **kwargs: object) -> Rewritten:
    """Backward may need the input as it was, so the operator reads a clone."""
    result = func(torch.clone(input), *args, **kwargs)
    is_cast = kwargs.get("dtype") not in (None, input.dtype)
    return NotImplemented if is_cast or result.shape != input.shape else input.copy_(result)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    composed({f"fft.{_name}2": partial(_transform, _name, (-2, -1))})
    composed({f"fft.{_name}n": partial(_transform, _name, None)})
composed({f"{name}_": partial(_in_place, getattr(torch, name)) for name in _IN_PLACE.split()})
composed(
    {
        "diff": _diff,
        "trapezoid trapz": partial(_trapezoid, torch.sum),
        "cumulative_trapezoid": partial(_trapezoid, torch.cumsum),
        "cosine_similarity": _cosine_similarity,
        "pairwise_distance": _pairwise_distance,
        "dist": lambda input, other, p=2: vector_norm(input - other, p),
        "renorm": _renorm,
        "vdot": lambda input, other: torch.dot(_conjugate(input), other),
        "linalg.vecdot": _vecdot,
        "linalg.matmul": lambda input, other: torch.matmul(input, other),
        "linalg.multi_dot": _multi_dot,
        "linalg.matrix_norm": _matrix_norm,
        "cross": _cross,
        "bincount": _bincount,
        "cov": _covariance,
        "corrcoef": _correlation,
        "special.softmax": lambda input, dim, dtype=None: torch.softmax(input, dim, dtype),
        "special.log_softmax": lambda input, dim, dtype=None: torch.log_softmax(input, dim, dtype),
        "allclose": lambda *args, **kwargs: bool(torch.all(torch.isclose(*args, **kwargs))),
        "equal": lambda input, other: (
            tuple(input.shape) == tuple(other.shape) and bool(torch.all(torch.eq(input, other)))
        ),
    }
)
