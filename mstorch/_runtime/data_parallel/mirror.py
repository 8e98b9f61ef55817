"""The mirror: how parameters' partial gradients reach the reducer in the global view.

An operator reads a parameter through a node that hands the partial gradient to the mirror, and
passes nothing on. The sums are added to the parameter's other gradients when backward ends, so
only finished gradients are ever added. Where that cannot be (a hook on the parameter,
`create_graph`, a backward that mstorch does not see), the node sums at once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import inf
from typing import Any

import torch
from torch import Tensor

from ..base import no_dispatch
from ..base.torch_private import has_hooks, quick_apply
from ..redistribute import Redistribution, SparseGrad, linear
from ..state import Rank
from ..tensor import raw_grad
from .buckets import BucketStore
from .reducer import WHY, GradientReducer
from .working import original_of

_CASTS = {"ToCopyBackward0", "_WorkingCopyBackward"}
_CHEAP_NODES = {*_CASTS, "TBackward0", "TransposeBackward0", "PermuteBackward0"}


class Use:
    """The reads of a parameter, or its cast or transpose, whose gradients one group sums."""

    __slots__ = "group", "late", "leaf", "origin", "plan", "readers", "scale", "source", "step"

    def __init__(self, x: Tensor, leaf: Tensor, plan: Redistribution, scale: float = 1.0) -> None:
        self.source, self.leaf, self.plan, self.readers = x, leaf, plan, 0
        self.scale = scale  # of the sum
        self.late = 0  # a small weight's number, from 1. Those are summed after the others.
        self.step, self.origin = plan.rank.step, plan.rank.cause(WHY)
        self.group = plan.backward[0].group if plan.backward else ()

    def mirror(self) -> Mirror | None:
        """The running mirror, if these gradients may bypass autograd."""
        step = self.plan.rank.step
        if not (step and step.backward) or torch.is_grad_enabled() or has_hooks(self.leaf):
            return None
        if self.source is not self.leaf and has_hooks(self.source):
            return None
        return step.parts[Mirror] if self.plan.mirrors or self.plan.scatters else None

    def hand_over(self, grad: Tensor, mirror: Mirror | None) -> Tensor | None:
        """Take one reader's partial gradient. Returns what autograd is to pass on."""
        if mirror is None or grad.is_sparse:
            there, back = self.plan.maps(self.origin)
            return linear(grad, back, there)
        mirror.add(self, grad)
        return None


class Uses(dict[object, Use]):
    """A step's uses of weights, by the id of the source and the layout of its gradient."""

    def __init__(self) -> None:
        self.small: dict[int, Tensor] = {}  # by id: the weights that may share a node
        self.shared: dict[int, tuple[Tensor, list[Use]]] | None = None  # its outputs and their uses

    def clear(self) -> None:
        super().clear()
        self.shared = None


def count_reader(x: Tensor, leaf: Tensor, plan: Redistribution) -> Use:
    # A working copy is not to live until backward, so its gradient goes straight to the weight.
    source = leaf if x is leaf or (original_of(x) is leaf and not has_hooks(x)) else x
    step, key = plan.rank.step, (id(source), plan.gradient, x.dtype)
    uses = step.parts[Uses] if step else Uses()
    if (use := uses.get(key)) is None:
        use = uses[key] = Use(source, leaf, plan)
        if plan.mirrors and id(x) in uses.small:
            use.late = len(uses)
    use.readers += 1
    return use


class SparseGrads:
    """A step's sparse gradients. They bypass autograd, whose sparse tensors have no counts."""

    def __init__(self) -> None:
        self.tables: set[int] = set()  # in forward: the ids of the leaves that will get one
        self.found: list[tuple[Tensor, SparseGrad]] = []  # in backward


