"""Lazy initializers: a rank draws only its shard, and any layout gives the same global value."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Number
from random import Random
from typing import Any, cast

import numpy as np
import torch

from .._runtime.base import no_dispatch, user_line
from .._runtime.state import current
from .._runtime.tensor import deferred_tensor
from .._runtime.tensor.rng import centred, new_token, random_bits
from .._sharding.layout import Box, Shape, full_box
from ._checks import require
from .dtype import pytype_to_dtype
from .tensor import Tensor

__all__ = [
    "Constant",
    "Dirac",
    "HeNormal",
    "HeUniform",
    "Identity",
    "Initializer",
    "Normal",
    "One",
    "Orthogonal",
    "Sparse",
    "TruncatedNormal",
    "Uniform",
    "VarianceScaling",
    "XavierNormal",
    "XavierUniform",
    "Zero",
    "initializer",
]


class Initializer:
    """Base class. Your own subclass fills a NumPy array of the global shape in `_initialize`."""

    _draws = True
    _dimensions = range(65)  # how many a shape may have

    def __init__(self, **kwargs: Any) -> None:
        pass

    def _initialize(self, arr: np.ndarray) -> None:
        shape = self._checked(arr.shape)
        # A subclass calls this from `_fill_by_array`, which has seeded NumPy alike on all ranks.
        token = int(np.random.randint(2**62)) if self._fills_arrays else self._token()
        with no_dispatch():
            out = torch.empty(shape, dtype=pytype_to_dtype(arr.dtype), device="cpu")
            self._fill(out, full_box(shape), shape, token or 0)
            arr[...] = out.numpy()

    def __call__(self, arr: np.ndarray) -> None:
        self._initialize(arr)

    @property
    def _fills_arrays(self) -> bool:
        """Whether it is a user's subclass that defines `_initialize`."""
        return type(self)._initialize is not Initializer._initialize

    def _token(self) -> int | None:
        with no_dispatch():
            return new_token() if self._draws or self._fills_arrays else None

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        raise TypeError(f"{type(self).__name__} must define _initialize(self, arr).")

    def _fill_by_array(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        array = np.zeros(shape, np.float64 if out.dtype == torch.float64 else np.float32)
        state = np.random.get_state()
        np.random.seed(token % 2**32)
        try:
            self._initialize(array)
        finally:
            np.random.set_state(state)
        out.copy_(torch.from_numpy(array)[box])

    def _checked(self, shape: Any) -> Shape:
        shape, allowed = _checked_shape(shape), self._dimensions
        wanted = f"{allowed[0]} or more" if allowed[-1] > 5 else " or ".join(map(str, allowed))
        require(self, len(shape) in allowed, f"{wanted} dimensions: {shape}")
        return shape

    def _tensor(self, shape: Any, dtype: Any) -> Tensor:
        shape = self._checked(shape)
        fill = self._fill_by_array if self._fills_arrays else self._fill
        dtype = torch.float32 if dtype is None else pytype_to_dtype(dtype)
        with no_dispatch():
            return cast(Tensor, deferred_tensor(current(), shape, dtype, fill, self._token()))


def _checked_shape(shape: Any) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(n, (int, np.integer)) and n >= 0 for n in sizes):
        raise ValueError(f"The initializer at {user_line()} needs a shape of sizes, not {shape!r}.")
    return tuple(map(int, sizes))


class Constant(Initializer):
    """Every element is `value`, a number or an array that broadcasts to the shape."""

    _draws = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        out.copy_(torch.as_tensor(np.asarray(self.value)).broadcast_to(shape)[box])


class Zero(Constant):
    """Every element is 0."""

    def __init__(self) -> None:
        super().__init__(0)


class One(Constant):
    """Every element is 1."""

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
    """A normal distribution with standard deviation `sigma` around `mean`."""

    def __init__(self, sigma: float = 0.01, mean: float = 0.0) -> None:
        require(self, sigma >= 0, f"sigma >= 0, not {sigma}")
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


def _calculate_fan_in_and_fan_out(shape: Sequence[int]) -> tuple[int, int]:
    """Users' own initializers import this private name of MindSpore's, and the next three."""
    if len(shape) < 2:
        raise ValueError(f"At {user_line()}, a weight of shape {tuple(shape)} has no fans.")
    return shape[1] * math.prod(shape[2:]), shape[0] * math.prod(shape[2:])


def _calculate_correct_fan(shape: Sequence[int], mode: str) -> int:
    return _calculate_fan_in_and_fan_out(shape)[("fan_in", "fan_out").index(mode.lower())]


_calculate_gain = torch.nn.init.calculate_gain


def _assignment(arr: np.ndarray, num: np.ndarray | float) -> np.ndarray:
    arr[...] = num
    return arr


class _Scaled(_Random):
    """A distribution whose deviation follows from the fan-in and fan-out of a weight."""

    _gaussian = False
    _dimensions = range(2, 65)

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return 1.0

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        sigma = self._deviation(*_calculate_fan_in_and_fan_out(shape))
        return _normal(uniform, sigma) if self._gaussian else uniform.mul_(sigma * math.sqrt(3))


