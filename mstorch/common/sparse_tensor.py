"""`RowTensor`: the gradient of a table of which only some rows were read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._runtime.base import ShapeError, accumulator, no_dispatch, user_line
from .._runtime.redistribute import Peers, SparseGrad, prepare_rows, redistribute_rows
from .._runtime.state import current
from .._runtime.tensor import alias, global_shape, layout_of, tag
from .._sharding.layout import Layout, unordered
from .tensor import Tensor

__all__ = ["RowTensor"]


def _plain(value: Any) -> torch.Tensor:
    tensor = value if isinstance(value, torch.Tensor) else Tensor(value)
    return tensor.full_tensor() if isinstance(tensor, Tensor) else tensor


class RowTensor:
    """A tensor of `dense_shape` that is zero except that `values[i]` is added to row `indices[i]`.

    The gradient of a sharded table has the table's layout, and scaling and adding keep it.
    `indices` and `values` are global, so every rank must read them. They have an entry for each
    lookup of a row; where the ranks have merged duplicates, all but the first are zeros.
    """

    _layout: Layout | None = None
    _gathered: SparseGrad | None = None

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
        ids, values = _plain(indices), _plain(values)
        self.dense_shape = tuple(shape)
        with no_dispatch():
            if ids.ndim != 1 or tuple(values.shape) != (len(ids), *self.dense_shape[1:]):
                raise ShapeError(
                    f"RowTensor at {user_line()} cannot make shape {self.dense_shape} from indices "
                    f"of shape {tuple(ids.shape)} and values of shape {tuple(values.shape)}."
                )
            self._rows = SparseGrad(ids.long(), values)

    @classmethod
    def _of(cls, rows: SparseGrad, shape: Sequence[int], layout: Layout | None) -> RowTensor:
        self = cls.__new__(cls)
        self._rows, self.dense_shape, self._layout = rows, tuple(shape), layout
        return self

    @classmethod
    def _from(cls, value: Any) -> Any:
        """A sparse torch tensor, such as `.grad`, as a RowTensor; anything else as it is."""
        with no_dispatch():
            if isinstance(value, torch.Tensor) and value.is_sparse:
                return cls._of(SparseGrad.of(value), global_shape(value), layout_of(value))
        return value

    def _in(self, layout: Layout | None) -> SparseGrad:
        """This rank's rows under a layout of the table. Dispatch must be off."""
        rank = current()
        replicated = Layout.replicated(self.dense_shape, rank.world)
        source, target = (
            given if given and given.axes else replicated for given in (self._layout, layout)
        )
        if source is target:
            return self._rows
        prepare_rows(rank, source, target)
        return redistribute_rows(rank, self._rows, source, target)

    def _full_rows(self) -> SparseGrad:
        if self._gathered is None:
            self._gathered = self._in(None).listed()
        return self._gathered

    def _tagged(self, part: torch.Tensor) -> Tensor:
        layout = self._layout and Layout.replicated(tuple(part.shape), self._layout.world)
        return tag(alias(part), layout)

    @property
    def indices(self) -> Tensor:
        """The row number of each entry, gathered from all ranks."""
        with no_dispatch():
            return self._tagged(self._full_rows().ids)

    @property
    def values(self) -> Tensor:
        """The entries, one for each of `indices`, gathered from all ranks."""
        with no_dispatch():
            return self._tagged(self._full_rows().values)

    @property
    def shape(self) -> tuple[int, ...]:
        """The same as `dense_shape`."""
        return self.dense_shape

    @property
    def dtype(self) -> torch.dtype:
        """The data type of the values."""
        return self._rows.values.dtype

    def to_dense(self) -> Tensor:
        """The same value as a dense tensor, sharded like the table."""
        shape = self._layout.local_shape(current().index) if self._layout else self.dense_shape
        with no_dispatch():
            return tag(self._rows.dense(shape), self._layout)

    def asnumpy(self) -> np.ndarray:
        """The global dense value as an array. If it is sharded, every rank must call this."""
        return self.to_dense().asnumpy()

    def astype(self, dtype: torch.dtype) -> RowTensor:
        """The same rows with the values cast to `dtype`."""
        return self._mapped(lambda values: values.to(dtype))

    def _mapped(self, fn: Callable[[torch.Tensor], torch.Tensor]) -> RowTensor:
        with no_dispatch():
            rows = self._rows._replace(values=fn(self._rows.values))
        return self._of(rows, self.dense_shape, self._layout)

    def _merged(self) -> RowTensor:
        with no_dispatch():
            return self._of(self._rows.merged(), self.dense_shape, self._layout)

    def _square_sum(self) -> Tensor:
        """The sum of the squares of the global value."""
        rank = current()
        with no_dispatch():
            total = self._rows.merged().values.to(accumulator(self.dtype)).square().sum()
            if self._layout and self._layout.axes:
                group = rank.mesh.group(unordered(self._layout.axes))
                peers = Peers(rank, group, "sums the squares of a sparse gradient")
                total = peers.all_reduce(total)
            return self._tagged(total)

    def _scaled(self, op: Any, factor: Any) -> Any:
        if isinstance(factor, torch.Tensor):
            if factor.numel() != 1:
                return op(self.to_dense(), factor)
            factor = _plain(factor).reshape(())
        return self._mapped(lambda values: op(values, factor).to(values.dtype))

    def __mul__(self, factor: Any) -> Any:
        return self._scaled(torch.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self._scaled(torch.div, divisor)

    def __neg__(self) -> RowTensor:
        return self * -1

    def __add__(self, other: Any) -> Any:
        """With another RowTensor a RowTensor, and with a dense tensor a dense one."""
        other = self._from(other)
        if isinstance(other, int) and other == 0:  # as the built-in sum() begins
            return self
        if not isinstance(other, RowTensor):
            return self.to_dense() + other
        if other.dense_shape != self.dense_shape:
            raise ShapeError(f"At {user_line()}, shapes {self.shape} and {other.shape} differ.")
        with no_dispatch():
            layout = self._layout or other._layout
            rows = SparseGrad.joined([self._in(layout), other._in(layout)])
        return self._of(rows, self.dense_shape, layout)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __repr__(self) -> str:
        sharding = f", sharding={self._layout}" if self._layout and self._layout.axes else ""
        return f"RowTensor(dense_shape={list(self.dense_shape)}, dtype={self.dtype}{sharding})"
