"""Convolution layers. By default they pad to keep the size, and have no bias."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from ... import ops
from ..._rules.shape.padding import padded_with
from ...common.initializer import HeUniform, Uniform, initializer
from ...common.parameter import Parameter
from ...ops import operations as P
from ...ops._arguments import at, ints, shape_of
from ...ops.operations.conv_ops import _output_padding
from .._types import Init, Sizes
from ..cell import Cell
from .basic import check_positive

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Conv1d", "Conv1dTranspose", "Conv2d", "Conv2dTranspose", "Conv3d", "Conv3dTranspose"]


class _Conv(Cell):
    _transposed = False

    def _build(
        self, conv: Any, channels: tuple[int, int], has_bias: bool, inits: Any, dtype: torch.dtype
    ) -> Any:
        """Make the parameters for this primitive, and return it."""
        self.in_channels, self.out_channels = channels
        check_positive(self, in_channels=self.in_channels, out_channels=self.out_channels)
        self.kernel_size, self.stride, self.dilation = conv.kernel_size, conv.stride, conv.dilation
        self.pad_mode, self.padding, self.group = conv.pad_mode, conv.pad, conv.group
        self.has_bias, self.data_format = has_bias, conv.data_format
        if any(count % self.group for count in channels):
            raise ValueError(f"{at(self)}: {channels} channels do not make {self.group} groups.")
        rows, columns = channels if self._transposed else channels[::-1]
        shape = [columns // self.group, *self.kernel_size]
        shape = [rows, *shape[1:], shape[0]] if self.data_format == "NHWC" else [rows, *shape]
        weight_init = HeUniform(math.sqrt(5)) if inits[0] is None else inits[0]
        if isinstance(weight_init, torch.Tensor) and weight_init.ndim == 3:
            weight_init = weight_init[:, :, None]
        self.weight = Parameter(initializer(weight_init, shape, dtype), "weight")
        self.bias: Any = None
        if has_bias:
            bias_init = Uniform(math.prod(shape[1:]) ** -0.5) if inits[1] is None else inits[1]
            self.bias = Parameter(initializer(bias_init, (self.out_channels,), dtype), "bias")
        self.bias_add = P.BiasAdd(self.data_format)
        return conv

    def _biased(self, x: Any) -> Any:
        return self.bias_add(x, self.bias) if self.has_bias else x

    def _row(self, kernel_size: Any, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
        """The options of a 1D convolution, as those of a 2D one on an image with one row."""
        sizes = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        row = {name: (1, *ints(self, name, value, 1)) for name, value in sizes.items()}
        return {**row, "padding": (0, 0, *ints(self, "padding", padding, 1, 0) * 2)}

    def _as_row(self, x: Any) -> Any:
        shape_of(self, x, 3)
        return ops.expand_dims(x, 2)

    def extend_repr(self) -> str:
        names = "kernel_size", "stride", "pad_mode", "padding", "dilation", "group", "has_bias"
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}"


class Conv2d(_Conv):
    """A 2D convolution. Unlike torch's, it has "same" padding and no bias by default.

    Give strategies to its primitives `conv2d` and `bias_add`.
    """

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
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        data_format: str = "NCHW",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        options = pad_mode, padding, stride, dilation, group, data_format
        conv, inits = P.Conv2D(out_channels, kernel_size, 1, *options), (weight_init, bias_init)
        self.conv2d = self._build(conv, (in_channels, out_channels), has_bias, inits, dtype)

    def construct(self, x: torch.Tensor) -> Any:
        return self._biased(self.conv2d(x, self.weight))


class Conv1d(Conv2d):
    """A 1D convolution, with "same" padding and no bias by default.

    Its weight and its primitives see the input as an image with one row.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        pad_mode: str = "same",
        padding: int = 0,
        dilation: int = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        sizes = self._row(kernel_size, stride, padding, dilation)
        sizes.update(pad_mode=pad_mode, group=group, has_bias=has_bias, dtype=dtype)
        super().__init__(
            in_channels, out_channels, weight_init=weight_init, bias_init=bias_init, **sizes
        )

    def construct(self, x: torch.Tensor) -> Any:
        return ops.squeeze(super().construct(self._as_row(x)), 2)


class Conv3d(_Conv):
    """A 3D convolution, with "same" padding and no bias by default.

    Give strategies to its primitives `conv3d` and `bias_add`.
    """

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
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        data_format: str = "NCDHW",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        options = pad_mode, padding, stride, dilation, group, data_format
        conv, inits = P.Conv3D(out_channels, kernel_size, 1, *options), (weight_init, bias_init)
        self.conv3d = self._build(conv, (in_channels, out_channels), has_bias, inits, dtype)

    def construct(self, x: torch.Tensor) -> Any:
        return self._biased(self.conv3d(x, self.weight))


class Conv2dTranspose(_Conv):
    """A transposed 2D convolution, with "same" padding and no bias by default.

    Its primitive is `conv2d_transpose`. As in MindSpore, `output_padding` appends zeros.
    """

    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        pad_mode: str = "same",
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        options = pad_mode, padding, None, 1, stride, dilation, group
        conv = P.Conv2DTranspose(in_channels, kernel_size, *options)
        channels, inits = (in_channels, out_channels), (weight_init, bias_init)
        self.conv2d_transpose = self._build(conv, channels, has_bias, inits, dtype)
        self.output_padding = _output_padding(conv, output_padding)

    def shard(self, strategy: Any) -> Self:  # type: ignore[override, unused-ignore]
        """Give `conv2d_transpose` this strategy."""
        self.conv2d_transpose.shard(strategy)
        return self

    def construct(self, x: torch.Tensor) -> Any:
        batch, _, *lengths = shape_of(self, x, 4)
        sizes = self.conv2d_transpose._spread_sizes(lengths)
        out = self.conv2d_transpose(x, self.weight, (batch, self.out_channels, *sizes))
        out, extras = self._biased(out), (0, 0, *self.output_padding)
        return padded_with(out, tuple((0, n) for n in extras), "constant") if any(extras) else out


class Conv1dTranspose(Conv2dTranspose):
    """A transposed 1D convolution, with "same" padding and no bias by default.

    Its weight and its primitives see the input as an image with one row.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        pad_mode: str = "same",
        padding: int = 0,
        dilation: int = 1,
        group: int = 1,
        has_bias: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        sizes = self._row(kernel_size, stride, padding, dilation)
        sizes.update(pad_mode=pad_mode, group=group, has_bias=has_bias, dtype=dtype)
        super().__init__(
            in_channels, out_channels, weight_init=weight_init, bias_init=bias_init, **sizes
        )

    def construct(self, x: torch.Tensor) -> Any:
        return ops.squeeze(super().construct(self._as_row(x)), 2)


class Conv3dTranspose(_Conv):
    """A transposed 3D convolution, with "same" padding and no bias by default.

    Give strategies to its primitives `conv3d_transpose` and `bias_add`.
    """

    _transposed = True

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
        output_padding: Sizes = 0,
        has_bias: bool = False,
        weight_init: Init | None = None,
        bias_init: Init | None = None,
        data_format: str = "NCDHW",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        channels, inits = (in_channels, out_channels), (weight_init, bias_init)
        options = pad_mode, padding, stride, dilation, group, output_padding, data_format
        conv = P.Conv3DTranspose(in_channels, out_channels, kernel_size, 1, *options)
        self.conv3d_transpose = self._build(conv, channels, has_bias, inits, dtype)

    def construct(self, x: torch.Tensor) -> Any:
        return self._biased(self.conv3d_transpose(x, self.weight))
