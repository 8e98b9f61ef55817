"""From the tensors that each rank passes to a network to global values, and back to rows."""

import warnings
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._sharding.blocks import assembled
from ..._sharding.layout import (
    Axes,
    Axis,
    Cut,
    Layout,
    Shape,
    block_of,
    count_of,
    matrix_axes,
    merged,
)
from ..._sharding.named import Mapped, as_counts
from ..base import (
    Effect,
    Inputs,
    ParallelError,
    host_call,
    map_distinct,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..comm import DebugTransport, relaying
from ..data_parallel import read
from ..dispatch import PlanCursor, SplitInputs, redistribute
from ..redistribute import redistribution
from ..state import Config, Rank, StepContext
from ..tensor import (
    ShardedTensor,
    alias,
    consistency,
    generator,
    global_shape,
    held_layout,
    layout_of,
    lineage,
    samples,
    tag,
)

T = TypeVar("T")
Counts = list[tuple[int, ...]] | None  # of the blocks of each input, unless all are replicated


@dataclass
class Batch:
    """What a step knows of the tensors that enter and leave it."""

    given: dict[int, Tensor] = field(default_factory=dict)  # inputs, by id of their global value
    not_rows: list[Tensor] = field(default_factory=list)  # results that are never a batch
    replicated: list[Tensor] = field(default_factory=list)  # inputs that all ranks must share
    started: int = 0  # how many collectives the debugging transport had seen before the step


def is_data(tensor: Tensor) -> bool:
    """Whether a tensor is the user's input, and not one that the engine looks after."""
    return not (isinstance(tensor, ShardedTensor) and (tensor._layout or tensor._is_param))


def dataset_counts(config: Config, shapes: list[Shape], world: int) -> Counts:
    """Into how many blocks the ranks' inputs are split, or None if they are replicated."""
    world = max(1, world // config.stages)  # Every stage is fed the same data.
    if isinstance(config.dataset_strategy, str):
        rows = [(world, *[1] * (len(shape) - 1)) if shape else () for shape in shapes]
        return rows if config.dataset_strategy == "data_parallel" else None
    option = tuple(map(as_counts, config.dataset_strategy))
    fits = [len(entry) for entry in option] == [len(shape) for shape in shapes]
    if not fits or any(world % getattr(entry, "devices", prod(entry)) for entry in option):
        raise ParallelError(
            f"The call at {user_line()} cannot use dataset_strategy {option} for shapes {shapes}. "
            f"It needs a count for each dimension of each tensor, and products that divide {world}."
        )
    return list(option)


@lru_cache(maxsize=256)
def _assembled(shapes: tuple[Shape, ...], counts: tuple[int, ...]) -> Layout | None:
    spec = counts.on(len(shapes)) if isinstance(counts, Mapped) else matrix_axes(counts)
    return assembled(shapes, spec)


class Report(NamedTuple):
    """All that a rank tells the others in a step, so that one exchange will do."""

    shapes: list[tuple[Shape, str]]  # of its inputs, with their types
    sampled: dict[int, int]
    generator: int | None = None  # its digest, once the step has begun
    captured: int | None = None  # a digest of the shapes of the captured call that it is a part of


class _Exchanged(list[Report]):
    """The ranks' reports for the next call, if a training loop has exchanged them already."""


def _report(rank: Rank, tensors: Sequence[Tensor], counts: Counts) -> Report:
    shapes = [(global_shape(tensor), str(tensor.dtype)) for tensor in tensors]
    if relay := relaying.relay:  # A tape holds the answers, so they may not depend on values.
        return Report(shapes, {}, captured=relay.shapes)
    return Report(shapes, _shared_blocks(rank, tensors, counts))


def report_rows(rank: Rank, inputs: object) -> Report:
    """For a loop that exchanges something before each call anyway, on each rank's own rows."""
    with no_dispatch():
        return _report(rank, [*filter(is_data, tensors_in(inputs))], None)


@contextmanager
def exchanged(rank: Rank, reports: Sequence[Report]) -> Iterator[None]:
    """Around the call for which the ranks have exchanged these reports."""
    rank.caches[_Exchanged][:] = reports
    try:
        yield
    finally:
        rank.caches[_Exchanged].clear()


def exchanged_shapes(rank: Rank) -> str:
    """What the next call will take the ranks' shapes to be, if it need not ask."""
    return str([report.shapes for report in rank.caches[_Exchanged]])


def input_layouts(rank: Rank, tensors: Sequence[Tensor], first: bool) -> list[Layout]:
    """The layout of the global value that each input is a part of."""
    shapes = [global_shape(t) for t in tensors]
    counts = dataset_counts(rank.config, shapes, rank.world)
    if counts is None and not first:
        return [Layout.replicated(shape, rank.world) for shape in shapes]
    own, answers = _report(rank, tensors, counts), rank.caches[_Exchanged]
    if first or not answers or answers[rank.index].shapes != own.shapes:
        own = own._replace(generator=generator.digest_of_step(rank))
        answers[:] = rank.transport.all_gather_object(own, why="starts a call")
    reports, sampled, generators, _ = zip(*answers)
    answers.clear()
    layouts = _fitted(reports, counts or [(1,) * len(shape) for shape in shapes])
    if layouts is None:
        raise _misfit(reports, bool(counts))
    for i in own.sampled:
        _check_copies(i, layouts[i], [theirs[i] for theirs in sampled])
    if relaying.relay and _partly_shared(rank, counts):
        _compare_blocks(rank, tensors, counts, layouts)
    generator.compare_digests(rank, generators)
    return layouts


@host_call(Effect.READS)
def _compare_blocks(
    rank: Rank, tensors: Sequence[Tensor], counts: Counts, layouts: list[Layout]
) -> None:
    own = _shared_blocks(rank, tensors, counts)
    sampled = rank.transport.all_gather_object(own, why="compares its inputs")
    for i in own:
        _check_copies(i, layouts[i], [theirs[i] for theirs in sampled])


def _misfit(reports: Sequence[object], are_slices: bool) -> ParallelError:
    peer = max(r for r, report in enumerate(reports) if report != reports[0])
    rule = "Slices may differ only in length." if are_slices else "Full batches must be equal."
    return ParallelError(
        f"The call at {user_line()} gets {reports[0]} on rank 0 and {reports[peer]} on rank "
        f"{peer}. {rule} For a Module whose ranks each have their own batch, padded to its own "
        "length, give parallelize local_batches=True."
    )


def _shared_blocks(rank: Rank, tensors: Sequence[Tensor], counts: Counts) -> dict[int, int]:
    """Digests of the inputs whose blocks some ranks share, but not all. They go with the shapes."""
    return {i: _digest(rank, tensors[i]) for i in _partly_shared(rank, counts)}


def _partly_shared(rank: Rank, counts: Counts) -> list[int]:
    return [i for i, entry in enumerate(counts or ()) if 1 < prod(entry) < rank.world]


def _fitted(
    reports: Sequence[list[tuple[Shape, str]]], counts: list[tuple[int, ...]]
) -> list[Layout] | None:
    if len({tuple((len(shape), dtype) for shape, dtype in report) for report in reports}) > 1:
        return None
    found = [_assembled(tuple(r[i][0] for r in reports), entry) for i, entry in enumerate(counts)]
    return None if None in found else list(filter(None, found))


def _check_copies(input: int, layout: Layout, digests: Sequence[object]) -> None:
    holders: dict[int, int] = {}
    for peer, digest in enumerate(digests):
        other = holders.setdefault(block_of(layout.axes, peer), peer)
        if digest != digests[other]:
            raise ParallelError(
                f"Tensor input {input} of the call at {user_line()} must be the same on ranks "
                f"{other} and {peer}, but differs. With full_batch=True every rank passes the "
                "full batch; without it, each passes its own rows and only scalars are shared. "
                "parallelize takes the full batch, unless it is given local_batches=True."
            )


def _compare(rank: Rank, tensors: list[Tensor], layouts: list[Layout]) -> None:
    differing = consistency.differences(rank, {str(i): t for i, t in enumerate(tensors)})
    for i, digests in differing.items():
        _check_copies(int(i), layouts[int(i)], digests)
    if not differing and any(layout.axes for layout in layouts):
        warnings.warn(
            f"Every rank passes the same inputs at {user_line()}, and they are taken as slices of "
            f"a batch {rank.world // rank.config.stages} times as large. If they are all of it, "
            "set full_batch=True.",
            stacklevel=2,
        )


def _wrapped(inputs: Inputs) -> dict[str, Tensor]:
    """Tensors in a dataclass or a mapping of the user's are not taken apart, so are replicated."""
    found: dict[str, object] = {}
    for arg in (*inputs[0], *inputs[1].values()):
        if isinstance(arg, Tensor):
            continue
        if is_dataclass(arg) and not isinstance(arg, (type, dict, Module)):
            found |= {member.name: getattr(arg, member.name, None) for member in fields(arg)}
        elif isinstance(arg, UserDict):
            found |= arg.data
    if not found:
        return {}
    lists = {name: filter(is_data, tensors_in(value)) for name, value in found.items()}
    return {f"{name!r} {i}": t for name, tensors in lists.items() for i, t in enumerate(tensors)}


def _compare_wrapped(rank: Rank, inputs: Inputs) -> None:
    for key in consistency.differences(rank, _wrapped(inputs)):
        raise ParallelError(
            f"The call at {user_line()} gets {key.rpartition(' ')[0]} inside an object, where it "
            "counts as replicated, but the ranks' values differ. Pass rows as arguments, or in a "
            "tuple or dict."
        )


def _digest(rank: Rank, tensor: Tensor) -> int:
    return samples.digest(tensor, whole=type(rank.transport) is DebugTransport)


def _mark(
    rank: Rank, step: StepContext, inputs: list[Tensor], values: list[Tensor], wrapped: list[Tensor]
) -> None:
    """Make the replicated inputs' values a part of the step's place, which its messages carry.

    `values` stand for the data among the inputs. An earlier call's result keeps its lineage, since
    its copies may differ by rounding. Integers do not: one rank may have sampled them from such a
    result, and sent them to the others.
    """
    batch, digests, fresh = step.parts[Batch], [], iter(values)
    digest = (lambda _: 1) if relaying.relay else partial(_digest, rank)
    for given in inputs:
        tensor = next(fresh) if (is_given := is_data(given)) else given
        layout = layout_of(tensor)
        if not layout or layout.axes:
            if is_given:
                lineage.give(tensor, 1)
        elif is_given or not (tensor.is_floating_point() or isinstance(tensor, Parameter)):
            batch.replicated.append(tensor)
            digests.append(digest(tensor))
            lineage.give(tensor, digests[-1])
    for tensor in wrapped:
        batch.replicated.append(tensor)
        digests.append(digest(tensor))
    step.place = lineage.joined(digests)
    batch.started = getattr(rank.transport, "started", 0)
    if relaying.relay:
        _salt_messages(rank, batch.replicated)


@host_call(Effect.READS)
def _salt_messages(rank: Rank, replicated: list[Tensor]) -> None:
    assert relaying.relay
    relaying.relay.salts[rank.transport] = lineage.joined(_digest(rank, t) for t in replicated)


def finish_call(rank: Rank, step: StepContext, result: object) -> None:
    """The checks that are left for the end of a call."""
    batch = step.parts[Batch]
    if on_gpu := [tensor for tensor in batch.replicated if tensor.is_cuda]:
        samples.note_call(rank, on_gpu)
    if step.first:
        consistency.same_step(rank, "ends the call")
    # Results may differ by a branch after the last message. A call with none may be one rank's.
    if type(rank.transport) is DebugTransport and rank.transport.started > batch.started:
        descent = lineage.of_all(tensors_in(result))
        consistency.same_step(rank, f"returns the results of computation {descent:x}")


def _has_layouts(step: StepContext) -> bool:
    planned = PlanCursor in step.parts and step.parts[PlanCursor].shards_inputs
    return planned or step.has_strategy or step.config.keeps_batch


def global_inputs(rank: Rank, step: StepContext, inputs: Inputs) -> tuple[Inputs, Cut | None]:
    """The inputs as global values, and how the batch is split if the ranks have passed rows.

    With no strategy and no plan, a full batch is sharded by row, so that the net is data-parallel.
    """
    tensors = tensors_in(inputs)
    data = list(filter(is_data, tensors))
    layouts = input_layouts(rank, data, step.first) if data or step.first else []
    if step.first and not step.config.is_trial and rank.world > 1:
        _compare_wrapped(rank, inputs)
        _compare(rank, data, layouts)
    values = [tag(alias(t), layout) for t, layout in zip(data, layouts)]
    if rank.world > 1 and not rank.is_dry_run:
        _mark(rank, step, tensors, values, [*_wrapped(inputs).values()])
    sharded = [layout for layout in layouts if layout.axes]
    if not (sharded or _has_layouts(step)):
        replicas = merged([Axis(1, rank.world // step.config.stages)])
        before, values = values, shard_batch(rank, values, replicas)
        step.parts[SplitInputs].update(zip(map(id, values), zip(values, before)))
    step.parts[Batch].given.update(zip(map(id, values), data))
    value_of = dict(zip(map(id, data), values))
    batch = next((layout.cuts[0] for layout in sharded if layout.cuts[0].axes), None)
    return map_tensors(lambda t: value_of.get(id(t), t), inputs), batch


def shard_batch(rank: Rank, inputs: T, axes: Axes, fill_all: bool = False) -> T:
    """Give the replicas along `axes` their rows of the inputs that are as long as the first.

    With `fill_all`, each gets a row even where `torch.chunk` would leave the last ones none.
    """
    length = next((shape[0] for t in tensors_in(inputs) if (shape := global_shape(t))), 0)
    rows = Cut.even(length, axes if length >= count_of(axes) else ())
    if fill_all and rows.axes and rows.bounds[-2] == length:
        count = count_of(axes)
        rows = Cut(axes, tuple(-(-length * i // count) for i in range(count + 1)))

    def shard(tensor: Tensor) -> Tensor:
        held = held_layout(rank, tensor)
        if held.shape[:1] != (length,) or held.cuts[0] == rows or isinstance(tensor, Parameter):
            return tensor
        if tensor.layout not in (torch.strided, torch.sparse_coo):  # torch cannot slice it.
            return tensor
        others = any(cut.axes for cut in held.cuts[1:])
        return tensor if others else redistribute(rank, tensor, held.with_cut(0, rows))

    return map_distinct(shard, inputs)


def own_rows(rank: Rank, result: Tensor, batch: Cut) -> Tensor:
    """This rank's rows of a result, if its length is a multiple of the batch's."""
    held, length = held_layout(rank, result), batch.bounds[-1]
    if not held.shape or not length or held.shape[0] % length or result.is_sparse:
        return result
    cut = Cut(batch.axes, tuple(bound * (held.shape[0] // length) for bound in batch.bounds))
    rows = Layout.replicated(held.shape, rank.world).with_cut(0, cut)
    return tag(alias(read(redistribution(rank, held, rows), result)), None)
