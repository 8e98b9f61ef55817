"""Convolution, pooling, resizing and padding as functions."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F

from ..._rules.convolution import convolution
from ..._rules.image_pooling import avg_pool
from ..._rules.layers import bias_add
from ..._rules.padding import padded_with, pairs_from_the_end
from ..._rules.resampling import resize
from ..._rules.windows import both_sides, each, windows_for
from ..._runtime.dispatch import dispatch
from .. import operations as P
from .._arguments import at, choice, ints, listed, shape_of
from ..operations._table import defined_in
from ._table import functional
from .array_func import permute, reshape


def _pads(name: str, padding: Any, dims: int) -> tuple[int, ...]:
    """Two paddings for each dimension, from as many, from one for each, or from one for all."""
    if isinstance(padding, (tuple, list)) and len(padding) == 2 * dims:
        return ints(name, "padding", padding, 2 * dims, 0)
    return both_sides(ints(name, "padding", padding, dims, 0))


def _convolution(dims: int) -> Callable[..., Any]:
    name = f"conv{dims}d"

    def conv(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        pad_mode: str = "valid",
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        lengths, kernel = (shape_of(name, t, dims + 2)[2:] for t in (input, weight))
        pad_mode = choice(name, "pad_mode", pad_mode, ("valid", "same", "pad"))
        pads = _pads(name, padding, dims)
        if any(pads) and pad_mode != "pad":
            raise ValueError(f"{at(name)}: a padding of {padding} needs pad_mode='pad'.")
        steps = ints(name, "stride", stride, dims), ints(name, "dilation", dilation, dims)
        windows = windows_for(lengths, kernel, *steps, "same" if pad_mode == "same" else pads)
        out = dispatch(convolution, (input, weight, windows, groups))
        return out if bias is None else dispatch(bias_add, (out, bias))

    return conv


def _average(dims: int) -> Callable[..., Any]:
    name = f"avg_pool{dims}d"

    def pool(
        input_x: Any,
        kernel_size: Any = 1,
        stride: Any = 1,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int = 0,
    ) -> Any:
        lengths, pads = shape_of(name, input_x, dims + 2)[2:], _pads(name, padding, dims)
        sizes = ints(name, "kernel_size", kernel_size, dims), ints(name, "stride", stride, dims)
        windows = windows_for(lengths, *sizes, (1,) * dims, pads, ceil_mode)
        (divisor,) = ints(name, "divisor_override", divisor_override or 0, 1, 0)
        counted = pads if count_include_pad else (0, 0) * dims
        return dispatch(avg_pool, (input_x, windows, divisor or counted, False))

    return pool


def _adaptive_average(func: Any) -> Callable[..., Any]:
    return lambda input, output_size: dispatch(func, (input, output_size))


def _adaptive_max(func: Any) -> Callable[..., Any]:
    def pool(input: Any, output_size: Any, return_indices: bool = False) -> Any:
        return dispatch(func, (input, output_size), {"return_indices": return_indices})

    return pool


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_average, (1, 2, 3))
adaptive_avg_pool1d = _adaptive_average(F.adaptive_avg_pool1d)
adaptive_avg_pool2d = _adaptive_average(F.adaptive_avg_pool2d)
adaptive_avg_pool3d = _adaptive_average(F.adaptive_avg_pool3d)
adaptive_max_pool1d = _adaptive_max(F.adaptive_max_pool1d)
adaptive_max_pool2d = _adaptive_max(F.adaptive_max_pool2d)
adaptive_max_pool3d = _adaptive_max(F.adaptive_max_pool3d)


def max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    return_indices: bool = False,
    ceil_mode: bool = False,
) -> Any:
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return dispatch(F.max_pool2d, (x, kernel_size, stride, padding, dilation), options)


def max_pool3d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices}
    return dispatch(F.max_pool3d, (x, kernel_size, stride, padding, dilation), options)


def _power_pool(dims: int) -> Callable[..., Any]:
    def pool(
        x: Any, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> Any:
        if not norm_type:
            raise ValueError(f"{at(f'lp_pool{dims}d')} needs a norm_type other than 0.")
        powers = dispatch(torch.pow, (x, norm_type))
        average = F.avg_pool1d if dims == 1 else F.avg_pool2d
        means = dispatch(average, (powers, kernel_size, stride or kernel_size, 0, ceil_mode))
        return (means * prod(each(kernel_size, dims))) ** (1 / norm_type)

    return pool


lp_pool1d, lp_pool2d = map(_power_pool, (1, 2))


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Any:
    if mode == "bicubic" and not align_corners and (size is None) != (scale_factor is None):
        lengths = shape_of("interpolate", input, 4)[2:]
        if size is None:
            size = [int(n * scale) for n, scale in zip(lengths, each(scale_factor, 2))]
        size = ints("interpolate", "size", listed(size), 2)
        return dispatch(resize, (input, size, "keys", "edges"))  # MindSpore's kernel, not torch's
    options = scale_factor, mode, align_corners, recompute_scale_factor
    return dispatch(F.interpolate, (input, listed(size), *options))


upsample = interpolate


def pad(input_x: Any, padding: Any, mode: str = "constant", value: Any = None) -> Any:
    """`padding` has two numbers for each dimension, from the last one on. A negative one crops."""
    padding = listed(padding)
    mode = choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"))
    if len(padding) % 2:
        raise ValueError(f"{at('pad')} needs two paddings for each dimension, not {padding}.")
    if mode != "constant" and value is not None:
        raise ValueError(f"{at('pad')} takes a value only in constant mode.")
    return padded_with(input_x, pairs_from_the_end(padding, input_x.ndim), mode, listed(value) or 0)


def crop_and_resize(
    image: Any,
    boxes: Any,
    box_indices: Any,
    crop_size: Any,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Any:
    return P.CropAndResize(method, extrapolation_value)(image, boxes, box_indices, crop_size)


def iou(anchor_boxes: Any, gt_boxes: Any, mode: str = "iou") -> Any:
    return P.IOU(mode)(anchor_boxes, gt_boxes)


def bounding_box_encode(
    anchor_box: Any, groundtruth_box: Any, means: Any = (0.0,) * 4, stds: Any = (1.0,) * 4
) -> Any:
    return P.BoundingBoxEncode(means, stds)(anchor_box, groundtruth_box)


check_valid = functional(P.CheckValid, "bboxes img_metas")


def pixel_shuffle(input: Any, upscale_factor: int) -> Any:
    """Moves blocks of channels into space."""
    *batch, channels, height, width = input.shape
    (n,), c = ints("pixel_shuffle", "upscale_factor", upscale_factor, 1), len(batch)
    blocks = reshape(input, (*batch, channels // n**2, n, n, height, width))
    blocks = permute(blocks, (*range(c + 1), c + 3, c + 1, c + 4, c + 2))
    return reshape(blocks, (*batch, channels // n**2, height * n, width * n))


def pixel_unshuffle(input: Any, downscale_factor: int) -> Any:
    *batch, channels, height, width = input.shape
    (n,), c = ints("pixel_unshuffle", "downscale_factor", downscale_factor, 1), len(batch)
    blocks = reshape(input, (*batch, channels, height // n, n, width // n, n))
    blocks = permute(blocks, (*range(c + 1), c + 2, c + 4, c + 1, c + 3))
    return reshape(blocks, (*batch, channels * n**2, height // n, width // n))


__all__ = defined_in(globals())
