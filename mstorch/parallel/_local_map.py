"""`local_map`: a function of the user's that runs on plain shards."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, wraps
from math import prod
from operator import mul
from typing import Any, NoReturn

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from .._runtime.base import (
    Args,
    Kwargs,
    ParallelError,
    StrategyError,
    counting_writes,
    map_distinct,
    no_dispatch,
    tensors_in,
    user_line,
    with_tensors,
)
from .._runtime.base.torch_private import is_collective_node, version_of, without_function_modes
from .._runtime.data_parallel import read
from .._runtime.dispatch import Constrained, Intercept, resolve, resolved, without_tripwire
from .._runtime.redistribute import linear, redistribution, unchanged
from .._runtime.state import BoundedCache, Rank, StepContext, current
from .._runtime.step import root_call
from .._runtime.tensor import (
    ShardedTensor,
    alias,
    consistency,
    dtensor,
    global_shape,
    held_layout,
    is_global,
    is_sharded,
    lineage,
    meta,
    tag,
)
from .._sharding.arrange import Counts, Malformed, check_counts
from .._sharding.blocks import assembled
from .._sharding.layout import Axes, Cut, Layout, Shape, count_of, first_of
from .._sharding.local_matrix import LocalMatrix, repeated_along
from .._sharding.named import Layout as NamedLayout
from .._sharding.named import as_counts

Entry = tuple[int, ...] | NamedLayout | None


def local_map(
    fn: Callable[..., Any], in_strategy: Sequence[Entry], out_strategy: Sequence[Entry]
) -> Callable[..., Any]:
    """A function of global values that calls `fn` on this rank's shards, as plain tensors.

    It is the way in for custom kernels, `autograd.Function`s and hand-written collectives. On one
    device `fn` gets whole tensors. The gradient of an input that several ranks share is summed.

    Args:
        fn: It must get every tensor that is sharded or trained as an argument, and change none.
        in_strategy: For each tensor among the arguments, into how many blocks each dimension is
            split, or a `Layout`, or None for the whole tensor.
        out_strategy: The same for each tensor that `fn` returns.

    Example:
        >>> import torch, mstorch as ms
        >>> ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
        >>> running_sums = ms.local_map(lambda rows: rows.cumsum(1), ((2, 1),), ((2, 1),))
        >>> ms.simulate(lambda: running_sums(torch.ones(2, 3)).to_local().tolist(), 2)
        [[[1.0, 2.0, 3.0]], [[1.0, 2.0, 3.0]]]
    """
    if not callable(fn):
        raise TypeError(f"local_map at {user_line()} takes a function first, not {fn!r}.")
    mapping = _Mapping(fn, _entries("in", in_strategy), _entries("out", out_strategy))

    @wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        rank = current()
        is_distributed = rank.config.global_view or any(map(is_global, tensors_in((args, kwargs))))
        if rank.world == 1 or not is_distributed:
            return _on_one_device(rank, fn, args, kwargs)
        try:
            return mapping.call(rank, args, kwargs)
        except Malformed as why:
            raise StrategyError(f"{mapping.where} cannot use its strategies. {why}") from None

    return mapped


def _on_one_device(rank: Rank, fn: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    """Nothing is sharded, but `fn` may still need plain tensors."""
    if not any(isinstance(tensor, ShardedTensor) for tensor in tensors_in((args, kwargs))):
        return fn(*args, **kwargs)
    with no_dispatch():
        args, kwargs = map_distinct(lambda t: _plain(resolved(rank, t)), (args, kwargs))
    with _local_view(rank):
        result = fn(*args, **kwargs)
    with no_dispatch():
        return map_distinct(lambda t: t if is_global(t) else tag(alias(t), None), result)


def _plain(tensor: Tensor) -> Tensor:
    """The same memory and gradient. It is no view, since compilers look at a view's base."""
    return linear(tensor, unchanged, unchanged)


