"""A training step at a level of mixed precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._missing import NotOffered
from .._runtime.base import user_line
from .._runtime.state import current
from .._runtime.step import options_of
from ..nn.cell import Cell
from ..nn.wrap._micro import accumulated_parts
from ..nn.wrap.cell_wrapper import TrainOneStepCell, WithLossCell
from ..nn.wrap.loss_scale import TrainOneStepWithLossScaleCell
from ._casting import auto_mixed_precision, cast, check_level, get_black_list, halve_except
from ._scaling import DynamicLossScaleManager, LossScaleManager


class _WithFloatLoss(WithLossCell):
    def construct(self, data: Any, label: Any) -> Any:
        return self._loss_fn(*cast((self._backbone(data), label), torch.float32))


def build_train_network(
    network: Any,
    optimizer: Cell,
    loss_fn: Callable[..., Any] | None = None,
    level: str = "O0",
    boost_level: str = "O0",
    **kwargs: Any,
) -> Any:
    """A cell that takes one step. O2 comes with a dynamic loss scale.

    `cast_model_type`, `keep_batchnorm_fp32` and `loss_scale_manager` override the level's own.
    As in MindSpore, the gradient of a `GradAccumulationCell`, or of a pipeline with several stages,
    is divided by its `micro_size`, unless the loss scale comes with an update cell.
    """
    check_level(level)
    halved = level in ("O2", "O3")
    dtype = kwargs.pop("cast_model_type", torch.float16 if halved else torch.float32)
    spares_norms = kwargs.pop("keep_batchnorm_fp32", level == "O2")
    manager = kwargs.pop("loss_scale_manager", DynamicLossScaleManager() if level == "O2" else None)
    if kwargs:
        raise ValueError(f"The call at {user_line()} has no option {next(iter(kwargs))!r}.")
    if boost_level != "O0":
        raise NotOffered(
            f"At {user_line()}, boost_level is {boost_level!r}. mstorch has only 'O0'."
        )
    if not (manager is None or isinstance(manager, LossScaleManager)):
        raise TypeError(f"The loss_scale_manager at {user_line()} is no LossScaleManager.")
    if not isinstance(optimizer, Cell):
        raise TypeError(
            f"The optimizer at {user_line()} must be one of mstorch.nn, not a {type(optimizer)}."
        )
    if dtype != torch.float32:
        if not isinstance(network, Cell):
            raise TypeError(f"At {user_line()}, only the level 'auto' takes a plain torch Module.")
        halve_except(network, get_black_list() if spares_norms else (), dtype)
    elif not halved:
        network = auto_mixed_precision(network, level)
    if loss_fn is not None:
        mixed = dtype != torch.float32 or level == "auto"
        network = (_WithFloatLoss if mixed else WithLossCell)(network, loss_fn)
    if manager and (update := manager.get_update_cell()) is not None:
        return TrainOneStepWithLossScaleCell(network, optimizer, update).set_train()
    scale = manager.get_loss_scale() if manager else None
    stages = options_of(network).get("pipeline_stages", current().config.stages)
    if parts := accumulated_parts(network, pipelines=stages > 1):
        scale = (scale or 1.0) / parts
    return TrainOneStepCell(network, optimizer, scale).set_train()
