"""The sequences of operator calls that compiled code has made, as a tree, and their keys."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ..._sharding.layout import Layout
from ..base import SCALARS, Args, Function, Kwargs, autocasts, no_dispatch
from ..base.torch_private import acts_as_plain, dispatch_is_off, with_dispatch
from ..data_parallel import leaf_behind, original_of
from ..state import Rank
from ..tensor import Geometry, ShardedTensor, is_unplaced, layout_of

if TYPE_CHECKING:
    from .program import GraphProgram

T = TypeVar("T")

READS_VALUES = "needs a tensor's values in Python"
WRITES = "writes to a tensor from outside the graph"

_OURS = ShardedTensor.classes
_DEVICES = "cpu", "cuda"
_CONSTANTS = torch.device, torch.memory_format, torch.layout, Layout, Rank, Enum, int, str, complex
_HOLE = torch.empty(0, device="cpu")


class Uncompilable(Exception):
    """Its text completes a sentence about an operator."""


class Modes(NamedTuple):
    """What an operator's result depends on besides its arguments."""

    tracked: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    sees_shards: bool

    @staticmethod
    def now() -> Modes:
        return Modes(torch.is_grad_enabled(), autocasts(), dispatch_is_off())

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.tracked))
            stack.enter_context(no_dispatch() if self.sees_shards else with_dispatch())
            casts = dict(self.autocast)
            for kind in _DEVICES:
                if kind in casts or torch.is_autocast_enabled(kind):
                    # Its cache would take each input of a trace for a weight.
                    how = kind, casts.get(kind), kind in casts
                    stack.enter_context(torch.autocast(*how, cache_enabled=False))
            yield


class TracedResult(NamedTuple):
    """One tensor that a call returns."""

    like: Tensor  # has its global shape, type and device, and no memory
    is_ours: bool
    layout: Layout | None
    geometry: Geometry
    requires_grad: bool
    is_view: bool
    operand: int | None  # which of the call's tensors it is, if it is one


@dataclass(eq=False)
class TracedCall:
    """A node of the tree. A path's tensors are numbered as they appear, and those are slots."""

    before: TracedCall | None
    run: Function
    arguments: tuple[Args, Kwargs]  # hollow
    slots: list[int]  # of its tensors
    first_result: int
    modes: Modes
    may_draw: bool  # with torch's own kernels

    refusal: str = ""
    returned: object = None  # hollow
    results: list[TracedResult] = field(default_factory=list)
    draws: int = 0  # tokens
    programs: dict[object, GraphProgram] = field(default_factory=dict)  # of the path that ends here

    def path(self) -> list[TracedCall]:
        calls = [self]
        while calls[-1].before:
            calls.append(calls[-1].before)
        return calls[::-1]


def hollow(value: T) -> T:
    """A copy for `with_tensors`, which holds neither the tensors nor the user's own lists."""
    if isinstance(value, Tensor):
        return cast(T, _HOLE)
    if isinstance(value, dict):
        return cast(T, {name: hollow(item) for name, item in value.items()})
    if not isinstance(value, (tuple, list)):
        return value
    items = [*map(hollow, value)]
    return cast(T, getattr(value, "_make", type(value))(items))


def constant_key(value: object) -> object:
    """Unlike a plan, a graph depends on the value of every number."""
    kind = type(value)
    if kind in SCALARS:
        return kind, value
    if isinstance(value, (tuple, list)):
        return kind, *[Tensor if type(x) in _OURS else constant_key(x) for x in value]
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, (float, np.generic)):
        return kind, repr(value)
    if isinstance(value, dict):
        return *value, *map(constant_key, value.values())
    if isinstance(value, slice):
        return kind, *map(_bound_key, (value.start, value.stop, value.step))
    if isinstance(value, _CONSTANTS):
        return kind, value
    raise Uncompilable(f"takes a {kind.__name__}")


def _bound_key(bound: object) -> object:
    if isinstance(bound, Tensor):
        raise Uncompilable("takes a tensor as the end of a slice")
    return constant_key(bound)


def is_weight(tensor: Tensor) -> bool:
    """Whether it is a weight, or a cast or transpose of one. Dispatch must be off."""
    return original_of(tensor) is not None or isinstance(leaf_behind(tensor), torch.nn.Parameter)


def input_key(tensor: Tensor) -> object:
    """The same on all ranks, so it leaves out a shard's strides. Dispatch must be off."""
    is_ours = isinstance(tensor, ShardedTensor)
    if not (is_ours or acts_as_plain(type(tensor))):
        raise Uncompilable(f"takes a {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
        raise Uncompilable("takes a tensor that is sparse, nested or on the meta device")
    if is_unplaced(tensor):
        raise Uncompilable("places a parameter")
    layout, where = layout_of(tensor), getattr(tensor, "_geometry", None)
    form = layout if layout and layout.axes else (layout, tensor.shape, tensor.stride())
    facts = tensor.dtype, tensor.device, tensor.requires_grad, is_weight(tensor)
    return form, where and where.strides, *facts, tensor.is_conj(), is_ours and not layout
