"""Normalisation layers. However the input is sharded, they use the global statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import communication
from ..._rules.reduction.batch_norms import synchronised
from ..._runtime.state import current
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...ops import operations as P
from ...ops._arguments import at, choice, shape_of, within
from ...ops.operations.norm_ops import _track
from .._types import Init, Sizes
from ..cell import Cell
from .basic import check_positive

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
    "SyncBatchNorm",
]


class LayerNorm(Cell):
    """Normalises from `begin_norm_axis` on. Give a strategy to its primitive `layer_norm`."""

    def __init__(
        self,
        normalized_shape: Sequence[int],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        epsilon: float = 1e-7,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.epsilon = normalized_shape, epsilon
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        self.gamma = Parameter(initializer(gamma_init, normalized_shape, dtype), "gamma")
        self.beta = Parameter(initializer(beta_init, normalized_shape, dtype), "beta")
        self.layer_norm = P.LayerNorm(begin_norm_axis, begin_params_axis, epsilon)

    def construct(self, x: torch.Tensor) -> Any:
        return self.layer_norm._normalise(x, self.gamma, self.beta, False)


class RMSNorm(Cell):
    """Divides by the root mean square of the last dimensions. Its primitive is `rms_norm`."""

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-6,
        gamma_init: Init = "ones",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.gamma = Parameter(initializer(gamma_init, normalized_shape, dtype), "gamma")
        self.rms_norm = P.RmsNorm(eps)

    def construct(self, x: torch.Tensor) -> Any:
        return self.rms_norm(x, self.gamma)[0]


class _ByChannel(Cell):
    """A norm with a scale and a shift for each channel."""

    _ranks: tuple[int, ...] = (4,)

    def _make(self, size: int, dtype: torch.dtype, trained: bool, **inits: Any) -> None:
        check_positive(self, num_features=size)
        for attribute, init in inits.items():
            name = attribute.removeprefix("moving_")
            setattr(self, attribute, Parameter(initializer(init, size, dtype), name, trained))

    def _apply_to(self, norm: Any, x: Any) -> Any:
        shape_of(self, x, *self._ranks)
        return norm(x, self.gamma, self.beta, self.moving_mean, self.moving_variance)[0]


class BatchNorm2d(_ByChannel):
    """Batch normalisation of images. Its primitives are `bn_train` and `bn_infer`.

    Unlike torch's, `momentum` is the weight of the old statistics. Outside the two automatic modes
    the batch is this rank's own: see SyncBatchNorm.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        moving_mean_init: Init = "zeros",
        moving_var_init: Init = "ones",
        use_batch_statistics: bool | None = None,
        data_format: str = "NCHW",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.num_features, self.eps = num_features, eps
        self.momentum = within(self, "momentum", momentum, 0, 1)
        self.use_batch_statistics = choice(
            self, "use_batch_statistics", use_batch_statistics, (None, True, False)
        )
        moving = {"moving_mean": moving_mean_init, "moving_variance": moving_var_init}
        self._make(num_features, dtype, False, **moving)
        self._make(num_features, dtype, affine, gamma=gamma_init, beta=beta_init)
        self.bn_train = P.BatchNorm(True, eps, 1 - momentum, data_format)
        self.bn_infer = P.BatchNorm(False, eps, data_format=data_format)

    def _uses_batch(self) -> bool:
        return self.training if self.use_batch_statistics is None else self.use_batch_statistics

    def construct(self, x: torch.Tensor) -> Any:
        return self._apply_to(self.bn_train if self._uses_batch() else self.bn_infer, x)

    def extend_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(BatchNorm2d):
    """Like BatchNorm2d, for inputs of shape (N, C) or (N, C, L)."""

    _ranks = (2, 3)


