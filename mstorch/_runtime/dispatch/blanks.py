"""A tensor that is there to be filled, such as a cache, is sharded like its contents.

That is one which the step has made, or one inside an object that the step was given.
"""

from itertools import islice
from types import ModuleType
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ..._sharding import signature as signatures
from ..._sharding.layout import Layout
from ..base import Function, tensors_in
from ..base.torch_private import is_only_user_of_memory
from ..state import Rank, StepContext
from ..tensor import held_layout, layout_of, replace_data, tag
from .inplace import has_copies
from .op_plan import OpCall, bind

_FACTORIES = {torch.zeros, torch.ones, torch.empty, torch.full}
_FACTORIES |= {Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full}
_MOST_PARTS = 8192  # An argument may lead to a whole dataset.


class _Blanks(WeakValueDictionary[int, Tensor]):
    """The running step's tensors that are there to be filled, by id."""

    has_given = False  # whether it has those inside the step's arguments yet


def _is_blank(step: StepContext, tensor: Tensor) -> bool:
    blanks = step.parts[_Blanks]
    if id(tensor) not in blanks and not blanks.has_given:
        blanks.has_given = True
        blanks.update((id(held), held) for held in _inside_objects(step.arguments))
    return blanks.get(id(tensor)) is tensor


def _inside_objects(arguments: object) -> list[Tensor]:
    """The tensors among objects' attributes. A module's stay as they are: they are its state."""
    found, seen, queue = [], set(), [(arguments, False)]
    for item, is_inside in queue:
        if id(item) in seen or callable(item) or isinstance(item, (ModuleType, nn.Parameter)):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found += [item] * is_inside
        elif isinstance(item, (tuple, list, dict)):
            parts = item.values() if isinstance(item, dict) else item
            queue += [(part, is_inside) for part in islice(parts, max(_MOST_PARTS - len(queue), 0))]
        else:
            queue.append((getattr(item, "__dict__", None), True))
    return found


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
    if is_tracked or call.strategy or not _is_blank(step, given):
        return True
    is_shared = id(given) in step.copies or has_copies(rank, given) or given.requires_grad
    if not is_shared and is_only_user_of_memory(given) and given.is_contiguous():
        with torch.inference_mode(target.is_inference()):
            shard = target[layout.box(rank.index)].clone(memory_format=torch.contiguous_format)
            replace_data(tag(target, None), shard, layout)
        if target is not given:  # In a dry run, its later uses must be dispatched too.
            tag(given, None)
    return True
