"""The plan of one operator call: built once for given shapes, layouts and strategy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from math import prod

import torch
from torch import Tensor

from ..._sharding import arrange
from ..._sharding.arrange import Arrangement, Counts, Malformed
from ..._sharding.layout import Layout, Shape
from ..._sharding.named import Mapped
from ..._sharding.redistribution import cost
from ..._sharding.signature import Mismatch, Signature
from ..base import (
    Args,
    Function,
    Kwargs,
    Map,
    ParallelError,
    ShapeError,
    StrategyError,
    counting_writes,
    listing,
    path_to,
    tensors_in,
    user_line,
    with_tensors,
)
from ..data_parallel import read
from ..redistribute import Redistribution, redistribution
from ..state import PlanCache, Rank
from ..tensor import (
    Geometry,
    geometry,
    global_shape,
    held_layout,
    is_copy,
    is_unplaced,
    lineage,
    meta,
)
from .aliasing import NO_ALIASING, Aliasing, apart, conforming, predict
from .cache_key import GeometryKey, argument_key, geometry_key
from .local_context import LocalContext
from .op_info import op_info, written
from .placement import stand_in
from .plan_cursor import Choice, OpKey, PlanCursor
from .rule import RULES, Rule, RuleCall, Strategy


@dataclass(slots=True)
class OpCall:
    """An operator call on the slow path. `tensors` replace those in the arguments as it goes."""

    func: Function
    args: Args
    kwargs: Kwargs
    tensors: list[Tensor]
    is_inplace: bool
    strategy: Strategy | None = None
    choice: Choice | None = None
    name: str | None = None  # what plans call it
    op_key: OpKey | None = None

    @property
    def targets(self) -> list[Tensor]:
        """The tensors that it is known to change."""
        return self.tensors[: self.is_inplace] + written(self.func, self.args, self.kwargs)


def name_of(func: Function, strategy: Strategy | None = None) -> str:
    return strategy.name if strategy else getattr(func, "__name__", str(func)).strip("_")


def bind(func: Function, args: Args, kwargs: Kwargs, strategy: Strategy | None) -> Signature | None:
    try:
        return RULES[func].bind(args, kwargs) if func in RULES else None
    except Mismatch as problem:
        shapes = listing(map(global_shape, tensors_in((args, kwargs))))
        where = f"{name_of(func, strategy)} at {user_line()}"
        raise ShapeError(f"{where} cannot take shapes {shapes}.\n{problem}") from None


def reshape_refusal(func: Function) -> ParallelError:
    return ParallelError(
        f"{func.__name__} at {user_line()} would change the shape of a sharded tensor in place. "
        "Use the form without the trailing underscore."
    )


def _counts(strategy: Strategy, shapes: list[Shape], world: int, args: Args) -> Counts:
    """The strategy's counts. A Python number may have an entry too."""
    if callable(strategy.counts):
        return strategy.counts(shapes, world)
    given, operands = iter(shapes), list[Shape | None]()
    for arg in args:
        operands += [None] if isinstance(arg, (int, float)) else islice(given, len(tensors_in(arg)))
    return arrange.for_tensors(strategy.counts, [*operands, *given])


def _refusal(
    strategy: Strategy, counts: Counts, shapes: list[Shape], why: Malformed, options: list[Counts]
) -> StrategyError:
    used = f"{counts} with out_strategy {strategy.out_counts}" if strategy.out_counts else counts
    hint = f" Try {' or '.join(map(str, options))}." if options and counts not in options else ""
    path = path_to(strategy.owner)
    return StrategyError(
        f"{strategy.name} at {user_line()} cannot use {used} for "
        f"{'shapes' if len(shapes) > 1 else 'shape'} {listing(shapes)}.\n{why}{hint}\n"
        f"The strategy{f' of {path}' if path else ''} was set at {strategy.line}."
    )


