"""Making, reshaping, joining, splitting and repeating tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._rules import elementwise, patterns
from ..._runtime.dispatch import dispatch
from ..._runtime.errors import ShapeError, user_line
from ..._runtime.rank import current
from ..._runtime.tree import map_tensors
from ...common._methods import CLASHING
from ...common.dtype import pytype_to_dtype
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ..primitive import Primitive
from . import index_ops, scatter_ops
from ._arguments import also, ints, placed
from ._table import defined_in, renamed
from .index_ops import *  # noqa: F403
from .scatter_ops import *  # noqa: F403

Identity = renamed("Identity", torch.clone, lambda rows: rows)
ZerosLike = renamed("ZerosLike", torch.zeros_like)
OnesLike = renamed("OnesLike", torch.ones_like)
Select = renamed("Select", elementwise.select)


def _made(factory: Any, *args: Any, dtype: Any) -> Any:
    """A new tensor on the rank's device. In a dry run, a large one has no values."""
    options = {"dtype": pytype_to_dtype(dtype), "device": current().device}
    return dispatch(factory, args, options)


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


class TensorShape(Primitive):
    """The whole shape, as a tensor."""

    def __call__(self, input_x: Any) -> Any:
        return Tensor(list(input_x.shape), torch.int64)


class DynamicShape(TensorShape):
    """TensorShape's old name."""

    def __init__(self, dtype: int = 9) -> None:
        super().__init__()


