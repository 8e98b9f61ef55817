"""Making, reshaping and joining tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._rules import elementwise
from ..._rules.shapes import concat
from ..._runtime.dispatch import dispatch
from ..._runtime.errors import user_line
from ..._runtime.rank import current
from ..._runtime.tree import map_tensors
from ...common.dtype import pytype_to_dtype
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ..primitive import Primitive
from . import _pattern_ops, index_ops, scatter_ops
from ._arguments import also, ints
from ._pattern_ops import *  # noqa: F403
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


class Concat(Primitive):
    """A strategy has an entry for each tensor, all equal. The joined axis may be cut."""

    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, tensors: Sequence[Any]) -> Any:
        return self._run(concat, self.axis, *tensors)


class Stack(Primitive):
    def __init__(self, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis

    def __call__(self, tensors: Sequence[Any]) -> Any:
        return self._run(torch.stack, tuple(tensors), self.axis)


class Pack(Stack):
    """Stack's old name."""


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
__all__ = defined_in(globals()) + _pattern_ops.__all__ + index_ops.__all__ + scatter_ops.__all__
