"""`Parameter` and `ParameterTuple`."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch

from .._runtime.base import ShapeError, no_dispatch, user_line
from .._runtime.base.torch_private import dispatch_is_off
from .._runtime.dispatch import dispatch, rewrite, shard_in_place
from .._runtime.pipeline import STAGE
from .._runtime.state import current
from .._runtime.tensor import (
    DeferredInit,
    TensorState,
    global_shape,
    layout_of,
    placeholder,
    replace_data,
)
from . import _optimizer_state, _pickling
from ._param_info import SHARED, DetachedInfo, Notes, ParamInfo
from .initializer import initializer
from .tensor import Tensor, copy_of

__all__ = ["Parameter", "ParameterTuple"]

P = TypeVar("P", bound="Parameter")

UNNAMED = "Parameter"
_GRAPH_MODE = 0
_OPTIONS = ("_name", "_spellings", "layerwise_parallel", "parallel_optimizer")

_NEW_PARAMETER = torch.nn.Parameter.__new__.__code__
_ADD_PARAM_GROUP = inspect.unwrap(torch.optim.Optimizer.add_param_group).__code__
_is_leaf = torch.Tensor.is_leaf.__get__  # type: ignore[attr-defined]


def checked_stage(stage: int) -> int:
    if not isinstance(stage, (int, np.integer)) or isinstance(stage, bool):
        raise TypeError(f"The pipeline stage at {user_line()} must be an int, not {stage!r}.")
    if stage < 0:
        raise ValueError(f"The pipeline stage at {user_line()} is {stage}. They count from 0.")
    return int(stage)


def _is_lazy(value: Any) -> bool:
    return isinstance(getattr(value, "_pending", None), DeferredInit)


class Parameter(Tensor):
    """A named, trainable tensor. It takes the layout of its first use, and stays the same object.

    In `data_parallel` and `hybrid_parallel` mode, the gradient of a `layerwise_parallel`
    parameter is not reduced: each rank has its own.
    """

    layerwise_parallel: bool
    parallel_optimizer: bool
    _is_param = True
    _was_made_frozen = False
    # If a container has guessed its name: that guess, and its name in version 0.1. See `nn._names`.
    _spellings = ("", "")

    # Programs copy these from a weight to its state. They have no effect.
    cache_enable = is_param_ps = init_in_server = is_init = sliced = False
    parallel_optimizer_comm_recompute = False
    requires_aggr = True
    comm_fusion = 0
    cache_shape: Sequence[int] = ()

    def __new__(
        cls: type[P],
        default_input: Any,
        name: str | None = None,
        requires_grad: bool = True,
        layerwise_parallel: bool = False,
        parallel_optimizer: bool = True,
        storage_format: str = "",
        device: str | None = None,
    ) -> P:
        if not (name is None or isinstance(name, str)) or not isinstance(requires_grad, bool):
            raise TypeError(
                f"Parameter at {user_line()} takes (data, name: str, requires_grad: bool), "
                f"not the name {name!r} and {requires_grad!r}."
            )
        with no_dispatch():
            if _is_lazy(default_input):
                self: Any = torch.detach(default_input)
                vars(self).update(
                    _pending=default_input._pending,
                    _state=TensorState(token=default_input._state.token),
                )
            else:
                self = copy_of(default_input, torch.int32 if type(default_input) is int else None)
            self.__class__ = cls
            self.requires_grad_(requires_grad and (self.is_floating_point() or self.is_complex()))
            if not self.requires_grad:
                self._was_made_frozen = True
        self.name = name or UNNAMED
        self.layerwise_parallel, self.parallel_optimizer = layerwise_parallel, parallel_optimizer
        return self

    @property
    def name(self) -> str:
        """The name under which MindSpore's checkpoint files store the parameter."""
        return self._name

    @name.setter
    def name(self, value: str) -> None:
        self._name = value

    @property
    def param_info(self) -> ParamInfo:
        """The name and options. Assigning a `clone()` of another's gives this parameter those."""
        return ParamInfo(self)

    @param_info.setter
    def param_info(self, info: ParamInfo | DetachedInfo) -> None:
        options = {name: getattr(info, name) for name in SHARED}
        trains = options.pop("requires_grad") and (self.is_floating_point() or self.is_complex())
        for name, value in options.items():
            setattr(self, name, value)
        with no_dispatch():
            self.requires_grad_(trains)

    def add_pipeline_stage(self, stage: int) -> None:
        """Name a stage that uses it. The first of those holds it, and lends it to any other."""
        vars(self)[STAGE] = min(checked_stage(stage), vars(self).get(STAGE, stage))

    @property
    def data(self) -> Any:
        """The parameter itself, as in MindSpore. Writing to it needs no `no_grad`."""
        return self

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self:
            self._set_data(value)

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        """As in torch. Its optimizers ask this of each parameter, and so make themselves known."""
        if (caller := sys._getframe(1)).f_code is _ADD_PARAM_GROUP:
            _optimizer_state.watch(caller.f_locals["self"])
        return _is_leaf(self)

    def detach(self) -> Any:
        """The same memory and layout, without gradients, as a `Tensor`."""
        result = torch.Tensor.detach(self)
        if sys._getframe(1).f_code is _NEW_PARAMETER:  # It insists on getting the same class.
            result.__class__ = type(self)
            vars(result).update({k: v for k, v in vars(self).items() if k in _OPTIONS})
        return result

    def value(self) -> Tensor | Any:
        """A copy of the current value, through which gradients flow."""
        return torch.clone(self)

    def set_data(self, data: Any, slice_shape: bool = False) -> Parameter:
        """Replace the global value; each rank keeps its shard of it."""
        rank = current()
        if not isinstance(data, torch.Tensor):
            scalar = np.ndim(data) == 0
            data = initializer(data, self.shape, self.dtype) if scalar else Tensor(data)
        if tuple(data.shape) != self.shape and not (data.numel() == self.numel() == 1):
            raise ShapeError(
                f"set_data at {user_line()} cannot give {self.name}, of shape {self.shape}, "
                f"a value of shape {tuple(data.shape)}."
            )
        if _is_lazy(data) and tuple(data.shape) == self.shape and not rank.is_dry_run:
            with no_dispatch():
                if _is_lazy(self):
                    self._pending = data._pending
                    self._state.token, self._state.agreed = data._state.token, False
                    return self
                data = copy.deepcopy(data)
                if self._layout is not None:
                    data._state.token = rank.transport.all_gather_object(data._state.token)[0]
                    shard_in_place(rank, data, self._layout)
        elif _is_lazy(self) and not rank.is_dry_run:
            with no_dispatch(), torch.inference_mode(False):  # Nothing needs the old value.
                replace_data(self, self.new_empty(global_shape(self)), None)
        if self._layout is None and not rank.is_dry_run:
            self._state.agreed = False
        dispatch(
            torch.Tensor.copy_,
            (self, data if tuple(data.shape) == self.shape else data.reshape(self.shape)),
        )
        return self

    def clone(self, init: Any = None, **kwargs: Any) -> Any:
        """A new Parameter with this one's name and layout, and its value unless `init` is given.

        While a network runs, a bare `clone()` is torch's: a copy through which gradients flow.
        """
        if kwargs or dispatch_is_off() or (init is None and current().step):
            return torch.clone(self, **kwargs)
        if init is None or (isinstance(init, str) and init == "same"):
            result = copy.deepcopy(self)
            result.grad = None
            return result
        return like(self, init)

    def __repr__(self) -> str:  # type: ignore[override]
        sharding = f", sharding={self._layout}" if self._layout and self._layout.axes else ""
        return (
            f"Parameter (name={self.name}, shape={self.shape}, dtype={self.dtype}, "
            f"requires_grad={self.requires_grad}{sharding})"
        )

    __str__ = __repr__


