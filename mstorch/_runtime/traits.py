"""What can be told about a torch function from its name."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch

from .rule import Function

# Questions whose answer is the same for a shard and the whole, or is about this rank's memory.
_ASKS = """dim ndimension element_size is_contiguous stride storage_offset is_floating_point
    is_complex get_device _is_view is_inference is_shared is_pinned has_names is_signed is_conj
    is_neg is_coalesced sparse_dim dense_dim result_type __hash__ __dir__
    _has_compatible_shallow_copy_type register_post_accumulate_grad_hook __set__ __delete__"""
_ASKS_FINISHED = """data_ptr untyped_storage storage _typed_storage share_memory_ record_stream
    requires_grad_ retain_grad detach_"""
_COMPUTED_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}
_MAKES = "new new_zeros new_ones new_empty new_full new_empty_strided"
_RESHAPES_IN_PLACE = """t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_
    set_ as_strided_"""
_WRITING_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor"
_WRITING_OPERATORS += " ilshift irshift"
_RANDOM_IN_PYTHON = ("dropout", "gumbel_softmax", "multi_head_attention", "fractional_max_pool")


class Traits(NamedTuple):
    asks: bool  # it reads or sets metadata and computes nothing
    finishes: bool  # it does so only once the tensor owes nothing
    makes: bool  # it takes only the type and device of its first argument
    writes: bool  # it changes its first tensor in place
    reshapes: bool  # it does so to the shape
    random: bool


def _draws(name: str) -> bool:
    if any(part in name for part in (*_RANDOM_IN_PYTHON, "uniform_", "normal_")):
        return True
    packet = (
        getattr(torch.ops.aten, name, None) if name.isidentifier() and name[:2] != "__" else None
    )
    overloads = [getattr(packet, n) for n in packet.overloads()] if packet else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@lru_cache(maxsize=4096)
def traits_of(func: Function) -> Traits:
    name = getattr(func, "__name__", "")
    finishes = name in _ASKS_FINISHED.split()
    asks = finishes or name in _ASKS.split()
    if name == "__get__":
        asks = getattr(func.__self__, "__name__", "") not in _COMPUTED_ATTRIBUTES  # type: ignore[attr-defined]
    if name.endswith("__"):
        writes = name.strip("_") in _WRITING_OPERATORS.split()
    else:
        writes = name.endswith("_") and not asks
    reshapes = name in _RESHAPES_IN_PLACE.split()
    return Traits(
        asks, finishes, name in _MAKES.split(), writes, reshapes, not asks and _draws(name)
    )