def entry_layouts(strategy: Strategy, shapes: list[Shape], world: int, args: Args) -> list[Layout]:
    """Where a strategy puts the inputs of an operator that has no device matrix."""
    counts = _counts(strategy, shapes, world, args)
    try:
        arrange.check_counts(counts, [len(shape) for shape in shapes])
        return [arrange.lone_layout(*pair, world) for pair in zip(shapes, counts)]
    except Malformed as why:
        options = [tuple((1,) * len(shape) for shape in shapes)]
        raise _refusal(strategy, counts, shapes, why, options) from None


def exit_layouts(
    strategy: Strategy, outputs: list[Layout], shapes: list[Shape]
) -> Sequence[Layout]:
    """Where the `out_strategy` of such an operator puts its results."""
    assert strategy.out_counts is not None and not callable(strategy.counts)
    try:
        return arrange.final_layouts(outputs, strategy.out_counts)
    except Malformed as why:
        raise _refusal(strategy, strategy.counts, shapes, why, []) from None


def _by_layouts(rule: Rule, request: RuleCall, counts: Counts) -> Arrangement:
    """A strategy of `Layout`s says where the inputs are, and the operator goes to them."""
    signature, shapes = request.signature, [layout.shape for layout in request.held]
    if "enable_nd_tp" in request.attributes:  # The inputs may then shard a dimension differently.
        arrange.check_counts(counts, [len(shape) for shape in shapes])
    else:
        arrange.factor_counts(signature, counts)
    named = tuple(arrange.lone_layout(*pair, request.world) for pair in zip(shapes, counts))
    held = arrange.reconciled(signature, named)
    return replace(arrangement(rule, RuleCall(signature, held), False), stored=named)


def arrangement(rule: Rule, request: RuleCall, is_inplace: bool) -> Arrangement:
    if request.counts and any(isinstance(entry, Mapped) for entry in request.counts):
        layouts = _by_layouts(rule, request, request.counts)
    elif rule.arrange:
        layouts = rule.arrange(request)
    else:
        layouts = request.usual_layouts(pinned=is_inplace)
    if request.out_counts is not None and layouts.finals is None:
        return replace(layouts, finals=arrange.final_layouts(layouts.outputs, request.out_counts))
    return layouts


def _by_strategy(rule: Rule, request: RuleCall, strategy: Strategy, call: OpCall) -> Arrangement:
    shapes = [layout.shape for layout in request.held]
    counts = _counts(strategy, shapes, request.world, call.args)
    out, flags = strategy.out_counts, strategy.attributes
    request = replace(request, counts=counts, out_counts=out, attributes=flags)
    try:
        return arrangement(rule, request, call.is_inplace)
    except Malformed as why:
        options = arrange.nearest_strategies(request.signature, counts, request.world)
        raise _refusal(strategy, counts, shapes, why, options) from None


def _by_inputs(rule: Rule, request: RuleCall, call: OpCall) -> Arrangement:
    """Optimizer sharding only saves memory, so it must not steer an operator with other inputs."""
    signature, held = request.signature, request.held
    in_use = tuple(layout.in_use or layout for layout in held)
    only_stored = all(layout.in_use or prod(layout.shape) == 1 for layout in held)
    seen = held if call.is_inplace or rule.is_lookup or only_stored else in_use
    wanted = call.choice.layouts(signature, held) if call.choice else seen
    layouts = arrangement(rule, RuleCall(signature, wanted), call.is_inplace)
    if seen != held or in_use == held:
        return layouts
    usual = arrangement(rule, RuleCall(signature, in_use), False)
    if rule.is_lookup:
        return layouts if call.choice else _cheaper_lookup(held, layouts, usual)
    return _used_as(layouts, usual)


def _used_as(layouts: Arrangement, usual: Arrangement) -> Arrangement:
    """What is computed from stored shards alone, such as a cast, is used as its inputs are."""
    pairs = zip(layouts.outputs, usual.outputs)
    outputs = (out if out.partial or used.partial else out.used_as(used) for out, used in pairs)
    return replace(layouts, outputs=tuple(outputs))


