"""The transports on torch.distributed: messages over gloo, and NCCL's own collectives."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._sharding.layout import Axes, count_of, members
from .torch_private import no_dispatch
from .transport import MAIN, MIRROR, SIDE, Group, Messages, Pairwise, Transport, Wait, accumulator

# A shared value that fits in this many bytes takes one round of messages.
_ENVELOPE = 512
_RING_BYTES = 2**20


class _ProcessGroups:
    """torch's groups for the axes in use, on the default backend."""

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.known: dict[tuple[Group, int], Any] = {(tuple(range(world)), MAIN): dist.group.WORLD}
        self.opened: dict[tuple[Axes, int], Any] = {}

    def open(self, axes: Axes, channel: int = MAIN) -> Any:
        if (axes, channel) not in self.opened:
            own = tuple(sorted(members(axes, self.rank)))
            if count_of(axes) < self.world or channel != MAIN:
                every = sorted({tuple(sorted(members(axes, r))) for r in range(self.world)})
                group, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in every])
                self.known.setdefault((own, channel), group)
            self.opened[axes, channel] = self.known[own, channel]
        return self.opened[axes, channel]


class Gloo(Pairwise):
    """Direct messages on one gloo group that spans the world."""

    def __init__(self, backend: Any, registered: bool = True) -> None:
        super().__init__(backend.rank(), backend.size())
        self.backend = backend
        self.groups = _ProcessGroups(self.rank, self.world) if registered else None

    def process_group(self, axes: Axes) -> Any:
        return self.groups and self.groups.open(axes)

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:
        if self.groups and axes and channel == MIRROR:
            self.groups.open(axes, channel)

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        """A large bucket goes round gloo's ring, which works in place and on its own thread."""
        large = scratch and x.nbytes >= _RING_BYTES and x.dtype in (torch.float32, torch.float64)
        if not (large and self.groups and channel == MIRROR):
            return super()._all_reduce(x, group, op, channel, scratch)
        work = dist.all_reduce(x, _reduce_op(op), self.groups.known[group, channel], async_op=True)
        return lambda: (work.wait(), x)[1]

    def _post(self, sends: Messages, receives: Messages, channel: int) -> Wait:
        works = [self.backend.recv([buffer], peer, channel) for peer, buffer in receives]
        works += [self.backend.send([piece], peer, channel) for peer, piece in sends]

        def wait() -> None:
            for work in works:
                work.wait()

        return wait

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        group = group or tuple(range(self.world))
        data = pickle.dumps(value)
        letter = (len(data).to_bytes(8, "little") + data).ljust(_ENVELOPE, b"\0")
        heads = self._share_bytes(letter[:_ENVELOPE], [_ENVELOPE] * len(group), group)
        left = [max(0, 8 + int.from_bytes(head[:8], "little") - _ENVELOPE) for head in heads]
        if any(left):
            tails = self._share_bytes(letter[_ENVELOPE:], left, group)
            heads = [head + tail for head, tail in zip(heads, tails)]
        return [pickle.loads(head[8:]) for head in heads]

    def _share_bytes(self, data: bytes, sizes: list[int], group: Group) -> list[bytearray]:
        buffers = [bytearray(data if p == self.rank else n) for p, n in zip(group, sizes)]
        with no_dispatch():
            views = [
                torch.frombuffer(b, dtype=torch.uint8) if b else torch.empty(0, device="cpu")
                for b in buffers
            ]
            self._swap([views[group.index(self.rank)]] * len(group), views, group, SIDE)()
        return buffers


def _reduce_op(name: str) -> Any:
    return getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())


def _collective(name: str, name_before_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, name_before_2_13)


def _reducible(dtype: torch.dtype, members: int) -> torch.dtype:
    """A type that NCCL reduces, and in which a sum of halves is rounded only once."""
    if dtype in (torch.int16, torch.bool):
        return torch.int32
    return dtype if members == 2 and dtype.itemsize == 2 else accumulator(dtype)


def _as_bytes(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    return (flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)).view(
        torch.uint8
    )


class Native(Transport):
    """The default backend's own collectives, as NCCL wants them: dense, contiguous, on device."""

    def __init__(self, side: Gloo) -> None:
        super().__init__(side.rank, side.world)
        self.side = side
        self.groups = _ProcessGroups(self.rank, self.world)

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        return self.side.share(value, group)

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:
        if axes:
            self.groups.open(axes, channel)

    def prepare_group(self, group: Group) -> None:
        if (group, MAIN) not in self.groups.known:
            self.groups.known[group, MAIN] = dist.new_group(
                list(group), use_local_synchronization=True
            )

    def process_group(self, axes: Axes) -> Any:
        return self.groups.open(axes)

    def _group(self, group: Group, channel: int = MAIN) -> Any:
        return self.groups.known[tuple(sorted(group)), channel]

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        total = x.to(_reducible(x.dtype, len(group)), copy=not scratch).contiguous()
        work = dist.all_reduce(total, _reduce_op(op), self._group(group, channel), async_op=True)

        def wait() -> Tensor:
            work.wait()
            return total.to(x.dtype)

        return wait

    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        own = pieces[group.index(self.rank)]
        longest = max(piece.numel() for piece in pieces)
        even = all(piece.numel() == longest for piece in pieces)
        packed = (own.new_empty if even else own.new_zeros)(
            len(group), longest, dtype=_reducible(own.dtype, len(group))
        )
        for row, (_, piece) in zip(packed, sorted(zip(group, pieces), key=lambda p: p[0])):
            row[: piece.numel()].view(piece.shape).copy_(piece)
        total = packed.new_empty(longest)
        work = _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            total, packed.view(-1), _reduce_op(op), self._group(group, channel), async_op=True
        )

        def wait(_alive: Tensor = packed) -> Tensor:
            work.wait()
            return total[: own.numel()].view(own.shape).to(own.dtype)

        return wait

    def _exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        order = sorted(range(len(group)), key=group.__getitem__)
        places = [receives[i] for i in order]
        sizes = [place.numel() * place.element_size() for place in places]
        buffer = places[0].new_empty(sum(sizes), dtype=torch.uint8)
        if kind == "all_gather" and len(set(sizes)) == 1:
            packed = _as_bytes(sends[0])
            gather = _collective("all_gather_single", "all_gather_into_tensor")
            work = gather(buffer, packed, self._group(group, channel), async_op=True)
        else:
            parts = [_as_bytes(sends[i]) for i in order]
            packed, lengths = torch.cat(parts), [len(part) for part in parts]
            work = dist.all_to_all_single(
                buffer, packed, sizes, lengths, self._group(group, channel), async_op=True
            )

        def wait(_alive: Tensor = packed) -> None:
            work.wait()
            for place, part in zip(places, buffer.split(sizes)):
                if place.numel():
                    place.copy_(part.view(place.dtype).view(place.shape))

        return wait

    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        dist.broadcast(_as_bytes(result), root, self._group(group))
        return result
