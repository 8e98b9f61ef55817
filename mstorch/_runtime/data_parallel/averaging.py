"""Replicas that hold all of their weights: `.grad` accumulates locally, and is then averaged."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..base import counting_writes, no_dispatch, strided_like
from ..redistribute import Gradient, SparseGrad
from ..state import Rank
from ..tensor import raw_grad
from .block_gathers import OnRequest
from .reducer import WHY, ReplicaSums
from .replicas import Block, CopyVersions, Replicated, ReplicaWeights, unused_and_late
from .working import form_in_use


class Averager(ReplicaWeights):
    """Averages as DDP does. Each replica may use other weights, and make any number of calls."""

    def __init__(self, world: Rank, replica: Rank, model: Replicated) -> None:
        super().__init__(world, replica, model)
        self.hooks: dict[int, RemovableHandle] = {}
        self.casts: dict[tuple[int, bool], Tensor] | None = None  # those of the running call
        self.copies = CopyVersions()
        self.trained: dict[int, int] = {}  # in backward: by a weight's id, its place in `sums`
        self.sums: ReplicaSums | None = None
        self.late: set[int] = set()  # the places of gradients that grew after they were offered

    def in_use(self, weight: Tensor, block: Block) -> Tensor:
        dtype = form_in_use(self.world, weight, self.dtypes.get(id(weight)))[1]
        if dtype == weight.dtype:
            return self.shared(weight)
        casts, key = {} if self.casts is None else self.casts, (id(weight), torch.is_grad_enabled())
        if key not in casts:
            casts[key] = self._copied(counting_writes(weight.to(dtype)), weight)
            if self.casts is not None:
                self.copies.add(casts[key])
        return casts[key]

    @contextmanager
    def call(self) -> Iterator[None]:
        self._recover()
        if torch.is_grad_enabled() and len(self.group) > 1:
            with no_dispatch():
                self._hook_trained()
        self.casts, self.copies = {}, CopyVersions()
        try:
            yield
            self.copies.check()
        finally:
            self.casts, self.copies = None, CopyVersions()

    @contextmanager
    def generating(self) -> Iterator[None]:
        if self.requests or not self.model.errands:
            yield
            return
        requests = OnRequest(lambda _: [], self.world, (), self.model.errands)
        with self._asking(requests):
            yield
            with no_dispatch():
                requests.finish()

    def _hook_trained(self) -> None:
        for weight in self.model.weights:
            if weight.requires_grad and id(weight) not in self.hooks:
                hook = partial(_offer, weakref.ref(self))
                self.hooks[id(weight)] = Tensor.register_post_accumulate_grad_hook(weight, hook)

    def close(self) -> None:
        for handle in self.hooks.values():
            handle.remove()

    def _start_backward(self) -> None:
        self.sums, self.late = None, set()

    def offer(self, weight: Tensor) -> None:
        """`autograd.grad` never gets here, so it stays a replica's own affair."""
        self.join_backward()
        if self.sums is None and self.syncs():
            trained = [w for w in self.model.weights if w.requires_grad]
            self.trained = {id(w): i for i, w in enumerate(trained)}
            self.sums = self._sums_of(trained)
        if self.sums and (place := self.trained.get(id(weight))) is not None:
            if place not in self.sums.missing and place not in self.sums.tables:
                self.late.add(place)  # Reentrant checkpoints accumulate in several parts.
            self.sums.offer(place, raw_grad.__get__(weight))

    def _sums_of(self, weights: Sequence[Tensor]) -> ReplicaSums:
        tables = {i for i, weight in enumerate(weights) if id(weight) in self.model.tables}
        return ReplicaSums(self.peers(WHY), weights, tables, 1 / len(self.group), None, True)

    def _after_backward(self) -> None:
        if self.sums is None:
            self.is_in_backward = False
        else:
            super()._after_backward()

    def _finish_backward(self) -> None:
        sums, self.sums = self.sums, None
        assert sums
        weights, own = sums.parameters, [_gradient_of(weight) for weight in sums.parameters]
        means = sums.finish(own)
        unused = {i for i, grad in enumerate(own) if grad is None}
        unused, late = unused_and_late(sums.peers, unused, self.late)
        if late:
            again = self._sums_of([weights[i] for i in late]).finish([own[i] for i in late])
            for i, mean in zip(late, again):
                means[i] = mean
        for i in {*range(len(weights))} - unused:
            mean = means[i]
            whole = mean.sparse(weights[i].shape) if isinstance(mean, SparseGrad) else mean
            raw_grad.__set__(weights[i], strided_like(whole, weights[i]))


def _gradient_of(weight: Tensor) -> Gradient | None:
    grad = raw_grad.__get__(weight)
    return SparseGrad.of(grad) if grad is not None and grad.is_sparse else grad


def _offer(averager: weakref.ref[Averager], weight: Tensor) -> None:
    if owner := averager():
        with no_dispatch(), torch.no_grad():
            owner.offer(weight)
