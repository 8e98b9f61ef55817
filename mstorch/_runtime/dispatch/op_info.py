"""What a torch function does besides computing a result, from its schema and its name.

Only what is listed here is harmless. Anything else gets global values, and is watched for writes.
"""

import inspect
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import Args, Function, Kwargs, tensors_in
from ..base.kernel_facts import STATISTICS
from ..base.torch_private import schemas_of


class Access(Enum):
    """How a function that computes nothing touches its first argument."""

    SHARED = "the answer is the same for a shard and for the global tensor"
    RESOLVED = "likewise, once nothing is pending"
    STRIDES = "the answer depends on the strides of one device"
    MEMORY = "it hands out the tensor's memory"
    ASSIGNS = "it sets an attribute to a tensor's value"


_METHODS = {
    Access.SHARED: """dim ndimension element_size is_floating_point is_complex get_device _is_view
        is_inference is_shared is_pinned has_names is_signed is_conj is_neg is_coalesced sparse_dim
        dense_dim result_type __hash__ __dir__ _has_compatible_shallow_copy_type _is_zerotensor
        register_post_accumulate_grad_hook __delete__""",
    Access.RESOLVED: "share_memory_ record_stream requires_grad_ retain_grad detach_",
    Access.STRIDES: """stride storage_offset is_contiguous dim_order sym_stride sym_storage_offset
        sym_is_contiguous""",
    Access.MEMORY: """data_ptr const_data_ptr untyped_storage storage _typed_storage __dlpack__
        is_set_to""",
}
_ATTRIBUTES = {
    Access.SHARED: """dtype device layout ndim itemsize requires_grad is_leaf grad_fn name names
        grad_dtype output_nr retains_grad volatile is_cpu is_cuda is_meta is_sparse is_sparse_csr
        is_quantized is_nested is_mkldnn is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan
        _version _cdata _backward_hooks _post_accumulate_grad_hooks _grad_fn _grad grad""",
    Access.MEMORY: "__cuda_array_interface__ _base",
}
_ASSIGNED = "data grad _grad"
_FACTORIES = "new new_zeros new_ones new_empty new_full new_empty_strided new_tensor"
_RESHAPES_IN_PLACE = """t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ resize_ resize_as_
    set_ as_strided_"""
_WRITING_OPERATORS = "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor"
_WRITING_OPERATORS += " ilshift irshift"
_RANDOM_IN_PYTHON = ["dropout", "gumbel_softmax", "multi_head_attention", "fractional_max_pool"]
_RANDOM_IN_PYTHON += ["uniform_", "normal_"]


class OpInfo(NamedTuple):
    access: Access | None  # None if it computes something
    is_factory: bool = False  # it takes only the type and device of its first argument
    makes_like: bool = False  # it takes the shape too
    is_inplace: bool = False  # it changes its first tensor
    reshapes: bool = False  # it changes the shape too
    is_random: bool = False
    writes: tuple[tuple[int, str], ...] = ()  # the positions and names of what else it may change
    is_opaque: bool = False  # it has no schema, so only its effect tells what it changes
    may_alias: bool = False


def name_of_function(func: Function) -> str:
    """An attribute's getter or setter has the attribute's name, and an overload its operator's."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        owner = func.__self__  # type: ignore[attr-defined]
        return getattr(getattr(owner, "fget", owner), "__name__", "")
    return name.partition(".")[0]


def _access(func: Function, name: str) -> Access | None:
    kind = getattr(func, "__name__", "")
    if kind == "__set__":
        return Access.ASSIGNS if name in _ASSIGNED.split() else Access.SHARED
    table = _ATTRIBUTES if kind == "__get__" else _METHODS
    return next((access for access, names in table.items() if name in names.split()), None)


def _written(func: Function, name: str) -> list[tuple[int, str]]:
    """The positions and names of the parameters that some form of the function changes."""
    if inspect.isfunction(func):
        words = inspect.signature(func, follow_wrapped=False).parameters
        return [(i, word) for i, word in enumerate(words) if word in STATISTICS]
    found = {
        (i, arg.name)
        for schema, _ in schemas_of(func, name)
        for i, arg in enumerate(schema.arguments)
        if (arg.alias_info and arg.alias_info.is_write) or arg.name in STATISTICS
        if not arg.is_out or hasattr(func, "op")  # For torch's own functions, `out=` is apart.
    }
    return sorted(found)


@lru_cache(maxsize=4096)
def op_info(func: Function) -> OpInfo:
    name = name_of_function(func)
    if access := _access(func, name):
        return OpInfo(access)
    schemas = schemas_of(func, name)
    is_operator = name.endswith("__")
    is_inplace = (
        name.strip("_") in _WRITING_OPERATORS.split() if is_operator else name.endswith("_")
    )
    is_seeded = any(torch.Tag.nondeterministic_seeded in tags for _, tags in schemas)
    has_alias = any(result.alias_info for schema, _ in schemas for result in schema.returns)
    return OpInfo(
        access=None,
        is_factory=name in _FACTORIES.split(),
        makes_like=name.endswith("_like"),
        is_inplace=is_inplace,
        reshapes=name in _RESHAPES_IN_PLACE.split(),
        is_random=is_seeded or any(part in name for part in _RANDOM_IN_PYTHON),
        writes=tuple(place for place in _written(func, name) if place[0] or not is_inplace),
        is_opaque=not schemas or inspect.isfunction(func),
        may_alias=has_alias or name.startswith("atleast_"),
    )


def written(func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that a call is declared to change, besides the first of an in-place function."""
    places = op_info(func).writes
    return tensors_in([args[i] if i < len(args) else kwargs.get(name) for i, name in places])
