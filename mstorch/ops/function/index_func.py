"""Slicing, gathering and scattering as functions."""

from __future__ import annotations

from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from .. import operations as P
from ..operations._table import defined_in
from ._table import functional, ours

slice = tensor_slice = functional(P.Slice, "input_x|input begin size")
masked_select = functional(P.MaskedSelect, "input mask")
argwhere = functional(P.NonZero)
gather_elements = gather_d = functional(P.GatherD, "input|x dim index")
gather_nd = functional(P.GatherNd, "input_x indices")
index_fill = functional(P.IndexFill, "x axis index value")
unsorted_segment_sum = functional(P.UnsortedSegmentSum, "input_x segment_ids num_segments")
unsorted_segment_prod = functional(P.UnsortedSegmentProd, "x segment_ids num_segments")
unsorted_segment_max = functional(P.UnsortedSegmentMax, "x segment_ids num_segments")
unsorted_segment_min = functional(P.UnsortedSegmentMin, "x segment_ids num_segments")
scatter_nd = functional(P.ScatterNd, "indices updates shape")


def _scatter(kind: Any) -> Any:
    primitive = kind()

    def scatter(input_x: Any, indices: Any, updates: Any, use_locking: bool = False) -> Any:
        return primitive(input_x, indices, updates)

    scatter.__doc__ = kind.__doc__
    return scatter


scatter_update = _scatter(P.ScatterUpdate)
scatter_add = _scatter(P.ScatterAdd)
scatter_sub = _scatter(P.ScatterSub)
scatter_mul = _scatter(P.ScatterMul)
scatter_div = _scatter(P.ScatterDiv)
scatter_max = _scatter(P.ScatterMax)
scatter_min = _scatter(P.ScatterMin)
scatter_nd_update = _scatter(P.ScatterNdUpdate)
scatter_nd_add = _scatter(P.ScatterNdAdd)
scatter_nd_sub = _scatter(P.ScatterNdSub)
scatter_nd_mul = _scatter(P.ScatterNdMul)
scatter_nd_div = _scatter(P.ScatterNdDiv)
scatter_nd_max = _scatter(P.ScatterNdMax)
scatter_nd_min = _scatter(P.ScatterNdMin)
tensor_scatter_update = _scatter(P.TensorScatterUpdate)
tensor_scatter_add = _scatter(P.TensorScatterAdd)
tensor_scatter_sub = _scatter(P.TensorScatterSub)
tensor_scatter_mul = _scatter(P.TensorScatterMul)
tensor_scatter_div = _scatter(P.TensorScatterDiv)
tensor_scatter_max = _scatter(P.TensorScatterMax)
tensor_scatter_min = _scatter(P.TensorScatterMin)


def strided_slice(
    input_x: Any,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask
    return P.StridedSlice(*masks)(input_x, begin, end, strides)


def narrow(input: Any, axis: int, start: int, length: int) -> Any:
    return dispatch(torch.narrow, (input, axis, start, length))


def index_select(input: Any, axis: int, index: Any) -> Any:
    return dispatch(torch.index_select, (input, axis, index))


def gather(input_params: Any, input_indices: Any, axis: int, batch_dims: int = 0) -> Any:
    return P.Gather(batch_dims)(input_params, input_indices, axis)


def nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    found = argwhere(input)
    return found.unbind(1) if as_tuple else found


def unique(input: Any) -> tuple[Any, Any]:
    """The distinct values in order of appearance, and each element's position among them."""
    if input.ndim == 1:
        return P.Unique()(input)
    values, positions = P.Unique()(ours(input).reshape(-1))
    return values, positions.reshape(input.shape)


def searchsorted(
    sorted_sequence: Any,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Any = None,
) -> Any:
    options = {"out_int32": out_int32, "right": right, "side": side, "sorter": sorter}
    return dispatch(torch.searchsorted, (sorted_sequence, values), options)


def bincount(input: Any, weights: Any = None, minlength: int = 0) -> Any:
    """As in MindSpore, the counts are float32."""
    return dispatch(torch.bincount, (input, weights, minlength)).float()


def tensor_scatter_elements(
    input_x: Any, indices: Any, updates: Any, axis: int = 0, reduction: str = "none"
) -> Any:
    return P.TensorScatterElements(axis, reduction)(input_x, indices, updates)


def scatter(input: Any, axis: int, index: Any, src: Any) -> Any:
    if not isinstance(src, torch.Tensor):
        src = torch.full_like(index, src, dtype=input.dtype)
    return tensor_scatter_elements(input, index, src, axis)


def inplace_add(x: Any, v: Any, indices: Any) -> Any:
    return P.InplaceAdd(indices)(x, v)


def inplace_sub(x: Any, v: Any, indices: Any) -> Any:
    return P.InplaceSub(indices)(x, v)


def inplace_update(x: Any, v: Any, indices: Any) -> Any:
    return P.InplaceUpdateV2()(x, indices, v)


def index_add(
    x: Any, indices: Any, y: Any, axis: int, use_lock: bool = True, check_index_bound: bool = True
) -> Any:
    return P.IndexAdd(axis, use_lock, check_index_bound)(x, indices, y)


def inplace_index_add(var: Any, indices: Any, updates: Any, axis: int) -> Any:
    return index_add(var, indices, updates, axis)


def uniform_candidate_sampler(
    true_classes: Any,
    num_true: int,
    num_sampled: int,
    unique: bool,
    range_max: int,
    seed: int = 0,
    remove_accidental_hits: bool = False,
) -> Any:
    options = num_true, num_sampled, unique, range_max, seed, remove_accidental_hits
    return P.UniformCandidateSampler(*options)(true_classes)


__all__ = defined_in(globals())
