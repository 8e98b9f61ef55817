"""Convolution, pooling, resizing and padding as functions."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.pointwise.layers import bias_add
from ..._rules.shape.padding import padded_with, pairs_from_the_end
from ..._rules.spatial.convolution import convolution
from ..._rules.spatial.pooling import avg_pool
from ..._rules.spatial.resampling import resize
from ..._rules.spatial.windows import both_sides, each, windows_for
from ..._runtime.base import ShapeError
from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._arguments import at, choice, ints, listed, shape_of
from .._types import Ints, Result, Scalar, Sizes
from .array_func import permute, reshape

_check_valid = P.CheckValid()


def _pads(name: str, padding: Any, dims: int) -> tuple[int, ...]:
    """Two paddings for each dimension, from as many, from one for each, or from one for all."""
    if isinstance(padding, (tuple, list)) and len(padding) == 2 * dims:
        return ints(name, "padding", padding, 2 * dims, 0)
    return both_sides(ints(name, "padding", padding, dims, 0))


def _convolution(
    dims: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    pad_mode: str,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Any:
    name = f"conv{dims}d"
    lengths, kernel = (shape_of(name, t, dims + 2)[2:] for t in (input, weight))
    pad_mode = choice(name, "pad_mode", pad_mode, ("valid", "same", "pad"))
    pads = _pads(name, padding, dims)
    if any(pads) and pad_mode != "pad":
        raise ValueError(f"{at(name)}: a padding of {padding} needs pad_mode='pad'.")
    steps = ints(name, "stride", stride, dims), ints(name, "dilation", dilation, dims)
    windows = windows_for(lengths, kernel, *steps, "same" if pad_mode == "same" else pads)
    out = dispatch(convolution, (input, weight, windows, groups))
    return out if bias is None else dispatch(bias_add, (out, bias))


def conv1d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = 1,
    pad_mode: str = "valid",
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Result:
    """1-D convolution with channels first. A nonzero `padding` needs `pad_mode="pad"`."""
    return _convolution(1, input, weight, bias, stride, pad_mode, padding, dilation, groups)


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = 1,
    pad_mode: str = "valid",
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Result:
    """2-D convolution with channels first. A nonzero `padding` needs `pad_mode="pad"`."""
    return _convolution(2, input, weight, bias, stride, pad_mode, padding, dilation, groups)


def conv3d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: Ints = 1,
    pad_mode: str = "valid",
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Result:
    """3-D convolution with channels first. A nonzero `padding` needs `pad_mode="pad"`."""
    return _convolution(3, input, weight, bias, stride, pad_mode, padding, dilation, groups)


def _average(
    dims: int,
    input_x: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int,
) -> Any:
    name = f"avg_pool{dims}d"
    lengths, pads = shape_of(name, input_x, dims + 2)[2:], _pads(name, padding, dims)
    sizes = ints(name, "kernel_size", kernel_size, dims), ints(name, "stride", stride, dims)
    windows = windows_for(lengths, *sizes, (1,) * dims, pads, ceil_mode)
    (divisor,) = ints(name, "divisor_override", divisor_override or 0, 1, 0)
    counted = pads if count_include_pad else (0, 0) * dims
    return dispatch(avg_pool, (input_x, windows, divisor or counted, False))


def avg_pool1d(
    input_x: torch.Tensor,
    kernel_size: Ints = 1,
    stride: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Result:
    """The mean of each 1-D window. Unlike in torch, `stride` is 1 by default."""
    return _average(
        1, input_x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool2d(
    input_x: torch.Tensor,
    kernel_size: Ints = 1,
    stride: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Result:
    """The mean of each 2-D window. Unlike in torch, `stride` is 1 by default."""
    return _average(
        2, input_x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input_x: torch.Tensor,
    kernel_size: Ints = 1,
    stride: Ints = 1,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Result:
    """The mean of each 3-D window. Unlike in torch, `stride` is 1 by default."""
    return _average(
        3, input_x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_avg_pool1d(input: torch.Tensor, output_size: int | Sequence[int | None]) -> Result:
    """1-D average pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_avg_pool1d, (input, output_size))


def adaptive_avg_pool2d(input: torch.Tensor, output_size: int | Sequence[int | None]) -> Result:
    """2-D average pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_avg_pool2d, (input, output_size))


def adaptive_avg_pool3d(input: torch.Tensor, output_size: int | Sequence[int | None]) -> Result:
    """3-D average pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_avg_pool3d, (input, output_size))


