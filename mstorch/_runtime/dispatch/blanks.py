"""A tensor that a step makes in order to fill it, such as a cache, is sharded like its contents."""

from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..._sharding import signature as signatures
from ..._sharding.layout import Layout
from ..base import Function, tensors_in
from ..base.torch_private import is_only_user_of_memory
from ..state import Rank
from ..tensor import held_layout, layout_of, replace_data, tag
from .inplace import has_copies
from .op_plan import OpCall, bind

_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
_FACTORIES |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full}


class _Blanks(WeakValueDictionary[int, Tensor]):
    """Those of the running step, by id."""


def note_blank(rank: Rank, func: Function, result: object) -> None:
    if func in _FACTORIES and (step := rank.step) and step.config.global_view and rank.world > 1:
        step.parts[_Blanks].update((id(tensor), tensor) for tensor in tensors_in(result))


def _layout_of_contents(rank: Rank, call: OpCall) -> Layout | None:
    """The target's layout in which it takes a sharded operand with no communication."""
    held = [held_layout(rank, tensor) for tensor in call.tensors]
    if not any(layout.axes for layout in held):
        return None
    if not (signature := bind(call.func, call.args, call.kwargs, None)):
        return None
    dims = signature.inputs[0]
    free = {dim.factor for dim in dims if dim.factor} - signature.custom
    for theirs, layout in zip(signature.inputs[1:], held[1:]):
        cuts = {
            dim.factor: dim.factor_cut(cut, signature.sizes[dim.factor])
            for dim, cut in zip(theirs, layout.cuts)
            if dim.factor and dim.factor in free and cut.axes and not layout.in_use
        }
        if cuts:
            return signatures.layout_of(dims, cuts, rank.world)
    return None


def shard_blank(rank: Rank, call: OpCall, given: Tensor) -> bool:
    """Before an in-place call on `given`. Returns whether a blank would be sharded by such a call.

    Nobody can tell the difference unless another tensor shares its memory. One that gains a
    gradient is an activation, and stays as a search has planned it.
    """
    target, step = call.tensors[0], rank.step
    if not step or layout_of(target) or not (layout := _layout_of_contents(rank, call)):
        return False
    is_tracked = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
    if step.parts[_Blanks].get(id(given)) is not given or is_tracked or call.strategy:
        return True
    is_shared = id(given) in step.copies or has_copies(rank, given) or given.requires_grad
    if not is_shared and is_only_user_of_memory(given) and given.is_contiguous():
        with torch.inference_mode(target.is_inference()):
            shard = target[layout.box(rank.index)].clone(memory_format=torch.contiguous_format)
            replace_data(tag(target, None), shard, layout)
        if target is not given:  # In a dry run, its later uses must be dispatched too.
            tag(given, None)
    return True
