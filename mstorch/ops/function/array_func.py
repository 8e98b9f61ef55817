"""Making, reshaping and joining tensors, as functions."""

# ruff: noqa: F403, F405

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import map_tensors
from ..._runtime.dispatch import dispatch
from ...common._methods import WIDER
from ...common.sparse_tensor import RowTensor
from .. import operations as P
from .._types import DTypeLike, Ints, Operand, Result, Sizes
from ..operations._arguments import also, ints
from ._table import UNSET, given, ours
from .index_func import *

_select = P.Select()
_assign = P.Assign()
_assign_add = P.AssignAdd()
_assign_sub = P.AssignSub()
_shape = P.Shape()
_dtype = P.DType()
_rank = P.Rank()
_size = P.Size()
_fill = P.Fill()
_cast = P.Cast()
_identity = P.Identity()
_reshape = P.Reshape()
_transpose = P.Transpose()
_zeros = P.Zeros()
_ones = P.Ones()
_stop_gradient = P.StopGradient()
_depend = P.Depend()
_dyn_shape = P.TensorShape()
_scalar_to_tensor = P.ScalarToTensor()
_scalar_to_array = P.ScalarToArray()
_tuple_to_array = P.TupleToArray()
_masked_fill = P.MaskedFill()
_tile = P.Tile()
_diag = P.Diag()
_print = P.Print()


def select(condition: Operand, input: Operand, other: Operand) -> Result:
    """Elements of `input` where `condition` is true, and of `other` elsewhere."""
    return _select(condition, input, other)


where = select


def assign(variable: torch.Tensor, value: Operand) -> Result:
    """Overwrites `variable` with `value`, in place."""
    return _assign(variable, value)


def assign_add(variable: torch.Tensor, value: Operand) -> Result:
    """Adds `value` to `variable`, in place."""
    return _assign_add(variable, value)


def assign_sub(variable: torch.Tensor, value: Operand) -> Result:
    """Subtracts `value` from `variable`, in place."""
    return _assign_sub(variable, value)


def shape(input_x: Any) -> tuple[int, ...]:
    """The global shape, as a tuple."""
    return _shape(input_x)


def dtype(x: Any = UNSET, *, input_x: Any = UNSET) -> torch.dtype:
    """The data type of a tensor."""
    return _dtype(given("x or input_x", x, input_x))


def rank(input_x: Any) -> int:
    """The number of dimensions of a tensor."""
    return _rank(input_x)


def size(input_x: torch.Tensor) -> int:
    """The number of elements in the global tensor."""
    return _size(input_x)


def fill(type: DTypeLike, shape: Sizes, value: Operand) -> Result:
    """A tensor of the given type and shape, filled with one value."""
    return _fill(type, shape, value)


def cast(input: Operand | RowTensor, dtype: DTypeLike) -> Any:
    """A tensor, RowTensor or number converted to a data type."""
    return _cast(input, dtype)


def identity(x: Operand = UNSET, *, input_x: Operand = UNSET) -> Any:
    """A copy of a tensor. A RowTensor is returned as it is, and so is a tuple of gradients."""
    value = given("x or input_x", x, input_x)
    return value if isinstance(value, (tuple, list)) else _identity(value)


def reshape(input: torch.Tensor, shape: Sizes) -> Result:
    """The elements in a new global shape. They stay sharded where the blocks coincide."""
    return _reshape(input, shape)


def transpose(input: torch.Tensor, dims: Sizes = UNSET, *, input_perm: Sizes = UNSET) -> Result:
    """Reorders the dimensions by a full permutation."""
    return _transpose(input, given("dims or input_perm", dims, input_perm))


def permute(input: torch.Tensor, axis: Sizes) -> Result:
    """Reorders the dimensions by a full permutation."""
    return _transpose(input, axis)


def zeros(size: Sizes, dtype: DTypeLike | None = None) -> Result:
    """A tensor of zeros, float32 by default."""
    return _zeros(size, dtype)


def ones(shape: Sizes, dtype: DTypeLike | None = None) -> Result:
    """A tensor of ones, float32 by default."""
    return _ones(shape, dtype)


def stop_gradient(value: Any) -> Any:
    """A tensor, or a nest of tensors, through which no gradient flows."""
    return _stop_gradient(value)


def depend(value: Any, expr: Any) -> Any:
    """`value`. Operators run in the order of the program, so `expr` has run already."""
    return _depend(value, expr)


def dyn_shape(input_x: torch.Tensor) -> Result:
    """The global shape, as an int64 tensor."""
    return _dyn_shape(input_x)


