"""The values that a dry run can know: those of masks, ids and whatever follows from them alone.

Such tensors are on meta like all others, so that they are sharded as in a real call. A tape notes
how each came about, and computes its global value on the host only if the program asks for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import Args, Function, Kwargs, tensors_in, with_tensors
from .deferred_init import placeholder
from .geometry import base_storage
from .sharded import bare, global_shape, layout_of

_LARGEST = 2**28  # elements of a value


@dataclass(eq=False)
class _Storage:
    """What a tensor shares with its views."""

    is_known: bool = True  # until something unknown is written to it


@dataclass(eq=False)
class Value:
    memory: _Storage = field(default_factory=_Storage)
    tensor: Tensor | None = None  # once it has been computed


class _Computation(NamedTuple):
    run: Callable[[list[Tensor]], object]
    inputs: Sequence[Value]
    outputs: Sequence[Value | None]
    written: Sequence[_Storage]


def host_copy(tensor: Tensor) -> Tensor:
    return torch.detach(bare(tensor)).to("cpu", copy=True)


def _on_host(value: object) -> object:
    """A program passes on the device of its tensors, which here is meta, or names a GPU."""
    names_device = isinstance(value, str) and value.partition(":")[0] in ("meta", "cuda")
    return "cpu" if names_device or isinstance(value, torch.device) else value


class ValueTape:
    def __init__(self) -> None:
        self.values: dict[int, tuple[Tensor, Value | None]] = {}  # The tensor keeps its id.
        self.memories: dict[object, _Storage] = {}  # by storage
        self.inputs: dict[object, tuple[Tensor, Value]] = {}  # likewise
        self.waiting: list[_Computation] = []
        self.running: Sequence[Value | None] | None = None  # the running operator's operands

    def source(self, make: Callable[[], Tensor]) -> Value:
        value = Value()
        self.waiting.append(_Computation(lambda _: make(), (), [value], ()))
        return value

    def view(self, whole: Value, like: Tensor) -> Value:
        """The part of a whole storage that `like` takes of its own."""
        value, where = Value(whole.memory), (like.shape, like.stride(), like.storage_offset())
        self.waiting.append(_Computation(lambda ts: ts[0].as_strided(*where), [whole], [value], ()))
        return value

    def stand_in(self, tensor: Tensor) -> Value:
        """For an operand of which only the shape and type count."""
        shape, dtype = global_shape(tensor), tensor.dtype
        return self.source(lambda: placeholder(shape, dtype, torch.device("cpu")))

    def note(self, tensor: Tensor, value: Value | None) -> None:
        if tensor.layout is torch.strided and prod(global_shape(tensor)) <= _LARGEST:
            self.values[id(tensor)] = tensor, value
            if value:
                self.memories[base_storage(tensor)] = value.memory

    def note_input(self, tensor: Tensor, value: Value) -> None:
        self.note(tensor, value)
        if self.find(tensor):
            self.inputs[base_storage(tensor)] = tensor, value

    def find(self, tensor: Tensor) -> Value | None:
        if id(tensor) not in self.values:
            self._adopt(tensor)
        value = self.values.get(id(tensor), (tensor, None))[1]
        return value if value and value.memory.is_known else None

    def _adopt(self, tensor: Tensor) -> None:
        """The root call renames its inputs. If they are slices, all ranks are taken to be alike."""
        if tensor.layout is not torch.strided or tensor.untyped_storage() not in self.inputs:
            return
        given, value = self.inputs[tensor.untyped_storage()]
        if (tensor.shape, tensor.stride()) != (given.shape, given.stride()):
            return
        if (layout := layout_of(tensor)) and layout.axes:
            counts, own, value = layout.counts, value, Value()
            self.waiting.append(_Computation(lambda ts: ts[0].repeat(counts), [own], [value], ()))
        self.note(tensor, value)

    def record(
        self,
        call: tuple[Function, Args, Kwargs],
        operands: Sequence[Value | None],
        made: Sequence[Tensor | None],
        written: Sequence[Tensor],
    ) -> None:
        """Note a call that has run. `made` has None for a result that is not new."""
        inputs = [value for value in operands if value]
        strided = [tensor for tensor in written if tensor.layout is torch.strided]
        for tensor in strided:  # The write may have sharded it, which gives it another storage.
            self.note(tensor, self.find(tensor))
        changed = [self.memories[key] for key in map(base_storage, strided) if key in self.memories]
        is_known = len(inputs) == len(operands)
        for memory in changed:
            memory.is_known &= is_known
        outputs = [None if out is None else self._result(out, is_known) for out in made]
        if is_known and (changed or any(outputs)):
            self.waiting.append(_Computation(_replayer(*call), inputs, outputs, changed))

    def _result(self, out: Tensor, is_known: bool) -> Value | None:
        if out.layout is not torch.strided or not (is_known or base_storage(out) in self.inputs):
            return None
        value = Value(self.memories.get(base_storage(out)) or _Storage()) if is_known else None
        self.note(out, value)
        return value

    def computed(self, value: Value) -> Tensor:
        """Run what the value needs. What reads memory before a needed write cannot wait either."""
        needed, overwritten = {value.memory}, set[_Storage]()
        due, later = list[_Computation](), list[_Computation]()
        for entry in reversed(self.waiting):
            read = {operand.memory for operand in entry.inputs}
            gives = {out.memory for out in entry.outputs if out}.union(entry.written)
            is_due = bool(gives & needed or read & overwritten)
            if is_due:
                needed |= read | gives
                overwritten.update(entry.written)
            (due if is_due else later).append(entry)
        self.waiting = later[::-1]
        for entry in reversed(due):
            with torch.no_grad():
                results = tensors_in(entry.run([_tensor(operand) for operand in entry.inputs]))
            for out, result in zip(entry.outputs, results):
                if out:
                    out.tensor = result.cpu()
        return _tensor(value)


def _tensor(value: Value) -> Tensor:
    assert value.tensor is not None
    return value.tensor


def with_values(args: Args, kwargs: Kwargs, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
    """A call's arguments with other tensors, and for the host."""
    args, kwargs = with_tensors((args, kwargs), tensors)
    return [*map(_on_host, args)], {name: _on_host(value) for name, value in kwargs.items()}


def _replayer(func: Function, args: Args, kwargs: Kwargs) -> Callable[[list[Tensor]], object]:
    # The program may go on to change a list that it has passed.
    args = [list(arg) if type(arg) is list else arg for arg in args]

    def run(tensors: list[Tensor]) -> object:
        positional, keywords = with_values(args, kwargs, tensors)
        return func(*positional, **keywords)

    return run
