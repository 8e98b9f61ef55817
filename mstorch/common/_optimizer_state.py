"""The state of torch's own optimizers: it leaves as DTensors, and enters in the weights' layouts.

torch has hooks for both, but only on each optimizer. An optimizer gets them when it is given one
of our parameters, or else at its first step.
"""

from __future__ import annotations

from functools import cache, partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._runtime.base import map_tensors, no_dispatch, tensors_in
from .._runtime.base.torch_private import never_compile
from .._runtime.dispatch import laid_out_like
from .._runtime.state import Rank, current
from .._runtime.tensor import (
    ShardedTensor,
    alias,
    dtensor,
    global_shape,
    is_sharded,
    layout_of,
    pending_of,
    replace_data,
    tag,
)

_watched: WeakSet[Optimizer] = WeakSet()


def watch(optimizer: Optimizer) -> None:
    if optimizer not in _watched:
        _watched.add(optimizer)
        optimizer.register_state_dict_post_hook(_after_saving)
        optimizer.register_load_state_dict_pre_hook(_before_loading)
        optimizer.register_load_state_dict_post_hook(_after_loading)


@cache
def watch_all_optimizers() -> None:
    """Reach those that were built before their parameters were ours, or that have none of ours."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if current().device.type == "cuda" and type(optimizer).__module__.startswith("torch.optim"):
        with no_dispatch():
            _follow_to_gpu(optimizer)
    if optimizer in _watched or current().is_dry_run:
        return
    if not _steps_dtensors(optimizer):
        optimizer.state.update(dtensor.adopt_stored(current(), dict(optimizer.state)))
        _after_loading(optimizer)
    watch(optimizer)


def _follow_to_gpu(optimizer: Optimizer) -> None:
    """State that was made before `parallelize` moved the weights. The first state tells."""
    parameter, state = next(iter(optimizer.state.items()), (None, {}))
    is_behind = any(t.is_cpu and t.ndim for t in tensors_in(state))
    if not (is_behind and isinstance(parameter, Tensor) and parameter.is_cuda):
        return
    for group in optimizer.param_groups:
        counts_there = group.get("fused") or group.get("capturable")
        for parameter in group["params"]:
            for name, value in optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor) and (name != "step" or counts_there):
                    replace_data(value, value.to(parameter.device), layout_of(value))


def _steps_dtensors(optimizer: Optimizer) -> bool:
    """Then torch shards the parameters, and their state must stay as torch makes it."""
    return any(dtensor.is_dtensor(p) for group in optimizer.param_groups for p in group["params"])


def _after_saving(_: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    def export(tensor: Tensor) -> Tensor:
        is_ours = isinstance(tensor, ShardedTensor)
        return dtensor.exported(current(), tensor.detach()) if is_ours else tensor

    return map_tensors(export, state)


def _before_loading(optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    return state if _steps_dtensors(optimizer) else dtensor.adopt_stored(current(), state)


def _after_loading(optimizer: Optimizer) -> None:
    with no_dispatch(), torch.no_grad():
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, Tensor):
                state.update(map_tensors(partial(_following, current(), parameter), state))


def _following(rank: Rank, parameter: Tensor, state: Any) -> Tensor:
    """The caller's tensor stays as it is, since it may be part of a state_dict."""
    if not isinstance(parameter, ShardedTensor):
        return state.full_tensor() if type(state) in ShardedTensor.classes else state
    fits = global_shape(state) == global_shape(parameter) and not state.is_sparse
    if not (fits and is_sharded(parameter)) or pending_of(state) or dtensor.is_dtensor(state):
        return state
    return laid_out_like(rank, tag(alias(state), layout_of(state)), parameter)


never_compile(_before_step)
