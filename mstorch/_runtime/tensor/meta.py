"""A dry run computes on meta tensors that stand for the user's, which stay untouched."""

from collections.abc import Sequence
from copy import copy
from math import prod

import torch
from torch import Tensor

from ..base import Args, Function, Kwargs, ParallelError, tensors_in, user_line
from ..state import Rank
from .deferred_init import deferred_init_of
from .sharded import Role, ShardedTensor, global_shape, is_sharded, layout_of, role_of

SMALL = 4096  # a constant of at most this many elements keeps its values

_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}


class Twins(dict[int, tuple[Tensor, Tensor]]):
    """By id: a tensor of the user's, which is held to keep that id, and the one in its place."""


def known_twin(rank: Rank, tensor: Tensor) -> Tensor:
    return rank.caches[Twins].get(id(tensor), (None, tensor))[1] if rank.is_dry_run else tensor


def _like(rank: Rank, tensor: Tensor) -> Tensor:
    """A meta tensor like this one: in the same layout if the mesh has the same size."""
    layout = layout_of(tensor)
    layout = layout if layout and layout.world == rank.world else None
    shape = layout.local_shape(rank.index) if layout else global_shape(tensor)
    like = torch.empty(shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)
    if isinstance(tensor, ShardedTensor):
        like.__class__ = type(tensor)
        vars(like).update(vars(tensor), _layout=layout, _pending=None, _state=copy(tensor._state))
    return like


def new_twin(rank: Rank, tensor: Tensor) -> Tensor:
    """A meta tensor of its own for `tensor`, even if that is a constant or is on meta itself."""
    known = known_twin(rank, tensor)
    if known is tensor or not known.is_meta:
        rank.caches[Twins][id(tensor)] = tensor, _like(rank, known)
    return known_twin(rank, tensor)


def twin(rank: Rank, tensor: Tensor) -> Tensor:
    """What to use for a tensor. That is itself in a real run, and so is a small constant."""
    if not rank.is_dry_run:
        return tensor
    known = known_twin(rank, tensor)
    return known if known.is_meta or _is_constant(known) else new_twin(rank, tensor)


def operands(rank: Rank, tensors: Sequence[Tensor], inplace: bool, placed: bool) -> list[Tensor]:
    """The tensors on which to run an operator. Constants keep their values among themselves."""
    twins = [twin(rank, tensor) for tensor in tensors]
    if placed or any(t.is_meta for t in twins):
        if inplace and not twins[0].is_meta:
            twins[0] = new_twin(rank, tensors[0])
        return [t if t.is_meta else _like(rank, t) for t in twins]
    if inplace and twins[0] is tensors[0]:
        twins[0] = torch.clone(tensors[0])
        rank.caches[Twins][id(tensors[0])] = tensors[0], twins[0]
    return twins


def compute(func: Function, /, *args: object, **kwargs: object) -> object:
    """A torch call in a dry run."""
    name, tensors = getattr(func, "__name__", ""), tensors_in((args, kwargs))
    if not any(tensor.is_meta for tensor in tensors):
        return func(*args, **kwargs)
    if name in ("cpu", "cuda", "to"):
        dtypes = [v for v in (*args[1:], *kwargs.values()) if isinstance(v, torch.dtype)]
        return tensors[0].to(dtypes[0]) if dtypes else tensors[0]
    try:
        if name not in _READS:
            return func(*args, **kwargs)
    except RuntimeError as error:
        if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            raise
    raise ParallelError(
        f"{name.strip('_')} at {user_line()} needs a tensor's values, and a dry run has only "
        "shapes. Run the net under mstorch.simulate instead."
    )


def create(func: Function, args: Args, kwargs: Kwargs) -> object:
    """A factory's result in a dry run: real if it is small."""
    try:
        sketch = func(*args, **{**kwargs, "device": "meta"})
    except (TypeError, RuntimeError):  # It is no factory.
        return func(*args, **kwargs)
    large = isinstance(sketch, Tensor) and (sketch.numel() > SMALL or sketch.requires_grad)
    return sketch if large else func(*args, **kwargs)


def _is_constant(tensor: Tensor) -> bool:
    if role_of(tensor) is Role.HOST_COUNTER:
        return True
    variable = tensor.requires_grad or getattr(tensor, "_is_param", False) or is_sharded(tensor)
    return not (variable or deferred_init_of(tensor)) and prod(global_shape(tensor)) <= SMALL
