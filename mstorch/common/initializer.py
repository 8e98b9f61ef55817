"""Lazy initializers: a rank draws only its shard, and the whole is the same for any cut."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch

from .._runtime.errors import user_line
from .._runtime.lazy import lazy_tensor
from .._runtime.random import centred, new_token, random_bits
from .._runtime.rank import current
from .._runtime.torch_private import no_dispatch
from .._sharding.layout import Box, Shape
from .dtype import pytype_to_dtype
from .tensor import Tensor

__all__ = [
    "Constant",
    "HeNormal",
    "HeUniform",
    "Initializer",
    "Normal",
    "One",
    "TruncatedNormal",
    "Uniform",
    "XavierNormal",
    "XavierUniform",
    "Zero",
    "initializer",
]


class Initializer:
    """Base class. Your own subclass fills a NumPy array of the whole shape in `_initialize`."""

    _draws = True

    def __init__(self, **kwargs: Any) -> None:
        pass

    def _initialize(self, arr: np.ndarray) -> None:
        shape = tuple(arr.shape)
        arr[...] = self._tensor(shape, arr.dtype).asnumpy()

    def __call__(self, arr: np.ndarray) -> None:
        self._initialize(arr)

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        if type(self)._initialize is Initializer._initialize:
            raise TypeError(f"{type(self).__name__} must define _initialize(self, arr).")
        whole, state = (
            np.zeros(shape, np.float64 if out.dtype == torch.float64 else np.float32),
            np.random.get_state(),
        )
        np.random.seed(token % 2**32)
        try:
            self._initialize(whole)
        finally:
            np.random.set_state(state)
        out.copy_(torch.from_numpy(whole)[box])

    def _tensor(self, shape: Any, dtype: Any) -> Tensor:
        shape = _checked_shape(shape)
        dtype = torch.float32 if dtype is None else pytype_to_dtype(dtype)
        with no_dispatch():
            token = new_token() if self._draws else None
            return lazy_tensor(current(), shape, dtype, self._fill, token)


def _checked_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(n, (int, np.integer)) and n >= 0 for n in sizes):
        raise ValueError(f"The initializer at {user_line()} needs a shape of sizes, not {shape!r}.")
    return tuple(map(int, sizes))


class Constant(Initializer):
    _draws = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        out.copy_(torch.as_tensor(np.asarray(self.value)).broadcast_to(shape)[box])


class Zero(Constant):
    def __init__(self) -> None:
        super().__init__(0)


class One(Constant):
    def __init__(self) -> None:
        super().__init__(1)


class _Random(Initializer):
    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        """The distribution's values for draws that are uniform between -1 and 1."""
        return uniform

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        for piece, bits in random_bits(out, box, shape, token):
            piece.copy_(self._shaped(centred(bits), shape))


def _normal(uniform: torch.Tensor, sigma: float, mean: float = 0.0) -> torch.Tensor:
    values = uniform.erfinv_().mul_(sigma * math.sqrt(2))
    return values.add_(mean) if mean else values


class Uniform(_Random):
    """Between -scale and scale."""

    def __init__(self, scale: float = 0.07) -> None:
        self.scale = scale

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        return uniform.mul_(self.scale)


class Normal(_Random):
    def __init__(self, sigma: float = 0.01, mean: float = 0.0) -> None:
        self.sigma, self.mean = sigma, mean

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        return _normal(uniform, self.sigma, self.mean)


class TruncatedNormal(_Random):
    """A normal distribution, kept between `a` and `b` standard deviations from its mean."""

    def __init__(
        self, sigma: float = 0.01, mean: float = 0.0, a: float = -2.0, b: float = 2.0
    ) -> None:
        self.sigma, self.mean, self.a, self.b = sigma, mean, a, b

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        low, high = (math.erf(edge / math.sqrt(2)) for edge in (self.a, self.b))
        return _normal(uniform.mul_((high - low) / 2).add_((high + low) / 2), self.sigma, self.mean)


class _Scaled(_Random):
    """A distribution whose deviation follows from the fan-in and fan-out of a weight."""

    _gaussian = False

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return 1.0

    def _tensor(self, shape: Any, dtype: Any) -> Tensor:
        if len(_checked_shape(shape)) < 2:
            raise ValueError(
                f"{type(self).__name__} at {user_line()} needs two or more dimensions: {shape}."
            )
        return super()._tensor(shape, dtype)

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        window = math.prod(shape[2:])
        sigma = self._deviation(shape[1] * window, shape[0] * window)
        return _normal(uniform, sigma) if self._gaussian else uniform.mul_(sigma * math.sqrt(3))


class XavierUniform(_Scaled):
    def __init__(self, gain: float = 1) -> None:
        self.gain = gain

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return self.gain * math.sqrt(2 / (fan_in + fan_out))


class XavierNormal(XavierUniform):
    _gaussian = True


class HeUniform(_Scaled):
    def __init__(
        self, negative_slope: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
    ) -> None:
        if mode not in ("fan_in", "fan_out"):
            raise ValueError(f"The mode at {user_line()} must be fan_in or fan_out, not {mode!r}.")
        self.mode, self.gain = mode, torch.nn.init.calculate_gain(nonlinearity, negative_slope)

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return self.gain / math.sqrt(fan_in if self.mode == "fan_in" else fan_out)


class HeNormal(HeUniform):
    _gaussian = True


_KINDS = (
    Zero,
    One,
    Uniform,
    Normal,
    TruncatedNormal,
    XavierUniform,
    XavierNormal,
    HeUniform,
    HeNormal,
)
_BY_NAME: dict[str, type[Initializer]] = {kind.__name__.lower(): kind for kind in _KINDS}
_BY_NAME |= {"zeros": Zero, "ones": One}


def initializer(init: Any, shape: Any = None, dtype: Any = torch.float32) -> Tensor:
    """A tensor that `init` will fill: an Initializer, its name, a number, or a tensor itself."""
    if isinstance(init, (torch.Tensor, np.ndarray)):
        if shape is not None and _checked_shape(shape) != tuple(init.shape):
            raise ValueError(
                f"The initializer at {user_line()} has shape {tuple(init.shape)}, not {shape}."
            )
        return init if isinstance(init, Tensor) else Tensor(init)
    if isinstance(init, str):
        kind = _BY_NAME.get(init.lower().replace("_", ""))
        if kind is None:
            raise ValueError(
                f"The initializer {init!r} at {user_line()} is not one of {', '.join(_BY_NAME)}."
            )
        init = kind()
    elif isinstance(init, Number):
        init = Constant(init)
    if not isinstance(init, Initializer):
        raise TypeError(f"initializer at {user_line()} cannot make a tensor from {init!r}.")
    return init._tensor(shape, dtype)
