"""Adam whose second moment of a matrix is kept as the means of its rows and columns."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..._runtime.base import accumulator
from ..._runtime.state import Rank
from ..._runtime.tensor import global_shape, layout_of, tag
from ..._sharding.layout import Layout
from ...common._checks import require
from ...common.initializer import initializer
from ...common.parameter import Parameter, ParameterTuple, named_after
from ...ops._updates import norms, sharding_axes, state_for, total
from .._types import LearningRate, WeightDecay
from ._groups import host_scalar
from .optimizer import Optimizer, Shards, as_state

__all__ = ["AdaFactor"]


def _without(items: Any, dim: int | None) -> tuple[Any, ...]:
    return tuple(item for i, item in enumerate(items) if i - len(items) != dim)


def _reduced_like(weight: torch.Tensor, dim: int | None) -> Any:
    """A placeholder for the weight without dimension `dim`, to shard its state to match."""
    layout = layout_of(weight)
    like = weight.new_empty((), dtype=accumulator(weight.dtype)).expand(_without(weight.shape, dim))
    return tag(like, layout and Layout(layout.world, _without(layout.cuts, dim)))


def _mean(x: torch.Tensor, along: int, weight: torch.Tensor, dim: int) -> torch.Tensor:
    """The global mean along `along`, which is sharded like dimension `dim` of the weight."""
    return total(x.sum(along), sharding_axes(weight, [dim])) / global_shape(weight)[dim]


class AdaFactor(Optimizer):
    """Adam with the second moments of a matrix factored into those of its rows and columns.

    The means and root mean squares are those of the global parameter.
    With `relative_step` the learning rate is `min(0.01, t**-0.5)`, or with `warmup_init`
    `min(1e-6 * t, t**-0.5)`. `scale_parameter` multiplies a constant or relative rate by the root
    mean square of the weight. `compression` has no effect: second moments are at least float32.
    """

    _decays_all = _dense_only = _communicates = True

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = 0.8,
        beta1: float | None = 0.9,
        weight_decay: WeightDecay = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(
            0.0 if learning_rate is None else learning_rate, params, weight_decay, loss_scale
        )
        require(
            self,
            relative_step == (learning_rate is None),
            "either a learning_rate or relative_step",
        )
        require(self, relative_step or not warmup_init, "relative_step for warmup_init")
        require(self, len(eps) == 2 and min(eps) >= 0, "two eps that are not negative")
        require(self, clip_threshold > 0, "clip_threshold > 0")
        require(self, 0 < decay_rate < 1, "a decay_rate between 0 and 1")
        require(self, 0 <= (beta1 or 0) < 1, "0 <= beta1 < 1")
        self.eps, self.clip_threshold, self.decay_rate = eps, clip_threshold, decay_rate
        self.beta1, self.relative_step, self.warmup_init = beta1 or 0.0, relative_step, warmup_init
        self.scale_parameter = scale_parameter and not self._rates[0].varies
        self.step = host_scalar([0.0], "afactor_step")
        if beta1:
            self.exp_avg = self._slot("exp_avg")
        self.exp_avg_sq_row = self._second_moments("exp_avg_sq_row", -1)
        self.exp_avg_sq_col = self._second_moments("exp_avg_sq_col", -2)
        self.exp_avg_sq = self._second_moments("exp_avg_sq", None)

    def _second_moments(self, prefix: str, dim: int | None) -> ParameterTuple:
        """A vector has only the full moment, and a matrix only the other two."""
        moments = []
        for i, weight in enumerate(self._weights):
            used = (weight.ndim > 1) == (dim is not None)
            shape = _without(weight.shape, dim) if used else (1,)
            zeros = Parameter(initializer(0, shape, accumulator(weight.dtype)))
            moments.append(as_state(named_after(weight, zeros), f"{prefix}_{weight.name or i}"))
        return ParameterTuple(moments)

    def _state(self, rank: Rank, weights: Shards) -> list[Any]:
        seconds = []
        kinds = zip(self.exp_avg_sq_row, self.exp_avg_sq_col, self.exp_avg_sq)
        for weight, (rows, columns, full) in zip(weights, kinds):
            used: Any = [(rows, -1), (columns, -2)] if weight.ndim > 1 else [(full, None)]
            seconds.append([state_for(rank, s, _reduced_like(weight, dim)) for s, dim in used])
        return [seconds, *super()._state(rank, weights)]

    def _rates_at(self, step: int) -> list[float]:
        if not self.relative_step:
            return super()._rates_at(step)
        limit = 1e-6 * (step + 1) if self.warmup_init else 0.01
        return [min(limit, (step + 1) ** -0.5)] * len(self._weights)

    def _stepped(self, step: int) -> None:
        self.step.fill_(step)

    def _direction(
        self, step: int, weight: torch.Tensor, grad: torch.Tensor, moments: Any
    ) -> torch.Tensor:
        grad = grad.to(accumulator(grad.dtype)) / self.loss_scale
        squares, share = grad.square() + self.eps[0], step**-self.decay_rate
        if weight.ndim < 2:
            return grad * moments[0].lerp_(squares, share).rsqrt()
        rows = moments[0].lerp_(_mean(squares, -1, weight, -1), share)
        columns = moments[1].lerp_(_mean(squares, -2, weight, -2), share)
        rows = rows / _mean(rows, -1, weight, -2).unsqueeze(-1)
        return grad * rows.rsqrt().unsqueeze(-1) * columns.rsqrt().unsqueeze(-2)

    def _update_dense(
        self,
        step: int,
        lr: float,
        decay: float,
        centralizes: bool,
        weights: Shards,
        grads: Shards,
        *state: Shards,
    ) -> None:
        seconds, *first = state
        updates = [self._direction(step, *three) for three in zip(weights, grads, seconds)]
        found = norms([*updates, *weights], weights * 2)
        for i, (weight, update) in enumerate(zip(weights, updates)):
            root = math.sqrt(math.prod(global_shape(weight)))
            rate: Any = lr
            if self.scale_parameter:
                rate = lr * (found[len(weights) + i] / root).clamp(min=self.eps[1])
            update *= rate / (found[i] / root / self.clip_threshold).clamp(min=1)
            if first:
                update = first[0][i].lerp_(update.to(weight.dtype), 1 - self.beta1)
            if decay:
                weight.mul_(1 - decay * rate)
            weight.sub_(update)