class Fill(Primitive):
    @also(dims="shape", x="value")
    def __call__(self, dtype: Any, shape: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.clone(value.to(pytype_to_dtype(dtype)).reshape(()).expand(ints(shape)))
        return _made(torch.full, ints(shape), value, dtype=dtype)


class FillV2(Primitive):
    def __call__(self, shape: Any, value: Any) -> Any:
        value = value if isinstance(value, torch.Tensor) else Tensor(value)
        return Fill()(value.dtype, shape, value)


class Zeros(Primitive):
    @also(size="shape")
    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        return _made(torch.zeros, ints(shape), dtype=dtype or torch.float32)


class Ones(Primitive):
    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        return _made(torch.ones, ints(shape), dtype=dtype or torch.float32)


class Eye(Primitive):
    def __call__(self, n: int, m: int, dtype: Any) -> Any:
        return _made(torch.eye, n, m, dtype=dtype)


class ScalarToTensor(Primitive):
    def __call__(self, x: Any, dtype: Any = torch.float32) -> Any:
        return Tensor(x, dtype)


class TupleToArray(Primitive):
    """int32 for whole numbers, and otherwise float32."""

    def __call__(self, input_x: Any) -> Any:
        values = Tensor(input_x)
        return values.float() if values.is_floating_point() else values.int()


class ScalarToArray(TupleToArray):
    pass


class Cast(Primitive):
    @also(input_x="x")
    def __call__(self, x: Any, dtype: Any) -> Any:
        if isinstance(x, RowTensor):
            return x.astype(pytype_to_dtype(dtype))
        if not isinstance(x, torch.Tensor):
            return Tensor(x, dtype)
        return self._run(torch.Tensor.to, x, pytype_to_dtype(dtype))


class Reshape(Primitive):
    """The target shape is the whole tensor's. Cuts stay where the blocks coincide."""

    @also(input="x")
    def __call__(self, x: Any, shape: Sequence[int]) -> Any:
        return self._run(torch.reshape, x, ints(shape))


class Flatten(Primitive):
    @also(input_x="x")
    def __call__(self, x: Any) -> Any:
        return (
            self._run(torch.flatten, x, 1)
            if len(x.shape) > 1
            else self._run(torch.unsqueeze, x, -1)
        )


class ExpandDims(Primitive):
    @also(input_x="x")
    def __call__(self, x: Any, axis: int) -> Any:
        return self._run(torch.unsqueeze, x, axis)


class Squeeze(Primitive):
    def __init__(self, axis: int | Sequence[int] = ()) -> None:
        super().__init__()
        self.axis = axis

    @also(input="x")
    def __call__(self, x: Any) -> Any:
        return self._run(torch.squeeze, x, *([] if self.axis in ((), []) else [self.axis]))


class Transpose(Primitive):
    @also(input="x", dims="perm", input_perm="perm")
    def __call__(self, x: Any, perm: Sequence[int]) -> Any:
        return self._run(torch.permute, x, ints(perm))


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


class Pack(Stack):
    """Stack's old name."""


class Unstack(Primitive):
    def __init__(self, axis: int = 0, num: int | None = None) -> None:
        super().__init__()
        self.axis, self.num = axis, num

    def __call__(self, input_x: Any) -> tuple[Any, ...]:
        pieces = self._run(torch.unbind, input_x, self.axis)
        if self.num not in (None, len(pieces)):
            raise ShapeError(f"Unstack at {user_line()} gets {len(pieces)} pieces, not {self.num}.")
        return pieces


class Unpack(Unstack):
    """Unstack's old name."""


def _length(name: str, x: Any, axis: int) -> int:
    if not -x.ndim <= axis < x.ndim:
        raise ShapeError(f"{name} at {user_line()}: the shape {x.shape} has no axis {axis}.")
    return x.shape[axis]


class Split(Primitive):
    """Pieces of equal size. The axis may be cut."""

    def __init__(self, axis: int = 0, output_num: int = 1) -> None:
        super().__init__()
        if output_num < 1:
            raise ValueError(f"Split at {user_line()} needs output_num > 0, not {output_num}.")
        self.axis, self.output_num = axis, output_num

    def __call__(self, input_x: Any) -> tuple[Any, ...]:
        size, rest = divmod(_length(self.name, input_x, self.axis), self.output_num)
        if rest:
            raise ShapeError(
                f"Split at {user_line()} cannot make {self.output_num} equal pieces along axis "
                f"{self.axis} of the shape {input_x.shape}. SplitV takes unequal sizes."
            )
        return self._run(torch.split_with_sizes, input_x, (size,) * self.output_num, self.axis)


class SplitV(Primitive):
    """Pieces of the given sizes, of which one may be -1 for the rest."""

    def __init__(self, size_splits: Sequence[int], split_dim: int, num_split: int) -> None:
        super().__init__()
        self.size_splits, self.split_dim, self.num_split = ints(size_splits), split_dim, num_split
        if len(size_splits) != num_split or self.size_splits.count(-1) > 1:
            raise ValueError(
                f"SplitV at {user_line()} needs {num_split} sizes, at most one of them -1, "
                f"not {size_splits}."
            )

    def __call__(self, input_x: Any) -> tuple[Any, ...]:
        rest = _length(self.name, input_x, self.split_dim) - sum(self.size_splits) - 1
        sizes = tuple(rest if size == -1 else size for size in self.size_splits)
        return self._run(torch.split_with_sizes, input_x, sizes, self.split_dim)


class Tile(Primitive):
    """A strategy describes the output: where the multiple is above 1, it cuts the copies."""

    @also(input_x="input", multiples="dims")
    def __call__(self, input: Any, dims: Sequence[int]) -> Any:
        return self._run(torch.tile, input, ints(dims))


class BroadcastTo(Primitive):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = ints(shape)

    def __call__(self, input: Any) -> Any:
        return self._run(torch.broadcast_to, input, self.shape)


class ReverseV2(Primitive):
    def __init__(self, axis: Sequence[int]) -> None:
        super().__init__()
        self.axis = ints(axis)

    def __call__(self, input: Any) -> Any:
        return self._run(torch.flip, input, self.axis)


class Roll(Primitive):
    @also(shift="shifts", axis="dims")
    def __init__(self, shifts: Any, dims: Any = None) -> None:
        super().__init__()
        self.shifts, self.dims = ints(shifts), () if dims is None else ints(dims)

    def __call__(self, input: Any) -> Any:
        return dispatch(torch.roll, (*placed(self, input), self.shifts, self.dims))


class _Triangle(Primitive):
    _func: Any

    def __init__(self, diagonal: int = 0) -> None:
        super().__init__()
        self.diagonal = diagonal

    def __call__(self, input: Any) -> Any:
        return self._run(self._func, input, self.diagonal)


class Tril(_Triangle):
    _func = staticmethod(torch.tril)


class Triu(_Triangle):
    _func = staticmethod(torch.triu)


class Diag(Primitive):
    """For an input of shape s, a tensor of shape s + s with the input on its diagonal."""

    def __call__(self, input: Any) -> Any:
        return self._run(CLASHING["diag"], input)


class Meshgrid(Primitive):
    def __init__(self, indexing: str = "xy") -> None:
        super().__init__()
        if indexing not in ("xy", "ij"):
            raise ValueError(f"Meshgrid at {user_line()} takes 'xy' or 'ij', not {indexing!r}.")
        self.indexing = indexing

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        grids = dispatch(torch.meshgrid, placed(self, *inputs), {"indexing": self.indexing})
        return tuple(map(torch.clone, grids))


class OneHot(Primitive):
    """A strategy describes the output, as in ((2, 4), (), ()), so the classes may be cut."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, indices: Any, depth: Any, on_value: Any, off_value: Any) -> Any:
        if indices.is_floating_point() or int(depth) < 0:
            raise TypeError(
                f"OneHot at {user_line()} needs integer indices and a depth of at least 0, "
                f"not {indices.dtype} and {depth}."
            )
        on, off = (v if isinstance(v, torch.Tensor) else Tensor(v) for v in (on_value, off_value))
        return self._run(patterns.one_hot, indices, on, off, int(depth), self.axis)


class MaskedFill(Primitive):
    def __call__(self, input_x: Any, mask: Any, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._run(patterns.fill_where, input_x, mask, value)
        return self._run(torch.masked_fill, input_x, mask, value)


class StopGradient(Primitive):
    def __call__(self, value: Any) -> Any:
        return map_tensors(lambda t: dispatch(torch.detach, (t,)), value)


class Depend(Primitive):
    """`value`. Operators run in the order of the program, so `expr` has run already."""

    def __call__(self, value: Any, expr: Any) -> Any:
        return value


class Print(Primitive):
    """Prints whole values, one to a line, so every rank must call it. A dry run prints nothing."""

    def __call__(self, *inputs: Any) -> None:
        if not current().rehearsal:
            print(*map_tensors(_shown, inputs), sep="\n")


def _shown(tensor: Any) -> str:
    whole = tensor.full_tensor() if isinstance(tensor, Tensor) else tensor
    return repr(Tensor(whole))


class GetNext(Primitive):
    """The next batch of MindSpore's device queue. There is none here, so it can only be planned."""

    def __init__(self, types: Any, shapes: Any, output_num: int, shared_name: str) -> None:
        super().__init__()
        self.types, self.shapes, self.output_num = types, shapes, output_num

    def __call__(self) -> tuple[Any, ...]:
        if not current().shadows:
            raise NotImplementedError(
                f"GetNext at {user_line()} has no queue to read. Pass the batch to the net as "
                "arguments, or train with Model."
            )
        return tuple(map(Zeros(), self.shapes, self.types))


# MindSpore keeps the gathers and scatters in this module too.
__all__ = defined_in(globals()) + index_ops.__all__ + scatter_ops.__all__