_pickling.allow_loading(Tensor, Parameter)
torch.serialization.add_safe_globals([Notes])


@rewrite(torch.Tensor.module_load, everywhere=True)
def _module_load(self: torch.Tensor, other: torch.Tensor, assign: bool = False) -> torch.Tensor:
    """`load_state_dict` may swap the result in for the parameter, so it must keep the layout."""
    return torch.detach(other if assign else self.copy_(other))


@contextmanager
def thawed(weights: Sequence[object]) -> Iterator[None]:
    """In `GRAPH_MODE`, a weight that a gradient function lists has a gradient even if frozen since.

    GANs rely on it: they freeze `trainable_params()`, which then no longer lists what to thaw.
    """
    frozen: list[Parameter] = []
    with no_dispatch():
        if current().context.settings.get("mode") == _GRAPH_MODE:
            ours = (w for w in weights if isinstance(w, Parameter) and not w._was_made_frozen)
            frozen = [w for w in ours if not w.requires_grad and w.is_floating_point()]
        for weight in frozen:
            weight.requires_grad_(True)
    try:
        yield
    finally:
        with no_dispatch():
            for weight in frozen:
                weight.requires_grad_(False)


def released_name(tensor: object, name: str) -> str:
    """What version 0.1 called a tensor that is `name` now."""
    now, then = getattr(tensor, "_spellings", ("", ""))
    is_guessed = name.endswith(now) and name != then  # A program may have renamed it.
    return name.removesuffix(now) + then if is_guessed else name


