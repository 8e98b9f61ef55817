"""A dry run computes on shadows: meta tensors that stand for the user's, which stay untouched."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .errors import ParallelError, user_line
from .lazy import Lazy
from .rank import Rank
from .rule import Function
from .shard import Shard, is_cut, whole_shape
from .tree import tensors_in

SMALL = 4096  # a constant of at most this many elements keeps its values

_READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "__array__"}


class Shadows:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.twins: dict[int, tuple[Tensor, Tensor]] = {}  # holding the original keeps its id

    def known(self, tensor: Tensor) -> Tensor:
        return self.twins[id(tensor)][1] if id(tensor) in self.twins else tensor

    def meta(self, tensor: Any) -> Any:
        """A meta tensor like this one: in the same layout if the world is the same."""
        layout = getattr(tensor, "_layout", None)
        layout = layout if layout and layout.world == self.rank.world else None
        shape = layout.local_shape(self.rank.index) if layout else whole_shape(tensor)
        twin: Any = torch.empty(shape, dtype=tensor.dtype, device="meta")
        twin.requires_grad_(tensor.requires_grad)
        if isinstance(tensor, Shard):
            twin.__class__ = type(tensor)
            vars(twin).update(vars(tensor), _layout=layout, _pending=None, _stand_ins=())
        return twin

    def of(self, tensor: Tensor, force: bool = False) -> Any:
        """The shadow of a tensor, or a small constant itself."""
        twin = self.known(tensor)
        if twin.is_meta or (not force and _is_constant(twin)):
            return twin
        self.twins[id(tensor)] = tensor, self.meta(twin)
        return self.known(tensor)

    def renew(self, tensor: Tensor) -> Any:
        """A shadow of its own for an input, even if that is another dry run's shadow."""
        return self.twins.setdefault(id(tensor), (tensor, self.meta(tensor)))[1]

    def swap(self, tensors: Sequence[Tensor], writes: bool, moves: bool) -> list[Any]:
        """The tensors on which to run an operator."""
        twins = [self.of(tensor) for tensor in tensors]
        if moves or any(twin.is_meta for twin in twins):
            if writes:
                twins[0] = self.of(tensors[0], force=True)
            return [twin if twin.is_meta else self.meta(twin) for twin in twins]
        if writes and twins[0] is tensors[0]:
            twins[0] = torch.clone(tensors[0])
            self.twins[id(tensors[0])] = tensors[0], twins[0]
        return twins

    def create(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A factory's result: real if it is small."""
        try:
            sketch = func(*args, **{**kwargs, "device": "meta"})
        except (TypeError, RuntimeError):  # It is no factory.
            return func(*args, **kwargs)
        if isinstance(sketch, Tensor) and (sketch.numel() > SMALL or sketch.requires_grad):
            return sketch
        return func(*args, **kwargs)

    def compute(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        if not any(tensor.is_meta for tensor in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        if name in ("cpu", "cuda"):
            return args[0]
        if name == "to":
            dtypes = [v for v in (*args[1:], *kwargs.values()) if isinstance(v, torch.dtype)]
            return args[0].to(*dtypes) if dtypes else args[0]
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


def _is_constant(tensor: Any) -> bool:
    if getattr(tensor, "_on_host", False):
        return True
    variable = tensor.requires_grad or getattr(tensor, "_is_param", False) or is_cut(tensor)
    lazy = isinstance(getattr(tensor, "_pending", None), Lazy)
    return not variable and not lazy and prod(whole_shape(tensor)) <= SMALL
