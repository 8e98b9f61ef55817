"""A compiled call. Its Python runs every time, so nothing that it reads can go stale.

The region is the rank's router, and answers each operator with tensors that have no values yet.
When the call ends, or something needs a value, the waiting operators run as one graph.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from inspect import unwrap
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..base.torch_private import CompileOptions, shares_storage
from ..dispatch import (
    REWRITES,
    RULES,
    Access,
    has_copies,
    name_of_function,
    op_info,
    redistribute,
    resolve,
    stand_in,
)
from ..state import Rank, current
from ..tensor import is_global, pending_of
from .paths import WRITES, Call, Modes, Uncompilable, constant_key, hollow, is_weight
from .program import Program
from .segment import Segment, is_ours, is_promised, surroundings
from .wanted import Wrap

T = TypeVar("T")
F = TypeVar("F", bound=Function)

_KNOWN_WITHOUT_VALUES = """dtype device layout ndim dim ndimension itemsize element_size numel size
    shape requires_grad is_floating_point is_complex get_device result_type is_cpu is_cuda is_meta
    is_sparse is_nested is_quantized is_mps is_xpu is_xla __hash__ __len__ stride is_contiguous"""
_NEED_THE_GRAPH = "backward", "grad", "register_hook"
_OPERATORS = {unwrap(redistribute)}


def compiled_as_operator(routed: F) -> F:
    """For a routed function that only computes from its arguments. Others run as Python does."""
    _OPERATORS.add(unwrap(routed))
    return routed


@dataclass(eq=False)
class Compiler:
    """One result of `torch.compile`, for one module or function."""

    options: CompileOptions
    wrap: Wrap  # for any model that it calls
    is_off: bool = False  # whether its latest forward ran eagerly


@dataclass
class _Memory:
    """What a compiler has met on one rank."""

    calls: dict[object, Call] = field(default_factory=dict)
    functions: dict[Program, Function] = field(default_factory=dict)
    variants: int = 0  # how many compiled calls have left the known paths


class _Memories(WeakKeyDictionary[Compiler, _Memory]):
    pass


class _Calls(WeakValueDictionary[object, Call]):
    """Those of all compilers, so that equal blocks have one graph."""


class _Reported(set[str]):
    pass


def report(compiler: Compiler, problem: str, is_break: bool = True) -> None:
    """Say once why something runs eagerly."""
    if is_break and compiler.options.fullgraph:
        raise ParallelError(f"torch.compile has fullgraph=True, but {problem}.")
    if problem not in (reported := current().caches[_Reported]):
        reported.add(problem)
        warnings.warn(f"Under torch.compile, {problem}, so that runs eagerly.", stacklevel=1)


def active_region(rank: Rank) -> Region | None:
    router = rank.router
    return router if isinstance(router, Region) and router.is_here() else None


class _EveryCall(TorchFunctionMode):
    """Outside the global view, nothing else sees the calls on plain tensors."""

    def __init__(self, region: Region) -> None:
        super().__init__()
        self.region = region

    def __torch_function__(
        self, func: Function, types: Iterable[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self.region.rank.router is self.region and self.region.takes(func, args, kwargs):
            return self.region.call(func, func, args, kwargs or {})
        return func(*args, **kwargs or {})


@lru_cache(maxsize=4096)
def _needs_no_values(func: Function) -> bool:
    is_setter = getattr(func, "__name__", "") == "__set__"
    return not is_setter and name_of_function(func) in _KNOWN_WITHOUT_VALUES.split()


class Region:
    def __init__(self, rank: Rank, compiler: Compiler, outer: Region | None = None) -> None:
        self.rank, self.compiler, self.step = rank, compiler, rank.step
        self.thread = threading.get_ident()
        self.outermost: Region | None = outer and (outer.outermost or outer)
        self.memory = rank.caches[_Memories].setdefault(compiler, _Memory())
        self.is_global = bool(rank.step and rank.config.global_view)
        config = rank.config
        self.root = config.strict, config.wide_sums, config.mode, not rank.step
        self.segment: Segment | None = None
        self.is_variant = False

    def run(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        before, self.rank.router = self.rank.router, self
        try:
            with nullcontext() if self.is_global else _EveryCall(self):
                result = fn(*args, **kwargs)
            self.flush()
        finally:
            self.rank.router = before
        return self._settled(result)

    def is_here(self) -> bool:
        return self.rank.step is self.step and threading.get_ident() == self.thread

    def flush(self) -> None:
        segment, self.segment = self.segment, None
        if segment:
            segment.run()

    def _settled(self, value: T) -> T:
        def latest(tensor: Tensor) -> Tensor:
            pending = pending_of(tensor)
            return pending.result if pending and pending.result is not None else tensor

        return map_tensors(latest, value)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.rank.router = self.rank.router, None
        try:
            yield
        finally:
            self.rank.router = before

    def outside(self, run: Function, args: Args, kwargs: Kwargs) -> object:
        """Make a call between two graphs."""
        self.flush()
        args, kwargs = self._settled((args, kwargs))
        with self.suspended():
            return run(*args, **kwargs)

    def _break(self, name: str, why: str, run: Function, args: Args, kwargs: Kwargs) -> object:
        result = self.outside(run, args, kwargs)
        report(self.compiler, f"{name.strip('_')} at {user_line()} {why}")
        return result

    def _interrupt(self, what: str = "needs a tensor's values") -> None:
        self.flush()
        report(self.compiler, f"the call at {user_line()} {what}")

    def _compile(self, program: Program) -> Function:
        if program not in self.memory.functions:
            self.memory.functions[program] = self.compiler.options.compile(program.function)
        return self.memory.functions[program]

    def call(self, func: Function, run: Function, args: Args, kwargs: Kwargs) -> object:
        tensors, info = tensors_in((args, kwargs)), op_info(func)
        if not any(map(is_promised, tensors)) and self._stays_outside(func, tensors):
            if info.is_inplace:
                self.writing(tensors[:1])
            with self.suspended():
                return run(*args, **kwargs)
        if self.segment and self.segment.surroundings != surroundings():
            self.flush()
        segment = self.segment = self.segment or Segment(self.rank, self._compile, self._interrupt)
        try:
            call = self._find(segment, func, run, (args, kwargs), tensors)
        except Uncompilable as why:
            return self._break(name_of_function(func), str(why), run, args, kwargs)
        if call is None:
            return self._give_up(run, args, kwargs)
        if call.refusal:
            return self._break(name_of_function(func), call.refusal, run, args, kwargs)
        is_shared = bool(call.draws) and (self.is_global or any(map(is_global, tensors)))
        return segment.add(call, tensors, is_shared)

    def _stays_outside(self, func: Function, tensors: Sequence[Tensor]) -> bool:
        """A weight's cast or transpose is still a weight. Filling a new mask harms no graph."""
        info, rule = op_info(func), RULES.get(func)
        if not tensors:
            return self.is_global or not info.is_random
        with no_dispatch():
            if info.is_inplace:
                is_tracked = any(tensor.requires_grad for tensor in tensors)
                return not is_tracked and (self.is_global or not info.is_random)
            return bool(rule and rule.defers) and is_weight(tensors[0])

    def _find(
        self,
        segment: Segment,
        func: Function,
        run: Function,
        arguments: tuple[Args, Kwargs],
        tensors: list[Tensor],
    ) -> Call | None:
        """The call's place in the tree, or None if this compiler has met too many."""
        modes, how = Modes.now(), constant_key(run.args[1:]) if isinstance(run, partial) else None
        start = segment.last or (*self.root, torch.get_default_dtype(), segment.surroundings[1])
        parts = [start, func, how, modes, constant_key(arguments)]
        with no_dispatch():
            slots = [segment.slot(tensor, parts) for tensor in tensors]
        key = *parts, *slots
        if call := self.memory.calls.get(key):
            return call
        if not self._may_vary():
            return None
        if not (call := self.rank.caches[_Calls].get(key)):
            may_draw = not (self.is_global or any(map(is_global, tensors)))
            call = Call(segment.last, run, hollow(arguments), slots, segment.size, modes, may_draw)
            call.refusal = _refusal(func, arguments[1], tensors)
            if not call.refusal:
                segment.learn(call)
            self.rank.caches[_Calls][key] = call
        return self.memory.calls.setdefault(key, call)

    def _may_vary(self) -> bool:
        region = self.outermost or self
        if not region.is_variant and self.memory.variants < self.compiler.options.limit():
            region.is_variant = True
            self.memory.variants += 1
        return region.is_variant

    def _give_up(self, run: Function, args: Args, kwargs: Kwargs) -> object:
        result, self.rank.router = self.outside(run, args, kwargs), None
        report(
            self.compiler,
            f"the block at {user_line()} has been compiled for {self.memory.variants} shapes, "
            "modes or constants, which is torch's recompile_limit, and now meets another",
        )
        return result

    # What the engine asks of a router:

    def takes(self, func: Function, args: Args, kwargs: Kwargs | None) -> bool:
        if _needs_no_values(func) or not self.is_here():
            return False
        info = op_info(func)
        if info.is_factory and self.is_global:
            return any(map(is_promised, tensors_in((args[1:], kwargs))))
        if info.access is Access.SHARED or info.access is Access.STRIDES:
            return any(map(is_promised, tensors_in(args)))
        return True

    def operator(self, func: Function, run: Function, args: Args, kwargs: Kwargs) -> object:
        if isinstance(func, type):
            return self._break(func.__name__, "has a backward in Python", run, args, kwargs)
        if func is run and func not in _OPERATORS:
            return run(*args, **kwargs)
        is_plain = not (self.is_global or any(map(is_ours, tensors_in((args, kwargs)))))
        return self.call(func, func if is_plain else run, args, kwargs)

    def writing(self, targets: Sequence[Tensor]) -> None:
        if self.segment and self.segment.last and self.is_here():
            with no_dispatch():
                read = self.segment.inputs.values()
                pairs = ((t, x) for t in targets if t.layout is torch.strided for x in read)
                clashes = any(has_copies(self.rank, t) or shares_storage(t, x) for t, x in pairs)
            if clashes or not targets:
                self._interrupt("may write to a tensor that earlier operators read")

    def module(self, module: Module, run: Function, args: Args, kwargs: Kwargs) -> object:
        why = "has a bprop, recomputation or a stage"
        return self._break(type(module).__name__, why, run, args, kwargs)

    @contextmanager
    def recomputing(self, module: Module | None) -> Iterator[None]:
        raise ParallelError(
            f"The recomputation at {user_line()} is inside torch.compile. Use "
            "torch.utils.checkpoint.checkpoint there."
        )
        yield

    def hook(self, tensor: Tensor, add: Callable[[Tensor], RemovableHandle]) -> RemovableHandle:
        if is_promised(tensor):
            self._interrupt("registers a hook on a tensor")
        with self.suspended():
            return add(tensor)

    def read(self, tensor: Tensor) -> Tensor:
        return stand_in(self.rank, resolve(self.rank, tensor))


def _refusal(func: Function, kwargs: Kwargs, tensors: Sequence[Tensor]) -> str:
    """What a trace would not notice, or must not even try."""
    info, name, rule = op_info(func), name_of_function(func), RULES.get(func)
    if info.access or name in _NEED_THE_GRAPH:
        return "needs a tensor's memory or its place in autograd's graph"
    if (info.is_inplace or kwargs.get("inplace")) and tensors and not is_promised(tensors[0]):
        return WRITES
    if info.reshapes or kwargs.get("out") is not None or name.startswith(("_foreach", "_fused")):
        return "changes its arguments"
    # A rule may read indices with `tolist` or `numpy`, which no dispatch mode sees.
    has_code = func in REWRITES or bool(rule and rule.local)
    if has_code and any(map(is_global, tensors)) and any(map(_holds_indices, tensors)):
        return "depends on the values of its indices"
    return ""


def _holds_indices(tensor: Tensor) -> bool:
    with no_dispatch():
        return tensor.dtype in (torch.int32, torch.int64)
