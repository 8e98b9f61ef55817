"""Making, reshaping and joining tensors, as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ...common._methods import WIDER
from .. import operations as P
from ..operations._arguments import also, ints
from ..operations._table import defined_in
from . import index_func
from ._table import functional, ours
from .index_func import *  # noqa: F403

select = where = functional(P.Select, "condition input other")
assign = functional(P.Assign, "variable value")
assign_add = functional(P.AssignAdd, "variable value")
assign_sub = functional(P.AssignSub, "variable value")
shape = functional(P.Shape, "input_x")
dtype = functional(P.DType, "x|input_x")
rank = functional(P.Rank, "input_x")
size = functional(P.Size, "input_x")
fill = functional(P.Fill, "type shape value")
cast = functional(P.Cast, "input dtype")
identity = functional(P.Identity, "x|input_x")
reshape = functional(P.Reshape, "input shape")
transpose = functional(P.Transpose, "input dims|input_perm")
permute = functional(P.Transpose, "input axis")
zeros = functional(P.Zeros, "size dtype")
ones = functional(P.Ones, "shape dtype")
stop_gradient = functional(P.StopGradient, "value")
depend = functional(P.Depend, "value expr")
dyn_shape = functional(P.TensorShape, "input_x")
scalar_to_tensor = functional(P.ScalarToTensor, "input_x dtype")
scalar_to_array = functional(P.ScalarToArray, "input_x")
tuple_to_array = functional(P.TupleToArray, "input_x")
masked_fill = functional(P.MaskedFill, "input_x mask value")
tile = functional(P.Tile, "input dims|multiples")
diag = functional(P.Diag)
numel = functional(P.Size)
print_ = functional(P.Print)


def is_tensor(obj: Any) -> bool:
    return isinstance(obj, torch.Tensor)


def full(size: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    """As in MindSpore, the type is int64 unless it is given, whatever the value."""
    return fill(dtype or torch.int64, size, fill_value)


def full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.full_like, (input, fill_value), {"dtype": dtype})


def eye(n: int, m: int | None = None, dtype: Any = None) -> Any:
    return P.Eye()(n, n if m is None else m, dtype or torch.float32)


def one_hot(indices: Any, depth: Any, on_value: Any = 1, off_value: Any = 0, axis: int = -1) -> Any:
    return P.OneHot(axis)(indices, depth, on_value, off_value)


def sequence_mask(lengths: Any, maxlen: int | None = None) -> Any:
    steps = torch.arange(int(lengths.max() if maxlen is None else maxlen), device=lengths.device)
    return ours(lengths).unsqueeze(-1) > steps


def meshgrid(*inputs: Any, indexing: str = "xy") -> Any:
    return P.Meshgrid(indexing)(inputs)


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.zeros_like, (input,), {"dtype": dtype})


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.ones_like, (input,), {"dtype": dtype})


def cat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Concat(axis)(tensors)


concat = cat


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Stack(axis)(tensors)


def _at_least(ndim: int, tensors: Sequence[Any]) -> list[Any]:
    return [t if t.ndim >= ndim else reshape(t, (1,) * (ndim - t.ndim) + t.shape) for t in tensors]


def hstack(tensors: Sequence[Any]) -> Any:
    return cat(_at_least(1, tensors), int(tensors[0].ndim > 1))


def vstack(inputs: Sequence[Any]) -> Any:
    return cat(_at_least(2, inputs))


def dstack(tensors: Sequence[Any]) -> Any:
    return cat([t if t.ndim > 2 else t.unsqueeze(2) for t in _at_least(2, tensors)], 2)


def column_stack(tensors: Sequence[Any]) -> Any:
    return cat([t if t.ndim > 1 else reshape(t, (-1, 1)) for t in tensors], 1)


def unstack(input_x: Any, axis: int = 0) -> Any:
    return P.Unstack(axis)(input_x)


def unbind(input: Any, dim: int = 0) -> Any:
    return unstack(input, dim)


def split(tensor: Any, split_size_or_sections: Any, axis: int = 0) -> Any:
    return ours(tensor).split(split_size_or_sections, axis)


def chunk(input: Any, chunks: int, axis: int = 0) -> Any:
    return dispatch(torch.chunk, (input, chunks, axis))


def tensor_split(input: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    return dispatch(torch.tensor_split, (input, indices_or_sections, axis))


def hsplit(input: Any, indices_or_sections: Any) -> Any:
    return tensor_split(input, indices_or_sections, 1)


def vsplit(input: Any, indices_or_sections: Any) -> Any:
    return tensor_split(input, indices_or_sections, 0)


def dsplit(input: Any, indices_or_sections: Any) -> Any:
    return tensor_split(input, indices_or_sections, 2)


def expand_dims(input_x: Any, axis: int) -> Any:
    return P.ExpandDims()(input_x, axis)


def unsqueeze(input: Any, dim: int) -> Any:
    return expand_dims(input, dim)


def squeeze(input: Any, axis: Any = None) -> Any:
    return ours(input).squeeze(axis)


def flatten(input: Any, order: str = "C", *, start_dim: int = 1, end_dim: int = -1) -> Any:
    if len(input.shape) < 2 and start_dim == 1:
        return reshape(input, (-1,))
    return ours(input).flatten(start_dim, end_dim, order=order)


def broadcast_to(input: Any, shape: Sequence[int]) -> Any:
    return dispatch(torch.broadcast_to, (input, ints(shape)))


def ravel(input: Any) -> Any:
    return reshape(input, (-1,))


def swapaxes(input: Any, axis0: int, axis1: int) -> Any:
    return dispatch(torch.transpose, (input, axis0, axis1))


def swapdims(input: Any, dim0: int, dim1: int) -> Any:
    return swapaxes(input, dim0, dim1)


def movedim(x: Any, source: Any, destination: Any) -> Any:
    return dispatch(torch.movedim, (x, source, destination))


moveaxis = movedim


def t(input: Any) -> Any:
    return dispatch(torch.t, (input,))


@also(dim="axis")
def repeat_interleave(input: Any, repeats: Any, axis: int | None = None) -> Any:
    return WIDER["repeat_interleave"](ours(input), repeats, axis)


def repeat_elements(x: Any, rep: int, axis: int = 0) -> Any:
    return repeat_interleave(x, rep, axis)


def flip(input: Any, dims: Sequence[int]) -> Any:
    return P.ReverseV2(dims)(input)


def reverse(x: Any, axis: Sequence[int]) -> Any:
    return flip(x, axis)


def fliplr(input: Any) -> Any:
    return flip(input, (1,))


def flipud(input: Any) -> Any:
    return flip(input, (0,))


def roll(input: Any, shifts: Any, dims: Any = None) -> Any:
    return P.Roll(shifts, dims)(input)


def tril(input: Any, diagonal: int = 0) -> Any:
    return P.Tril(diagonal)(input)


def triu(input: Any, diagonal: int = 0) -> Any:
    return P.Triu(diagonal)(input)


def diagonal(input: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    return dispatch(torch.diagonal, (input, offset, dim1, dim2))


def trace(input: Any) -> Any:
    return dispatch(torch.trace, (input,)).to(input.dtype)


# MindSpore keeps the gathers and scatters in this module too.
__all__ = defined_in(globals()) + index_func.__all__
