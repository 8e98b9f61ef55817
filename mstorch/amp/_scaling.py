"""Loss scales: scalers for a step of your own, and managers for `Model`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch

from .._runtime.base import user_line
from .._runtime.state.resumable import Resumable, State
from ..common._checks import require
from ..common.parameter import Parameter
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor
from ..nn.wrap.loss_scale import (
    DynamicLossScaleUpdateCell,
    FixedLossScaleUpdateCell,
    _assign,
    set_values,
    values_of,
)
from ..ops._overflow import overflows

_MOST_OVERFLOWS = 1000  # in a row


def all_finite(inputs: Any) -> Any:
    """Whether no rank holds an infinity or a NaN in these tensors. All ranks must call it."""
    return torch.logical_not(overflows(inputs))


def _times(value: Any, factor: Any) -> Any:
    if isinstance(value, (tuple, list)):
        return (list if isinstance(value, list) else tuple)(_times(item, factor) for item in value)
    if isinstance(value, dict):
        return {key: _times(item, factor) for key, item in value.items()}
    if value is None or isinstance(value, RowTensor):
        return value and value * factor
    return (value * factor).to(value.dtype)


class LossScaler(ABC):
    """Base class of the loss scalers for a hand-written training step."""

    @abstractmethod
    def scale(self, inputs: Any) -> Any:
        """Multiply a tensor, or a nest of them, by the scale."""

    @abstractmethod
    def unscale(self, inputs: Any) -> Any:
        """Divide a tensor, or a nest of them, by the scale."""

    @abstractmethod
    def adjust(self, grads_finite: bool | torch.Tensor) -> bool:
        """Update the scale, given `all_finite` of the gradients. A constant one returns False."""


class StaticLossScaler(LossScaler):
    """A loss scaler with a constant scale."""

    def __init__(self, scale_value: float) -> None:
        require(self, scale_value >= 1, f"a scale of at least 1, not {scale_value}")
        self.scale_value = Parameter(Tensor(float(scale_value)), "scale_value", False)

    def scale(self, inputs: Any) -> Any:
        return _times(inputs, self.scale_value)

    def unscale(self, inputs: Any) -> Any:
        return _times(inputs, torch.reciprocal(self.scale_value))

    def adjust(self, grads_finite: bool | torch.Tensor) -> bool:
        return False


class ScalerState(Resumable):
    """A scaler belongs to no net or optimizer, so checkpoints find it through this."""

    def __init__(self, *parameters: Parameter) -> None:
        super().__init__("DynamicLossScaler")
        self.parameters = parameters
        self.catch_up()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return ScalerState, self.parameters

    def get(self) -> State:
        return values_of(self.parameters)

    def set(self, state: State) -> None:
        set_values(self.parameters, state)


class DynamicLossScaler(StaticLossScaler):
    """A loss scaler that adapts its scale.

    An overflow divides the scale by `scale_factor`, down to 1. `scale_window` steps without one
    multiply it.
    """

    def __init__(self, scale_value: float, scale_factor: int, scale_window: int) -> None:
        super().__init__(scale_value)
        require(self, scale_factor > 0 and scale_window > 0, "a positive factor and window")
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self.counter = Parameter(Tensor(0, torch.int32), "counter")
        self._state = ScalerState(self.scale_value, self.counter)

    def adjust(self, grads_finite: bool | torch.Tensor) -> bool:
        finite = grads_finite if isinstance(grads_finite, torch.Tensor) else Tensor(grads_finite)
        scale, count = self.scale_value, (self.counter + 1) % self.scale_window
        raised = scale * self.scale_factor
        raised = torch.where((count == 0) & torch.isfinite(raised), raised, scale)
        _assign(scale, torch.where(finite, raised, torch.clamp(scale / self.scale_factor, min=1)))
        _assign(self.counter, count * finite)
        return True


class LossScaleManager:
    """Base class of the loss scales for `Model` and `build_train_network`.

    If there is no update cell, the optimizer's `loss_scale` must undo the scale.
    """

    def get_loss_scale(self) -> Any:
        """The current scale."""
        raise NotImplementedError

    def get_update_cell(self) -> Any:
        """The cell that updates the scale in each step, or None to check for no overflows."""
        return None

    def get_drop_overflow_update(self) -> bool:
        """Whether a step with an overflow leaves the weights unchanged."""
        return False

    def update_loss_scale(self, overflow: bool) -> None:
        """`Model` calls this after each step, if steps that overflow are dropped."""


class FixedLossScaleManager(LossScaleManager):
    """A constant loss scale.

    Without `drop_overflow_update`, give the optimizer the same `loss_scale` to undo it.
    """

    def __init__(self, loss_scale: float = 128.0, drop_overflow_update: bool = True) -> None:
        require(self, loss_scale >= 1, f"a scale of at least 1, not {loss_scale}")
        self._loss_scale, self._drops = loss_scale, drop_overflow_update

    def get_loss_scale(self) -> float:
        return self._loss_scale

    def get_drop_overflow_update(self) -> bool:
        return self._drops

    def get_update_cell(self) -> Any:
        return FixedLossScaleUpdateCell(self._loss_scale) if self._drops else None


class DynamicLossScaleManager(LossScaleManager):
    """A loss scale that falls at an overflow and rises after `scale_window` steps without one.

    The training step updates the scale on the device. The manager tracks a copy on the host.
    """

    def __init__(
        self, init_loss_scale: float = 2**24, scale_factor: float = 2, scale_window: int = 2000
    ) -> None:
        require(self, init_loss_scale >= 1, f"a scale of at least 1, not {init_loss_scale}")
        require(self, scale_factor > 0 and scale_window > 0, "a positive factor and window")
        self.loss_scale = init_loss_scale
        self.scale_factor, self.scale_window = scale_factor, scale_window
        self._good = self._bad = 0  # steps in a row

    def get_loss_scale(self) -> float:
        return self.loss_scale

    def get_drop_overflow_update(self) -> bool:
        return True

    def get_update_cell(self) -> Any:
        return DynamicLossScaleUpdateCell(self.loss_scale, self.scale_factor, self.scale_window)

    def _follow(self, state: State) -> None:
        """Take over the step's scale and counters, which a load may have changed."""
        if len(state) == 3:
            self.loss_scale, self._good = state[0], int(state[1] - state[2]) - 1

    def update_loss_scale(self, overflow: bool) -> None:
        self._good, self._bad = (0, self._bad + 1) if overflow else (self._good + 1, 0)
        if overflow:
            self.loss_scale = max(self.loss_scale / self.scale_factor, 1)
        elif self._good % self.scale_window == 0:
            self.loss_scale *= self.scale_factor
        if self._bad > _MOST_OVERFLOWS:
            raise RuntimeError(
                f"At {user_line()}, {self._bad} steps in a row have overflowed, so no loss scale "
                "will help. Look for a NaN in the data, or lower the learning rate."
            )
