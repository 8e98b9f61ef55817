"""Padding, with a constant or with the tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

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
from ..._sharding.signature import Dim, Mismatch, Signature
from ..spatial.resampling import Taps, read_taps
from ..spatial.windows import Span, hollow, signature_of

Pads = tuple[Span, ...]  # before and after, for every dimension; a negative number crops

_PAD_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}


@lru_cache(maxsize=256)
def _pad_taps(mode: Any, length: int, before: int, after: int) -> Taps:
    index = np.pad(np.arange(length), (max(before, 0), max(after, 0)), _PAD_MODES[mode])
    return index[max(-before, 0) : len(index) - max(-after, 0), None], None


def _pad_signature(x: Operand, pads: Pads, mode: str, value: Any = 0) -> Signature:
    if len(pads) != x.ndim:
        raise Mismatch(f"There are paddings for {len(pads)} dimensions, not {x.ndim}.")
    inputs, outputs, padded = [], [], 0
    for dim, (length, (before, after)) in enumerate(zip(x.shape, pads)):
        total = length + before + after
        most = {"reflect": length - 1, "symmetric": length, "circular": length}.get(mode, total)
        if total < 0 or (mode != "constant" and max(before, after) > max(most, 0)):
            raise Mismatch(f"Dimension {dim} is too short for a {mode} padding of {pads[dim]}.")
        factor = f"s{padded}" if before or after else f"d{dim}"
        padded += bool(before or after)
        # The ranks at the two ends get the padding.
        edges = (0, *range(before + 1, before + length), total) if before or after else None
        inputs.append(Dim(factor if length else None, length))
        outputs.append(Dim(factor if length else None, total, edges=edges))
    return signature_of([tuple(inputs)], [tuple(outputs)])


def _pad(ctx: LocalContext | None, x: Tensor, pads: Pads, mode: str, value: Any = 0) -> Tensor:
    shape = ctx.held[0].shape if ctx else x.shape
    if mode != "constant":
        if not ctx:
            _pad_signature(Operand(tuple(shape)), pads, mode)
        taps = {d: _pad_taps(mode, shape[d], *pair) for d, pair in enumerate(pads) if any(pair)}
        return read_taps(ctx, x, taps) if taps else x.clone()
    if ctx:
        if 0 in ctx.output_shape():
            return hollow(ctx.output_shape(), x.dtype, x)
        shares = ctx.layouts.outputs[0].box(ctx.rank.index)
        pads = tuple(
            (held.start + before - share.start, share.stop - before - held.stop)
            for held, share, (before, _) in zip(ctx.box(), shares, pads)
        )
    if len(pads) != x.ndim:
        raise RuntimeError("every dimension needs its padding")
    return F.pad(x, [n for pair in pads[::-1] for n in pair], value=value)


def pad(x: Tensor, pads: Pads, mode: str, value: Any = 0) -> Tensor:
    """`mode` is constant, reflect, symmetric, replicate or circular."""
    return _pad(None, x, pads, mode, value)


declare(
    [pad],
    Rule(
        _pad_signature,
        [
            example(pad, Sample("a b c"), ((2, 1), (0, 0), (-1, 3)), "constant", 0.5),
            example(pad, Sample("a 5 7"), ((0, 0), (4, 1), (-2, 3)), "reflect"),
            example(pad, Sample("a b"), ((1, 1), (0, 1)), "circular"),
        ],
        _pad,
        always_local=True,
        ignores_floats=True,
        strides="format",
    ),
)


def pairs_from_the_end(padding: Sequence[int], ndim: int) -> Pads:
    """Paddings that are listed from the last dimension, as a pair for each from the first."""
    pairs = list(zip(map(int, padding[::2]), map(int, padding[1::2])))
    return ((0, 0),) * (ndim - len(pairs)) + tuple(pairs[::-1])


@rewrite(F.pad)
def _torch_pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    if len(pad) % 2 or mode not in ("constant", "reflect", "replicate", "circular"):
        return NotImplemented
    if mode != "constant" and (value or (mode == "circular" and min(pad, default=0) < 0)):
        return NotImplemented
    return padded_with(input, pairs_from_the_end(pad, input.ndim), mode, value or 0)


def padded_with(x: Any, pads: Pads, mode: str, value: Any = 0) -> Any:
    return dispatch(pad, (x, pads, mode, value))
