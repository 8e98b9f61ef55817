"""Layer and batch normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..._runtime.dispatch import dispatch
from ..._runtime.errors import ShapeError, user_line
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ..cell import Cell
from .basic import check_positive

__all__ = ["BatchNorm1d", "BatchNorm2d", "LayerNorm"]


class LayerNorm(Cell):
    """Normalises from `begin_norm_axis` on. Those axes are gathered if they are cut."""

    def __init__(
        self,
        normalized_shape: Sequence[int],
        begin_norm_axis: int = -1,
        begin_params_axis: int = -1,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        epsilon: float = 1e-7,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.normalized_shape, self.epsilon = normalized_shape, epsilon
        self.begin_norm_axis, self.begin_params_axis = begin_norm_axis, begin_params_axis
        self.gamma = Parameter(initializer(gamma_init, normalized_shape, dtype), "gamma")
        self.beta = Parameter(initializer(beta_init, normalized_shape, dtype), "beta")

    def construct(self, x: Any) -> Any:
        shape, gamma, beta = tuple(x.shape[self.begin_norm_axis :]), self.gamma, self.beta
        if shape == gamma.shape:
            return dispatch(F.layer_norm, (x, shape, gamma, beta, self.epsilon))
        return dispatch(F.layer_norm, (x, shape, None, None, self.epsilon)) * gamma + beta


class BatchNorm2d(Cell):
    """`momentum` is the weight of the old statistics. A cut input is gathered."""

    _ranks: tuple[int, ...] = (4,)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.9,
        affine: bool = True,
        gamma_init: Any = "ones",
        beta_init: Any = "zeros",
        moving_mean_init: Any = "zeros",
        moving_var_init: Any = "ones",
        use_batch_statistics: bool | None = None,
        data_format: str = "NCHW",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        check_positive(self, num_features=num_features)
        if data_format != "NCHW":
            raise ValueError(f"{type(self).__name__} at {user_line()} supports only NCHW.")
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.use_batch_statistics = use_batch_statistics

        def vector(init: Any, name: str, trained: bool) -> Parameter:
            return Parameter(initializer(init, num_features, dtype), name, trained)

        self.moving_mean = vector(moving_mean_init, "mean", False)
        self.moving_variance = vector(moving_var_init, "variance", False)
        self.gamma, self.beta = (
            vector(gamma_init, "gamma", affine),
            vector(beta_init, "beta", affine),
        )

    def construct(self, x: Any) -> Any:
        if len(x.shape) not in self._ranks:
            raise ShapeError(f"{type(self).__name__} at {user_line()} cannot take shape {x.shape}.")
        training = self.training if self.use_batch_statistics is None else self.use_batch_statistics
        statistics, wide = (self.moving_mean, self.moving_variance), self.moving_mean.dtype
        weights = self.gamma.astype(wide), self.beta.astype(wide)
        args = (x.to(wide), *statistics, *weights, training, 1 - self.momentum, self.eps)
        return dispatch(F.batch_norm, args).to(x.dtype)


class BatchNorm1d(BatchNorm2d):
    _ranks = (2, 3)
