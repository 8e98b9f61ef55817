"""What makes a Cell of a torch module: its Parameters are named, and initialized on first use."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from ... import ops
from ..._rules.reduction.batch_norms import synchronised
from ..._runtime.base import user_line
from ..._runtime.state import current
from ..._sharding.layout import Box, Shape
from ...common.initializer import HeUniform, Normal, Uniform, initializer
from ...common.parameter import Parameter
from ...nn._types import Init
from ...nn.cell import Cell
from ...ops.operations.norm_ops import _track
from .functional import _labels

if TYPE_CHECKING:
    _Mixin = Cell
else:
    _Mixin = object

_NOT_MINDSPORES = "self", "size_average", "reduce", "device"


@cache
def _arguments(init: Callable[..., None]) -> list[str]:
    return list(inspect.signature(init).parameters)


class Layer(_Mixin):
    """The first of a layer's bases. Then come torch's module, which does the work, and Cell."""

    forward = Cell.forward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        names = _arguments(super(Layer, type(self)).__init__)
        if "device" in names or "size_average" in names:
            own = [name for name in names if name not in _NOT_MINDSPORES]
            if len(args) > len(own) or set(own[: len(args)]) & set(kwargs):
                raise TypeError(f"{type(self).__name__} at {user_line()} takes each of {own} once.")
            args, kwargs = (), dict(zip(own, args)) | kwargs
        if "device" in names:
            kwargs["device"] = "meta"
        super().__init__(*args, **kwargs)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """What the torch module's `forward` computes."""
        return super().forward(*args, **kwargs)

    def extend_repr(self) -> str:
        """The layer's arguments."""
        return super().extra_repr()

    def _initial(self, name: str) -> Init:
        """How a tensor of the layer starts. This is right for the norms."""
        return "ones" if name in ("weight", "running_var") else "zeros"

    def reset_parameters(self) -> None:
        """Give the parameters their initial values."""
        tensors = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        for name, old in tensors:
            value = initializer(self._initial(name), tuple(old.shape), old.dtype)
            if isinstance(old, Parameter):
                old.set_data(value)
            else:
                setattr(self, name, Parameter(value, name, old.requires_grad))


class Weighted(Layer):
    """A linear map or a convolution."""

    def _initial(self, name: str) -> Init:
        if name == "weight":
            return HeUniform(math.sqrt(5))
        return Uniform(max(1, math.prod(self.weight.shape[1:])) ** -0.5)


class WithInits(Weighted):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        vars(self)["_inits"] = {"weight": weight_init, "bias": bias_init}
        super().__init__(in_features, out_features, bias, dtype=dtype)
        self.has_bias = bias

    def _initial(self, name: str) -> Init:
        given: Init | None = self._inits[name]
        return super()._initial(name) if given is None else given


class Sloped(Layer):
    def _initial(self, name: str) -> Init:
        return float(self.init)


class _Padded(Normal):
    """Standard normal rows, but for one of zeros."""

    def __init__(self, row: int | None) -> None:
        super().__init__(1.0)
        self.row = row

    def _fill(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        super()._fill(out, box, shape, token)
        if self.row is not None and box[0].start <= self.row < box[0].stop:
            out[self.row - box[0].start] = 0


class Table(Layer):
    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is not Parameter and isinstance(value, torch.nn.Parameter):
            value = value if value.is_meta else Parameter(value.data, name, value.requires_grad)
        super().__setattr__(name, value)

    def _initial(self, name: str) -> Init:
        return _Padded(self.padding_idx)


class Labelled(Layer):
    """A loss whose labels may be of any integer type."""

    def construct(self, input: torch.Tensor, target: torch.Tensor) -> Any:
        return super().construct(input, _labels(target))


class Tracking(Layer):
    """A batch norm. Under `to_float`, its weights stay as wide as its statistics."""

    def _cast(self, tensor: Any) -> Any:
        return tensor if isinstance(tensor, Parameter) else super()._cast(tensor)


class Synchronised(Tracking):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype)
        self.process_group = process_group
        self._gather = ops.AllGather(process_group) if process_group else ops.AllGather()

    def _check_input_dim(self, input: torch.Tensor) -> None:
        if input.ndim < 2:
            raise ValueError(f"SyncBatchNorm at {user_line()} needs 2 or more dimensions.")

    def construct(self, input: torch.Tensor) -> Any:
        rank = current()
        is_one_batch = rank.world == 1 or (rank.config.global_view and not self.process_group)
        if is_one_batch or not self.training:
            return super().construct(input)
        self._check_input_dim(input)
        weight = self.weight if self.affine else input.new_ones(self.num_features)
        bias = self.bias if self.affine else input.new_zeros(self.num_features)
        output, *new, count = synchronised(self._gather, input, weight, bias, self.eps)
        if self.track_running_stats:
            steps = self.num_batches_tracked.add_(1)
            share = 1 / float(steps) if self.momentum is None else self.momentum
            _track((self.running_mean, self.running_var), new, count, share)
        return output
