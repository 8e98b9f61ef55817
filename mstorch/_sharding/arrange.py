"""From a signature to the layouts of one operator call: by its strategy, or by its inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import prod

from .layout import Cut, Layout, Shape, count_of, independent, matrix_axes, merged
from .named import Mapped
from .redistribution import cost
from .signature import Dim, Signature, layout_of

Counts = tuple[tuple[int, ...], ...]


class Malformed(ValueError):
    """A strategy has no meaning; the message says why."""


@dataclass(frozen=True, slots=True)
class Arrangement:
    """The layouts in which an operator computes."""

    cuts: Mapping[str, Cut]  # of the factors that are sharded
    inputs: tuple[Layout, ...]
    gradients: tuple[Layout, ...]  # as the local backward leaves them
    outputs: tuple[Layout, ...]
    stored: tuple[Layout, ...]  # where a parameter is kept if this is its first use
    finals: tuple[Layout, ...] | None = None  # where the outputs go at once, if that is fixed


def arrange(signature: Signature, cuts: Mapping[str, Cut], world: int) -> Arrangement:
    inputs = tuple(layout_of(dims, cuts, world) for dims in signature.inputs)
    gradients = tuple(
        layout.with_partial(signature.lacking(dims, cuts))
        for layout, dims in zip(inputs, signature.inputs)
    )
    outputs = tuple(
        layout_of(dims, cuts, world, signature.lacking(dims, cuts, signature.custom))
        for dims in signature.outputs
    )
    stored = tuple(
        Layout(world, (_at_rest(signature, dim, cut) for dim, cut in zip(dims, layout.cuts)))
        for layout, dims in zip(inputs, signature.inputs)
    )
    return Arrangement(cuts, inputs, gradients, outputs, stored)


def _at_rest(signature: Signature, dim: Dim, cut: Cut) -> Cut:
    """A dimension that is only part of its factor, as in a concatenation, is split evenly."""
    part = dim.factor and not dim.edges and dim.size != signature.sizes[dim.factor] * dim.scale
    return Cut.even(dim.size, cut.axes) if part else cut


def check_counts(counts: Counts, ranks: Sequence[int], side: str = "input") -> None:
    """Check that there is a positive count for every dimension of every tensor."""
    if len(counts) != len(ranks):
        raise Malformed(f"It needs {len(ranks)} tuples, one for each {side}, not {len(counts)}.")
    for i, (entry, rank) in enumerate(zip(counts, ranks)):
        if len(entry) != rank:
            raise Malformed(f"{side.title()} {i} has {rank} dimensions but {len(entry)} counts.")
        if any(count < 1 for count in entry):
            raise Malformed(f"Every count must be at least 1, and {side} {i} has {entry}.")


def for_tensors(counts: Counts, operands: Sequence[Shape | None]) -> Counts:
    """The entries of a call's tensors, among whose `operands` None stands for a Python number.

    MindSpore makes a tensor of a number, so it may have an entry. Whatever the entry of a single
    value says, there is nothing to shard, and the value is broadcast.
    """
    shapes = [shape for shape in operands if shape is not None]
    if not len(shapes) <= len(counts) <= len(operands):
        return counts
    filled = [entry for entry in counts if entry]
    if list(map(len, filled)) == [len(shape) for shape in shapes if shape]:
        return tuple(filled.pop(0) if shape else () for shape in shapes)
    return _by_position(counts, operands, shapes)


def _by_position(counts: Counts, operands: Sequence[Shape | None], shapes: list[Shape]) -> Counts:
    spare = len(counts) - len(shapes)
    numbers = [i for i, shape in enumerate(operands) if shape is None][:spare]
    entries = (entry for i, entry in enumerate(counts) if i not in numbers)
    fitted = tuple(
        (1,) * len(shape) if prod(shape) == 1 and len(entry) != len(shape) else entry
        for entry, shape in zip(entries, shapes)
    )
    return fitted if all(i < len(counts) for i in numbers) else counts


def check_devices(used: int, world: int) -> None:
    if world % used:
        raise Malformed(f"It uses {used} devices, which does not divide device_num, {world}.")


def lone_layout(shape: Shape, entry: tuple[int, ...], world: int) -> Layout:
    """The layout that an entry of a strategy gives a tensor by itself."""
    if isinstance(entry, Mapped):
        check_devices(entry.devices, world)
        return Layout(world, map(Cut.even, shape, entry.on(world)))
    check_devices(prod(entry), world)
    return Layout.from_counts(shape, entry, world)


def factor_counts(signature: Signature, counts: Counts) -> dict[str, int]:
    """How many ways a strategy splits each factor."""
    check_counts(counts, [len(dims) for dims in signature.inputs])
    found: dict[str, tuple[int, int]] = {}
    for i, (dims, entry) in enumerate(zip(signature.inputs, counts)):
        for axis, (dim, count) in enumerate(zip(dims, entry)):
            if dim.factor is None:
                if count > 1:
                    why = "is broadcast and" if dim.size == 1 else "must be replicated and"
                    raise Malformed(f"Dimension {axis} of input {i} {why} cannot be sharded.")
                continue
            if dim.may_broadcast and count == 1:
                continue
            first, where = found.setdefault(dim.factor, (count, i))
            if first != count:
                raise Malformed(
                    f"The shared dimension is split in {first} in input {where} "
                    f"and in {count} in input {i}."
                )
    return {factor: found[factor][0] for factor in signature.sizes if factor in found}


def factor_cuts(
    signature: Signature, counts: Mapping[str, int], world: int, repeat_first: bool = False
) -> dict[str, Cut]:
    """Lay the factors out on a device matrix in the order of `counts`, and split them evenly."""
    used = prod(counts.values())
    check_devices(used, world)
    matrix = matrix_axes(list(counts.values()), 1 if repeat_first else world // used)
    return {f: Cut.even(signature.sizes[f], axes) for f, axes in zip(counts, matrix) if axes}


def by_strategy(signature: Signature, counts: Counts, world: int) -> Arrangement:
    cuts = factor_cuts(signature, factor_counts(signature, counts), world)
    # In a last batch of one row, only the strategy tells which inputs are broadcast.
    inputs = tuple(
        tuple(Dim(None, 1) if dim.may_broadcast and n == 1 else dim for dim, n in zip(dims, entry))
        for dims, entry in zip(signature.inputs, counts)
    )
    return arrange(replace(signature, inputs=inputs), cuts, world)


def by_inputs(signature: Signature, held: Sequence[Layout], pinned: bool = False) -> Arrangement:
    """Keep the inputs' layouts if the rule allows, and otherwise redistribute the least.

    With `pinned` the first input is written to, so it decides alone.
    """
    world = held[0].world
    offering = held[:1] if pinned else held
    leaders = [i for i in range(len(offering)) if _kept(signature, held, [i])]
    options = [_kept(signature, held, [i, *range(len(offering))]) for i in leaders]
    if options and (first := arrange(signature, options[0], world)).inputs == tuple(held):
        return first
    if not pinned:
        options += _handovers(signature, held, options[0] if options else {}) + [{}]

    def price(option: Arrangement) -> tuple[int, int]:
        volume = sum(map(cost, held, option.inputs))
        if not volume:
            return 0, -len(option.cuts)
        return volume + sum(cost(out, out.summed) for out in option.outputs), -len(option.cuts)

    return min((arrange(signature, cuts, world) for cuts in options or [{}]), key=price)


def _kept(signature: Signature, held: Sequence[Layout], order: Iterable[int]) -> dict[str, Cut]:
    """As many of the inputs' shardings as fit together, taken in the given order of inputs."""
    cuts: dict[str, Cut] = {}
    for i in order:
        for dim, cut in zip(signature.inputs[i], held[i].cuts):
            if cut.axes and dim.factor is not None and dim.factor not in cuts and _fits(cuts, cut):
                cuts[dim.factor] = dim.factor_cut(cut, signature.sizes[dim.factor])
    return cuts


