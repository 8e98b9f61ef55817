"""A captured call's arguments, as a key and a list of tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_

import numpy as np
import torch
from torch import Tensor

from ..base import Args, Kwargs, map_distinct
from ..base.torch_private import is_plain_memory
from ..tensor import ShardedTensor, is_copy
from .survey import ATOMS, is_opaque
from .tape import Same

_LONGEST = 4096  # items of a container, or bytes of an array
_SIMPLE = {bool, int, float, str, type(None), torch.dtype, torch.device}
_ITSELF = torch.nn.Module, torch.nn.Parameter, torch.optim.Optimizer


def form_of(tensor: Tensor) -> object:
    return tensor.dtype, Tensor.size(tensor), Tensor.stride(tensor), tensor.device


def sharing(tensors: Sequence[Tensor]) -> tuple[tuple[int, int], ...]:
    """For each tensor, the first that lies in the same memory, and how far from that it starts."""
    firsts: dict[int, tuple[int, int]] = {}
    found = []
    for i, tensor in enumerate(tensors):
        address = Tensor.data_ptr(tensor)
        first, start = firsts.setdefault(id(Tensor.untyped_storage(tensor)), (i, address))
        found.append((first, address - start))
    return tuple(found)


class Arguments:
    """Calls with equal keys differ only in their tensors' values. Dispatch must be off.

    An object that is data, such as a cache, counts by what it holds. A model counts as itself.
    """

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.objects: list[object] = []  # containers too
        self.inside: list[Tensor] = []  # the tensors that an object holds
        self.own: dict[str, object] = {}  # those that count as themselves
        self.places: dict[int, tuple[type, int]] = {}  # in `tensors` or `objects`, by id
        self.obstacle = ""  # why such a call is not replayed
        pairs = (*enumerate(args), *kwargs.items())
        self.parts = {name: self._key(value, False) for name, value in pairs}
        self.key = *self.parts.items(), sharing(self.inside)

    def _key(self, value: object, is_inside: bool) -> object:
        if (kind := type(value)) in _SIMPLE:
            return kind, value
        if id(value) in self.places:
            if is_inside and isinstance(value, Tensor):
                self.inside.append(value)
            return self.places[id(value)]
        if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter):
            return self._tensor(value, is_inside)
        if isinstance(value, (*ATOMS, np.generic)):
            return kind, value
        if isinstance(value, np.ndarray):
            if value.nbytes > _LONGEST:
                self.obstacle = "is given a NumPy array; pass a tensor"
            return value.dtype, value.shape, b"" if self.obstacle else value.tobytes()
        if not _is_data(value):
            self.own[kind.__name__ + "'" * len(self.own)] = value
            return Same(value, id(value))
        return self._data(value, is_inside)

    def _data(self, value: object, is_inside: bool) -> object:
        kind = type(value)
        self.places[id(value)] = object, len(self.objects)
        self.objects.append(value)
        if isinstance(value, (tuple, list)):
            return kind, *[self._key(item, is_inside) for item in value]
        is_dict = isinstance(value, dict)
        table = value if isinstance(value, dict) else vars(value)
        return kind, *table, *[self._key(v, is_inside or not is_dict) for v in table.values()]

    def _tensor(self, tensor: Tensor, is_inside: bool) -> object:
        self.places[id(tensor)], kind = (Tensor, len(self.tensors)), type(tensor)
        self.tensors.append(tensor)
        is_ours = isinstance(tensor, ShardedTensor)
        if tensor.requires_grad:
            self.obstacle = "is given a tensor that needs a gradient; detach it, or capture more"
        elif not ((is_ours or kind is Tensor) and is_plain_memory(tensor)):
            self.obstacle = f"is given a {kind.__name__} that is sparse, or no plain tensor"
            return kind
        if is_inside:
            self.inside.append(tensor)
        if not isinstance(tensor, ShardedTensor):
            return form_of(tensor)
        if tensor._pending or is_copy(tensor):
            self.obstacle = "is given a view that came from other ranks, or a lazy tensor; clone it"
        return form_of(tensor), tensor._layout, tensor._geometry

    def has_changed(self) -> bool:
        now = Arguments(self.args, self.kwargs)
        return now.key != self.key or not all(map(is_, now.tensors, self.tensors))

    def told_apart(self) -> "Arguments":
        """The same values, where no argument shares a storage with another or with the model.

        Its memory stays the same. So a tape knows what it has read through which argument.
        """
        kept = set(map(id, self.inside))

        def apart(tensor: Tensor) -> Tensor:
            is_own = id(tensor) in self.places and id(tensor) not in kept
            return in_own_storage(tensor) if is_own else tensor

        return Arguments(*map_distinct(apart, (self.args, self.kwargs)))

    @contextmanager
    def without_lineage(self) -> Iterator[None]:
        """The places of a tape's messages must not depend on how its inputs were computed."""
        known = [(t, t._lineage) for t in self.tensors if isinstance(t, ShardedTensor)]
        for tensor, _ in known:
            tensor._lineage = 1
        try:
            yield
        finally:
            for tensor, lineage in known:
                tensor._lineage = lineage


def _is_data(value: object) -> bool:
    if isinstance(value, (tuple, list, dict)):
        return len(value) <= _LONGEST
    if callable(value) or isinstance(value, _ITSELF) or is_opaque(type(value)):
        return False
    attributes = getattr(value, "__dict__", None)
    return attributes is not None and not any(isinstance(v, _ITSELF) for v in attributes.values())


def in_own_storage(tensor: Tensor) -> Tensor:
    if not Tensor.numel(tensor):
        fresh = Tensor.new_empty_strided(tensor, Tensor.size(tensor), Tensor.stride(tensor))
    else:
        fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        where = Tensor.storage_offset(tensor), Tensor.size(tensor), Tensor.stride(tensor)
        fresh.set_(Tensor.untyped_storage(tensor)[:], *where)
    fresh.__class__ = type(tensor)
    vars(fresh).update(vars(tensor))
    return fresh
