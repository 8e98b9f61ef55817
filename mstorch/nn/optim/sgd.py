"""Gradient descent, plain and with momentum."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..._runtime.base.torch_private import fused_sgd, module_tables
from ..._runtime.tensor import DeferredInit
from ...common._checks import require
from ...common.initializer import Zero
from .._types import LearningRate, WeightDecay
from ._groups import host_scalar, read
from .optimizer import Optimizer, Shards

__all__ = ["SGD"]


class Descent(Optimizer):
    """The step of SGD and Momentum. With momentum, rows that were not looked up change too."""

    dampening = 0.0
    _nesterov = False

    def _set_momentum(self, momentum: float) -> None:
        require(self, momentum >= 0, "a momentum that is not negative")
        self._given = momentum
        self.momentum = host_scalar(float(momentum), "momentum")

    @property
    def _moves_all_rows(self) -> bool:  # type: ignore[override]
        return bool(self._slots) and read(self.momentum) > 0

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        momentum = read(self.momentum, self._given) if state else 0.0
        fused_sgd(
            weights,
            grads,
            state[0] if momentum else [],
            weight_decay=0.0,
            momentum=momentum,
            lr=lr,
            dampening=self.dampening if step > 1 else 0.0,
            nesterov=self._nesterov and momentum > 0,
            maximize=False,
            is_first_step=False,
        )


class SGD(Descent):
    """`a = momentum * a + (1 - dampening) * g`, undamped in the first step; `w -= lr * a`.

    MindSpore's checkpoints have `stat`, which is 1 until a step has used momentum, and `accum` even
    without momentum. No step reads them, so they take no memory and `state_dict` omits them.
    """

    def __init__(
        self,
        params: Iterable[Any],
        learning_rate: LearningRate = 0.1,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: WeightDecay = 0.0,
        nesterov: bool = False,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, params, weight_decay, loss_scale)
        require(self, dampening >= 0, "a dampening that is not negative")
        require(
            self,
            not nesterov or (momentum > 0 and not dampening),
            "momentum and no dampening for nesterov",
        )
        self._set_momentum(momentum)
        self.dampening = float(dampening)
        self.nesterov = self._nesterov = nesterov
        self.accum = self._slot("accum") if momentum else self._lazy_state("accum")
        self.stat = self._lazy_state("stat", 1.0)
        self._idle = [item.name for item in (*self.stat, *(() if momentum else self.accum))]

    def _stepped(self, step: int) -> None:
        if step == 1 and self._slots:
            for stat in self.stat:
                if stat.has_init:
                    stat._pending = DeferredInit(Zero()._fill)
                else:
                    stat.zero_()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        table = module_tables(self)[0]
        original = dict(table)
        for name in self._idle:
            table.pop(name, None)
        try:
            super()._save_to_state_dict(destination, prefix, keep_vars)
        finally:
            table.clear()
            table.update(original)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        missing, idle = args[2], {prefix + name for name in self._idle}
        missing[:] = [key for key in missing if key not in idle]
        self._stepped(min(self._step, 1))
