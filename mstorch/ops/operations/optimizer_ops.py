"""The updates that hand-written optimizers call. Each rank updates its own shard.

The state and the gradient are redistributed to the weight's layout, so a strategy has no effect.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime.base import ShapeError, no_dispatch, user_line
from ..._runtime.dispatch import after_write, before_write, resolved
from ..._runtime.redistribute import SparseGrad
from ..._runtime.state import current
from ..._runtime.tensor import global_shape
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from .. import _formulas
from .._types import Result, Scalar
from .._updates import gradient_for, state_for
from ..primitive import Primitive


def _scalar(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return (value.full_tensor() if isinstance(value, Tensor) else value).reshape(())


class _Update(Primitive):
    def __init__(self, use_locking: bool = False) -> None:
        super().__init__()

    def _apply(self, formula: Any, targets: Sequence[Any], grad: Any, *numbers: Any) -> Any:
        """Update `targets`, which are the weight and its state, and return them."""
        rank = current()
        with no_dispatch(), torch.no_grad():
            shapes = [global_shape(target) for target in targets]
            if len(set(shapes)) > 1:
                raise ShapeError(
                    f"{self.name} at {user_line()} needs state of the weight's shape: {shapes}."
                )
            weight = resolved(rank, targets[0])
            shards = [weight, *(state_for(rank, state, weight, True) for state in targets[1:])]
            # Float32 state beside a half-precision weight is there to compute the step in float32.
            widest = max(shards, key=torch.Tensor.element_size)
            grad = gradient_for(rank, grad, widest)
            if not rank.is_dry_run:
                grad = grad.dense(tuple(weight.shape)) if isinstance(grad, SparseGrad) else grad
                before_write(rank, shards)
                wide = [t if t.dtype == widest.dtype else t.to(widest.dtype) for t in shards]
                formula(*wide, grad, *map(_scalar, numbers))
                for shard, value in zip(shards, wide):
                    if value is not shard:
                        shard.copy_(value)
                after_write(rank, shards)
        return tuple(targets)


class ApplyGradientDescent(_Update):
    """`var -= alpha * delta`, in place."""

    def __call__(self, var: torch.Tensor, alpha: Scalar, delta: torch.Tensor | RowTensor) -> Result:
        return self._apply(_formulas.descent, [var], delta, alpha)[0]


class ApplyMomentum(_Update):
    """One step of SGD with momentum, in place. Returns the variable."""

    def __init__(
        self, use_nesterov: bool = False, use_locking: bool = False, gradient_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.use_nesterov, self.gradient_scale = use_nesterov, gradient_scale

    def __call__(
        self,
        variable: torch.Tensor,
        accumulation: torch.Tensor,
        learning_rate: Scalar,
        gradient: torch.Tensor | RowTensor,
        momentum: Scalar,
    ) -> Result:
        if self.gradient_scale != 1:
            gradient = gradient * self.gradient_scale
        numbers = learning_rate, momentum, self.use_nesterov
        return self._apply(_formulas.momentum, [variable, accumulation], gradient, *numbers)[0]


class ApplyAdagrad(_Update):
    """One Adagrad step, in place. Returns the variable and the accumulator."""

    def __init__(self, update_slots: bool = True) -> None:
        super().__init__()
        self.update_slots = update_slots

    def __call__(
        self, var: torch.Tensor, accum: torch.Tensor, lr: Scalar, grad: torch.Tensor | RowTensor
    ) -> tuple[Result, ...]:
        return self._apply(_formulas.adagrad, [var, accum], grad, lr, self.update_slots)


class Adam(_Update):
    """One Adam step with bias correction, in place. Returns `var`, `m` and `v`."""

    def __init__(self, use_locking: bool = False, use_nesterov: bool = False) -> None:
        super().__init__()
        self.use_nesterov = use_nesterov

    def __call__(
        self,
        var: torch.Tensor,
        m: torch.Tensor,
        v: torch.Tensor,
        beta1_power: Scalar,
        beta2_power: Scalar,
        lr: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        gradient: torch.Tensor | RowTensor,
    ) -> tuple[Result, ...]:
        rate = lr * (1 - beta2_power) ** 0.5 / (1 - beta1_power)
        numbers = rate, beta1, beta2, epsilon, 0.0, self.use_nesterov
        return self._apply(_formulas.adam, [var, m, v], gradient, *numbers)


class AdamWeightDecay(_Update):
    """One Adam step with decoupled weight decay and no bias correction, in place."""

    def __call__(
        self,
        var: torch.Tensor,
        m: torch.Tensor,
        v: torch.Tensor,
        lr: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        decay: Scalar,
        gradient: torch.Tensor | RowTensor,
    ) -> tuple[Result, ...]:
        numbers = lr, beta1, beta2, epsilon, decay, False
        return self._apply(_formulas.adam, [var, m, v], gradient, *numbers)


class FusedCastAdamWeightDecay(_Update):
    """AdamWeightDecay on the gradient divided by `global_norm`."""

    def __call__(
        self,
        var: torch.Tensor,
        m: torch.Tensor,
        v: torch.Tensor,
        lr: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        decay: Scalar,
        gradient: torch.Tensor | RowTensor,
        global_norm: Scalar = 1.0,
    ) -> tuple[Result, ...]:
        numbers = global_norm, lr, beta1, beta2, epsilon, decay, False
        return self._apply(_formulas.normed_adam, [var, m, v], gradient, *numbers)


class AdamNoUpdateParam(Adam):
    """Updates Adam's `m` and `v` in place, and returns what the step would add to the weight."""

    def __call__(self, m: torch.Tensor, v: torch.Tensor, *others: Any) -> Result:  # type: ignore[override]
        with torch.no_grad():
            return super().__call__(torch.zeros_like(m), m, v, *others)[0]


