"""Joins, splits, copies of views, and diagonals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import Function, map_tensors
from ..._runtime.dispatch import rewrite
from ..._sharding.signature import position
from ..arguments import Rewritten, composed

Tensors = Sequence[Tensor]

_VIEWS = "expand narrow permute split split_with_sizes squeeze t transpose unbind unfold unsqueeze"


def _copy(x: Tensor) -> Tensor:
    return torch.clone(x, memory_format=torch.contiguous_format)


def _copy_of_view(view: Function, input: Tensor, *args: object, **kwargs: object) -> object:
    return map_tensors(_copy, view(input, *args, **kwargs))


def _at_least(ndim: int, x: Tensor) -> Tensor:
    for dim in (0, 0, 2)[x.ndim : ndim]:
        x = torch.unsqueeze(x, dim)
    return x


def _all_at_least(ndim: int, *tensors: Tensor | Tensors) -> object:
    found = map_tensors(partial(_at_least, ndim), tensors[0] if len(tensors) == 1 else tensors)
    return found if isinstance(found, Tensor) else tuple(found)


def _joined(ndim: int, dim: int, tensors: Tensors) -> Tensor:
    tensors = [_at_least(ndim, t) for t in tensors]
    return torch.cat(tensors, min(dim, tensors[0].ndim - 1))


def _split(least: int, dim: int, input: Tensor, sections: int | Sequence[int]) -> object:
    dim = min(dim, input.ndim - 1)
    if input.ndim < least or isinstance(sections, Tensor):
        return NotImplemented
    if isinstance(sections, int) and (sections < 1 or input.shape[dim] % sections):
        return NotImplemented
    return torch.tensor_split(input, sections, dim)


def _adjoint(input: Tensor) -> Rewritten:
    return torch.conj(torch.transpose(input, -2, -1)) if input.ndim > 1 else NotImplemented


def _rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Rewritten:
    if len({dim % input.ndim for dim in dims}) != 2 or len(dims) != 2:
        return NotImplemented
    if k % 2:
        return torch.flip(input, [dims[k % 4 == 1]]).transpose(*dims)
    return torch.flip(input, tuple(dims)) if k % 4 else _copy(input)


def _sum_to_size(input: Tensor, *size: int | Sequence[int]) -> Rewritten:
    shape = tuple(n for part in size for n in (part if isinstance(part, Sequence) else [part]))
    wide = (1,) * (input.ndim - len(shape)) + shape
    if len(wide) != input.ndim or any(n not in (1, m) for n, m in zip(wide, input.shape)):
        return NotImplemented
    dims = [d for d, n in enumerate(input.shape) if n != wide[d] or d < input.ndim - len(shape)]
    return torch.sum(input, dims, True).reshape(shape) if dims else input


def _slice_scatter(
    input: Tensor,
    src: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Rewritten:
    at, span = position(dim, input.ndim), slice(start, end, step)
    shape = [len(range(n)[span]) if d == at else n for d, n in enumerate(input.shape)]
    if list(src.shape) != shape:
        return NotImplemented
    out = torch.clone(input)
    Tensor.__setitem__(out, (*[slice(None)] * at, span), src)
    return out


def _select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Rewritten:
    if src.ndim != input.ndim - 1 or not -input.shape[dim] <= index < input.shape[dim]:
        return NotImplemented
    start = index % input.shape[dim]
    return _slice_scatter(input, torch.unsqueeze(src, dim), dim, start, start + 1)


def _diagonal_places(x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    """The rows and columns of a diagonal in the last two dimensions."""
    row, column = max(-offset, 0), max(offset, 0)
    steps = torch.arange(max(min(x.shape[-2] - row, x.shape[-1] - column), 0), device=x.device)
    return steps + row, steps + column


def _diagonal_copy(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = torch.movedim(input, (dim1, dim2), (-2, -1))
    return x[(..., *_diagonal_places(x, offset))]


def _diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Rewritten:
    x = torch.clone(torch.movedim(input, (dim1, dim2), (-2, -1)))
    places = _diagonal_places(x, offset)
    if tuple(src.shape) != (*x.shape[:-2], len(places[0])):
        return NotImplemented
    Tensor.__setitem__(x, (..., *places), src.to(x.dtype))
    return torch.movedim(x, (-2, -1), (dim1, dim2))


def _diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    rows = F.pad(input, (max(-offset, 0), max(offset, 0)))
    steps = torch.arange(rows.shape[-1], device=input.device)
    out = torch.where(steps[:, None] + offset == steps, rows[..., None], input.new_zeros(()))
    return _copy(torch.movedim(out, (-2, -1), (dim1, dim2)))


def _diag(input: Tensor, diagonal: int = 0) -> Rewritten:
    if input.ndim > 2:
        return NotImplemented
    return (_diag_embed if input.ndim == 1 else _diagonal_copy)(input, diagonal)


def _block_diag(*tensors: Tensor) -> Rewritten:
    if any(t.ndim > 2 for t in tensors):
        return NotImplemented
    blocks, rows, start = [_at_least(2, t) for t in tensors], [], 0
    width = sum(block.shape[1] for block in blocks)
    for block in blocks:
        rows.append(F.pad(block, (start, width - start - block.shape[1])))
        start += block.shape[1]
    return torch.cat(rows)


def _kron(input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    left, right = ((1,) * (ndim - t.ndim) + tuple(t.shape) for t in (input, other))
    a = input.reshape([n for size in left for n in (size, 1)])
    b = other.reshape([n for size in right for n in (1, size)])
    return torch.mul(a, b).reshape([m * n for m, n in zip(left, right)])


def _cartesian_prod(*tensors: Tensor) -> Rewritten:
    if len(tensors) < 2 or any(t.ndim != 1 or t.dtype != tensors[0].dtype for t in tensors):
        return NotImplemented
    return torch.stack([t.reshape(-1) for t in torch.meshgrid(*tensors, indexing="ij")], 1)


def _combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Rewritten:
    if input.ndim != 1 or r < 1:
        return NotImplemented
    places = torch.combinations(torch.arange(len(input), device="cpu"), r, with_replacement)
    return input[places.to(input.device)]


def _shift(sign: int, input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    dims = range(input.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return torch.roll(input, [sign * (input.shape[d] // 2) for d in dims], list(dims))


def _take(input: Tensor, index: Tensor) -> Rewritten:
    return input.reshape(-1)[index] if index.dtype == torch.int64 else NotImplemented


def _put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Rewritten:
    if index.numel() != source.numel() or index.dtype != torch.int64:
        return NotImplemented
    flat = torch.index_put(input.reshape(-1), (index.reshape(-1),), source.reshape(-1), accumulate)
    return flat.reshape(input.shape)


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Rewritten:
    """Each chosen element reads the source at the number of chosen elements before it."""
    if mask.dtype != torch.bool or source.dtype != input.dtype or not source.numel():
        return NotImplemented
    input, mask = torch.broadcast_tensors(input, mask)
    counts, before = mask.long(), []
    for dim in reversed(range(mask.ndim)):
        before.append(torch.cumsum(counts, dim) - counts)
        counts = torch.sum(counts, dim, True)
    places = reduce(torch.add, before, torch.zeros_like(counts))
    return torch.where(mask, source.reshape(-1)[places * mask], input)


composed({f"{n}_copy": partial(_copy_of_view, getattr(Tensor, n)) for n in _VIEWS.split()})
composed({f"atleast_{ndim}d": partial(_all_at_least, ndim) for ndim in (1, 2, 3)})
composed(
    {
        "alias_copy": lambda input: _copy(input),
        "view_copy": lambda input, size: _copy(input).view(size),
        "unsafe_chunk": lambda input, chunks, dim=0: torch.chunk(input, chunks, dim),
        "unsafe_split": Tensor.split,
        "hstack": partial(_joined, 1, 1),
        "vstack row_stack": partial(_joined, 2, 0),
        "dstack": partial(_joined, 3, 2),
        "column_stack": lambda tensors: torch.cat(
            [t if t.ndim > 1 else t.reshape(t.numel(), 1) for t in tensors], 1
        ),
        "hsplit": partial(_split, 1, 1),
        "vsplit": partial(_split, 2, 0),
        "dsplit": partial(_split, 3, 2),
        "rot90": _rot90,
        "sum_to_size": _sum_to_size,
        "slice_scatter": _slice_scatter,
        "select_scatter": _select_scatter,
        "constant_pad_nd": lambda input, pad, value=0: F.pad(input, pad, value=value),
        "fill": lambda input, value: torch.clone(input).fill_(value),
        "diagonal_copy": _diagonal_copy,
        "diagonal_scatter": _diagonal_scatter,
        "diag_embed": _diag_embed,
        "diag": _diag,
        "diagflat": lambda input, offset=0: _diag_embed(input.reshape(-1), offset),
        "trace": lambda input: torch.sum(_diag(input)) if input.ndim == 2 else NotImplemented,
        "block_diag": _block_diag,
        "kron": _kron,
        "cartesian_prod": _cartesian_prod,
        "combinations": _combinations,
        "conj": lambda input: NotImplemented if input.is_complex() else input,
        "adjoint": _adjoint,
        "fft.fftshift": partial(_shift, 1),
        "fft.ifftshift": partial(_shift, -1),
        "take": _take,
        "put": _put,
        "masked_scatter": _masked_scatter,
    }
)

_ATTRIBUTES: dict[str, Function] = {
    "H": lambda x: _adjoint(x) if x.ndim == 2 else NotImplemented,
    "mH": _adjoint,
    "real": torch.real,
    "imag": torch.imag,
}
for _name, _compose in _ATTRIBUTES.items():
    rewrite(getattr(Tensor, _name).__get__)(_compose)
