"""The candidate shardings of each operator and parameter, and which nodes share one choice."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .._runtime.data_parallel import stored_layout
from .._runtime.dispatch import Choice, RuleCall, arrangement
from .._runtime.state import Rank
from .._sharding.arrange import Arrangement, Malformed
from .._sharding.layout import Axes, Cut, Layout, count_of, independent, matrix_axes, merged
from .._sharding.signature import Signature, declaration, layout_of, names, parse
from .costs import result
from .graph import Graph, Node, NodeRole, resting

_SMALL = 64  # free operators; up to this many are searched one by one, repeated or not
_SHORTEST_BLOCK = 8  # nodes; a shorter block is taken twice, so its shardings may alternate

Mesh = tuple[int, ...]


class Option(NamedTuple):
    layouts: Arrangement
    choice: Choice | None = None  # what makes a running operator take them
    after: Layout | None = None  # for one that follows: where its first input must be


@dataclass(eq=False)
class Kind:
    """Nodes that are sharded alike."""

    nodes: list[Node] = field(default_factory=list)


def meshes(world: int, depth: int) -> list[Mesh]:
    """The device matrices of `depth` axes, and shorter ones that none of those refines."""
    counts = [n for n in range(2, world) if world % n == 0]
    if depth == 1 or not counts:
        return [(world,)]
    found = [(n, *rest) for n in counts for rest in meshes(world // n, depth - 1)]
    return [mesh for mesh in found if len(mesh) == max(map(len, found))]


def _label(node: Node) -> Any:
    """All that a node's options and their costs depend on."""
    signature = node.signature
    form = signature and (signature.inputs, signature.outputs, signature.custom)
    reads = tuple(
        (read.node.widths[read.output], read.tracked, read.saved, read.node.sparse)
        for read in node.reads
    )
    traced = node.traced
    place: Any = tuple(layout.shape for layout in traced.outputs)
    if node.role is NodeRole.FIXED:
        place = traced.inputs, traced.gradients, traced.stored, traced.outputs, traced.finals
    facts = node.widths, node.flops, node.saved, node.writes, node.free, node.trained, node.sparse
    return node.role, node.rule, form, reads, place, facts, node.parameter is None


