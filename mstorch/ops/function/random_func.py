"""Random draws as functions. The calls of a function with one seed form one sequence."""

from __future__ import annotations

from typing import Any

import torch

from ..._rules import draws
from ..._runtime.errors import user_line
from ..operations import random_ops as P
from ..operations._table import defined_in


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


def rand(*size: Any, dtype: Any = None, seed: int | None = None) -> Any:
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.UniformReal(), seed)._draw(_size(size), dtype, draws.uniform)


def randn(*size: Any, dtype: Any = None, seed: int | None = None) -> Any:
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.StandardNormal(), seed)._draw(_size(size), dtype, draws.normal)


def randint(low: int, high: int, size: Any, seed: int | None = None, *, dtype: Any = None) -> Any:
    return _seeded(P.UniformInt(), seed)._draw(size, *_integers(low, high, dtype or torch.int64))


def rand_like(input: Any, seed: int | None = None, *, dtype: Any = None) -> Any:
    dtype = _floating(dtype or input.dtype)
    return _seeded(P.UniformReal(), seed)._like_input(input, dtype, draws.uniform)


def randn_like(input: Any, seed: int | None = None, *, dtype: Any = None) -> Any:
    dtype = _floating(dtype or torch.float32)
    return _seeded(P.StandardNormal(), seed)._like_input(input, dtype, draws.normal)


def randint_like(
    input: Any, low: int, high: int, seed: int | None = None, *, dtype: Any = None
) -> Any:
    recipe = _integers(low, high, dtype or input.dtype)
    return _seeded(P.UniformInt(), seed)._like_input(input, *recipe)


def uniform(
    shape: Any, minval: Any, maxval: Any, seed: int | None = None, dtype: Any = torch.float32
) -> Any:
    if not dtype.is_floating_point:
        return _seeded(P.UniformInt(), seed)._draw(shape, dtype, draws.integers, minval, maxval)
    return rand(shape, dtype=dtype, seed=seed) * (maxval - minval) + minval


def standard_normal(shape: Any, seed: int | None = None) -> Any:
    return randn(shape, seed=seed)


def standard_laplace(shape: Any, seed: int | None = None) -> Any:
    return _seeded(P.StandardLaplace(), seed)(shape)


def normal(shape: Any, mean: Any, stddev: Any, seed: int | None = None) -> Any:
    return standard_normal(shape, seed) * stddev + mean


def laplace(shape: Any, mean: Any, lambda_param: Any, seed: int | None = None) -> Any:
    return standard_laplace(shape, seed) * lambda_param + mean


def gamma(shape: Any, alpha: Any, beta: Any, seed: int | None = None) -> Any:
    return _seeded(P.Gamma(), seed)(shape, alpha, beta)


def random_gamma(shape: Any, alpha: Any, seed: int | None = None) -> Any:
    return _seeded(P.RandomGamma(), seed)(shape, alpha)


def poisson(shape: Any, mean: Any, seed: int | None = None) -> Any:
    return _seeded(P.Poisson(), seed)(shape, mean)


def random_poisson(
    shape: Any, rate: Any, seed: int | None = None, dtype: Any = torch.float32
) -> Any:
    return _seeded(P.RandomPoisson(dtype=dtype), seed)(shape, rate)


def bernoulli(input: Any, p: Any = 0.5, seed: int | None = None) -> Any:
    return _seeded(P.Bernoulli(), None if seed == -1 else seed)(input, p)


def multinomial(
    input: Any, num_samples: int, replacement: bool = True, seed: int | None = None
) -> Any:
    return _seeded(P.Multinomial(), seed)._sample(input, num_samples, replacement)


def random_categorical(
    logits: Any, num_sample: int, seed: int = 0, dtype: Any = torch.int64
) -> Any:
    sampler = _seeded(P.Multinomial(dtype=dtype), seed or None)
    return sampler(torch.softmax(logits, -1), num_sample)


def choice_with_mask(input_x: Any, count: int = 256, seed: int | None = None) -> Any:
    return _seeded(P.RandomChoiceWithMask(count), seed)(input_x)


def randperm(n: Any, seed: int = 0, offset: int = 0, dtype: Any = torch.int64) -> Any:
    return P.RandpermV2(seed, offset, dtype)(n)


def shuffle(x: Any, seed: int | None = None) -> Any:
    return _seeded(P.RandomShuffle(), seed)(x)


__all__ = defined_in(globals())
