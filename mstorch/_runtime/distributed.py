"""The transports on torch.distributed: messages over gloo, and NCCL's own collectives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._sharding.layout import Axes, count_of, members
from .roll_call import LOST
from .transport import MAIN, MIRROR, Group, Messages, Pairwise, Transport, Wait, accumulator, stamp
from .watch import Watch

_RING_BYTES = 2**20


def torch_limit(seconds: float) -> timedelta:
    """The time-out to give to torch. It comes after ours, which has the better report."""
    return timedelta(seconds=seconds + 120)


class _ProcessGroups:
    """torch's groups for the axes in use, on the default backend."""

    def __init__(self, rank: int, world: int, watch: Watch) -> None:
        self.rank, self.world, self.watch = rank, world, watch
        self.known: dict[tuple[Group, int], Any] = {(tuple(range(world)), MAIN): dist.group.WORLD}
        self.opened: dict[tuple[Axes, int], Any] = {}

    def open(self, axes: Axes, channel: int = MAIN) -> Any:
        if (axes, channel) not in self.opened:
            own = tuple(sorted(members(axes, self.rank)))
            if count_of(axes) < self.world or channel != MAIN:
                every = sorted({tuple(sorted(members(axes, r))) for r in range(self.world)})
                lists = [list(ranks) for ranks in every]
                group, _ = self.create(range(self.world), dist.new_subgroups_by_enumeration, lists)
                self.known.setdefault((own, channel), group)
            self.opened[axes, channel] = self.known[own, channel]
        return self.opened[axes, channel]

    def create(
        self, peers: Sequence[int], make: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Call one of torch's functions that open groups, under the watch."""
        opening = self.watch.queue(self, peers)
        try:
            return make(*args, timeout=torch_limit(self.watch.limit), **kwargs)
        finally:
            opening.done = True


def _failure(watch: Watch, error: RuntimeError, peers: Sequence[int]) -> Exception:
    return watch.failure(watch.timed_out if "timed out" in str(error).lower() else LOST, peers)


class Gloo(Pairwise):
    """Direct messages on one gloo group that spans the world."""

    def __init__(self, backend: Any, registered: bool = True) -> None:
        super().__init__(backend.rank(), backend.size())
        self.backend = backend
        self.watch = Watch(self.rank)
        self.groups = _ProcessGroups(self.rank, self.world, self.watch) if registered else None
        # gloo aborts the process if a message finds its buffer gone, as after a failed step.
        self.flying: dict[int, tuple[list[Any], Sequence[int]]] = {}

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
        options = dist.AllreduceOptions()
        options.reduceOp, options.timeout = _reduce_op(op), timedelta(seconds=self.watch.limit)
        wait = self._flight([self.groups.known[group, channel].allreduce([x], options)], group)
        return lambda: wait() or x

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        """Messages meet by their stamp: gloo itself aborts on a long one, and takes a short one."""
        peers, works = [peer for peer, _ in receives + sends], []
        try:
            for post, messages in ((self.backend.recv, receives), (self.backend.send, sends)):
                for peer, x in messages:
                    works.append(post([x], peer, stamp(kind, channel, x.dtype, x.numel())))
        except RuntimeError as error:
            self._flight(works, peers)
            raise _failure(self.watch, error, peers) from error
        return self._flight(works, peers)

    def _flight(self, works: list[Any], peers: Sequence[int]) -> Wait:
        self.flying[id(works)] = works, peers
        return lambda: self._land(works, peers)

    def _land(self, works: list[Any], peers: Sequence[int]) -> None:
        watch, limit = self.watch, timedelta(seconds=self.watch.limit)
        watch.awaited = peers
        try:
            while works:
                works.pop().wait(limit)
        except RuntimeError as error:
            raise _failure(watch, error, peers) from error
        finally:
            watch.awaited = ()
        self.flying.pop(id(works), None)

    def drain(self) -> None:
        for flight in list(self.flying.values()):
            self._land(*flight)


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
        self.side, self.watch = side, side.watch
        self.groups = _ProcessGroups(self.rank, self.world, self.watch)

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        return self.side.share(value, group)

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:
        if axes:
            self.groups.open(axes, channel)

    def prepare_group(self, group: Group) -> None:
        if (group, MAIN) not in self.groups.known:
            self.groups.known[group, MAIN] = self.groups.create(
                group, dist.new_group, list(group), use_local_synchronization=True
            )

    def process_group(self, axes: Axes) -> Any:
        return self.groups.open(axes)

    def drain(self) -> None:
        for queued in list(self.watch.queued.values()):  # A group's collectives run in order.
            if (work := queued.work) is not None:
                work.wait()

    def _start(self, collective: Any, group: Group, channel: int, *args: Any) -> Wait:
        """Queue a collective. A wait for NCCL returns at once, so the watch keeps the time."""
        handle = self.groups.known[tuple(sorted(group)), channel]
        queued = self.watch.queue(handle, group)
        try:
            queued.work = work = collective(*args, group=handle, async_op=True)
        except BaseException:
            queued.done = True
            raise

        def wait() -> None:
            try:
                work.wait()
            except RuntimeError as error:
                raise _failure(self.watch, error, group) from error

        return wait

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        total = x.to(_reducible(x.dtype, len(group)), copy=not scratch).contiguous()
        arrived = self._start(dist.all_reduce, group, channel, total, _reduce_op(op))

        def wait() -> Tensor:
            arrived()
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
        scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
        arrived = self._start(scatter, group, channel, total, packed.view(-1), _reduce_op(op))

        def wait(_alive: Tensor = packed) -> Tensor:
            arrived()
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
            arrived = self._start(gather, group, channel, buffer, packed)
        else:
            parts = [_as_bytes(sends[i]) for i in order]
            packed, lengths = torch.cat(parts), [len(part) for part in parts]
            arguments = buffer, packed, sizes, lengths
            arrived = self._start(dist.all_to_all_single, group, channel, *arguments)

        def wait(_alive: Tensor = packed) -> None:
            arrived()
            for place, part in zip(places, buffer.split(sizes)):
                if place.numel():
                    place.copy_(part.view(place.dtype).view(place.shape))

        return wait

    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        result = x.clone(memory_format=torch.contiguous_format)
        self._start(dist.broadcast, group, MAIN, _as_bytes(result), root)()
        return result
