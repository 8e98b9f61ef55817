"""Random numbers that depend on an element's position in the global tensor, never on the rank.

Each draw takes one token from torch's generator, so seeding and recomputation work as in torch.
"""

import importlib.util
import warnings
from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from math import prod
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._sharding.layout import Box, Shape
from ..base import INTEGERS, Effect, host_call, no_dispatch
from ..comm import relaying
from ..state import current
from .generator import Streams, private_generator

# int32 or int64 values: NumPy's on the CPU and torch's elsewhere, which have the same operators.
Integers = Any

BITS = 24  # a draw is an integer in [-2**23, 2**23), which float32 holds exactly
_CHUNK = {"cpu": 2**16}  # elements hashed at a time: few enough to stay in the cache
_NUMPY = ("cpu",)
_STEP = 0x9E3779B9 - 2**32  # 2**32 over the golden ratio
_M1, _M2 = 0x7FEB352D, 0x846CA68B - 2**32  # Chris Wellons's "lowbias32" multipliers


def token_from(generator: torch.Generator | None) -> int:
    with no_dispatch():
        return torch.randint(2**62, (1,), device="cpu", generator=generator).tolist()[0]


@host_call(Effect.DRAWS)
def new_token() -> int:
    rank = current()
    step, source = rank.step, rank.caches[Streams].running
    if source is None and not (step and step.config.global_view and not rank.is_dry_run):
        return token_from(None)
    if source is None:  # An initializer's. The ranks agree on it when they first use the parameter.
        with private_generator(rank, share=False) as source:
            return token_from(source.generator)
    token = token_from(source.generator)
    rank.caches[Streams].tokens += 1
    if step and not step.backward:  # A rank that has drawn on the side must not go on unnoticed.
        if relay := relaying.relay:
            relay.salts[rank.transport] = relay.salts.get(rank.transport, 0) + token % 2**30
        else:
            step.place += token % 2**30
    return token


@host_call(Effect.LASTS)
def seeded_token(stream: Hashable, seeds: tuple[int, ...]) -> int:
    """The token of an operator that has seeds of its own, and whose calls `stream` counts."""
    rank = current()
    # Recomputation puts torch's generator back, so that its token tells which call this repeats.
    call, streams = (stream, new_token()), rank.context.streams
    if not (rank.step and rank.step.backward and call in streams):
        streams.put(call, streams.put(stream, streams.pop(stream, 0) + 1) - 1)
    return Random(repr((rank.context.settings.get("seed"), seeds, streams[call]))).getrandbits(62)


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _fold(x: Integers, shift: int) -> None:
    high = x >> shift
    high &= 2 ** (32 - shift) - 1
    x ^= high


def _steps(start: int, stop: int, device: torch.device) -> Integers:
    """A range to compute on. On the CPU that is NumPy's, whose calls are cheaper."""
    on_host = device.type in _NUMPY
    return np.arange(start, stop) if on_host else torch.arange(start, stop, device=device)


def _narrow(x: Integers) -> Integers:
    return x.astype(np.int32) if isinstance(x, np.ndarray) else x.to(torch.int32)


def _row_starts(box: Box, shape: Shape, rows: Integers) -> Integers:
    """The positions in the global tensor at which some rows of a shard begin."""
    starts, stride = rows * 0, shape[-1]
    for dim in reversed(range(len(box) - 1)):
        length = box[dim].stop - box[dim].start
        starts += ((rows % length if dim else rows) + box[dim].start) * stride
        rows, stride = rows // length if dim else rows, stride * shape[dim]
    return starts


def _long_rows(box: Box, shape: Shape) -> tuple[Box, Shape]:
    """The same elements in fewer dimensions, where the last ones are not sharded."""
    while len(box) > 1 and box[-1] == slice(0, shape[-1]):
        joined = slice(box[-2].start * shape[-1], box[-2].stop * shape[-1])
        box, shape = (*box[:-2], joined), (*shape[:-2], shape[-2] * shape[-1])
    return box, shape