class BatchNorm3d(Cell):
    """Like BatchNorm2d, for inputs of shape (N, C, D, H, W).

    As in MindSpore, its parameters are those of the child `bn2d`, which sees all five dimensions.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        moving_mean_init: Init = "zeros",
        moving_var_init: Init = "ones",
        use_batch_statistics: bool | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        inits = gamma_init, beta_init, moving_mean_init, moving_var_init
        self.bn2d = BatchNorm2d(
            num_features, eps, momentum, affine, *inits, use_batch_statistics, dtype=dtype
        )
        self.bn2d._ranks = (5,)

    def construct(self, x: torch.Tensor) -> Any:
        shape_of(self, x, 5)
        return self.bn2d(x)


class SyncBatchNorm(BatchNorm2d):
    """Batch normalisation over the batches of all ranks, or of each list in `process_groups`.

    It is for programs in the local view, such as those in `data_parallel` mode.
    """

    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        moving_mean_init: Init = "zeros",
        moving_var_init: Init = "ones",
        use_batch_statistics: bool | None = None,
        process_groups: list[list[int]] | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        inits = gamma_init, beta_init, moving_mean_init, moving_var_init
        super().__init__(
            num_features, eps, momentum, affine, *inits, use_batch_statistics, dtype=dtype
        )
        self.process_groups, self._gather = process_groups, self._gatherer(process_groups)

    def _gatherer(self, groups: list[list[int]] | None) -> Any:
        if groups is None:
            return P.AllGather()
        ranks, size = [r for group in groups for r in group], communication.get_group_size()
        if len(set(ranks)) < len(ranks) or not all(0 <= r < size for r in ranks):
            raise ValueError(f"{at(self)}: {groups} must list ranks below {size}, each only once.")
        own = next((sorted(group) for group in groups if current().index in group), [])
        if len(own) < 2:
            return None
        name = f"batch norm of {own}"
        if name not in current().mesh.groups:
            communication.create_group(name, own)
        return P.AllGather(name)

    def construct(self, x: torch.Tensor) -> Any:
        rank = current()
        if rank.config.global_view and self.process_groups is not None:
            raise ValueError(
                f"{at(self)}: in {rank.config.mode} mode there is one batch, so process_groups has "
                "no meaning. Use data_parallel mode."
            )
        if rank.config.global_view or rank.world == 1 or not (self._gather and self._uses_batch()):
            return super().construct(x)
        shape_of(self, x, *self._ranks)
        y, *new, count = synchronised(self._gather, x, self.gamma, self.beta, self.eps)
        _track((self.moving_mean, self.moving_variance), new, count, 1 - self.momentum)
        return y


class InstanceNorm2d(_ByChannel):
    """Normalises each channel of each image, for inputs of shape (N, C, H, W).

    Always uses each sample's own statistics. Its primitive is `instance_bn`.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self._make(num_features, dtype, False, moving_mean="zeros", moving_variance="ones")
        self._make(num_features, dtype, affine, gamma=gamma_init, beta=beta_init)
        self.instance_bn = P.InstanceNorm(eps, momentum)

    def construct(self, x: torch.Tensor) -> Any:
        return self._apply_to(self.instance_bn, x)


class InstanceNorm1d(InstanceNorm2d):
    """Like InstanceNorm2d, for inputs of shape (N, C, L)."""

    _ranks = (3,)


class InstanceNorm3d(InstanceNorm2d):
    """Like InstanceNorm2d, for inputs of shape (N, C, D, H, W)."""

    _ranks = (5,)


class GroupNorm(_ByChannel):
    """Normalises each sample over groups of channels. Its primitive is `group_norm`."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        gamma_init: Init = "ones",
        beta_init: Init = "zeros",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_positive(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(f"{at(self)}: {num_channels} channels make no {num_groups} groups.")
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self._make(num_channels, dtype, affine, gamma=gamma_init, beta=beta_init)
        self.group_norm = P.GroupNorm()

    def construct(self, x: torch.Tensor) -> Any:
        gamma, beta = self.gamma.astype(x.dtype), self.beta.astype(x.dtype)
        return self.group_norm(x, self.num_groups, gamma, beta, self.eps)
