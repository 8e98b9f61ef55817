"""Giving a parameter its layout, once, at its first real use."""

from typing import cast
from weakref import ref

import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import is_function_input, lasting_like, no_dispatch, strided_like
from ..base.torch_private import run_engine
from ..data_parallel import stored_layout
from ..redistribute import redistribution
from ..state import Rank
from ..tensor import (
    ShardedTensor,
    consistency,
    deferred_init_of,
    dtensor,
    geometry,
    held_layout,
    home,
    is_sharded,
    is_unplaced,
    layout_of,
    lineage,
    raw_grad,
    replace_data,
    tag,
)


def place(rank: Rank, parameter: ShardedTensor, layout: Layout) -> None:
    """Shard a parameter that the ranks agree on."""
    if not parameter._state.agreed:
        consistency.same_values(rank, {parameter.name or "": parameter})
    # An autograd.Function that is running on it has noted its shape, which must then stay.
    noted = is_function_input(parameter)
    layout = held_layout(rank, parameter) if noted else stored_layout(rank, parameter, layout)
    shard_in_place(rank, parameter, layout)
    if layout.axes:
        rank.mesh.updates += 1
        dtensor.open_groups(rank, layout)


def shard_in_place(rank: Rank, leaf: Tensor, layout: Layout) -> None:
    """Keep only this rank's shard of a leaf, which holds that. An initializer draws no more."""
    assert isinstance(leaf, ShardedTensor)
    leaf._lineage = leaf._lineage or lineage.named(getattr(leaf, "name", None) or "")
    device, box = home(rank, leaf), layout.box(rank.index)
    with torch.inference_mode(False), torch.no_grad():
        order = geometry.preserved(leaf) if leaf.ndim > 1 and not leaf.is_contiguous() else None
        grad, before = raw_grad.__get__(leaf), held_layout(rank, leaf)
        if init := deferred_init_of(leaf):
            data = init.draw(leaf, box, device)
        elif layout.axes or device != leaf.device:
            corner = (span.start for span in before.box(rank.index))
            own = leaf[tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, corner))]
            data = lasting_like(leaf, layout.local_shape(rank.index), device).copy_(own)
        else:
            leaf._layout = layout
            return
        raw_grad.__set__(leaf, None)
        replace_data(leaf, data, layout)
        leaf._geometry = order if layout.axes else None
        if grad is not None:
            grad = redistribution(rank, before, layout)(grad).to(device, copy=True)
            raw_grad.__set__(leaf, strided_like(grad, data))


class UnplacedReads(list[Tensor]):
    """The parameters that a step has read without placing them. Its end makes them replicated."""


class _StandIns(list["ref[Tensor]"]):
    """The leaves that were read in place of a parameter before it had a layout."""


def stand_in(rank: Rank, parameter: Tensor) -> Tensor:
    """What to read in place of a parameter that may still be sharded before backward runs."""
    if not (rank.config.global_view and is_unplaced(parameter)):
        return parameter
    if rank.step and not rank.step.backward:
        rank.step.parts[UnplacedReads].append(parameter)
    if not (parameter.requires_grad and torch.is_grad_enabled()) or rank.world == 1:
        return parameter

    def hand_on(leaf: Tensor) -> None:
        with no_dispatch():
            grad, leaf.grad = raw_grad.__get__(leaf), None
            plan = redistribution(rank, held_layout(rank, leaf), held_layout(rank, parameter))
            run_engine([parameter], [plan(grad)], False, torch.is_grad_enabled(), (), True)

    leaf = torch.detach(parameter).requires_grad_()
    leaf.register_post_accumulate_grad_hook(hand_on)
    known = cast(ShardedTensor, parameter)._state.caches[_StandIns]
    known[:] = map(ref, [*stand_ins_of(parameter), leaf])
    return leaf


def stand_ins_of(tensor: Tensor) -> list[Tensor]:
    """The stand-ins that a graph still uses."""
    state = vars(tensor).get("_state")
    refs = state and state.caches.get(_StandIns)
    return [leaf for known in refs if (leaf := known()) is not None] if refs else []


def laid_out_like(rank: Rank, state: Tensor, parameter: Tensor) -> Tensor:
    """Optimizer state in its parameter's layout. Replicated state is sharded when it is met."""
    layout, held = held_layout(rank, parameter), held_layout(rank, state)
    if held is not layout or is_unplaced(state) != is_unplaced(parameter):
        if not isinstance(state, ShardedTensor):
            tag(state, None)
        if is_sharded(state):
            shard = redistribution(rank, held, layout)(torch.detach(state))
            replace_data(state, shard.clone(), layout_of(parameter))
        elif layout_of(parameter):
            shard_in_place(rank, state, layout)
    return state
