"""`torch.compile` around a parallelized model or its parts: where the engine takes over."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._runtime.base import Args, Function, Kwargs, tensors_in, torch_private, user_line
from .._runtime.base.torch_private import CompileOptions, module_tables, never_compile
from .._runtime.compiling import (
    Compiler,
    Region,
    Wrap,
    active_region,
    as_wanted,
    report,
    wanted,
    wanting,
)
from .._runtime.dispatch import PlanCursor, without_tripwire
from .._runtime.redistribute import host_router
from .._runtime.state import Rank, current, in_captured_call
from .._runtime.step import in_replica
from .._runtime.tensor import ShardedTensor, is_global
from ._styles import LISTS, has_forward

_IS_BLOCK = "_mstorch_is_block"  # every module of a parallelized model has it


class _Models:
    marked = 0  # how often `mark_blocks` has run, for any model


def mark_blocks(root: nn.Module) -> None:
    blocks = set(_blocks(root))
    for module in root.modules():
        vars(module)[_IS_BLOCK] = module in blocks
    _Models.marked += 1


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in module_tables(module)[2].values() if child is not None]


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of the outermost lists that have parts and weights, like a transformer's layers."""
    items = [child for child in _children(module) if _children(child) and _has_weights(child)]
    is_list = isinstance(module, LISTS) and len(items) > isinstance(module, nn.Sequential)
    for item in items:
        inner = [*_blocks(item)] if not is_list or isinstance(item, LISTS) else []
        yield from inner or [item] * (is_list and has_forward(item))


def _has_weights(module: nn.Module) -> bool:
    return bool(module_tables(module)[0]) or any(map(_has_weights, _children(module)))


def _marked_within(module: nn.Module) -> Iterator[nn.Module]:
    for child in _children(module):
        yield from [child] if vars(child).get(_IS_BLOCK) else _marked_within(child)


def _has_parallelized(module: nn.Module) -> bool:
    return _IS_BLOCK in vars(module) or any(map(_has_parallelized, _children(module)))


def _asks_first(forward: object) -> bool:
    """Whether a forward is, or wraps, one of ours that calls `as_wanted`."""
    while forward is not None and not getattr(type(forward), "compiles_as_wanted", False):
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None


@cache
def install() -> None:
    torch_private.intercept_compiled_calls(_entry, _checkpoint)
    register_optimizer_step_pre_hook(_report_eager_update)