class XavierUniform(_Scaled):
    """A uniform distribution with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""

    def __init__(self, gain: float = 1) -> None:
        self.gain = gain

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return self.gain * math.sqrt(2 / (fan_in + fan_out))


class XavierNormal(XavierUniform):
    """A normal distribution with standard deviation `gain * sqrt(2 / (fan_in + fan_out))`."""

    _gaussian = True


class HeUniform(_Scaled):
    """A uniform distribution whose deviation is the nonlinearity's gain over `sqrt(fan)`."""

    def __init__(
        self, negative_slope: float = 0, mode: str = "fan_in", nonlinearity: Any = "leaky_relu"
    ) -> None:
        require(self, mode in ("fan_in", "fan_out"), f"the mode fan_in or fan_out, not {mode!r}")
        self.negative_slope, self.nonlinearity = negative_slope, nonlinearity
        self.mode, self.gain = mode, torch.nn.init.calculate_gain(nonlinearity, negative_slope)

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        return self.gain / math.sqrt(fan_in if self.mode == "fan_in" else fan_out)


class HeNormal(HeUniform):
    """A normal distribution whose deviation is the nonlinearity's gain over `sqrt(fan)`."""

    _gaussian = True


class VarianceScaling(_Scaled):
    """The variance is `scale` over the fan-in, the fan-out or their mean."""

    def __init__(
        self, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal"
    ) -> None:
        require(self, scale > 0, f"scale > 0, not {scale}")
        for given, known in (
            (mode, ("fan_in", "fan_out", "fan_avg")),
            (distribution, ("uniform", "truncated_normal", "untruncated_normal")),
        ):
            require(self, given in known, f"one of {', '.join(known)}, not {given!r}")
        self.scale, self.mode, self.distribution = scale, mode, distribution
        self._gaussian = distribution != "uniform"

    def _deviation(self, fan_in: int, fan_out: int) -> float:
        fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
        return math.sqrt(self.scale / max(1, fans[self.mode]))

    def _shaped(self, uniform: torch.Tensor, shape: Shape) -> torch.Tensor:
        if self.distribution != "truncated_normal":
            return super()._shaped(uniform, shape)
        # A normal distribution that ends at two deviations keeps 0.8796 of its deviation.
        return super()._shaped(uniform.mul_(math.erf(math.sqrt(2))), shape).div_(0.87962566)


def _normal_box(box: Box, shape: Shape, token: int, device: torch.device) -> torch.Tensor:
    out = torch.empty([span.stop - span.start for span in box], device=device)
    Normal(1.0)._fill(out, box, shape, token)
    return out


class Orthogonal(Initializer):
    """Orthonormal rows or columns, times `gain`. Every rank factorises the full matrix."""

    _dimensions = range(2, 65)

    def __init__(self, gain: float = 1.0) -> None:
        self.gain = gain

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        rows, columns = shape[0], math.prod(shape[1:])
        tall = max(rows, columns), min(rows, columns)
        draws = _normal_box((slice(0, tall[0]), slice(0, tall[1])), tall, token, out.device)
        q, r = torch.linalg.qr(draws.double())
        q = q * r.diagonal().sign() * self.gain
        out.copy_((q.T if rows < columns else q).reshape(shape)[box])


class Sparse(Initializer):
    """A normal matrix in which a share `sparsity` of each column is 0."""

    _dimensions = range(2, 3)

    def __init__(self, sparsity: float, sigma: float = 0.01) -> None:
        require(self, 0 <= sparsity <= 1, f"a sparsity between 0 and 1, not {sparsity}")
        self.sparsity, self.sigma = sparsity, sigma

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        Normal(self.sigma)._fill(out, box, shape, token)
        (rows, columns), height = box, shape[0]
        width, other = max(1, 2**20 // height), Random(token).getrandbits(62)
        for left in range(columns.start, columns.stop, width):
            strip = slice(0, height), slice(left, min(left + width, columns.stop))
            places = _normal_box(strip, shape, other, out.device).argsort(dim=0, stable=True)
            zeros = places[rows] < math.ceil(self.sparsity * height)
            out[:, left - columns.start :][:, :width].masked_fill_(zeros, 0)


class Dirac(Initializer):
    """The weight of a convolution that passes the channels of each group on unchanged."""

    _draws = False
    _dimensions = range(3, 6)

    def __init__(self, groups: int = 1) -> None:
        self.groups = groups

    def _checked(self, shape: Any) -> Shape:
        divides = self.groups > 0 and sum(_checked_shape(shape)[:1]) % self.groups == 0
        require(self, divides, f"groups that divide the first size of {shape}, not {self.groups}")
        return super()._checked(shape)

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        steps = [torch.arange(span.start, span.stop, device=out.device) for span in box]
        outputs, inputs, *window = torch.meshgrid(*steps, indexing="ij")
        ones = outputs % (shape[0] // self.groups) == inputs
        for places, size in zip(window, shape[2:]):
            ones &= places == size // 2
        out.copy_(ones)


class Identity(Dirac):
    """A matrix with ones on the diagonal and zeros elsewhere."""

    _dimensions = range(2, 3)

    def __init__(self) -> None:
        super().__init__()


_KINDS = (
    *(Zero, One, Uniform, Normal, TruncatedNormal, XavierUniform, XavierNormal, HeUniform),
    *(HeNormal, VarianceScaling, Orthogonal, Dirac, Identity),
)
_BY_NAME: dict[str, type[Initializer]] = {kind.__name__.lower(): kind for kind in _KINDS}
_BY_NAME |= {"zeros": Zero, "ones": One}


_INITIALIZER_ALIAS = _BY_NAME


def _register(*aliases: str) -> Callable[[type[Initializer]], type[Initializer]]:
    """MindSpore's private decorator, by which a program gives its own initializer names."""

    def named(kind: type[Initializer]) -> type[Initializer]:
        for name in (kind.__name__, *aliases):
            _BY_NAME.setdefault(name.lower().replace("_", ""), kind)
        return kind

    return named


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
