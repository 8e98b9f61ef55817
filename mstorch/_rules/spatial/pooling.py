"""The largest or mean value of each window, with any dimension sharded."""

from __future__ import annotations

from collections.abc import Callable
from math import inf, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
    spellings,
)
from ..._sharding.layout import Shape
from ..._sharding.signature import Mismatch, Signature
from .windows import (
    Window,
    Windows,
    both_sides,
    channels_first,
    each,
    hollow,
    image_signature,
    padded,
    windows_for,
    with_halos,
)

_MAX: dict[int, Any] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE: dict[int, Any] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def _signature(x: Operand, windows: Windows, last: bool, results: int = 1) -> Signature:
    dims = len(windows)
    if x.ndim - dims not in ((2,) if last else (1, 2)):
        raise Mismatch(f"The input needs {dims + 2} dimensions.")
    shape = channels_first(x.shape, last)
    return image_signature(shape, list(map(Window.count, windows, shape[-dims:])), last, results)


def _sizes(windows: Windows) -> tuple[list[int], list[int]]:
    return [w.kernel for w in windows], [w.stride for w in windows]


def _largest(
    ctx: LocalContext | None, x: Tensor, windows: Windows, indexed: bool, last: bool
) -> Any:
    x = x.movedim(-1, 1) if last else x
    dims = len(windows)
    lengths, origin = tuple(x.shape[-dims:]), (0,) * dims
    if ctx:
        lengths = tuple(ctx.signature.sizes[f"s{i}"] for i in range(dims))
        x, windows, origin = with_halos(ctx, x, windows)
        if 0 in (shape := ctx.output_shape()):
            out = hollow(shape, x.dtype, x)
            return (out, x.new_empty(shape, dtype=torch.int64)) if indexed else out
    lowest = -inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    x, padding = padded(x, windows, [w.kernel // 2 for w in windows], lowest)
    dilation = [w.dilation for w in windows]
    out = _MAX[dims](x, *_sizes(windows), padding, dilation, return_indices=indexed)
    if not indexed:
        return out.movedim(1, -1) if last else out
    values, local = out
    index = torch.zeros_like(local)
    for i, window in enumerate(windows):
        frame = x.shape[i - dims :]
        at = local // prod(frame[1:]) % frame[0] + origin[i] - window.before + padding[i]
        index = index * lengths[i] + at.clamp(0, lengths[i] - 1)
    return (values.movedim(1, -1), index.movedim(1, -1)) if last else (values, index)


def max_pool(x: Tensor, windows: Windows, indexed: bool, last: bool) -> Any:
    """With `indexed`, also where each value lies in its flattened plane."""
    return _largest(None, x, windows, indexed, last)


def _average(
    ctx: LocalContext | None, x: Tensor, windows: Windows, divisor: int | Shape, last: bool
) -> Tensor:
    x = x.movedim(-1, 1) if last else x
    dims = len(windows)
    lengths, origin = tuple(x.shape[-dims:]), (0,) * dims
    pads = tuple(pad for w in windows for pad in (w.before, w.after))
    if ctx:
        lengths = tuple(ctx.signature.sizes[f"s{i}"] for i in range(dims))
        x, windows, origin = with_halos(ctx, x, windows)
        if 0 in ctx.output_shape():
            return hollow(ctx.output_shape(), x.dtype, x)
    # torch wants a three-dimensional input to be as large as its kernel, before padding.
    x, padding = padded(x, windows, [w.kernel // 2 if dims < 3 else 0 for w in windows])
    out = _AVERAGE[dims](x, *_sizes(windows), padding)
    if isinstance(divisor, int):
        out = out * (prod(w.kernel for w in windows) / divisor)
    elif divisor != pads:
        scale = out.new_ones((), dtype=accumulator(out.dtype))
        for i, w in enumerate(windows):
            starts = torch.arange(out.shape[i - dims], device=x.device) * w.stride
            starts += origin[i] - w.before
            low, high = -divisor[2 * i], lengths[i] + divisor[2 * i + 1]
            counts = (starts + w.kernel).clamp(max=high) - starts.clamp(min=low)
            scale = scale[..., None] * w.kernel / counts.clamp(min=1)
        out = (out * scale).to(out.dtype)
    return out.movedim(1, -1) if last else out


def avg_pool(x: Tensor, windows: Windows, divisor: int | Shape, last: bool) -> Tensor:
    """`divisor` is a number, or how much padding counts on each side of each dimension."""
    return _average(None, x, windows, divisor, last)


_OVERLAPPING, _WIDE = Window(3, 2, 1, 1, 1), Window(4, 1, 1, 2, 3)

declare(
    [max_pool],
    Rule(
        lambda x, windows, indexed, last: _signature(x, windows, last, 1 + indexed),
        [
            example(max_pool, Sample("2 c h w", "ties"), (_OVERLAPPING, _WIDE), True, False),
            example(max_pool, Sample("n w 2"), (Window(2, 3, 2, 1, 1),), False, True),
        ],
        _largest,
        always_local=True,
        strides="format",
    ),
)
declare(
    [avg_pool],
    Rule(
        lambda x, windows, divisor, last: _signature(x, windows, last),
        [example(avg_pool, Sample("2 h w c"), (_OVERLAPPING, _WIDE), (0, 0, 2, 1), True)],
        _average,
        always_local=True,
        strides="format",
    ),
)


def _windows(
    dims: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> Windows | None:
    """The windows of torch's arguments, or None for those that torch refuses."""
    kernel, padding = each(kernel, dims), each(padding, dims)
    sizes = tuple(x.shape[-dims:]), kernel, each(stride or kernel, dims), each(dilation, dims)
    if any(len(part) != dims for part in (*sizes, padding)):
        return None
    if any(pad > size // 2 for pad, size in zip(padding, kernel)):
        return None
    return windows_for(*sizes, both_sides(padding), ceil)


def _torch_max(dims: int, always_indexed: bool) -> Callable[..., Any]:
    def compose(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        windows = _windows(dims, input, kernel_size, stride, padding, dilation, ceil_mode)
        if windows is None:
            return NotImplemented
        return dispatch(max_pool, (input, windows, always_indexed or return_indices, False))

    return compose


def _torch_average(dims: int) -> Callable[..., Any]:
    def compose(
        input: Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        windows = _windows(dims, input, kernel_size, stride, padding, 1, ceil_mode)
        if windows is None or divisor_override == 0:
            return NotImplemented
        counted = both_sides(each(padding if count_include_pad else 0, dims))
        divisor = counted if divisor_override is None else int(divisor_override)
        return dispatch(avg_pool, (input, windows, divisor, False))

    return compose


for _dims in _MAX:
    rewrite(*spellings(f"max_pool{_dims}d"))(_torch_max(_dims, False))
    rewrite(*spellings(f"max_pool{_dims}d_with_indices"))(_torch_max(_dims, True))
    rewrite(*spellings(f"avg_pool{_dims}d"))(_torch_average(_dims))
