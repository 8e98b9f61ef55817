"""Resizing and adaptive pooling: along each dimension, a result reads a few taps."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from math import floor
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import accumulator, constant, no_dispatch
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
from ..._sharding.signature import Dim, Mismatch, Signature, names
from .pooling import avg_pool, max_pool
from .windows import Span, Window, each, fetch, hollow, image_signature, signature_of

Taps = tuple[Any, Any]  # positions and weights, a row for each result; no weights for one tap

_NEAREST = {"start": "nearest", "edges": "nearest-exact"}
_LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


def _cubic(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    return np.where(distance <= 1, near, ((distance - 5) * distance + 8) * distance * a - 4 * a)


@lru_cache(maxsize=256)
def _taps(method: str, grid: str, length: int, count: int, step: float | None) -> Taps:
    """`grid` says what the input and the result share: "start", "corners" or the outer "edges"."""
    at = np.arange(count)
    if method in ("mean", "max"):
        starts, stops = at * length // count, -(-(at + 1) * length // count)
        index = starts[:, None] + np.arange((stops - starts).max())
        weights = (index < stops[:, None]) / (stops - starts)[:, None]
        return np.minimum(index, stops[:, None] - 1), weights
    if grid == "corners":
        step = (length - 1) / (count - 1) if count > 1 else 0
    step = length / count if step is None else step
    if method == "nearest":  # In single precision, as torch and MindSpore do it.
        place = (at + 0.5 * (grid == "edges")).astype(np.float32) * np.float32(step)
        index = np.floor(place + np.float32(0.5 * (grid == "corners"))).astype(np.int64)
        return index.clip(0, length - 1)[:, None], None
    place = (at + 0.5) * step - 0.5 if grid == "edges" else at * step
    place = place.clip(0) if method == "linear" else place
    offsets = np.arange(2) if method == "linear" else np.arange(-1, 3)
    index = np.floor(place).astype(np.int64)[:, None] + offsets
    distance = abs(index - place[:, None])
    inside = index.clip(0, length - 1)
    if method == "linear" and length == count and step == 1:  # torch then reads one element twice.
        inside = inside[:, [0, 0]]
    if method == "keys":  # Taps beyond the border are left out, where the others repeat it.
        weights = _cubic(distance, -0.5) * (index == inside)
        return inside, weights / weights.sum(1, keepdims=True)
    return inside, 1 - distance if method == "linear" else _cubic(distance, -0.75)


@lru_cache(maxsize=256)
def _rounds_alike(grid: str, length: int, count: int, scale: float | None, wide: bool) -> bool:
    """Whether all of torch's kernels pick our nearest pixels. Exactly between two, they differ."""
    with no_dispatch():
        line = torch.arange(length, dtype=torch.float64 if wide else torch.float32, device="cpu")
        picked = F.interpolate(line[None, None], None if scale else count, scale, _NEAREST[grid])
        ours = _taps("nearest", grid, length, count, scale and 1 / scale)[0]
        return picked.flatten().tolist() == ours.flatten().tolist()


def _picks_alike(x: Tensor, size: Shape, grid: str, scales: Any = None) -> bool:
    sides = zip(x.shape[2:], size, scales or [None] * len(size))
    return all(_rounds_alike(grid, *side, x.dtype == torch.float64) for side in sides)


def _reach(index: Any, start: int, stop: int) -> Span:
    return int(index[start:stop].min()), int(index[start:stop].max()) + 1


def read_taps(
    ctx: LocalContext | None, x: Tensor, taps: dict[int, Taps], method: str = ""
) -> Tensor:
    """Apply the taps of the factors `s0`, `s1`, ..., whose dimensions are the keys."""
    parts = {}
    for i, (dim, (index, weights)) in enumerate(taps.items()):
        first, share = 0, (0, len(index))
        if ctx:
            x, first, share = fetch(ctx, x, dim, f"s{i}", partial(_reach, index))
        rows = slice(*share)
        parts[dim] = index[rows] - first, None if weights is None else weights[rows]
    if ctx and 0 in ctx.output_shape():
        return hollow(ctx.output_shape(), x.dtype, x)
    dtype = x.dtype
    for dim, (index, weights) in reversed(parts.items()):  # A tie goes to the first row.
        x = x.index_select(dim, constant(index.ravel(), x.device))
        if method == "max":
            x = x.unflatten(dim, index.shape).max(dim + 1).values
        elif weights is not None:
            wide = accumulator(dtype) if dtype.is_floating_point else torch.float32
            weights = constant(weights, x.device, wide)
            weights = weights[(..., *[None] * (x.ndim - dim - 1))]
            x = x.unflatten(dim, index.shape)
            # torch's interpolation reads a tap of weight 0 too, so an infinity there gives NaN.
            x = x if method in ("linear", "cubic") else x.where(weights != 0, 0)
            x = (x * weights).sum(dim + 1)
    return x.to(dtype)


def _torch_resize(x: Tensor, size: Shape, method: str, grid: str) -> Tensor | None:
    """The result of torch's own kernel, if it has one."""
    dims = len(size)
    if method in ("mean", "max"):
        return getattr(F, f"adaptive_{'max' if method == 'max' else 'avg'}_pool{dims}d")(x, size)
    if not x.is_floating_point():
        return None
    if method == "nearest" and grid in _NEAREST and _picks_alike(x, size, grid):
        return F.interpolate(x, size, mode=_NEAREST[grid])
    if method in ("linear", "cubic") and grid != "start":
        mode = _LINEAR[dims] if method == "linear" else "bicubic"
        return F.interpolate(x, size, mode=mode, align_corners=grid == "corners")
    return None


