"""What the optimizers share: groups, schedules, state, and gradients as this rank's shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..._runtime.backward import shard_like
from ..._runtime.errors import ShapeError, user_line
from ..._runtime.pending import finished
from ..._runtime.placement import laid_out_like
from ..._runtime.rank import Rank, acting_as, current
from ..._runtime.rows import Rows, put_rows
from ..._runtime.shard import held_layout, layout_of, replace_data, whole_shape
from ..._runtime.torch_private import foreach_op, no_dispatch
from ..._runtime.transport import Solo
from ..._runtime.writes import after_write, before_write
from ...common.parameter import Parameter, ParameterTuple, like
from ...common.sparse_tensor import RowTensor
from ...common.tensor import Tensor
from ..cell import Cell

__all__ = ["Optimizer"]


Shards = list[torch.Tensor]


class _Parameters(ParameterTuple):
    """MindSpore's `optimizer.parameters` is a tuple, and torch's Module calls it."""

    def __call__(self, recurse: bool = True) -> Any:
        return iter(self)


def host_scalar(value: Any, name: str, dtype: torch.dtype = torch.float32) -> Parameter:
    """A counter or setting that is saved like a parameter, and stays where reading it is free."""
    with acting_as(Rank(Solo())):  # whose device is the CPU
        scalar = Parameter(Tensor(value, dtype), name, requires_grad=False)
    scalar._on_host = scalar._is_state = True
    return scalar


def read(scalar: Any, exact: float | None = None) -> float:
    """A host scalar's value: `exact`, the number that it was made from, while it holds that."""
    with no_dispatch():
        value = torch.Tensor.tolist(scalar.view(-1))[0]
    return exact if exact is not None and np.float32(exact) == value else value


def require(optimizer: Cell, holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"{type(optimizer).__name__} at {user_line()} needs {what}.")


@dataclass
class _Rate:
    """A learning rate: a number in a Parameter, a list with one for each step, or a schedule."""

    given: Any
    held: Parameter | None

    def at(self, step: int) -> float:
        if self.held is not None:
            return read(self.held, self.given)
        if callable(self.given):
            return float(self.given(Tensor(step, torch.int32)))
        if step >= len(self.given):
            raise ValueError(
                f"The step at {user_line()} is number {step + 1}, and there are only "
                f"{len(self.given)} learning rates."
            )
        return self.given[step]


