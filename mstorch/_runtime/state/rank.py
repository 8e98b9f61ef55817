"""One participant in a job, as one thread sees it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from ..base import Function, Kwargs, user_line
from ..base.torch_private import in_backward, is_profiling
from ..comm import Cause, DryRunTransport, Group, Observer, Transport, relaying
from .caches import BoundedCache, ByClass, Shared
from .config import Config
from .mesh import Mesh
from .router import Router
from .step_context import StepContext
from .tracer import Tracer

F = TypeVar("F", bound=Function)


@dataclass
class Context:
    """What the user has set, on any thread."""

    config: Config  # by set_auto_parallel_context
    settings: dict[str, Any]  # by set_context and its kin
    # How many times each operator with seeds of its own has drawn.
    streams: BoundedCache[object, int] = field(default_factory=BoundedCache)


class Rank(threading.local):
    """A process under torchrun, a simulated rank, or a dry run.

    Python runs `__init__` again, with the same arguments, on each thread that touches it. So all
    threads share the mesh, the context and the caches, and each has its own step and observers.
    """

    # Threads share slots, which are quick to read.
    __slots__ = "caches", "index", "is_stage", "router", "world"

    def __init__(self, mesh: Mesh, context: Context, caches: ByClass) -> None:
        self.mesh, self.context, self.caches = mesh, context, caches
        self.index, self.world = mesh.index, mesh.world
        self.is_stage = False  # whether its mesh is a pipeline's stage
        self.router: Router | None = None  # then this is set while code between the stages runs
        self.is_dry_run = isinstance(mesh.transport, DryRunTransport)
        self.step: StepContext | None = None
        self.tracer: Tracer | None = None  # while operators are rehearsed for torch.compile
        self.pinned: Config | None = None  # holds in place of the context's, as during a step
        self.observers: tuple[Observer, ...] = ()
        self.lineage = 0  # of the results of the latest operator on global values
        self.has_failed = False  # then a step may have left collectives in flight

    @property
    def config(self) -> Config:
        return self.pinned or self.context.config

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def transport(self) -> Transport:
        return self.tracer.transport if self.tracer else self.mesh.transport

    def connect(self, transport: Transport) -> None:
        self.mesh.connect(transport)
        self.index, self.world = transport.rank, transport.world
        self.caches.clear()

    def configure(self, change: Callable[[Kwargs], Kwargs]) -> None:
        """Change the context's options. Another thread's running step keeps those that it has."""
        self.context.config = Config(change(self.context.config.options))
        self.pinned = self.pinned and Config(change(self.pinned.options))

    @contextmanager
    def under(self, options: Kwargs) -> Iterator[None]:
        """Lay `options` over the config for a while, on this thread."""
        before = self.pinned
        self.pinned = self.config.with_options(**options) if options else before
        try:
            yield
        finally:
            self.pinned = before

    def within(self, ranks: Group) -> Rank:
        """This rank as a member of a sub-mesh, for `acting_as`. It starts with the same options."""
        options = {**self.config.options, "device_num": len(ranks)}
        options.pop("global_rank", None)
        context = Context(Config(options), dict(self.context.settings))
        return Rank(self.mesh.submesh(ranks), context, ByClass({Shared: self.caches[Shared]}))

    def recover(self) -> None:
        """Wait for a failed step's collectives, which may still write to kept buffers."""
        if self.has_failed:
            self.transport.drain()
            self.has_failed = False

    def place(self, lineage: int = 0) -> int:
        """The place in the program of a message that is sent now, about a tensor of `lineage`."""
        return lineage + step.place if (step := self.step) else lineage

    def notify(self, event: object) -> None:
        for observer in self.observers:
            observer(event)

    def cause(self, why: str, origin: Cause | None = None, backward: bool = False) -> Cause | None:
        """The cause of a collective that starts now, for the line of `origin` if there is one."""
        if not self.observers and origin is None and not is_profiling():
            return None
        backward = backward or in_backward() or bool(self.step and self.step.backward)
        if origin is None:
            return Cause(why, user_line(), backward, self.observers)
        # A backward pass that torch runs on a GPU's thread has no observers of its own.
        return Cause(why, origin.line, backward, self.observers or origin.observers)


def new_rank(transport: Transport | None, options: Kwargs, settings: Kwargs) -> Rank:
    """With no transport, it is a process that may join torchrun's others."""
    return Rank(Mesh(transport), Context(Config(options), dict(settings)), ByClass())


class _Current(threading.local):
    rank = new_rank(None, {}, {})


local = _Current()


def current() -> Rank:
    return local.rank


def in_captured_call() -> bool:
    """On all ranks alike, whether they record it or not."""
    return relaying.relay is not None


@contextmanager
def acting_as(rank: Rank) -> Iterator[Rank]:
    """Make `rank` the current one on this thread."""
    before, local.rank = local.rank, rank
    try:
        yield rank
    finally:
        local.rank = before


def routed(func: F) -> F:
    """For a function that works on shards, and so in a pipeline must run where they are."""

    @wraps(func)
    def call(*args: object, **kwargs: object) -> object:
        if (router := local.rank.router) and router.takes(func, args, kwargs):
            return router.operator(func, func, args, kwargs)
        return func(*args, **kwargs)

    return cast(F, call)
