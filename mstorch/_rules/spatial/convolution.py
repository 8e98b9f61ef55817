"""Convolutions, sharded on the batch, on either kind of channel, on groups and in space."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import autocast_type, user_line
from ..._runtime.base.torch_private import autocast_enabled
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
)
from ..._runtime.state import current
from ..._sharding.signature import Dim, Mismatch, Signature
from ..pointwise.layers import bias_add
from .windows import (
    Span,
    Window,
    Windows,
    both_sides,
    channels_first,
    each,
    fetch,
    hollow,
    padded,
    signature_of,
    spatial,
    windows_for,
    with_halos,
)

_FORWARD = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}
_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


def _steps(windows: Windows) -> dict[str, Any]:
    return {"stride": [w.stride for w in windows], "dilation": [w.dilation for w in windows]}


def convolution(x: Tensor, w: Tensor, windows: Windows, groups: int, last: bool = False) -> Tensor:
    """With `last`, the channels are the last dimension of all three tensors."""
    if last:
        return convolution(x.movedim(-1, 1), w.movedim(-1, 1), windows, groups).movedim(1, -1)
    x, padding = padded(x, windows, [window.before for window in windows])
    return _FORWARD[len(windows)](x, w, padding=padding, groups=groups, **_steps(windows))


def transposed_convolution(
    x: Tensor, w: Tensor, windows: Windows, groups: int, last: bool = False
) -> Tensor:
    """The adjoint of a convolution. Padding crops its result, or extends it if negative."""
    if last:
        x, w = x.movedim(-1, 1), w.movedim(-1, 1)
        return transposed_convolution(x, w, windows, groups).movedim(1, -1)
    crops = [max(min(window.before, window.after), 0) for window in windows]
    out = _TRANSPOSED[len(windows)](x, w, padding=crops, groups=groups, **_steps(windows))
    rest = [n - p for win, n in zip(windows[::-1], crops[::-1]) for p in (win.before, win.after)]
    if any(pad > 0 for pad in rest):
        out = F.pad(out, [max(pad, 0) for pad in rest])
    return F.pad(out, [min(pad, 0) for pad in rest]) if any(pad < 0 for pad in rest) else out


def _transposed_count(window: Window, length: int) -> int:
    count = window.reach(0, length)[1] - window.after
    if count < 1 or min(window.stride, window.dilation) < 1:
        raise Mismatch(f"{window} leaves nothing of a length of {length}.")
    return count


def _signature(
    transposed: bool, x: Operand, w: Operand, windows: Windows, groups: int, last: bool = False
) -> Signature:
    if not x.ndim == w.ndim == len(windows) + 2:
        raise Mismatch(f"The input and the weight need {len(windows) + 2} dimensions each.")
    batch, channels, *lengths = channels_first(x.shape, last)
    rows, columns, *kernel = channels_first(w.shape, last)
    if groups < 1 or rows % groups:
        raise Mismatch(f"The weight's {rows} rows do not make {groups} groups.")
    taken, made = (rows, columns * groups) if transposed else (columns * groups, rows)
    if channels != taken:
        raise Mismatch(f"The input has {channels} channels where the weight takes {taken}.")
    if kernel != (expected := [window.kernel for window in windows]):
        raise Mismatch(f"The weight's kernel is {kernel} where {expected} is needed.")
    count = _transposed_count if transposed else Window.count
    before, after = spatial(tuple(lengths), map(count, windows, lengths))
    source, target = Dim("i", taken), Dim("o", made)
    filters = (source, target) if transposed else (target, source)
    if groups > 1:  # A rank takes whole groups, which need nothing of each other.
        source, target = Dim("g", taken, taken // groups), Dim("g", made, made // groups)
        filters = source if transposed else target, Dim(None, columns)
    inputs = (Dim("n", batch), source, *before), (*filters, *(Dim(None, n) for n in kernel))
    return signature_of(inputs, [(Dim("n", batch), target, *after)], last)


def _sources(window: Window, start: int, stop: int) -> Span:
    """The positions of a window that touch these elements."""
    first = -((window.width - 1 - start - window.before) // window.stride)
    return first, (stop - 1 + window.before) // window.stride + 1


def _transposed_halos(ctx: LocalContext, x: Tensor, windows: Windows) -> tuple[Tensor, Windows]:
    own = []
    for i, window in enumerate(windows):
        x, first, (start, stop) = fetch(ctx, x, i + 2, f"s{i}", partial(_sources, window))
        low, high = window.reach(first, first + x.shape[i + 2])
        own.append(replace(window, before=start - low, after=high - stop))
    return x, tuple(own)


def _result_type(x: Tensor) -> torch.dtype:
    device = current().device.type
    narrow = autocast_type(device) if autocast_enabled() and device != "meta" else None
    return narrow if narrow and x.dtype != torch.float64 else x.dtype


def _local(
    transposed: bool,
    ctx: LocalContext,
    x: Tensor,
    w: Tensor,
    windows: Windows,
    groups: int,
    last: bool = False,
) -> Tensor:
    if _result_type(x) != _result_type(w):  # torch would not tell a rank whose shards are empty.
        raise RuntimeError(f"The convolution at {user_line()} mixes {x.dtype} and {w.dtype}.")
    if last:
        x, w = x.movedim(-1, 1), w.movedim(-1, 1)
    x, windows = (_transposed_halos if transposed else with_halos)(ctx, x, windows)[:2]
    if 0 in ctx.output_shape() or not (x.numel() and w.numel()):
        return hollow(ctx.output_shape(), _result_type(x), x, w)
    compute = transposed_convolution if transposed else convolution
    out = compute(x, w, windows, ctx.length("g") if groups > 1 else 1)
    return out.movedim(1, -1) if last else out


_STRIDED, _DILATED = Window(3, 2, 1, 1, 2), Window(2, 1, 3, 4, 0)

declare(
    [convolution],
    Rule(
        partial(_signature, False),
        [
            example(convolution, Sample("2 2 h w"), Sample("2 2 3 2"), (_STRIDED, _DILATED), 1),
            example(convolution, Sample("n i w"), Sample("o i 1"), (Window(1, 3),), 1),
            example(convolution, Sample("2 w 6"), Sample("3 3 2"), (_STRIDED,), 3, True),
        ],
        partial(_local, False),
        always_local=True,
        flops=lambda out, x, w, *_: 2 * out.numel() * prod(w.shape[1:]),
        strides="format",
    ),
)
declare(
    [transposed_convolution],
    Rule(
        partial(_signature, True),
        [
            example(
                transposed_convolution,
                Sample("1 i h w"),
                Sample("i 2 3 1"),
                (Window(3, 2, 2, 1, 2), Window(1, 3, 1, 0, -2)),
                1,
            ),
            example(
                transposed_convolution, Sample("n w 4"), Sample("4 3 3"), (Window(3),), 2, True
            ),
        ],
        partial(_local, True),
        always_local=True,
        flops=lambda out, x, w, *_: 2 * x.numel() * prod(w.shape[1:]),
        strides="format",
    ),
)


def _layer(
    func: Any, x: Tensor, w: Tensor, bias: Tensor | None, windows: Windows, groups: int
) -> Any:
    if x.ndim == len(windows) + 1:
        out = _layer(func, dispatch(torch.unsqueeze, (x, 0)), w, bias, windows, groups)
        return dispatch(torch.squeeze, (out, 0))
    out = dispatch(func, (x, w, windows, groups))
    # After the reduction: before it, each rank would add a copy.
    return (
        out if bias is None else dispatch(bias_add, (out, dispatch(Tensor.to, (bias, out.dtype))))
    )


def _forward(dims: int) -> Callable[..., Any]:
    def compose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Any:
        stride, dilation = each(stride, dims), each(dilation, dims)
        same = padding == "same" and set(stride) == {1}
        pads = each(0 if same or padding == "valid" else padding, dims)
        sizes = tuple(input.shape[-dims:]), tuple(weight.shape[2:]), stride, dilation
        if any(len(part) != dims for part in (*sizes, pads)):
            return NotImplemented
        windows = windows_for(*sizes, "same" if same else both_sides(pads))
        return _layer(convolution, input, weight, bias, windows, groups)

    return compose


def _transposed(dims: int) -> Callable[..., Any]:
    def compose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        sizes = [each(part, dims) for part in (stride, dilation, padding, output_padding)]
        if weight.ndim != dims + 2 or any(len(part) != dims for part in sizes):
            return NotImplemented
        if any(pad < 0 or not 0 <= extra < max(s, d) for s, d, pad, extra in zip(*sizes)):
            return NotImplemented
        windows = tuple(
            Window(kernel, s, d, pad, pad - extra)
            for kernel, s, d, pad, extra in zip(weight.shape[2:], *sizes)
        )
        return _layer(transposed_convolution, input, weight, bias, windows, groups)

    return compose


for _dims in _FORWARD:
    rewrite(_FORWARD[_dims])(_forward(_dims))
    rewrite(_TRANSPOSED[_dims])(_transposed(_dims))
