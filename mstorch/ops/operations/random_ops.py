"""Random operators. A value depends only on its global position, so no strategy changes it.

With seeds of its own, an operator gives the same sequence of results in every run.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..._rules.pointwise import draws
from ..._rules.reduction.ordering import top
from ..._runtime.base import ShapeError, user_line
from ..._runtime.dispatch import dispatch
from ...common.tensor import Tensor
from .._types import Operand, Result, Scalar, Sizes
from ._made import Maker, sizes
from ._seeds import DrawCount


def _tensor(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) else Tensor(value)


class _Random(Maker):
    _stream: Hashable = None

    def __init__(self, seed: int = 0, seed2: int = 0) -> None:
        super().__init__()
        if not all(isinstance(n, int) and n >= 0 for n in (seed, seed2)):
            raise ValueError(
                f"{self.name} at {user_line()} takes seeds of 0 or more: {seed!r}, {seed2!r}."
            )
        self.seed, self.seed2, self._stream = seed, seed2, object()
        if seed or seed2:
            self._count = DrawCount(f"{type(self).__name__} {seed} {seed2}", self._stream)

    def _like(self, like: Any, distribution: Any, *parameters: Any) -> Any:
        seeds = (self.seed, self.seed2) if self.seed or self.seed2 else None
        recipe = draws.Recipe(distribution, seeds, self._stream)
        return dispatch(draws.uniform_draws, (like, recipe, *parameters), name=self.name)

    def _draw(self, shape: Any, dtype: Any, distribution: Any, *parameters: Any) -> Any:
        """Samples of `shape`, which is broadcast with the distribution's parameters."""
        tensors = [_tensor(parameter) for parameter in parameters]
        shapes = [sizes(shape), *(tuple(tensor.shape) for tensor in tensors)]
        try:
            shape = torch.broadcast_shapes(*shapes) if tensors else shapes[0]
        except RuntimeError:
            raise ShapeError(f"{self.name} at {user_line()} cannot broadcast {shapes}.") from None
        return self._like(self._blank(shape, dtype), distribution, *tensors)

    def _like_input(self, x: Any, dtype: Any, distribution: Any, *parameters: Any) -> Any:
        """One sample for each element of an input, which the strategy describes."""
        like = self._run(torch.zeros_like, _tensor(x).detach()).to(dtype)
        return self._like(like, distribution, *map(_tensor, parameters))


class UniformReal(_Random):
    """float32 samples, uniform in `[0, 1)`."""

    def __call__(self, shape: Sizes) -> Result:
        return self._draw(shape, torch.float32, draws.uniform)


class StandardNormal(_Random):
    """float32 samples from the normal distribution with mean 0 and variance 1."""

    def __call__(self, shape: Sizes) -> Result:
        return self._draw(shape, torch.float32, draws.normal)


class StandardLaplace(_Random):
    """float32 samples from the Laplace distribution with mean 0 and scale 1."""

    def __call__(self, shape: Sizes) -> Result:
        return self._draw(shape, torch.float32, draws.laplace)


class TruncatedNormal(_Random):
    """Standard normal samples that lie within two standard deviations."""

    def __init__(self, dtype: torch.dtype = torch.float32, seed: int = 0, seed2: int = 0) -> None:
        super().__init__(seed, seed2)
        self.dtype = dtype

    def __call__(self, shape: Sizes) -> Result:
        return self._draw(shape, self.dtype, draws.truncated_normal)


class UniformInt(_Random):
    """int32 samples, uniform in `[minval, maxval)`."""

    _inputs = 3

    def __call__(self, shape: Sizes, minval: Operand, maxval: Operand) -> Result:
        return self._draw(shape, torch.int32, draws.integers, minval, maxval)


class Gamma(_Random):
    """Samples from the gamma distribution with shape `alpha` and scale `beta`."""

    _inputs = 3

    def __call__(self, shape: Sizes, alpha: Operand, beta: Operand) -> Result:
        return self._draw(shape, torch.float32, draws.gamma, alpha, beta)


class RandomGamma(_Random):
    """Gamma samples of scale 1. The result's shape is `shape` followed by that of `alpha`."""

    _inputs = 2

    def __call__(self, shape: Sizes, alpha: torch.Tensor) -> Result:
        return self._draw((*sizes(shape), *alpha.shape), alpha.dtype, draws.gamma, alpha)


class Poisson(_Random):
    """int32 samples from the Poisson distribution with the given mean."""

    _inputs = 2

    def __call__(self, shape: Sizes, mean: Operand) -> Result:
        return self._draw(shape, torch.int32, draws.poisson, mean)


class RandomPoisson(_Random):
    """Poisson samples. The result's shape is `shape` followed by that of `rate`."""

    _inputs = 2

    def __init__(self, seed: int = 0, seed2: int = 0, dtype: torch.dtype = torch.int64) -> None:
        super().__init__(seed, seed2)
        self.dtype = dtype

    def __call__(self, shape: Sizes, rate: torch.Tensor) -> Result:
        return self._draw((*sizes(shape), *rate.shape), self.dtype, draws.poisson, rate)


