"""All the state of one rank, so that simulated ranks share nothing."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from .transport import Group, Solo, Transport

CACHE_LIMIT = 2048  # plans and moves that a rank keeps
SPREAD_MODES = ("semi_auto_parallel", "auto_parallel")
PER_RANK_MODES = ("data_parallel", "hybrid_parallel")


@dataclass
class Call:
    """What lasts for one call of the outermost Cell or gradient function, or for one backward."""

    spread: bool  # whether tensors are whole values spread over the ranks
    first: bool = False  # whether the ranks compare each step before they take it
    backward: bool = False
    in_cell: bool = False  # whether the boundary is a module
    gradient_depth: int = 0  # how many gradient functions are running their forward
    moves: dict[int, Any] = field(default_factory=dict)  # remembered moves, by id of the source
    uses: dict[Any, Any] = field(default_factory=dict)  # mirrored parameters, by id and layout
    pending: dict[int, Any] = field(default_factory=dict)  # tensors that still owe a step
    unplaced: list[Any] = field(default_factory=list)  # parameters read but not yet placed
    slices: dict[int, Any] = field(default_factory=dict)  # inputs as given, by id of their whole
    not_rows: list[Any] = field(default_factory=list)  # results that are never a batch
    rows: list[Any] = field(default_factory=list)  # tables, each with a sparse gradient
    tables: set[int] = field(default_factory=set)  # ids of the leaves that will get such gradients
    generator_shared: bool = False
    own_generator: Any = None  # the state to go back to after borrowing rank 0's
    mirror: Any = None
    fetcher: Any = None


class Rank:
    """One participant: a process under torchrun, a simulated thread, or a dry run."""

    def __init__(
        self,
        transport: Transport | None = None,
        options: dict[str, Any] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.is_process = transport is None  # only then may it join a process group
        self.process_group: Any = None
        self.options = dict(options or {})  # what set_auto_parallel_context was given
        self.settings = dict(settings or {})  # what set_context was given
        self.device = torch.device("cpu")
        self.call: Call | None = None
        self.own_options: Any = None  # of the last boundary that brought its own
        self.rehearsal = False  # in compile, explain and verify, inputs and results are whole
        self.shadows: Any = None  # set in a dry run
        self.observer: Any = None  # told of every operator and collective
        self.recorded: WeakSet[Any] = WeakSet()  # the nets whose plan has been saved
        self.streams: dict[Any, int] = {}  # how far the operators with a seed of their own are
        self.connect(transport or Solo())
        self.options_changed()

    def connect(self, transport: Transport) -> None:
        self.transport, self.index, self.world = transport, transport.rank, transport.world
        self.plans: dict[Any, Any] = {}
        self.shortcuts: dict[Any, Any] = {}
        self.groups: dict[str, Group] = {}
        self.meshes: dict[Any, Any] = {}
        self.unfinished: bool | None = None  # whether a failed call may have left collectives
        self.copied_views: list[Any] = []
        self.guide: Any = None  # set once a call has followed a searched or loaded plan
        self.guides: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # the plans of each net
        self.boundaries: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # has it a strategy?

    def options_changed(self) -> None:
        self.mode: str = self.options.get("parallel_mode", "stand_alone")
        self.spread = self.mode in SPREAD_MODES
        self.shortcuts.clear()

    @property
    def everyone(self) -> Group:
        return tuple(range(self.world))


class _Local(threading.local):
    rank = Rank()


local = _Local()


def current() -> Rank:
    return local.rank


@contextmanager
def acting_as(rank: Rank) -> Iterator[Rank]:
    """Make `rank` the current one on this thread."""
    before, local.rank = local.rank, rank
    try:
        yield rank
    finally:
        local.rank = before


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    """Store a value in a cache that drops its oldest entry when full."""
    if len(cache) >= CACHE_LIMIT:
        del cache[next(iter(cache))]
    cache[key] = value
    return value