def scalar_to_tensor(input_x: Operand, dtype: DTypeLike = torch.float32) -> Result:
    """A number as a tensor without dimensions, float32 by default."""
    return _scalar_to_tensor(input_x, dtype)


def scalar_to_array(input_x: Operand) -> Result:
    """A number as a tensor: int32 for an integer, and otherwise float32."""
    return _scalar_to_array(input_x)


def tuple_to_array(input_x: Operand) -> Result:
    """A tuple of numbers as a tensor: int32 for integers, and otherwise float32."""
    return _tuple_to_array(input_x)


def masked_fill(input_x: torch.Tensor, mask: torch.Tensor, value: Operand) -> Result:
    """A copy that holds `value` where `mask` is true."""
    return _masked_fill(input_x, mask, value)


def tile(input: torch.Tensor, dims: Sizes = UNSET, *, multiples: Sizes = UNSET) -> Result:
    """Repeats a tensor the given number of times along each axis."""
    return _tile(input, given("dims or multiples", dims, multiples))


def diag(input: torch.Tensor) -> Result:
    """For an input of shape s, a tensor of shape s + s with the input on its diagonal."""
    return _diag(input)


def numel(input: torch.Tensor) -> int:
    """The number of elements in the global tensor."""
    return _size(input)


def print_(input: Any = UNSET, *more: Any) -> None:
    """Prints global values, one per line, so every rank must call it. A dry run prints nothing."""
    return _print() if input is UNSET else _print(input, *more)


def is_tensor(obj: Any) -> bool:
    """Whether `obj` is a tensor, of mstorch or of torch."""
    return isinstance(obj, torch.Tensor)


def full(size: Sizes, fill_value: Operand, *, dtype: DTypeLike | None = None) -> Result:
    """A tensor filled with one value. As in MindSpore, it is int64 unless `dtype` is given."""
    return fill(dtype or torch.int64, size, fill_value)


def full_like(
    input: torch.Tensor, fill_value: Operand, *, dtype: torch.dtype | None = None
) -> Result:
    """A tensor with the shape of `input`, filled with one value."""
    return dispatch(torch.full_like, (input, fill_value), {"dtype": dtype})


def eye(n: int, m: int | None = None, dtype: DTypeLike | None = None) -> Result:
    """An `n` by `m` identity matrix, square and float32 by default."""
    return P.Eye()(n, n if m is None else m, dtype or torch.float32)


def one_hot(
    indices: torch.Tensor,
    depth: int | torch.Tensor,
    on_value: Operand = 1,
    off_value: Operand = 0,
    axis: int = -1,
) -> Result:
    """Encodes each index as `depth` values along a new axis, of which one is `on_value`."""
    return P.OneHot(axis)(indices, depth, on_value, off_value)


def sequence_mask(lengths: torch.Tensor, maxlen: int | None = None) -> Result:
    """Adds a last axis of `maxlen` booleans, of which the first `lengths` are true."""
    steps = torch.arange(int(lengths.max() if maxlen is None else maxlen), device=lengths.device)
    return ours(lengths).unsqueeze(-1) > steps


def meshgrid(*inputs: torch.Tensor, indexing: str = "xy") -> tuple[Result, ...]:
    """Coordinate grids from vectors. With "xy" indexing, the first two axes are swapped."""
    return P.Meshgrid(indexing)(inputs)


def zeros_like(input: torch.Tensor, *, dtype: torch.dtype | None = None) -> Result:
    """Zeros with the shape, and by default the type, of `input`."""
    return dispatch(torch.zeros_like, (input,), {"dtype": dtype})


def ones_like(input: torch.Tensor, *, dtype: torch.dtype | None = None) -> Result:
    """Ones with the shape, and by default the type, of `input`."""
    return dispatch(torch.ones_like, (input,), {"dtype": dtype})


def cat(tensors: Sequence[torch.Tensor], axis: int = 0) -> Result:
    """Joins tensors along an existing axis."""
    return P.Concat(axis)(tensors)


concat = cat


def stack(tensors: Sequence[torch.Tensor], axis: int = 0) -> Result:
    """Joins tensors of one shape along a new axis."""
    return P.Stack(axis)(tensors)


def _at_least(ndim: int, tensors: Sequence[Any]) -> list[Any]:
    return [t if t.ndim >= ndim else reshape(t, (1,) * (ndim - t.ndim) + t.shape) for t in tensors]


def hstack(tensors: Sequence[torch.Tensor]) -> Result:
    """Joins tensors along axis 1, or vectors end to end."""
    return cat(_at_least(1, tensors), int(tensors[0].ndim > 1))


def vstack(inputs: Sequence[torch.Tensor]) -> Result:
    """Joins tensors along axis 0. A vector counts as one row."""
    return cat(_at_least(2, inputs))


