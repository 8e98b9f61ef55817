"""Calls that compute nothing: they ask about a tensor, hand out its memory or set an attribute."""

import torch
from torch import Tensor

from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    frames,
    map_tensors,
    package_of,
    tensors_in,
    user_line,
)
from ..state import Rank
from ..tensor import alias, geometry, is_copy, is_sharded, layout_of, pending_of
from .inplace import gathered, replacement
from .op_info import Access, name_of_function
from .pending import resolved


def access(rank: Rank, how: Access, func: Function, args: Args, kwargs: Kwargs) -> object:
    if how is Access.SHARED:
        if args and pending_of(args[0]):
            args = replacement(args[0]), *args[1:]
        return func(*args, **kwargs)
    if how is Access.STRIDES:
        args, kwargs = map_tensors(_with_true_strides, (args, kwargs))
        return func(*args, **kwargs)
    args = map_tensors(lambda t: resolved(rank, t), args)
    if how is Access.ASSIGNS:
        return func(args[0], _assigned(rank, name_of_function(func), args[1]))
    return _hand_out(func, args, kwargs) if how is Access.MEMORY else func(*args, **kwargs)


class _ShardMemory:
    """A sharded tensor's storage. It tells how much memory this rank holds, and nothing else."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.device = tensor, tensor.device
        self.nbytes = self.size = tensor.untyped_storage().nbytes

    def __getattr__(self, name: str) -> None:
        if not name.startswith("__"):
            require_own_memory(self._tensor, f"A storage's {name}")
        raise AttributeError(name)


def _hand_out(func: Function, args: Args, kwargs: Kwargs) -> object:
    name = name_of_function(func)
    if name == "_base":
        return _base_of(args[0])
    if name == "data_ptr" and is_sharded(args[0]) and _asked_by("peft"):
        # It only compares pointers, to find tied weights. This one is no address, and never 0.
        return -id(args[0].untyped_storage())
    if name == "untyped_storage" and is_sharded(args[0]):
        return _ShardMemory(args[0])
    for tensor in tensors_in(args):
        require_own_memory(tensor, name.strip("_"))
    return func(*args, **kwargs)


def _asked_by(package: str) -> bool:
    callers = (name for name in map(package_of, frames()) if name not in ("mstorch", "torch"))
    return next(callers, None) == package


def _with_true_strides(tensor: Tensor) -> Tensor:
    tensor = replacement(tensor)
    is_true = not (is_sharded(tensor) or is_copy(tensor) or pending_of(tensor))
    return tensor if is_true or tensor.layout is not torch.strided else geometry.sketch(tensor)


def require_own_memory(tensor: Tensor, what: str) -> None:
    """Refuse to hand out memory that is not the global tensor's."""
    if is_sharded(tensor):
        raise ParallelError(
            f"{what} at {user_line()} would hand out this rank's shard of a tensor that is sharded "
            f"as {layout_of(tensor)}. Use full_tensor() for the value, or to_local() for the shard."
        )
    if is_copy(tensor):
        raise ParallelError(
            f"{what} at {user_line()} would hand out a view that came from other ranks, where "
            "writes cannot reach its base. Use clone() first."
        )


def _base_of(tensor: Tensor) -> Tensor | None:
    """An untagged base would be a bare shard."""
    base = tensor
    while is_copy(base):
        base = vars(base)["_source"].base
    root = base._base
    if root is not None and (layout_of(root) or not is_sharded(base)):
        return root
    return None if base is tensor else base


def _assigned(rank: Rank, name: str, value: object) -> object:
    """For a plain tensor's `data` or `grad`. mstorch's tensors have setters of their own."""
    if not isinstance(value, Tensor):
        return value
    if name == "data":
        require_own_memory(value, "Setting a plain tensor's data")
    return alias(gathered(rank, value)) if layout_of(value) else value
