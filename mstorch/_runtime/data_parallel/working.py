"""Working copies: a weight's shard in the type that a model computes in, and on its device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..base import ParallelError, no_dispatch, upload, user_line
from ..base.torch_private import quick_apply, version_of
from ..state import Rank
from ..tensor import ShardedTensor, is_offloaded, tag
from .dropping import drop_after_use
from .prefetch import Prefetcher


class _WorkingCopies(dict[int, tuple[Tensor, int]]):
    """A step has this part once it has made a copy. It holds those that autograd keeps anyway."""


class _WorkingCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, weight: Tensor, made: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)  # The mirror usually takes the gradient straight home.
        vars(ctx)["home"] = weight.device, weight.dtype
        return torch.detach(made[0])

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor | None) -> tuple[Tensor | None, None]:
        with no_dispatch():
            return None if grad is None else grad.to(*vars(ctx)["home"]), None


_attach = quick_apply(_WorkingCopy)


def form_in_use(
    rank: Rank, weight: Tensor, dtype: torch.dtype | None
) -> tuple[torch.device, torch.dtype]:
    """Where, and in which type, a model that computes in `dtype` uses a weight."""
    device = rank.device if is_offloaded(weight) and not weight.is_meta else weight.device
    return device, dtype if dtype and weight.is_floating_point() else weight.dtype


def working_copy(rank: Rank, weight: ShardedTensor, dtype: torch.dtype | None) -> Tensor:
    """A placed weight as a step uses it. It keeps its layout. Dispatch must be off."""
    form, step, layout = form_in_use(rank, weight, dtype), rank.step, weight._layout
    if form == (weight.device, weight.dtype):
        return weight
    known = step.parts[_WorkingCopies] if step else _WorkingCopies()
    tracked, version = torch.is_grad_enabled(), version_of(weight)
    if tracked and id(weight) in known and known[id(weight)][1] == version:
        return known[id(weight)][0]
    copy = _new_copy(rank, weight, *form)
    is_stored = is_offloaded(weight) or (layout and layout.in_use)
    if tracked and step and not (step.backward or is_stored):
        known[id(weight)] = copy, version
    return copy


def _new_copy(
    rank: Rank, weight: ShardedTensor, device: torch.device, dtype: torch.dtype
) -> Tensor:
    make = partial(upload, torch.detach(weight), device, dtype)
    ahead = rank.step.parts[Prefetcher].copies.get(id(weight)) if rank.step else None
    data = ahead if ahead is not None and ahead.dtype == dtype else make()
    copy = tag(_attach(weight, [data]), weight._layout)
    vars(copy).update(_original=weight, _lineage=weight._lineage, _geometry=weight._geometry)
    forbid_writes(rank, copy)
    if is_offloaded(weight):
        drop_after_use(copy, weight, make)
    return copy


def original_of(tensor: Tensor) -> Tensor | None:
    """The weight of which a tensor is the working copy, if it is one."""
    return getattr(tensor, "_original", None)


def forbid_writes(rank: Rank, copy: Tensor) -> None:
    """Make the running step refuse writes to this memory, which would not reach the weight."""
    vars(copy.untyped_storage())["_is_working_copy"] = True
    if rank.step:
        rank.step.parts.setdefault(_WorkingCopies, _WorkingCopies())


def check_writes(rank: Rank, targets: Sequence[Tensor]) -> None:
    for target in targets if rank.step and _WorkingCopies in rank.step.parts else ():
        if target.layout is torch.strided and hasattr(target.untyped_storage(), "_is_working_copy"):
            raise lost_write()


def lost_write() -> ParallelError:
    return ParallelError(
        f"The forward pass at {user_line()} writes to a parameter, but has only a gathered or cast "
        "copy of it. Write to it between steps, or make it a buffer."
    )
