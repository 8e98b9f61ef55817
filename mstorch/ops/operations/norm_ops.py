"""Normalisation. Any dimension may be cut, and statistics are always those of the whole tensor."""

from __future__ import annotations

import warnings
from math import prod
from typing import Any

import torch

from ..._rules import norms
from ..._rules.batch_norms import channel_norm, update_statistics
from ..._runtime.rank import current
from .._arguments import at, choice, ints, within
from ..primitive import Primitive


def _track(running: Any, new: Any, count: Any, momentum: float) -> None:
    """A recomputation during backward must not count the batch again."""
    call = current().call
    if not (call and call.backward):
        update_statistics(running, new, count, momentum)


class BatchNorm(Primitive):
    """Returns the result, and twice the mean and variance that it used.

    In training these are the batch's, and move `mean` and `variance` by the share `momentum`.
    """

    def __init__(
        self,
        is_training: bool = False,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self.is_training, self.epsilon = is_training, within(self, "epsilon", epsilon, 0)
        self.momentum = within(self, "momentum", momentum, 0, 1)
        self.data_format = choice(self, "data_format", data_format, ("NCHW", "NHWC"))

    def add_prim_attr(self, name: str, value: Any) -> Any:
        if name == "group_size":
            warnings.warn(
                f"{at(self)}: group_size has no effect. The statistics are the whole batch's.",
                stacklevel=2,
            )
        return super().add_prim_attr(name, value)

    def __call__(self, input_x: Any, scale: Any, bias: Any, mean: Any, variance: Any) -> Any:
        over, last = "batch" if self.is_training else "stored", self.data_format == "NHWC"
        out = self._run(
            channel_norm, input_x, scale, bias, mean, variance, over, self.epsilon, last
        )
        if not self.is_training:
            return out, mean, variance, mean, variance
        count = prod(input_x.shape) // max(prod(out[1].shape), 1)
        _track((mean, variance), out[1:], count, self.momentum)
        return (*out, *out[1:])


class InstanceNorm(Primitive):
    """Returns the result, and the mean and variance of each channel of each sample."""

    def __init__(self, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.epsilon = within(self, "epsilon", epsilon, 0)
        self.momentum = within(self, "momentum", momentum, 0, 1)

    def __call__(self, input_x: Any, gamma: Any, beta: Any, mean: Any, variance: Any) -> Any:
        vectors = gamma, beta, mean, variance
        out = self._run(channel_norm, input_x, *vectors, "instance", self.epsilon, False)
        _track((mean, variance), out[1:], prod(input_x.shape[2:]), self.momentum)
        return out


class LayerNorm(Primitive):
    """Returns the result, the mean and the variance."""

    def __init__(
        self, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
    ) -> None:
        super().__init__()
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def _normalise(self, x: Any, gamma: Any, beta: Any, full: bool) -> Any:
        return self._run(norms.layer_norm, x, gamma, beta, self.begin_norm_axis, self.epsilon, full)

    def __call__(self, input_x: Any, gamma: Any, beta: Any) -> Any:
        return self._normalise(input_x, gamma, beta, True)


class RmsNorm(Primitive):
    """Returns the result, and the inverse of the root mean square."""

    def __init__(self, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def __call__(self, x: Any, gamma: Any) -> Any:
        return self._run(norms.rms_norm, x, gamma, self.epsilon)


class GroupNorm(Primitive):
    """A rank takes whole groups of channels, unless there is only one."""

    def __call__(
        self, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Any:
        return self._run(torch.group_norm, input, num_groups, weight, bias, eps)


class L2Normalize(Primitive):
    """`x / sqrt(max(sum(x**2), epsilon))` along one axis."""

    def __init__(self, axis: Any = 0, epsilon: float = 1e-4) -> None:
        super().__init__()
        (self.axis,) = ints(self, "axis", axis, 1, -torch.inf)
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def __call__(self, x: Any) -> Any:
        return self._run(norms.l2_normalize, x, self.axis, self.epsilon)


__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "L2Normalize", "LayerNorm", "RmsNorm"]
