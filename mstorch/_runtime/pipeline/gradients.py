"""The weights' gradients over a call's micro-batches. They reach `.grad` in the user's backward."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from ..base import ParallelError, no_dispatch, user_line
from ..base.torch_private import foreach_op, hook_tables
from ..data_parallel import Accumulation, Mirror, SparseGrads, Unsynced, Use, WeightPasses
from ..redistribute import Gradient, SparseGrad
from ..step import accumulate_dense, total_of
from ..tensor import held_layout, layout_of, raw_grad, tag
from .weights import Weight, Weights

_RETURNS = "sends a borrowed weight's gradient home"


class Gradients:
    """Under `no_sync` the replicas' sums wait for the user's backward, which scales the terms."""

    def __init__(self, weights: Weights, keeps_unsharded: bool) -> None:
        self.weights, self.stages = weights, weights.stages
        self.sums_later = bool(self.stages.world.caches[Unsynced])
        self.keeps_unsharded = keeps_unsharded or self.sums_later
        self.undo, self.prepared = ExitStack(), 0
        self.sparse: dict[int, list[Gradient]] = defaultdict(list)  # by the leaf's id
        self.partial: list[tuple[Use, Tensor]] = []
        self.found: dict[tuple[int, int], Gradient] = {}  # by the weight's number, and the stage
        self.is_sparse: dict[int, bool] = {}  # for each weight that has one, on all stages

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around the backward passes. Meanwhile `.grad` holds only what these add up."""
        unsynced = self.stages.rank.caches[Unsynced]
        unsynced.keeps_unsharded = self.keeps_unsharded
        with self.undo:
            self.undo.callback(self.stages.rank.caches.pop, Unsynced)
            self.undo.callback(self.stages.rank.caches.pop, WeightPasses, None)
            yield
            with no_dispatch():
                self._take(unsynced)

    def _prepare(self) -> None:
        """A weight's hooks are to see its gradient once, when all micro-batches have added up."""
        for leaf in (weight.local for weight in self.weights.all[self.prepared :]):
            self.undo.callback(self._put_back, leaf, raw_grad.__get__(leaf))
            raw_grad.__set__(leaf, None)
            for table in hook_tables(leaf):
                self.undo.callback(table.update, dict(table))
                table.clear()
        self.prepared = len(self.weights.all)

    @staticmethod
    def _put_back(leaf: Tensor, gradient: Tensor | None) -> None:
        with no_dispatch():
            raw_grad.__set__(leaf, gradient)

    def add(self, roots: Sequence[Tensor], is_last: bool) -> list[Tensor]:
        """Run one backward pass. Returns the roots of the work that it has left for later."""
        caches = self.stages.rank.caches
        passes, caches[Unsynced].defers_all = caches[WeightPasses], self.sums_later or not is_last
        with no_dispatch():
            self._prepare()
        passes.is_adding, passes.waiting = True, []
        try:
            with torch.autocast(self.stages.world.device.type, enabled=False):
                for leaf, term in accumulate_dense(roots) if roots else ():
                    self.sparse[id(leaf)].append(term)
        finally:
            passes.is_adding = False
        return passes.waiting

    def _take(self, unsynced: Unsynced) -> None:
        if not self.prepared:
            return
        stages, by_id = self.stages, self.weights.by_id
        for key, (use, _) in list(unsynced.held.items()) if self.sums_later else ():
            if (weight := by_id.get(id(use.leaf))) and weight.local is use.leaf and use.leaf.ndim:
                self.partial.append(unsynced.held.pop(key))
        stages.announce(stages.index)
        unsynced.resolve_all()
        for weight in self.weights.all:
            for stage, leaf in ((weight.home or 0, weight.local), *weight.loans.items()):
                if leaf is not None and stages.holds(stage):
                    terms = [raw_grad.__get__(leaf), *self.sparse.pop(id(leaf), ())]
                    raw_grad.__set__(leaf, None)
                    if (total := total_of([t for t in terms if t is not None])) is not None:
                        self.found[weight.number, stage] = total

    def send_home(self, inputs: set[int]) -> set[int]:
        """The stages tell each other which gradients there are. Returns all stages' `inputs`."""
        own = {key: isinstance(total, SparseGrad) for key, total in self.found.items()}
        waiting = (self.weights.by_id[id(use.leaf)] for use, _ in self.partial)
        own |= {(weight.number, weight.home or 0): False for weight in waiting}
        told = self.stages.tell((own, inputs), "ends a pipeline's backward")
        kinds = {key: kind for theirs, _ in told for key, kind in theirs.items()}
        for (number, stage), is_sparse in sorted(kinds.items()):
            self.is_sparse[number] = self.is_sparse.get(number, True) and is_sparse
            if stage != (weight := self.weights.all[number]).home:
                self._return_loan(weight, stage)
        self.weights.finish_sending()
        if any(self.is_sparse[n] and s != self.weights.all[n].home for n, s in kinds):
            raise ParallelError(
                f"At {user_line()}, a table gets a sparse gradient on another pipeline stage than "
                "its own. Look it up on its stage, or use a dense gradient."
            )
        return {number for _, theirs in told for number in theirs}

    def _return_loan(self, weight: Weight, stage: int) -> None:
        stages, home, shard = self.stages, weight.home or 0, None
        layout, loan = weight.lent_layout(stages.size), weight.loans[stage]
        if loan is not None:
            total = self.found.pop((weight.number, stage))
            total = total.dense(loan.shape) if isinstance(total, SparseGrad) else total
            stages.announce(stage)
            shard = stages.redistributed(tag(torch.detach(total), layout_of(loan)), layout)
        data = self.weights.carry(shard, weight, (stage, home), _RETURNS)
        if data is not None:
            stages.announce(home)
            data = stages.redistributed(tag(data, layout), held_layout(stages.rank, weight.local))
            data = torch.detach(data) if data.is_meta else data.to(weight.local.device).detach()
            before = self.found.get((weight.number, home))
            self.found[weight.number, home] = total_of([data] if before is None else [before, data])  # type: ignore[assignment]

    def handed_over(self, weights: Sequence[Weight], scale: Tensor | None) -> list[Tensor | None]:
        """As the world's autograd wants them: empty on the other stages. Dispatch must be off."""
        found = {number: total for (number, _), total in self.found.items()}
        self.found = {}
        dense = [t if isinstance(t, Tensor) else t.values for t in found.values()]
        _scale([*dense, *(total for _, total in self.partial)], scale)
        for leaf, total in self._summed_now():
            number = self.weights.by_id[id(leaf)].number
            found[number] = total_of([total, found[number]]) if number in found else total  # type: ignore[assignment]
        totals = [self._in_world(weight, found.get(weight.number)) for weight in weights]
        scalars = [
            (w.home or 0, t) for w, t in zip(weights, totals) if t is not None and not t.ndim
        ]
        self.stages.share(scalars, "shares the gradients of weights that all stages hold")
        return totals

    def _summed_now(self) -> list[tuple[Tensor, Tensor]]:
        step, due = self.stages.world.step, Accumulation(self.stages.rank)
        waits = step and step.backward and step.parts[Mirror].adds_to_grads
        while self.partial:
            use, total = self.partial.pop(0)
            passed = self.stages.world.caches[Unsynced].passed_on(use, total) if waits else total
            if passed is not None:
                due.held[due.key_of(use)] = use, passed
        return due.finish()

    def _in_world(self, weight: Weight, total: Gradient | None) -> Tensor | None:
        tensor, step = weight.tensor, self.stages.world.step
        if weight.number not in self.is_sparse:
            return None
        if weight.home != self.stages.index:
            total = tensor.new_empty(tensor.shape)
            if self.is_sparse[weight.number]:
                total = SparseGrad(tensor.new_empty(0, dtype=torch.int64), total)
        if not isinstance(total, SparseGrad):
            return total
        if not (step and step.backward):
            return total.sparse(tensor.shape)
        step.parts[SparseGrads].found.append((tensor, total))
        return None


def _scale(tensors: list[Tensor], scale: Tensor | None) -> None:
    if scale is None or scale.is_meta or (scale.is_cpu and scale == 1):
        return
    for device in {tensor.device for tensor in tensors}:
        foreach_op("mul_")([t for t in tensors if t.device == device], scale.to(device))
