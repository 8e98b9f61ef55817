"""Digests of replicated inputs that are cheap enough for every call."""

import zlib
from functools import lru_cache

import torch
from torch import Tensor

from ..base import INTEGERS, Effect, ParallelError, host_call, user_line
from ..comm import Group, agree
from ..state import Rank
from .lineage import MODULUS

_ALL_UP_TO, _SAMPLED = 4096, 1024  # elements
_STEP = 2**31 - 1  # A prime, so that no row length hides a column from the sample.


@lru_cache(maxsize=64)
def _positions(size: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.arange(min(size, _SAMPLED), device=device) * _STEP % size


def _sample(tensor: Tensor, whole: bool) -> Tensor:
    """The bits of some elements, whatever the strides and the type."""
    data = torch.detach(tensor).resolve_conj().resolve_neg()
    data = torch.view_as_real(data) if data.is_complex() else data
    bits, size = data.view(INTEGERS[data.itemsize]), data.numel()
    if whole or size <= _ALL_UP_TO:
        return bits.contiguous()
    return bits.take(_positions(size, bits.device))


class _OnDevice:
    """The inputs since the last comparison. Reading a GPU's digest would wait for the GPU."""

    def __init__(self) -> None:
        self.calls = 0
        self.total: Tensor | int = 0


def digest(tensor: Tensor, whole: bool) -> int:
    """Of the shape, and of the values if they are on the host or if all are wanted."""
    shape = hash(tuple(tensor.shape))
    if tensor.layout is not torch.strided or tensor.is_meta or not (tensor.is_cpu or whole):
        return shape % MODULUS
    return (shape + zlib.crc32(_sample(tensor, whole).cpu().numpy().data)) % MODULUS


@host_call(Effect.READS)
def note_call(rank: Rank, inputs: list[Tensor]) -> None:
    """Add a finished call's inputs on a GPU to a checksum that stays on the GPU."""
    kept = rank.caches[_OnDevice]
    kept.calls += 1
    for tensor in inputs:
        if tensor.layout is torch.strided:
            kept.total = _sample(tensor, False).sum().add(kept.total, alpha=3)


def compare_calls(rank: Rank, group: Group | None = None) -> None:
    """Raise if the ranks have made as many calls, but on other inputs. It waits for the GPU."""
    kept = rank.caches[_OnDevice]
    found = agree(rank.transport, "compares its inputs", (kept.calls, int(kept.total)), group)
    if len({calls for calls, _ in found}) == 1 < len(set(found)):
        raise ParallelError(
            f"Before {user_line()}, the ranks have passed different full batches, so their weights "
            "are wrong. Give every rank the same data, and let none skip a batch. "
            "MSTORCH_CHECK_COLLECTIVES=1 names the first call that differs."
        )
    del rank.caches[_OnDevice]
