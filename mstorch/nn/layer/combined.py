"""A linear layer with its batch norm and its activation."""

from __future__ import annotations

from typing import Any

import torch

from .._types import Init, Network, Sizes
from ..cell import Cell
from .activation import LeakyReLU, get_activation
from .basic import Dense
from .conv import Conv2d
from .normalization import BatchNorm1d, BatchNorm2d

__all__ = ["Conv2dBnAct", "DenseBnAct"]


class _ThenBnAct(Cell):
    def _follow(self, norm: Cell | None, activation: str | Network | None, alpha: float) -> None:
        self.has_bn, self.has_act = norm is not None, activation is not None
        if norm is not None:
            self.batchnorm = norm
        if isinstance(activation, str):
            activation = (
                LeakyReLU(alpha) if activation == "leakyrelu" else get_activation(activation)
            )
        self.activation: Any = activation

    def _rest(self, x: torch.Tensor) -> Any:
        x = self.batchnorm(x) if self.has_bn else x
        return self.activation(x) if self.has_act else x


class Conv2dBnAct(_ThenBnAct):
    """`activation(batchnorm(conv(x)))`. `after_fake` is for quantisation, and has no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        pad_mode: str = "same",
        padding: Sizes = 0,
        dilation: Sizes = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Init = "normal",
        bias_init: Init = "zeros",
        has_bn: bool = False,
        momentum: float = 0.997,
        eps: float = 1e-5,
        activation: str | Network | None = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        window = kernel_size, stride, pad_mode, padding, dilation
        self.conv = Conv2d(
            in_channels, out_channels, *window, group, has_bias, weight_init, bias_init
        )
        self._follow(
            BatchNorm2d(out_channels, eps, momentum) if has_bn else None, activation, alpha
        )

    def construct(self, x: torch.Tensor) -> Any:
        return self._rest(self.conv(x))


class DenseBnAct(_ThenBnAct):
    """`activation(batchnorm(dense(x)))`. `after_fake` is for quantisation, and has no effect."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        weight_init: Init = "normal",
        bias_init: Init = "zeros",
        has_bias: bool = True,
        has_bn: bool = False,
        momentum: float = 0.9,
        eps: float = 1e-5,
        activation: str | Network | None = None,
        alpha: float = 0.2,
        after_fake: bool = True,
    ) -> None:
        super().__init__()
        self.dense = Dense(in_channels, out_channels, weight_init, bias_init, has_bias)
        self._follow(
            BatchNorm1d(out_channels, eps, momentum) if has_bn else None, activation, alpha
        )

    def construct(self, x: torch.Tensor) -> Any:
        return self._rest(self.dense(x))