class Optimizer(Cell):
    """Base class. Called with one gradient for each of `parameters`, it updates them in place.

    `parameters` may be groups: dicts with "params", and "lr" or "weight_decay" of their own.
    First, a gradient becomes `grad / loss_scale + weight_decay * weight`. Without groups, names
    with "beta" or "gamma" are not decayed. A RowTensor decays each row once for each lookup.
    """

    _decays_all = False
    _moves_all_rows = False  # whether a row changes in a step that does not look it up

    def __init__(
        self,
        learning_rate: Any,
        parameters: Iterable[Any],
        weight_decay: float = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(auto_prefix=False)
        items = list(parameters or ())
        require(self, bool(items), "at least one parameter")
        require(self, loss_scale > 0, "loss_scale > 0")
        self.loss_scale, self.weight_decay, self.target = float(loss_scale), weight_decay, "CPU"
        self.global_step = host_scalar([0], "global_step", torch.int32)
        self._rates: list[_Rate] = []
        self._slots: list[ParameterTuple] = []
        self._add_rate(learning_rate, "learning_rate")
        grouped = isinstance(items[0], dict)
        settings = self._read_groups(items if grouped else [{"params": items}], grouped)
        self._settings = [(rate, decay) for _, rate, decay in settings]
        self._weights = _Parameters(weight for weight, _, _ in settings)

    def _add_rate(self, rate: Any, name: str) -> int:
        rate = rate.tolist() if isinstance(rate, (torch.Tensor, np.ndarray, np.generic)) else rate
        held = None
        if isinstance(rate, (int, float)):
            require(self, rate >= 0, "a learning rate that is not negative")
            held = host_scalar(float(rate), name)
        elif not callable(rate):
            rate = [float(item) for item in rate]
        setattr(self, name, rate if held is None else held)
        self._rates.append(_Rate(rate, held))
        return len(self._rates) - 1

    def _read_groups(
        self, groups: list[dict[str, Any]], grouped: bool
    ) -> list[tuple[Any, int, float]]:
        settings, order = [], None
        for number, group in enumerate(groups):
            known = set(group) <= {"params", "lr", "weight_decay", "order_params"}
            require(self, known, "groups of 'params', 'lr', 'weight_decay' or 'order_params'")
            if "order_params" in group:
                order = list(group["order_params"])
                continue
            rate = (
                self._add_rate(group["lr"], f"learning_rate_group_{number}") if "lr" in group else 0
            )
            decay = group.get("weight_decay", self.weight_decay)
            require(
                self, isinstance(decay, (int, float)) and decay >= 0, "a weight_decay of 0 or more"
            )
            for weight in ParameterTuple(group["params"]):
                spared = any(word in (weight.name or "") for word in ("beta", "gamma"))
                settings.append(
                    (weight, rate, 0.0 if spared and not (grouped or self._decays_all) else decay)
                )
        by_id = {id(entry[0]): entry for entry in settings}
        require(self, len(by_id) == len(settings), "each parameter only once")
        if order is None:
            return settings
        require(
            self,
            sorted(map(id, order)) == sorted(by_id),
            "order_params to list the groups' parameters",
        )
        return [by_id[id(weight)] for weight in order]

    @property
    def parameters(self) -> Any:
        return self._weights

    def _slot(self, prefix: str, value: float = 0.0) -> ParameterTuple:
        """State for each parameter. It is created when first needed, and cut like the parameter."""
        state = [like(weight, value, lazy=True) for weight in self._weights]
        for i, (item, weight) in enumerate(zip(state, self._weights)):
            item.name, item._is_state, item._agreed = f"{prefix}.{weight.name or i}", True, True
            with no_dispatch():
                item.requires_grad_(False)
        self._slots.append(ParameterTuple(state))
        return self._slots[-1]

    def get_lr(self) -> Any:
        """The next step's learning rate; one for each parameter if groups have their own."""
        rates = [
            Tensor(rate.at(int(read(self.global_step))), torch.float32) for rate in self._rates
        ]
        return rates[0] if len(rates) == 1 else tuple(rates[rate] for rate, _ in self._settings)

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        """Take step number `step`, from 1, in place. It must not write to `grads`."""
        raise TypeError(f"{type(self).__name__}, called at {user_line()}, defines no construct.")

    def _stepped(self, step: int) -> None:
        """Bring any counters up to date."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.Module.__call__(self, *args, **kwargs)  # Gradients are never slices.

    def construct(self, gradients: Sequence[Any]) -> bool:
        rank, gradients = current(), list(gradients)
        require(
            self,
            len(gradients) == len(self._weights),
            f"{len(self._weights)} gradients, not {len(gradients)}",
        )
        step = int(read(self.global_step))
        rates = [rate.at(step) for rate in self._rates]
        with no_dispatch(), torch.no_grad():
            weights = [finished(rank, weight) for weight in self._weights]
            grads = [_shard_of(rank, grad, weight) for grad, weight in zip(gradients, weights)]
            slots = [
                [_state_of(rank, *pair) for pair in zip(slot, weights)] for slot in self._slots
            ]
            if rank.shadows:
                return True
            before_write(rank, weights)
            batches: dict[Any, list[int]] = defaultdict(list)
            for i, (weight, grad) in enumerate(zip(weights, grads)):
                rate, decay = self._settings[i]
                if isinstance(grad, Rows):
                    self._update_rows(
                        step + 1, rates[rate], decay, weight, grad, [s[i] for s in slots]
                    )
                elif grad is not None and weight.is_floating_point() and weight.numel():
                    batches[rate, decay, weight.dtype, weight.device].append(i)
            for (rate, decay, *_), chosen in batches.items():
                lists = ([items[i] for i in chosen] for items in (weights, grads, *slots))
                self._update_dense(step + 1, rates[rate], decay, *lists)
            torch.autograd.graph.increment_version(weights)  # The fused kernels do not.
            after_write(rank, weights)
            self.global_step.add_(1)
            self._stepped(step + 1)
        return True

    def _update_dense(
        self, step: int, lr: float, decay: float, weights: Shards, grads: Shards, *state: Shards
    ) -> None:
        if self.loss_scale != 1:
            grads = foreach_op("div")(grads, self.loss_scale)
        if decay:
            grads = foreach_op("add")(grads, weights, alpha=decay)
        # The fused kernels walk memory in order.
        ordered = [weight.contiguous() for weight in weights]
        self._update(step, lr, ordered, [grad.contiguous() for grad in grads], *state)
        for weight, updated in zip(weights, ordered):
            if updated is not weight:
                weight.copy_(updated)

    def _update_rows(
        self, step: int, lr: float, decay: float, weight: torch.Tensor, rows: Rows, state: Shards
    ) -> None:
        rows = rows.merged()
        grad = rows.values.to(weight.dtype)
        grad = grad if self.loss_scale == 1 else grad / self.loss_scale
        if decay:
            repeats = rows.repeats.view(-1, *[1] * (grad.ndim - 1))
            grad = torch.addcmul(
                grad, weight.index_select(0, rows.ids), repeats.to(grad.dtype), value=decay
            )
        if self._moves_all_rows:
            if weight.numel():
                dense = torch.zeros_like(weight, memory_format=torch.contiguous_format)
                self._update(
                    step,
                    lr,
                    [weight],
                    [dense.index_copy_(0, rows.ids, grad)],
                    *([s] for s in state),
                )
        elif grad.numel():
            parts = [tensor.index_select(0, rows.ids) for tensor in (weight, *state)]
            self._update(step, lr, parts[:1], [grad.contiguous()], *([part] for part in parts[1:]))
            for tensor, part in zip((weight, *state), parts):
                put_rows(tensor, rows.ids, part)


def _matches(tensor: Any, weight: Any) -> bool:
    """Whether a tensor is ready to meet the weight, as it is from the second step on."""
    if not isinstance(tensor, Tensor) or tensor._pending or tensor._layout is not layout_of(weight):
        return False
    alike = tensor._layout or whole_shape(tensor) == whole_shape(weight)
    return bool(alike) and tensor.dtype == weight.dtype and tensor.device == weight.device


def _shard_of(rank: Rank, grad: Any, weight: Any) -> Any:
    if _matches(grad, weight) and not grad.is_sparse and not rank.shadows:
        return grad
    grad = RowTensor._from(grad)
    if isinstance(grad, RowTensor):
        if grad.dense_shape != whole_shape(weight):
            raise ShapeError(
                f"The gradient of {weight.name} at {user_line()} has shape {grad.dense_shape}, "
                f"not {whole_shape(weight)}."
            )
        return grad._in(layout_of(weight))
    if grad is None:
        return None
    shard = shard_like(rank, grad, held_layout(rank, weight), f"The gradient of {weight.name}")
    return shard.to(weight.device, weight.dtype)


def _state_of(rank: Rank, state: Any, weight: Any) -> Any:
    if _matches(state, weight) and not rank.shadows:
        return state
    state = laid_out_like(rank, rank.shadows.of(state) if rank.shadows else state, weight)
    state = finished(rank, state)
    if (state.dtype, state.device) != (weight.dtype, weight.device):
        replace_data(state, state.to(weight.device, weight.dtype), layout_of(state))
    return state
