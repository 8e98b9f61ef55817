"""Splitting, repeating and masking tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._rules.shape import patterns
from ..._runtime.base import ShapeError, user_line
from ..._runtime.dispatch import dispatch
from ...common._methods import CLASHING
from ...common.tensor import Tensor
from .._types import Operand, Result, Sizes
from ..primitive import Primitive
from ._arguments import also, ints, placed


class Unstack(Primitive):
    """The slices of a tensor along an axis, each without that axis."""

    def __init__(self, axis: int = 0, num: int | None = None) -> None:
        super().__init__()
        self.axis, self.num = axis, num

    def __call__(self, input_x: torch.Tensor) -> tuple[Result, ...]:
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
    """Splits an axis, which may be sharded, into `output_num` pieces of equal size."""

    def __init__(self, axis: int = 0, output_num: int = 1) -> None:
        super().__init__()
        if output_num < 1:
            raise ValueError(f"Split at {user_line()} needs output_num > 0, not {output_num}.")
        self.axis, self.output_num = axis, output_num

    def __call__(self, input_x: torch.Tensor) -> tuple[Result, ...]:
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

    def __call__(self, input_x: torch.Tensor) -> tuple[Result, ...]:
        rest = _length(self.name, input_x, self.split_dim) - sum(self.size_splits) - 1
        sizes = tuple(rest if size == -1 else size for size in self.size_splits)
        return self._run(torch.split_with_sizes, input_x, sizes, self.split_dim)


class Tile(Primitive):
    """Repeats a tensor along each axis. A strategy describes the output, not the input."""

    @also(input_x="input", multiples="dims")
    def __call__(self, input: torch.Tensor, dims: Sequence[int]) -> Result:
        return self._run(torch.tile, input, ints(dims))


class BroadcastTo(Primitive):
    """Broadcasts a tensor to `shape`, in which -1 keeps a dimension's size."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = ints(shape)

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(torch.broadcast_to, input, self.shape)


class ReverseV2(Primitive):
    """Reverses the order of the elements along the given axes."""

    def __init__(self, axis: Sequence[int]) -> None:
        super().__init__()
        self.axis = ints(axis)

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(torch.flip, input, self.axis)


class Roll(Primitive):
    """Shifts elements cyclically along `dims`, or along the flattened tensor if there are none."""

    @also(shift="shifts", axis="dims")
    def __init__(self, shifts: Sizes, dims: Sizes | None = None) -> None:
        super().__init__()
        self.shifts, self.dims = ints(shifts), () if dims is None else ints(dims)

    def __call__(self, input: torch.Tensor) -> Result:
        return dispatch(torch.roll, (*placed(self, input), self.shifts, self.dims))


class _Triangle(Primitive):
    _func: Any

    def __init__(self, diagonal: int = 0) -> None:
        super().__init__()
        self.diagonal = diagonal

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(self._func, input, self.diagonal)


class Tril(_Triangle):
    """Zeroes the elements above a diagonal of the last two dimensions."""

    _func = staticmethod(torch.tril)


class Triu(_Triangle):
    """Zeroes the elements below a diagonal of the last two dimensions."""

    _func = staticmethod(torch.triu)


class Diag(Primitive):
    """For an input of shape s, a tensor of shape s + s with the input on its diagonal."""

    def __call__(self, input: torch.Tensor) -> Result:
        return self._run(CLASHING["diag"], input)


class Meshgrid(Primitive):
    """Coordinate grids from vectors. With "xy" indexing, the first two axes are swapped."""

    def __init__(self, indexing: str = "xy") -> None:
        super().__init__()
        if indexing not in ("xy", "ij"):
            raise ValueError(f"Meshgrid at {user_line()} takes 'xy' or 'ij', not {indexing!r}.")
        self.indexing = indexing

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[Result, ...]:
        grids = dispatch(torch.meshgrid, placed(self, *inputs), {"indexing": self.indexing})
        return tuple(map(torch.clone, grids))


class OneHot(Primitive):
    """One-hot encodes indices. A strategy describes the output, as in ((2, 4), (), ())."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def __call__(
        self,
        indices: torch.Tensor,
        depth: int | torch.Tensor,
        on_value: Operand,
        off_value: Operand,
    ) -> Result:
        if indices.is_floating_point() or int(depth) < 0:
            raise TypeError(
                f"OneHot at {user_line()} needs integer indices and a depth of at least 0, "
                f"not {indices.dtype} and {depth}."
            )
        on, off = (v if isinstance(v, torch.Tensor) else Tensor(v) for v in (on_value, off_value))
        return self._run(patterns.one_hot, indices, on, off, int(depth), self.axis)


class MaskedFill(Primitive):
    """A copy that holds `value` where `mask` is true."""

    def __call__(self, input_x: torch.Tensor, mask: torch.Tensor, value: Operand) -> Result:
        if isinstance(value, torch.Tensor):
            return self._run(patterns.fill_where, input_x, mask, value)
        return self._run(torch.masked_fill, input_x, mask, value)


__all__ = [
    "BroadcastTo",
    "Diag",
    "MaskedFill",
    "Meshgrid",
    "OneHot",
    "ReverseV2",
    "Roll",
    "Split",
    "SplitV",
    "Tile",
    "Tril",
    "Triu",
    "Unpack",
    "Unstack",
]
