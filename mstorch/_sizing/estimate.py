"""The peak memory, bytes and time of one choice: a trace, with what the engine does to weights.

Weights, gradients and AdamW's two moments are float32. The update is torch's fused one, which
needs no temporaries.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, reduce
from itertools import accumulate, groupby
from math import gcd, log2
from typing import Literal, NamedTuple

from .._planning.machines import Machine
from .._runtime.data_parallel import DEFAULT_BUCKET_BYTES
from ..parallel._fully_sharded import bucket_bytes
from .request import Choice, Request
from .skeleton import Skeleton
from .trace import Amount, Message, Pass, Read, Segment, Span, Trace

_STORED = 4  # bytes of a weight's element
_STATES = 2
_UPDATE_PASSES = 3 + 2 * _STATES  # It reads the gradient, and reads and writes the others.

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


class Work(NamedTuple):
    computing: float = 0  # seconds, as the next three
    host: float = 0
    waiting: float = 0  # for collectives that the next operator needs
    behind: float = 0  # for those that run while the rank computes
    sent: float = 0


def _total(works: Iterable[Work], times: float = 1) -> Work:
    return Work(*(sum(column) * times for column in zip(*works)))


@dataclass(frozen=True)
class Estimate:
    choice: Choice
    seconds: float
    bubble: float  # seconds in which the busiest stage waits for the others
    communication: float  # seconds that computing does not hide
    sent: int  # by the rank that sends most
    memory: int  # at the peak of the fullest rank
    state: int  # of that: weights and the optimizer's state


def _collective(machine: Machine, sent: float, stride: int, size: int, is_ring: bool) -> float:
    """Its bytes' time. A ring leaves a host over the links of all its members there."""
    neighbours = machine.ranks_per_host // stride
    if size <= max(neighbours, 1) and stride * size <= machine.ranks_per_host:
        return sent / machine.bandwidth
    neighbours = max(neighbours, 1)
    crossing = 1 / neighbours if is_ring else (size - neighbours) / (size - 1)
    return sent * max(1 / machine.bandwidth, crossing / machine.network_bandwidth)


@lru_cache(maxsize=2**14)
def _activations(part: Pass, rows: int) -> Usage:
    levels = [*accumulate((change.at(rows) for change in part.changes), initial=0)]
    return Usage(levels[-1], max(levels))


class _Held(NamedTuple):
    """A weight under one choice."""

    used: float  # bytes, in the form in which operators get it
    stored: float
    shards: int  # among how many ranks it is divided between its uses
    copies: int  # how many have each of those shards
    stride: int  # between the ranks of either kind
    is_trained: bool


class Estimator:
    def __init__(self, request: Request, skeleton: Skeleton, trace: Trace) -> None:
        self.request, self.skeleton, self.trace = request, skeleton, trace
        self.bucket = bucket_bytes(skeleton.full)  # of sharded weights
        self.sum_bucket = min(DEFAULT_BUCKET_BYTES, skeleton.full.num_parameters() * _STORED)
        self.segments = list(dict.fromkeys(segment for _, segment in trace.order))
        spans = [(segment, span) for segment in self.segments for span in segment.spans]
        self.last_reads = {read.name: span for _, span in spans for read in span.reads}
        homes = {(read.name, id(segment)) for segment, span in spans for read in span.reads}
        self.tied = {name for name, n in Counter(name for name, _ in homes).items() if n > 1}
        # A routers' balancing loss makes a pipeline run all forward passes first.
        text = skeleton.full.config.get_text_config()
        self.follows_gpipe = bool(getattr(text, "output_router_logits", False))
        self.stages: dict[int, list[_Stage]] = {}

    def _stages(self, count: int) -> list[_Stage]:
        of_blocks, stored = self.skeleton.stages(count)
        stage, members = 0, [list[Segment]() for _ in range(count)]
        for name, segment in self.trace.order:
            stage = of_blocks[name] if name else stage
            members[stage].append(segment)
        entering = [next((s.entering for s in own if s.is_block), Amount()) for own in members]
        ends = [Amount(), *entering[1:], Amount()]
        runs = ([(segment, len([*run])) for segment, run in groupby(own)] for own in members)
        return [*map(_Stage, runs, stored, ends, ends[1:], range(count))]

    def __call__(self, choice: Choice) -> Estimate:
        if choice.pp not in self.stages:
            self.stages[choice.pp] = self._stages(choice.pp)
        step, stages, parts = _Step(self, choice), self.stages[choice.pp], choice.micro_batches
        state, memory = max((step.memory(stage) for stage in stages), key=lambda pair: pair[1])
        each, once = zip(*map(step.work, stages))
        times = [step.times(work) for work in each]
        slowest, exposed = max(times)
        through = sum(seconds for seconds, _ in times) + (parts - 1) * slowest
        ends = [step.ending(*pair) for pair in zip(each, once)]
        ending, last_sums = max(ends)
        sent = max(a.sent * parts + b.sent for a, b in zip(each, once))
        facts = through - parts * slowest, exposed * parts + last_sums, round(sent)
        return Estimate(choice, through + ending, *facts, round(memory), round(state))


