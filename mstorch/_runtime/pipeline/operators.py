"""Which calls between the stages' modules are units, and which of those depend on values."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..base import Args, Function, Kwargs, ParallelError, tensors_in, user_line
from ..base.torch_private import schemas_of
from ..dispatch import Access, name_of_function, op_info
from .ghosts import ghost_of
from .units import UnitCall

_DATA_DEPENDENT = torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output
_READS = """item tolist numpy equal allclose is_nonzero argwhere unique unique_consecutive __bool__
    __int__ __float__ __complex__ __index__ __contains__ __array__ data_ptr"""
_TAKE_SIZES = "repeat_interleave", "tensor_split"  # as numbers, or in a tensor
_NEED_THE_GRAPH = "backward", "grad", "retain_grad"


def _sets_requires_grad(func: Function) -> bool:
    return getattr(func, "__name__", "") == "__set__" and name_of_function(func) == "requires_grad"


def is_unit(func: Function, args: Args, staged: Sequence[Tensor]) -> bool:
    """`staged` are the ghosts and weights among its arguments."""
    info = op_info(func)
    if info.access is Access.SHARED:
        return _sets_requires_grad(func) and ghost_of(args[0]) is not None
    return not (info.is_factory and len(staged) == 1 and staged[0] is args[0])


@lru_cache(maxsize=4096)
def _reads_values(func: Function) -> bool:
    name = name_of_function(func)
    tags = (tag for _, tags in schemas_of(func, name) for tag in tags)
    return name in _READS.split() or any(tag in _DATA_DEPENDENT for tag in tags)


def _is_number(tensor: Tensor) -> bool:
    """It may be taken as a size, or as the end of a slice."""
    return not (tensor.ndim or tensor.is_floating_point() or tensor.dtype == torch.bool)


def operator_call(func: Function, run: Function, args: Args, kwargs: Kwargs) -> UnitCall:
    name, tensors = name_of_function(func), tensors_in((args, kwargs))
    if name in _NEED_THE_GRAPH:
        raise ParallelError(
            f"{name} at {user_line()} needs a graph that spans pipeline stages. Call it inside one "
            "stage's module, or outside the pipeline."
        )
    return UnitCall(name, run, args, kwargs, reads_values=_depends_on_values(func, args, tensors))


def _depends_on_values(func: Function, args: Args, tensors: Sequence[Tensor]) -> bool:
    """Whether the result's shape may, or the result is no tensor."""
    name = name_of_function(func)
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        ends = [(part.start, part.stop, part.step) for part in index if isinstance(part, slice)]
        return bool(tensors_in(ends)) or any(t.dtype == torch.bool for t in tensors[1:])
    if name in _TAKE_SIZES:
        return len(tensors) > 1 or len(args) == 1
    if name == "where":
        return len(args) == len(tensors) == 1
    has_size = not name.startswith("__") and any(map(_is_number, tensors[1:]))
    return has_size or _reads_values(func)
