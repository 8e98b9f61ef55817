"""Scatters. Any axis of the target may be sharded. Repeated indices combine as on one device."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..._rules.indexing.entries import Address, put, put_, put_rows, scattered_sums
from ..._runtime.base import user_line
from ...common._methods import points, row_numbers, slabs
from .._types import Operand, Result, Sizes
from ..primitive import Primitive
from ._arguments import ints, placed


class _Scatter(Primitive):
    """Changes the rows that the indices name, in place."""

    _op: str

    def __init__(self, use_locking: bool = False) -> None:
        super().__init__()
        self.use_locking = use_locking

    def __call__(
        self, input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor
    ) -> Result:
        return self._run(put_, input_x, indices, updates, Address(wraps=False), self._op)


class _ScatterNd(_Scatter):
    """Changes the entries whose coordinates are in the indices' last dimension, in place."""

    def __call__(
        self, input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor
    ) -> Result:
        return self._run(put_, input_x, indices, updates, points(indices), self._op)


class _TensorScatter(Primitive):
    """A copy, changed at the coordinates that are in the indices' last dimension."""

    _op: str

    def __call__(
        self, input_x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor
    ) -> Result:
        return self._run(put, input_x, indices, updates, points(indices), self._op)


class _Inplace(Primitive):
    """A copy in which the given rows are changed: despite the name, as in MindSpore 2."""

    _op: str

    def __init__(self, indices: int | Sequence[int]) -> None:
        super().__init__()
        self.indices = row_numbers(indices)

    def __call__(self, x: torch.Tensor, v: torch.Tensor) -> Result:
        return self._run(put_rows, x, v, self.indices, self._op)


class ScatterUpdate(_Scatter):
    """Writes `updates` to the rows that `indices` lists, in place."""

    _op = "update"


class ScatterAdd(_Scatter):
    """Adds `updates` to the rows that `indices` lists, in place."""

    _op = "add"


class ScatterSub(_Scatter):
    """Subtracts `updates` from the rows that `indices` lists, in place."""

    _op = "sub"


class ScatterMul(_Scatter):
    """Multiplies the rows that `indices` lists by `updates`, in place."""

    _op = "mul"


class ScatterDiv(_Scatter):
    """Divides the rows that `indices` lists by `updates`, in place."""

    _op = "div"


class ScatterMax(_Scatter):
    """Takes the maximum with `updates` at the rows that `indices` lists, in place."""

    _op = "max"


class ScatterMin(_Scatter):
    """Takes the minimum with `updates` at the rows that `indices` lists, in place."""

    _op = "min"


class ScatterNdUpdate(_ScatterNd):
    """Writes `updates` to the entries whose coordinates are in `indices`, in place."""

    _op = "update"


class ScatterNdAdd(_ScatterNd):
    """Adds `updates` to the entries whose coordinates are in `indices`, in place."""

    _op = "add"


class ScatterNdSub(_ScatterNd):
    """Subtracts `updates` from the entries whose coordinates are in `indices`, in place."""

    _op = "sub"


class ScatterNdMul(_ScatterNd):
    """Multiplies the entries whose coordinates are in `indices` by `updates`, in place."""

    _op = "mul"


class ScatterNdDiv(_ScatterNd):
    """Divides the entries whose coordinates are in `indices` by `updates`, in place."""

    _op = "div"


class ScatterNdMax(_ScatterNd):
    """Takes the maximum with `updates` at the coordinates in `indices`, in place."""

    _op = "max"


class ScatterNdMin(_ScatterNd):
    """Takes the minimum with `updates` at the coordinates in `indices`, in place."""

    _op = "min"


class TensorScatterUpdate(_TensorScatter):
    """Writes `updates` to a copy's entries whose coordinates are in `indices`."""

    _op = "update"


class TensorScatterAdd(_TensorScatter):
    """Adds `updates` to a copy's entries whose coordinates are in `indices`."""

    _op = "add"


class TensorScatterSub(_TensorScatter):
    """Subtracts `updates` from a copy's entries whose coordinates are in `indices`."""

    _op = "sub"


class TensorScatterMul(_TensorScatter):
    """Multiplies a copy's entries whose coordinates are in `indices` by `updates`."""

    _op = "mul"


class TensorScatterDiv(_TensorScatter):
    """Divides a copy's entries whose coordinates are in `indices` by `updates`."""

    _op = "div"


