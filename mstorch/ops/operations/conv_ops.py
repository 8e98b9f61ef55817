"""Convolution and pooling. Any dimension may be sharded, except those of a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ..._rules.spatial.convolution import convolution, transposed_convolution
from ..._rules.spatial.pooling import avg_pool, max_pool
from ..._rules.spatial.resampling import indexed_adaptive_max, resize
from ..._rules.spatial.windows import Windows, both_sides, channels_first, windows_for
from ..._runtime.base import ShapeError
from .._arguments import at, choice, ints, listed, shape_of
from .._types import Ints, Result, Sizes
from ..primitive import Primitive


class _Sliding(Primitive):
    """An operator whose window slides over `_dims` spatial dimensions."""

    _dims = 2
    _ceil = False

    def _slide(
        self, kernel: Any, stride: Any, dilation: Any, pad_mode: str, pad: Any, data_format: str
    ) -> None:
        formats = ("NCHW", "NHWC") if self._dims == 2 else ("NCDHW",)
        self.data_format = self.format = choice(self, "data_format", data_format, formats)
        self._last, self._skips = self.format == "NHWC", False
        self.kernel_size = self._sizes("kernel_size", kernel)
        self.stride, self.dilation = (
            self._sizes("stride", stride),
            self._sizes("dilation", dilation),
        )
        self.pad_mode = choice(self, "pad_mode", pad_mode, ("valid", "same", "pad"))
        self.pad = ints(self, "pad", pad, 2 * self._dims, 0)
        if any(self.pad) and self.pad_mode != "pad":
            raise ValueError(f"{at(self)}: a padding of {pad} needs pad_mode='pad'.")

    def _sizes(self, name: str, value: Any) -> tuple[int, ...]:
        """The spatial sizes. MindSpore also accepts them with entries for batch and channels."""
        if not isinstance(value, (tuple, list)) or len(value) != self._dims + 2:
            return ints(self, name, value, self._dims)
        sizes = ints(self, name, value, len(value))
        sizes = channels_first(sizes, self._last and sizes[1] > sizes[-1] == 1)
        self._skips |= sizes[:2] != (1, 1)
        return sizes[2:]

    def _lengths(self, x: Any) -> tuple[int, ...]:
        return channels_first(shape_of(self, x, self._dims + 2), self._last)[2:]

    def _windows(self, lengths: tuple[int, ...]) -> Windows:
        if self._skips:
            raise ShapeError(f"{at(self)} can only take steps of 1 along the batch and channels.")
        pads = "same" if self.pad_mode == "same" else self.pad
        return windows_for(lengths, self.kernel_size, self.stride, self.dilation, pads, self._ceil)


class Conv2D(_Sliding):
    """2-D convolution. `pad` is top, bottom, left and right. No group is split between ranks."""

    def __init__(
        self,
        out_channel: int,
        kernel_size: Ints,
        mode: int = 1,
        pad_mode: str = "valid",
        pad: Ints = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        group: int = 1,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        self._slide(kernel_size, stride, dilation, pad_mode, pad, data_format)
        self.mode = choice(self, "mode", mode, [1])
        (self.out_channel,) = ints(self, "out_channel", out_channel, 1)
        (self.group,) = ints(self, "group", group, 1)

    def _convolve(self, func: Any, x: Any, weight: Any, windows: Windows, rows: int) -> Any:
        shape = channels_first(shape_of(self, weight, self._dims + 2), self._last)
        if shape[0] != rows or shape[2:] != self.kernel_size:
            raise ShapeError(
                f"{at(self)} needs a weight with {rows} rows and a kernel of {self.kernel_size}, "
                f"not shape {tuple(weight.shape)}."
            )
        return self._run(func, x, weight, windows, self.group, self._last)

    def _spread_sizes(self, lengths: Any) -> tuple[int, ...]:
        """The sizes to which the transposed convolution takes these lengths."""
        sizes = tuple(length * stride for length, stride in zip(lengths, self.stride))
        if self.pad_mode == "same":
            return sizes
        full = tuple(w.reach(0, n)[1] - w.after for w, n in zip(self._windows(sizes), lengths))
        return full if self.pad_mode == "pad" else tuple(map(max, full, sizes))

    def __call__(self, x: torch.Tensor, weight: torch.Tensor) -> Result:
        windows = self._windows(self._lengths(x))
        return self._convolve(convolution, x, weight, windows, self.out_channel)


class Conv3D(Conv2D):
    """3-D convolution of an NCDHW tensor. `pad` has two numbers for each spatial dimension."""

    _dims = 3

    def __init__(
        self,
        out_channel: int,
        kernel_size: Ints,
        mode: int = 1,
        pad_mode: str = "valid",
        pad: Ints = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        group: int = 1,
        data_format: str = "NCDHW",
    ) -> None:
        options = pad_mode, pad, stride, dilation, group, data_format
        super().__init__(out_channel, kernel_size, mode, *options)


def _ending_at(windows: Windows, lengths: Any, sizes: Any) -> Windows:
    """The windows of a transposed convolution whose result has these sizes."""
    return tuple(
        replace(window, after=window.reach(0, length)[1] - size)
        for window, length, size in zip(windows, lengths, sizes)
    )


class Conv2DBackpropInput(Conv2D):
    """The gradient of the Conv2D with these attributes, for an input of shape `input_size`."""

    def __init__(
        self,
        out_channel: int,
        kernel_size: Ints,
        pad_mode: str = "valid",
        pad: Ints = 0,
        pad_list: Sequence[int] | None = None,
        mode: int = 1,
        stride: Ints = 1,
        dilation: Ints = 1,
        group: int = 1,
        data_format: str = "NCHW",
    ) -> None:
        if pad_list and -1 not in pad_list:
            pad_mode, pad = "pad", pad_list
        options = pad_mode, pad, stride, dilation, group, data_format
        super().__init__(out_channel, kernel_size, mode, *options)

    def __call__(self, dout: torch.Tensor, weight: torch.Tensor, input_size: Sizes) -> Result:  # type: ignore[override]
        size = ints(self, "input_size", listed(input_size), 4, 0)
        batch, channels, *sizes = channels_first(size, self._last)
        lengths, windows = self._lengths(dout), self._windows(tuple(sizes))
        columns = channels_first(shape_of(self, weight, 4), self._last)[1]
        counts = [
            (n + w.before + w.after - w.width) // w.stride + 1 for w, n in zip(windows, sizes)
        ]
        if (batch, channels, *counts) != (dout.shape[0], columns * self.group, *lengths):
            raise ShapeError(
                f"{at(self)}: convolving shape {size} with a weight of shape "
                f"{tuple(weight.shape)} does not give shape {tuple(dout.shape)}."
            )
        windows = _ending_at(windows, lengths, sizes)
        return self._convolve(transposed_convolution, dout, weight, windows, self.out_channel)


class Conv2DTranspose(Conv2DBackpropInput):
    """2-D transposed convolution, the same as Conv2DBackpropInput."""


class Conv3DTranspose(Conv3D):
    """3-D transposed convolution of an NCDHW tensor."""

    def __init__(
        self,
        in_channel: int,
        out_channel: int,
        kernel_size: Ints,
        mode: int = 1,
        pad_mode: str = "valid",
        pad: Ints = 0,
        stride: Ints = 1,
        dilation: Ints = 1,
        group: int = 1,
        output_padding: Ints = 0,
        data_format: str = "NCDHW",
    ) -> None:
        options = pad_mode, pad, stride, dilation, group, data_format
        super().__init__(out_channel, kernel_size, mode, *options)
        (self.in_channel,) = ints(self, "in_channel", in_channel, 1)
        self.output_padding = _output_padding(self, output_padding)

    def __call__(self, dout: torch.Tensor, weight: torch.Tensor) -> Result:
        lengths = self._lengths(dout)
        sizes = self._spread_sizes(lengths)
        ends = map(sum, zip(sizes, self.output_padding))
        windows = _ending_at(self._windows(sizes), lengths, ends)
        return self._convolve(transposed_convolution, dout, weight, windows, self.in_channel)


def _output_padding(conv: Conv2D, value: Any) -> tuple[int, ...]:
    extras = ints(conv, "output_padding", value, conv._dims, 0)
    limits = map(max, conv.stride, conv.dilation) if conv.pad_mode == "pad" else [1] * conv._dims
    if any(extra >= limit for extra, limit in zip(extras, limits)):
        raise ValueError(
            f"{at(conv)}: an output_padding of {value} needs pad_mode='pad', and a larger stride "
            "or dilation."
        )
    return extras


class MaxPool(_Sliding):
    """The maximum of each 2-D window."""

    _index_type: torch.dtype | None = None

    def __init__(
        self,
        kernel_size: Ints = 1,
        strides: Ints = 1,
        pad_mode: str = "valid",
        data_format: str = "NCHW",
    ) -> None:
        super().__init__()
        pad_mode = choice(self, "pad_mode", pad_mode, ("valid", "same"))
        self._slide(kernel_size, strides, 1, pad_mode, 0, data_format)

    def __call__(self, x: torch.Tensor) -> Any:
        indexed = self._index_type is not None
        out = self._run(max_pool, x, self._windows(self._lengths(x)), indexed, self._last)
        return (out[0], out[1].to(self._index_type)) if indexed else out


class MaxPool3D(MaxPool):
    """The maximum of each 3-D window."""

    _dims = 3

    def __init__(
        self,
        kernel_size: Ints = 1,
        strides: Ints = 1,
        pad_mode: str = "VALID",
        pad_list: Ints = 0,
        ceil_mode: bool | None = None,
        data_format: str = "NCDHW",
    ) -> None:
        Primitive.__init__(self)
        if isinstance(pad_list, (tuple, list)) and len(pad_list) == 3:
            pad_list = both_sides(tuple(pad_list))
        self._slide(kernel_size, strides, 1, pad_mode, pad_list, data_format)
        self._ceil = bool(ceil_mode)


class MaxPoolWithArgmax(MaxPool):
    """The maximum of each 2-D window, and its int32 index in the flattened sample."""

    _index_type = torch.int32

    def __init__(
        self,
        kernel_size: Ints = 1,
        strides: Ints = 1,
        pad_mode: str = "valid",
        data_format: str = "NCHW",
    ) -> None:
        choice(self, "data_format", data_format, ["NCHW"])
        super().__init__(kernel_size, strides, pad_mode)

    def __call__(self, x: torch.Tensor) -> tuple[Result, Result]:
        (values, indices), (_, c, h, w) = super().__call__(x), x.shape
        planes = torch.arange(c, dtype=indices.dtype, device=indices.device)
        return values, indices + planes.reshape(c, 1, 1) * (h * w)


class MaxPoolWithArgmaxV2(MaxPool):
    """The maximum of each 2-D window, and its index in the flattened plane."""

    def __init__(
        self,
        kernel_size: Ints,
        strides: Ints | None = None,
        pads: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        argmax_type: torch.dtype = torch.int64,
    ) -> None:
        Primitive.__init__(self)
        pads = both_sides(ints(self, "pads", pads, self._dims, 0))
        data_format = "NCHW" if self._dims == 2 else "NCDHW"
        strides = kernel_size if strides is None else strides
        self._slide(kernel_size, strides, dilation, "pad", pads, data_format)
        self._index_type = choice(self, "argmax_type", argmax_type, (torch.int32, torch.int64))
        self._ceil = bool(ceil_mode)


class MaxPool3DWithArgmax(MaxPoolWithArgmaxV2):
    """The maximum of each 3-D window, and its index in the flattened volume."""

    _dims = 3

    def __init__(
        self,
        ksize: Ints,
        strides: Ints,
        pads: Ints,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        data_format: str = "NCDHW",
        argmax_type: torch.dtype = torch.int64,
    ) -> None:
        choice(self, "data_format", data_format, ["NCDHW"])
        super().__init__(ksize, strides, pads, dilation, ceil_mode, argmax_type)


class AvgPool(MaxPool):
    """The mean of each 2-D window. Padding does not count towards it."""

    _divisor: Any = (0, 0, 0, 0)
    _counts_padding = False

    def __call__(self, x: torch.Tensor) -> Result:
        windows, divisor = self._windows(self._lengths(x)), self._divisor
        if self._counts_padding and not isinstance(divisor, int):
            same = tuple(pad for window in windows for pad in (window.before, window.after))
            divisor = same if self.pad_mode == "same" else self.pad
        return self._run(avg_pool, x, windows, divisor, self._last)


class AvgPool3D(AvgPool):
    """The mean of each 3-D window. By default, padding counts towards it."""

    _dims = 3

    def __init__(
        self,
        kernel_size: Ints = 1,
        strides: Ints = 1,
        pad_mode: str = "valid",
        pad: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int = 0,
        data_format: str = "NCDHW",
    ) -> None:
        Primitive.__init__(self)
        self._slide(kernel_size, strides, 1, pad_mode, pad, data_format)
        self._ceil, self._counts_padding = bool(ceil_mode), count_include_pad
        self._divisor = ints(self, "divisor_override", divisor_override, 1, 0)[0] or (0, 0) * 3


class _Adaptive(Primitive):
    _dims = 2

    def __init__(self, output_size: Any) -> None:
        super().__init__()
        self.output_size = output_size
        self._size((1,) * self._dims)

    def _size(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        size = listed(self.output_size)
        if isinstance(size, (tuple, list)) and len(size) == self._dims:
            size = [length if n is None else n for n, length in zip(size, lengths)]
        return ints(self, "output_size", size, self._dims)

    def _size_for(self, x: Any) -> tuple[int, ...]:
        return self._size(shape_of(self, x, self._dims + 1, self._dims + 2)[-self._dims :])


class AdaptiveAvgPool2D(_Adaptive):
    """Average pooling to a given height and width. None keeps a size."""

    def __call__(self, input_x: torch.Tensor) -> Result:
        return self._run(resize, input_x, self._size_for(input_x), "mean", "")


class AdaptiveAvgPool3D(AdaptiveAvgPool2D):
    """Average pooling to a given depth, height and width. None keeps a size."""

    _dims = 3


class AdaptiveMaxPool2D(_Adaptive):
    """Max pooling to a given size, with indices. Height and width cannot be sharded."""

    def __call__(self, input: torch.Tensor) -> tuple[Result, Result]:
        return self._run(indexed_adaptive_max, input, self._size_for(input))


__all__ = [
    "AdaptiveAvgPool2D", "AdaptiveAvgPool3D", "AdaptiveMaxPool2D", "AvgPool", "AvgPool3D", "Conv2D",
    "Conv2DBackpropInput", "Conv2DTranspose", "Conv3D", "Conv3DTranspose", "MaxPool", "MaxPool3D",
    "MaxPool3DWithArgmax", "MaxPoolWithArgmax", "MaxPoolWithArgmaxV2",
]  # fmt: skip
