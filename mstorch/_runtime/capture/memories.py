"""Telling a recording's tensors apart by their memory, without keeping any of them alive."""

from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from ..base import user_line
from ..base.torch_private import (
    has_other_users,
    is_plain_memory,
    next_node_number,
    node_number,
    root_of,
)
from ..tensor import ShardedTensor, pending_of
from .tape import Memory, Origin, Refusal, Tagged, View

_ATTRIBUTES = "_layout", "_geometry", "_lineage", "_state", "_is_status"


def _view(tensor: Tensor, number: int, start: int = 0) -> View:
    offset = Tensor.storage_offset(tensor) - start // tensor.dtype.itemsize
    return View(
        number, tensor.dtype, tuple(Tensor.size(tensor)), Tensor.stride(tensor), int(offset)
    )


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


class Memories:
    """Numbers the storages that a recording meets. Dispatch must be off."""

    def __init__(self, memories: list[Memory]) -> None:
        self.all = memories
        self.numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self.given: WeakKeyDictionary[UntypedStorage, Memory] = WeakKeyDictionary()
        self.leaves: dict[int, Tensor] = {}  # by id: those from outside that need a gradient
        self.first_node = next_node_number()

    def give(self, what: str, tensors: Sequence[Tensor | None]) -> None:
        """Each gets its number when it is first used."""
        for i, tensor in enumerate(tensors):
            if tensor is not None and is_plain_memory(tensor):
                start = int(Tensor.storage_offset(tensor)) * tensor.dtype.itemsize
                memory = Memory(Origin.GIVEN, _view(tensor, -1, start), tensor.device, 0)
                memory.source, memory.start = (what, i), start
                memory.is_exact = is_exact(tensor.dtype)
                self.given.setdefault(tensor.untyped_storage(), memory)

    def knows(self, tensor: Tensor) -> bool:
        storage = _storage_of(tensor)
        return storage in self.numbers or storage in self.given

    def number_of(self, tensor: Tensor, origin: Origin) -> int | None:
        """The number of a tensor's memory, if the call has used it and it has this origin."""
        is_plain = is_plain_memory(tensor) and not _has_own_kernels(type(tensor))
        number = self.numbers.get(Tensor.untyped_storage(tensor)) if is_plain else None
        return number if number is not None and self.all[number].origin is origin else None

    def view(self, tensor: Tensor, origin: Origin = Origin.OUTSIDE) -> View:
        """`origin` is that of its memory, if the recording has not seen that yet."""
        storage = _storage_of(tensor)
        number = self.numbers.setdefault(storage, len(self.all))
        if number == len(self.all):
            self.all.append(self._new(tensor, storage, _view(tensor, number), origin))
        memory = self.all[number]
        if memory.origin is not Origin.MADE:
            self._note_gradient(tensor, memory)
        elif memory.size != storage.nbytes():
            raise Refusal("resizes a tensor's memory", user_line())
        return _view(tensor, number, memory.start)

    def _new(self, tensor: Tensor, storage: UntypedStorage, view: View, origin: Origin) -> Memory:
        if given := self.given.get(storage):
            given.first = replace(given.first, memory=view.memory)
            return given
        memory = Memory(origin, view, tensor.device, storage.nbytes())
        if origin is Origin.OUTSIDE:
            memory.storage, memory.is_exact = storage, is_exact(tensor.dtype)
        return memory

    def _note_gradient(self, tensor: Tensor, memory: Memory) -> None:
        if not tensor.requires_grad:
            return
        if (node := (root := root_of(tensor)).grad_fn) is None:
            self.leaves.update({id(root): root} if memory.origin is Origin.OUTSIDE else {})
        elif node_number(node) < self.first_node and torch.is_grad_enabled():
            raise Refusal("uses a tensor from an earlier call's graph", user_line())

    def constant(self, tensor: Tensor) -> View:
        """A copy of a tensor that no kernel has made, such as `torch.tensor(1.0)`."""
        copy = tensor.detach().clone()
        view, storage = _view(copy, len(self.all)), copy.untyped_storage()
        self.all.append(Memory(Origin.CONSTANT, view, copy.device, storage.nbytes(), storage))
        self.all[-1].is_exact, self.all[-1].value = True, storage
        return view

    def tagged(self, tensor: Tensor, is_result: bool = False) -> View | Tagged:
        """For a tensor that Python will see again."""
        if pending := pending_of(tensor):
            if pending.result is None:
                raise Refusal(
                    "hands on a tensor that is computed only when it is read", user_line()
                )
            return self.tagged(pending.result, is_result)
        view = self.view(tensor)
        if not isinstance(tensor, ShardedTensor):
            return view
        known = {name: value for name, value in vars(tensor).items() if name in _ATTRIBUTES}
        if (where := tensor._geometry) and where.is_copy:
            base = self.numbers.get(vars(tensor)["_source"].memory)
            if is_result and (base is None or self.all[base].origin is not Origin.MADE):
                raise Refusal("returns a view that came from other ranks; clone it", user_line())
            known["_geometry"] = where._replace(is_copy=False)
        return Tagged(view, ShardedTensor.result_class, tuple(sorted(known.items())))

    def find_constants(self) -> None:
        """When the call has ended: memory that has died with it was a constant."""
        for memory in self.all:
            if memory.origin is Origin.OUTSIDE and memory.storage is not None:
                memory.origin = (
                    memory.origin if has_other_users(memory.storage) else Origin.CONSTANT
                )


def _has_own_kernels(kind: type[Tensor]) -> bool:
    """Whether the class has a `__torch_dispatch__` of its own, as DTensor has."""
    is_ours = kind in ShardedTensor.classes
    return not is_ours and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def _storage_of(tensor: Tensor) -> UntypedStorage:
    if not is_plain_memory(tensor):
        what = "sparse" if tensor.layout is not torch.strided else "conjugated or wrapped"
        raise Refusal(f"uses a {what} tensor", user_line())
    if _has_own_kernels(kind := type(tensor)):
        raise Refusal(f"uses a {kind.__name__}", user_line())
    return Tensor.untyped_storage(tensor)