def _cheaper_lookup(held: Sequence[Layout], stored: Arrangement, usual: Arrangement) -> Arrangement:
    """Read a table where it is stored, or gather it. Either way the result has its usual layout."""
    wanted = (usual.finals or usual.outputs)[0].summed
    if (stored.finals or stored.outputs)[0] is wanted:
        return stored

    def price(option: Arrangement) -> int:
        return sum(map(cost, (*held, option.outputs[0]), (*option.inputs, wanted)))

    return min(usual, replace(stored, finals=(wanted,)), key=price)


def _report_misfit(rank: Rank, call: OpCall, signature: Signature, held: Sequence[Layout]) -> None:
    if call.choice and rank.step and not call.choice.fits(signature, tuple(held)):
        rank.step.parts[PlanCursor].warn_of_misfit(name_of(call.func), held)


@dataclass(slots=True, init=False, repr=False, eq=False)  # There may be tens of thousands.
class OpPlan:
    """How an operator reads its inputs, what it computes on shards, and its results' layouts.

    With no `held` layouts, the tensors are this rank's own. With those and no `context`, the
    operator has no rule for this call, and runs on replicated inputs.
    """

    func: Function
    rule: Rule | None
    kernel: Function
    held: Sequence[Layout]
    context: LocalContext | None
    stored: Sequence[Layout]  # where a parameter is kept if this is its first use
    inputs: Sequence[Redistribution]
    outputs: Sequence[Layout]
    finals: Sequence[Redistribution]  # of the outputs, where a strategy fixes their layouts
    check: Function | None
    aliasing: Aliasing
    factor: int  # of the lineage
    positions: tuple[int, ...] | None
    stand_ins: tuple[int, ...]
    reads: Sequence[tuple[int, Map]]
    layout: Layout | None  # of the first result, like the next two
    term: Layout | None  # if it is a partial sum
    geometry: Geometry | None
    is_inplace: bool
    has_strategy: bool
    meets_sharded: bool
    falls_back: bool
    writes_back: bool
    watches: bool
    prepares: bool
    may_copy: bool
    may_only_tag: bool
    may_return_input: bool  # whether a kernel that returns the first argument has done all
    is_custom: bool  # whether the rule's own code runs, which may send messages
    only_tags: bool  # once its first run has shown that nothing more is needed
    is_proven: bool  # whether its results have had the shapes that it promises

    def __init__(self, rank: Rank, call: OpCall, held: Sequence[Layout], facts: Facts) -> None:
        self.context = self.check = None
        self.stored = self.outputs = self.inputs = self.finals = ()
        self.aliasing, self.is_custom = NO_ALIASING, False
        self.only_tags = self.is_proven = False
        self.func, self.held, self.is_inplace = call.func, held, call.is_inplace
        self.rule, self.has_strategy = RULES.get(call.func), bool(call.strategy)
        self.kernel = partial(meta.compute, call.func) if rank.is_dry_run else call.func
        self.meets_sharded = any(layout.axes for layout in held)
        self.factor = self._factor(call) if held else 0
        if held:
            self._arrange(rank, call, tuple(held))
        self.positions, self.stand_ins, geometries = facts
        self.falls_back = self._gathers_everything()
        self.writes_back = call.is_inplace and bool(self.inputs and self.inputs[0].forward)
        # With no rule, only its schema or its effect tells which inputs an operator changes.
        info, is_unknown = op_info(call.func), bool(held) and self.context is None
        self.watches = is_unknown and bool(info.writes or info.is_opaque)
        self.reads = (*self._reads(rank, call), *self._watched_copies(call))
        self.prepares = any((self.reads, self.check, call.is_inplace, self.watches, self.is_custom))
        self._plan_results(geometries)

    def _plan_results(self, geometries: tuple[GeometryKey, ...]) -> None:
        """Most calls give one new tensor, which only has to be tagged with a layout and strides."""
        self.layout = self.outputs[0] if self.outputs else None
        self.term = self.layout if self.layout and self.layout.partial else None
        self.geometry = self.geometry_of(0) if self.outputs else None
        # A shard's own strides may force `reshape` to copy where one device would not.
        self.may_copy = self.aliasing.is_view and bool(self.rule and self.rule.always_local)
        self.may_only_tag = bool(self.positions) and not self._needs_care(geometries)
        is_plain = not (self.finals or self.watches or op_info(self.func).reshapes)
        self.may_return_input = is_plain and (self.positions or ())[:1] == (0,)

    def _factor(self, call: OpCall) -> int:
        """Only a rule's plan is for certain constants. An elementwise one's numbers are values."""
        constants = (call.args, call.kwargs) if self.rule and not self.rule.ignores_floats else ()
        return lineage.factor(getattr(call.func, "__name__", ""), constants)

    def _gathers_everything(self) -> bool:
        """Whether it has no rule, or one under which nothing stays sharded."""
        sharded = [layout.axes and prod(layout.shape) > 1 for layout in self.held]
        if self.context is None or not any(sharded):
            return any(sharded)
        if self.has_strategy or self.context.layouts.cuts:
            return False
        # Weights that are sharded only for storage are gathered by design, and so is an input
        # that the rule would keep sharded, if that is cheaper or the target is replicated.
        pairs = zip(self.context.signature.inputs, (t.in_use or t for t in self.held))
        factors = [d.factor for dims, t in pairs for d, cut in zip(dims, t.cuts) if cut.axes]
        return bool(factors) and not any(factors)

    def geometry_of(self, index: int) -> Geometry | None:
        """What a result must carry, unless it is a view that has an offset to add or is a copy."""
        layout = self.finals[index].target if self.finals else self.outputs[index]
        found = self.aliasing.geometries[index] if self.aliasing.geometries[index:] else None
        return geometry.notable(layout.shape, found) if layout.axes and found else None

    def _needs_care(self, geometries: tuple[GeometryKey, ...]) -> bool:
        is_unusual = any(plan.forward or plan.backward for plan in self.inputs) or any(
            key and any(key[1:]) for key in geometries
        )
        may_alias = self.aliasing.is_view or self.rule is None or self.rule.follows_input
        special = self.is_inplace, self.finals, self.stand_ins, op_info(self.func).makes_like
        return any(special) or (may_alias and is_unusual) or bool(self.held and not self.layout)

    def _arrange(self, rank: Rank, call: OpCall, held: tuple[Layout, ...]) -> None:
        rule, signature = self.rule, bind(call.func, call.args, call.kwargs, call.strategy)
        if rule is None or signature is None:
            self.stored = [Layout.replicated(layout.shape, rank.world) for layout in held]
            self.inputs = [redistribution(rank, *pair) for pair in zip(held, self.stored)]
            return
        if call.strategy:
            layouts = _by_strategy(rule, RuleCall(signature, held), call.strategy, call)
        else:
            layouts = _by_inputs(rule, RuleCall(signature, held), call)
            _report_misfit(rank, call, signature, held)
        if call.is_inplace and layouts.outputs[0].shape != held[0].shape:
            raise ShapeError(
                f"{name_of(call.func, call.strategy)} at {user_line()} cannot write a result of "
                f"shape {layouts.outputs[0].shape} into a tensor of shape {held[0].shape}."
            )
        plan = partial(redistribution, rank)
        self.inputs = tuple(map(plan, held, layouts.inputs, layouts.gradients))
        self.finals = tuple(map(plan, layouts.outputs, layouts.finals or ()))
        self.context = LocalContext(rank, signature, layouts, held, self.inputs)
        self.stored, self.outputs = layouts.stored, layouts.outputs
        self.meets_sharded |= bool(layouts.cuts or layouts.finals)
        self.check = rule.check and partial(rule.check, self.context)
        if rule.local and (rule.always_local or not signature.custom.isdisjoint(layouts.cuts)):
            self.kernel, self.is_custom = partial(rule.local, self.context), rule.may_communicate
        self._follow_one_device(call, rule, signature, layouts.finals or layouts.outputs)

    def _follow_one_device(
        self, call: OpCall, rule: Rule, signature: Signature, results: Sequence[Layout]
    ) -> None:
        """On replicated tensors with true strides, the kernel does that by itself."""
        if not call.is_inplace and (self.meets_sharded or any(map(geometry_key, call.tensors))):
            args, kwargs = with_tensors((call.args, call.kwargs), call.tensors)
            self.aliasing = predict(call.func, args, kwargs, rule, signature, results)
            self.kernel = conforming(self.aliasing, self.kernel)
        elif call.is_inplace and self.meets_sharded and self.held[1:]:
            self.kernel = partial(apart, self.kernel)

    def _reads(self, rank: Rank, call: OpCall) -> list[tuple[int, Map]]:
        """What is done to which tensor before the kernel, in order."""
        reads: list[tuple[int, Map]] = [(i, partial(stand_in, rank)) for i in self.stand_ins]
        own = self.rule.reads_itself if self.rule and self.context else None
        for i, plan in enumerate(self.inputs):
            if (plan.forward or plan.backward) and i != own:
                how = partial(self.context.read, i) if self.context else partial(read, plan)
                reads.append((i, how))
        if self.context is None and self.held and not self.is_inplace:
            reads += _true_strides(call)
        if self.writes_back and op_info(self.func).reshapes:
            raise reshape_refusal(self.func)
        return reads + [(0, torch.clone)] * self.writes_back

    def _watched_copies(self, call: OpCall) -> list[tuple[int, Map]]:
        """A write to one of these must be seen, since it has to be carried back."""
        pairs = enumerate(zip(self.inputs, call.tensors)) if self.watches else ()
        return [(i, counting_writes) for i, (plan, t) in pairs if plan.forward or is_copy(t)]


