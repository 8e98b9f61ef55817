"""The plan of one operator call: built once for given shapes, layouts and strategy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from torch import Tensor

from .._sharding import arrange
from .._sharding.arrange import Arrangement, Counts, Malformed
from .._sharding.layout import Layout, Shape
from .._sharding.named import Mapped
from .._sharding.signature import Mismatch
from .errors import ShapeError, StrategyError, listing, path_to, user_line
from .guide import Choice
from .moves import move_between
from .rank import Rank, remember
from .rule import RULES, Function, Request, Rule, Strategy
from .shard import held_layout
from .site import Site


def name_of(func: Function, strategy: Strategy | None = None) -> str:
    return strategy.name if strategy else getattr(func, "__name__", str(func)).strip("_")


def bind(name: str, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any], shapes: Any) -> Any:
    try:
        return rule.bind(args, kwargs)
    except Mismatch as problem:
        message = f"{name} at {user_line()} cannot take shapes {listing(shapes)}.\n{problem}"
        raise ShapeError(message) from None


def _counts(strategy: Strategy, shapes: list[Shape], world: int, args: Sequence[Any]) -> Counts:
    """The strategy's counts. A Python number may be given (), as MindSpore makes it a tensor."""
    if callable(strategy.counts):
        return strategy.counts(shapes, world)
    numbers = sum(isinstance(arg, (int, float)) for arg in args)
    filled = [entry for entry in strategy.counts if entry]
    if 0 < len(strategy.counts) - len(shapes) <= numbers and len(filled) == sum(map(bool, shapes)):
        return tuple(filled.pop(0) if shape else () for shape in shapes)
    return strategy.counts


def _refusal(
    strategy: Strategy, counts: Counts, shapes: list[Shape], why: Malformed, options: list[Counts]
) -> StrategyError:
    used = f"{counts} with out_strategy {strategy.out_counts}" if strategy.out_counts else counts
    options = [option for option in options if option != counts] if counts not in options else []
    hint = f" Try {' or '.join(map(str, options))}." if options else ""
    path = path_to(strategy.owner)
    return StrategyError(
        f"{strategy.name} at {user_line()} cannot use {used} for "
        f"{'shapes' if len(shapes) > 1 else 'shape'} {listing(list(shapes))}.\n{why}{hint}\n"
        f"The strategy{f' of {path}' if path else ''} was set at {strategy.line}."
    )


def entry_layouts(
    rank: Rank, strategy: Strategy, shapes: list[Shape], args: Sequence[Any]
) -> list[Layout]:
    """Where a strategy puts the inputs of an operator that has no device matrix."""
    counts = _counts(strategy, shapes, rank.world, args)
    try:
        arrange.check_counts(counts, [len(shape) for shape in shapes])
        return [arrange.lone_layout(*pair, rank.world) for pair in zip(shapes, counts)]
    except Malformed as why:
        options = [tuple((1,) * len(shape) for shape in shapes)]
        raise _refusal(strategy, counts, shapes, why, options) from None


def exit_layouts(strategy: Strategy, outputs: list[Layout], shapes: list[Shape]) -> Any:
    """Where the `out_strategy` of such an operator puts its results."""
    assert strategy.out_counts is not None and not callable(strategy.counts)
    try:
        return arrange.final_layouts(outputs, strategy.out_counts)
    except Malformed as why:
        raise _refusal(strategy, strategy.counts, shapes, why, []) from None


def _by_layouts(rule: Rule, request: Request, counts: Counts) -> Arrangement:
    """A strategy of `Layout`s says where the inputs are, and the operator goes to them."""
    signature, shapes = request.signature, [layout.shape for layout in request.held]
    if "enable_nd_tp" in request.attributes:  # The inputs may then cut a dimension differently.
        arrange.check_counts(counts, [len(shape) for shape in shapes])
    else:
        arrange.factor_counts(signature, counts)
    named = tuple(arrange.lone_layout(*pair, request.world) for pair in zip(shapes, counts))
    held = arrange.reconciled(signature, named)
    return replace(_arrangement(rule, Request(signature, held), False), stored=named)


def _arrangement(rule: Rule, request: Request, writes: bool) -> Arrangement:
    if request.counts and any(isinstance(entry, Mapped) for entry in request.counts):
        layouts = _by_layouts(rule, request, request.counts)
    elif rule.arrange:
        layouts = rule.arrange(request)
    elif request.counts is None:
        layouts = arrange.by_inputs(request.signature, request.held, pinned=writes)
    else:
        layouts = arrange.by_strategy(request.signature, request.counts, request.world)
    if request.out_counts is not None and layouts.finals is None:
        return replace(layouts, finals=arrange.final_layouts(layouts.outputs, request.out_counts))
    return layouts


