"""Random draws as functions. The calls of a function with one seed form one sequence."""

from __future__ import annotations

from typing import Any

import torch

from ..._rules.pointwise import draws
from ..._runtime.base import user_line
from .._types import Operand, Result, Scalar, Sizes
from ..operations import random_ops as P


def _seeded(primitive: Any, seed: int | None) -> Any:
    if seed is not None:
        if not isinstance(seed, int) or seed < 0:
            raise ValueError(f"The seed at {user_line()} must be 0 or more, not {seed!r}.")
        primitive.seed, primitive.seed2, primitive._stream = seed, 1, (primitive.name, seed)
    return primitive


def _floating(dtype: Any) -> Any:
    if not dtype.is_floating_point:
        raise ValueError(f"The draw at {user_line()} needs a floating type, not {dtype}.")
    return dtype


def _integers(low: int, high: int, dtype: Any) -> Any:
    if dtype.is_floating_point or not low < high:
        raise ValueError(
            f"The draw at {user_line()} needs low < high and an integer type, "
            f"not {low}, {high} and {dtype}."
        )
    return dtype, draws.integers, low, high


def _size(size: tuple[Any, ...]) -> Any:
    return size[0] if len(size) == 1 else size


def rand(*size: Sizes, dtype: torch.dtype | None = None, seed: int | None = None) -> Result:
    """Samples that are uniform in `[0, 1)`, float32 by default."""
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.UniformReal(), seed)._draw(_size(size), dtype, draws.uniform)


def randn(*size: Sizes, dtype: torch.dtype | None = None, seed: int | None = None) -> Result:
    """Standard normal samples, float32 by default."""
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.StandardNormal(), seed)._draw(_size(size), dtype, draws.normal)


def randint(
    low: int, high: int, size: Sizes, seed: int | None = None, *, dtype: torch.dtype | None = None
) -> Result:
    """Integers that are uniform in `[low, high)`, int64 by default."""
    return _seeded(P.UniformInt(), seed)._draw(size, *_integers(low, high, dtype or torch.int64))


def rand_like(
    input: torch.Tensor, seed: int | None = None, *, dtype: torch.dtype | None = None
) -> Result:
    """Uniform samples in `[0, 1)`, with the shape and by default the type of `input`."""
    dtype = _floating(dtype or input.dtype)
    return _seeded(P.UniformReal(), seed)._like_input(input, dtype, draws.uniform)


def randn_like(
    input: torch.Tensor, seed: int | None = None, *, dtype: torch.dtype | None = None
) -> Result:
    """Standard normal samples with the shape of `input`, float32 by default."""
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.StandardNormal(), seed)._like_input(input, dtype, draws.normal)


def randint_like(
    input: torch.Tensor,
    low: int,
    high: int,
    seed: int | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> Result:
    """Uniform integers in `[low, high)`, with the shape and by default the type of `input`."""
    recipe = _integers(low, high, dtype or input.dtype)
    return _seeded(P.UniformInt(), seed)._like_input(input, *recipe)


def uniform(
    shape: Sizes,
    minval: Scalar,
    maxval: Scalar,
    seed: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Result:
    """Floats or integers that are uniform in `[minval, maxval)`."""
    if not dtype.is_floating_point:
        return _seeded(P.UniformInt(), seed)._draw(shape, dtype, draws.integers, minval, maxval)
    return rand(shape, dtype=dtype, seed=seed) * (maxval - minval) + minval


def standard_normal(shape: Sizes, seed: int | None = None) -> Result:
    """float32 samples from the normal distribution with mean 0 and variance 1."""
    return randn(shape, seed=seed)


def standard_laplace(shape: Sizes, seed: int | None = None) -> Result:
    """float32 samples from the Laplace distribution with mean 0 and scale 1."""
    return _seeded(P.StandardLaplace(), seed)(shape)


def normal(shape: Sizes, mean: Operand, stddev: Operand, seed: int | None = None) -> Result:
    """Normal samples with the given mean and standard deviation."""
    return standard_normal(shape, seed) * stddev + mean


def laplace(shape: Sizes, mean: Operand, lambda_param: Operand, seed: int | None = None) -> Result:
    """Laplace samples with the given mean and the scale `lambda_param`."""
    return standard_laplace(shape, seed) * lambda_param + mean


def gamma(shape: Sizes, alpha: Operand, beta: Operand, seed: int | None = None) -> Result:
    """Samples from the gamma distribution with shape `alpha` and scale `beta`."""
    return _seeded(P.Gamma(), seed)(shape, alpha, beta)


def random_gamma(shape: Sizes, alpha: torch.Tensor, seed: int | None = None) -> Result:
    """Gamma samples of scale 1. The result's shape is `shape` followed by that of `alpha`."""
    return _seeded(P.RandomGamma(), seed)(shape, alpha)


def poisson(shape: Sizes, mean: Operand, seed: int | None = None) -> Result:
    """int32 samples from the Poisson distribution with the given mean."""
    return _seeded(P.Poisson(), seed)(shape, mean)


def random_poisson(
    shape: Sizes, rate: torch.Tensor, seed: int | None = None, dtype: torch.dtype = torch.float32
) -> Result:
    """Poisson samples. The result's shape is `shape` followed by that of `rate`."""
    return _seeded(P.RandomPoisson(dtype=dtype), seed)(shape, rate)


def bernoulli(input: torch.Tensor, p: Scalar = 0.5, seed: int | None = None) -> Result:
    """1 with probability `p` and otherwise 0, in the shape and type of `input`."""
    return _seeded(P.Bernoulli(), None if seed == -1 else seed)(input, p)


def multinomial(
    input: torch.Tensor, num_samples: int, replacement: bool = True, seed: int | None = None
) -> Result:
    """For each row of weights, the indices of `num_samples` draws, by default with replacement."""
    return _seeded(P.Multinomial(), seed)._sample(input, num_samples, replacement)


def random_categorical(
    logits: torch.Tensor, num_sample: int, seed: int = 0, dtype: torch.dtype = torch.int64
) -> Result:
    """For each row of logits, `num_sample` class indices drawn with replacement."""
    sampler = _seeded(P.Multinomial(dtype=dtype), seed or None)
    return sampler(torch.softmax(logits, -1), num_sample)


def choice_with_mask(
    input_x: torch.Tensor, count: int = 256, seed: int | None = None
) -> tuple[Result, Result]:
    """The coordinates of `count` of the true elements, and which of those rows are in use."""
    return _seeded(P.RandomChoiceWithMask(count), seed)(input_x)


def randperm(
    n: int | torch.Tensor, seed: int = 0, offset: int = 0, dtype: torch.dtype = torch.int64
) -> Result:
    """A random permutation of the integers below `n`."""
    return P.RandpermV2(seed, offset, dtype)(n)


def shuffle(x: torch.Tensor, seed: int | None = None) -> Result:
    """The rows in a random order."""
    return _seeded(P.RandomShuffle(), seed)(x)


__all__ = [
    "bernoulli", "choice_with_mask", "gamma", "laplace", "multinomial", "normal", "poisson", "rand",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "random_categorical",
    "random_gamma", "random_poisson", "randperm", "shuffle", "standard_laplace", "standard_normal",
    "uniform",
]  # fmt: skip