def named_after(weight: object, state: P) -> P:
    """Note that the name of `state` ends in the weight's."""
    if isinstance(weight, Parameter) and weight._spellings[0]:
        state._spellings = weight._spellings
    return state


def keep_names_apart(parameters: Sequence[object]) -> bool:
    """If a guessed name is taken twice, give all their released names. Returns whether it was."""
    distinct = {id(p): p for p in parameters if isinstance(p, Parameter)}.values()
    guessed = [p for p in distinct if p._spellings[0]]
    counts = Counter(p.name for p in distinct) if guessed else Counter()
    if all(counts[p.name] == 1 for p in guessed):
        return False
    for parameter in guessed:
        parameter.name = released_name(parameter, parameter.name)
        del parameter._spellings
    return True


def like(model: Any, init: Any, lazy: bool = False) -> Parameter:
    """A Parameter that has the attributes of another and, unless it stays lazy, its layout."""
    data = initializer(init, tuple(model.shape), model.dtype)
    result = Parameter(data, model.name, model.requires_grad)
    result.layerwise_parallel = getattr(model, "layerwise_parallel", False)
    result.parallel_optimizer = getattr(model, "parallel_optimizer", True)
    named_after(model, result)
    with no_dispatch():
        if _is_lazy(result) and result.device != model.device:
            pending = result._pending
            replace_data(result, placeholder(global_shape(model), model.dtype, model.device), None)
            result._pending = pending
        if not lazy and (layout := layout_of(model)):
            shard_in_place(current(), result, layout)
    return result


class ParameterTuple(tuple):
    """Parameters with distinct names. It refers to them, and copies nothing."""

    def __new__(cls, iterable: Iterable[Any]) -> ParameterTuple:
        self = super().__new__(cls, iterable)
        keep_names_apart(self)
        named: dict[str, Any] = {}
        for item in self:
            if not isinstance(item, torch.nn.Parameter):
                raise TypeError(
                    f"ParameterTuple at {user_line()} takes Parameters, not a {type(item)}."
                )
            name = getattr(item, "name", None)
            if name not in (None, UNNAMED) and named.setdefault(name, item) is not item:
                raise ValueError(
                    f"ParameterTuple at {user_line()} got two parameters named {name!r}. "
                    "Give them different names."
                )
        return self

    def clone(self, prefix: str, init: Any = "same") -> ParameterTuple:
        """Copies named `prefix.name`, with the same values or those of `init`."""
        copies = [item.clone(init) for item in self]
        for item in copies:
            item.name = f"{prefix}.{item.name}"
        return ParameterTuple(copies)
