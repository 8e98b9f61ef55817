"""From the tensors that each rank passes to a network to whole values, and back to rows."""

from __future__ import annotations

import warnings
from collections import UserDict
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

from torch import Tensor
from torch.nn import Module

from .._sharding.layout import Axis, Cut, Layout, Shape, block_of, matrix_axes, members, merged
from .._sharding.named import Mapped, as_counts
from . import agreement
from .errors import ParallelError, user_line
from .moves import move_between
from .operate import moved
from .rank import Rank
from .shard import Shard, alias, held_layout, tag, whole_shape
from .tree import tensors_in


def is_data(tensor: Tensor) -> bool:
    """Whether a tensor is the user's input, and not one that the engine looks after."""
    return not (isinstance(tensor, Shard) and (tensor._layout or tensor._is_param))


def input_strategy(rank: Rank) -> Any:
    """What each rank is fed: "data_parallel", "full_batch", or counts for each input."""
    whole = rank.rehearsal or rank.options.get("whole_by_default")
    return rank.options.get("dataset_strategy", "full_batch" if whole else "data_parallel")


def dataset_counts(rank: Rank, shapes: list[Shape], world: int) -> list[tuple[int, ...]] | None:
    """Into how many blocks the ranks' inputs are cut, or None if each rank has them whole."""
    option = input_strategy(rank)
    if option == "full_batch":
        return None
    if option == "data_parallel":
        return [(world, *[1] * (len(shape) - 1)) if shape else () for shape in shapes]
    option = tuple(map(as_counts, option))
    fits = [len(entry) for entry in option] == [len(shape) for shape in shapes]
    if not fits or any(world % getattr(entry, "devices", prod(entry)) for entry in option):
        raise ParallelError(
            f"The call at {user_line()} cannot use dataset_strategy {option} for shapes {shapes}. "
            f"It needs a count for each dimension of each tensor, and products that divide {world}."
        )
    return list(option)


@lru_cache(maxsize=256)
def _assembled(shapes: tuple[Shape, ...], counts: tuple[int, ...]) -> Layout | None:
    """The layout in which rank r's block has `shapes[r]`, if the blocks fit together."""
    cuts = []
    matrix = counts.on(len(shapes)) if isinstance(counts, Mapped) else matrix_axes(counts)
    for dim, axes in enumerate(matrix):
        lengths = (shapes[r][dim] if len(shapes[r]) > dim else 0 for r in members(axes, 0))
        cuts.append(Cut(axes, (0, *accumulate(lengths))))
    layout = Layout(len(shapes), cuts)
    return layout if all(layout.local_shape(r) == s for r, s in enumerate(shapes)) else None


def input_layouts(rank: Rank, tensors: list[Any], first: bool) -> list[Layout]:
    """The layout of the whole value that each input is a part of."""
    shapes = [whole_shape(t) for t in tensors]
    counts = dataset_counts(rank, shapes, rank.world)
    if counts is None and not first:
        return [Layout.whole(shape, rank.world) for shape in shapes]
    reports = rank.transport.share([(shape, str(t.dtype)) for shape, t in zip(shapes, tensors)])
    kinds = [[(len(shape), dtype) for shape, dtype in report] for report in reports]
    layouts = []
    if all(kind == kinds[0] for kind in kinds):
        for i, entry in enumerate(counts or [(1,) * len(shape) for shape in shapes]):
            layouts.append(_assembled(tuple(report[i][0] for report in reports), entry))
    if len(layouts) != len(tensors) or None in layouts or any(k != kinds[0] for k in kinds):
        peer = max(r for r, report in enumerate(reports) if report != reports[0])
        rule = "Slices may differ only in length." if counts else "Whole inputs must be equal."
        raise ParallelError(
            f"The call at {user_line()} gets {reports[0]} on rank 0 and {reports[peer]} on rank "
            f"{peer}. {rule}"
        )
    found = [layout for layout in layouts if layout]
    if first and not rank.rehearsal and rank.world > 1:
        _compare(rank, tensors, found)
    return found


def _compare(rank: Rank, tensors: list[Any], layouts: list[Layout]) -> None:
    sums = rank.transport.share([agreement.checksum(t) for t in tensors])
    for i, layout in enumerate(layouts):
        holders: dict[int, int] = {}
        for peer in range(rank.world):
            other = holders.setdefault(block_of(layout.axes, peer), peer)
            if sums[peer][i] != sums[other][i]:
                raise ParallelError(
                    f"Tensor input {i} of the call at {user_line()} must be the same on ranks "
                    f"{other} and {peer}, but differs. With full_batch=True every rank passes the "
                    "whole batch; without it, each passes its own rows and only scalars are whole."
                )
    if any(layout.axes for layout in layouts) and all(s == sums[0] for s in sums):
        warnings.warn(
            f"Every rank passes the same inputs at {user_line()}, and they are taken as slices of "
            f"a batch {rank.world} times as large. If they are whole, set full_batch=True.",
            stacklevel=2,
        )


def check_wrapped(rank: Rank, inputs: Any) -> None:
    """Tensors in a dataclass or a mapping of the user's are not taken apart, and so are whole."""
    args, kwargs = inputs
    found: dict[str, Any] = {}
    for arg in (*args, *kwargs.values()):
        if is_dataclass(arg) and not isinstance(arg, (type, dict, Module)):
            found |= {field.name: getattr(arg, field.name, None) for field in fields(arg)}
        elif isinstance(arg, UserDict):
            found |= arg.data
    data = {name: filter(is_data, tensors_in(value)) for name, value in found.items()}
    sums = {name: list(map(agreement.checksum, tensors)) for name, tensors in data.items()}
    first, *others = rank.transport.share(sums)
    if differing := [name for name in first if any(o.get(name) != first[name] for o in others)]:
        raise ParallelError(
            f"The call at {user_line()} gets {differing[0]!r} inside an object, where it counts as "
            "whole, but the ranks' values differ. Pass rows as arguments, or in a tuple or dict."
        )


def cut_batch(rank: Rank, tensors: list[Any]) -> list[Any]:
    """Data parallelism on whole inputs: cut those that are as long as the first."""
    length = next((t._layout.shape[0] for t in tensors if t._layout.shape), 0)

    def cut(tensor: Any) -> Any:
        if tensor._layout.shape[:1] != (length,) or length < rank.world:
            return tensor
        rows = tensor._layout.with_cut(0, Cut.even(length, merged([Axis(1, rank.world)])))
        return moved(rank, tensor, rows)

    return list(map(cut, tensors))


def own_rows(rank: Rank, result: Any, batch: Cut) -> Any:
    """This rank's rows of a result, if its length is a multiple of the batch's."""
    held, length = held_layout(rank, result), batch.bounds[-1]
    if not held.shape or not length or held.shape[0] % length or result.is_sparse:
        return result
    scale = held.shape[0] // length
    rows = Layout.whole(held.shape, rank.world).with_cut(
        0, Cut(batch.axes, tuple(bound * scale for bound in batch.bounds))
    )
    return tag(alias(move_between(rank, held, rows)(result)), None)
