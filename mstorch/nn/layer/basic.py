"""Dense layers, dropout and other small layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from ... import ops
from ..._rules.pointwise.dropout import dropout
from ..._runtime.base import ShapeError, user_line
from ..._runtime.dispatch import dispatch
from ...common.initializer import HeUniform, Uniform, initializer
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops import operations as P
from ...ops._arguments import choice, within
from .._types import Init, Network, Sizes
from ..cell import Cell
from .activation import get_activation

__all__ = [
    "ClipByNorm",
    "Dense",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "Flatten",
    "Identity",
    "Linear",
    "MatMul",
    "Moments",
    "Norm",
    "OneHot",
    "Pad",
    "Range",
    "Roll",
    "Tril",
    "Triu",
    "Unflatten",
    "Upsample",
]


def check_positive(cell: Cell, **sizes: Any) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            kind = ValueError if type(size) is int else TypeError
            raise kind(
                f"{type(cell).__name__} at {user_line()}: "
                f"{name} must be a positive int, not {size!r}."
            )


class Dense(Cell):
    """`activation(x @ weight.T + bias)`.

    Give strategies to its primitives `matmul` and `bias_add`, which see the input as a matrix.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        has_bias: bool = True,
        activation: str | Network | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_positive(self, in_channels=in_channels, out_channels=out_channels)
        self.in_channels, self.out_channels, self.has_bias = in_channels, out_channels, has_bias
        weight_init = HeUniform(math.sqrt(5)) if weight_init is None else weight_init
        self.weight = Parameter(
            initializer(weight_init, (out_channels, in_channels), dtype), "weight"
        )
        self.bias: Any = None
        if has_bias:
            bias_init = Uniform(in_channels**-0.5) if bias_init is None else bias_init
            self.bias = Parameter(initializer(bias_init, (out_channels,), dtype), "bias")
        self.matmul, self.bias_add = P.MatMul(transpose_b=True), P.BiasAdd()
        self.activation = get_activation(activation) if isinstance(activation, str) else activation

    def construct(self, x: torch.Tensor) -> Any:
        shape = x.shape
        if not shape or shape[-1] != self.in_channels:
            raise ShapeError(
                f"Dense at {user_line()} takes {self.in_channels} channels, not shape {shape}."
            )
        if len(shape) != 2:
            x = ops.reshape(x, (-1, shape[-1]))
        x = self.matmul(x, self.weight)
        if self.has_bias:
            x = self.bias_add(x, self.bias)
        if (activation := self.activation) is not None:
            x = activation(x)
        return x if len(shape) == 2 else ops.reshape(x, (*shape[:-1], self.out_channels))

    def extend_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, has_bias={self.has_bias}"


