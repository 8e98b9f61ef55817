"""Making, reshaping and joining tensors."""

# ruff: noqa: F403, F405

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from ..._rules.pointwise import elementwise
from ..._rules.shape.shapes import concat
from ..._runtime.base import Effect, ShapeError, host_call, map_tensors, user_line
from ..._runtime.dispatch import dispatch
from ..._runtime.state import current, routed
from ...common.dtype import dtype_to_pytype, pytype_to_dtype
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from .._types import DTypeLike, Operand, Result, Sizes
from ..primitive import Primitive
from ._arguments import also, composed, ints
from ._pattern_ops import *
from ._table import Renamed
from .index_ops import *
from .scatter_ops import *


class Identity(Renamed):
    """A copy of a tensor. A RowTensor is returned as it is."""

    _func = staticmethod(torch.clone)
    _on_rows = staticmethod(lambda rows: rows)


class ZerosLike(Renamed):
    """Zeros with the shape and type of the input."""

    _func = staticmethod(torch.zeros_like)


class OnesLike(Renamed):
    """Ones with the shape and type of the input."""

    _func = staticmethod(torch.ones_like)


class Select(Renamed):
    """Elements of the second input where the first is true, and of the third elsewhere."""

    _func = staticmethod(elementwise.select)


def _made(factory: Any, *args: Any, dtype: Any) -> Any:
    """A new tensor on the rank's device. In a dry run, a large one has no values."""
    options = {"dtype": pytype_to_dtype(dtype), "device": current().device}
    return dispatch(factory, args, options)


class Shape(Primitive):
    """The global shape, as a tuple."""

    def __call__(self, x: Any) -> tuple[int, ...]:
        return tuple(x.shape)


class DType(Primitive):
    """The data type of a tensor."""

    def __call__(self, x: Any) -> torch.dtype:
        return x.dtype


class Rank(Primitive):
    """The number of dimensions of a tensor."""

    def __call__(self, x: Any) -> int:
        return len(x.shape)


class Size(Primitive):
    """The number of elements in the global tensor."""

    def __call__(self, x: torch.Tensor) -> int:
        return x.numel()


class TensorShape(Primitive):
    """The global shape, as an int64 tensor."""

    def __call__(self, input_x: torch.Tensor) -> Result:
        return Tensor(list(input_x.shape), torch.int64)


class DynamicShape(TensorShape):
    """TensorShape's old name."""

    def __init__(self, dtype: int = 9) -> None:
        super().__init__()


class Fill(Primitive):
    """A tensor of the given type and shape, filled with one value."""

    @also(dims="shape", x="value")
    def __call__(self, dtype: DTypeLike, shape: Sizes, value: Operand) -> Result:
        if isinstance(value, torch.Tensor):
            return torch.clone(value.to(pytype_to_dtype(dtype)).reshape(()).expand(ints(shape)))
        return _made(torch.full, ints(shape), value, dtype=dtype)


class FillV2(Primitive):
    """A tensor of the given shape, filled with `value` and of its type."""

    def __call__(self, shape: Sizes, value: Operand) -> Result:
        value = value if isinstance(value, torch.Tensor) else Tensor(value)
        return Fill()(value.dtype, shape, value)


class Zeros(Primitive):
    """A tensor of zeros, float32 by default."""

    @also(size="shape")
    def __call__(self, shape: Sizes, dtype: DTypeLike | None = None) -> Result:
        return _made(torch.zeros, ints(shape), dtype=dtype or torch.float32)


class Ones(Primitive):
    """A tensor of ones, float32 by default."""

    def __call__(self, shape: Sizes, dtype: DTypeLike | None = None) -> Result:
        return _made(torch.ones, ints(shape), dtype=dtype or torch.float32)


class Eye(Primitive):
    """An `n` by `m` matrix with ones on the diagonal and zeros elsewhere."""

    def __call__(self, n: int, m: int, dtype: DTypeLike) -> Result:
        return _made(torch.eye, n, m, dtype=dtype)


class ScalarToTensor(Primitive):
    """A number as a tensor without dimensions, float32 by default."""

    def __call__(self, x: Operand, dtype: DTypeLike = torch.float32) -> Result:
        return Tensor(x, dtype)


class ScalarCast(Primitive):
    """A number, or a tensor of one element, as the Python number of a data type."""

    def __call__(self, input_x: Any, input_y: DTypeLike) -> Any:
        return dtype_to_pytype(pytype_to_dtype(input_y))(input_x)


