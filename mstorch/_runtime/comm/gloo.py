"""The transport for CPU ranks: direct messages on one gloo group that spans the world."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .groups import ProcessGroups, reduce_op
from .ledger import GLOO
from .pairwise import Messages, PairwiseTransport, Subject
from .probes import Awaited
from .staging import through_host
from .transport import MAIN, MIRROR, Group, Request, Wait
from .watchdog import Watchdog

_RING_BYTES = 2**20
_MOST_RINGS = 2**14

_Works = list[tuple[dist.Work, Awaited]]


class _Rings:
    """Which buckets of a group may go round the ring before the members' stamps have met.

    gloo aborts the process if two members start rings of different sizes. So only the bucket that
    came at this point last time starts early: of two ranks that differ, at most one has that.
    """

    def __init__(self) -> None:
        self.successors: dict[tuple[int, int], str] = {}
        self.last_round = self.round = 0  # hashes of the buckets between two waits
        self.as_before = True

    def expects(self, bucket: str) -> bool:
        if len(self.successors) > _MOST_RINGS:
            self.successors.clear()
        point = self.last_round, self.round
        self.as_before &= self.successors.get(point) == bucket
        self.successors[point], self.round = bucket, hash((self.round, bucket))
        return self.as_before

    def end_round(self) -> None:
        if self.round:
            self.last_round, self.round, self.as_before = self.round, 0, True


class GlooTransport(PairwiseTransport):
    watchdog: Watchdog

    def __init__(self, backend: dist.ProcessGroup, registered: bool = True) -> None:
        super().__init__(backend.rank(), backend.size())
        self.backend, self.watchdog = backend, Watchdog(self.rank)
        self.groups = ProcessGroups(backend.group_name, self.watchdog) if registered else None
        # gloo aborts the process if a message finds its buffer gone, as after a failed step.
        self.flying: dict[int, tuple[_Works, Sequence[int]]] = {}
        self.has_rings = registered and dist.get_backend() != "nccl"  # They use the default one.
        self.is_crowded = False  # whether the ranks are on one host, and use all of its cores
        self.rings: dict[Group, _Rings] = defaultdict(_Rings)
        self.unsent = torch.empty(1, device="cpu")  # waits for a message that never comes
        if registered:
            self.watchdog.wakers.append(self._wake)

    def process_group(self, group: Group) -> dist.ProcessGroup | None:
        return self.groups.get(group) if self.groups else None

    def prepare(self, group: Group, channel: int = MAIN) -> None:
        if self.groups and len(group) > 1 and channel == MIRROR:
            self.groups.get(group, channel)

    def start(self, request: Request) -> Wait[Tensor]:
        """A large bucket goes round gloo's ring, which works in place and on its own thread.

        Where that thread would only take a core from a rank, direct messages are cheaper. Starting
        those early hides nothing, and each bucket in flight would hold a buffer for its share.
        """
        x, group = request.sends[0], request.group
        if x.is_cuda:
            return through_host(self.start, request)
        bucket = request.scratch and request.channel == MIRROR and x.nbytes >= _RING_BYTES
        is_float = x.dtype in (torch.float32, torch.float64)
        if bucket and self.is_crowded and len(group) > 1:
            return lambda: self._all_reduce_in_shares(request)()
        if not (bucket and is_float and self.groups and self.has_rings):
            return super().start(request)
        # The ring has no stamps, so a byte that has them goes to each member beside it.
        subject = Subject(f"ring {request.op} {x.dtype} {x.numel()}", MIRROR, request.place)
        notes = torch.zeros(len(group), 1, dtype=torch.uint8, device="cpu").unbind()
        agreed = self._swap(subject, [notes[group.index(self.rank)]] * len(group), notes, group)
        options = dist.AllreduceOptions()
        options.reduceOp = reduce_op(request.op)
        options.timeout = timedelta(seconds=self.watchdog.limit)
        ring = partial(self.groups.get(group, MIRROR).allreduce, [x], options)
        rings = self.rings[group]
        started = self._flight([(ring(), ())], group) if rings.expects(subject.kind) else None

        def wait() -> Tensor:
            rings.end_round()
            agreed()
            (started or self._flight([(ring(), ())], group))()
            return x

        return wait

    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        """Messages meet by their stamp: gloo itself aborts on a long one, and takes a short one."""
        peers, note = [peer for peer, _ in receives + sends], self.watchdog.ledger.post
        works: _Works = []
        try:
            for peer, x in receives:
                tag, route = (
                    subject.stamp(x.dtype, x.numel()),
                    (GLOO, subject.channel, peer, self.rank),
                )
                works.append((self.backend.recv([x], peer, tag), [(route, note(route, tag))]))
            for peer, x in sends:
                tag, route = (
                    subject.stamp(x.dtype, x.numel()),
                    (GLOO, subject.channel, self.rank, peer),
                )
                works.append((self.backend.send([x], peer, tag), [(route, note(route, tag))]))
        except RuntimeError as error:
            self._flight(works, peers)
            raise self.watchdog.failure_for(error, peers) from error
        return self._flight(works, peers)

    def _flight(self, works: _Works, peers: Sequence[int]) -> Wait[None]:
        self.flying[id(works)] = works, peers
        return lambda: self._land(works, peers)

    def _land(self, works: _Works, peers: Sequence[int]) -> None:
        watchdog, limit = self.watchdog, timedelta(seconds=self.watchdog.limit)
        watchdog.awaited = peers
        try:
            while works:
                work, watchdog.blocked_on = works.pop()
                work.wait(limit)
        except RuntimeError as error:
            raise watchdog.failure_for(error, peers) from error
        finally:
            watchdog.awaited = watchdog.blocked_on = ()
        self.flying.pop(id(works), None)

    def _ring_groups(self) -> list[dist.ProcessGroup]:
        opened = list(self.groups.opened.items()) if self.groups and self.has_rings else []
        return [group for (_, channel), group in opened if channel == MIRROR]

    def _end_waits(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """gloo cannot cancel a wait, but any time-out ends all the waits of its group."""
        for group in groups:
            for peer in {*range(group.size())} - {group.rank()}:
                with suppress(RuntimeError):
                    group.recv([self.unsent], peer, 2**31 - 1).wait(timedelta(milliseconds=1))

    def _wake(self) -> None:
        self._end_waits([self.backend, *self._ring_groups()])

    def close(self) -> None:
        self.watchdog.wakers.clear()
        rings = self._ring_groups() if self.rings else []  # Unused ones may be NCCL's too.
        if self.flying:  # A group's end would wait for a ring that a failed step has left.
            self._end_waits(rings)
        if self.groups:
            self.groups.close([self.backend, *rings])

    def drain(self) -> None:
        self.refuse_worker()
        for flight in list(self.flying.values()):
            self._land(*flight)
