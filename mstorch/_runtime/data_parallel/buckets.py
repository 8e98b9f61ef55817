"""Gradients that travel together: flat buffers and their collectives."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..base import lasting, packing
from ..comm import Cause, Group, Transport, Wait
from ..redistribute import LocalStep, start_sums
from ..state import BoundedCache
from ..tensor import lineage

# A gradient's number in its backward pass, its shape and type, and the group that sums it.
Slot = tuple[int, torch.Size, torch.dtype, Group]


class BucketStore:
    """The flat buffers that a training step keeps, for the next step's gradients to land in."""

    def __init__(self) -> None:
        self.flats: dict[tuple[Slot, ...], tuple[Tensor, list[Tensor]]] = {}
        self.views: dict[Slot, Tensor] = {}
        self.used: set[tuple[Slot, ...]] = set()

    def buffer(self, slots: tuple[Slot, ...], like: Tensor) -> tuple[Tensor, list[Tensor]]:
        self.used.add(slots)
        if slots not in self.flats or self.flats[slots][0].device != like.device:
            flat = lasting([sum(slot[1].numel() for slot in slots)], like.dtype, like.device)
            self.flats[slots] = flat, _views(flat, slots)
        return self.flats[slots]

    def landing(self, slot: Slot, like: Tensor) -> Tensor | None:
        """The place that this gradient had last step."""
        return self.views.get(slot)

    def end_step(self) -> None:
        """Keep only what this step used."""
        self.flats, self.used = {slots: self.flats[slots] for slots in self.used}, set()
        self.views = {s: v for key, (_, views) in self.flats.items() for s, v in zip(key, views)}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BucketStore, ()


class RecentBuckets(BoundedCache[Slot, tuple[Slot, ...]]):
    """The bucket in which each gradient came last time."""


class FreshBuckets(BucketStore):
    """For a backward pass whose gradients the user keeps: new buffers, divided as last time."""

    def __init__(self, recent: RecentBuckets) -> None:
        super().__init__()
        self.recent = recent

    def buffer(self, slots: tuple[Slot, ...], like: Tensor) -> tuple[Tensor, list[Tensor]]:
        for slot in slots:
            self.recent.put(slot, slots)
        made = super().buffer(slots, like)
        del self.flats[slots]  # The bucket holds it from now on.
        return made

    def landing(self, slot: Slot, like: Tensor) -> Tensor | None:
        slots = self.recent.get(slot)
        return super().buffer(slots, like)[1][slots.index(slot)] if slots else None


@dataclass
class Bucket:
    """Gradients of one type that one collective sums."""

    cause: Cause | None
    place: int  # of its step in the program
    wide: bool  # whether halves are summed as float32
    size: int = 0  # in bytes, the same on every rank
    gradients: list[Tensor] = field(default_factory=list)
    owners: list[Tensor] = field(default_factory=list)  # the parameters that they are for
    numbers: list[int] = field(default_factory=list)  # theirs in the backward pass
    slots: list[Slot] = field(default_factory=list)
    # For sharded weights, of which each rank gets only its shard's sum: the steps to that.
    scatters: list[Sequence[LocalStep]] = field(default_factory=list)
    wait: Wait[list[Tensor]] | None = None

    def start(
        self, transport: Transport, store: BucketStore | None, scale: float, channel: int
    ) -> None:
        gradients, self.gradients, slots = self.gradients, [], self.slots
        place = self.place + lineage.of_all(self.owners)
        if self.scatters:
            self.wait = start_sums(self.scatters, gradients, self.cause, place)
            return
        flat, views = (store or BucketStore()).buffer(tuple(slots), gradients[0])
        _fill(flat, views, gradients, scale)
        how = "sum", channel, True, place, self.wide
        summed = transport.all_reduce(flat, slots[0][3], self.cause, *how)
        self.wait = lambda: views if (total := summed()) is flat else _views(total, slots)

    def finish(self) -> list[tuple[int, Tensor]]:
        """The sums with their numbers. The bucket then holds nothing."""
        wait, self.wait = self.wait, None
        return list(zip(self.numbers, wait())) if wait else []


def _fill(flat: Tensor, views: list[Tensor], gradients: list[Tensor], scale: float) -> None:
    """A CPU saves passes over the memory, and a GPU saves launches."""
    if scale != 1 and flat.is_cpu:
        for view, gradient in zip(views, gradients):
            torch.mul(gradient, scale, out=view)
        return
    pairs = [(view, g) for view, g in zip(views, gradients) if view.data_ptr() != g.data_ptr()]
    packing.copy_all([view for view, _ in pairs], [gradient for _, gradient in pairs])
    if scale != 1:
        flat.mul_(scale)


def _views(flat: Tensor, slots: Sequence[Slot]) -> list[Tensor]:
    # Detached, they do not count as views, so torch lets a user do anything with them.
    parts = flat.split([slot[1].numel() for slot in slots])
    return [part.view(slot[1]).detach() for part, slot in zip(parts, slots)]