def _true_strides(call: OpCall) -> list[tuple[int, Map]]:
    """A replicated operator gets one device's strides; with their gaps, only if it makes views."""
    reads: list[tuple[int, Map]] = []
    for i, tensor in enumerate(call.tensors):
        if where := getattr(tensor, "_geometry", None):
            dense = geometry.preserved(tensor)
            if op_info(call.func).may_alias or (dense and dense.strides == where.strides):
                reads.append((i, partial(geometry.restrided, where.strides)))
    return reads


# Of a call's tensors: their positions if all are plain arguments, the numbers of those that are
# parameters with no layout yet, and their geometries.
Facts = tuple[tuple[int, ...] | None, tuple[int, ...], tuple[GeometryKey, ...]]


class OpPlans(PlanCache[object, OpPlan]):
    """A rank's plans, by everything that they are built from."""


def _facts(rank: Rank, call: OpCall) -> Facts:
    positions = tuple([i for i, arg in enumerate(call.args) if isinstance(arg, Tensor)])
    target = call.tensors[0] if call.is_inplace else None
    readable = enumerate(call.tensors) if rank.config.global_view else ()
    unplaced = tuple([i for i, t in readable if is_unplaced(t) and t is not target])
    geometries = tuple(map(geometry_key, call.tensors))
    return positions if len(positions) == len(call.tensors) else None, unplaced, geometries


def plan_for(rank: Rank, call: OpCall, is_global: bool = True) -> OpPlan:
    held = tuple([held_layout(rank, t) for t in call.tensors]) if is_global else ()
    facts, cache, constants = _facts(rank, call), rank.caches[OpPlans], None
    if is_global and call.func in RULES:
        constants = argument_key((call.args, call.kwargs), call.func)
    how = call.strategy.key if call.strategy else call.choice
    key = call.func, how, held, call.is_inplace, facts, constants
    try:
        known = cache.get(key)
    except TypeError:  # An argument cannot be hashed.
        return OpPlan(rank, call, held, facts)
    return known or cache.put(key, OpPlan(rank, call, held, facts), rank.step)
