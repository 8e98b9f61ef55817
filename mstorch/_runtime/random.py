"""Random numbers that depend on an element's position in the whole tensor, never on the rank.

Each draw takes one token from torch's generator, so seeding and recomputation work as in torch.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

import numpy as np
import torch
from torch import Tensor

from .._sharding.layout import Box, Shape
from .rank import Rank
from .torch_private import no_dispatch

BITS = 24  # a draw is an integer in [-2**23, 2**23), which float32 holds exactly
_CHUNK = {"cpu": 2**16}  # elements hashed at a time: few enough to stay in the cache
_M1, _M2 = 0x7FEB352D, 0x846CA68B - 2**32  # Chris Wellons's "lowbias32" multipliers


def new_token() -> int:
    with no_dispatch():
        return torch.randint(2**62, (1,), device="cpu").tolist()[0]


def _get_state(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


def set_state(device: torch.device, state: list[Tensor]) -> None:
    torch.set_rng_state(state[0])
    if state[1:]:
        torch.cuda.set_rng_state(state[1], device)


@contextmanager
def shared_generator(rank: Rank, wanted: bool = True) -> Iterator[None]:
    """Draw from rank 0's generator, so that all copies of a value agree.

    A rank whose own generator differs gets it back afterwards. A call compares them only once.
    """
    call = rank.call
    if not wanted or rank.world == 1 or rank.shadows or (call and call.generator_shared):
        yield
        return
    with no_dispatch():
        state, own = _get_state(rank.device), None
        data = [part.numpy() for part in state]
        digests = rank.transport.share([zlib.crc32(part.data) for part in data])
        if any(digest != digests[0] for digest in digests):
            theirs = rank.transport.share(None if rank.index else data)[0]
            if digests[rank.index] != digests[0]:
                own = state
                set_state(rank.device, [torch.from_numpy(np.array(part)) for part in theirs])
    # In backward, each recomputed region first puts back a state of its own.
    if call and not call.backward:
        call.generator_shared, call.own_generator, own = True, own, None
    try:
        yield
    finally:
        if own:
            set_state(rank.device, own)


def _int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _fold(x: Tensor, shift: int, scratch: Tensor | None = None) -> Tensor:
    high = torch.bitwise_right_shift(x, shift, out=scratch)
    return x.bitwise_xor_(high.bitwise_and_(2 ** (32 - shift) - 1))


def _mix(x: Tensor) -> Tensor:
    """A permutation of the 32-bit integers in which every bit affects every other."""
    return _fold(_fold(_fold(x, 16).mul_(_M1), 15).mul_(_M2), 16)


def _keys(positions: Tensor, token: int, wide: bool) -> Tensor:
    keys = _mix(positions.to(torch.int32).bitwise_xor_(_int32(token)))
    if wide:
        keys += (positions >> 32).to(torch.int32) * _M1
    return _mix(keys.add_(_int32(token >> 31)))


def _row_positions(box: Box, shape: Shape, start: int, stop: int, device: torch.device) -> Tensor:
    """Where some of a shard's rows lie among the whole tensor's rows."""
    local = torch.arange(start, stop, device=device)
    positions, stride = torch.zeros_like(local), 1
    for dim in reversed(range(1, len(box))):
        length = box[dim].stop - box[dim].start
        positions += (local % length + box[dim].start) * stride
        local, stride = local // length, stride * shape[dim]
    return positions.add_(local.add_(box[0].start), alpha=stride) if box else positions


def random_bits(out: Tensor, box: Box, shape: Shape, token: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of a piece of the contiguous shard `out`, and that piece's draws as int32."""
    if out.is_meta or not out.numel():
        return
    box, shape = box or (slice(0, 1),), shape or (1,)
    device, width = out.device, box[-1].stop - box[-1].start
    flat, chunk = out.view(-1, width), _CHUNK.get(device.type, 2**24)
    height, wide = max(1, chunk // width), prod(shape) >= 2**32
    other_token = token * 0x9E3779B97F4A7C15 % 2**64 >> 2
    for left in range(0, width, chunk):
        first = box[-1].start + left
        columns = torch.arange(first, min(first + chunk, box[-1].stop), device=device)
        column_keys = _keys(columns, other_token, wide)
        for base in range(0, len(flat), chunk):
            rows = _row_positions(box[:-1], shape, base, min(base + chunk, len(flat)), device)
            band = flat[base : base + chunk, left : left + chunk]
            for piece, row_keys in zip(band.split(height), _keys(rows, token, wide).split(height)):
                bits = _fold((row_keys[:, None] ^ column_keys).mul_(_M1), 15).mul_(_M2)
                yield piece, _fold(bits, 16).mul_(_M1).bitwise_right_shift_(32 - BITS)


def centred(bits: Tensor) -> Tensor:
    """Draws as float32, uniform on the open interval from -1 to 1."""
    return bits.float().add_(0.5).mul_(2.0 ** (1 - BITS))
