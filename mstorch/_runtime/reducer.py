"""Summing the gradients of a per-rank program, whose ranks may each use other parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Axis, merged
from .buckets import Bucket, BucketLimits, Store
from .linear import source_line
from .rank import Rank
from .rows import Rows, gather_rows
from .torch_private import no_dispatch
from .transport import MAIN, MIRROR, Group


class Reduction:
    """One step's sums. The buckets are fixed, last parameter first, and start in that order.

    `tables` are the positions of the parameters whose gradient may be sparse on this rank.
    Every term is multiplied by `scale`.
    """

    def __init__(
        self,
        rank: Rank,
        group: Group,
        parameters: Sequence[Any],
        tables: set[int],
        scale: float,
        store: Store | None,
    ) -> None:
        self.rank, self.group, self.parameters = rank, group, parameters
        self.scale, self.store = scale, store
        self.tables = sorted(set().union(*rank.transport.share(tables, group)))
        self.ready: dict[int, Tensor] = {}
        self.tickets: dict[int, tuple[Bucket, int]] = {}
        self.waiting: list[list[int]] = []
        self.channel, self.line = _channel(rank, group), source_line(rank)
        limits, size, dtype = BucketLimits(rank), 0, None
        for i in reversed(range(len(parameters))):
            if i not in self.tables:
                if parameters[i].dtype != dtype:
                    self.waiting.append([])
                    size, dtype = 0, parameters[i].dtype
                self.waiting[-1].append(i)
                size += parameters[i].numel() * parameters[i].element_size()
                if limits.is_full(size):
                    dtype = None

    def offer(self, position: int, grad: Tensor | None) -> None:
        """Take a gradient, and start every bucket that is now due."""
        if grad is None or position in self.tickets or position in self.tables:
            return
        self.ready[position] = grad.to_dense()
        while self.waiting and all(i in self.ready for i in self.waiting[0]):
            bucket = Bucket(self.rank, self.group, self.line, self.store, self.channel)
            for i in self.waiting.pop(0):
                self.tickets[i] = bucket, bucket.add(self.ready.pop(i), i)
            bucket.start(self.scale)

    def watch(self) -> list[Any]:
        """Take the gradients as backward produces them. Returns the hooks' handles."""

        def hook_for(position: int) -> Any:
            def hook(grad: Tensor | None) -> None:
                with no_dispatch():
                    self.offer(position, grad)

            return Tensor.register_hook(self.parameters[position], hook)

        positions = [i for bucket in self.waiting for i in bucket]
        return [hook_for(i) for i in positions if self.parameters[i].requires_grad]

    def finish(self, grads: Sequence[Tensor | Rows | None]) -> list[Any]:
        """The sums, given all of this rank's gradients. None stands for zeros."""
        for i in reversed(range(len(grads))):
            if i not in self.tickets and i not in self.ready and i not in self.tables:
                self.offer(i, self._dense(i, grads[i]))
        sums: dict[int, Any] = {i: bucket.take(at) for i, (bucket, at) in self.tickets.items()}
        if self.tables:
            own = [isinstance(grads[i], Tensor) for i in self.tables]
            for i, *dense in zip(self.tables, *self.rank.transport.share(own, self.group)):
                sums[i] = self._table_sum(i, grads[i], any(dense))
        return [sums[i] for i in range(len(grads))]

    def _dense(self, position: int, grad: Tensor | Rows | None) -> Tensor:
        like = self.parameters[position]
        if grad is None:
            return like.new_zeros(like.shape)
        return grad.dense(like.shape) if isinstance(grad, Rows) else grad

    def _table_sum(self, position: int, grad: Any, dense: bool) -> Tensor | Rows:
        if dense:
            return self.rank.transport.all_reduce(
                self._dense(position, grad) * self.scale, self.group
            )()
        if grad is None:
            like = self.parameters[position]
            grad = Rows(like.new_zeros(0, dtype=torch.int64), like.new_zeros(0, *like.shape[1:]))
        rows = grad.merged()
        return gather_rows(self.rank, rows._replace(values=rows.values * self.scale), self.group)


def _channel(rank: Rank, group: Group) -> int:
    """The world has a channel of its own for gradients; a group of the user's has only one."""
    if len(group) < rank.world:
        return MAIN
    rank.transport.prepare(merged([Axis(1, rank.world)]), MIRROR)
    return MIRROR
