"""The methods and attributes that a user's optimizer calls from its own `construct`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import ops
from ..._runtime.base import Effect, host_call, no_dispatch, user_line
from ..._runtime.dispatch import resolved
from ..._runtime.redistribute import SparseGrad
from ..._runtime.state import current
from ..._runtime.tensor import global_shape, layout_of, tag
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ...ops._updates import centralized, gradient_for
from ._groups import Grouped


def decayed_rows(rows: SparseGrad, weight: torch.Tensor, decay: float) -> SparseGrad:
    """A row decays once for each lookup."""
    repeats = rows.repeats.view(-1, *[1] * (weight.ndim - 1)).to(rows.values.dtype)
    looked_up = weight.index_select(0, rows.ids)
    return rows._replace(values=torch.addcmul(rows.values, looked_up, repeats, value=decay))


def as_gradient(shard: Any, weight: Any) -> Any:
    """Wrap a local gradient, dense or sparse, as a global value with the weight's layout."""
    if isinstance(shard, SparseGrad):
        return RowTensor._of(shard, global_shape(weight), layout_of(weight))
    return tag(shard, layout_of(weight))


class SubclassSupport(Grouped):
    """Helpers that take and return global values. The built-in optimizers work on shards."""

    # Accepted and without effect: a row is updated once, on the device that holds it.
    _target = "CPU"
    unique = True
    use_parallel = False  # A subclass sees every parameter, as a global value.

    _rate_read_at: int | None = None  # the step at which `get_lr` was last called
    global_step_increase_tensor = 1
    map_, map_reverse = ops.composite.Map(), ops.composite.Map(reverse=True)
    hyper_map, hyper_map_reverse = ops.HyperMap(), ops.HyperMap(reverse=True)

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.assignadd, self.sparse_opt = ops.AssignAdd(), ops.Primitive("SparseUpdate")
        self.optim_filter = (True,) * self.param_length
        self.ps_parameters = self.cache_enable = (False,) * self.param_length
        self.grad_centralization_flags = tuple(s.centralizes for s in self._settings)
        self.dynamic_decay_flags = tuple(self._decays[s.decay].varies for s in self._settings)
        self.need_scale = self.loss_scale != 1
        self.reciprocal_scale = Tensor(1 / self.loss_scale, torch.float32)

    @property
    def target(self) -> str:
        """Accepted and without effect."""
        return self._target

    @target.setter
    def target(self, value: str) -> None:
        self._set_base_target(value)

    def _set_base_target(self, value: str) -> None:
        self._target = value

    @host_call(Effect.READS)
    def get_lr(self) -> Any:
        """The next step's learning rate; one for each parameter if groups have their own."""
        self._rate_read_at = self._step
        rates = self._rates_at(self._rate_read_at)
        if self.is_group_lr:
            return tuple(Tensor(rate, torch.float32) for rate in rates)
        return Tensor(rates[0], torch.float32)

    @host_call(Effect.READS)
    def get_weight_decay(self) -> Any:
        """The next step's decay, times `loss_scale`; with groups, one for each parameter."""
        decays = self._decays_at(self._step) if self.is_group else [self._decays[-1].at(self._step)]
        scaled = tuple(Tensor(decay * self.loss_scale, torch.float32) for decay in decays)
        return scaled if self.is_group else scaled[0]

    def get_lr_parameter(self, param: Any) -> Any:
        """The Parameter or schedule behind the learning rate of a weight, or of each in a list."""
        if isinstance(param, list):
            return [self.get_lr_parameter(item) for item in param]
        for weight, setting in zip(self._weights, self._settings):
            if weight is param:
                rate = self._rates[setting.rate]
                if isinstance(rate.given, list):
                    return Tensor(rate.given, torch.float32)
                return rate.given if rate.held is None else rate.held
        raise ValueError(f"At {user_line()}, {param!r} is not one of the optimizer's parameters.")

    def _changed(self, gradients: Sequence[Any], options: Sequence[Any], change: Any) -> Any:
        """The gradients, with `change(shard, weight, option)` for those that have an option."""
        rank, result = current(), list(gradients)
        with no_dispatch(), torch.no_grad():
            for i, (weight, option) in enumerate(zip(self._weights, options)):
                if option:
                    weight = resolved(rank, weight)
                    shard = gradient_for(rank, result[i], weight)
                    changed = change(shard, weight, option)
                    if changed is not shard:
                        result[i] = as_gradient(changed, weight)
        return tuple(result)

    def decay_weight(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """Add each weight's decay, times `loss_scale`, to its gradient. Call `scale_grad` after."""

        def add(grad: Any, weight: Any, decay: float) -> Any:
            if isinstance(grad, SparseGrad):
                return decayed_rows(grad, weight, decay * self.loss_scale)
            return torch.add(grad, weight, alpha=decay * self.loss_scale)

        return self._changed(gradients, self._decays_at(self._step), add)

    def gradients_centralization(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """Centre the gradients of the groups that set "grad_centralization" on a mean of zero."""

        def centre(grad: Any, weight: Any, _: bool) -> Any:
            if isinstance(grad, SparseGrad):
                rows = grad.merged()
                return rows._replace(values=centralized(rows.values, weight))
            return centralized(grad, weight)

        return self._changed(gradients, [s.centralizes for s in self._settings], centre)

    def scale_grad(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """Divide the gradients by `loss_scale`."""
        return tuple(grad / self.loss_scale if self.need_scale else grad for grad in gradients)

    def _grad_sparse_indices_deduplicate(self, gradients: Any) -> Any:
        """Return the gradients unchanged: every update merges a row's repeats by itself."""
        return gradients

    def _is_dynamic_lr_or_weight_decay(self) -> bool:
        return self.dynamic_lr or self.dynamic_weight_decay

    def broadcast_params(self, optim_result: Any) -> Any:
        """Return the argument: a subclass has updated global values, so all ranks have them."""
        return optim_result

    def flatten_gradients(self, gradients: Any) -> Any:
        """Return the gradients unchanged: parameters are never flattened here."""
        return gradients
