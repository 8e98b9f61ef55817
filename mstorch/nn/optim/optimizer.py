"""What the optimizers share: state, and a step on this rank's shards."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import torch

from ..._runtime.base import Effect, ParallelError, host_call, no_dispatch, user_level, user_line
from ..._runtime.base.torch_private import foreach_op, module_tables
from ..._runtime.data_parallel import gather_updates, own_shards
from ..._runtime.dispatch import after_write, before_write, laid_out_like, resolved
from ..._runtime.redistribute import ByHost, SparseGrad, put_rows
from ..._runtime.state import Rank, current
from ..._runtime.tensor import Role, global_shape, is_unplaced, layout_of, replace_data, tag
from ...common._checks import require
from ...common.parameter import Parameter, ParameterTuple, like
from ...ops._updates import all_match, centralized, gradient_for, state_for
from .._types import LearningRate, WeightDecay
from ._hooks import SubclassSupport, decayed_rows

__all__ = ["Optimizer", "opt_init_args_register"]


Shards = list[torch.Tensor]

_FORM = attrgetter("dtype", "is_cpu")


def opt_init_args_register(fn: Any) -> Any:
    """Accepted and without effect: nothing here builds an optimizer again from its arguments."""
    return fn


def as_state(item: Parameter, name: str) -> Parameter:
    item.name, item._state.agreed = name, True
    if item._state.role is not Role.HOST_COUNTER:
        item._state.role = Role.OPTIMIZER_STATE
    with no_dispatch():
        item.requires_grad_(False)
    return item


def _widened(weights: Shards, grads: list[Any], slots: list[Shards]) -> Shards:
    """The weights, or copies as wide as their state. Their entries in `grads` are widened too."""
    wide = list(weights)
    for i, (weight, *state) in enumerate(zip(weights, *slots)):
        dtype = reduce(torch.promote_types, [item.dtype for item in state])
        for item in state:
            if item.dtype != dtype:
                replace_data(item, item.to(dtype), layout_of(item))
        if dtype != weight.dtype and weight.is_floating_point():
            wide[i] = tag(weight.detach().to(dtype), layout_of(weight))
            grads[i] = grads[i].to(dtype) if isinstance(grads[i], torch.Tensor) else grads[i]
    return wide


class Optimizer(SubclassSupport):
    """Base class. Called with one gradient for each of `parameters`, it updates them in place.

    `parameters` may be groups: dicts with "params", and "lr", "weight_decay" or
    "grad_centralization" of their own. A learning rate or a weight decay may be a schedule.
    First, a gradient becomes `grad / loss_scale + weight_decay * weight`. Without groups, names
    with "beta" or "gamma" are not decayed. A RowTensor decays each row once for each lookup.
    A subclass may assign state of its own, such as float32 `moments1` for float16 weights.
    """

    _is_host_call = True  # A replay really calls it, so its options are not recorded.
    _is_never_root = True
    _moves_all_rows = False  # whether a row changes in a step that does not look it up
    _dense_only = False  # whether a RowTensor is made dense before anything else
    _communicates = False  # then it also runs on empty shards, and in a dry run
    _slot_names: tuple[str, ...] = ()  # for a subclass that skips `__init__` and makes the state
    _is_state_given = False  # whether a subclass has assigned state, which then keeps its type
    _has_state_by_host = False  # then only its AdaSum wrapper may call it

    def __init__(
        self,
        learning_rate: LearningRate,
        parameters: Iterable[Any],
        weight_decay: WeightDecay = 0.0,
        loss_scale: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, parameters, weight_decay, loss_scale)
        self._slots: list[ParameterTuple] = []

    def __setattr__(self, name: str, value: Any) -> None:
        slots, old = vars(self).get("_slots"), vars(self).get(name)
        if name in ("learning_rate", "weight_decay") and slots is not None:
            self._warn_if_unread(name, value)
        places = [i for i, slot in enumerate(slots or ()) if slot is old]
        is_made_here = any(slot is value for slot in slots or ())
        is_slot = slots is not None and not is_made_here and (places or name in self._slot_names)
        if slots is not None and is_slot and self._fits(name, value):
            value, self._is_state_given = ParameterTuple(as_state(p, p.name) for p in value), True
            for key, item in list(module_tables(self)[0].items()):
                if any(item is stale for stale in old or ()):
                    del module_tables(self)[0][key]
            state = {**vars(self), name: value}
            named = [state[slot] for slot in self._slot_names if slot in state]
            slots[:] = [value if slot is old else slot for slot in slots] if places else named
        super().__setattr__(name, value)

    def _warn_if_unread(self, name: str, value: object) -> None:
        """The built-in step reads what it was made with, and the Parameter of a constant rate."""
        rate = self._rates[0] if name == "learning_rate" else self._decays[-1]
        is_same = isinstance(value, (int, float, list)) and value == rate.given
        if is_same or any(value is old for old in (rate.given, getattr(self, name, None))):
            return
        is_written = name in module_tables(self)[0] and not isinstance(value, Parameter)
        if not is_written and type(self).construct.__module__.startswith("mstorch."):
            warnings.warn(
                f"The {name} assigned at {user_line()} has no effect. Only a constant learning "
                "rate can be changed, to a number or a Tensor. Give the optimizer a schedule, or "
                "make a new one.",
                stacklevel=user_level(),
            )

    def _fits(self, name: str, value: object) -> bool:
        """A subclass that takes its own steps may keep anything under the name."""
        items = list(value) if isinstance(value, (tuple, list)) else []
        fits = [getattr(item, "shape", None) for item in items] == [w.shape for w in self._weights]
        fits = fits and all(isinstance(item, Parameter) for item in items)
        if type(self).construct is Optimizer.construct:
            require(self, fits, f"in {name} a Parameter of the shape of each of its parameters")
        return fits

    def _lazy_state(self, prefix: str, value: float = 0.0) -> ParameterTuple:
        """A tensor like each parameter, which takes no memory before it is needed."""
        return ParameterTuple(
            as_state(like(weight, value, lazy=True), f"{prefix}.{weight.name or i}")
            for i, weight in enumerate(self._weights)
        )

    def _slot(self, prefix: str, value: float = 0.0) -> ParameterTuple:
        """State that `_update` gets for each parameter, sharded like the parameter."""
        self._slots.append(self._lazy_state(prefix, value))
        return self._slots[-1]

    def _state(self, rank: Rank, weights: Shards) -> list[Shards]:
        """For each slot, the shards that go with these weights."""
        fit = partial(state_for, rank, keeps_width=self._is_state_given)
        ready = [not rank.is_dry_run and all_match(slot, weights) for slot in self._slots]
        return [[*(s if fits else map(fit, s, weights))] for s, fits in zip(self._slots, ready)]

    def _update(self, step: int, lr: float, weights: Shards, grads: Shards, *state: Shards) -> None:
        """Take step number `step`, from 1, in place. It must not write to `grads`."""
        raise TypeError(f"{type(self).__name__}, called at {user_line()}, defines no construct.")

    def _stepped(self, step: int) -> None:
        """Bring any counters up to date."""

    def _refuse_state_by_host(self) -> None:
        if self._has_state_by_host:
            raise ParallelError(
                f"The {type(self).__name__} at {user_line()} is in an AdaSumByDeltaWeightWrapCell, "
                "which keeps its state for each host. Use that wrapper, or a new optimizer."
            )

    def _refuse_gradients_by_host(self, rank: Rank) -> None:
        part = rank.step.parts.get(ByHost) if rank.step else None
        if isinstance(part, ByHost) and not part.taken.isdisjoint(map(id, self._weights)):
            raise ParallelError(
                f"The {type(self).__name__} at {user_line()} would move the hosts' weights apart: "
                "this step holds an AdaSum wrapper for them, so each host has its own gradients. "
                "Call the wrapper, or use a step that does not hold it."
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_state_by_host()
        self._refuse_gradients_by_host(current())
        if type(self).construct is Optimizer.construct or current().is_dry_run:
            return super().__call__(*args, **kwargs)
        return self._call_subclass(*args, **kwargs)

    @host_call(Effect.KEEPS)
    def _call_subclass(self, *args: Any, **kwargs: Any) -> Any:
        self._rate_read_at = None
        self._shard_own_state(current())
        result = super().__call__(*args, **kwargs)
        # Up to MindSpore 2.1, `get_lr` counted the steps, so a subclass of that time does not.
        if (self.dynamic_lr or self.dynamic_weight_decay) and self._step == self._rate_read_at:
            with no_dispatch(), torch.no_grad():
                self.global_step.add_(1)
        return result

    def _shard_own_state(self, rank: Rank) -> None:
        """Lay out a subclass's `prefix.NAME` like the weight NAME, or each rank would hold all."""
        if not rank.config.global_view:
            return
        weights = {weight.name: weight for weight in self._weights}
        with no_dispatch():
            for item in filter(is_unplaced, module_tables(self)[0].values()):
                weight = weights.get(item.name.partition(".")[2])
                if weight is None or weights.get(item.name) is item:
                    continue
                if global_shape(item) == global_shape(weight):
                    laid_out_like(rank, item, weight)

    @host_call(Effect.LASTS)
    def construct(self, gradients: Any) -> Any:
        """Take one step, given a gradient for each of `parameters`. Returns True."""
        rank, gradients, count = current(), list(gradients), len(self._weights)
        require(self, len(gradients) == count, f"{count} gradients, not {len(gradients)}")
        step = self._step
        rates, decays = self._rates_at(step), self._decays_at(step)
        with no_dispatch(), torch.no_grad():
            held = list(self._weights)
            is_ready = not rank.is_dry_run and all_match(gradients, held)
            held = held if is_ready else [resolved(rank, weight) for weight in held]
            weights = own_shards(rank, held, gradients)
            grads = gradients
            if not (is_ready and weights is held):
                grads = [gradient_for(rank, *pair) for pair in zip(gradients, weights)]
            slots = self._state(rank, weights)
            before_write(rank, held)
            wide = _widened(weights, grads, slots) if self._is_state_given and slots else weights
            self._update_all(step + 1, rates, decays, wide, grads, slots)
            for weight, updated in () if wide is weights else zip(weights, wide):
                if updated is not weight:
                    weight.copy_(updated)
            gather_updates(rank, held, weights)
            if rank.is_dry_run:
                return True
            torch.autograd.graph.increment_version(held)  # The fused kernels do not.
            after_write(rank, held)
            self.global_step.add_(1)
            self._stepped(step + 1)
        return True

    def _update_all(
        self,
        step: int,
        rates: list[float],
        decays: list[float],
        weights: Shards,
        grads: list[Any],
        slots: list[Shards],
    ) -> None:
        """Update the tables one by one, and the rest in batches that share their settings."""
        batches: dict[Any, list[int]] = defaultdict(list)
        dry = current().is_dry_run
        sizes, forms = map(torch.Tensor.numel, weights), map(_FORM, weights)
        for i, (grad, setting, size, form) in enumerate(zip(grads, self._settings, sizes, forms)):
            options = rates[i], decays[i], setting.centralizes
            if grad is None or not form[0].is_floating_point:
                require(self, not form[0].is_complex, "real parameters")
                continue
            if (dry or not size) and not (self._communicates or setting.centralizes):
                continue
            if type(grad) is SparseGrad:
                weight = weights[i]
                if not self._dense_only:
                    self._update_rows(step, *options, weight, grad, [slot[i] for slot in slots])
                    continue
                grads[i] = grad.dense(tuple(weight.shape)).to(weight.dtype)
            batches[options, form].append(i)
        for (options, *_), chosen in batches.items():
            lists = ([items[i] for i in chosen] for items in (weights, grads, *slots))
            self._update_dense(step, *options, *lists)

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
        """Update dense weights. They still carry their layouts, which global norms need."""
        if self.loss_scale != 1:
            grads = foreach_op("div")(grads, self.loss_scale)
        if decay:
            grads = self._decay(lr, decay, weights, grads)
        if centralizes:
            grads = list(map(centralized, grads, weights))
        if weights[0].is_meta:
            return
        # The fused kernels walk memory in order.
        ordered, grads = (list(map(torch.Tensor.contiguous, each)) for each in (weights, grads))
        self._update(step, lr, ordered, grads, *state)
        for weight, updated in zip(weights, ordered):
            if updated is not weight:
                weight.copy_(updated)

    def _decay(self, lr: float, decay: float, weights: Shards, grads: Shards) -> Shards:
        """Apply the weight decay, and return the gradients to go on with."""
        return foreach_op("add")(grads, weights, alpha=decay)

    def _update_rows(
        self,
        step: int,
        lr: float,
        decay: float,
        centralizes: bool,
        weight: torch.Tensor,
        rows: SparseGrad,
        state: Shards,
    ) -> None:
        rows = rows.merged()
        grad = rows.values.to(weight.dtype)
        rows = rows._replace(values=grad if self.loss_scale == 1 else grad / self.loss_scale)
        grad = (decayed_rows(rows, weight, decay) if decay else rows).values
        grad = centralized(grad, weight) if centralizes else grad
        if weight.is_meta or not weight.numel():
            return
        if self._moves_all_rows:
            dense = torch.zeros_like(weight, memory_format=torch.contiguous_format)
            dense.index_copy_(0, rows.ids, grad)
            self._update(step, lr, [weight], [dense], *([shard] for shard in state))
        elif grad.numel():
            parts = [tensor.index_select(0, rows.ids) for tensor in (weight, *state)]
            self._update(step, lr, parts[:1], [grad.contiguous()], *([part] for part in parts[1:]))
            for tensor, part in zip((weight, *state), parts):
                put_rows(tensor, rows.ids, part)
