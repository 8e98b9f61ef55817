"""An optimizer's parameters, each with the learning rate and weight decay of its group."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..._importers import IMPORTS_MINDSPORE
from ..._runtime.base import no_dispatch, package_of, user_line
from ..._runtime.comm import SoloTransport
from ..._runtime.state import acting_as, new_rank
from ..._runtime.tensor import Role
from ...common._checks import require
from ...common.parameter import Parameter, ParameterTuple
from ...common.tensor import Tensor
from .._types import LearningRate, WeightDecay
from ..cell import Cell
from ..layer.container import CellList

_KEYS = "params", "lr", "weight_decay", "grad_centralization", "order_params"


def host_scalar(value: Any, name: str, dtype: torch.dtype = torch.float32) -> Parameter:
    """A counter or setting that is saved like a parameter, but kept on the CPU for cheap reads."""
    with acting_as(new_rank(SoloTransport(), {}, {})):  # whose device is the CPU
        scalar = Parameter(Tensor(value, dtype), name, requires_grad=False)
    scalar._state.role = Role.HOST_COUNTER
    return scalar


def read(scalar: Any, exact: float | None = None) -> float:
    """A host scalar's value, or the unrounded `exact` if the scalar still holds it as float32."""
    with no_dispatch():
        value = torch.Tensor.tolist(scalar.view(-1))[0]
    return exact if exact is not None and np.float32(exact) == value else value


class _Schedule(Cell):
    def __init__(self, rate: Rate) -> None:
        super().__init__()
        self.rate = rate

    def construct(self, global_step: Tensor) -> Any:
        if self.rate.varies:
            return self.rate.given(global_step)
        return torch.full_like(global_step, self.rate.at(0), dtype=torch.float32)


@dataclass
class Rate:
    """A number, perhaps held in a Parameter, a list with one for each step, or a schedule."""

    given: Any
    held: Parameter | None = None

    @property
    def varies(self) -> bool:
        return not isinstance(self.given, (int, float))

    def shown(self, as_schedule: bool) -> Any:
        """The Parameter, or where any group's rate varies, a Cell that takes a step."""
        if not as_schedule:
            return self.held
        return self.given if isinstance(self.given, Cell) else _Schedule(self)

    def at(self, step: int) -> float:
        if not self.varies:
            return self.given if self.held is None else read(self.held, self.given)
        if not isinstance(self.given, list):
            with acting_as(new_rank(SoloTransport(), {}, {})):  # out of the net's plan
                return float(self.given(Tensor(step, torch.int32)))
        if step >= len(self.given):
            raise ValueError(
                f"The step at {user_line()} is number {step + 1}, and there are only "
                f"{len(self.given)} learning rates."
            )
        return self.given[step]


class _Listed(list[float]):
    """A rate for each step. As in MindSpore, it can be called with a step, like a schedule."""

    def __call__(self, global_step: Any) -> Any:
        return Tensor(self, torch.float32)[global_step]


class Setting(NamedTuple):
    """The options of a weight's group. `rate` and `decay` index `_rates` and `_decays`."""

    rate: int
    decay: int
    centralizes: bool


class _Parameters(ParameterTuple):
    """MindSpore's `optimizer.parameters` is a tuple, and torch's Module calls it."""

    def __call__(self, recurse: bool = True) -> Any:
        return iter(self)


