"""`no_sync`: partial gradients that wait for a later backward pass, to be summed with its own."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..base import no_dispatch, strided_like
from ..state import Rank
from ..tensor import raw_grad
from .mirror import Accumulation, Use


class Unsynced(Accumulation):
    """The gradients that wait on a rank. Reading a `.grad` that is incomplete sums them all."""

    def __init__(self) -> None:
        self.keeps_unsharded, self.held = True, {}
        self.deferring: Counter[int] = Counter()  # by id: how many `no_sync` blocks a leaf is in
        self.defers_all = False  # as a pipeline's stage does until its last micro-batch
        self.pending: set[int] = set()  # the ids of the leaves whose `.grad` is incomplete

    def __bool__(self) -> bool:
        return bool(self.defers_all or self.deferring or self.held)

    def passed_on(self, use: Use, gradient: Tensor) -> Tensor | None:
        if self.defers_all or id(use.leaf) in self.deferring:
            self.pending.add(id(use.leaf))
            return super().passed_on(use, gradient)
        _, earlier = self.held.pop(self.key_of(use), (None, None))
        return gradient if earlier is None else earlier.add_(gradient)

    def resolve(self, leaf: Tensor) -> None:
        """Complete the gradients, if this one is incomplete."""
        if self.held and id(leaf) in self.pending:
            self.resolve_all()

    def resolve_all(self) -> None:
        self.pending.clear()
        with no_dispatch(), torch.no_grad():
            for owner, total in self.finish():
                add_to_grad(owner, total)

    def discard(self, leaf: Tensor) -> None:
        if self.held and id(leaf) in self.pending:
            self.held = {key: kept for key, kept in self.held.items() if kept[0].leaf is not leaf}


def add_to_grad(leaf: Tensor, total: Tensor) -> None:
    before, total = raw_grad.__get__(leaf), total.to(leaf.device)
    if before is not None and not before.is_sparse:
        before.add_(total)
    else:
        raw_grad.__set__(leaf, strided_like(total if before is None else total + before, leaf))


@contextmanager
def no_sync(rank: Rank, leaves: Sequence[Tensor]) -> Iterator[None]:
    deferring, own = rank.caches[Unsynced].deferring, Counter(map(id, leaves))
    deferring += own
    try:
        yield
    finally:
        deferring -= own