def dstack(tensors: Sequence[torch.Tensor]) -> Result:
    """Joins tensors along axis 2, which is added where it is missing."""
    return cat([t if t.ndim > 2 else t.unsqueeze(2) for t in _at_least(2, tensors)], 2)


def column_stack(tensors: Sequence[torch.Tensor]) -> Result:
    """Joins tensors along axis 1. A vector counts as one column."""
    return cat([t if t.ndim > 1 else reshape(t, (-1, 1)) for t in tensors], 1)


def unstack(input_x: torch.Tensor, axis: int = 0) -> tuple[Result, ...]:
    """The slices of a tensor along an axis, each without that axis."""
    return P.Unstack(axis)(input_x)


def unbind(input: torch.Tensor, dim: int = 0) -> tuple[Result, ...]:
    """The slices of a tensor along a dimension, each without that dimension."""
    return unstack(input, dim)


def split(tensor: Operand, split_size_or_sections: Ints, axis: int = 0) -> tuple[Result, ...]:
    """Splits an axis into pieces of one size, or of the listed sizes."""
    return ours(tensor).split(split_size_or_sections, axis)


def chunk(input: torch.Tensor, chunks: int, axis: int = 0) -> tuple[Result, ...]:
    """Splits an axis into at most `chunks` pieces of one size. The last may be smaller."""
    return dispatch(torch.chunk, (input, chunks, axis))


def tensor_split(
    input: torch.Tensor, indices_or_sections: Sizes, axis: int = 0
) -> tuple[Result, ...]:
    """Splits an axis into a number of nearly equal pieces, or at the listed indices."""
    return dispatch(torch.tensor_split, (input, indices_or_sections, axis))


def hsplit(input: torch.Tensor, indices_or_sections: Sizes) -> tuple[Result, ...]:
    """`tensor_split` along axis 1."""
    return tensor_split(input, indices_or_sections, 1)


def vsplit(input: torch.Tensor, indices_or_sections: Sizes) -> tuple[Result, ...]:
    """`tensor_split` along axis 0."""
    return tensor_split(input, indices_or_sections, 0)


def dsplit(input: torch.Tensor, indices_or_sections: Sizes) -> tuple[Result, ...]:
    """`tensor_split` along axis 2."""
    return tensor_split(input, indices_or_sections, 2)


def expand_dims(input_x: torch.Tensor, axis: int) -> Result:
    """Inserts a dimension of size 1 at `axis`."""
    return P.ExpandDims()(input_x, axis)


def unsqueeze(input: torch.Tensor, dim: int) -> Result:
    """Inserts a dimension of size 1 at `dim`."""
    return expand_dims(input, dim)


def squeeze(input: Operand, axis: Ints | None = None) -> Result:
    """Removes dimensions of size 1: those in `axis`, or by default all."""
    return ours(input).squeeze(axis)


def flatten(
    input: torch.Tensor, order: str = "C", *, start_dim: int = 1, end_dim: int = -1
) -> Result:
    """Merges the dimensions from `start_dim` to `end_dim`. By default, axis 0 is kept."""
    if len(input.shape) < 2 and start_dim == 1:
        return reshape(input, (-1,))
    return ours(input).flatten(start_dim, end_dim, order=order)


def broadcast_to(input: torch.Tensor, shape: Sequence[int]) -> Result:
    """Broadcasts a tensor to `shape`, in which -1 keeps a dimension's size."""
    return dispatch(torch.broadcast_to, (input, ints(shape)))


def ravel(input: torch.Tensor) -> Result:
    """All elements as a vector, in row-major order."""
    return reshape(input, (-1,))


def swapaxes(input: torch.Tensor, axis0: int, axis1: int) -> Result:
    """Exchanges two axes."""
    return dispatch(torch.transpose, (input, axis0, axis1))


def swapdims(input: torch.Tensor, dim0: int, dim1: int) -> Result:
    """Exchanges two dimensions."""
    return swapaxes(input, dim0, dim1)


def movedim(x: torch.Tensor, source: Ints, destination: Ints) -> Result:
    """Puts the `source` dimensions at `destination`, and keeps the others in order."""
    return dispatch(torch.movedim, (x, source, destination))


moveaxis = movedim


def t(input: torch.Tensor) -> Result:
    """The transpose of a matrix. A tensor with fewer dimensions is unchanged."""
    return dispatch(torch.t, (input,))


@also(dim="axis")
def repeat_interleave(input: Operand, repeats: Sizes, axis: int | None = None) -> Result:
    """Repeats each element along `axis` (or `dim`), by default of the flattened tensor."""
    return WIDER["repeat_interleave"](ours(input), repeats, axis)