class Grouped(Cell):
    """Reads the arguments that all optimizers share."""

    _decays_all = False

    def __init__(
        self,
        learning_rate: LearningRate,
        parameters: Iterable[Any],
        weight_decay: WeightDecay = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        items = list(parameters or ())
        require(self, bool(items), "at least one parameter")
        require(self, loss_scale > 0, "loss_scale > 0")
        self.loss_scale = float(loss_scale)
        self.global_step = host_scalar([0], "global_step", torch.int32)
        self._rates: list[Rate] = []
        self._decays = [Rate(0.0)]
        self._add_rate(learning_rate, "learning_rate")
        self.is_group = isinstance(items[0], dict)
        if any(isinstance(item, dict) != self.is_group for item in items):
            raise TypeError(
                f"{type(self).__name__} at {user_line()} takes Parameters or groups, not both."
            )
        pairs = self._read_groups(items if self.is_group else [{"params": items}], weight_decay)
        self._weights = _Parameters(weight for weight, _ in pairs)
        self._settings = [setting for _, setting in pairs]
        self.is_group_lr, self.param_length = len(self._rates) > 1, len(pairs)
        self.dynamic_lr = any(rate.varies for rate in self._rates)
        self.dynamic_weight_decay = any(decay.varies for decay in self._decays)
        self.decay_flags = tuple(setting.decay > 0 for setting in self._settings)
        self.exec_weight_decay = any(self.decay_flags)
        self._show_options(weight_decay)

    def _show_options(self, weight_decay: WeightDecay) -> None:
        """Subclasses read these, and pass them to functions that are registered for tensors."""
        given = [*(decay.given for decay in self._decays), weight_decay]
        decays = [d if callable(d) else Tensor(d * self.loss_scale, torch.float32) for d in given]
        by_weight = tuple(decays[setting.decay] for setting in self._settings)
        self.weight_decay: Any = by_weight if self.is_group else decays[-1]
        self.weight_decay_tensor = decays[-1]
        vars(self)["group_params"] = [*self._weights] if self.is_group else []
        if self.is_group_lr:
            rates = [rate.shown(self.dynamic_lr) for rate in self._rates]
            shown = [rates[setting.rate] for setting in self._settings]
            listed = (
                CellList(shown, auto_prefix=False) if self.dynamic_lr else ParameterTuple(shown)
            )
            vars(self)["_group_rates"] = listed
            vars(self).pop("learning_rate", None)  # A list would never reach `__getattr__`.

    def __getattr__(self, name: str) -> Any:
        """Where groups have rates, `learning_rate` is the default one, or in a module that has
        imported `mindspore`, one for each weight.
        """
        if name != "learning_rate" or "_group_rates" not in vars(self):
            return super().__getattr__(name)
        if IMPORTS_MINDSPORE in sys._getframe(1).f_globals:
            return self._group_rates
        default = self._rates[0]
        return default.given if default.held is None else default.held

    @property
    def _parameters(self) -> Any:
        """torch's table of a Module's own parameters. To a subclass it is `parameters`."""
        is_torchs = package_of(sys._getframe(1)) in ("torch", "mstorch")
        return vars(self)["_parameters"] if is_torchs else self._weights

    @_parameters.setter
    def _parameters(self, value: Any) -> None:
        if isinstance(value, dict):
            vars(self)["_parameters"] = value
        else:
            self.parameters = value

    @property
    def parameters(self) -> Any:
        """The parameters that the optimizer updates, as a tuple in the order of the gradients."""
        return self._weights

    @parameters.setter
    def parameters(self, weights: Iterable[Any]) -> None:
        self._weights = _Parameters(weights)

    def _add_rate(self, rate: Any, name: str) -> int:
        rate = rate.tolist() if isinstance(rate, (torch.Tensor, np.ndarray, np.generic)) else rate
        held = None
        if isinstance(rate, (int, float)):
            require(self, rate >= 0, "a learning rate that is not negative")
            held = host_scalar(float(rate), name)
        elif isinstance(rate, Iterable) and not isinstance(rate, str) and not callable(rate):
            rate = _Listed(float(item) for item in rate)
        elif not callable(rate):
            raise TypeError(
                f"The learning rate at {user_line()} must be a number, a list or a schedule, "
                f"not {rate!r}."
            )
        setattr(self, name, rate if held is None else held)
        self._rates.append(Rate(rate, held))
        return len(self._rates) - 1

    def _add_decay(self, decay: Any) -> int:
        valid = callable(decay) or (isinstance(decay, (int, float)) and decay >= 0)
        require(self, valid, "a weight_decay of 0 or more, or a schedule")
        if not callable(decay) and not decay:
            return 0
        self._decays.append(Rate(decay))
        return len(self._decays) - 1

    def _read_groups(
        self, groups: list[dict[str, Any]], decay: WeightDecay
    ) -> list[tuple[Any, Setting]]:
        pairs, order = [], None
        for number, group in enumerate(groups):
            require(self, set(group) <= set(_KEYS), f"groups with keys among {', '.join(_KEYS)}")
            if "order_params" in group:
                require(self, len(group) == 1, "order_params in a group of its own")
                order = list(group["order_params"])
                continue
            require(self, "params" in group, "'params' in each group")
            name = f"learning_rate_group_{number}"
            setting = Setting(
                self._add_rate(group["lr"], name) if "lr" in group else 0,
                self._add_decay(group.get("weight_decay", decay)),
                bool(group.get("grad_centralization")),
            )
            for weight in ParameterTuple(group["params"]):
                spared = any(word in (weight.name or "") for word in ("beta", "gamma"))
                spared &= not (self.is_group or self._decays_all)
                pairs.append((weight, setting._replace(decay=0) if spared else setting))
        by_id = {id(pair[0]): pair for pair in pairs}
        require(self, len(by_id) == len(pairs), "each parameter only once")
        if order is None:
            return pairs
        complete = sorted(map(id, order)) == sorted(by_id)
        require(self, complete, "order_params to list the groups' parameters")
        return [by_id[id(weight)] for weight in order]

    @property
    def _step(self) -> int:
        """How many steps have been taken."""
        return int(read(self.global_step))

    def _rates_at(self, step: int) -> list[float]:
        """Each weight's learning rate, after so many steps."""
        values = [rate.at(step) for rate in self._rates]
        return [values[setting.rate] for setting in self._settings]

    def _decays_at(self, step: int) -> list[float]:
        values = [decay.at(step) for decay in self._decays]
        return [values[setting.decay] for setting in self._settings]
