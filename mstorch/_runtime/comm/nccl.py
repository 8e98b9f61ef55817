"""The transport for GPU ranks: NCCL's own collectives, on dense and contiguous tensors."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..base import Function, accumulator
from .gloo import GlooTransport
from .groups import ProcessGroups, reduce_op
from .hang_report import OUT_OF_STEP
from .ledger import NCCL
from .pairwise import Subject
from .transport import MAIN, VALUES, Group, Request, T, Transport, Wait
from .watchdog import Watchdog


def _collective(name: str, name_before_2_13: str) -> Function:
    return getattr(dist, name, None) or getattr(dist, name_before_2_13)


def _reducible(dtype: torch.dtype, members: int) -> torch.dtype:
    """A type that NCCL reduces, and in which a sum of halves is rounded only once."""
    if dtype in (torch.int16, torch.bool):
        return torch.int32
    return dtype if members == 2 and dtype.itemsize == 2 else accumulator(dtype)


def _as_bytes(x: Tensor) -> Tensor:
    flat = x.reshape(-1)
    flat = flat if flat.stride(0) == 1 else flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8)


class NcclTransport(Transport):
    """Python objects travel over `side`, so that no check waits for the GPU."""

    watchdog: Watchdog

    def __init__(self, side: GlooTransport) -> None:
        super().__init__(side.rank, side.world)
        assert side.groups
        self.side, self.watchdog = side, side.watchdog
        self.groups: ProcessGroups = side.groups

    def all_gather_object(self, value: T, group: Group | None = None, why: str = VALUES) -> list[T]:
        """NCCL's messages have no room for a stamp, so the members compare their ledgers here."""
        own = {hash(entry[:2]): entry.digest for entry in self.watchdog.ledger.of_groups()}
        answers = self.side.all_gather_object((value, own), group, why)
        seen: dict[int, int] = {}
        if any(seen.setdefault(k, v) != v for _, theirs in answers for k, v in theirs.items()):
            raise self.watchdog.failure(OUT_OF_STEP, group or self.everyone)
        return [theirs for theirs, _ in answers]

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        if len(group) > 1:
            self.groups.get(group, channel)

    def process_group(self, group: Group) -> dist.ProcessGroup:
        return self.groups.get(group)

    def close(self) -> None:
        self.side.close()

    def drain(self) -> None:
        self.refuse_worker()
        for queued in list(self.watchdog.queued.values()):  # A group's collectives run in order.
            if (work := queued.work) is not None:
                work.wait()

    def start(self, request: Request) -> Wait[Tensor]:
        if len(request.group) == 1 < self.world:
            return self.side.start(request)
        if request.kind == "all_reduce":
            x = request.sends[0]
            total = x.to(_reducible(x.dtype, len(request.group)), copy=not request.scratch)
            total = total.contiguous()
            arrived = self._queue(dist.all_reduce, request, total, reduce_op(request.op))
            return lambda: arrived() or total.to(x.dtype)
        return self._exchange(request) if request.receives else self._reduce_scatter(request)

    def _queue(self, collective: Function, request: Request, *args: object) -> Wait[None]:
        """A wait for NCCL returns at once, so the watchdog keeps the time."""
        kind, group, (x, *_), _, channel, op, _, place = request
        if self.watchdog.out_of_step:
            raise self.watchdog.failure(OUT_OF_STEP, group)
        handle, route = self.groups.get(group, channel), (NCCL, channel, *sorted(group))
        size = x.numel() * (kind == "all_reduce")  # Other kinds' pieces may differ between ranks.
        stamp = Subject(f"{kind} {op}", channel, place).stamp(x.dtype, size)
        awaited = [(route, self.watchdog.ledger.post(route, stamp))]
        queued = self.watchdog.queue(handle, group)
        try:
            queued.work = work = collective(*args, group=handle, async_op=True)
        except BaseException:
            queued.done = True
            raise

        def wait(_kept_alive: object = args) -> None:
            queued.awaited = awaited
            try:
                work.wait()
            except RuntimeError as error:
                raise self.watchdog.failure_for(error, request.group) from error

        return wait

    def _reduce_scatter(self, request: Request) -> Wait[Tensor]:
        group, pieces = request.group, request.sends
        own, longest = pieces[group.index(self.rank)], max(piece.numel() for piece in pieces)
        even = all(piece.numel() == longest for piece in pieces)
        wide = _reducible(own.dtype, len(group))
        packed = (own.new_empty if even else own.new_zeros)(len(group), longest, dtype=wide)
        for row, (_, piece) in zip(packed, sorted(zip(group, pieces), key=lambda p: p[0])):
            row[: piece.numel()].view(piece.shape).copy_(piece)
        total = packed.new_empty(longest)
        scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
        arrived = self._queue(scatter, request, total, packed.view(-1), reduce_op(request.op))
        return lambda: arrived() or total[: own.numel()].view(own.shape).to(own.dtype)

    def _exchange(self, request: Request) -> Wait[Tensor]:
        kind, group, sends, receives = request[:4]
        order = sorted(range(len(group)), key=group.__getitem__)
        places = [receives[i] for i in order]
        sizes = [place.numel() * place.itemsize for place in places]
        buffer = places[0].new_empty(sum(sizes), dtype=torch.uint8)
        if kind == "broadcast":
            root = order[sizes.index(max(sizes))]
            buffer = buffer.copy_(_as_bytes(sends[0])) if group[root] == self.rank else buffer
            arrived = self._queue(dist.broadcast, request, buffer, group[root])
        elif kind == "all_gather" and len(set(sizes)) == 1:
            gather = _collective("all_gather_single", "all_gather_into_tensor")
            arrived = self._queue(gather, request, buffer, _as_bytes(sends[0]))
        else:
            parts = [_as_bytes(sends[i]) for i in order]
            arguments = buffer, torch.cat(parts), sizes, list(map(len, parts))
            arrived = self._queue(dist.all_to_all_single, request, *arguments)

        def wait() -> Tensor:
            arrived()
            for place, part in zip(places, buffer.split(sizes)):
                if place.numel():
                    place.copy_(part.view(place.dtype).view(place.shape))
            return buffer

        return wait
