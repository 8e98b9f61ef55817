"""Making, reshaping and joining tensors, as functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.dispatch import dispatch
from ..._runtime.tree import map_tensors
from .. import operations as P
from ._table import functional, ours

select = where = functional(P.Select, "condition input other")
assign = functional(P.Assign, "variable value")
assign_add = functional(P.AssignAdd, "variable value")
assign_sub = functional(P.AssignSub, "variable value")
shape = functional(P.Shape, "input_x")
dtype = functional(P.DType, "input_x")
rank = functional(P.Rank, "input_x")
size = functional(P.Size, "input_x")
fill = functional(P.Fill, "type shape value")
cast = functional(P.Cast, "input dtype")
identity = functional(P.Identity, "input_x")
reshape = functional(P.Reshape, "input shape")
transpose = functional(P.Transpose, "input dims")
permute = functional(P.Transpose, "input axis")
unique = functional(P.Unique)
zeros = functional(P.Zeros, "size dtype")
ones = functional(P.Ones, "shape dtype")
unsorted_segment_sum = functional(P.UnsortedSegmentSum, "input_x segment_ids num_segments")
unsorted_segment_prod = functional(P.UnsortedSegmentProd, "x segment_ids num_segments")
unsorted_segment_max = functional(P.UnsortedSegmentMax, "x segment_ids num_segments")
unsorted_segment_min = functional(P.UnsortedSegmentMin, "x segment_ids num_segments")


def stop_gradient(value: Any) -> Any:
    return map_tensors(lambda t: dispatch(torch.detach, (t,)), value)


def depend(value: Any, expr: Any) -> Any:
    """`value`. Operators run in the order of the program, so `expr` has run already."""
    return value


def zeros_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.zeros_like, (input,), {"dtype": dtype})


def ones_like(input: Any, *, dtype: Any = None) -> Any:
    return dispatch(torch.ones_like, (input,), {"dtype": dtype})


def cat(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Concat(axis)(tensors)


concat = cat


def stack(tensors: Sequence[Any], axis: int = 0) -> Any:
    return P.Stack(axis)(tensors)


def split(tensor: Any, split_size_or_sections: Any, axis: int = 0) -> Any:
    return ours(tensor).split(split_size_or_sections, axis)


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
    return dispatch(torch.broadcast_to, (input, tuple(shape)))


def gather(input_params: Any, input_indices: Any, axis: int, batch_dims: int = 0) -> Any:
    return P.Gather(batch_dims)(input_params, input_indices, axis)


__all__ = [
    "assign",
    "assign_add",
    "assign_sub",
    "broadcast_to",
    "cast",
    "cat",
    "concat",
    "depend",
    "dtype",
    "expand_dims",
    "fill",
    "flatten",
    "gather",
    "identity",
    "ones",
    "ones_like",
    "permute",
    "rank",
    "reshape",
    "select",
    "shape",
    "size",
    "split",
    "squeeze",
    "stack",
    "stop_gradient",
    "transpose",
    "unique",
    "unsorted_segment_max",
    "unsorted_segment_min",
    "unsorted_segment_prod",
    "unsorted_segment_sum",
    "unsqueeze",
    "where",
    "zeros",
    "zeros_like",
]
