"""Gradients that travel together: flat buffers, their collectives, and where they end."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from .linear import charge
from .rank import Rank
from .shard import lasting
from .together import start_sums
from .transport import MIRROR, Group, Wait

DEFAULT_BUCKET_BYTES = 12 * 2**20

# A gradient's number in its backward pass, its shape and type, and the group that sums it.
Slot = tuple[int, torch.Size, torch.dtype, Group]


class Store:
    """The flat buffers that a training step keeps, for the next step's gradients to land in."""

    def __init__(self) -> None:
        self.flats: dict[tuple[Slot, ...], tuple[Tensor, list[Tensor]]] = {}
        self.views: dict[Slot, Tensor] = {}
        self.used: set[tuple[Slot, ...]] = set()

    def buffer(self, slots: tuple[Slot, ...], like: Tensor) -> tuple[Tensor, list[Tensor]]:
        self.used.add(slots)
        if slots not in self.flats or self.flats[slots][0].device != like.device:
            shapes = [slot[1] for slot in slots]
            flat = lasting([sum(shape.numel() for shape in shapes)], like.dtype, like.device)
            self.flats[slots] = flat, _views(flat, shapes)
        return self.flats[slots]

    def end_step(self) -> None:
        """Keep only what this step used."""
        self.flats, self.used = {slots: self.flats[slots] for slots in self.used}, set()
        self.views = {
            s: v for slots, (_, views) in self.flats.items() for s, v in zip(slots, views)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, ()


class Bucket:
    """Gradients of one type that are summed over one group in one collective."""

    def __init__(
        self, rank: Rank, group: Group, line: str | None, store: Store | None, channel: int = MIRROR
    ) -> None:
        self.rank, self.group, self.line, self.store, self.channel = (
            rank,
            group,
            line,
            store,
            channel,
        )
        self.gradients: list[Tensor] = []
        self.slots: list[Slot] = []
        self.size = 0
        self.wait: Wait | None = None
        self.sums: list[Any] = []

    def add(self, gradient: Tensor, number: int) -> int:
        self.gradients.append(gradient)
        self.slots.append((number, gradient.shape, gradient.dtype, self.group))
        self.size += gradient.numel() * gradient.element_size()
        return len(self.gradients) - 1

    def start(self, scale: float = 1.0) -> None:
        gradients, self.gradients = self.gradients, []
        flat, views = (self.store or Store()).buffer(tuple(self.slots), gradients[0])
        for view, gradient in zip(views, gradients):
            if scale != 1:
                torch.mul(gradient, scale, out=view)
            elif view.data_ptr() != gradient.data_ptr():
                view.copy_(gradient)
        charge(self.rank, self.line)
        self.flat, self.sums = flat, list(views)
        self.wait = self.rank.transport.all_reduce(flat, self.group, "sum", self.channel, True)

    def finish(self) -> None:
        if self.wait is not None:
            total, self.wait = self.wait(), None
            if total is not self.flat:
                self.sums = _views(total, [slot[1] for slot in self.slots])

    def take(self, index: int) -> Tensor:
        self.finish()
        result, self.sums[index] = self.sums[index], None
        return result


class ScatterBucket:
    """Gradients of sharded weights, of which each rank gets only its shard's sum."""

    def __init__(self, rank: Rank, line: str | None) -> None:
        self.rank, self.line, self.size = rank, line, 0
        self.routes: list[Any] = []
        self.gradients: list[Tensor] = []
        self.wait: Wait | None = None
        self.sums: list[Any] = []

    def add(self, gradient: Tensor, move: Any) -> int:
        self.gradients.append(gradient)
        self.routes.append(move.backward)
        self.size += largest_size(move, gradient)
        return len(self.routes) - 1

    def start(self) -> None:
        gradients, self.gradients = self.gradients, []
        charge(self.rank, self.line)
        self.wait = start_sums(self.rank.transport, self.routes, gradients)

    def finish(self) -> None:
        if self.wait is not None:
            charge(self.rank, self.line)
            self.sums, self.wait = self.wait(), None

    def take(self, index: int) -> Tensor:
        self.finish()
        result, self.sums[index] = self.sums[index], None
        return result


def largest_size(move: Any, gradient: Tensor) -> int:
    return prod(move.target.local_shape(0)) * gradient.element_size()


def _views(flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    # Detached, they do not count as views, so torch lets a user do anything with them.
    return [
        part.view(s).detach() for part, s in zip(flat.split([s.numel() for s in shapes]), shapes)
    ]


def bucket_bytes(rank: Rank, kind: str) -> float | None:
    """The size of bucket that `comm_fusion` sets for a kind of collective, if it sets one."""
    fusion = rank.options.get("comm_fusion", {})
    if not fusion.get("openstate", True):
        return 0
    return fusion[kind]["config"] * 2**20 if fusion.get(kind, {}).get("mode") == "size" else None


class BucketLimits:
    """Where buckets end: at a size, or after given numbers of gradients, as the context says."""

    def __init__(self, rank: Rank) -> None:
        fusion = rank.options.get("comm_fusion", {}).get("allreduce", {})
        by_index = fusion.get("mode") == "index"
        self.ends = set(
            fusion["config"] if by_index else rank.options.get("all_reduce_fusion_config", ())
        )
        self.size = float("inf") if self.ends else DEFAULT_BUCKET_BYTES
        if (size := bucket_bytes(rank, "allreduce")) is not None:
            self.ends, self.size = set(), size
        self.count = 0

    def is_full(self, size: int) -> bool:
        """Whether the bucket that has just got a gradient, and now has `size` bytes, ends here."""
        self.count += 1
        return size >= self.size or self.count in self.ends