class DiagPart(Primitive):
    """The elements `[i, j, ..., i, j, ...]` of a tensor whose shape is one shape twice."""

    def __call__(self, input_x: torch.Tensor) -> Result:
        half = tuple(input_x.shape)[: input_x.ndim // 2]
        if not half or tuple(input_x.shape) != half * 2:
            raise ShapeError(f"DiagPart at {user_line()} needs one shape twice: {input_x.shape}.")
        square = (prod(half),) * 2
        return composed(self, lambda x: x.reshape(square).diagonal().reshape(half).clone(), input_x)


class TupleToArray(Primitive):
    """A tuple of numbers as a tensor: int32 for integers, and otherwise float32."""

    def __call__(self, input_x: Operand) -> Result:
        values = Tensor(list(input_x) if isinstance(input_x, range) else input_x)
        return values.float() if values.is_floating_point() else values.int()


class ScalarToArray(TupleToArray):
    """A number as a tensor: int32 for an integer, and otherwise float32."""


class Cast(Primitive):
    """A tensor, RowTensor or number converted to a data type."""

    @also(input_x="x")
    def __call__(self, x: Operand | RowTensor, dtype: DTypeLike) -> Any:
        if isinstance(x, RowTensor):
            return x.astype(pytype_to_dtype(dtype))
        if not isinstance(x, torch.Tensor):
            return Tensor(x, dtype)
        return self._run(torch.Tensor.to, x, pytype_to_dtype(dtype))


class Reshape(Primitive):
    """The elements in a new global shape. They stay sharded where the blocks coincide."""

    @also(input="x")
    def __call__(self, x: torch.Tensor, shape: Sequence[int]) -> Result:
        return self._run(torch.reshape, x, ints(shape))


class Flatten(Primitive):
    """A matrix that keeps axis 0 and merges the others. A vector becomes a column."""

    @also(input_x="x")
    def __call__(self, x: torch.Tensor) -> Result:
        return (
            self._run(torch.flatten, x, 1)
            if len(x.shape) > 1
            else self._run(torch.unsqueeze, x, -1)
        )


class ExpandDims(Primitive):
    """Inserts a dimension of size 1 at `axis`."""

    @also(input_x="x")
    def __call__(self, x: torch.Tensor, axis: int) -> Result:
        return self._run(torch.unsqueeze, x, axis)


class Squeeze(Primitive):
    """Removes dimensions of size 1: those in `axis`, or by default all."""

    def __init__(self, axis: int | Sequence[int] = ()) -> None:
        super().__init__()
        self.axis = axis

    @also(input="x")
    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(torch.squeeze, x, *([] if self.axis in ((), []) else [self.axis]))


class Transpose(Primitive):
    """Reorders the dimensions by a full permutation."""

    @also(input="x", dims="perm", input_perm="perm")
    def __call__(self, x: torch.Tensor, perm: Sequence[int]) -> Result:
        return self._run(torch.permute, x, ints(perm))


class Concat(Primitive):
    """Joins tensors along an axis, which may be sharded. A strategy has equal entries for all."""

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Result:
        return self._run(concat, self.axis, *tensors)


class Stack(Primitive):
    """Joins tensors of one shape along a new axis."""

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Result:
        return self._run(torch.stack, tuple(tensors), self.axis)


class Pack(Stack):
    """Stack's old name."""


class StopGradient(Primitive):
    """A tensor, or a nest of tensors, through which no gradient flows."""

    def __call__(self, value: Any) -> Any:
        return map_tensors(lambda t: dispatch(torch.detach, (t,)), value)


class Depend(Primitive):
    """`value`. Operators run in the order of the program, so `expr` has run already."""

    def __call__(self, value: Any, expr: Any) -> Any:
        return value


class Print(Primitive):
    """Prints global values, one per line, so every rank must call it. A dry run prints nothing."""

    def __call__(self, *inputs: Any) -> None:
        _print(*inputs)


@routed
@host_call(Effect.REFUSES)
def _print(*inputs: Any) -> None:
    """prints with ops.Print"""
    if not current().config.is_trial:
        print(*map_tensors(_shown, inputs), sep="\n")


def _shown(tensor: Any) -> str:
    value = tensor.full_tensor() if isinstance(tensor, Tensor) else tensor
    return repr(Tensor(value))


class GetNext(Primitive):
    """The next batch of MindSpore's device queue. There is none here, so it can only be planned."""

    def __init__(
        self,
        types: Sequence[DTypeLike],
        shapes: Sequence[Sequence[int]],
        output_num: int,
        shared_name: str,
    ) -> None:
        super().__init__()
        self.types, self.shapes, self.output_num = types, shapes, output_num

    def __call__(self) -> tuple[Result, ...]:
        if not current().is_dry_run:
            raise NotImplementedError(
                f"GetNext at {user_line()} has no queue to read. Pass the batch to the net as "
                "arguments, or train with Model."
            )
        return tuple(map(Zeros(), self.shapes, self.types))


# MindSpore keeps the gathers and scatters in this module too.
__all__ = [
    "BroadcastTo", "Cast", "Concat", "DType", "Depend", "Diag", "DiagPart", "DynamicShape",
    "EmbeddingLookup", "ExpandDims", "Eye", "Fill", "FillV2", "Flatten", "Gather", "GatherD",
    "GatherNd", "GatherV2", "GetNext", "Identity", "IndexAdd", "IndexFill", "IndexPut",
    "InplaceAdd", "InplaceIndexAdd", "InplaceSub", "InplaceUpdate", "InplaceUpdateV2", "MaskedFill",
    "MaskedSelect", "Meshgrid", "NonZero", "OneHot", "Ones", "OnesLike", "Pack", "Print", "Rank",
    "Reshape", "ReverseV2", "Roll", "ScalarCast", "ScalarToArray", "ScalarToTensor", "ScatterAdd",
    "ScatterDiv", "ScatterMax", "ScatterMin", "ScatterMul", "ScatterNd", "ScatterNdAdd",
    "ScatterNdDiv", "ScatterNdMax", "ScatterNdMin", "ScatterNdMul", "ScatterNdSub",
    "ScatterNdUpdate", "ScatterSub", "ScatterUpdate", "Select", "Shape", "Size", "Slice",
    "SparseGatherV2", "Split", "SplitV", "Squeeze", "Stack", "StopGradient", "StridedSlice",
    "TensorScatterAdd", "TensorScatterDiv", "TensorScatterElements", "TensorScatterMax",
    "TensorScatterMin", "TensorScatterMul", "TensorScatterSub", "TensorScatterUpdate",
    "TensorShape", "Tile", "Transpose", "Tril", "Triu", "TupleToArray", "UniformCandidateSampler",
    "Unique", "Unpack", "UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentProd",
    "UnsortedSegmentSum", "Unstack", "Zeros", "ZerosLike",
]  # fmt: skip
