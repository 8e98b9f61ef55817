"""What operators on images share: sliding windows, and halos along dimensions that are sharded.

The input's spatial dimensions are the factors `s0`, `s1`, ... A rank computes the same share of
the result as it holds of the input, and fetches from its peers what else that share reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.dispatch import LocalContext
from ..._sharding.layout import Shape, block_of
from ..._sharding.signature import Dim, Dims, Mismatch, Signature, names

Span = tuple[int, int]  # start and stop


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one dimension, which is padded `before` and `after`."""

    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def width(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """How many positions it takes."""
        if min(self.kernel, self.stride, self.dilation) < 1 or min(self.before, self.after) < 0:
            raise Mismatch(f"Sizes must be positive and padding not negative, unlike in {self}.")
        room = length + self.before + self.after
        if room < self.width:
            raise Mismatch(f"A window of {self.width} does not fit a padded length of {room}.")
        return (room - self.width) // self.stride + 1

    def reach(self, start: int, stop: int) -> Span:
        """What it reads at these positions, padding included."""
        first, last = (at * self.stride - self.before for at in (start, stop - 1))
        return first, last + self.width


Windows = tuple[Window, ...]


@lru_cache(maxsize=1024)
def windows_for(
    lengths: Shape, kernel: Shape, stride: Shape, dilation: Shape, pads: Any, ceil: bool = False
) -> Windows:
    """`pads` is "same", or two numbers for each dimension. `ceil` adds a last, partial window."""
    result = []
    for i, (length, *sizes) in enumerate(zip(lengths, kernel, stride, dilation)):
        window = Window(*sizes)
        if pads == "same":
            total = max(window.reach(0, -(-length // window.stride))[1] - length, 0)
            window = replace(window, before=total // 2, after=total - total // 2)
        else:
            window = replace(window, before=pads[2 * i], after=pads[2 * i + 1])
        if ceil and window.stride > 0:
            extra = (window.width - length - window.before - window.after) % window.stride
            if length + window.after + extra - window.width < length:  # It starts inside.
                window = replace(window, after=window.after + extra)
        result.append(window)
    return tuple(result)


def each(value: Any, count: int) -> Shape:
    """torch's way to give a size for every dimension: one number, or `count` of them."""
    if isinstance(value, (Tensor, np.generic)):
        value = value.tolist()
    sizes = tuple(value) if isinstance(value, Iterable) else (value,)
    return sizes * count if len(sizes) == 1 else sizes


def both_sides(padding: Shape) -> Shape:
    return tuple(pad for pad in padding for _ in range(2))


def spatial(lengths: Shape, counts: Iterable[int]) -> tuple[Dims, Dims]:
    """The input's spatial dimensions, and the result's, which have `counts` elements."""
    inputs, outputs = [], []
    for factor, length, count in zip(names(len(lengths), "s"), lengths, counts):
        if not length:
            raise Mismatch("A spatial dimension is empty.")
        nearest = ((2 * i * count + length) // (2 * length) for i in range(length + 1))
        inputs.append(Dim(factor, length))
        outputs.append(Dim(factor, count, edges=None if count == length else tuple(nearest)))
    return tuple(inputs), tuple(outputs)


def channels_first(shape: Any, last: bool) -> Any:
    return (shape[0], shape[-1], *shape[1:-1]) if last else tuple(shape)


def signature_of(inputs: Sequence[Dims], outputs: Sequence[Dims], last: bool = False) -> Signature:
    """The signature of channel-first dimensions. With `last`, the tensors have channels last."""
    sizes = {d.factor: d.size // d.scale for dims in inputs for d in dims if d.factor}
    stored = [
        tuple((dims[0], *dims[2:], dims[1]) if last else dims for dims in side)
        for side in (inputs, outputs)
    ]
    return Signature(stored[0], stored[1], sizes, frozenset(f for f in sizes if f[0] == "s"))


def image_signature(
    shape: Shape, counts: Sequence[int], last: bool = False, results: int = 1
) -> Signature:
    """For an operator that treats each plane alone. `shape` is channel-first."""
    leading = len(shape) - len(counts)
    planes = tuple(map(Dim, names(leading), shape))
    inputs, outputs = spatial(shape[leading:], counts)
    return signature_of([planes + inputs], [planes + outputs] * results, last)


def _within(span: Span, frame: Span) -> Span:
    """The part of `span` in `frame`, as an offset into the frame and a length."""
    start, stop = (min(max(at, frame[0]), frame[1]) for at in span)
    return start - frame[0], max(stop - start, 0)


def fetch(
    ctx: LocalContext, x: Tensor, dim: int, factor: str, reach: Callable[[int, int], Span]
) -> tuple[Tensor, int, Span]:
    """The part of the input that this rank's share of the result reads along one dimension.

    Also returns where that part begins in the global input, and the share.
    """
    cuts, length, rank = ctx.layouts.cuts, ctx.signature.sizes[factor], ctx.rank
    made = next(d for d in ctx.signature.outputs[0] if d.factor == factor)
    if factor not in cuts:
        return x, 0, (0, made.size)
    blocks, shares = list(pairwise(cuts[factor].bounds)), list(pairwise(made.cut(cuts).bounds))
    clipped = (_within(reach(a, b), (0, length)) if a < b else (0, 0) for a, b in shares)
    needs = [(start, start + size) for start, size in clipped]
    own = block_of(cuts[factor].axes, rank.index)
    sent = [_within(need, blocks[own]) for need in needs]
    if all(_within(need, block)[1] == need[1] - need[0] for need, block in zip(needs, blocks)):
        return x.narrow(dim, *sent[own]), needs[own][0], shares[own]
    received = [_within(block, needs[own]) for block in blocks]
    peers, (starts, sizes) = ctx.peers(cuts[factor].axes, "exchanges halos"), zip(*sent)
    part = peers.all_to_all(x, sizes, [size for _, size in received], dim, starts=starts)
    return part, needs[own][0], shares[own]


def with_halos(ctx: LocalContext, x: Tensor, windows: Windows) -> tuple[Tensor, Windows, Shape]:
    """A part of the input and the windows that give this rank's result, and the part's origin."""
    own, origin = [], []
    for i, window in enumerate(windows):
        first = 0
        if f"s{i}" in ctx.layouts.cuts:
            dim = i - len(windows)
            x, first, share = fetch(ctx, x, dim, f"s{i}", window.reach)
            start, stop = window.reach(*share)
            before = min(max(first - start, 0), stop - start)
            window = replace(window, before=before, after=stop - start - before - x.shape[dim])
            first = start + before
        own.append(window)
        origin.append(first)
    return x, tuple(own), tuple(origin)


def padded(x: Tensor, windows: Windows, limits: Sequence[int], fill: Any = 0) -> tuple[Tensor, Any]:
    """Pad `x`, except for an equal amount on both sides, up to `limits`, which is returned."""
    lengths = x.shape[-len(windows) :]
    left = [
        min(w.before, w.after, most) if n else 0 for w, n, most in zip(windows, lengths, limits)
    ]
    pads = [p - n for w, n in zip(windows[::-1], left[::-1]) for p in (w.before, w.after)]
    return F.pad(x, pads, value=fill) if any(pads) else x, left


def hollow(shape: Shape, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
    """Zeros in place of a result that torch refuses to compute from empty shards.

    They depend on the inputs, so that this rank takes part in the collectives of backward.
    """
    nothing = sum(x[None][:0].sum().to(dtype) for x in inputs)
    return (inputs[0].new_zeros(shape, dtype=dtype) + nothing).to(dtype)