def _as_used(held: tuple[Layout, ...]) -> tuple[Layout, ...]:
    """Cuts that only save memory must not steer an operator that has other inputs."""
    if all(layout.in_use or prod(layout.shape) == 1 for layout in held):
        return held
    return tuple(layout.in_use or layout for layout in held)


def _still_stored(rule: Rule, request: Request, layouts: Arrangement) -> Arrangement:
    """What is computed from such cuts alone, such as a cast, is to be used as its inputs are."""
    coarse = Request(request.signature, tuple(layout.in_use or layout for layout in request.held))
    outputs = (
        out if out.partial or other.partial or rule.unmoved == 0 else out.used_as(other)
        for out, other in zip(layouts.outputs, _arrangement(rule, coarse, False).outputs)
    )
    return replace(layouts, outputs=tuple(outputs))


class Plan:
    """The moves before an operator, its local code, and the layouts of its results.

    With no `site`, the operator has no rule for this call, and runs on whole inputs.
    """

    def __init__(
        self,
        rank: Rank,
        func: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        held: tuple[Layout, ...],
        strategy: Strategy | None,
        writes: bool,
        choice: Choice | None = None,
    ) -> None:
        shapes = [layout.shape for layout in held]
        rule = RULES.get(func)
        signature = bind(name_of(func, strategy), rule, args, kwargs, shapes) if rule else None
        self.held, self.proven = held, False
        self.meets_cut = any(layout.axes for layout in held)
        self.site: Site | None = None
        self.rule = self.local = self.check = self.finals = None
        if rule is None or signature is None:
            self.stored = tuple(Layout.whole(shape, rank.world) for shape in shapes)
            self.moves = [move_between(rank, *pair) for pair in zip(held, self.stored)]
            return
        seen = held if writes or rule.unmoved == 0 else _as_used(held)
        request = Request(signature, choice.layouts(signature, held) if choice else seen)
        if strategy:
            counts = _counts(strategy, shapes, rank.world, args)
            request = Request(signature, held, counts, strategy.out_counts, strategy.attributes)
        try:
            layouts = _arrangement(rule, request, writes)
        except Malformed as why:
            assert strategy and request.counts is not None
            options = arrange.nearest_strategies(signature, request.counts, rank.world)
            raise _refusal(strategy, request.counts, shapes, why, options) from None
        if not strategy and seen == held and any(layout.in_use for layout in held):
            layouts = _still_stored(rule, request, layouts)
        if writes and layouts.outputs[0].shape != shapes[0]:
            raise ShapeError(
                f"{name_of(func, strategy)} at {user_line()} cannot write a result of shape "
                f"{layouts.outputs[0].shape} into a tensor of shape {shapes[0]}."
            )
        self.rule, self.stored = rule, layouts.stored
        self.moves = [
            move_between(rank, *three) for three in zip(held, layouts.inputs, layouts.gradients)
        ]
        self.site = Site(rank, signature, layouts, held, tuple(self.moves))
        self.check, self.meets_cut = (
            rule.check,
            self.meets_cut or bool(layouts.cuts or layouts.finals),
        )
        if rule.always_local or not signature.coded.isdisjoint(layouts.cuts):
            self.local = rule.local
        if layouts.finals:
            self.finals = [
                move_between(rank, *pair) for pair in zip(layouts.outputs, layouts.finals)
            ]


def frozen(value: Any) -> Any:
    """The part of an argument that a plan may depend on, as a key."""
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, (tuple, list)):
        return tuple(map(frozen, value))
    if isinstance(value, dict):
        return tuple((name, frozen(item)) for name, item in value.items())
    if isinstance(value, slice):
        return slice, frozen(value.start), frozen(value.stop), frozen(value.step)
    if isinstance(value, bool):
        return bool, value
    # Learning rates and scales change on every step, and no layout depends on them.
    return type(value) if isinstance(value, float) or value.__hash__ is None else value


def plan_for(
    rank: Rank,
    func: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[Tensor],
    strategy: Strategy | None,
    writes: bool,
    choice: Choice | None = None,
) -> Plan:
    held = tuple(held_layout(rank, tensor) for tensor in tensors)
    constants = frozen((args, kwargs)) if func in RULES else None
    key = func, strategy.key if strategy else choice, held, constants
    return rank.plans.get(key) or remember(
        rank.plans, key, Plan(rank, func, args, kwargs, held, strategy, writes, choice)
    )
