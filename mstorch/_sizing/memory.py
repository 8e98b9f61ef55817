"""A stage's peak memory: the traced activations, and what the engine holds of the weights.

The update is torch's fused one, which needs no temporaries.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, reduce
from itertools import accumulate
from typing import Literal, NamedTuple

from .step import STATES, Stage, Step
from .trace import Segment, Span, SpanPass, WeightRead

Turn = Literal["only", "first", "later"]  # among a step's micro-batches


class Usage(NamedTuple):
    """Of memory, by some work: what it leaves in use, and the most meanwhile."""

    left: float = 0
    peak: float = 0

    def then(self, other: Usage) -> Usage:
        return Usage(self.left + other.left, max(self.peak, self.left + other.peak))

    def times(self, count: int) -> Usage:
        return Usage(self.left * count, self.peak + max(0, self.left * (count - 1)) if count else 0)


def _taking(size: float) -> Usage:
    return Usage(size, max(size, 0))


def _in_turn(usages: Iterable[Usage]) -> Usage:
    return reduce(Usage.then, usages, Usage())


@lru_cache(maxsize=2**14)
def _activations(part: SpanPass, rows: int) -> Usage:
    levels = [*accumulate((change.at(rows) for change in part.changes), initial=0)]
    return Usage(levels[-1], max(levels))


class Memory:
    def __init__(self, step: Step) -> None:
        self.step, self.choice, self.held, self.rows = step, step.choice, step.held, step.rows
        self.traced, self.trace = step.traced, step.traced.trace
        self.alternates = self.choice.micro_batches > 1 and not self.traced.follows_gpipe  # 1F1B
        self.shares_casts = step.casts and self.alternates  # They then live through the call.
        self.known: dict[tuple[Segment, Turn], tuple[Usage, Usage]] = {}

    def of(self, stage: Stage) -> tuple[float, float]:
        """The peak of a rank of this stage, and the state in it that stays between steps."""
        weights = [(self.held[name], count) for name, count in stage.stored.items()]
        state = sum(w.stored * (1 + STATES * w.is_trained) * count for w, count in weights)
        if self.choice.is_staged:
            return state + self._for_the_call(stage) + self._schedule(stage).peak, state
        gradients = sum(w.stored * w.is_trained * count for w, count in weights)
        casting = gradients + self.step.sum_bucket * self.step.casts  # when backward has ended
        return state + max(_in_turn(self._passes(stage, "only")).peak, casting), state

    def _for_the_call(self, stage: Stage) -> float:
        """Tied weights that the stage has borrowed, and casts that its micro-batches share."""
        read = {r.name for segment, _ in stage.runs for span in segment.spans for r in span.reads}
        borrowed = read - stage.stored.keys()
        counts = {**stage.stored, **dict.fromkeys(borrowed, 1)}
        whole = (
            self.held[n].used * count for n, count in counts.items() if self.held[n].shards == 1
        )
        return sum(self.held[name].stored for name in borrowed) + sum(whole) * self.shares_casts

    def _schedule(self, stage: Stage) -> Usage:
        (forward, first), (_, later) = self._passes(stage, "first"), self._passes(stage, "later")
        parts, after = self.choice.micro_batches, self.choice.pp - 1 - stage.number
        results = 0 if after else self.trace.results.at(self.rows)
        # A micro-batch leaves only its results, which wait for the caller. In the trace, some of
        # this stage's tensors were freed in another stage's part.
        ending = _taking(results * self.alternates - forward.left - later.left)
        first, later = first.then(ending), later.then(ending)
        ahead = min(parts, after + 1) if self.alternates else parts
        joining = Usage(0, 0 if self.alternates or parts == 1 else 2 * parts * results)
        lent = (self.held[name].stored for name in self.step.lent & stage.stored.keys())
        returning = _taking(2 * max(lent, default=0))  # a loan's gradient, and its sum with ours
        steady, rest = forward.then(later).times(parts - ahead), later.times(ahead - 1)
        return _in_turn([forward.times(ahead), joining, first, steady, rest, returning])

    def _passes(self, stage: Stage, turn: Turn) -> tuple[Usage, Usage]:
        """The forward and the backward of one micro-batch."""
        for segment, _ in stage.runs:
            if (segment, turn) not in self.known:
                self.known[segment, turn] = self._segment(segment, turn)
        pairs = [(self.known[segment, turn], count) for segment, count in stage.runs]
        entering, leaving = stage.entering.at(self.rows), stage.leaving.at(self.rows)
        forward = [_taking(entering), *(pair[0].times(count) for pair, count in pairs)]
        backward = [_taking(leaving), *(pair[1].times(count) for pair, count in reversed(pairs))]
        if stage.number + 1 == self.choice.pp and not self.alternates:
            forward.append(_activations(self.trace.dropped, self.rows))
        return _in_turn(forward), _in_turn(backward)

    def _gathered(self, span: Span) -> float:
        """A table is read where it lies."""
        weights = (self.held[read.name] for read in span.reads if read.looked_up is None)
        return sum(weight.used for weight in weights if weight.shards > 1)

    def _segment(self, segment: Segment, turn: Turn) -> tuple[Usage, Usage]:
        gathered, recomputes = [*map(self._gathered, segment.spans)], self.step.recomputes(segment)
        # The next bucket is gathered while one is in use, and the last is summed meanwhile.
        around = sorted(gathered)[-2] if segment.is_block and gathered[1:] else 0
        around = max(around, self.traced.bucket) * (self.choice.fsdp != 1)
        forward, backward, casts = Usage(), Usage(), self.step.casts and not self.shares_casts
        for span, size in zip(segment.spans, gathered):
            there, back = (_activations(part, self.rows) for part in (span.forward, span.backward))
            weights = (self.held[read.name] for read in span.reads)
            cast = sum(weight.used for weight in weights if weight.shards == 1) * casts
            # What a recomputation has gathered stays for backward.
            saved, passing = (cast + size, 0) if recomputes else (cast, size)
            gradients = self._gradients(span, turn)
            forward = forward.then(Usage(there.left + saved, there.peak + saved + passing + around))
            peak = back.peak + gradients.peak + passing + (2 - recomputes) * around
            backward = Usage(back.left + gradients.left - saved, peak).then(backward)
        if not recomputes:
            return forward, backward
        entering = segment.entering.at(self.rows)
        return Usage(entering, forward.peak), _in_turn([forward, _taking(-entering), backward])

    def _gradients(self, span: Span, turn: Turn) -> Usage:
        usages = (self._gradient(read, span, turn) for read in span.reads)
        left, peak = map(sum, zip(Usage(), *usages))
        buckets = (self._bucket(read) for read in span.reads if turn == "only")
        return Usage(left, peak + max(buckets, default=0))

    def _bucket(self, read: WeightRead) -> float:
        """A matrix's gradient is computed in its bucket, which is on average half empty.

        Those of stacked matrices are copied there.
        """
        weight, size = self.held[read.name], self.step.sum_bucket
        if not weight.is_summed or read.looked_up is not None:
            return 0
        return max(size, weight.used) if self.trace.weights[read.name].ndim > 2 else size / 2

    def _gradient(self, read: WeightRead, span: Span, turn: Turn) -> Usage:
        weight, is_lookup = self.held[read.name], read.looked_up is not None
        if not weight.is_trained:
            return Usage()
        is_new = read.name in self.step.lent or self.traced.last_reads[read.name] is span
        kept = weight.stored * (is_new and turn != "later")
        if weight.shards > 1:  # The shard's sum arrives when the gathered weight is gone.
            return Usage(kept, weight.stored if is_lookup else weight.used)
        if not is_new:  # this use's term, and for the replicas its sum with the others
            return Usage(0, weight.used * (1 + weight.is_summed))
        if turn == "only" and weight.is_summed:
            return Usage(weight.used, weight.used * (1 + is_lookup))
        is_copied = self.step.casts or weight.is_summed or (turn == "later" and is_lookup)
        return Usage(kept, kept + weight.used * is_copied)
