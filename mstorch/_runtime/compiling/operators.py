"""The custom operators through which a compiled graph reaches the other ranks and draws masks."""

from __future__ import annotations

import itertools
from typing import ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..base import Map, no_dispatch
from ..base.torch_private import shares_storage
from ..tensor.rng import fill_mask


class Communication:
    """A linear communication and its adjoint. A graph can hold only its number."""

    by_number: ClassVar[WeakValueDictionary[int, Communication]] = WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, there: Map, back: Map) -> None:
        self.maps, self.number = (there, back), next(self._numbers)
        self.by_number[self.number] = self


@torch.library.custom_op("mstorch::redistribute", mutates_args=())
def _redistribute(
    x: Tensor, turn: Tensor, communication: int, backward: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    """Each takes the `turn` of the one before, so that no rank's compiler reorders or drops it."""
    with no_dispatch(), torch.no_grad():
        result = Communication.by_number[communication].maps[backward](x)
        if result.storage_offset() or not result.is_contiguous() or shares_storage(result, x):
            result = result.clone(memory_format=torch.contiguous_format)
        return result, torch.zeros_like(turn)


@_redistribute.register_fake
def _(
    x: Tensor, turn: Tensor, communication: int, backward: bool, shape: list[int]
) -> tuple[Tensor, Tensor]:
    return x.new_empty(shape), torch.empty_like(turn)


def _remember(
    ctx: FunctionCtx,
    inputs: tuple[Tensor, Tensor, int, bool, list[int]],
    output: tuple[Tensor, ...],
) -> None:
    x, _, communication, backward, _ = inputs
    vars(ctx)["adjoint"] = (communication, not backward, list(x.shape)) if x.requires_grad else None
    if not x.requires_grad:
        ctx.mark_non_differentiable(output[0])


def _adjoint(ctx: FunctionCtx, grad: Tensor, turn: Tensor) -> tuple[Tensor | None, ...]:
    adjoint = vars(ctx)["adjoint"]
    return *(redistribute(grad, turn, *adjoint) if adjoint else (None, turn)), None, None, None


_redistribute.register_autograd(_adjoint, setup_context=_remember)


@torch.library.custom_op("mstorch::dropout_mask", mutates_args=())
def _dropout_mask(
    token: Tensor,
    starts: list[int],
    sizes: list[int],
    shape: list[int],
    keep: float,
    kept: float,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    box = tuple(slice(start, start + size) for start, size in zip(starts, sizes))
    with no_dispatch():
        mask = torch.empty(sizes, dtype=dtype, device=device)
        return fill_mask(mask, box, tuple(shape), int(token), keep, kept)


@_dropout_mask.register_fake
def _(
    token: Tensor,
    starts: list[int],
    sizes: list[int],
    shape: list[int],
    keep: float,
    kept: float,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return torch.empty(sizes, dtype=dtype, device=device)


redistribute = torch.ops.mstorch.redistribute.default
dropout_mask = torch.ops.mstorch.dropout_mask.default
