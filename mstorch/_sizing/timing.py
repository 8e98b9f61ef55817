"""A step's time and bytes: the traced kernels and collectives, and those for the weights."""

from __future__ import annotations

from collections.abc import Iterable
from math import log2
from typing import NamedTuple

from .._planning.machines import Machine
from .step import STATES, Stage, Step
from .trace import Amount, Message, Segment, SpanPass, WeightRead

_UPDATE_PASSES = 3 + 2 * STATES  # It reads the gradient, and reads and writes the others.


class Work(NamedTuple):
    computing: float = 0  # seconds, as the next three
    host: float = 0
    waiting: float = 0  # for collectives that the next operator needs
    behind: float = 0  # for those that run while the rank computes
    sent: float = 0

    def times(self, count: int) -> Work:
        return self if count == 1 else Work(*(count * value for value in self))


def _total(works: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*works)))


class Duration(NamedTuple):
    seconds: float
    communication: float  # of those, the seconds in collectives that computing does not hide


def _travel(machine: Machine, sent: float, stride: int, size: int, is_ring: bool) -> float:
    """The time of a collective's bytes. A ring leaves a host by the links of all members there."""
    if stride * size <= machine.ranks_per_host:
        return sent / machine.bandwidth
    neighbours = max(machine.ranks_per_host // stride, 1)
    crossing = 1 / neighbours if is_ring else (size - neighbours) / (size - 1)
    return sent * max(1 / machine.bandwidth, crossing / machine.network_bandwidth)


class StepTime:
    def __init__(self, step: Step, machine: Machine) -> None:
        self.step, self.choice, self.rows, self.machine = step, step.choice, step.rows, machine
        self.segments = {segment: self._segment(segment) for segment in step.traced.segments}
        self.upkeep = {name: self._upkeep(name) for name in step.held}

    def of(self, stages: list[Stage]) -> tuple[Duration, float, float]:
        """The step, the bubble of its slowest stage, and the most bytes that a rank sends."""
        parts, works = self.choice.micro_batches, [(self._each(s), self._once(s)) for s in stages]
        durations = [self._micro_batch(each) for each, _ in works]
        slowest, ending = max(durations), max(self._ending(*pair) for pair in works)
        bubble = sum(duration.seconds for duration in durations) - slowest.seconds
        seconds = parts * slowest.seconds + bubble + ending.seconds
        whole = Duration(seconds, parts * slowest.communication + ending.communication)
        return whole, bubble, max(parts * each.sent + once.sent for each, once in works)

    def _micro_batch(self, work: Work) -> Duration:
        """A GPU computes while its host runs ahead."""
        is_gpu = self.machine.device == "gpu"
        busy = max(work.computing, work.host) if is_gpu else work.computing + work.host
        hidden = self.machine.overlap * min(work.behind, work.computing)
        return Duration(busy + (exposed := work.waiting + work.behind - hidden), exposed)

    def _ending(self, each: Work, once: Work) -> Duration:
        """Only the last backward pass can hide the gradients' sums."""
        cover = max(0, each.computing - each.behind) * 2 / 3
        exposed = once.waiting + once.behind - self.machine.overlap * min(once.behind, cover)
        return Duration(once.computing + exposed, exposed)

    def _each(self, stage: Stage) -> Work:
        """For each micro-batch."""
        works = [self.segments[segment].times(count) for segment, count in stage.runs]
        sizes = stage.entering.at(self.rows), stage.leaving.at(self.rows)
        return _total([*works, *map(self._between_stages, filter(None, sizes))])

    def _once(self, stage: Stage) -> Work:
        return _total(self.upkeep[name].times(count) for name, count in stage.stored.items())

    def _between_stages(self, size: float) -> Work:
        seconds = _travel(self.machine, size, self.choice.stage_ranks, 2, False)
        return Work(waiting=seconds + self.machine.latency, sent=size)

    def _segment(self, segment: Segment) -> Work:
        """A recomputation ends where backward needs nothing more."""
        works, last = list[Work](), segment.spans[-1]
        for span in segment.spans:
            is_needed = span is not last or bool(span.backward.traffic.per_row)
            forwards = 1 + (self.step.recomputes(segment) and is_needed)
            host = Work(host=span.operators * self.machine.overhead * (1 + forwards) / 2)
            works += [*[self._pass(span.forward)] * forwards, self._pass(span.backward)]
            works += [host, *map(self._read, span.reads)]
        return _total(works)

    def _pass(self, part: SpanPass) -> Work:
        machine, rows = self.machine, self.rows
        seconds = part.flops.at(rows) / machine.flops
        seconds += part.half_flops.at(rows) / machine.half_flops
        seconds += part.traffic.at(rows) / machine.memory_bandwidth
        messages = part.messages if self.choice.stage_ranks > 1 else []
        return _total([Work(seconds), *map(self._message, messages)])

    def _message(self, message: Message) -> Work:
        (tp, cp, _), (kind, size, amount, regroups) = self.choice.split, message
        if regroups and cp > 1 and self.rows == 1:  # One row's parts are in order already.
            return Work()
        is_ring, sent = kind != "all_to_all", amount.at(self.rows)
        stride = 1 if is_ring and size == tp else tp if size <= cp else tp * cp
        seconds = _travel(self.machine, sent, stride, size, is_ring)
        return Work(waiting=seconds + self.machine.latency * log2(size), sent=sent)

    def _in_buckets(self, sent: float, stride: int, size: int, bucket: float) -> Work:
        starts = min(1, sent / max(bucket, 1)) * self.machine.latency * log2(size)
        return Work(behind=_travel(self.machine, sent, stride, size, True) + starts, sent=sent)

    def _read(self, read: WeightRead) -> Work:
        """Gathering a weight, scattering its gradient, and adding that to earlier ones."""
        weight, bucket = self.step.held[read.name], self.step.traced.bucket
        used, stored, shards, copies, stride, is_trained = weight
        adds = self.choice.micro_batches > 1 and (self.step.casts or shards * copies > 1)
        traffic, share, collectives = 3 * stored * adds, (shards - 1) / shards, list[Work]()
        if shards > 1 and read.looked_up is None:
            passes = 2 + is_trained  # two gathers, and the gradient's reduce-scatter
            traffic += passes * (used / shards + stored)
            collectives += [self._in_buckets(used * share, stride, shards, bucket)] * passes
        elif shards > 1 and read.looked_up is not None:
            rows = Amount(read.looked_up.at(self.rows) * share)
            collectives += [self._message(Message("all_to_all", shards, rows))] * 2
        if shards > 1 and copies > 1 and is_trained:
            sent = 2 * used / shards * (copies - 1) / copies
            collectives.append(self._in_buckets(sent, stride * shards, copies, bucket))
        return _total([Work(traffic / self.machine.memory_bandwidth), *collectives])

    def _upkeep(self, name: str) -> Work:
        """Casting a weight that stays whole, lending a tied one, the gradient's sum, the update."""
        step, weight = self.step, self.step.held[name]
        if not (name in step.traced.last_reads and weight.is_trained):
            return Work()
        traffic = _UPDATE_PASSES * weight.stored
        traffic += 2 * (weight.used + weight.stored) * (step.casts and weight.shards == 1)
        works = [Work(traffic / self.machine.memory_bandwidth)]
        if name in step.lent:
            there = self._between_stages(weight.stored)
            works += [there, there._replace(sent=0)]
        if weight.is_summed:
            size = weight.stored if self.choice.is_staged else weight.used
            sent = 2 * size * (weight.copies - 1) / weight.copies
            works.append(self._in_buckets(sent, weight.stride, weight.copies, step.sum_bucket))
        return _total(works)