def _entries(side: str, strategy: object) -> tuple[tuple[int, ...] | None, ...]:
    def is_entry(entry: object) -> bool:
        is_counts = isinstance(entry, tuple) and all(type(count) is int for count in entry)
        return is_counts or entry is None or isinstance(entry, NamedLayout)

    if not (isinstance(strategy, (tuple, list)) and all(map(is_entry, strategy))):
        raise TypeError(
            f"local_map at {user_line()} cannot use {strategy!r} as {side}_strategy. It takes a "
            "tuple with a tuple of ints, a Layout or None for each tensor, as in ((4, 1), None)."
        )
    return tuple(map(as_counts, strategy))


def _counts(entries: Sequence[tuple[int, ...] | None], shapes: list[Shape], side: str) -> Counts:
    ranks = [len(shape) for shape in shapes] + [0] * len(entries)
    counts = tuple((1,) * n if entry is None else entry for entry, n in zip(entries, ranks))
    check_counts(counts, ranks[: len(shapes)], side)
    return counts


class _KnownOutputs(BoundedCache[object, list[Layout]]):
    """Outputs that are split as inputs are. Any other's lengths may depend on the values."""


class _Mapping:
    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Sequence[tuple[int, ...] | None],
        outputs: Sequence[tuple[int, ...] | None],
    ) -> None:
        self.fn, self.inputs, self.outputs = fn, inputs, outputs
        self.name = getattr(getattr(fn, "__self__", fn), "__name__", type(fn).__name__)

    @property
    def where(self) -> str:
        return f"local_map of {self.name} at {user_line()}"

    def call(self, rank: Rank, args: Args, kwargs: Kwargs) -> object:
        with no_dispatch():
            given = [dtensor.adopt(rank, tensor) for tensor in tensors_in((args, kwargs))]
            shapes = list(map(global_shape, given))
            counts = _counts(self.inputs, shapes, "input")
            matrix = LocalMatrix(counts, shapes, tuple(filter(None, self.outputs)), rank.world)
            inputs = [Layout(rank.world, map(Cut.even, *p)) for p in zip(shapes, matrix.inputs)]
            shards = [_shard(rank, *pair, inputs) for pair in zip(given, inputs)]
            versions = [*map(version_of, shards)]
        local_args, local_kwargs = with_tensors((args, kwargs), shards)
        with _local_view(rank):
            result = self.fn(*local_args, **local_kwargs)
        with no_dispatch():
            if [*map(version_of, shards)] != versions:
                raise ParallelError(f"{self.where} writes to an input. Clone it there first.")
            outs, values = tensors_in(result), []
            self._refuse_captured(outs, shards)
            for out, layout in zip(outs, self._layouts(rank, matrix, inputs, outs)):
                values.append(tag(self._leaving(out, layout, shards, inputs), layout))
                lineage.give(values[-1], lineage.of_all(given) + len(values))
        return with_tensors(result, values)

    def _refuse_captured(self, outs: list[Tensor], shards: list[Tensor]) -> None:
        inside = _graph(outs, shards) - _nodes_of(shards)
        if any(map(is_sharded, outs)) or any(hasattr(node, "variable") for node in inside):
            raise ParallelError(
                f"{self.where} uses a sharded or trained tensor that is not among its arguments. "
                "Pass it as one, with an entry in in_strategy."
            )

    def _layouts(
        self, rank: Rank, matrix: LocalMatrix, inputs: list[Layout], outs: list[Tensor]
    ) -> list[Layout]:
        own = [tuple(out.shape) for out in outs]
        key, known = (self, *inputs, *own), rank.caches[_KnownOutputs]
        if key in known:
            return known[key]
        entries, cuts = _counts(self.outputs, own, "output"), {c for t in inputs for c in t.cuts}
        has_copies = [prod(entry) < matrix.devices and not rank.is_dry_run for entry in entries]
        mine = [flag and consistency.digest(out) for flag, out in zip(has_copies, outs)]
        shapes, digests = zip(*rank.transport.all_gather_object((own, mine), why=self.name))
        layouts = []
        for i, (entry, blocks, values) in enumerate(zip(entries, zip(*shapes), zip(*digests))):
            layout = assembled(blocks, matrix.output(i, entry, tuple(map(mul, blocks[0], entry))))
            copies = repeated_along(layout, inputs) if layout else ()
            if not layout or any(v != values[first_of(copies, r)] for r, v in enumerate(values)):
                raise Malformed(
                    f"Output {i} differs between ranks that {entry} takes for copies. To add up "
                    "the ranks' terms, return each with a new first dimension that is split, and "
                    "sum that."
                )
            layouts.append(_as_inputs(rank, layout, cuts) if rank.is_dry_run else layout)
        is_static = all(cut in cuts for layout in layouts for cut in layout.cuts if cut.axes)
        return known.put(key, layouts) if is_static else layouts

    def _leaving(
        self, out: Tensor, layout: Layout, shards: list[Tensor], inputs: list[Layout]
    ) -> Tensor:
        """Ranks that hold copies of a result share its gradient, since the inputs' are summed."""
        copies = count_of(repeated_along(layout, inputs))
        if copies == 1 or not out.requires_grad:
            return alias(out)
        nodes = _graph([out], shards)
        differing = _nodes_of([x for x, t in zip(shards, inputs) if repeated_along(layout, [t])])
        has_collective = any(map(is_collective_node, nodes - _nodes_of(shards)))
        is_hidden = not (has_collective or nodes.isdisjoint(differing))
        back = partial(_refuse_gradient, self.where) if is_hidden else lambda grad: grad / copies
        return linear(out, unchanged, back)


