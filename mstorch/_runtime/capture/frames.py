"""The structure of a call's result, from which a replay makes a new one."""

from collections import OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..base import user_line
from .arguments import Arguments
from .survey import ATOMS, is_opaque
from .tape import Refusal, Same, mapped


@dataclass(frozen=True, slots=True)
class _Hole:
    kind: type | None  # as in `Arguments.places`, or None for a new tensor
    number: int


@dataclass(slots=True)
class _Object:
    """One that the call has made, such as the output of a Hugging Face model."""

    kind: type
    items: object
    attributes: object


class Frame:
    """`lasting` has the ids of the objects that were there before the call.

    Without it, the frame is for this very result, and only renews what needs a gradient.
    """

    def __init__(
        self, result: object, arguments: Arguments, lasting: Container[int] | None
    ) -> None:
        self.tensors: list[Tensor] = []  # the new ones
        self.slots = {key: _Hole(*place) for key, place in arguments.places.items()}
        self.lasting, self.open = lasting, set[int]()
        self.met = 0  # how many tensors that need a gradient
        self.structure = self._freeze(result)

    def _freeze(self, value: object) -> object:
        self.met += isinstance(value, Tensor) and value.requires_grad
        if id(value) in self.slots:
            return self.slots[id(value)]
        if isinstance(value, (*ATOMS, np.generic, torch.Size)):
            return value
        if id(value) in (self.lasting or ()) or isinstance(
            value, (torch.nn.Parameter, torch.nn.Module)
        ):
            return Same(value, id(value))
        if isinstance(value, Tensor):
            self.slots[id(value)] = _Hole(None, len(self.tensors))
            self.tensors.append(value)
            return self.slots[id(value)]
        if id(value) in self.open:
            raise Refusal("returns an object that contains itself", user_line())
        self.open.add(id(value))
        met, frozen = self.met, self._container(value)
        self.open.remove(id(value))
        return Same(value, id(value)) if self.lasting is None and met == self.met else frozen

    def _container(self, value: object) -> object:
        kind = type(value)
        if isinstance(value, (tuple, list)):
            return _Object(kind, [*map(self._freeze, value)], None)
        if isinstance(value, type):
            return Same(value, id(value))
        is_dict = kind in (dict, OrderedDict)
        if not (is_dict or (hasattr(value, "__dict__") and not is_opaque(kind))):
            raise Refusal(f"returns a new {kind.__name__}", user_line())
        tables = value if isinstance(value, dict) else {}, getattr(value, "__dict__", {})
        return _Object(kind, *({k: self._freeze(v) for k, v in table.items()} for table in tables))


def filled(item: object, tensors: Sequence[Tensor], arguments: Arguments) -> object:
    """A frame's structure, with these as its new tensors."""
    if isinstance(item, _Hole):
        given = arguments.tensors if item.kind is Tensor else arguments.objects
        return (given if item.kind else tensors)[item.number]
    if isinstance(item, _Object):
        fill = partial(filled, tensors=tensors, arguments=arguments)
        return _made(item.kind, mapped(fill, item.items), mapped(fill, item.attributes))
    return item.value if isinstance(item, Same) else item


def _made(kind: type, items: object, attributes: object) -> object:
    if isinstance(items, list):
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    assert isinstance(items, dict) and isinstance(attributes, dict)
    made = kind.__new__(kind)  # type: ignore[call-overload]
    for key, item in items.items():
        (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, item)
    if attributes:
        vars(made).update(attributes)
    return made