class Mirror:
    """Collects a backward pass's partial gradients, which come in one order on every rank."""

    def __init__(self, expected: int = 0, store: BucketStore | None = None) -> None:
        self.expected, self.store = expected, store
        self.accumulation: Accumulation | None = None
        self.waiting: dict[Use, tuple[Tensor, int]] = {}  # a running sum, and how many it holds
        # Their order must not depend on which of them have shared a node.
        self.late: list[tuple[Use, Tensor]] = []
        self.reducer: GradientReducer | None = None
        self.uses: list[Use] = []
        self.sums: dict[int, Tensor] = {}  # by the number of the use
        self.adds_to_grads = False  # whether a sum may go into a `.grad` that is there already
        self.asked: set[int] = set()  # the ids of the leaves; asking torch about them is slow

    def landing(self, use: Use, like: Tensor) -> Tensor | None:
        """The place in a bucket that the next gradient had last step, to compute it there."""
        if self.store is None or use.readers > 1 or use.plan.scatters:
            return None
        return self.store.landing((len(self.uses), like.shape, like.dtype, use.group), like)

    def add(self, use: Use, gradient: Tensor) -> None:
        if use.readers > 1:
            before, count = self.waiting.pop(use, (None, 0))
            gradient = gradient if before is None else before + gradient
            if count + 1 < use.readers:
                self.waiting[use] = gradient, count + 1
                return
        if use.late:
            self.late.append((use, gradient))
        else:
            self.put(use, gradient)
        if self.late and len(self.late) + len(self.uses) == self.expected:
            self._put_late()

    def _put_late(self) -> None:
        late, self.late = self.late, []
        for pair in sorted(late, key=lambda pair: -pair[0].late):
            self.put(*pair)

    def put(self, use: Use, gradient: Tensor) -> None:
        due = self.accumulation.passed_on(use, gradient) if self.accumulation else gradient
        if due is None:
            return
        if self.reducer is None:
            config = (use.step or use.plan.rank).config
            self.reducer = GradientReducer(use.plan.rank, config, self.expected, self.store)
            self.reducer.place = use.plan.rank.place(use.step.place if use.step else 0)
        self.uses.append(use)
        how = use.plan if use.plan.scatters else use.group
        self.reducer.put(due, how, use.origin, use.leaf)
        if self.reducer.arrived:
            self._deliver(self.reducer.take_arrived())

    def _deliver(self, sums: Iterable[tuple[int, Tensor]]) -> None:
        """Take the sums home as they arrive, so that no second set of gradients piles up."""
        for number, total in sums:
            use = self.uses[number]
            total = total if use.scale == 1 else total.mul_(use.scale)
            if use.source is use.leaf:
                if total.dtype is not use.leaf.dtype or not (total.is_cpu and use.leaf.is_cpu):
                    total = total.to(use.leaf.device, use.leaf.dtype)
                before = raw_grad.__get__(use.leaf) if self.adds_to_grads else None
                if before is not None and not before.is_sparse:
                    before.add_(total)
                    continue
            self.sums[number] = total

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """Each use's source with its summed gradient, unless `.grad` has taken that."""
        for use, (gradient, _) in self.waiting.items():  # Some of its readers led nowhere.
            if use.late:
                self.late.append((use, gradient))
            else:
                self.put(use, gradient)
        self._put_late()
        self._deliver(self.reducer.finish() if self.reducer else ())
        return [(self.uses[number].source, self.sums.pop(number)) for number in sorted(self.sums)]


class Accumulation:
    """Partial gradients that wait, over several backward passes, to be summed once."""

    def __init__(self, rank: Rank) -> None:
        self.keeps_unsharded = rank.config.zero_level == 1
        self.held: dict[object, tuple[Use, Tensor]] = {}

    @staticmethod
    def key_of(use: Use) -> object:
        return id(use.leaf), use.plan.source, use.plan.gradient, use.source.stride()

    def passed_on(self, use: Use, gradient: Tensor) -> Tensor | None:
        """What is to be summed now."""
        if use.plan.scatters and not self.keeps_unsharded:
            return gradient
        if (key := self.key_of(use)) in self.held:
            self.held[key][1].add_(gradient)
        else:
            self.held[key] = use, gradient.to(use.leaf.dtype, copy=True)
        return None

    def finish(self) -> list[tuple[Tensor, Tensor]]:
        """Each leaf with a summed gradient. A pipeline's are summed in the mesh of its stage."""
        mirrors: dict[Rank, Mirror] = defaultdict(Mirror)
        for key in list(self.held):
            use, gradient = self.held.pop(key)
            mirrors[use.plan.rank].put(use, gradient)
        pairs = (pair for m in mirrors.values() for pair in zip(m.uses, m.finish()))
        return [(use.leaf, _untransposed(use, total)) for use, (_, total) in pairs]


def _untransposed(use: Use, gradient: Tensor) -> Tensor:
    source, leaf = use.source, use.leaf
    if (source.shape, source.stride()) == (leaf.shape, leaf.stride()):
        return gradient
    result = torch.empty_like(leaf)
    result.as_strided(source.shape, source.stride()).copy_(gradient)
    return result


class _ReadWeight(torch.autograd.Function):
    """`x`, or its gathered value."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, use: Use, gathered: Tensor | None) -> Tensor:
        ctx.use = use
        return torch.detach(x if gathered is None else gathered)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        with no_dispatch():
            return ctx.use.hand_over(grad, ctx.use.mirror()), None, None


read_weight = quick_apply(_ReadWeight)


def leaf_behind(x: Tensor, casts: float = inf) -> Tensor | None:
    """The leaf that `x` is, or is a cast or transpose of. Nothing else waits for its gradient."""
    node = x.grad_fn
    if node is None:
        return x
    while node and (name := node.name()) in _CHEAP_NODES:
        node, casts = node.next_functions[0][0], casts - (name in _CASTS)
    return getattr(node, "variable", None) if casts >= 0 else None