def _repeats(labels: Any, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Pairs of a position and the same position in the first of the blocks that repeat."""
    part, (saved, first, period) = labels[start:stop], (0, 0, 0)
    for step in range(_SHORTEST_BLOCK, len(part) // 2 + 1):
        if len(part) - step <= saved:
            break
        breaks = np.flatnonzero(np.concatenate([[True], part[step:] != part[:-step], [True]]))
        runs = np.diff(breaks) - 1
        if (longest := int(runs.max())) >= step and longest > saved:
            saved, first, period = longest, start + int(breaks[runs.argmax()]), step
    if saved:
        yield from _repeats(labels, start, first)
        yield from ((first + period + i, first + i % period) for i in range(saved))
        yield from _repeats(labels, first + period + saved, stop)


def _seeds(graph: Graph) -> dict[Node, dict[str, Cut]]:
    """Shardings that deliver a value as a fixed operator wants it, propagated backwards."""
    seeds: dict[Node, dict[str, Cut]] = {}
    for node in reversed(graph.nodes):
        if node.role is NodeRole.FIXED:
            wanted = node.traced.inputs
        elif node in seeds and node.signature:
            wanted = tuple(layout_of(d, seeds[node], graph.world) for d in node.signature.inputs)
        else:
            continue
        for read, layout in zip(node.reads, wanted):
            if read.node.role is not NodeRole.FIXED and layout.axes:
                seeds[read.node] = factor_cuts_of(_signature(read.node), read.output, layout)
    return seeds


def factor_cuts_of(signature: Signature, output: int, layout: Layout) -> dict[str, Cut]:
    """The sharding of the factors under which an output comes closest to `layout`."""
    return {
        dim.factor: dim.factor_cut(cut, signature.sizes[dim.factor])
        for dim, cut in zip(signature.outputs[output], layout.cuts)
        if dim.factor and cut.axes
    }


def _signature(node: Node) -> Signature:
    """A parameter is sharded like the identity on it."""
    if node.signature:
        return node.signature
    shape = node.traced.outputs[0].shape
    return parse(declaration([names(len(shape))], [names(len(shape))]), [shape])


class Candidates:
    """A graph's nodes sorted into kinds, and the options of each kind on any mesh."""

    def __init__(self, graph: Graph, rank: Rank) -> None:
        self.graph, self.rank, self.seeds = graph, rank, _seeds(graph)
        self.all_devices = rank.context.settings.get("cost_model", {}).get(
            "fully_use_devices", False
        )
        known: dict[Any, int] = {}
        self.labels = {node: known.setdefault(_label(node), len(known)) for node in graph.nodes}
        self.made: dict[Any, Option | None] = {}
        leaders = [node for node in graph.nodes if node.role is not NodeRole.FOLLOWS]
        twins: dict[Node, Node] = {}
        if sum(node.role is NodeRole.FREE and bool(node.reads) for node in leaders) > _SMALL:
            labels = np.array([self.labels[node] for node in leaders])
            twins = {leaders[i]: leaders[j] for i, j in _repeats(labels, 0, len(leaders))}
        kinds: dict[Any, Kind] = {}
        self.kind_of: dict[Node, Kind] = {}
        for node in graph.nodes:
            key: Any = twins.get(node, node)
            if node.role is NodeRole.FOLLOWS:
                key = self.labels[node], self.kind_of[node.reads[0].node], node.reads[0].output
            self.kind_of[node] = kinds.setdefault(key, Kind())
            self.kind_of[node].nodes.append(node)
        self.kinds = list(kinds.values())

    def size(self, mesh: Mesh) -> int:
        """Roughly how many pairs of layouts the search on a mesh must weigh."""
        dims = Counter(
            len(layout.shape)
            for kind in self.kinds
            if kind.nodes[0].role is NodeRole.FREE
            for layout in kind.nodes[0].traced.inputs
        )
        return sum(count * (ndim + 2) ** (2 * len(mesh)) for ndim, count in dims.items())

    def on(self, mesh: Mesh) -> dict[Kind, list[Option]]:
        options: dict[Kind, list[Option]] = {}
        for kind in self.kinds:
            node = kind.nodes[0]
            if node.role is NodeRole.FIXED:
                options[kind] = [Option(node.traced)]
            elif node.role is NodeRole.FOLLOWS:
                source, output = self.kind_of[node.reads[0].node], node.reads[0].output
                held = {result(o.layouts, output).summed: None for o in options[source]}
                if any(result(o.layouts, output).partial for o in options[source]):
                    held |= dict.fromkeys(self._sums(node, mesh))
                options[kind] = [self._following(node, layout) for layout in held]
            else:
                options[kind] = self._free(kind, mesh)
        return options

    def _sums(self, node: Node, mesh: Mesh) -> list[Layout]:
        """An earlier reader of a partial sum may leave it in any layout."""
        shape = node.traced.inputs[0].shape
        sizes = dict(zip(names(len(shape)), shape))
        return [
            Layout(self.graph.world, (cuts.get(f, Cut.even(n)) for f, n in sizes.items()))
            for cuts in _shardings(sizes, mesh)
        ]

    def _following(self, node: Node, first: Layout) -> Option:
        key = self.labels[node], first
        if key not in self.made:
            assert node.rule and node.signature
            rest = (Layout.replicated(t.shape, first.world) for t in node.traced.inputs[1:])
            request = RuleCall(node.signature, (first, *rest))
            self.made[key] = Option(arrangement(node.rule, request, node.writes), None, first)
        option = self.made[key]
        assert option
        return option

    def _free(self, kind: Kind, mesh: Mesh) -> list[Option]:
        node, signature = kind.nodes[0], _signature(kind.nodes[0])
        used = {dim.factor for dims in signature.inputs for dim in dims}
        shardings: list[Any] = list(
            _shardings({f: n for f, n in signature.sizes.items() if f in used}, mesh)
        )
        shardings += [self.seeds[n] for n in kind.nodes if n in self.seeds]
        shardings += [_traced_cuts(n, signature) for n in kind.nodes]
        if self.all_devices and node.reads:
            full = [cuts for cuts in shardings if _devices(cuts) == self.graph.world]
            shardings = full or shardings
        keys = {(self.labels[node], tuple(sorted(cuts.items()))): cuts for cuts in shardings}
        for key, cuts in keys.items():
            if key not in self.made:
                self.made[key] = self._option(node, signature, cuts)
        options = [option for key in keys if (option := self.made[key])]
        if node.parameter is None:
            return options
        # Optimizer sharding, if it is on, will split each of these further.
        kept = (stored_layout(self.rank, node.parameter, o.layouts.outputs[0]) for o in options)
        return [
            Option(resting([], [t])) for t in dict.fromkeys(Layout(t.world, t.cuts) for t in kept)
        ]

    def _option(self, node: Node, signature: Signature, cuts: Mapping[str, Cut]) -> Option | None:
        world = self.graph.world
        if not independent(axis for cut in cuts.values() for axis in cut.axes):
            return None
        held = tuple(layout_of(dims, cuts, world) for dims in signature.inputs)
        if node.rule is None:
            return Option(resting([], held))
        choice = Choice.of(held)
        try:
            layouts = arrangement(node.rule, RuleCall(signature, held), False)
        except Malformed:
            return None
        return Option(layouts, choice)


def _devices(cuts: Mapping[str, Cut]) -> int:
    return prod(count_of(cut.axes) for cut in cuts.values())


def _traced_cuts(node: Node, signature: Signature) -> Mapping[str, Cut]:
    """As it ran with no plan: then the search can do no worse than that."""
    if node.reads:
        return node.traced.cuts
    return {f: cut for f, cut in zip(signature.sizes, node.traced.outputs[0].cuts) if cut.axes}


def _shardings(sizes: Mapping[str, int], mesh: Sequence[int]) -> Iterator[dict[str, Cut]]:
    """Each axis of the mesh shards one factor, or none. No block is empty."""
    axes = matrix_axes(mesh)
    for owners in product([None, *sizes], repeat=len(mesh)):
        along: dict[str, Axes] = {
            factor: merged(axis for owner, (axis,) in zip(owners, axes) if owner == factor)
            for factor in sizes
            if factor in owners
        }
        if all(count_of(along[factor]) <= sizes[factor] for factor in along):
            yield {factor: Cut.even(sizes[factor], along[factor]) for factor in along}