def reconciled(signature: Signature, named: Sequence[Layout]) -> tuple[Layout, ...]:
    """Input layouts that fit together. Later inputs, such as weights, keep theirs first."""
    cuts = _kept(signature, named, reversed(range(len(named))))
    return arrange(signature, cuts, named[0].world).inputs


def _fits(cuts: Mapping[str, Cut], cut: Cut) -> bool:
    return independent([*cut.axes, *(axis for other in cuts.values() for axis in other.axes)])


def _handovers(
    signature: Signature, held: Sequence[Layout], cuts: Mapping[str, Cut]
) -> list[dict[str, Cut]]:
    """Options in which axes that cannot stay on their factor shard another one instead."""
    lost = [cut for layout in held for cut in layout.cuts if cut.axes and _fits(cuts, cut)]
    if not lost:
        return []
    axes, taken = lost[0].axes, {*cuts, *signature.custom}
    free = {f: size for f, size in signature.sizes.items() if f not in taken and size > 1}
    even = {factor: size for factor, size in free.items() if size % count_of(axes) == 0}
    # Uneven shards are worth it only where the alternative is to replicate everything.
    chosen = even if even or cuts else free
    return [{**cuts, factor: Cut.even(size, axes)} for factor, size in chosen.items()]


def scattered(output: Layout, dim: int) -> Layout:
    """Where a reduce-scatter onto `dim` leaves a partial sum."""
    axes = merged(output.cuts[dim].axes + output.partial)
    return output.summed.with_cut(dim, Cut.even(output.shape[dim], axes))


def final_layouts(outputs: Sequence[Layout], counts: Counts) -> tuple[Layout, ...]:
    """The layouts that an `out_strategy` asks for, on the operator's own matrix if they fit it."""
    check_counts(counts, [len(out.shape) for out in outputs], "output")
    result = []
    for out, entry in zip(outputs, counts):
        fresh = lone_layout(out.shape, entry, out.world)
        near = [out.summed, *(scattered(out, dim) for dim in range(len(entry)) if out.partial)]
        result.append(next((layout for layout in near if layout.counts == entry), fresh))
    return tuple(result)


def strategies(signature: Signature, world: int) -> Iterator[Counts]:
    """Every strategy that a signature admits on `world` devices."""
    used = {dim.factor for dims in signature.inputs for dim in dims}
    factors = [factor for factor in signature.sizes if factor in used]

    def fill(chosen: tuple[int, ...], left: int) -> Iterator[Counts]:
        if len(chosen) == len(factors):
            count: dict[str | None, int] = {None: 1, **dict(zip(factors, chosen))}
            yield tuple(tuple(count[dim.factor] for dim in dims) for dims in signature.inputs)
            return
        for n in range(1, left + 1):
            if left % n == 0:
                yield from fill((*chosen, n), left // n)

    return fill((), world)


def nearest_strategies(signature: Signature, counts: Counts, world: int) -> list[Counts]:
    """The two valid strategies that need the fewest edits to `counts`."""

    def distance(option: Counts) -> tuple[int, int]:
        edits = sum(a != b for new, old in zip(option, counts) for a, b in zip(new, old))
        return edits, -prod(factor_counts(signature, option).values())

    return sorted(islice(strategies(signature, world), 5000), key=distance)[:2]
