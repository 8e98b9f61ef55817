"""Normalisation. Any dimension may be sharded, and statistics are those of the global tensor."""

from __future__ import annotations

import warnings
from math import prod
from typing import TYPE_CHECKING, Any

import torch

from ..._rules.reduction import norms
from ..._rules.reduction.batch_norms import channel_norm, update_statistics
from ..._runtime.state import current
from .._arguments import at, choice, ints, within
from .._types import Ints, Result
from ..primitive import Primitive

if TYPE_CHECKING:
    from typing_extensions import Self


def _track(running: Any, new: Any, count: Any, momentum: float) -> None:
    """A recomputation during backward must not count the batch again."""
    call = current().step
    if not (call and call.backward):
        update_statistics(running, new, count, momentum)


class BatchNorm(Primitive):
    """Normalises each channel. Returns `(output, mean, variance, mean, variance)`.

    Training uses the batch's statistics, which update the running ones with weight `momentum`.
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

    def add_prim_attr(self, name: str, value: Any) -> Self:
        if name == "group_size":
            warnings.warn(
                f"{at(self)}: group_size has no effect. The statistics are the global batch's.",
                stacklevel=2,
            )
        return super().add_prim_attr(name, value)

    def __call__(
        self,
        input_x: torch.Tensor,
        scale: torch.Tensor,
        bias: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
    ) -> tuple[Result, ...]:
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
    """Normalises each channel of each sample. Also returns their means and variances."""

    def __init__(self, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.epsilon = within(self, "epsilon", epsilon, 0)
        self.momentum = within(self, "momentum", momentum, 0, 1)

    def __call__(
        self,
        input_x: torch.Tensor,
        gamma: torch.Tensor,
        beta: torch.Tensor,
        mean: torch.Tensor,
        variance: torch.Tensor,
    ) -> tuple[Result, ...]:
        vectors = gamma, beta, mean, variance
        out = self._run(channel_norm, input_x, *vectors, "instance", self.epsilon, False)
        _track((mean, variance), out[1:], prod(input_x.shape[2:]), self.momentum)
        return out


class LayerNorm(Primitive):
    """Normalises over the axes from `begin_norm_axis` on. Also returns the mean and variance."""

    def __init__(
        self, begin_norm_axis: int = 1, begin_params_axis: int = 1, epsilon: float = 1e-7
    ) -> None:
        super().__init__()
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def _normalise(self, x: Any, gamma: Any, beta: Any, full: bool) -> Any:
        return self._run(norms.layer_norm, x, gamma, beta, self.begin_norm_axis, self.epsilon, full)

    def __call__(
        self, input_x: torch.Tensor, gamma: torch.Tensor, beta: torch.Tensor
    ) -> tuple[Result, ...]:
        return self._normalise(input_x, gamma, beta, True)


class RmsNorm(Primitive):
    """Divides by the root mean square and scales by `gamma`. Also returns the inverse root."""

    def __init__(self, epsilon: float = 1e-6) -> None:
        super().__init__()
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def __call__(self, x: torch.Tensor, gamma: torch.Tensor) -> tuple[Result, Result]:
        return self._run(norms.rms_norm, x, gamma, self.epsilon)


class GroupNorm(Primitive):
    """Normalises groups of channels. A group is split between ranks only if it is the only one."""

    def __call__(
        self,
        input: torch.Tensor,
        num_groups: int,
        weight: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        eps: float = 1e-5,
    ) -> Result:
        return self._run(torch.group_norm, input, num_groups, weight, bias, eps)


class L2Normalize(Primitive):
    """`x / sqrt(max(sum(x**2), epsilon))` along one axis."""

    def __init__(self, axis: Ints = 0, epsilon: float = 1e-4) -> None:
        super().__init__()
        (self.axis,) = ints(self, "axis", axis, 1, -torch.inf)
        self.epsilon = within(self, "epsilon", epsilon, 0)

    def __call__(self, x: torch.Tensor) -> Result:
        return self._run(norms.l2_normalize, x, self.axis, self.epsilon)


__all__ = ["BatchNorm", "GroupNorm", "InstanceNorm", "L2Normalize", "LayerNorm", "RmsNorm"]
