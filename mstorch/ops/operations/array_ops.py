"""Shapes, casts, joins, gathers and segment reductions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from ..._rules import elementwise, segments
from ..._rules.lookup import Form, lookup
from ..._runtime.errors import StrategyError, user_line
from ...common.dtype import pytype_to_dtype
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ..primitive import Primitive
from ._table import renamed

Identity = renamed("Identity", torch.clone, lambda rows: rows)
ZerosLike = renamed("ZerosLike", torch.zeros_like)
OnesLike = renamed("OnesLike", torch.ones_like)
Select = renamed("Select", elementwise.select)


def _ints(values: Any) -> tuple[int, ...]:
    return tuple(int(n) for n in (values.tolist() if isinstance(values, torch.Tensor) else values))


class Shape(Primitive):
    def __call__(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)


class DType(Primitive):
    def __call__(self, x: Any) -> torch.dtype:
        return x.dtype


class Rank(Primitive):
    def __call__(self, x: Any) -> int:
        return len(x.shape)


class Size(Primitive):
    def __call__(self, x: Any) -> int:
        return x.numel()


class Fill(Primitive):
    def __call__(self, dtype: Any, shape: Any, value: Any) -> Any:
        shape = (shape,) if isinstance(shape, int) else _ints(shape)
        scalar = value if isinstance(value, torch.Tensor) else Tensor(value, dtype)
        return scalar.new_full(shape, value, dtype=pytype_to_dtype(dtype))


class Zeros(Fill):
    def __call__(self, shape: Any, dtype: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(dtype or torch.float32, shape, 0)


class Ones(Fill):
    def __call__(self, shape: Any, dtype: Any = None) -> Any:  # type: ignore[override]
        return super().__call__(dtype or torch.float32, shape, 1)


class Cast(Primitive):
    def __call__(self, x: Any, dtype: Any) -> Any:
        if isinstance(x, RowTensor):
            return x.astype(pytype_to_dtype(dtype))
        if not isinstance(x, torch.Tensor):
            return Tensor(x, dtype)
        return self._run(torch.Tensor.to, x, pytype_to_dtype(dtype))


class Reshape(Primitive):
    """The target shape is the whole tensor's. Cuts stay where the blocks coincide."""

    def __call__(self, x: Any, shape: Sequence[int]) -> Any:
        return self._run(torch.reshape, x, _ints(shape))


class Flatten(Primitive):
    def __call__(self, x: Any) -> Any:
        return (
            self._run(torch.flatten, x, 1)
            if len(x.shape) > 1
            else self._run(torch.unsqueeze, x, -1)
        )


class ExpandDims(Primitive):
    def __call__(self, x: Any, axis: int) -> Any:
        return self._run(torch.unsqueeze, x, axis)


class Squeeze(Primitive):
    def __init__(self, axis: int | Sequence[int] = ()) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: Any) -> Any:
        return self._run(torch.squeeze, x, *([] if self.axis in ((), []) else [self.axis]))


class Transpose(Primitive):
    def __call__(self, x: Any, perm: Sequence[int]) -> Any:
        return self._run(torch.permute, x, _ints(perm))


class _Join(Primitive):
    _func: Any

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, tensors: Sequence[Any]) -> Any:
        return self._run(self._func, tuple(tensors), self.axis)


class Concat(_Join):
    """A strategy has an entry for each tensor, all equal. The joined axis may be cut."""

    _func = staticmethod(torch.cat)


class Stack(_Join):
    _func = staticmethod(torch.stack)


class _Lookup(Primitive):
    """The attributes `manual_split` and `manual_split_with_offset` give each field a row block."""

    _blocks: tuple[tuple[int, int], ...] = ()

    def add_prim_attr(self, name: str, value: Any) -> Any:
        if name in ("manual_split", "manual_split_with_offset"):
            self._blocks = _row_blocks(self.name, value)
        return super().add_prim_attr(name, value)

    def _look_up(self, table: Any, indices: Any, **form: Any) -> Any:
        indices = indices if isinstance(indices, torch.Tensor) else Tensor(indices)
        return self._run(lookup, table, indices, Form(blocks=self._blocks, **form))


def _row_blocks(name: str, value: Any) -> tuple[tuple[int, int], ...]:
    blocks = list(value) if isinstance(value, (tuple, list)) else []
    if all(type(rows) is int for rows in blocks):
        blocks = list(zip(blocks, accumulate(blocks, initial=0)))
    pairs = all(isinstance(b, (tuple, list)) and [type(n) for n in b] == [int, int] for b in blocks)
    if not blocks or not pairs or any(rows < 1 or offset < 0 for rows, offset in blocks):
        raise StrategyError(
            f"{name} at {user_line()} cannot use {value!r} as manual_split.\nGive each block's "
            "rows, as in (3, 5), or rows and first index, as in ((3, 0), (5, 3))."
        )
    return tuple((rows, offset) for rows, offset in blocks)


class Gather(_Lookup):
    """The entries of a table along an axis. Negative indices count from the end."""

    _sparse = False

    def __init__(self, batch_dims: int = 0) -> None:
        super().__init__()
        if batch_dims:
            raise ValueError(f"{self.name} at {user_line()} supports only batch_dims=0.")

    def __call__(self, input_params: Any, input_indices: Any, axis: Any) -> Any:
        return self._look_up(input_params, input_indices, axis=int(axis), sparse=self._sparse)


class GatherV2(Gather):
    """Gather's old name."""


class SparseGatherV2(Gather):
    """Gather, whose gradient on axis 0 is a RowTensor."""

    _sparse = True


class EmbeddingLookup(_Lookup):
    """Row `index - offset`, or zeros if there is none. The gradient is a RowTensor."""

    def __call__(self, params: Any, indices: Any, offset: int = 0) -> Any:
        return self._look_up(params, indices, sparse=True, outside="zero", offset=int(offset))


class Unique(Primitive):
    """The distinct values in order of appearance, and each element's position among them."""

    def __call__(self, x: Any) -> tuple[Any, Any]:
        positions, values = self._run(segments.unique, x)
        return values, positions


class _Segments(Primitive):
    """Entries with a negative segment id are left out."""

    _op: str

    def __call__(self, x: Any, segment_ids: Any, num_segments: Any) -> Any:
        return self._run(segments.segment_reduce, x, segment_ids, int(num_segments), self._op)


class UnsortedSegmentSum(_Segments):
    _op = "sum"


class UnsortedSegmentProd(_Segments):
    _op = "prod"


class UnsortedSegmentMax(_Segments):
    _op = "max"


class UnsortedSegmentMin(_Segments):
    _op = "min"


__all__ = [
    "Cast",
    "Concat",
    "DType",
    "EmbeddingLookup",
    "ExpandDims",
    "Fill",
    "Flatten",
    "Gather",
    "GatherV2",
    "Identity",
    "Ones",
    "OnesLike",
    "Rank",
    "Reshape",
    "Select",
    "Shape",
    "Size",
    "SparseGatherV2",
    "Squeeze",
    "Stack",
    "Transpose",
    "Unique",
    "UnsortedSegmentMax",
    "UnsortedSegmentMin",
    "UnsortedSegmentProd",
    "UnsortedSegmentSum",
    "Zeros",
    "ZerosLike",
]
