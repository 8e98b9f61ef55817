"""Collectives on local tensors within one group, for rules, optimizers and users' programs."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import TypeVar

import torch
from torch import Tensor

from ..comm import Cause, Group, Request
from ..state import Rank
from .autograd import linear

T = TypeVar("T")
Sizes = Sequence[int]  # one for each member


class Peers:
    """A group of ranks that is about to communicate, and why. Make one for each operator call."""

    def __init__(
        self, rank: Rank, group: Group, why: str, origin: Cause | None = None, lineage: int = 0
    ) -> None:
        self.rank, self.group, self.why, self.origin = rank, group, why, origin or rank.cause(why)
        self.index, self.size = group.index(rank.index), len(group)
        self.place, self.wide = rank.place(lineage), rank.config.wide_sums

    @property
    def cause(self) -> Cause | None:
        return self.rank.cause(self.why, self.origin)

    def _run(self, kind: str, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        request = Request(kind, self.group, sends, receives, place=self.place)
        self.rank.transport.run(request, self.cause)()

    def all_gather_object(self, value: T) -> list[T]:
        return self.rank.transport.all_gather_object(value, self.group, "exchanges sizes")

    # These three have no gradient: which one is right depends on how the result is used.

    def all_reduce(self, x: Tensor, op: str = "sum") -> Tensor:
        transport, x = self.rank.transport, torch.detach(x)
        return transport.all_reduce(
            x, self.group, self.cause, op, place=self.place, wide=self.wide
        )()

    def reduce_scatter(self, x: Tensor, op: str = "sum") -> Tensor:
        pieces = x.detach().tensor_split(self.size)
        request = Request(
            "reduce_scatter", self.group, pieces, op=op, place=self.place, wide=self.wide
        )
        return self.rank.transport.run(request, self.cause)()

    def all_gather(self, x: Tensor, sizes: Sizes | None = None, dim: int = 0) -> Tensor:
        """The members' tensors, which have the given or equal sizes along `dim`, joined."""
        sizes, shape = sizes or [x.shape[dim]] * self.size, list(x.shape)
        shape[dim] = sum(sizes)
        result = x.new_empty(shape)
        self._run("all_gather", [torch.detach(x)] * self.size, result.split(list(sizes), dim))
        return result

    def trade(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        """An all-to-all of any views, one for each member, with no gradient."""
        self._run("all_to_all", sends, receives)

    def exchange_sizes(self, sends: Sizes) -> list[int]:
        """How much each member will send to this one."""
        return [sizes[self.index] for sizes in self.all_gather_object(list(sends))]

    def all_to_all(
        self,
        x: Tensor,
        sends: Sizes,
        receives: Sizes | None = None,
        dim: int = 0,
        join: int | None = None,
        starts: Sizes | None = None,
    ) -> Tensor:
        """Send each member a run of `x` along `dim`, and join what comes along `dim` or `join`.

        The runs are consecutive unless they have `starts`, and may then overlap. Without
        `receives`, the members first tell each other their sizes. It is differentiable.
        """
        arriving = self.exchange_sizes(sends) if receives is None else receives
        join, shape = dim if join is None else join, x.shape
        runs = list(zip(starts or accumulate(sends, initial=0), sends))

        def there(x: Tensor) -> Tensor:
            sizes, x = list(shape), torch.detach(x)
            sizes[dim], sizes[join] = sends[self.index], sum(arriving)
            result = x.new_empty(sizes)
            pieces = [x.narrow(dim, *run) for run in runs]
            self._run("all_to_all", pieces, result.split(list(arriving), join))
            return result

        def back(grad: Tensor) -> Tensor:
            total = grad.new_zeros(shape) if starts else grad.new_empty(shape)
            places = [total.narrow(dim, *run) for run in runs]
            terms = [place.new_empty(place.shape) for place in places] if starts else places
            self._run("all_to_all", torch.detach(grad).split(list(arriving), join), terms)
            for place, term in zip(places, terms) if starts else ():
                place.add_(term)
            return total

        return linear(x, there, back)

    def permute(self, x: Tensor, to: int, source: int, shape: Sizes | None = None) -> Tensor:
        """Send `x` to one member, and get a tensor of `shape`, by default x's, from another."""
        shape = x.shape if shape is None else shape
        sends = [x.numel() * (i == to) for i in range(self.size)]
        receives = [prod(shape) * (i == source) for i in range(self.size)]
        return self.all_to_all(x.reshape(-1), sends, receives).view(tuple(shape))
