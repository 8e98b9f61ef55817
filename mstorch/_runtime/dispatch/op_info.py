"""What can be told about a torch function from its name."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..base import Function

# Questions whose answer is the same for a shard and the global tensor, or is about
# this rank's memory.
_METADATA = """dim ndimension element_size is_contiguous stride storage_offset is_floating_point
    is_complex get_device _is_view is_inference is_shared is_pinned has_names is_signed is_conj
    is_neg is_coalesced sparse_dim dense_dim result_type __hash__ __dir__
    _has_compatible_shallow_copy_type register_post_accumulate_grad_hook __set__ __delete__"""
_NEEDS_DATA = """data_ptr untyped_storage storage _typed_storage share_memory_ record_stream
    requires_grad_ retain_grad detach_"""
_COMPUTED_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag"}
_FACTORIES = "new new_zeros new_ones new_empty new_full new_empty_strided new_tensor"
_RESHAPES_IN_PLACE = """t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_
    set_ as_strided_"""
_WRITING_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor"
_WRITING_OPERATORS += " ilshift irshift"
_RANDOM_IN_PYTHON = ("dropout", "gumbel_softmax", "multi_head_attention", "fractional_max_pool")


class OpInfo(NamedTuple):
    is_metadata: bool  # it reads or sets metadata and computes nothing
    needs_data: bool  # it does so only once nothing is pending
    is_factory: bool  # it takes only the type and device of its first argument
    makes_like: bool  # it takes the shape too
    is_inplace: bool  # it changes its first tensor
    reshapes: bool  # it changes the shape too
    is_random: bool


def _draws(name: str) -> bool:
    if any(part in name for part in (*_RANDOM_IN_PYTHON, "uniform_", "normal_")):
        return True
    packet = name.isidentifier() and name[:2] != "__" and getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, n) for n in packet.overloads()] if packet else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@lru_cache(maxsize=4096)
def op_info(func: Function) -> OpInfo:
    name = getattr(func, "__name__", "")
    needs_data = name in _NEEDS_DATA.split()
    is_metadata = needs_data or name in _METADATA.split()
    if name == "__get__":
        is_metadata = getattr(func.__self__, "__name__", "") not in _COMPUTED_ATTRIBUTES  # type: ignore[attr-defined]
    is_inplace = name.endswith("_") and not is_metadata
    if name.endswith("__"):
        is_inplace = name.strip("_") in _WRITING_OPERATORS.split()
    makes = name in _FACTORIES.split(), name.endswith("_like")
    writes = is_inplace, name in _RESHAPES_IN_PLACE.split()
    return OpInfo(is_metadata, needs_data, *makes, *writes, not is_metadata and _draws(name))