def _as_inputs(rank: Rank, layout: Layout, cuts: set[Cut]) -> Layout:
    """A dry run sees one rank's block. Where that is as long as an input's, so are the others."""

    def block(cut: Cut) -> tuple[Axes, int]:
        return cut.axes, len(range(cut.bounds[-1])[cut.span(rank.index)])

    alike = {block(cut): cut for cut in cuts}
    return Layout(layout.world, (alike.get(block(cut), cut) for cut in layout.cuts))


def _refuse_gradient(where: str, grad: Tensor) -> NoReturn:
    raise ParallelError(
        f"{where} makes one result of several ranks' shards, by a collective whose gradient is "
        "unknown. Use those of mstorch.ops or torch.distributed.nn, or return each rank's term "
        "with a new first dimension that is split, and sum that outside."
    )


def _shard(rank: Rank, tensor: Tensor, layout: Layout, inputs: list[Layout]) -> Tensor:
    tensor = resolve(rank, meta.twin(rank, tensor), layout)
    gradient = layout.with_partial(repeated_along(layout, inputs))
    plan = redistribution(rank, held_layout(rank, tensor), layout, gradient)
    shard = read(plan, tensor, may_drop=False)  # Ranks may differ in whether `fn` saves it.
    rank.notify(Constrained(tensor, tag(alias(shard), layout)))
    return _plain(counting_writes(shard))


@contextmanager
def _local_view(rank: Rank) -> Iterator[None]:
    """There each tensor is the rank's own. The program may call collectives, or torch.compile."""
    config = rank.config.with_options(parallel_mode="hybrid_parallel", decomposes=False)
    unwatched = nullcontext() if rank.is_dry_run else without_function_modes(Intercept)
    with unwatched, without_tripwire(), root_call.scope(rank, StepContext(config)):
        yield


def _nodes_of(tensors: list[Tensor]) -> set[Node]:
    return {get_gradient_edge(tensor).node for tensor in tensors if tensor.requires_grad}


def _graph(outs: list[Tensor], inputs: list[Tensor]) -> set[Node]:
    """The autograd nodes from the results back to the inputs, and no further."""
    ends, queue, seen = _nodes_of(inputs), [*_nodes_of(outs)], set[Node]()
    for node in queue:
        if node not in seen and node not in ends:
            queue += [parent for parent, _ in node.next_functions if parent]
        seen.add(node)
    return seen
