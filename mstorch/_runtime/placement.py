"""Giving a parameter its layout, once, at its first real use."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Layout
from . import agreement
from .functions import is_function_input
from .lazy import Lazy
from .moves import move_between
from .rank import Rank
from .shard import Shard, held_layout, home, is_cut, lasting, layout_of, raw_grad, replace_data, tag
from .storage import stored_layout
from .torch_private import no_dispatch, run_engine


def is_unplaced(tensor: Tensor) -> bool:
    return isinstance(tensor, Shard) and tensor._is_param and tensor._layout is None


def place(rank: Rank, parameter: Any, layout: Layout) -> None:
    """Cut a parameter that the ranks agree on, and open the groups that `state_dict` needs."""
    if not parameter._agreed:
        agreement.same_values(rank, {parameter.name: parameter})
    if is_function_input(parameter):  # It must keep the shape that the Function has noted.
        layout = held_layout(rank, parameter)
    else:
        layout = stored_layout(rank, parameter, layout)
    cut_in_place(rank, parameter, layout)
    if layout.axes:
        for axis in layout.mesh_axes:
            rank.transport.process_group((axis,))


def cut_in_place(rank: Rank, leaf: Any, layout: Layout) -> None:
    """Keep only this rank's shard of a whole leaf. A lazy one draws no more than that."""
    device, box = home(rank, leaf), layout.box(rank.index)
    with torch.inference_mode(False), torch.no_grad():
        grad = raw_grad.__get__(leaf)
        if isinstance(leaf._pending, Lazy):
            data = leaf._pending.draw(leaf, box, device)
        elif layout.axes or device != leaf.device:
            data = lasting(layout.local_shape(rank.index), leaf.dtype, device).copy_(leaf[box])
        else:
            leaf._layout = layout
            return
        whole = held_layout(rank, leaf)
        raw_grad.__set__(leaf, None)
        replace_data(leaf, data, layout)
        if grad is not None:
            raw_grad.__set__(
                leaf, move_between(rank, whole, layout).apply(grad).to(device, copy=True)
            )


def stand_in(rank: Rank, parameter: Any) -> Tensor:
    """A whole leaf to read in place of a parameter that may be cut before backward runs."""
    if rank.call and not rank.call.backward:
        rank.call.unplaced.append(parameter)
    if not (parameter.requires_grad and torch.is_grad_enabled()) or rank.world == 1:
        return parameter
    leaf = torch.detach(parameter).requires_grad_()

    def hand_on(leaf: Tensor) -> None:
        with no_dispatch():
            grad, leaf.grad = leaf.grad, None
            assert grad is not None
            grad = move_between(rank, held_layout(rank, leaf), held_layout(rank, parameter)).apply(
                grad
            )
            run_engine((parameter,), (grad,), False, torch.is_grad_enabled(), (), True)

    leaf.register_post_accumulate_grad_hook(hand_on)
    parameter._stand_ins = tuple(map(weakref.ref, (*stand_ins_of(parameter), leaf)))
    return leaf


def stand_ins_of(tensor: Tensor) -> list[Tensor]:
    """The stand-ins that a graph still uses."""
    refs = getattr(tensor, "_stand_ins", None)
    return [leaf for ref in refs if (leaf := ref()) is not None] if refs else []


def laid_out_like(rank: Rank, state: Any, parameter: Any) -> Any:
    """Optimizer state in its parameter's layout: whole state is cut when it is first met."""
    layout = held_layout(rank, parameter)
    if held_layout(rank, state) is not layout or is_unplaced(state) != is_unplaced(parameter):
        if not isinstance(state, Shard):
            tag(state, None)
        if is_cut(state):
            whole = move_between(rank, state._layout, layout).apply(torch.detach(state))
            replace_data(state, whole.clone(), layout_of(parameter))
        elif layout_of(parameter):
            cut_in_place(rank, state, layout)
    return state