def repeat_elements(x: torch.Tensor, rep: int, axis: int = 0) -> Result:
    """Repeats each element `rep` times along an axis."""
    return repeat_interleave(x, rep, axis)


def flip(input: torch.Tensor, dims: Sequence[int]) -> Result:
    """Reverses the order of the elements along the given axes."""
    return P.ReverseV2(dims)(input)


def reverse(x: torch.Tensor, axis: Sequence[int]) -> Result:
    """Reverses the order of the elements along the given axes."""
    return flip(x, axis)


def fliplr(input: torch.Tensor) -> Result:
    """Reverses axis 1."""
    return flip(input, (1,))


def flipud(input: torch.Tensor) -> Result:
    """Reverses axis 0."""
    return flip(input, (0,))


def roll(input: torch.Tensor, shifts: Sizes, dims: Sizes | None = None) -> Result:
    """Shifts elements cyclically along `dims`, or along the flattened tensor if there are none."""
    return P.Roll(shifts, dims)(input)


def tril(input: torch.Tensor, diagonal: int = 0) -> Result:
    """Zeroes the elements above a diagonal of the last two dimensions."""
    return P.Tril(diagonal)(input)


def triu(input: torch.Tensor, diagonal: int = 0) -> Result:
    """Zeroes the elements below a diagonal of the last two dimensions."""
    return P.Triu(diagonal)(input)


def diagonal(input: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Result:
    """A diagonal of two dimensions, which becomes the last axis."""
    return dispatch(torch.diagonal, (input, offset, dim1, dim2))


def trace(input: torch.Tensor) -> Result:
    """The sum of a matrix's diagonal, in the matrix's type."""
    return dispatch(torch.trace, (input,)).to(input.dtype)


# MindSpore keeps the gathers and scatters in this module too.


def reverse_sequence(
    x: torch.Tensor, seq_lengths: Sizes, seq_dim: int, batch_dim: int = 0
) -> Result:
    """Reverses the first `seq_lengths[i]` steps of each sequence `i`."""
    return P.ReverseSequence(seq_dim, batch_dim)(x, seq_lengths)


def mixed_precision_cast(dtype: DTypeLike, x: Any) -> Any:
    """A tensor, or a nest of them, with those of a floating type cast to `dtype`."""
    return map_tensors(lambda t: P.Cast()(t, dtype) if t.is_floating_point() else t, x)


__all__ = [
    "argwhere", "assign", "assign_add", "assign_sub", "bincount", "broadcast_to", "cast", "cat",
    "chunk", "column_stack", "concat", "depend", "diag", "diagonal", "dsplit", "dstack", "dtype",
    "dyn_shape", "expand_dims", "eye", "fill", "flatten", "flip", "fliplr", "flipud", "full",
    "full_like", "gather", "gather_d", "gather_elements", "gather_nd", "hsplit", "hstack",
    "identity", "index_add", "index_fill", "index_select", "inplace_add", "inplace_index_add",
    "inplace_sub", "inplace_update", "is_tensor", "masked_fill", "masked_select", "meshgrid",
    "mixed_precision_cast", "moveaxis", "movedim", "narrow", "nonzero", "numel", "one_hot", "ones",
    "ones_like", "permute", "print_", "rank", "ravel", "repeat_elements", "repeat_interleave",
    "reshape", "reverse", "reverse_sequence", "roll", "scalar_to_array", "scalar_to_tensor",
    "scatter", "scatter_add", "scatter_div", "scatter_max", "scatter_min", "scatter_mul",
    "scatter_nd", "scatter_nd_add", "scatter_nd_div", "scatter_nd_max", "scatter_nd_min",
    "scatter_nd_mul", "scatter_nd_sub", "scatter_nd_update", "scatter_sub", "scatter_update",
    "searchsorted", "select", "sequence_mask", "shape", "size", "slice", "split", "squeeze",
    "stack", "stop_gradient", "strided_slice", "swapaxes", "swapdims", "t", "tensor_scatter_add",
    "tensor_scatter_div", "tensor_scatter_elements", "tensor_scatter_max", "tensor_scatter_min",
    "tensor_scatter_mul", "tensor_scatter_sub", "tensor_scatter_update", "tensor_slice",
    "tensor_split", "tile", "trace", "transpose", "tril", "triu", "tuple_to_array", "unbind",
    "uniform_candidate_sampler", "unique", "unsorted_segment_max", "unsorted_segment_min",
    "unsorted_segment_prod", "unsorted_segment_sum", "unsqueeze", "unstack", "vsplit", "vstack",
    "where", "zeros", "zeros_like",
]  # fmt: skip
