"""What a rule's local code knows about its call, and the collectives that it may use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._sharding.arrange import Arrangement
from .._sharding.layout import Axes, Box, Layout, Shape, block_of, members, merged, unordered
from .._sharding.signature import Signature
from . import agreement
from .errors import IndexRangeError, user_line
from .linear import gather_blocks, linear, unchanged
from .moves import Move
from .rank import Rank
from .torch_private import assert_async
from .transport import Group


@dataclass(frozen=True)
class Site:
    rank: Rank
    signature: Signature
    layouts: Arrangement
    held: tuple[Layout, ...]  # where the inputs were before they moved
    moves: tuple[Move, ...]

    def axes(self, factors: Iterable[str] | None = None) -> Axes:
        """The axes that cut these factors, by default the coded ones, outermost factor first."""
        chosen, cuts = self.signature.coded if factors is None else set(factors), self.layouts.cuts
        order = (factor for factor in self.signature.sizes if factor in chosen and factor in cuts)
        return merged(axis for factor in order for axis in cuts[factor].axes)

    def group(self, axes: Axes, what: str) -> Group:
        """The ranks along `axes`, for a collective that starts now."""
        rank = self.rank
        if axes and rank.call and rank.call.first:
            agreement.same_step(rank, f"{what} {self.layouts.inputs}")
        rank.transport.prepare(axes)
        return members(axes, rank.index)

    def box(self, input: int = 0) -> Box:
        return self.layouts.inputs[input].box(self.rank.index)

    def length(self, factor: str) -> int:
        """How much of a factor this rank has."""
        if factor not in self.layouts.cuts:
            return self.signature.sizes[factor]
        span = self.layouts.cuts[factor].span(self.rank.index)
        return span.stop - span.start

    def output_shape(self, output: int = 0) -> Shape:
        return self.layouts.outputs[output].local_shape(self.rank.index)

    def sum(self, x: Tensor, factors: Iterable[str] | None = None, reused: bool = False) -> Tensor:
        """The sum over the ranks that share the factors. `reused` if it meets cut values again."""
        axes = unordered(self.axes(factors))
        if not axes:
            return x
        group, transport = self.group(axes, "sums over"), self.rank.transport

        def add(term: Tensor) -> Tensor:
            return transport.all_reduce(torch.detach(term), group)()

        return linear(self.rank, x, add, add if reused else unchanged)

    def extreme(self, x: Tensor, op: str, factors: Iterable[str] | None = None) -> Tensor:
        """The `max` or `min` over the ranks that share the factors, with no gradient."""
        group = self.group(unordered(self.axes(factors)), f"takes the {op} of")
        return self.rank.transport.all_reduce(torch.detach(x), group, op)()

    def stack(self, x: Tensor) -> Tensor:
        """The values of the ranks that share the coded factors, along a new first dimension."""
        axes, rank = self.axes(), self.rank
        group, own = self.group(axes, "gathers"), block_of(axes, rank.index)
        return linear(
            rank,
            x,
            lambda part: gather_blocks(rank, torch.detach(part)[None], 0, [1] * len(group), group),
            lambda whole: whole[own].detach(),
        )

    def require(self, input: int, ids: Tensor, valid: Tensor, problem: str, sync: bool) -> None:
        """Raise on every rank unless `valid` holds all over an input, in its held layout."""
        cut = bool(self.held[input].axes)
        require(self.rank if cut else None, ids, valid, problem, sync)


def require(rank: Rank | None, ids: Tensor, valid: Tensor, problem: str, sync: bool) -> None:
    """Check indices. On a GPU, unless the caller waits for it anyway, the device does the check."""
    if valid.is_meta:
        return
    if valid.device.type != "cpu" and not sync:
        assert_async(valid.all(), f"An index {problem}")
        return
    bad = None if valid.all() else ids[~valid][:1].tolist()[0]
    found = rank.transport.share(bad) if rank else [bad]
    for peer, index in enumerate(found):
        if isinstance(index, int):
            where = f" on rank {peer}" if rank else ""
            raise IndexRangeError(f"At {user_line()}{where}, the index {index} {problem}")
