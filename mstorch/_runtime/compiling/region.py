"""A compiled call. Its Python runs every time, so nothing that it reads can go stale.

The region is the rank's router, and answers each operator with tensors that have no values yet.
When the call ends, or something needs a value, the waiting operators run as one graph.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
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
from ..base.torch_private import CompileOptions, in_backward, in_checkpoint, shares_storage
from ..comm import agree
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
    written,
)
from ..state import Rank, current
from ..tensor import is_global, layout_of, pending_of
from .paths import WRITES, Modes, TracedCall, Uncompilable, constant_key, hollow, is_weight
from .segment import CompileCache, Segment, is_ours, is_promised, surroundings
from .wanted import Wrap

T = TypeVar("T")
F = TypeVar("F", bound=Function)

_KNOWN_WITHOUT_VALUES = """dtype device layout ndim dim ndimension itemsize element_size numel size
    shape requires_grad is_floating_point is_complex get_device result_type is_cpu is_cuda is_meta
    is_sparse is_nested is_quantized is_mps is_xpu is_xla __hash__ __len__ stride is_contiguous
    is_conj is_neg is_signed has_names"""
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
    root: tuple[object, ...] = ()  # the settings of that forward, from which its path starts


class _CompileCaches(WeakKeyDictionary[Compiler, CompileCache]):
    pass


class _TracedCalls(WeakValueDictionary[object, TracedCall]):
    """The calls that all compilers have traced, so that equal blocks have one graph."""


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
        known = rank.caches[_CompileCaches]
        self.memory = known.get(compiler) or known.setdefault(
            compiler, CompileCache(compiler.options)
        )
        self.is_global = bool(rank.step and rank.config.global_view)
        if not (in_backward() and compiler.root):  # Backward has lost the model's own options.
            config = rank.config
            compiler.root = config.strict, config.wide_sums, config.mode, not rank.step
        self.root = compiler.root
        self.segment: Segment | None = None
        self.surroundings, self.is_variant = surroundings(), False

    def run(self, fn: Function, args: Args, kwargs: Kwargs) -> object:
        before, self.rank.router = self.rank.router, self
        try:
            with nullcontext() if self.is_global else _EveryCall(self):
                result = fn(*args, **kwargs)
            self.flush()
        finally:
            self.rank.router = before
        return self._with_values(result)

    def is_here(self) -> bool:
        return self.rank.step is self.step and threading.get_ident() == self.thread

    def flush(self) -> None:
        segment, self.segment = self.segment, None
        if segment:
            segment.run()

    def _with_values(self, value: T) -> T:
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
        args, kwargs = self._with_values((args, kwargs))
        with self.suspended():
            return run(*args, **kwargs)

    def _break(self, name: str, why: str, run: Function, args: Args, kwargs: Kwargs) -> object:
        result = self.outside(run, args, kwargs)
        report(self.compiler, f"{name.strip('_')} at {user_line()} {why}")
        return result

    def _interrupt(self, what: str = "needs a tensor's values") -> None:
        self.flush()
        report(self.compiler, f"the call at {user_line()} {what}")

    def call(self, func: Function, run: Function, args: Args, kwargs: Kwargs) -> object:
        tensors = tensors_in((args, kwargs) if kwargs else args)
        if not any(map(is_promised, tensors)) and self._stays_outside(func, tensors):
            if op_info(func).is_inplace and tensors:
                self.writing([tensors[0], *tensors_in(args[:1]), *written(func, args, kwargs)])
            with self.suspended():
                return run(*args, **kwargs)
        if self.surroundings != (now := surroundings()):
            self.flush()
            if in_checkpoint() and now[0] != self.surroundings[0]:  # Backward would not compile it.
                self.compiler.is_off = True
                why = "is in a checkpoint that `torch.utils.checkpoint.checkpoint` has not begun"
                return self._give_up(why, run, args, kwargs)
            self.surroundings = now
        segment = self.segment = self.segment or Segment(self.rank, self.memory, self._interrupt)
        try:
            call = self._find(segment, func, run, (args, kwargs), tensors)
        except Uncompilable as refusal:
            return self._break(name_of_function(func), str(refusal), run, args, kwargs)
        if call is None:
            why = (
                f"meets new shapes, modes or constants after {self.memory.variants} others, which "
                "is torch's recompile_limit"
            )
            return self._give_up(why, run, args, kwargs)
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
    ) -> TracedCall | None:
        """The call's place in the tree, or None if this compiler has met too many."""
        modes, (args, kwargs) = Modes.now(), arguments
        strategy = run.args[1] if isinstance(run, partial) else None
        start = segment.last or (*self.root, torch.get_default_dtype(), segment.surroundings[1])
        parts = [start, func, strategy and strategy.key, modes, constant_key(args)]
        parts.append(constant_key(kwargs) if kwargs else None)
        with no_dispatch():
            slots = [segment.slot(tensor, parts) for tensor in tensors]
        key = *parts, *slots
        if call := self.memory.calls.get(key):
            return call
        if not self._may_vary():
            return None
        if not (call := self.rank.caches[_TracedCalls].get(key)):
            may_draw = not (self.is_global or any(map(is_global, tensors)))
            call = TracedCall(
                segment.last, run, hollow(arguments), slots, segment.size, modes, may_draw
            )
            call.refusal = _refusal(func, kwargs, tensors)
            if not call.refusal:
                segment.learn(call)
            self.rank.caches[_TracedCalls][key] = call
        if any(map(_is_sharded, tensors)):  # A rank with an empty shard may take another path.
            refusals = agree(self.rank.transport, "compiles an operator", call.refusal)
            if refusal := max(refusals):
                call.refusal, segment.trace = refusal, None
        return self.memory.calls.setdefault(key, call)

    def _may_vary(self) -> bool:
        region = self.outermost or self
        if not region.is_variant and self.memory.variants < self.compiler.options.limit():
            region.is_variant = True
            self.memory.variants += 1
        return region.is_variant

    def _give_up(self, why: str, run: Function, args: Args, kwargs: Kwargs) -> object:
        """The rest of the compiled call is eager."""
        result, self.rank.router = self.outside(run, args, kwargs), None
        report(self.compiler, f"the block at {user_line()} {why}")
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
    info, name = op_info(func), name_of_function(func)
    if info.access or name in _NEED_THE_GRAPH:
        return "needs a tensor's memory or its place in autograd's graph"
    if (info.is_inplace or kwargs.get("inplace")) and tensors and not is_promised(tensors[0]):
        return WRITES
    if info.reshapes or kwargs.get("out") is not None or name.startswith(("_foreach", "_fused")):
        return "changes its arguments"
    return "depends on the values of its indices" if _may_read_indices(func, tensors) else ""


def _may_read_indices(func: Function, tensors: Sequence[Tensor]) -> bool:
    """A rule's code does that with `tolist` or `numpy`, which no dispatch mode sees."""
    with no_dispatch():
        has_indices = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
    return bool(_has_code(func) and has_indices and tensors[1:]) and any(map(is_global, tensors))


def _has_code(func: Function) -> bool:
    is_kernel = str(getattr(func, "__module__", "")).startswith("mstorch._rules")
    return is_kernel or func in REWRITES or bool(func in RULES and RULES[func].local)


def _is_sharded(tensor: Tensor) -> bool:
    layout = layout_of(tensor) or getattr(pending_of(tensor), "layout", None)
    return bool(layout and layout.axes)