def random_bits(out: Tensor, box: Box, shape: Shape, token: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of a piece of the contiguous shard `out`, and that piece's draws as int32."""
    if out.is_meta or not out.numel():
        return
    wide = prod(shape) > 2**32  # Then the rows' high bits go into the key.
    if not wide:
        box, shape = _long_rows(box or (slice(0, 1),), shape or (1,))
    device, width = out.device, box[-1].stop - box[-1].start
    flat, chunk = out.view(-1, width), _CHUNK.get(device.type, 2**24)
    height = max(1, chunk // width)
    columns = _narrow(_steps(0, min(width, chunk), device)) * _STEP
    for top in range(0, len(flat), height):
        starts = _row_starts(box, shape, _steps(top, min(top + height, len(flat)), device))[:, None]
        key = _int32(token >> 30)
        key = _narrow(starts >> 32) * _M2 ^ key if wide else key
        for left in range(0, width, chunk):
            piece = flat[top : top + height, left : left + chunk]
            first = _narrow(starts) * _STEP + _int32((box[-1].start + left) * _STEP + token)
            x = first + columns[: piece.shape[1]]
            _fold(x, 16)
            x ^= key
            x *= _M1
            _fold(x, 15)
            x *= _M2
            x >>= 32 - BITS
            yield piece, torch.as_tensor(x)


@host_call(Effect.DRAWS)
def fill_bits(out: Tensor, box: Box, shape: Shape, token: int) -> Tensor:
    for piece, bits in random_bits(out, box, shape, token):
        piece.copy_(bits)
    return out


@host_call(Effect.DRAWS)
def fill_mask(out: Tensor, box: Box, shape: Shape, token: int, keep: float, kept: float) -> Tensor:
    """Give the share `keep` of the contiguous shard `out` the value `kept`, and the rest 0."""
    limit = round(keep * 2**BITS) - 2 ** (BITS - 1)
    if out.is_cuda and out.is_floating_point() and out.numel() and _has_kernel(out.device):
        return _mask_at_once(out, box, shape, token, limit, kept)
    for piece, bits in random_bits(out, box, shape, token):
        torch.lt(bits, limit, out=piece)
    return out if kept == 1 else out.mul_(kept)


def _mask_at_once(
    out: Tensor, box: Box, shape: Shape, token: int, limit: int, kept: float
) -> Tensor:
    from .mask_kernel import BLOCK, write_mask

    wide = prod(shape) > 2**32
    box, shape = (box, shape) if wide else _long_rows(box or (slice(0, 1),), shape or (1,))
    strides = [prod(shape[dim + 1 :]) for dim in range(len(shape))]
    top = sum(span.start * stride for span, stride in zip(box[:-1], strides))
    steps = tuple(span.stop - span.start for span in reversed(box)), tuple(reversed(strides))
    draw = _int32(token), _int32(token >> 30), limit, _bits_of(kept, out.dtype)
    launch, count = write_mask[(-(-out.numel() // BLOCK),)], out.numel()
    bits = out.view(INTEGERS[out.itemsize])
    launch(bits, count, *steps, top, box[-1].start, *draw, (_STEP, _M1, _M2), wide, BLOCK)
    return out


@lru_cache(maxsize=256)
def _bits_of(value: float, dtype: torch.dtype) -> int:
    """The kernel stores integers, so that it rounds nothing in another way than torch does."""
    return int(torch.ones((), dtype=dtype, device="cpu").mul_(value).view(INTEGERS[dtype.itemsize]))


@cache
def _has_kernel(device: torch.device) -> bool:
    """Triton comes with torch for Linux, and needs a C compiler and a recent GPU."""
    if not importlib.util.find_spec("triton"):
        return False
    try:
        _mask_at_once(torch.empty(2, device=device), (slice(0, 2),), (2,), 0, 0, 1.0)
    except Exception as error:
        message = f"Dropout gives the same masks more slowly, since Triton fails: {error}"
        warnings.warn(message, stacklevel=1)
        return False
    return True


def centred(bits: Tensor) -> Tensor:
    """Draws as float32, uniform on the open interval from -1 to 1."""
    return bits.float().add_(0.5).mul_(2.0 ** (1 - BITS))
