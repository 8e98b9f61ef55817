"""Slicing, gathering and scattering as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._types import Ints, Operand, Result, Scalar, Sizes
from ._table import UNSET, given, ours

_scatter_update = P.ScatterUpdate()
_scatter_add = P.ScatterAdd()
_scatter_sub = P.ScatterSub()
_scatter_mul = P.ScatterMul()
_scatter_div = P.ScatterDiv()
_scatter_max = P.ScatterMax()
_scatter_min = P.ScatterMin()
_scatter_nd_update = P.ScatterNdUpdate()
_scatter_nd_add = P.ScatterNdAdd()
_scatter_nd_sub = P.ScatterNdSub()
_scatter_nd_mul = P.ScatterNdMul()
_scatter_nd_div = P.ScatterNdDiv()
_scatter_nd_max = P.ScatterNdMax()
_scatter_nd_min = P.ScatterNdMin()
_tensor_scatter_update = P.TensorScatterUpdate()
_tensor_scatter_add = P.TensorScatterAdd()
_tensor_scatter_sub = P.TensorScatterSub()
_tensor_scatter_mul = P.TensorScatterMul()
_tensor_scatter_div = P.TensorScatterDiv()
_tensor_scatter_max = P.TensorScatterMax()
_tensor_scatter_min = P.TensorScatterMin()
_slice = P.Slice()
_masked_select = P.MaskedSelect()
_argwhere = P.NonZero()
_gather_elements = P.GatherD()
_gather_nd = P.GatherNd()
_index_fill = P.IndexFill()
_unsorted_segment_sum = P.UnsortedSegmentSum()
_unsorted_segment_prod = P.UnsortedSegmentProd()
_unsorted_segment_max = P.UnsortedSegmentMax()
_unsorted_segment_min = P.UnsortedSegmentMin()
_scatter_nd = P.ScatterNd()


def slice(
    input_x: torch.Tensor = UNSET,
    begin: Sizes = UNSET,
    size: Sizes = UNSET,
    *,
    input: torch.Tensor = UNSET,
) -> Result:
    """The block of `size` that starts at `begin`. A size of -1 takes the rest of its axis."""
    return _slice(
        given("input_x or input", input_x, input), given("begin", begin), given("size", size)
    )


tensor_slice = slice


def masked_select(input: torch.Tensor, mask: torch.Tensor) -> Result:
    """The elements where `mask` is true, as a vector."""
    return _masked_select(input, mask)


def argwhere(input: torch.Tensor) -> Result:
    """The coordinates of the nonzero elements, one per row."""
    return _argwhere(input)


def gather_elements(
    input: torch.Tensor = UNSET,
    dim: int | torch.Tensor = UNSET,
    index: torch.Tensor = UNSET,
    *,
    x: torch.Tensor = UNSET,
) -> Result:
    """Picks an element along `dim` for each index, like `torch.gather`. Any axis may be sharded."""
    return _gather_elements(given("input or x", input, x), given("dim", dim), given("index", index))


gather_d = gather_elements


def gather_nd(input_x: torch.Tensor, indices: torch.Tensor) -> Result:
    """The entries at the coordinates in the last axis of `indices`, which cannot be sharded."""
    return _gather_nd(input_x, indices)


def index_fill(
    x: torch.Tensor, axis: int | torch.Tensor, index: torch.Tensor, value: Operand
) -> Result:
    """A copy that holds `value` at the given indices along an axis."""
    return _index_fill(x, axis, index, value)


def unsorted_segment_sum(
    input_x: torch.Tensor, segment_ids: torch.Tensor, num_segments: int | torch.Tensor
) -> Result:
    """The sum of the entries of each segment. Negative ids are left out."""
    return _unsorted_segment_sum(input_x, segment_ids, num_segments)


def unsorted_segment_prod(
    x: torch.Tensor, segment_ids: torch.Tensor, num_segments: int | torch.Tensor
) -> Result:
    """The product of the entries of each segment. Negative ids are left out."""
    return _unsorted_segment_prod(x, segment_ids, num_segments)


def unsorted_segment_max(
    x: torch.Tensor, segment_ids: torch.Tensor, num_segments: int | torch.Tensor
) -> Result:
    """The maximum of the entries of each segment. Negative ids are left out."""
    return _unsorted_segment_max(x, segment_ids, num_segments)


def unsorted_segment_min(
    x: torch.Tensor, segment_ids: torch.Tensor, num_segments: int | torch.Tensor
) -> Result:
    """The minimum of the entries of each segment. Negative ids are left out."""
    return _unsorted_segment_min(x, segment_ids, num_segments)


def scatter_nd(indices: torch.Tensor, updates: torch.Tensor, shape: Sizes) -> Result:
    """Zeros of a shape, with the updates added at the coordinates."""
    return _scatter_nd(indices, updates, shape)


def scatter_update(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Writes `updates` to the rows that `indices` lists, in place."""
    return _scatter_update(input_x, indices, updates)