class ApplyAdaMax(_Update):
    """One AdaMax step, in place. Returns `var`, `m` and `v`."""

    def __call__(
        self,
        var: torch.Tensor,
        m: torch.Tensor,
        v: torch.Tensor,
        beta1_power: Scalar,
        lr: Scalar,
        beta1: Scalar,
        beta2: Scalar,
        epsilon: Scalar,
        grad: torch.Tensor | RowTensor,
    ) -> tuple[Result, ...]:
        numbers = beta1_power, lr, beta1, beta2, epsilon
        return self._apply(_formulas.ada_max, [var, m, v], grad, *numbers)


class ApplyAdadelta(_Update):
    """One Adadelta step, in place. Returns the variable and both accumulators."""

    def __call__(
        self,
        var: torch.Tensor,
        accum: torch.Tensor,
        accum_update: torch.Tensor,
        lr: Scalar,
        rho: Scalar,
        epsilon: Scalar,
        grad: torch.Tensor | RowTensor,
    ) -> tuple[Result, ...]:
        return self._apply(_formulas.adadelta, [var, accum, accum_update], grad, lr, rho, epsilon)


class ApplyRMSProp(_Update):
    """One RMSProp step, in place, with `epsilon` inside the root. Returns the variable."""

    def __call__(
        self,
        var: torch.Tensor,
        mean_square: torch.Tensor,
        moment: torch.Tensor,
        learning_rate: Scalar,
        grad: torch.Tensor | RowTensor,
        decay: Scalar,
        momentum: Scalar,
        epsilon: Scalar,
    ) -> Result:
        numbers = learning_rate, decay, momentum, epsilon
        return self._apply(_formulas.rms_prop, [var, mean_square, moment], grad, *numbers)[0]


class ApplyCenteredRMSProp(_Update):
    """One RMSProp step that divides by the gradient's standard deviation, in place."""

    def __call__(
        self,
        var: torch.Tensor,
        mean_gradient: torch.Tensor,
        mean_square: torch.Tensor,
        moment: torch.Tensor,
        grad: torch.Tensor | RowTensor,
        learning_rate: Scalar,
        decay: Scalar,
        momentum: Scalar,
        epsilon: Scalar,
    ) -> Result:
        targets = [var, mean_gradient, mean_square, moment]
        numbers = learning_rate, decay, momentum, epsilon
        return self._apply(_formulas.centered_rms_prop, targets, grad, *numbers)[0]


__all__ = [
    "Adam", "AdamNoUpdateParam", "AdamWeightDecay", "ApplyAdaMax", "ApplyAdadelta", "ApplyAdagrad",
    "ApplyCenteredRMSProp", "ApplyGradientDescent", "ApplyMomentum", "ApplyRMSProp",
    "FusedCastAdamWeightDecay",
]  # fmt: skip