def _resize(
    ctx: LocalContext | None, x: Tensor, size: Shape, method: str, grid: str, steps: Any = None
) -> Tensor:
    if x.numel() and not steps and not (ctx and ctx.axes()):
        out = _torch_resize(x, size, method, grid)
        if out is not None:
            return out
    first, shape = x.ndim - len(size), ctx.held[0].shape if ctx else x.shape
    taps = {
        first + i: _taps(method, grid, shape[first + i], count, steps[i] if steps else None)
        for i, count in enumerate(size)
    }
    return read_taps(ctx, x, taps, method)


def resize(x: Tensor, size: Shape, method: str, grid: str, steps: Any = None) -> Tensor:
    """`method` is nearest, linear, cubic or keys; or mean or max, of adaptive pooling's bins.

    `steps` are the distances between results, where the sizes alone do not give them.
    """
    return _resize(None, x, size, method, grid, steps)


def _resize_signature(x: Operand, size: Shape, *_: Any) -> Signature:
    if x.ndim - len(size) not in (1, 2) or min(size) < 1:
        raise Mismatch(f"It needs a batch, channels and a dimension for each size > 0 of {size}.")
    return image_signature(x.shape, size)


declare(
    [resize],
    Rule(
        _resize_signature,
        [
            example(resize, Sample("1 c h w"), (13, 3), "linear", "edges"),
            example(resize, Sample("n 1 h w"), (4, 9), "cubic", "corners"),
            example(resize, Sample("n c w"), (10,), "nearest", "start"),
            example(resize, Sample("2 h w", "ties"), (3, 5), "max", ""),
            example(resize, Sample("2 1 h w"), (5, 2), "mean", ""),
        ],
        _resize,
        always_local=True,
        strides="format",
    ),
)


def _adaptive(dims: int, method: str, indexed: bool = False) -> Callable[..., Any]:
    def compose(input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
        lengths, sizes = tuple(input.shape[-dims:]), each(output_size, dims)
        size = tuple(length if n is None else n for n, length in zip(sizes, lengths))
        if input.ndim - dims not in (1, 2) or len(sizes) != dims or min(size + lengths) < 1:
            return NotImplemented
        if method == "mean" and max(size) == 1:
            return dispatch(torch.mean, (input, tuple(range(-dims, 0)), True))
        if any(length % n for length, n in zip(lengths, size)):
            if indexed or return_indices:
                return dispatch(indexed_adaptive_max, (input, size))
            return dispatch(resize, (input, size, method, ""))
        windows = tuple(Window(length // n, length // n) for length, n in zip(lengths, size))
        if method == "mean":
            return dispatch(avg_pool, (input, windows, (0, 0) * dims, False))
        return dispatch(max_pool, (input, windows, indexed or return_indices, False))

    return compose


def indexed_adaptive_max(x: Tensor, size: Shape) -> tuple[Tensor, Tensor]:
    if not x.numel():
        shape = (*x.shape[: -len(size)], *size)
        return hollow(shape, x.dtype, x), x.new_empty(shape, dtype=torch.int64)
    return getattr(F, f"adaptive_max_pool{len(size)}d")(x, size, return_indices=True)


def _planes_signature(x: Operand, size: Shape) -> Signature:
    planes = tuple(map(Dim, names(x.ndim - len(size)), x.shape))
    before, after = ([Dim(None, n) for n in part] for part in (x.shape[len(planes) :], size))
    return signature_of([(*planes, *before)], [(*planes, *after)] * 2)


declare(
    [indexed_adaptive_max],
    Rule(_planes_signature, [example(indexed_adaptive_max, Sample("n c 5"), (3,))]),
)

for _dims in _LINEAR:
    rewrite(*spellings(f"adaptive_avg_pool{_dims}d"))(_adaptive(_dims, "mean"))
    rewrite(getattr(F, f"adaptive_max_pool{_dims}d"))(_adaptive(_dims, "max"))
    rewrite(getattr(F, f"adaptive_max_pool{_dims}d_with_indices"))(_adaptive(_dims, "max", True))


@rewrite(F.interpolate)
def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    dims, scales = input.ndim - 2, None
    if dims not in _LINEAR or antialias or (size is None) == (scale_factor is None):
        return NotImplemented
    given, lengths = each(scale_factor if size is None else size, dims), input.shape[2:]
    if len(given) != dims or not input.dtype.is_floating_point:
        return NotImplemented
    if size is None:
        exact = [length * float(scale) for length, scale in zip(lengths, given)]
        if not recompute_scale_factor and any(n % 1 for n in exact):
            scales = tuple(map(float, given))
        given = tuple(map(floor, exact))
    size, steps = tuple(map(int, given)), scales and tuple(1 / scale for scale in scales)
    # Some of torch's kernels ignore a scale that leaves a length as it is, or doubles it.
    if min(*size, *lengths) < 1 or (scales and any(n in (m, 2 * m) for n, m in zip(size, lengths))):
        return NotImplemented
    if mode == _LINEAR[dims] or (mode == "bicubic" and dims == 2):
        method, grid = (
            "cubic" if mode == "bicubic" else "linear",
            "corners" if align_corners else "edges",
        )
        return dispatch(resize, (input, size, method, grid, steps))
    if align_corners is not None or mode not in ("area", *_NEAREST.values()):
        return NotImplemented
    if mode == "area":
        return _adaptive(dims, "mean")(input, size)
    grid = "start" if mode == "nearest" else "edges"
    if not _picks_alike(input, size, grid, scales):
        return NotImplemented
    return dispatch(resize, (input, size, "nearest", grid, steps))