class Dropout(Cell):
    """While training, keeps each element with probability `keep_prob`, or drops it with `p`.

    Unlike torch's, its first argument is the probability of keeping. Give a strategy to its
    primitive `dropout`.
    """

    def __init__(
        self, keep_prob: float = 0.5, p: float | None = None, dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.p, self.keep_prob = p, keep_prob if p is None else 1 - p
        self.dropout = P.Dropout(self.keep_prob)

    def construct(self, x: torch.Tensor) -> Any:
        if not self.training or self.keep_prob == 1:
            return x
        return self.dropout._run(dropout, x, self.dropout.keep_prob, False)


class Flatten(Cell):
    """Merges the dimensions from `start_dim` to `end_dim`, by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def construct(self, x: torch.Tensor) -> Any:
        return ops.flatten(x, start_dim=self.start_dim, end_dim=self.end_dim)


class Identity(Cell):
    """Returns its input. The constructor ignores its arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def construct(self, x: Any) -> Any:
        return x


class Dropout1d(Cell):
    """While training, zeroes each channel of a sequence with probability `p`."""

    _drop: Any = staticmethod(ops.dropout1d)

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = within(self, "p", p, 0, 1)

    def construct(self, x: torch.Tensor) -> Any:
        return self._drop(x, self.p, self.training)


class Dropout2d(Dropout1d):
    """While training, zeroes each channel of an image with probability `p`.

    Give a strategy to its primitive `dropout2d`.
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__(p)
        self.dropout2d = P.Dropout2D(1 - self.p)

    def construct(self, x: torch.Tensor) -> Any:
        return self.dropout2d(x)[0] if self.training and self.p else x


class Dropout3d(Dropout1d):
    """While training, zeroes each channel of a volume with probability `p`."""

    _drop = staticmethod(ops.dropout3d)


class Unflatten(Cell):
    """Splits the dimension `axis` into dimensions of the sizes `unflattened_size`."""

    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.axis, self.unflattened_size = axis, tuple(unflattened_size)

    def construct(self, input_x: torch.Tensor) -> Any:
        return dispatch(torch.unflatten, (input_x, self.axis, self.unflattened_size))


class OneHot(Cell):
    """Turns indices into one-hot vectors of length `depth`. Its primitive is `onehot`."""

    def __init__(
        self,
        axis: int = -1,
        depth: int = 1,
        on_value: float | torch.Tensor = 1.0,
        off_value: float | torch.Tensor = 0.0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.onehot, self.depth, self.dtype = P.OneHot(axis), depth, dtype
        self.on_value, self.off_value = on_value, off_value

    def construct(self, indices: torch.Tensor) -> Any:
        values = (Tensor(value, self.dtype) for value in (self.on_value, self.off_value))
        return self.onehot(indices, self.depth, *values)


class Pad(Cell):
    """Pads each dimension by its (before, after) pair in `paddings`. Its primitive is `pad`."""

    def __init__(self, paddings: Sequence[Sequence[int]], mode: str = "CONSTANT") -> None:
        super().__init__()
        self.mode = choice(self, "mode", mode, ("CONSTANT", "REFLECT", "SYMMETRIC"))
        self.pad: Any = P.Pad(paddings)
        self.paddings = self.pad.paddings
        if self.mode != "CONSTANT":
            self.pad = P.MirrorPad(self.mode)

    def construct(self, x: torch.Tensor) -> Any:
        return self.pad(x) if self.mode == "CONSTANT" else self.pad(x, self.paddings)


class Upsample(Cell):
    """Resizes the spatial dimensions to `size` or by `scale_factor`, with `ops.interpolate`."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def construct(self, x: torch.Tensor) -> Any:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return ops.interpolate(x, self.size, self.scale_factor, *options)


class Norm(Cell):
    """The Euclidean norm over `axis`, by default over all."""

    def __init__(self, axis: Sizes | None = (), keep_dims: bool = False) -> None:
        super().__init__()
        self.axis, self.keep_dims = axis, keep_dims

    def construct(self, x: torch.Tensor) -> Any:
        axis = tuple(self.axis) or None if isinstance(self.axis, (tuple, list)) else self.axis
        return dispatch(torch.linalg.vector_norm, (x, 2, axis, self.keep_dims))


class ClipByNorm(Norm):
    """Scales `x` down until its norm over `axis` is at most `clip_norm`. Gives float32 at least."""

    def __init__(self, axis: Sizes | None = None) -> None:
        super().__init__(axis, True)

    def construct(self, x: torch.Tensor, clip_norm: float | torch.Tensor) -> Any:  # type: ignore[override]
        x = ops.cast(x, torch.promote_types(x.dtype, torch.float32))
        out = x * clip_norm / ops.maximum(super().construct(x), clip_norm)
        return out if x.ndim else ops.reshape(out, ())


class MatMul(Cell):
    """NumPy's `matmul`, of inputs whose last two dimensions may first be swapped."""

    def __init__(self, transpose_x1: bool = False, transpose_x2: bool = False) -> None:
        super().__init__()
        self.transpose_x1, self.transpose_x2 = transpose_x1, transpose_x2

    def construct(self, x1: torch.Tensor, x2: torch.Tensor) -> Any:
        a = x1.mT if self.transpose_x1 and x1.ndim > 1 else x1
        return torch.matmul(a, x2.mT if self.transpose_x2 and x2.ndim > 1 else x2)


class Tril(Cell):
    """Zeroes each matrix above its diagonal `k`."""

    def construct(self, x: torch.Tensor, k: int = 0) -> Any:
        return ops.tril(x, k)


class Triu(Cell):
    """Zeroes each matrix below its diagonal `k`."""

    def construct(self, x: torch.Tensor, k: int = 0) -> Any:
        return ops.triu(x, k)


class Roll(Cell):
    """Shifts the elements along `axis`, and brings those that leave round to the other end."""

    def __init__(self, shift: Sizes, axis: Sizes) -> None:
        super().__init__()
        self.shift, self.axis = shift, axis

    def construct(self, input_x: torch.Tensor) -> Any:
        return ops.roll(input_x, self.shift, self.axis)


class Range(Cell):
    """Returns the numbers from `start` to below `limit`, as int32 or float32."""

    def __init__(self, start: float, limit: float | None = None, delta: float = 1) -> None:
        super().__init__()
        self._bounds = (0, start, delta) if limit is None else (start, limit, delta)

    def construct(self) -> Any:
        are_whole = all(isinstance(n, int) for n in self._bounds)
        return ops.arange(*self._bounds, dtype=torch.int32 if are_whole else torch.float32)


class Moments(Cell):
    """The mean and the variance along `axis`, by default of all elements."""

    def __init__(self, axis: Sizes | None = None, keep_dims: bool | None = None) -> None:
        super().__init__()
        self.axis = axis if isinstance(axis, int) else tuple(axis or ()) or None
        self.keep_dims = bool(keep_dims)

    def construct(self, x: torch.Tensor) -> Any:
        return torch.var_mean(x, self.axis, correction=0, keepdim=self.keep_dims)[::-1]


class Linear(Dense):
    """Dense, with torch's names for its arguments."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        inits = weight_init, bias_init
        super().__init__(in_features, out_features, *inits, bias, dtype=dtype or torch.float32)
        self.in_features, self.out_features = in_features, out_features
