"""Tensors whose elements follow from their global position: random draws and ranges.

Each operator takes a tensor that gives the result its shape, type and layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..._runtime.base import Effect, host_call
from ..._runtime.dispatch import LocalContext, Rule, Sample, declare, example
from ..._runtime.tensor.rng import BITS, fill_bits, new_token, seeded_token
from ..._sharding.layout import Box, Shape
from ..arguments import place_of
from .elementwise import broadcasting


@dataclass
class Recipe:
    """A distribution, and the seeds of an operator that has its own. No plan depends on it."""

    distribution: Callable[..., Tensor]  # (source, *tensors)
    seeds: tuple[int, ...] | None = None
    stream: Hashable = None  # whose calls are counted


@host_call(Effect.READS)
def _tokens_from(token: int) -> Random:
    return Random(token)


@host_call(Effect.READS)
def _next_token(tokens: Random) -> int:
    return tokens.getrandbits(62)


class Source:
    """Independent draws for the elements of one shard."""

    def __init__(self, like: Tensor, box: Box, shape: Shape, token: int) -> None:
        self.like, self.box, self.shape, self.tokens = like, box, shape, _tokens_from(token)

    def _bits(self, dtype: torch.dtype) -> Tensor:
        out = self.like.new_empty(self.like.shape, dtype=dtype)
        return fill_bits(out, self.box, self.shape, _next_token(self.tokens))

    def centred(self, fine: bool = False) -> Tensor:
        """Uniform on the open interval from -1 to 1: float32, or with twice the bits float64."""
        if not fine and self.like.dtype != torch.float64:
            return self._bits(torch.float32).add_(0.5).mul_(2.0 ** (1 - BITS))
        high, low = self._bits(torch.float64), self._bits(torch.float64)
        return high.add_(low.add_(0.5), alpha=2.0**-BITS).add_(0.5).mul_(2.0 ** (1 - BITS))

    def fraction(self) -> Tensor:
        """Uniform on the open interval from 0 to 1, as float64."""
        return self.centred(fine=True).add_(1).div_(2)


def uniform(source: Source) -> Tensor:
    """From 0 up to 1, which rounding to the result's type must not reach."""
    below_one = 1 - torch.finfo(source.like.dtype).eps / 2
    return source.centred().add_(1).div_(2).clamp_(max=below_one)


def normal(source: Source, mass: float = 1.0) -> Tensor:
    """`mass` is the share of the distribution that is kept, around its mean."""
    return source.centred().mul_(mass).erfinv_().mul_(math.sqrt(2))


def truncated_normal(source: Source) -> Tensor:
    return normal(source, math.erf(math.sqrt(2)))


def laplace(source: Source) -> Tensor:
    draws = source.centred()
    return -draws.sign() * torch.log1p(-draws.abs())


def integers(source: Source, low: Tensor, high: Tensor) -> Tensor:
    return (source.fraction() * (high.double() - low.double())).long() + low


def bernoulli(source: Source, p: Tensor) -> Tensor:
    return source.fraction() < p


def gamma(source: Source, alpha: Tensor, scale: Any = 1.0) -> Tensor:
    """Marsaglia and Tsang's method for alpha + 1. All 8 tries fail once in 10**10 elements."""
    alpha = alpha.double()
    d = alpha + 2 / 3
    result = d.expand(source.like.shape)
    for _ in range(8):
        x = normal(source).double()
        v = (1 + x * (9 * d).rsqrt()) ** 3
        accepted = source.fraction().log() < x * x / 2 + d * (1 - v + v.log())
        result = torch.where(accepted, d * v, result)
    return result * source.fraction() ** (1 / alpha) * scale


def poisson(source: Source, rate: Tensor) -> Tensor:
    """The least count at which the distribution function reaches a draw, by bisection."""
    rate, level = rate.double(), source.fraction()
    reach = 8 * rate.sqrt() + 16
    low, high = (rate - reach).floor().clamp(min=0), (rate + reach).ceil()
    for _ in range(24):
        middle = ((low + high) / 2).floor()
        enough = torch.special.gammaincc(middle + 1, rate) >= level
        low, high = torch.where(enough, low, middle + 1), torch.where(enough, middle, high)
    return high


def _drawn(ctx: LocalContext | None, like: Tensor, recipe: Recipe, *tensors: Tensor) -> Tensor:
    token = new_token() if recipe.seeds is None else seeded_token(recipe.stream, recipe.seeds)
    source = Source(like, *place_of(ctx, like), token)
    return recipe.distribution(source, *map(torch.detach, tensors)).to(like.dtype)


def uniform_draws(like: Tensor, recipe: Recipe, *tensors: Tensor) -> Tensor:
    """Draws, shaped by the recipe. By this name dispatch knows to share rank 0's generator."""
    return _drawn(None, like, recipe, *tensors)


def _positions(ctx: LocalContext | None, like: Tensor) -> Tensor:
    (span,), _ = place_of(ctx, like)
    return torch.arange(span.start, span.stop, dtype=like.dtype, device=like.device)


def positions(like: Tensor) -> Tensor:
    """0, 1, 2 and so on."""
    return _positions(None, like)


def count_below(edges: Tensor, levels: Tensor) -> Tensor:
    """For each level, how many of its row's rising edges lie below it."""
    return torch.searchsorted(edges.contiguous(), levels.contiguous())


declare(
    [uniform_draws],
    Rule(
        broadcasting,
        [
            example(uniform_draws, Sample("a b c"), Recipe(normal)),
            example(uniform_draws, Sample("a b"), Recipe(bernoulli), Sample("b", "unit")),
        ],
        _drawn,
        always_local=True,
        ignores_floats=True,
    ),
)
declare(
    [positions],
    Rule("n -> n", [example(positions, Sample("n", "int"))], _positions, always_local=True),
)
declare(
    [count_below],
    Rule("... c, ... n -> ... n", [example(count_below, Sample("a 1"), Sample("a n"))]),
)