def adaptive_max_pool1d(
    input: torch.Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """1-D max pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_max_pool1d, (input, output_size), {"return_indices": return_indices})


def adaptive_max_pool2d(
    input: torch.Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """2-D max pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_max_pool2d, (input, output_size), {"return_indices": return_indices})


def adaptive_max_pool3d(
    input: torch.Tensor, output_size: int | Sequence[int | None], return_indices: bool = False
) -> Any:
    """3-D max pooling with windows that are chosen to give `output_size`."""
    return dispatch(F.adaptive_max_pool3d, (input, output_size), {"return_indices": return_indices})


def max_pool2d(
    x: torch.Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    """The maximum of each 2-D window, and with `return_indices` also its index."""
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return dispatch(F.max_pool2d, (x, kernel_size, stride, padding, dilation), options)


def max_pool3d(
    x: torch.Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each 3-D window, and with `return_indices` also its index."""
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return dispatch(F.max_pool3d, (x, kernel_size, stride, padding, dilation), options)


def _power_pool(
    dims: int, x: Any, norm_type: float, kernel_size: Any, stride: Any, ceil_mode: bool
) -> Any:
    if not norm_type:
        raise ValueError(f"{at(f'lp_pool{dims}d')} needs a norm_type other than 0.")
    powers = dispatch(torch.pow, (x, norm_type))
    average = F.avg_pool1d if dims == 1 else F.avg_pool2d
    means = dispatch(average, (powers, kernel_size, stride or kernel_size, 0, ceil_mode))
    return (means * prod(each(kernel_size, dims))) ** (1 / norm_type)


def lp_pool1d(
    x: torch.Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Result:
    """The `norm_type`-th root of the sum of that power over each 1-D window."""
    return _power_pool(1, x, norm_type, kernel_size, stride, ceil_mode)


def lp_pool2d(
    x: torch.Tensor,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Result:
    """The `norm_type`-th root of the sum of that power over each 2-D window."""
    return _power_pool(2, x, norm_type, kernel_size, stride, ceil_mode)


def interpolate(
    input: torch.Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Result:
    """Resizes the spatial dimensions to `size`, or by `scale_factor`."""
    if mode == "bicubic" and not align_corners and (size is None) != (scale_factor is None):
        lengths = shape_of("interpolate", input, 4)[2:]
        if size is None:
            size = [int(n * scale) for n, scale in zip(lengths, each(scale_factor, 2))]
        size = ints("interpolate", "size", listed(size), 2)
        return dispatch(resize, (input, size, "keys", "edges"))  # MindSpore's kernel, not torch's
    options = scale_factor, mode, align_corners, recompute_scale_factor
    return dispatch(F.interpolate, (input, listed(size), *options))


upsample = interpolate


def pad(
    input_x: torch.Tensor, padding: Sizes, mode: str = "constant", value: Scalar | None = None
) -> Result:
    """Pads with two numbers for each dimension, from the last one on. A negative number crops."""
    padding = listed(padding)
    mode = choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(padding) % 2:
        raise ValueError(f"{at('pad')} needs two paddings for each dimension, not {padding}.")
    if mode != "constant" and value is not None:
        raise ValueError(f"{at('pad')} takes a value only in constant mode.")
    return padded_with(input_x, pairs_from_the_end(padding, input_x.ndim), mode, listed(value) or 0)


def crop_and_resize(
    image: torch.Tensor,
    boxes: torch.Tensor,
    box_indices: torch.Tensor,
    crop_size: Sizes,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Result:
    """Crops images with channels last. A box is y1, x1, y2, x2, as fractions of the image."""
    return P.CropAndResize(method, extrapolation_value)(image, boxes, box_indices, crop_size)


def iou(anchor_boxes: torch.Tensor, gt_boxes: torch.Tensor, mode: str = "iou") -> Result:
    """The overlap of boxes, with a row for each of `gt_boxes`. A box includes both end pixels."""
    return P.IOU(mode)(anchor_boxes, gt_boxes)


def bounding_box_encode(
    anchor_box: torch.Tensor,
    groundtruth_box: torch.Tensor,
    means: Sequence[float] = (0.0,) * 4,
    stds: Sequence[float] = (1.0,) * 4,
) -> Result:
    """The normalised offsets and log scales that take anchors to ground-truth boxes."""
    return P.BoundingBoxEncode(means, stds)(anchor_box, groundtruth_box)


def check_valid(bboxes: torch.Tensor, img_metas: torch.Tensor) -> Result:
    """Whether each box lies in an image whose height, width and scale are `img_metas`."""
    return _check_valid(bboxes, img_metas)


def pixel_shuffle(input: torch.Tensor, upscale_factor: int) -> Result:
    """Rearranges blocks of channels into height and width."""
    *batch, channels, height, width = input.shape
    (n,), c = ints("pixel_shuffle", "upscale_factor", upscale_factor, 1), len(batch)
    blocks = reshape(input, (*batch, channels // n**2, n, n, height, width))
    blocks = permute(blocks, (*range(c + 1), c + 3, c + 1, c + 4, c + 2))
    return reshape(blocks, (*batch, channels // n**2, height * n, width * n))


def pixel_unshuffle(input: torch.Tensor, downscale_factor: int) -> Result:
    """Rearranges blocks of height and width into channels."""
    *batch, channels, height, width = input.shape
    (n,), c = ints("pixel_unshuffle", "downscale_factor", downscale_factor, 1), len(batch)
    blocks = reshape(input, (*batch, channels, height // n, n, width // n, n))
    blocks = permute(blocks, (*range(c + 1), c + 2, c + 4, c + 1, c + 3))
    return reshape(blocks, (*batch, channels * n**2, height // n, width // n))


def grid_sample(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Result:
    """Samples pictures or volumes at the points of a grid, whose coordinates run from -1 to 1."""
    return P.GridSampler2D(mode, padding_mode, align_corners)(input, grid)


def bounding_box_decode(
    anchor_box: torch.Tensor,
    deltas: torch.Tensor,
    max_shape: Sequence[int],
    means: Sequence[float] = (0.0,) * 4,
    stds: Sequence[float] = (1.0,) * 4,
    wh_ratio_clip: float = 0.016,
) -> Result:
    """The boxes to which offsets and log scales take anchors, kept within an image."""
    return P.BoundingBoxDecode(max_shape, means, stds, wh_ratio_clip)(anchor_box, deltas)


def deformable_conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[int],
    bias: torch.Tensor | None = None,
    dilations: Sequence[int] = (1, 1, 1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
    modulated: bool = True,
) -> Result:
    """A convolution whose taps are moved and weighted.

    The channels of `offsets` are the taps' shifts in x, then those in y, and then their weights.
    """
    name, taps = "deformable_conv2d", prod(kernel_size)
    choice(name, "modulated", modulated, [True])
    n, channels, *lengths = shape_of(name, x, 4)
    axes = zip(lengths, kernel_size, strides[2:], dilations[2:], padding[::2], padding[1::2])
    places = []
    for length, width, stride, dilation, before, after in axes:
        starts = torch.arange(
            -before, length + after - (width - 1) * dilation, stride, device=x.device
        )
        places.append(torch.arange(width, device=x.device)[:, None] * dilation + starts)
    size = len(places[0][0]), len(places[1][0])
    if tuple(offsets.shape) != (needed := (n, 3 * deformable_groups * taps, *size)):
        raise ShapeError(f"{at(name)} needs offsets of shape {needed}, not {offsets.shape}.")
    across, down, factors = torch.unbind(offsets.reshape(n, 3, -1, *kernel_size, *size), 1)
    moved = across + places[1][:, None], down + places[0][:, None, :, None]
    grid = torch.stack([(2 * t + 1) / length - 1 for t, length in zip(moved, lengths[::-1])], -1)
    planes = x.reshape(n * deformable_groups, -1, *lengths)
    seen = grid_sample(planes, grid.reshape(len(planes), taps, -1, 2))
    seen = (seen * factors.reshape(len(planes), 1, taps, -1)).reshape(n, channels * taps, *size)
    return conv2d(seen, weight.reshape(len(weight), -1, 1, 1), bias, groups=groups)


__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "bounding_box_decode", "bounding_box_encode", "check_valid", "conv1d", "conv2d", "conv3d",
    "crop_and_resize", "deformable_conv2d", "grid_sample", "interpolate", "iou", "lp_pool1d",
    "lp_pool2d", "max_pool2d", "max_pool3d", "pad", "pixel_shuffle", "pixel_unshuffle", "upsample",
]  # fmt: skip
