"""`nn.Optimizer` with torch's `param_groups`, which every step reads anew."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch

from ..._runtime.base.torch_private import foreach_op, fused_adam, fused_sgd
from ...common._checks import require
from ...common.parameter import Parameter
from ...nn.optim._groups import host_scalar, read
from ...nn.optim.optimizer import Optimizer, Shards

Group = dict[str, Any]


class _WithGroups(Optimizer):
    """A group may have each of `defaults` for itself. Its "lr" is a Parameter."""

    _dense_only = True
    _counter = "state_step"  # MindSpore's name for the count of steps
    _counts_from = 0
    _group: Group  # the one that is being updated

    def __init__(self, params: Iterable[Any], defaults: Group) -> None:
        items = list(params)
        given = items if items and isinstance(items[0], dict) else [{"params": items}]
        groups: list[Group] = [defaults | group for group in given]
        for group in groups:
            weights = group.get("params", ())
            group["params"] = [weights] if isinstance(weights, Parameter) else list(weights)
        plain = [{key: group[key] for key in ("params", "lr", "weight_decay")} for group in groups]
        super().__init__(defaults["lr"], plain)
        require(self, self.param_length > 0, "at least one parameter")
        require(self, not self.dynamic_lr, "a number as lr")
        for group, rate in zip(groups, self._rates[1:]):
            self._check(group)
            group["lr"] = rate.held
        self.defaults, self.param_groups = defaults, groups
        self.group_start_id = [*accumulate((len(g["params"]) for g in groups), initial=0)]

    def _check(self, group: Group) -> None:
        """Raise if the group's options make no sense."""

    @property
    def lrs(self) -> list[Any]:
        """Each group's learning rate."""
        return [group["lr"] for group in self.param_groups]

    @property
    def _step(self) -> int:
        return int(read(getattr(self, self._counter))) - self._counts_from

    def _stepped(self, step: int) -> None:
        getattr(self, self._counter).fill_(step + self._counts_from)

    def _each(self, key: str) -> list[float]:
        values = [(float(group[key]), len(group["params"])) for group in self.param_groups]
        return [value for value, count in values for _ in range(count)]

    def _rates_at(self, step: int) -> list[float]:
        return self._each("lr")

    def _decays_at(self, step: int) -> list[float]:
        return self._each("weight_decay")

    def _update_all(
        self,
        step: int,
        rates: list[float],
        decays: list[float],
        weights: Shards,
        grads: list[Any],
        slots: list[Shards],
    ) -> None:
        for group, start in zip(self.param_groups, self.group_start_id):
            self._group, own = group, range(start, start + len(group["params"]))
            chosen = [grad if i in own else None for i, grad in enumerate(grads)]
            super()._update_all(step, rates, decays, weights, chosen, slots)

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
        grads = foreach_op("neg")(grads) if self._group["maximize"] else grads
        super()._update_dense(step, lr, decay, centralizes, weights, grads, *state)


class Adam(_WithGroups):
    """torch's Adam: `eps` is added after the bias is corrected, and the decay to the gradient."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, shared | {"betas": betas, "eps": eps, "amsgrad": amsgrad})
        self.state_step = host_scalar([self._counts_from], "state_step")
        self.exp_avg, self.exp_avg_sq = self._slot("exp_avg"), self._slot("exp_avg_sq")
        if any(group["amsgrad"] for group in self.param_groups):
            self.max_exp_avg_sq = self._slot("max_exp_avg_sq")

    def _check(self, group: Group) -> None:
        betas = group["betas"]
        require(self, len(betas) == 2 and all(0 <= b < 1 for b in betas), "two betas in [0, 1)")
        require(self, group["eps"] >= 0, "an eps that is not negative")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        group, steps = self._group, [torch.full((), float(step), device=weights[0].device)]
        fused_adam(
            weights,
            grads,
            state[0],
            state[1],
            state[2] if group["amsgrad"] else [],
            steps * len(weights),
            lr=lr,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=0.0,
            eps=float(group["eps"]),
            amsgrad=bool(group["amsgrad"]),
            maximize=False,
        )


class AdamW(Adam):
    """torch's AdamW: the decay shrinks the weight, and does not enter the moments."""

    _counts_from = -1

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def _decay(self, lr: float, decay: float, weights: Shards, grads: Shards) -> Shards:
        foreach_op("mul_")(weights, 1 - lr * decay)
        return grads


class SGD(_WithGroups):
    """torch's gradient descent, with or without momentum."""

    _counter = "step_t"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        shared = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize}
        own = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, shared | own)
        self.step_t = host_scalar(0, "step_t", torch.int32)
        self.momentum_buf = self._slot("momentum_buf")

    def _check(self, group: Group) -> None:
        require(self, group["momentum"] >= 0, "a momentum that is not negative")
        fits = not group["nesterov"] or (group["momentum"] > 0 and not group["dampening"])
        require(self, fits, "momentum and no dampening for nesterov")

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        group = self._group
        fused_sgd(
            weights,
            grads,
            state[0] if group["momentum"] else [],
            weight_decay=0.0,
            momentum=float(group["momentum"]),
            lr=lr,
            dampening=float(group["dampening"]) if step > 1 else 0.0,
            nesterov=bool(group["nesterov"]),
            maximize=False,
            is_first_step=False,
        )
