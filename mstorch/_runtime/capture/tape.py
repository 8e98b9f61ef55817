"""A tape: what one call has done on this rank, with its tensors as places in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from math import prod

import torch
from torch import Tensor, UntypedStorage

from ..._sharding.layout import Shape
from ..base import Effect, Function
from ..state import Config, Rank


class Refusal(Exception):
    """Why a call cannot be captured, to follow "it", and the line that is at fault."""

    def __init__(self, reason: str, line: str) -> None:
        super().__init__(f"at {line}, it {reason}")


class Origin(Enum):
    MADE = "by an entry of the tape"
    GIVEN = "with each call: an argument, a `.grad`, or a seed of the backward pass"
    OUTSIDE = "it was there before the call, as a weight is"
    CONSTANT = "nothing else holds it"


@dataclass(frozen=True, slots=True)
class View:
    memory: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int

    @property
    def span(self) -> range:
        """The bytes between its first element and its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        count, size = 0 if 0 in self.shape else last + 1, self.dtype.itemsize
        return range(self.offset * size, (self.offset + count) * size)

    def is_all_of(self, memory: Memory) -> bool:
        return not self.offset and prod(self.shape) * self.dtype.itemsize == memory.size

    def of(self, storage: UntypedStorage, shift: int = 0) -> Tensor:
        """The tensor, in memory that begins `shift` bytes into this storage."""
        start = self.offset + shift // self.dtype.itemsize
        nothing = torch.empty(0, dtype=self.dtype, device=storage.device)
        return nothing.set_(storage, start, self.shape, self.strides)


@dataclass(frozen=True, slots=True)
class Sketch:
    """A tensor on the meta device, whose form a factory takes."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape


@dataclass(slots=True)
class Memory:
    """One storage."""

    origin: Origin
    first: View  # the tensor that has brought it
    device: torch.device
    size: int
    storage: UntypedStorage | None = None  # unless each call brings or makes it
    source: tuple[str, int] | None = None  # among what is given
    start: int = 0  # the byte at which a given tensor starts. Its views' offsets count from there.
    is_exact: bool = False  # whether it follows from integers, masks and constants alone
    value: UntypedStorage | None = None  # a copy, while it follows from constants alone


@dataclass(frozen=True, slots=True)
class Tagged:
    """A tensor of ours, with its layout and what else it knows."""

    view: View
    kind: type[Tensor]
    attributes: tuple[tuple[str, object], ...]

    def put_on(self, fresh: Tensor) -> Tensor:
        fresh.__class__ = self.kind
        vars(fresh).update(self.attributes)
        return fresh


@dataclass(frozen=True, slots=True)
class Symbol:
    """What an earlier host call has returned: a token, or a message in flight."""

    number: int


@dataclass(frozen=True, slots=True, eq=False)
class Same:
    """An object that stands for itself."""

    value: object
    identity: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and self.identity == other.identity

    def __hash__(self) -> int:
        return self.identity


@dataclass(frozen=True, slots=True)
class Expected:
    """A result that the step's Python has seen, and so must not change."""

    value: object


@dataclass(frozen=True, slots=True)
class HostContext:
    """What a host call has found around it."""

    rank: Rank
    pinned: Config | None = field(compare=False)
    options: str
    in_step: bool
    backward: bool
    dispatches: bool
    tracks: bool


@dataclass(slots=True)
class Entry:
    """A kernel, or with an `effect` a host call. Its arguments and result hold views."""

    func: Function
    args: tuple[object, ...]
    kwargs: dict[str, object]
    result: object
    line: str
    reads: list[View]
    writes: list[View] = field(default_factory=list)
    makes: list[View] = field(default_factory=list)
    effect: Effect | None = None
    context: HostContext | None = None
    communicates: bool = False
    is_random: bool = False
    quick: Function | None = None  # the cheapest way to call a kernel
    into: tuple[Function, str] | None = None  # its form that takes the result, by this keyword

    @property
    def draws(self) -> bool:
        return self.is_random or self.effect is Effect.DRAWS

    @property
    def written(self) -> set[int]:
        return {view.memory for view in self.writes}

    @property
    def views(self) -> Iterator[View]:
        yield from self.reads
        yield from self.writes
        yield from self.makes


@dataclass
class Part:
    """The call itself, or the backward pass through its results."""

    entries: list[Entry] = field(default_factory=list)
    results: list[View | Tagged | None] = field(default_factory=list)


@dataclass
class Tape:
    memories: list[Memory] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    frame: object = None  # the structure of the result
    grads: dict[int, View | None] = field(default_factory=dict)  # those that it sets, by leaf

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self.parts for entry in part.entries]

    @property
    def lasting_bytes(self) -> int:
        """Of the weights, and whatever else was there before the call."""
        return sum(memory.size for memory in self.memories if memory.origin is Origin.OUTSIDE)


def mapped(change: Callable[[object], object], value: object) -> object:
    """Change all that is no plain tuple, named tuple, list or dict."""
    if not isinstance(value, (tuple, list, dict)):
        return change(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        kind: Function = type(value)
        return kind(*[mapped(change, item) for item in value])
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        items = [mapped(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict) and type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value)


def leaves_of(value: object) -> list[object]:
    found: list[object] = []
    mapped(found.append, value)
    return found


def view_in(item: object) -> View | None:
    return item.view if isinstance(item, Tagged) else item if isinstance(item, View) else None


def views_in(value: object) -> list[View]:
    return [view for view in map(view_in, leaves_of(value)) if view]