def scatter_add(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Adds `updates` to the rows that `indices` lists, in place."""
    return _scatter_add(input_x, indices, updates)


def scatter_sub(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Subtracts `updates` from the rows that `indices` lists, in place."""
    return _scatter_sub(input_x, indices, updates)


def scatter_mul(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Multiplies the rows that `indices` lists by `updates`, in place."""
    return _scatter_mul(input_x, indices, updates)


def scatter_div(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Divides the rows that `indices` lists by `updates`, in place."""
    return _scatter_div(input_x, indices, updates)


def scatter_max(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the maximum with `updates` at the rows that `indices` lists, in place."""
    return _scatter_max(input_x, indices, updates)


def scatter_min(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the minimum with `updates` at the rows that `indices` lists, in place."""
    return _scatter_min(input_x, indices, updates)


def scatter_nd_update(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Writes `updates` to the entries whose coordinates are in `indices`, in place."""
    return _scatter_nd_update(input_x, indices, updates)


def scatter_nd_add(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Adds `updates` to the entries whose coordinates are in `indices`, in place."""
    return _scatter_nd_add(input_x, indices, updates)


def scatter_nd_sub(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Subtracts `updates` from the entries whose coordinates are in `indices`, in place."""
    return _scatter_nd_sub(input_x, indices, updates)


def scatter_nd_mul(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Multiplies the entries whose coordinates are in `indices` by `updates`, in place."""
    return _scatter_nd_mul(input_x, indices, updates)


def scatter_nd_div(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Divides the entries whose coordinates are in `indices` by `updates`, in place."""
    return _scatter_nd_div(input_x, indices, updates)


def scatter_nd_max(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the maximum with `updates` at the coordinates in `indices`, in place."""
    return _scatter_nd_max(input_x, indices, updates)


def scatter_nd_min(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the minimum with `updates` at the coordinates in `indices`, in place."""
    return _scatter_nd_min(input_x, indices, updates)


def tensor_scatter_update(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Writes `updates` to a copy's entries whose coordinates are in `indices`."""
    return _tensor_scatter_update(input_x, indices, updates)


def tensor_scatter_add(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Adds `updates` to a copy's entries whose coordinates are in `indices`."""
    return _tensor_scatter_add(input_x, indices, updates)


def tensor_scatter_sub(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Subtracts `updates` from a copy's entries whose coordinates are in `indices`."""
    return _tensor_scatter_sub(input_x, indices, updates)


def tensor_scatter_mul(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Multiplies a copy's entries whose coordinates are in `indices` by `updates`."""
    return _tensor_scatter_mul(input_x, indices, updates)


def tensor_scatter_div(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Divides a copy's entries whose coordinates are in `indices` by `updates`."""
    return _tensor_scatter_div(input_x, indices, updates)


def tensor_scatter_max(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the maximum with `updates` at the coordinates in `indices`, in a copy."""
    return _tensor_scatter_max(input_x, indices, updates)


def tensor_scatter_min(
    input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, use_locking: bool = False
) -> Result:
    """Takes the minimum with `updates` at the coordinates in `indices`, in a copy."""
    return _tensor_scatter_min(input_x, indices, updates)


def strided_slice(
    input_x: torch.Tensor,
    begin: Sizes,
    end: Sizes,
    strides: Sizes,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Result:
    """Slices several axes. Bit `i` of a mask applies to entry `i` of the bounds."""
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return P.StridedSlice(*masks)(input_x, begin, end, strides)


def narrow(input: torch.Tensor, axis: int, start: int, length: int) -> Result:
    """The `length` entries along an axis that begin at `start`."""
    return dispatch(torch.narrow, (input, axis, start, length))


def index_select(input: torch.Tensor, axis: int, index: torch.Tensor) -> Result:
    """The entries at `index` along an axis."""
    return dispatch(torch.index_select, (input, axis, index))


def gather(
    input_params: torch.Tensor, input_indices: Operand, axis: int, batch_dims: int = 0
) -> Result:
    """The entries of a table along an axis. Negative indices count from the end."""
    return P.Gather(batch_dims)(input_params, input_indices, axis)


def nonzero(input: torch.Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the nonzero elements: one per row, or a tensor for each dimension."""
    found = argwhere(input)
    return found.unbind(1) if as_tuple else found


def unique(input: torch.Tensor) -> tuple[Result, Result]:
    """The distinct values in order of appearance, and each element's position among them."""
    if input.ndim == 1:
        return P.Unique()(input)
    values, positions = P.Unique()(ours(input).reshape(-1))
    return values, positions.reshape(input.shape)


def searchsorted(
    sorted_sequence: torch.Tensor,
    values: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> Result:
    """The positions at which inserting `values` keeps the last axis sorted."""
    options = {"out_int32": out_int32, "right": right, "side": side, "sorter": sorter}
    return dispatch(torch.searchsorted, (sorted_sequence, values), options)


def bincount(
    input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> Result:
    """How often each integer occurs, or its total weight. As in MindSpore, it is float32."""
    return dispatch(torch.bincount, (input, weights, minlength)).float()


def tensor_scatter_elements(
    input_x: torch.Tensor,
    indices: torch.Tensor,
    updates: torch.Tensor,
    axis: int = 0,
    reduction: str = "none",
) -> Result:
    """A copy with `updates` written or combined along an axis, like `torch.scatter`."""
    return P.TensorScatterElements(axis, reduction)(input_x, indices, updates)


def scatter(input: torch.Tensor, axis: int, index: torch.Tensor, src: Scalar) -> Result:
    """A copy with `src`, a tensor or a number, written at `index` along an axis."""
    if not isinstance(src, torch.Tensor):
        src = torch.full_like(index, src, dtype=input.dtype)
    return tensor_scatter_elements(input, index, src, axis)


def inplace_add(x: torch.Tensor, v: torch.Tensor, indices: Ints) -> Result:
    """Adds `v` to the given rows of a copy. Despite the name, `x` is unchanged."""
    return P.InplaceAdd(indices)(x, v)


def inplace_sub(x: torch.Tensor, v: torch.Tensor, indices: Ints) -> Result:
    """Subtracts `v` from the given rows of a copy. Despite the name, `x` is unchanged."""
    return P.InplaceSub(indices)(x, v)


def inplace_update(x: torch.Tensor, v: torch.Tensor, indices: Sizes) -> Result:
    """A copy of `x` with the given rows replaced by `v`. Despite the name, `x` is unchanged."""
    return P.InplaceUpdateV2()(x, indices, v)


def index_add(
    x: torch.Tensor,
    indices: torch.Tensor,
    y: torch.Tensor,
    axis: int,
    use_lock: bool = True,
    check_index_bound: bool = True,
) -> Result:
    """Adds `y` to the entries along an axis, in place. The indices are always checked."""
    return P.IndexAdd(axis, use_lock, check_index_bound)(x, indices, y)


def inplace_index_add(
    var: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor, axis: int
) -> Result:
    """Adds `updates` to the entries at `indices` along an axis, in place."""
    return index_add(var, indices, updates, axis)


def uniform_candidate_sampler(
    true_classes: torch.Tensor,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    remove_accidental_hits: bool = False,
) -> tuple[Result, Result, Result]:
    """Classes drawn evenly from `range(range_max)`, the same on every rank, and expected counts."""
    options = num_true, num_sampled, unique, range_max, seed, remove_accidental_hits
    return P.UniformCandidateSampler(*options)(true_classes)


__all__ = [
    "argwhere", "bincount", "gather", "gather_d", "gather_elements", "gather_nd", "index_add",
    "index_fill", "index_select", "inplace_add", "inplace_index_add", "inplace_sub",
    "inplace_update", "masked_select", "narrow", "nonzero", "scatter", "scatter_add", "scatter_div",
    "scatter_max", "scatter_min", "scatter_mul", "scatter_nd", "scatter_nd_add", "scatter_nd_div",
    "scatter_nd_max", "scatter_nd_min", "scatter_nd_mul", "scatter_nd_sub", "scatter_nd_update",
    "scatter_sub", "scatter_update", "searchsorted", "slice", "strided_slice", "tensor_scatter_add",
    "tensor_scatter_div", "tensor_scatter_elements", "tensor_scatter_max", "tensor_scatter_min",
    "tensor_scatter_mul", "tensor_scatter_sub", "tensor_scatter_update", "tensor_slice",
    "uniform_candidate_sampler", "unique", "unsorted_segment_max", "unsorted_segment_min",
    "unsorted_segment_prod", "unsorted_segment_sum",
]  # fmt: skip