class TensorScatterMax(_TensorScatter):
    """Takes the maximum with `updates` at the coordinates in `indices`, in a copy."""

    _op = "max"


class TensorScatterMin(_TensorScatter):
    """Takes the minimum with `updates` at the coordinates in `indices`, in a copy."""

    _op = "min"


class InplaceUpdate(_Inplace):
    """Writes `v` to the given rows of a copy. Despite the name, `x` is unchanged."""

    _op = "update"


class InplaceAdd(_Inplace):
    """Adds `v` to the given rows of a copy. Despite the name, `x` is unchanged."""

    _op = "add"


class InplaceSub(_Inplace):
    """Subtracts `v` from the given rows of a copy. Despite the name, `x` is unchanged."""

    _op = "sub"


class InplaceUpdateV2(Primitive):
    """A copy of `x` with the given rows replaced by `v`. Despite the name, `x` is unchanged."""

    def __call__(self, x: torch.Tensor, indices: Sizes, v: torch.Tensor) -> Result:
        if isinstance(indices, torch.Tensor):
            return self._run(put, x, indices.reshape(-1), v, Address(), "update")
        return self._run(put_rows, x, v, row_numbers(indices), "update")


class ScatterNd(Primitive):
    """Zeros of a shape, with the updates added at the coordinates."""

    def __call__(self, indices: torch.Tensor, updates: torch.Tensor, shape: Sizes) -> Result:
        return self._run(scattered_sums, indices, updates, points(indices), ints(shape))


class TensorScatterElements(Primitive):
    """A copy with `updates` written or combined along an axis, like `torch.scatter`."""

    def __init__(self, axis: int = 0, reduction: str = "none") -> None:
        super().__init__()
        if reduction not in ("none", "add", "mul"):
            raise ValueError(
                f"{self.name} at {user_line()} takes the reduction 'none', 'add' or 'mul', "
                f"not {reduction!r}."
            )
        self.axis, self.reduction = axis, reduction

    def __call__(self, data: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> Result:
        address = slabs(data, self.axis, elements=True, wraps=True)
        op = "update" if self.reduction == "none" else self.reduction
        return self._run(put, data, indices, updates, address, op)


class IndexAdd(Primitive):
    """Adds `y` to the entries along an axis, in place. The indices are always checked."""

    def __init__(self, axis: int, use_lock: bool = True, check_index_bound: bool = True) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: torch.Tensor, indices: torch.Tensor, y: torch.Tensor) -> Result:
        return self._run(put_, x, indices, y, slabs(x, self.axis), "add")


class InplaceIndexAdd(IndexAdd):
    """Adds `y` to the entries at `indices` along an axis, in place."""

    def __init__(self, axis: int) -> None:
        super().__init__(axis)


class IndexFill(Primitive):
    """A copy that holds `value` at the given indices along a dimension."""

    def __call__(
        self, x: torch.Tensor, dim: int | torch.Tensor, index: torch.Tensor, value: Operand
    ) -> Result:
        x, index, value = placed(self, x, index, value)
        return torch.index_fill(x, int(dim), index.long(), value)


class IndexPut(Primitive):
    """A copy of `x1` with `x2` written at `indices`, or added there with `accumulate`."""

    def __init__(self, accumulate: int = 0) -> None:
        super().__init__()
        self.accumulate = accumulate

    def __call__(
        self, x1: torch.Tensor, x2: torch.Tensor, indices: Sequence[torch.Tensor]
    ) -> Result:
        x1, x2, indices = placed(self, x1, x2, tuple(indices))
        return torch.index_put(x1, indices, x2, bool(self.accumulate))


__all__ = [
    "IndexAdd", "IndexFill", "IndexPut", "InplaceAdd", "InplaceIndexAdd", "InplaceSub",
    "InplaceUpdate", "InplaceUpdateV2", "ScatterAdd", "ScatterDiv", "ScatterMax", "ScatterMin",
    "ScatterMul", "ScatterNd", "ScatterNdAdd", "ScatterNdDiv", "ScatterNdMax", "ScatterNdMin",
    "ScatterNdMul", "ScatterNdSub", "ScatterNdUpdate", "ScatterSub", "ScatterUpdate",
    "TensorScatterAdd", "TensorScatterDiv", "TensorScatterElements", "TensorScatterMax",
    "TensorScatterMin", "TensorScatterMul", "TensorScatterSub", "TensorScatterUpdate",
]  # fmt: skip
