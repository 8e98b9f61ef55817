"""The cost model: seconds and bytes of memory for one step, on the busiest rank."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from .._runtime.data_parallel import BUCKET_BYTES
from .._sharding.arrange import Arrangement
from .._sharding.layout import Axes, Cut, Layout, count_of
from .._sharding.redistribution import LATENCY, plan_redistribution
from .graph import Graph, Node, NodeRole
from .machines import Machine

_COPIES = 4  # passes over a sharded parameter to get it into a bucket and out again
_UNFUSED = 3  # how much slower a rule's local code is than the kernel that it replaces


class Cost(NamedTuple):
    seconds: float = 0.0
    memory: float = 0.0


class Need(NamedTuple):
    """How an operator wants an input. Equal needs share one redistribution."""

    layout: Layout
    gradient: Layout | None


@lru_cache(maxsize=4096)
def elements(layout: Layout) -> int:
    """Of the largest shard."""
    return prod(_longest(cut.bounds) for cut in layout.cuts)


@lru_cache(maxsize=4096)
def _longest(bounds: tuple[int, ...]) -> int:
    return max(stop - start for start, stop in pairwise(bounds))


def _planned(source: Layout, target: Layout) -> list[tuple[Axes, float]]:
    return [(step.axes, step.cost - LATENCY) for step in plan_redistribution(source, target)]


@lru_cache(maxsize=2**14)
def _small_model(world: int, dims: tuple[tuple[Axes, Axes], ...], partial: Axes) -> Any:
    """The steps for a small tensor with this sharding, with sizes as fractions of the tensor."""
    shape = [count_of(a) * count_of(b) * count_of(partial) for a, b in dims]
    source, target = (Layout(world, map(Cut.even, shape, side)) for side in zip(*dims))
    steps = _planned(source.with_partial(partial), target)
    return [(axes, received / prod(shape)) for axes, received in steps]


def _steps(source: Layout, target: Layout) -> list[tuple[Axes, float]]:
    """The axes of each step of a redistribution, and the elements its busiest rank receives.

    Evenly sharded tensors take the same steps at any size, so the planner is asked only once.
    """
    if source is target:
        return []
    size = prod(source.shape)
    if not size or any(elements(t) * count_of(t.axes) != size for t in (source, target)):
        return _planned(source, target)
    dims = sorted((a.axes, b.axes) for a, b in zip(source.cuts, target.cuts) if a.axes or b.axes)
    steps = _small_model(source.world, (((), ()), *dims), source.partial)
    return [(axes, part * size) for axes, part in steps]


def result(layouts: Arrangement, output: int) -> Layout:
    """Where an operator leaves an output, without the mark of a sharded parameter."""
    layout = (layouts.finals or layouts.outputs)[output]
    return Layout(layout.world, layout.cuts) if layout.in_use else layout


class Prices:
    """What the parts of one graph cost on one machine."""

    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        self.redistribution = cache(self._redistribution)

    def _redistribution(
        self, source: Layout, target: Layout, width: float, bucketed: bool = False
    ) -> float:
        seconds = 0.0
        for axes, received in _steps(source, target):
            seconds += self.machine.latency / 10  # a node of autograd's
            if axes:
                starts = min(1, received * width / BUCKET_BYTES) if bucketed else 1
                seconds += self.machine.sending(received * width, axes, starts)
        return seconds

    def need(self, node: Node, layouts: Arrangement, input: int) -> Need:
        tracked = self.graph.backward and node.reads[input].tracked
        return Need(layouts.inputs[input], layouts.gradients[input] if tracked else None)

    def summing(self, node: Node, output: int, term: Layout, total: Layout) -> float:
        """Taking a partial sum, and handing its gradient back."""
        width, seconds = node.widths[output], 0.0
        if term.partial:
            seconds = self.redistribution(term, total, width)
            if self.graph.backward and any(read.tracked for read in node.reads):
                seconds += self.redistribution(total, term.summed, width)
        return seconds

    def delivery(self, node: Node, output: int, held: Layout, need: Need, saved: bool) -> Cost:
        """Bringing an output to a reader, who may keep it, and its gradient back."""
        width, origin = node.widths[output], node.origin
        is_parameter, stays = origin.parameter is not None, held is need.layout
        gathers = is_parameter and elements(need.layout) > elements(held)
        tracked, graph = need.gradient is not None, self.graph
        seconds = self.redistribution(held, need.layout, width, gathers)
        if gathers:
            again = graph.regathers and saved and graph.backward
            copying = _COPIES * elements(need.layout) * width / self.machine.memory_bandwidth
            seconds = (seconds + copying) * (1 + again) + copying * tracked
            kept = graph.backward and (tracked or saved) and not graph.regathers
        elif is_parameter:
            kept = not stays or (saved and width != origin.parameter.element_size())
        else:
            kept = saved and graph.backward and not (stays and any(origin.saved))
        if need.gradient and origin.sparse:  # Only rows travel, and they are few.
            seconds += self.machine.sending(0, need.gradient.partial)
        elif need.gradient:
            seconds += self.redistribution(
                need.gradient, held, width, is_parameter and (stays or gathers)
            )
        return Cost(seconds, elements(need.layout) * width * kept)

    def work(self, node: Node, layouts: Arrangement) -> Cost:
        """An operator's own work, or a parameter's upkeep."""
        machine, made = self.machine, zip(layouts.outputs, node.widths)
        sizes = [elements(layout) * width for layout, width in made]
        if node.parameter is not None:
            return self._upkeep(node, elements(layouts.outputs[0]) * node.parameter.element_size())
        rule, tracked = node.rule, sum(r.tracked for r in node.reads) * self.graph.backward
        if not node.reads or node.free:
            return Cost()
        read = [elements(t) * r.node.widths[r.output] for t, r in zip(layouts.inputs, node.reads)]
        if rule and rule.is_lookup and (node.reads[0].node.sparse or not tracked):
            read[0] = 0  # A lookup touches few rows of its table.
        seconds = (sum(read) + sum(sizes)) / machine.memory_bandwidth
        if node.flops and node.signature:
            parts = [_longest(cut.bounds) / max(1, cut.bounds[-1]) for cut in layouts.cuts.values()]
            speed = machine.half_flops if node.widths[0] <= 2 else machine.flops
            seconds += node.flops * prod(parts) / speed
        seconds *= 1 + min(2, tracked)
        seconds += self._local_code(node, layouts, seconds, bool(tracked))
        for i, (term, final) in enumerate(zip(layouts.outputs, layouts.finals or ())):
            seconds += self.redistribution(term, final, node.widths[i])
            seconds += self.redistribution(final, term.summed, node.widths[i]) * bool(tracked)
        kept = sum(size for size, saved in zip(sizes, node.saved) if saved)
        return Cost(seconds, kept * self.graph.backward)

    def _upkeep(self, node: Node, size: int) -> Cost:
        if not (node.trained and self.graph.backward):
            return Cost(0, size)
        if node.sparse:
            return Cost(0, size * (1 + self.graph.states))
        # An update reads the gradient, and reads and writes the parameter and its state.
        passes = 3 + 2 * self.graph.states
        return Cost(size * passes / self.machine.memory_bandwidth, size * (2 + self.graph.states))

    def _local_code(self, node: Node, layouts: Arrangement, kernel: float, tracked: bool) -> float:
        """A rule does not declare what a custom reduction sends. Assume two sums in each pass."""
        if node.signature is None or node.signature.custom.isdisjoint(layouts.cuts):
            return 0.0
        custom, dims = node.signature.custom, node.signature.outputs[0]
        axes = tuple(axis for f, cut in layouts.cuts.items() if f in custom for axis in cut.axes)
        others = (
            cut for dim, cut in zip(dims, layouts.outputs[0].cuts) if dim.factor not in custom
        )
        size = 2 * node.widths[0] * prod(_longest(cut.bounds) for cut in others)
        scattered = not set(axes).isdisjoint(layouts.outputs[0].axes) and not any(
            dim.factor in custom for dim in dims
        )
        size *= count_of(axes) if scattered else 1
        slower = 0 if node.flops else (_UNFUSED - 1) * kernel
        return slower + self.machine.sending(size, axes, 2) * (1 + tracked)

    def total(self, chosen: Mapping[Node, Arrangement] | None = None) -> Cost:
        """The cost of a whole plan; by default, of the one that was traced."""
        chosen = chosen or {node: node.traced for node in self.graph.nodes}
        costs = [self.work(node, chosen[node]) for node in self.graph.nodes]
        for (node, output), readers in self.graph.readers().items():
            held = result(chosen[node], output)
            if held.partial:  # The first reader says where the sum goes.
                total = chosen[readers[0][0]].stored[readers[0][1]] if readers else held.summed
                costs.append(Cost(self.summing(node, output, held, total)))
                held = total
            saved = is_saved(readers)
            needs = {self.need(reader, chosen[reader], i): None for reader, i in readers}
            costs += [self.delivery(node, output, held, need, saved) for need in needs]
        return Cost(sum(cost.seconds for cost in costs), sum(cost.memory for cost in costs))


def is_saved(readers: list[tuple[Node, int]]) -> bool:
    return any(
        reader.reads[i].saved and reader.role is not NodeRole.FOLLOWS for reader, i in readers
    )
