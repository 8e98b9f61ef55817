"""Updates that treat each element alone, in place on shards.

Each takes the weight, its state and its gradient, and then numbers or tensors without dimensions.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _average(mean: Tensor, value: Tensor, keep: Any) -> Tensor:
    return mean.mul_(keep).add_(value * (1 - keep))


def descent(w: Tensor, g: Tensor, lr: Any) -> None:
    w -= lr * g


def momentum(w: Tensor, a: Tensor, g: Tensor, lr: Any, keep: Any, nesterov: bool) -> None:
    a.mul_(keep).add_(g)
    w -= lr * (g + keep * a if nesterov else a)


def adagrad(w: Tensor, squares: Tensor, g: Tensor, lr: Any, accumulates: bool) -> None:
    if accumulates:
        squares.addcmul_(g, g)
    w -= lr * g / squares.sqrt().clamp(min=torch.finfo(w.dtype).tiny)


def adam(
    w: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    decay: Any,
    nesterov: bool,
) -> None:
    """Adam with decoupled weight decay. The caller folds any bias correction into `lr`."""
    _average(m, g, beta1)
    ahead = _average(m.clone(), g, beta1) if nesterov else m
    w -= lr * (ahead / (_average(v, g * g, beta2).sqrt() + eps) + decay * w)


def normed_adam(w: Tensor, m: Tensor, v: Tensor, g: Tensor, norm: Any, *numbers: Any) -> None:
    """A norm that is all but zero divides nothing."""
    adam(w, m, v, g / (norm + (1 - norm) * (norm < 1e-10)), *numbers)


def ada_max(
    w: Tensor,
    m: Tensor,
    v: Tensor,
    g: Tensor,
    power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
) -> None:
    torch.maximum(v * beta2, g.abs(), out=v)
    w -= lr / (1 - power) * _average(m, g, beta1) / (v + eps)


def adadelta(
    w: Tensor, squares: Tensor, steps: Tensor, g: Tensor, lr: Any, rho: Any, eps: Any
) -> None:
    update = g * (steps + eps).sqrt() * (_average(squares, g * g, rho) + eps).rsqrt()
    _average(steps, update * update, rho)
    w -= lr * update


def rms_prop(
    w: Tensor, squares: Tensor, m: Tensor, g: Tensor, lr: Any, decay: Any, keep: Any, eps: Any
) -> None:
    w -= m.mul_(keep).add_(lr * g * (_average(squares, g * g, decay) + eps).rsqrt())


def centered_rms_prop(
    w: Tensor,
    mean: Tensor,
    squares: Tensor,
    m: Tensor,
    g: Tensor,
    lr: Any,
    decay: Any,
    keep: Any,
    eps: Any,
) -> None:
    variance = _average(squares, g * g, decay) - _average(mean, g, decay).square()
    w -= m.mul_(keep).add_(lr * g * (variance.clamp(min=0) + eps).rsqrt())