class Bernoulli(_Random):
    """1 with probability `p` and otherwise 0, in the shape and type of `x`."""

    _inputs = 2

    def __init__(self, seed: int = -1, offset: int = 0) -> None:
        super().__init__(*((seed + 1, offset) if seed != -1 else ()))

    def __call__(self, x: torch.Tensor, p: Scalar) -> Result:
        if not isinstance(p, torch.Tensor) and not 0 <= p <= 1:
            raise ValueError(f"{self.name} at {user_line()} needs 0 <= p <= 1, not {p}.")
        return self._like_input(x, x.dtype, draws.bernoulli, p)


class Multinomial(_Random):
    """For each row of weights, the indices of `num_samples` draws with replacement."""

    def __init__(self, seed: int = 0, seed2: int = 0, dtype: torch.dtype = torch.int32) -> None:
        super().__init__(seed, seed2)
        self.dtype = dtype

    def __call__(self, x: torch.Tensor, num_samples: int) -> Result:
        return self._sample(x, int(num_samples), replacement=True)

    def _sample(self, x: Any, count: int, replacement: bool) -> Any:
        if x.ndim not in (1, 2) or count < 1:
            raise ShapeError(
                f"{self.name} at {user_line()} cannot draw {count} times from shape {x.shape}. "
                "It needs one or two dimensions, and at least one draw."
            )
        if not replacement:
            # Dividing the weights by exponential samples and taking the top k is equivalent to
            # drawing k times without replacement.
            waits = -self._like_input(x, torch.float64, draws.Source.fraction).log()
            return dispatch(top, (x.detach() / waits, count, -1, True))[1].to(self.dtype)
        edges = self._run(torch.detach, x).double().cumsum(-1)
        totals = edges.amax(-1, keepdim=True)
        like = totals + dispatch(torch.zeros, (count,), {"device": x.device})
        levels = self._like(like, draws.Source.fraction) * totals
        return dispatch(draws.count_below, (edges, levels)).to(self.dtype)


class RandomCategorical(_Random):
    """For each row of logits, `num_sample` class indices drawn with replacement."""

    def __init__(self, dtype: torch.dtype = torch.int64) -> None:
        super().__init__()
        self.dtype = dtype

    def __call__(self, logits: torch.Tensor, num_sample: int, seed: int = 0) -> Result:
        sampler = Multinomial(int(seed), 0, self.dtype)
        sampler._stream = self._stream
        return sampler(self._run(torch.softmax, logits, -1), num_sample)


class RandomChoiceWithMask(_Random):
    """The coordinates of `count` of the true elements, and which of those rows are in use."""

    def __init__(self, count: int = 256, seed: int = 0, seed2: int = 0) -> None:
        super().__init__(seed, seed2)
        if count < 1:
            raise ValueError(f"{self.name} at {user_line()} needs count > 0, not {count}.")
        self.count = count

    def __call__(self, input_x: torch.Tensor) -> tuple[Result, Result]:
        keys = self._like_input(input_x, torch.float64, draws.Source.fraction)
        keys = torch.where(input_x.bool(), keys, -1.0).reshape(-1)
        found = min(self.count, len(keys))
        keys, places = dispatch(top, (keys, found, 0, True))
        unused = keys.new_zeros(self.count - found)
        valid, places = torch.cat([keys, unused]) > 0, torch.cat([places, unused.long()])
        columns: list[Any] = []
        for size in reversed(input_x.shape):
            columns.insert(0, places % size * valid)
            places = places // size
        return torch.stack(columns, 1).int(), valid


class RandpermV2(_Random):
    """A random permutation of the integers below `n`."""

    def __init__(self, seed: int = 0, offset: int = 0, dtype: torch.dtype = torch.int64) -> None:
        super().__init__(max(seed, 0), offset)
        self.dtype = dtype

    def __call__(self, n: int | torch.Tensor) -> Result:
        keys = self._draw(n, torch.float64, draws.Source.fraction)
        return torch.argsort(keys, stable=True).to(self.dtype)


class Randperm(RandpermV2):
    """A random permutation of the integers below `n`, padded to `max_length`."""

    def __init__(
        self, max_length: int = 1, pad: int = -1, dtype: torch.dtype = torch.int32
    ) -> None:
        super().__init__(dtype=dtype)
        self.max_length, self.pad = max_length, pad

    def __call__(self, n: int | torch.Tensor) -> Result:
        if not 0 <= (count := int(n)) <= self.max_length:
            raise ValueError(
                f"Randperm at {user_line()} takes 0 to {self.max_length}, not {count}."
            )
        order = super().__call__(count)
        return torch.cat([order, order.new_full((self.max_length - count,), self.pad)])


class RandomShuffle(_Random):
    """The rows in a random order."""

    def __call__(self, x: torch.Tensor) -> Result:
        order = RandpermV2(self.seed, self.seed2)
        order._stream = self._stream
        x = self._run(torch.clone, x)
        return torch.index_select(x, 0, order(len(x))) if x.ndim else x


__all__ = [
    "Bernoulli", "Gamma", "Multinomial", "Poisson", "RandomCategorical", "RandomChoiceWithMask",
    "RandomGamma", "RandomPoisson", "RandomShuffle", "Randperm", "RandpermV2", "StandardLaplace",
    "StandardNormal", "TruncatedNormal", "UniformInt", "UniformReal",
]  # fmt: skip
