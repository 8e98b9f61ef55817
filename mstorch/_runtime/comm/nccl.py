"""The transport for GPU ranks: NCCL's own collectives, on dense and contiguous tensors."""

import torch
import torch.distributed as dist
from torch import Tensor

from ..base import INTEGERS, Function
from ..base.packing import joined, packed, unpack
from .gloo import GlooTransport
from .groups import ProcessGroups, reduce_op
from .hang_report import OUT_OF_STEP
from .ledger import NCCL
from .pairwise import SoloTransport, Subject
from .transport import MAIN, Group, Pieces, Request, T, Transport, Wait
from .watchdog import Watchdog

_CONTIGUOUS = torch.contiguous_format
_ON_TRUTHS = {"sum": "max", "prod": "min"}
_OVER_ROWS: dict[str, Function] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


def _collective(name: str, name_before_2_13: str) -> Function:
    return getattr(dist, name, None) or getattr(dist, name_before_2_13)


def _bytes(flat: Tensor) -> Tensor:
    return flat.resolve_conj().resolve_neg().view(torch.uint8)


def _in_order(bits: Tensor) -> Tensor:
    """From a float's bits to an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 8 * bits.itemsize - 1 & torch.iinfo(bits.dtype).max)


def _by_rank(group: Group, pieces: Pieces) -> list[Tensor]:
    """torch numbers the members of a group in ascending order."""
    return [pieces[i] for i in sorted(range(len(group)), key=group.__getitem__)]


class NcclTransport(Transport):
    """What is not on the `device` travels over `side`, so that no check waits for the GPU."""

    watchdog: Watchdog

    def __init__(self, side: GlooTransport, device: str = "cuda") -> None:
        super().__init__(side.rank, side.world)
        assert side.groups
        self.side, self.watchdog = side, side.watchdog
        self.device, self.runs_ahead = device, device == "cuda"
        self.groups: ProcessGroups = side.groups

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        """NCCL's messages have no room for a stamp, so the members compare their ledgers here."""
        own = {hash(entry[:2]): entry.digest for entry in self.watchdog.ledger.of_groups()}
        answers = self.side.gather_objects((value, own), group, why)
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
        self.side.drain()
        for queued in list(self.watchdog.queued.values()):  # A group's collectives run in order.
            if (work := queued.work) is not None:
                work.wait()

    def start(self, request: Request) -> Wait[Tensor]:
        if len(request.group) == 1 < self.world:
            return SoloTransport().start(request._replace(group=(0,)))
        if request.sends[0].device.type != self.device:
            return self.side.start(request)
        if request.kind == "all_reduce":
            return self._all_reduce(request)
        return self._exchange(request) if request.receives else self._reduce_scatter(request)

    def _queue(self, collective: Function, request: Request, *args: object) -> Wait[None]:
        """A wait for NCCL returns at once, so the watchdog keeps the time."""
        kind, group, (x, *_), _, channel, op, _, place, _ = request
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

    def _all_reduce(self, request: Request) -> Wait[Tensor]:
        x, op = request.sends[0], request.op
        if x.is_floating_point() and op in ("max", "min"):
            return self._extreme(request)
        total = x.contiguous() if request.scratch else x.clone(memory_format=_CONTIGUOUS)
        if x.dtype == torch.bool:
            arguments = total.view(torch.uint8), reduce_op(_ON_TRUTHS.get(op, op))
        else:
            arguments = total, reduce_op(op)
        arrived = self._queue(dist.all_reduce, request, *arguments)
        return lambda: arrived() or total

    def _extreme(self, request: Request) -> Wait[Tensor]:
        """NCCL's max and min drop NaN. So it gets integers, among which NaN is the one to win."""
        x, op = request.sends[0].contiguous(), request.op
        keys = _in_order(x.view(INTEGERS[x.itemsize]))
        keys.masked_fill_(x.isnan(), getattr(torch.iinfo(keys.dtype), op))
        arrived = self._queue(dist.all_reduce, request, keys, reduce_op(op))
        return lambda: arrived() or _in_order(keys).view(x.dtype)

    def _reduce_scatter(self, request: Request) -> Wait[Tensor]:
        group, op, pieces = request.group, request.op, _by_rank(request.group, request.sends)
        own = request.sends[group.index(self.rank)]
        is_even = all(piece.numel() == own.numel() for piece in pieces)
        if is_even and op == "sum" and not (own.dtype == torch.bool or own.is_complex()):
            total = own.new_empty(own.shape)
            scatter = _collective("reduce_scatter_single", "reduce_scatter_tensor")
            arrived = self._queue(scatter, request, total.view(-1), packed(pieces), reduce_op(op))
            return lambda: arrived() or total
        terms = own.new_empty(len(group), *own.shape)  # The same bytes travel, with no padding.
        arrived = self._all_to_all(request, terms.view(-1), [own.numel()] * len(group))
        return lambda: arrived() or _OVER_ROWS[op](terms, 0).to(own.dtype)

    def _all_to_all(self, request: Request, buffer: Tensor, sizes: list[int]) -> Wait[None]:
        pieces = _by_rank(request.group, request.sends)
        counts = [n * buffer.itemsize for n in sizes], [piece.nbytes for piece in pieces]
        data = _bytes(buffer), _bytes(packed(pieces))
        return self._queue(dist.all_to_all_single, request, *data, *counts)

    def _exchange(self, request: Request) -> Wait[Tensor]:
        """What arrives goes straight to its places, if those lie in the order of the ranks."""
        kind, group, (x, *_), receives = request[:4]
        places = _by_rank(group, receives)
        sizes, direct = [place.numel() for place in places], joined(places)
        buffer = places[0].new_empty(sum(sizes)) if direct is None else direct
        if kind == "broadcast":
            root = sorted(group)[sizes.index(max(sizes))]
            if root == self.rank:
                buffer.view(x.shape).copy_(x)
            arrived = self._queue(dist.broadcast, request, _bytes(buffer), root)
        elif kind == "all_gather" and len(set(sizes)) == 1:
            gather = _collective("all_gather_single", "all_gather_into_tensor")
            arrived = self._queue(gather, request, _bytes(buffer), _bytes(packed([x])))
        else:
            arrived = self._all_to_all(request, buffer, sizes)

        def wait() -> Tensor:
            arrived()
            if direct is None:
                unpack(buffer, places)
            return buffer

        return wait
