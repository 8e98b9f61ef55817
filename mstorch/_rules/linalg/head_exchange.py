"""Exchanging heads and tokens between the ranks that share a sequence, and again for backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.base import no_dispatch
from ..._runtime.base.torch_private import in_checkpoint, quick_apply
from ..._runtime.data_parallel import drop_after_use, dropping_weights
from ..._runtime.redistribute import Peers, linear


class Share(NamedTuple):
    """What one rank needs of a tensor whose last dimensions are heads, tokens and features."""

    heads: range
    runs: Sequence[range]  # of tokens, in ascending order

    @property
    def tokens(self) -> int:
        return sum(map(len, self.runs))


@dataclass(frozen=True)
class HeadExchange:
    """One all-to-all, from all heads of a block of tokens on each rank to its share."""

    peers: Peers
    heads: int
    bounds: Sequence[int]  # of the blocks
    shares: Sequence[Share]
    by_token: bool = True  # whether a token's heads lie together, as they do in a projection

    @property
    def duplicates(self) -> bool:
        """Whether some elements go to several ranks."""
        return sum(len(s.heads) * s.tokens for s in self.shares) > self.heads * self.bounds[-1]

    @property
    def communicates(self) -> bool:
        return any(
            len(share.heads) < self.heads or list(share.runs) != [range(*self.bounds[i : i + 2])]
            for i, share in enumerate(self.shares)
        )

    def _spans(self, sender: int, share: Share) -> list[slice]:
        """The tokens of the sender's block that belong to a share."""
        low, high = self.bounds[sender : sender + 2]
        spans = (slice(max(r.start, low) - low, min(r.stop, high) - low) for r in share.runs)
        return [span for span in spans if span.start < span.stop] or [slice(0, 0)]

    def _sent(self, block: Tensor) -> list[list[Tensor]]:
        own, each = self.peers.index, ((s, slice(s.heads.start, s.heads.stop)) for s in self.shares)
        return [[block[..., heads, span, :] for span in self._spans(own, s)] for s, heads in each]

    def _received(self, share: Tensor) -> Sequence[Tensor]:
        own = self.shares[self.peers.index]
        spans = (self._spans(sender, own) for sender in range(self.peers.size))
        return share.split([sum(span.stop - span.start for span in each) for each in spans], -2)

    def _empty(self, like: Tensor, heads: int, tokens: int) -> Tensor:
        order = list(range(like.ndim))
        if self.by_token:
            order[-3:-1] = order[-2], order[-3]
        shape = *like.shape[:-3], heads, tokens, like.shape[-1]
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def there(self, block: Tensor) -> Tensor:
        own = self.shares[self.peers.index]
        share = self._empty(block, len(own.heads), own.tokens)
        sent = [torch.cat(ps, -2) if ps[1:] else ps[0] for ps in self._sent(torch.detach(block))]
        self.peers.trade(sent, self._received(share))
        return share

    def back(self, share: Tensor) -> Tensor:
        """The adjoint of `there`, and its inverse unless it `duplicates`."""
        low, high = self.bounds[self.peers.index : self.peers.index + 2]
        block, adds = self._empty(share, self.heads, high - low), self.duplicates
        places = self._sent(block.zero_() if adds else block)
        terms = [
            self._empty(share, ps[0].shape[-3], sum(p.shape[-2] for p in ps))
            if adds or ps[1:]
            else ps[0]
            for ps in places
        ]
        self.peers.trade(self._received(torch.detach(share)), terms)
        for pieces, term in zip(places, terms):
            if term is not pieces[0]:
                for piece, part in zip(pieces, term.split([p.shape[-2] for p in pieces], -2)):
                    piece.add_(part) if adds else piece.copy_(part)
        return block

    def to_shares(self, block: Tensor) -> Tensor:
        return linear(block, self.there, self.back) if self.communicates else block

    def to_blocks(self, share: Tensor) -> Tensor:
        return linear(share, self.back, self.there) if self.communicates else share

    def compute_with(self, block: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`compute` of this rank's share. If shares overlap, autograd saves only the block."""
        share = self.to_shares(block)
        if not (self.duplicates and torch.is_grad_enabled()) or in_checkpoint():
            return compute(share)
        fetched = _Fetched()
        drop_after_use(share, block.new_empty(0), fetched.get)
        with dropping_weights():
            out = compute(share)
        return _fetch_again(out, torch.detach(block), (self, weakref.ref(fetched)))


class _Fetched:
    """Only the nodes that need the share hold this, so it is freed as soon as they have run."""

    share: Tensor

    def get(self) -> Tensor:
        return self.share


class _FetchAgain(torch.autograd.Function):
    """Its backward runs once on every rank, however many of a rank's nodes need the share."""

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, block: Tensor, facts: tuple[HeadExchange, weakref.ref[_Fetched]]
    ) -> Tensor:
        ctx.exchange, ctx.fetched = facts
        ctx.save_for_backward(block)
        return torch.detach(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (block,) = ctx.saved_tensors
        with no_dispatch():
            share = ctx.exchange.there(block)
        if fetched := ctx.fetched():
            fetched.share = share
        return grad, None, None


_fetch_again = quick_apply(_FetchAgain)
