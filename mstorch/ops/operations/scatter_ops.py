"""Scatters. Any axis of the target may be cut, and repeated indices combine as on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._rules.entries import Address, put, put_, put_rows, scattered_sums
from ..._runtime.errors import user_line
from ...common._methods import points, row_numbers, slabs
from ..primitive import Primitive
from ._arguments import ints, placed
from ._table import defined_in


class _Scatter(Primitive):
    """Changes the rows that the indices name, in place."""

    _op: str

    def __init__(self, use_locking: bool = False) -> None:
        super().__init__()
        self.use_locking = use_locking

    def __call__(self, input_x: Any, indices: Any, updates: Any) -> Any:
        return self._run(put_, input_x, indices, updates, Address(wraps=False), self._op)


class _ScatterNd(_Scatter):
    """Changes the entries whose coordinates are in the indices' last dimension, in place."""

    def __call__(self, input_x: Any, indices: Any, updates: Any) -> Any:
        return self._run(put_, input_x, indices, updates, points(indices), self._op)


class _TensorScatter(Primitive):
    """A copy, changed at the coordinates that are in the indices' last dimension."""

    _op: str

    def __call__(self, input_x: Any, indices: Any, updates: Any) -> Any:
        return self._run(put, input_x, indices, updates, points(indices), self._op)


class _Inplace(Primitive):
    """A copy in which the given rows are changed: despite the name, as in MindSpore 2."""

    _op: str

    def __init__(self, indices: int | Sequence[int]) -> None:
        super().__init__()
        self.indices = row_numbers(indices)

    def __call__(self, x: Any, v: Any) -> Any:
        return self._run(put_rows, x, v, self.indices, self._op)


def _family(base: type, ops: str) -> list[Any]:
    members = {"__doc__": base.__doc__, "__module__": __name__}
    names = {op: base.__name__[1:] + op.title() for op in ops.split()}
    return [type(name, (base,), {**members, "_op": op}) for op, name in names.items()]


ScatterUpdate, ScatterAdd, ScatterSub = _family(_Scatter, "update add sub")
ScatterMul, ScatterDiv, ScatterMax, ScatterMin = _family(_Scatter, "mul div max min")
ScatterNdUpdate, ScatterNdAdd, ScatterNdSub = _family(_ScatterNd, "update add sub")
ScatterNdMul, ScatterNdDiv, ScatterNdMax, ScatterNdMin = _family(_ScatterNd, "mul div max min")
TensorScatterUpdate, TensorScatterAdd, TensorScatterSub = _family(_TensorScatter, "update add sub")
TensorScatterMul, TensorScatterDiv = _family(_TensorScatter, "mul div")
TensorScatterMax, TensorScatterMin = _family(_TensorScatter, "max min")
InplaceUpdate, InplaceAdd, InplaceSub = _family(_Inplace, "update add sub")


class InplaceUpdateV2(Primitive):
    def __call__(self, x: Any, indices: Any, v: Any) -> Any:
        if isinstance(indices, torch.Tensor):
            return self._run(put, x, indices.reshape(-1), v, Address(), "update")
        return self._run(put_rows, x, v, row_numbers(indices), "update")


class ScatterNd(Primitive):
    """Zeros of a shape, with the updates added at the coordinates."""

    def __call__(self, indices: Any, updates: Any, shape: Any) -> Any:
        return self._run(scattered_sums, indices, updates, points(indices), ints(shape))


class TensorScatterElements(Primitive):
    """torch's `scatter`."""

    def __init__(self, axis: int = 0, reduction: str = "none") -> None:
        super().__init__()
        if reduction not in ("none", "add", "mul"):
            raise ValueError(
                f"{self.name} at {user_line()} takes the reduction 'none', 'add' or 'mul', "
                f"not {reduction!r}."
            )
        self.axis, self.reduction = axis, reduction

    def __call__(self, data: Any, indices: Any, updates: Any) -> Any:
        address = slabs(data, self.axis, elements=True, wraps=True)
        op = "update" if self.reduction == "none" else self.reduction
        return self._run(put, data, indices, updates, address, op)


class IndexAdd(Primitive):
    """Adds `y` to the entries along an axis, in place. The indices are always checked."""

    def __init__(self, axis: int, use_lock: bool = True, check_index_bound: bool = True) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, x: Any, indices: Any, y: Any) -> Any:
        return self._run(put_, x, indices, y, slabs(x, self.axis), "add")


class InplaceIndexAdd(IndexAdd):
    def __init__(self, axis: int) -> None:
        super().__init__(axis)


class IndexFill(Primitive):
    def __call__(self, x: Any, dim: Any, index: Any, value: Any) -> Any:
        x, index, value = placed(self, x, index, value)
        return torch.index_fill(x, int(dim), index.long(), value)


class IndexPut(Primitive):
    def __init__(self, accumulate: int = 0) -> None:
        super().__init__()
        self.accumulate = accumulate

    def __call__(self, x1: Any, x2: Any, indices: Sequence[Any]) -> Any:
        x1, x2, indices = placed(self, x1, x2, tuple(indices))
        return torch.index_put(x1, indices, x2, bool(self.accumulate))


__all__ = defined_in(globals())
