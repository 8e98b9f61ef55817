"""The gradient reducer: it fills buckets, and starts each one while backward goes on."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from math import inf, prod

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..base import no_dispatch
from ..comm import MAIN, MIRROR, Cause, Group
from ..redistribute import ALONE_BYTES, Gradient, Peers, Redistribution, SparseGrad, gather_rows
from ..state import Config, Rank
from ..tensor import bucket_bytes_of
from .buckets import Bucket, BucketStore

DEFAULT_BUCKET_BYTES = 12 * 2**20
WHY = "sums the gradients of parameters that several ranks hold"


class GradientReducer:
    """Every rank must put its gradients in the same order. Each is multiplied by `scale`."""

    def __init__(
        self,
        rank: Rank,
        config: Config,
        expected: int,
        store: BucketStore | None = None,
        scale: float = 1.0,
        channel: int = MIRROR,
    ) -> None:
        self.rank, self.expected, self.settings = rank, expected, (store, scale, channel)
        size, self.scatter_limit = map(config.bucket_bytes, ("allreduce", "reducescatter"))
        self.ends = config.bucket_ends() if size is None else ()
        self.limit = size if size is not None else inf if self.ends else DEFAULT_BUCKET_BYTES
        self.place, self.wide = 0, config.wide_sums
        self.summed = 0  # how many gradients have gone to all-reduce buckets
        self.open: dict[object, Bucket] = {}
        self.count = 0  # of all the gradients that have been put
        self.buckets: list[Bucket] = []  # in the order of their first gradients
        self.scattering: Bucket | None = None
        self.arrived: list[tuple[int, Tensor]] = []  # sums, each with its gradient's number

    def put(
        self, gradient: Tensor, how: Group | Redistribution, origin: Cause | None, owner: Tensor
    ) -> None:
        """Sum a gradient over a group, or into the shard that a redistribution has gathered."""
        limit, number, size, alone = self.limit, self.count, gradient.nbytes, False
        key: object = how, gradient.dtype
        if not isinstance(how, tuple):
            size = prod(how.target.local_shape(0)) * gradient.itemsize
            usual = bucket_bytes_of(owner) or DEFAULT_BUCKET_BYTES
            alone = self.scatter_limit is None and size >= min(usual, ALONE_BYTES)
            limit = usual if self.scatter_limit is None else self.scatter_limit
            key = *(step.group for step in how.backward), gradient.dtype, alone
        bucket = self.open.get(key)
        if bucket is None:
            cause = self.rank.cause(WHY, origin, backward=True)
            bucket = self.open[key] = Bucket(cause, self.place, self.wide)
            self.buckets.append(bucket)
        self.count += 1
        bucket.owners.append(owner)
        bucket.numbers.append(number)
        bucket.gradients.append(gradient)
        bucket.size += size
        if isinstance(how, tuple):
            bucket.slots.append((number, gradient.shape, gradient.dtype, how))
            self.summed += 1
        else:
            bucket.scatters.append(how.backward)
        if alone or bucket.size >= limit or (bucket.slots and self.summed in self.ends):
            self._start(key)
        if number + 1 == self.expected:  # What is left of backward hides the last sums.
            self._start(*self.open)

    def _start(self, *keys: object) -> None:
        for bucket in map(self.open.pop, keys):
            bucket.start(self.rank.transport, *self.settings)
            if bucket.scatters:  # Unsharded gradients live only until the next bucket starts.
                before, self.scattering = self.scattering, bucket
                self.arrived += before.finish() if before else ()

    def take_arrived(self) -> list[tuple[int, Tensor]]:
        arrived, self.arrived = self.arrived, []
        return arrived

    def finish(self) -> Iterator[tuple[int, Tensor]]:
        """The sums that have not been taken yet, each with its gradient's number."""
        self._start(*self.open)
        yield from self.take_arrived()
        for bucket in self.buckets:
            yield from bucket.finish()


class ReplicaSums:
    """Feeds the reducer in the local view, where each rank may use other parameters.

    Gradients are held back until all that come later in `parameters` have been put. `tables` are
    the positions of the parameters whose gradient may be sparse on this rank. A group that is an
    axis of the mesh `is_replicas`: its members name the same tables, and it has a mirror channel.
    """

    def __init__(
        self,
        peers: Peers,
        parameters: Sequence[Tensor],
        tables: set[int],
        scale: float,
        store: BucketStore | None,
        is_replicas: bool = False,
    ) -> None:
        self.peers, self.parameters, self.scale, rank = peers, parameters, scale, peers.rank
        self.tables = sorted(tables.union(*() if is_replicas else peers.all_gather_object(tables)))
        self.order = [i for i in reversed(range(len(parameters))) if i not in self.tables]
        self.missing = set(self.order)
        self.ready: dict[int, Tensor] = {}
        # The mesh has a channel of its own for gradients; a group of the user's has only one.
        channel = MIRROR if is_replicas or peers.size == rank.world else MAIN
        rank.transport.prepare(peers.group, channel)
        self.reducer = GradientReducer(rank, rank.config, len(self.order), store, scale, channel)

    def offer(self, position: int, grad: Tensor | None) -> None:
        if grad is None or position not in self.missing:
            return
        with no_dispatch():
            self.missing.remove(position)
            self.ready[position] = grad.to_dense()
            for due in takewhile(self.ready.__contains__, self.order[self.reducer.count :]):
                gradient, peers = self.ready.pop(due), self.peers
                self.reducer.put(gradient, peers.group, peers.origin, self.parameters[due])

    def watch(self) -> list[RemovableHandle]:
        """Take the gradients as backward produces them."""
        trained = (i for i in self.order if self.parameters[i].requires_grad)
        return [Tensor.register_hook(self.parameters[i], partial(self.offer, i)) for i in trained]

    def finish(self, grads: Sequence[Gradient | None]) -> list[Gradient]:
        """The sums, given all of this rank's gradients. None stands for zeros."""
        for i in sorted(self.missing, reverse=True):
            self.offer(i, self._dense(i, grads[i]))
        sums: dict[int, Gradient] = {self.order[n]: grad for n, grad in self.reducer.finish()}
        if self.tables:
            own = [isinstance(grads[i], Tensor) for i in self.tables]
            for i, *dense in zip(self.tables, *self.peers.all_gather_object(own)):
                sums[i] = self._table_sum(i, grads[i], any(dense))
        return [sums[i] for i in range(len(grads))]

    def _dense(self, position: int, grad: Gradient | None) -> Tensor:
        like = self.parameters[position]
        if grad is None:
            return like.new_zeros(like.shape)
        return grad.dense(like.shape) if isinstance(grad, SparseGrad) else grad

    def _table_sum(self, i: int, grad: Gradient | None, dense: bool) -> Gradient:
        like = self.parameters[i]
        if dense or isinstance(grad, Tensor):
            return self.peers.all_reduce(self._dense(i, grad) * self.scale)
        empty = SparseGrad(like.new_zeros(0, dtype=torch.int64), like.new_zeros(0, *like.shape[1:]))
        rows = (grad or empty).merged()
        return gather_rows(self.peers, rows._replace(values=rows.values * self.scale))