class _Stage(NamedTuple):
    runs: list[tuple[Segment, int]]  # with how often each repeats
    stored: Counter[str]
    entering: Amount
    leaving: Amount
    number: int


class _Step:
    def __init__(self, estimator: Estimator, choice: Choice) -> None:
        self.estimator, self.choice, self.trace = estimator, choice, estimator.trace
        self.machine, self.width = estimator.request.machine, estimator.request.dtype.itemsize
        part = -(-estimator.request.batch // choice.micro_batches)
        self.rows, self.casts = -(-part // choice.dp), self.width != _STORED
        self.alternates = choice.micro_batches > 1 and not estimator.follows_gpipe  # as 1F1B
        self.held = {name: self._held(name) for name in self.trace.weights}
        self.usages: dict[tuple[Segment, Turn], tuple[Usage, Usage]] = {}
        self.works = {segment: self._segment_work(segment) for segment in estimator.segments}

    def _held(self, name: str) -> _Held:
        elements, parts, is_trained, _ = self.trace.weights[name]
        copies = self.choice.stage_ranks // parts
        shards = copies if self.choice.fsdp == -1 else gcd(copies, self.choice.fsdp)
        sizes = elements * self.width, elements * _STORED / shards
        return _Held(*sizes, shards, copies // shards, parts, is_trained)

    def _gathered(self, span: Span) -> float:
        """A table is read where it lies."""
        weights = (self.held[read.name] for read in span.reads if read.looked_up is None)
        return sum(weight.used for weight in weights if weight.shards > 1)

    def memory(self, stage: _Stage) -> tuple[float, float]:
        """The state that a rank of this stage keeps between steps, and its peak."""
        weights = [(self.held[name], count) for name, count in stage.stored.items()]
        state = sum(w.stored * (1 + _STATES * w.is_trained) * count for w, count in weights)
        gradients = sum(w.stored * w.is_trained * count for w, count in weights)
        if not self.choice.is_staged:
            forward, backward = self._stage_usage(stage, "only")
            return state, state + max(forward.then(backward).peak, gradients)
        borrowed = {r.name for s, _ in stage.runs for span in s.spans for r in span.reads}
        weights += [(self.held[name], 1) for name in borrowed - stage.stored.keys()]
        extra = sum(self.held[name].stored for name in borrowed - stage.stored.keys())
        extra += sum(w.used * count for w, count in weights if w.shards == 1) * self.casts
        (forward, first), later = (self._stage_usage(stage, turn) for turn in ("first", "later"))
        parts = self.choice.micro_batches
        ahead = min(parts, self.choice.pp - stage.number) if self.alternates else parts
        is_joined = not self.alternates and parts > 1 and stage.number + 1 == self.choice.pp
        joining = Usage(0, 2 * parts * self.trace.results.at(self.rows) * is_joined)
        steady = forward.then(later[1]).times(parts - ahead)
        usage = _in_turn([forward.times(ahead), joining, first, steady, later[1].times(ahead - 1)])
        lent = self.estimator.tied & stage.stored.keys() if self.choice.pp > 1 else ()
        returning = _taking(2 * max((self.held[name].stored for name in lent), default=0))
        return state, state + extra + usage.then(returning).peak

    def _stage_usage(self, stage: _Stage, turn: Turn) -> tuple[Usage, Usage]:
        for segment, _ in stage.runs:
            if (segment, turn) not in self.usages:
                self.usages[segment, turn] = self._segment_usage(segment, turn)
        pairs = [(self.usages[segment, turn], count) for segment, count in stage.runs]
        entering, leaving = stage.entering.at(self.rows), stage.leaving.at(self.rows)
        forward = [_taking(entering), *(pair[0].times(count) for pair, count in pairs)]
        backward = [_taking(leaving), *(pair[1].times(count) for pair, count in reversed(pairs))]
        backward.append(_taking(-entering - leaving))
        dropped = _activations(self.trace.dropped, self.rows)
        is_last = stage.number + 1 == self.choice.pp
        if is_last and self.alternates:  # All parts' results wait for the caller.
            backward.append(_taking(self.trace.results.at(self.rows) + dropped.left))
        elif is_last:
            forward.append(dropped)
        return _in_turn(forward), _in_turn(backward)

    def _segment_usage(self, segment: Segment, turn: Turn) -> tuple[Usage, Usage]:
        gathered, recomputes = [*map(self._gathered, segment.spans)], self._recomputes(segment)
        # The next bucket is gathered while one is in use, and the last is summed meanwhile.
        around = sorted(gathered)[-2] if segment.is_block and gathered[1:] else 0
        around = max(around, self.estimator.bucket) * (self.choice.fsdp != 1)
        forward, backward = Usage(), Usage()
        for span, size in zip(segment.spans, gathered):
            there, back = (_activations(part, self.rows) for part in (span.forward, span.backward))
            weights = (self.held[read.name] for read in span.reads)
            cast = sum(w.used for w in weights if w.shards == 1) * (self.casts and turn == "only")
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

    def _recomputes(self, segment: Segment) -> bool:
        return self.choice.recomputes and segment.is_block

    def _gradients(self, span: Span, turn: Turn) -> Usage:
        usages = (self._gradient(read, span, turn) for read in span.reads)
        left, peak = map(sum, zip(Usage(), *usages))
        buckets = (self._bucket(read) for read in span.reads if turn == "only")
        return Usage(left, peak + max(buckets, default=0))

    def _bucket(self, read: Read) -> float:
        """A matrix's gradient is computed in its bucket, which is on average half empty.

        Those of stacked matrices are copied there.
        """
        weight, size = self.held[read.name], self.estimator.sum_bucket
        if weight.shards > 1 or weight.copies == 1 or read.looked_up is not None:
            return 0
        return max(size, weight.used) if self.trace.weights[read.name].ndim > 2 else size / 2

    def _gradient(self, read: Read, span: Span, turn: Turn) -> Usage:
        weight, is_lookup = self.held[read.name], read.looked_up is not None
        if not weight.is_trained:
            return Usage()
        is_apart = self.choice.pp > 1 and read.name in self.estimator.tied
        is_new = is_apart or self.estimator.last_reads[read.name] is span
        kept = weight.stored * (is_new and turn != "later")
        if weight.shards > 1:  # The shard's sum arrives when the gathered weight is gone.
            return Usage(kept, weight.stored if is_lookup else weight.used)
        if not is_new:  # this use's term, and for the replicas its sum with the others
            return Usage(0, weight.used * (1 + (weight.copies > 1)))
        if turn == "only" and weight.copies > 1:
            return Usage(weight.used, weight.used * (1 + is_lookup))
        is_copied = self.casts or weight.copies > 1 or (turn == "later" and is_lookup)
        return Usage(kept, kept + weight.used * is_copied)

    def _segment_work(self, segment: Segment) -> Work:
        """For one micro-batch. A recomputation ends where backward needs nothing more."""
        works, last = [Work()], segment.spans[-1]
        for span in segment.spans:
            is_needed = span is not last or bool(span.backward.traffic.per_row)
            forwards = 1 + (self._recomputes(segment) and is_needed)
            host = Work(host=span.operators * self.machine.overhead * (1 + forwards) / 2)
            works += [*[self._pass_work(span.forward)] * forwards, self._pass_work(span.backward)]
            works += [host, *map(self._read_work, span.reads)]
        return _total(works)

    def _pass_work(self, part: Pass) -> Work:
        machine, rows = self.machine, self.rows
        seconds = (
            part.flops.at(rows) / machine.flops + part.half_flops.at(rows) / machine.half_flops
        )
        seconds += part.traffic.at(rows) / machine.memory_bandwidth
        messages = part.messages if self.choice.stage_ranks > 1 else []
        return _total([Work(seconds), *map(self._message_work, messages)])

    def _message_work(self, message: Message) -> Work:
        (tp, cp, _), (kind, size, amount, regroups) = self.choice.split, message
        if regroups and cp > 1 and self.rows == 1:  # One row's parts are in order already.
            return Work()
        is_ring, sent = kind != "all_to_all", amount.at(self.rows)
        stride = 1 if is_ring and size == tp else tp if size <= cp else tp * cp
        seconds = _collective(self.machine, sent, stride, size, is_ring)
        return Work(waiting=seconds + self.machine.latency * log2(size), sent=sent)

    def _in_buckets(self, sent: float, stride: int, size: int, bucket: float) -> Work:
        starts = min(1, sent / bucket) * self.machine.latency * log2(size)
        return Work(behind=_collective(self.machine, sent, stride, size, True) + starts, sent=sent)

    def _read_work(self, read: Read) -> Work:
        weight, adds = self.held[read.name], self.choice.micro_batches > 1
        used, shards, copies = weight.used, weight.shards, weight.copies
        traffic = 3 * weight.stored * (adds and (self.casts or shards * copies > 1))
        if shards == 1:
            return Work(traffic / self.machine.memory_bandwidth)
        share, bucket = (shards - 1) / shards, self.estimator.bucket
        if read.looked_up is None:
            passes = 2 + weight.is_trained  # two gathers, and the gradient's reduce-scatter
            traffic += passes * (used / shards + weight.stored)
            moves = [self._in_buckets(used * share, weight.stride, shards, bucket)] * passes
        else:
            rows = Message("all_to_all", shards, Amount(read.looked_up.at(self.rows) * share))
            moves = [self._message_work(rows)] * 2
        if copies > 1 and weight.is_trained:
            sent = 2 * used / shards * (copies - 1) / copies
            moves.append(self._in_buckets(sent, weight.stride * shards, copies, bucket))
        return _total([Work(traffic / self.machine.memory_bandwidth), *moves])

    def work(self, stage: _Stage) -> tuple[Work, Work]:
        """That for each micro-batch, and that which comes once in a step."""
        each = [_total([self.works[segment]], count) for segment, count in stage.runs]
        apart = self.choice.stage_ranks
        for size in filter(None, (stage.entering.at(self.rows), stage.leaving.at(self.rows))):
            seconds = _collective(self.machine, size, apart, 2, False) + self.machine.latency
            each.append(Work(waiting=seconds, sent=size))
        once = [_total([self._upkeep(name)], count) for name, count in stage.stored.items()]
        return _total(each), _total([Work(), *once])

    def _upkeep(self, name: str) -> Work:
        """Casting a weight that stays whole, summing its gradient, and the update."""
        weight, speed = self.held[name], self.machine.memory_bandwidth
        is_whole, is_read = weight.shards == 1, name in self.estimator.last_reads
        if not (is_read and weight.is_trained):
            return Work()
        traffic = _UPDATE_PASSES * weight.stored
        traffic += 2 * (weight.used + weight.stored) * (is_whole and self.casts)
        works = [Work(traffic / speed)]
        if self.choice.pp > 1 and name in self.estimator.tied:  # It is lent to another stage.
            seconds = _collective(self.machine, weight.stored, self.choice.stage_ranks, 2, False)
            works.append(Work(waiting=2 * seconds, sent=weight.stored))
        if is_whole and weight.copies > 1:
            size = weight.stored if self.choice.is_staged else weight.used
            sent = 2 * size * (weight.copies - 1) / weight.copies
            works.append(
                self._in_buckets(sent, weight.stride, weight.copies, self.estimator.sum_bucket)
            )
        return _total(works)

    def _busy(self, work: Work) -> float:
        """A GPU computes while its host runs ahead."""
        is_gpu = self.machine.device == "gpu"
        return max(work.computing, work.host) if is_gpu else work.computing + work.host

    def times(self, work: Work) -> tuple[float, float]:
        """The seconds of a micro-batch, and those of them in which the rank only communicates."""
        exposed = work.waiting + work.behind
        exposed -= self.machine.overlap * min(work.behind, work.computing)
        return self._busy(work) + exposed, exposed

    def ending(self, each: Work, once: Work) -> tuple[float, float]:
        """Likewise for the rest of a step. Only the last backward pass can hide the sums."""
        cover = max(0, each.computing - each.behind) * 2 / 3
        exposed = once.waiting + once.behind - self.machine.overlap * min(once.behind, cover)
        return once.computing + exposed, exposed