def _report_eager_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Dynamo cannot trace our parameters, and gives up on the step without a word."""
    if wanted.wrap and isinstance(around := getattr(wanted.wrap, "__self__", None), CompiledCall):
        weights = (weight for group in optimizer.param_groups for weight in group["params"])
        if any(isinstance(weight, ShardedTensor) for weight in weights):
            report(around.own, f"the optimizer's step at {user_line()} updates sharded parameters")


never_compile(_report_eager_update)


def _entry(fn: Function, options: CompileOptions) -> Function:
    """What torch.compile is to call in place of `fn`."""
    call = CompiledCall(fn, options)

    def entry(*args: Any, **kwargs: Any) -> Any:
        if call.is_ours(args, kwargs):
            return call.run(args, kwargs)
        # torch compiles it, as far as any parallelized model that it calls.
        before, wanted.wrap = wanted.wrap, call.wrap_first
        try:
            return fn(*args, **kwargs)
        finally:
            wanted.wrap = before

    never_compile(entry, recursive=False)
    return entry


class CompiledCall:
    """One result of `torch.compile`."""

    def __init__(self, fn: Function, options: CompileOptions) -> None:
        self.fn, self.options, self.own = fn, options, Compiler(options, self.wrap_first)
        self.compilers: WeakKeyDictionary[nn.Module, Compiler] = WeakKeyDictionary()
        inner = inspect.unwrap(fn, stop=lambda f: isinstance(f, nn.Module) or inspect.ismethod(f))
        owner = inner.__self__ if inspect.ismethod(inner) else inner
        self.module = owner if isinstance(owner, nn.Module) else None
        self.calls_module = torch_private.is_module_call(inner)
        self.found_plain = -1  # the count of `_Models.marked` at which the module held none

    def _module(self, args: Args) -> nn.Module | None:
        is_method = self.module is None and args and isinstance(args[0], nn.Module)
        return args[0] if is_method else self.module

    def is_ours(self, args: Args, kwargs: Kwargs) -> bool:
        rank, module = current(), self._module(args)
        if torch_private.dispatch_is_off():
            return False
        if active_region(rank) or any(map(is_global, tensors_in((args, kwargs)))):
            return True
        if module is None or (rank.step and rank.config.global_view):
            return module is not None
        if self.found_plain != _Models.marked and _has_parallelized(module):
            return True
        self.found_plain = _Models.marked if module is self.module else -1
        return False

    def run(self, args: Args, kwargs: Kwargs) -> Any:
        rank, module = current(), self._module(args)
        self.options.count_as_compiled()
        if active_region(rank):
            return self.fn(*args, **kwargs)
        if module is not None and self._is_early(rank, module):
            with wanting(self.wrap_first):
                return self.fn(*args, **kwargs)
        return self.compute(module, self.fn, *args, **kwargs)

    def _is_early(self, rank: Rank, module: nn.Module) -> bool:
        if _IS_BLOCK not in vars(module) and not rank.step and _has_parallelized(module):
            return True
        return _asks_first(vars(module).get("forward") if self.calls_module else self.fn)

    def wrap_first(self, module: nn.Module, forward: Function) -> Function:
        return partial(self.compute, module, forward)

    def _wrap_among(
        self, chosen: Collection[nn.Module], module: nn.Module, forward: Function
    ) -> Function:
        return partial(self.compute, module, forward) if module in chosen else forward

    def compute(self, module: nn.Module | None, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
        rank = current()
        if active_region(rank):
            return fn(*args, **kwargs)
        if module is not None and (parts := _parts_to_compile(rank, module)):
            with wanting(partial(self._wrap_among, parts)):
                return fn(*args, **kwargs)
        compiler = self.own
        if module is not None:
            compiler = self.compilers.setdefault(module, Compiler(self.options, self.wrap_first))
        with wanting(None):
            return _in_region(compiler, None, fn, *args, **kwargs)


never_compile(CompiledCall.is_ours, CompiledCall.run, CompiledCall.compute)


def _parts_to_compile(rank: Rank, module: nn.Module) -> set[nn.Module]:
    """One graph for a whole model would gather all weights at once, and delay all their sums."""
    blocks = set() if vars(module).get(_IS_BLOCK) else set(_marked_within(module))
    for block in blocks:
        if not _asks_first(vars(block).get("forward")):
            torch_private.divert_calls(block, as_wanted)
    return blocks or (set(module.modules()) if rank.router else set())


def _obstacle(rank: Rank) -> str:
    cursor = rank.step.parts.get(PlanCursor) if rank.step else None
    if rank.config.mode == "auto_parallel" or (isinstance(cursor, PlanCursor) and cursor.choices):
        return "follows a searched or loaded plan"
    if host_router(rank):
        return "is trained by AdaSum"
    return "runs between pipeline stages" if rank.router else ""


def _in_region(
    compiler: Compiler, outer: Region | None, fn: Function, /, *args: Any, **kwargs: Any
) -> Any:
    rank = current()
    if rank.is_dry_run or rank.config.is_trial or compiler.options.is_forced_eager():
        return fn(*args, **kwargs)
    if not torch_private.in_backward():  # A recomputation must save what its forward has saved.
        with without_tripwire():
            is_watched = in_captured_call() or torch_private.has_dispatch_mode()
        obstacle = "is captured, or under a dispatch mode" if is_watched else _obstacle(rank)
        compiler.is_off = bool(obstacle)
        if obstacle:
            report(compiler, f"the call at {user_line()} {obstacle}", is_break=not is_watched)
    if compiler.is_off:
        return fn(*args, **kwargs)
    return Region(rank, compiler, outer).run(fn, args, kwargs)


def _checkpoint(checkpoint: Function, /, function: Any = None, *args: Any, **kwargs: Any) -> Any:
    """What is compiled in a checkpoint's forward must be compiled when backward repeats it."""
    if function is None:  # From torch 2.14 on, that makes a decorator.
        return checkpoint(function, *args, **kwargs)
    if region := active_region(current()):
        function = partial(_like_forward, region, function)
        return region.outside(partial(checkpoint, function), args, kwargs)
    if wanted.wrap:
        function = partial(_while_wanting, wanted.wrap, function)
    return checkpoint(function, *args, **kwargs)


def _like_forward(outer: Region, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    with nullcontext() if current() is outer.rank else in_replica(outer.rank):
        return _in_region(outer.compiler, outer, fn, *args, **kwargs)


def _while_wanting(wrap: Wrap, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    with wanting(wrap):
        return fn(*args, **kwargs)


never_compile(_checkpoint)


def entering_model(enter: Function) -> Function:
    """A compiled function may call a whole model, which starts a step of its own."""
    region = active_region(current())
    if region is None or region.is_global:
        return enter
    wanting_it = partial(_while_wanting, region.compiler.wrap, enter)
    return lambda *args: region.outside(wanting_it, args, {})
