"""Random numbers that depend on an element's position in the global tensor, never on the rank.

Each draw takes one token from torch's generator, so seeding and recomputation work as in torch.
"""

import zlib
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from math import prod
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._sharding.layout import Box, Shape
from ..base import no_dispatch
from ..state import Rank, current

# int32 or int64 values: NumPy's on the CPU and torch's elsewhere, which have the same operators.
Integers = Any

BITS = 24  # a draw is an integer in [-2**23, 2**23), which float32 holds exactly
_CHUNK = {"cpu": 2**16}  # elements hashed at a time: few enough to stay in the cache
_NUMPY = ("cpu",)
_STEP = 0x9E3779B9 - 2**32  # 2**32 over the golden ratio
_M1, _M2 = 0x7FEB352D, 0x846CA68B - 2**32  # Chris Wellons's "lowbias32" multipliers


def new_token() -> int:
    with no_dispatch():
        return torch.randint(2**62, (1,), device="cpu").tolist()[0]


def seeded_token(stream: Hashable, seeds: tuple[int, ...]) -> int:
    """The token of an operator that has seeds of its own, and whose calls `stream` counts."""
    rank = current()
    # Recomputation puts torch's generator back, so that its token tells which call this repeats.
    call, streams = (stream, new_token()), rank.context.streams
    if not (rank.step and rank.step.backward and call in streams):
        streams.put(call, streams.put(stream, streams.pop(stream, 0) + 1) - 1)
    return Random(repr((rank.context.settings.get("seed"), seeds, streams[call]))).getrandbits(62)


class BorrowedGenerator(list[Tensor]):
    """A step has it once it draws from rank 0's generator. It holds the state to go back to."""


def _get_state(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_state(device: torch.device, state: list[Tensor]) -> None:
    if state:
        torch.set_rng_state(state[0])
    if state[1:]:
        torch.cuda.set_rng_state(state[1], device)


def _borrow(rank: Rank) -> list[Tensor]:
    """Take rank 0's generator. Returns this rank's own state, if that differs."""
    state, gather = _get_state(rank.device), rank.transport.all_gather_object
    data = [part.numpy() for part in state]
    digests = gather([zlib.crc32(part.data) for part in data])
    if all(digest == digests[0] for digest in digests):
        return []
    theirs = gather([] if rank.index else data)[0]
    set_state(rank.device, [torch.from_numpy(np.array(part)) for part in theirs])
    return [] if digests[rank.index] == digests[0] else state


@contextmanager
def shared_generator(rank: Rank, wanted: bool = True) -> Iterator[None]:
    """Draw from rank 0's generator, so that all copies of a value agree.

    A rank whose own generator differs gets it back afterwards. A step compares them only once.
    """
    step, own = rank.step, []
    borrowed = step and BorrowedGenerator in step.parts
    if wanted and rank.world > 1 and not rank.is_dry_run and not borrowed:
        with no_dispatch():
            own = _borrow(rank)
        # In backward, each recomputed region first puts back a state of its own.
        if step and not step.backward:
            step.parts[BorrowedGenerator], own = BorrowedGenerator(own), []
    try:
        yield
    finally:
        set_state(rank.device, own)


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


def centred(bits: Tensor) -> Tensor:
    """Draws as float32, uniform on the open interval from -1 to 1."""
    return bits.float().add_(0.5).mul_(2.0 ** (1 - BITS))
