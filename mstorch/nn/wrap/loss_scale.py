"""A training step that scales its loss, and is skipped on all ranks if any gradient overflows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ... import ops
from ..._runtime.base import Effect, host_call, no_dispatch, user_line
from ..._runtime.dispatch import resolved
from ..._runtime.state import current
from ...common._checks import require
from ...common.parameter import Parameter
from ...common.tensor import Tensor
from ...ops._overflow import overflows
from .._types import Network
from ..cell import Cell
from .cell_wrapper import TrainOneStepCell

__all__ = [
    "DynamicLossScaleUpdateCell",
    "FixedLossScaleUpdateCell",
    "TrainOneStepWithLossScaleCell",
]


# MindSpore's own steps use these, and programs import them.
_grad_scale = ops.MultitypeFuncGraph("grad_scale")
grad_scale = ops.MultitypeFuncGraph("grad_scale")
shard_grad_scale = ops.MultitypeFuncGraph("shard_grad_scale")


@_grad_scale.register("Tensor", "RowTensor")
@_grad_scale.register("Tensor", "Tensor")
def _unscaled(scale: Tensor, grad: Any) -> Any:
    return grad * torch.reciprocal(scale).reshape(())


@shard_grad_scale.register("Tensor", "Tensor", "Tensor")
def _unscaled_clearing(scale: Tensor, grad: Tensor, accumulated: Parameter) -> Tensor:
    result = _unscaled(scale, grad)
    _assign(accumulated, torch.zeros_like(accumulated))
    return result


@grad_scale.register("Tensor", "Tensor", "Tensor")
def _unscaled_sum(scale: Tensor, grad: Tensor, accumulated: Parameter) -> Tensor:
    return _unscaled_clearing(scale, accumulated, accumulated)


def _assign(parameter: Parameter, value: Any) -> None:
    with torch.no_grad():
        parameter.copy_(value)


def values_of(parameters: Sequence[Parameter]) -> list[float]:
    """The state of a loss scale, as numbers. Reading it takes no other rank."""
    with no_dispatch():
        return [torch.Tensor.item(resolved(current(), parameter)) for parameter in parameters]


def set_values(parameters: Sequence[Parameter], values: Sequence[float]) -> None:
    with no_dispatch(), torch.no_grad():
        for parameter, value in zip(parameters, values):
            resolved(current(), parameter).fill_(value)


class ScaleLink:
    """An optimizer's link to the changing loss scale of its training step.

    So a checkpoint of the optimizer holds the scale. The step may be built before or after a load.
    """

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self.loaded: Sequence[float] = ()  # until there is a step

    @staticmethod
    def of(optimizer: object) -> ScaleLink:
        return vars(optimizer).setdefault("_loss_scale_link", ScaleLink())

    def attach(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        self.set(self.loaded)

    def get(self) -> Sequence[float]:
        return values_of(self.parameters) or self.loaded

    def set(self, values: Sequence[float]) -> None:
        set_values(self.parameters, values)
        self.loaded = () if self.parameters else values


class FixedLossScaleUpdateCell(Cell):
    """Keeps the loss scale constant. Given the scale and `overflow`, it returns `overflow`."""

    def __init__(self, loss_scale_value: float) -> None:
        super().__init__()
        require(self, loss_scale_value > 0, "a positive scale")
        self.loss_scale_value = loss_scale_value

    def get_loss_scale(self) -> float:
        """The scale at the start."""
        return self.loss_scale_value

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        return overflow


class DynamicLossScaleUpdateCell(FixedLossScaleUpdateCell):
    """Adapts the loss scale in place, and returns `overflow`.

    An overflow divides the scale by `scale_factor`, down to 1. `scale_window` steps without one
    multiply it.
    """

    def __init__(self, loss_scale_value: float, scale_factor: float, scale_window: int) -> None:
        super().__init__(loss_scale_value)
        require(self, scale_factor > 0 and scale_window > 0, "a positive factor and window")
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.cur_iter = Parameter(Tensor(1, torch.int32), "current_iterator_step")
        self.last_overflow_iter = Parameter(Tensor(0, torch.int32), "last_overflow_iterator_step")

    def construct(self, loss_scale: Any, overflow: Any) -> Any:
        bad = overflow.reshape(()) if isinstance(overflow, torch.Tensor) else Tensor(overflow)
        due = self.cur_iter - self.last_overflow_iter >= self.scale_window
        raised = loss_scale * self.scale_factor
        raised = torch.where(due & torch.isfinite(raised), raised, loss_scale)
        lowered = torch.clamp(loss_scale / self.scale_factor, min=1)
        _assign(loss_scale, torch.where(bad, lowered, raised))
        last = torch.where(bad | due, self.cur_iter, self.last_overflow_iter)
        _assign(self.last_overflow_iter, last)
        _assign(self.cur_iter, self.cur_iter + 1)
        return overflow


class TrainOneStepWithLossScaleCell(TrainOneStepCell):
    """Returns the loss, whether a gradient overflowed, and the scale that this step used.

    `scale_sense` is a tensor with one element, or a cell that updates the scale.
    """

    _defaults: ClassVar[dict[str, object]] = {
        **Cell._defaults,
        "allreduce": ops.AllReduce(),
        "base": 1.0,
        "equal": ops.Equal(),
        "gpu_target": True,  # Overflow shows in the values, as on a GPU, and in no register.
        "less_equal": ops.LessEqual(),
        "logic_not": ops.LogicalNot(),
        "reduce_all": ops.ReduceAll(),
        "reduce_sum": ops.ReduceSum(),
    }

    def __init__(self, network: Network, optimizer: Any, scale_sense: Cell | torch.Tensor) -> None:
        super().__init__(network, optimizer)
        self.loss_scaling_manager = scale_sense if isinstance(scale_sense, Cell) else None
        if isinstance(scale_sense, Cell):
            scale_sense = Tensor(float(scale_sense.get_loss_scale()))
        self.scale_sense = Parameter(_checked(scale_sense).float(), "scale_sense", False)
        self.hyper_map = ops.HyperMap()  # for subclasses
        manager = self.loss_scaling_manager
        if manager is not None and type(manager) is not FixedLossScaleUpdateCell:
            counters = [p for p in manager.get_parameters() if p.numel() == 1]
            ScaleLink.of(optimizer).attach([self.scale_sense, *counters])

    def set_sense_scale(self, sens: torch.Tensor) -> None:
        """Replace the loss scale by a tensor with one element."""
        self.scale_sense.set_data(_checked(sens))

    def start_overflow_check(self, pre_cond: Any, compute_input: Any) -> tuple[Any, Any]:
        """Returns a status that nothing reads, and `compute_input`."""
        return Tensor([0] * 8, torch.int32), compute_input

    def get_overflow_status(self, status: Any, compute_output: Any) -> Any:
        """Whether `compute_output` holds an infinity or a NaN on any rank. Call it on all ranks."""
        return overflows(compute_output)

    def process_loss_scale(self, overflow: Any) -> Any:
        """Update the scale, and return `overflow`."""
        manager = self.loss_scaling_manager
        return overflow if manager is None else manager(self.scale_sense, overflow)

    def construct(self, *inputs: Any) -> Any:
        scale = torch.clone(self.scale_sense)
        loss, grads = self._gradients(inputs, scale)
        inverse = torch.reciprocal(scale).reshape(())
        grads = tuple(grad * inverse for grad in grads)
        overflow = self.get_overflow_status(None, grads)
        _step_unless(self.process_loss_scale(overflow), self.optimizer, grads)
        return loss, overflow, scale


@host_call(Effect.KEEPS)
def _step_unless(overflow: Tensor, optimizer: Network, grads: Sequence[Any]) -> None:
    if not overflow:
        optimizer(grads)


def _checked(scale: Any) -> Any:
    if not isinstance(scale, torch.Tensor):
        raise TypeError(f"The loss scale at {user_line()} must be a Tensor, not {scale!r}.")
    if tuple(scale.shape) not in ((), (1,)):
        raise ValueError(f"The loss scale at {user_line()} must be one number, not {scale.shape}.")
    return scale
