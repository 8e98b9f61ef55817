"""Bringing tokens to the ranks that have their experts, and the results back."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._runtime.base import IndexRangeError, constant, user_line
from ..._runtime.base.torch_private import quick_apply
from ..._runtime.data_parallel import Refetch, refetches
from ..._runtime.dispatch import require
from ..._runtime.redistribute import Peers
from ..._runtime.state import current
from ..._sharding.layout import Shape

WHY = "exchanges tokens with the ranks that have their experts"


class Tokens(NamedTuple):
    x: Tensor  # (tokens, ...)
    ids: Tensor  # (tokens, k): the experts that each has chosen
    gates: Tensor  # (tokens, k): by how much each choice counts


class Holders(NamedTuple):
    """The ranks that a rank exchanges tokens with, and the experts of each."""

    peers: Peers | None  # None if it keeps its tokens
    spans: Sequence[range]

    @property
    def own(self) -> range:
        return self.spans[self.peers.index if self.peers else 0]


@dataclass(eq=False)
class Experts:
    """A layer of experts. It sums each token's results, weighted by the gates."""

    run: Callable[[Tokens, Sequence[Tensor]], Tensor]  # for any run of them, numbered from 0
    count: int
    stacked: tuple[bool, ...]  # for each weight, whether its first dimension counts the experts
    row: Shape  # of a token's result
    dtype: torch.dtype | None = None  # of the result, if it is not the tokens'
    # Like `run`, but it passes over the number after its last expert, and never waits for a GPU.
    run_masked: Callable[[Tokens, Sequence[Tensor]], Tensor] | None = None
    idle: Collection[int] = ()  # the places of weights that it never uses, which get no gradient
    elsewhere: Callable[[], Holders] | None = None  # if some lie outside the running mesh
    rows: int = 0  # how many this rank has computed in the latest call


class _Entering(torch.autograd.Function):
    """Every input gets a gradient even on a rank that has not used it, since the ranks sum them."""

    @staticmethod
    def forward(ctx: FunctionCtx, held: list[Refetch], *inputs: Tensor) -> tuple[Tensor, ...]:
        vars(ctx)["held"] = held
        return tuple(map(torch.detach, inputs))

    @staticmethod
    def backward(ctx: FunctionCtx, *grads: Tensor) -> tuple[Tensor | None, ...]:
        for weight in vars(ctx)["held"]:
            weight.release()
        return None, *grads


class _Leaving(torch.autograd.Function):
    """It leads backward to `_Entering`, whatever the experts in between have done."""

    @staticmethod
    def forward(ctx: FunctionCtx, held: list[Refetch], out: Tensor, *entered: Tensor) -> Tensor:
        vars(ctx).update(held=held, count=len(entered))
        ctx.save_for_backward(out.new_empty(0))  # A checkpoint starts and stops alike on all ranks.
        return torch.detach(out)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # type: ignore[attr-defined]
        for weight in vars(ctx)["held"]:
            weight.hold()
        return None, grad, *[None] * vars(ctx)["count"]


_enter, _leave = quick_apply(_Entering), quick_apply(_Leaving)


def _compute(
    experts: Experts, tokens: Tokens, weights: Sequence[Tensor], masked: bool = False
) -> Tensor:
    """This rank's experts on these tokens. Seen from outside, backward is the same on all ranks."""
    inputs, is_tracked = [*tokens, *weights], torch.is_grad_enabled()
    places = [i for i, tensor in enumerate(inputs) if is_tracked and tensor.requires_grad]
    places = [i for i in places if i - len(tokens) not in experts.idle]
    held = refetches(weights) if places else []
    entered = _enter(held, *[inputs[i] for i in places]) if places else ()
    for i, tensor in zip(places, entered):
        inputs[i] = tensor
    x, run = tokens.x, experts.run_masked if masked and experts.run_masked else experts.run
    experts.rows, dtype = tokens.ids.numel(), experts.dtype or x.dtype
    if not experts.rows or (x.is_meta and not current().config.traces_experts):
        out = x.new_zeros((len(x), *experts.row), dtype=dtype)
    else:
        out = run(Tokens(*inputs[:3]), inputs[3:]).to(dtype)
    return _leave(held, out, *entered) if places else out


def term_of(
    experts: Experts, holders: Holders, tokens: Tokens, weights: Sequence[Tensor]
) -> Tensor:
    """What the holders' experts add to the results of this rank's tokens."""
    own, ids = holders.own, tokens.ids
    if holders.peers is None:
        if len(own) == experts.count:
            return _compute(experts, tokens, weights)
        valid = (ids >= 0) & (ids < experts.count)
        require(None, ids, valid, f"is not among the {experts.count} experts.", False)
        if experts.run_masked and own and not (ids.is_cpu or ids.is_meta):
            is_other = (ids < own.start) | (ids >= own.stop)
            ids = (ids - own.start).masked_fill(is_other, len(own))
            tokens = Tokens(tokens.x, ids, tokens.gates.masked_fill(is_other, 0))
            return _compute(experts, tokens, weights, masked=True)
    return _by_choice(experts, holders, tokens, weights)


class _Traffic(NamedTuple):
    """Each choice of an expert is a row. These are the rows of one rank."""

    order: Tensor  # the choices that it sends, by their place in `ids`, sorted by expert
    sends: list[int]
    receives: list[int]
    ids: Tensor  # for each row that arrives, which of the rank's own experts it is for


def _by_choice(
    experts: Experts, holders: Holders, tokens: Tokens, weights: Sequence[Tensor]
) -> Tensor:
    (x, ids, gates), peers = tokens, holders.peers
    traffic = (_even_traffic if ids.is_meta else _traffic)(experts.count, holders, ids)
    senders = traffic.order // max(ids.shape[1], 1)
    # On a GPU, only the gradient of indexing is summed in a fixed order.
    rows = x.index_select(0, senders) if x.is_cpu else x[senders]
    if peers:
        rows = peers.all_to_all(rows, traffic.sends, traffic.receives)
    arrived = Tokens(rows, traffic.ids[:, None].to(ids.dtype), gates.new_ones(len(rows), 1))
    rows = _compute(experts, arrived, weights)
    if peers:
        rows = peers.all_to_all(rows, traffic.receives, traffic.sends)
    # The gates stay behind, so the router gets its gradient where its tokens are.
    room = rows.new_empty if len(rows) == ids.numel() else rows.new_zeros
    rows = room(ids.numel(), *experts.row).index_copy_(0, traffic.order, rows)
    scales = gates.reshape(*ids.shape, *[1] * len(experts.row))
    return (rows.view(*ids.shape, *experts.row) * scales).sum(1).to(rows.dtype)


def _traffic(count: int, holders: Holders, ids: Tensor) -> _Traffic:
    (peers, spans), own = holders, len(holders.own)
    listed = [expert for span in spans for expert in span]
    # After the holders' experts comes a place for all others, and one for wrong numbers.
    places = [len(listed) + 1, *[len(listed)] * count, len(listed) + 1]
    for place, expert in enumerate(listed):
        places[expert + 1] = place
    keys = constant(places, ids.device)[ids.reshape(-1).long().clamp(-1, count) + 1]
    counts = keys.new_zeros(len(listed) + 2).scatter_add_(0, keys, torch.ones_like(keys))
    parts = counts[:-2].split([len(span) for span in spans])
    sent = arriving = torch.cat([piece for part in parts for piece in (part, counts[-1:])])
    if peers:
        arriving = peers.all_to_all(sent, [len(span) + 1 for span in spans], [own + 1] * len(spans))
    arriving = arriving.view(len(spans), own + 1)
    totals = torch.stack([part.sum() for part in parts])
    # The sizes of the messages must be known on the host, so this waits for a GPU.
    sends, receives, wrong = torch.stack(
        [totals, arriving[:, :-1].sum(1), arriving[:, -1]]
    ).tolist()
    if any(wrong):
        raise IndexRangeError(
            f"At {user_line()}, a token chooses an index that is not among the {count} experts."
        )
    numbers = torch.arange(own, device=ids.device).repeat(len(spans))
    numbers = numbers.repeat_interleave(arriving[:, :-1].reshape(-1), output_size=sum(receives))
    return _Traffic(keys.argsort(stable=True)[: sum(sends)], sends, receives, numbers)


def _even_traffic(count: int, holders: Holders, ids: Tensor) -> _Traffic:
    """A dry run takes all experts to be chosen equally often."""
    (peers, spans), own, total = holders, holders.own, ids.numel()

    def chosen(span: range) -> int:
        return -(-total * span.stop // count) + (-total * span.start // count)

    sends, receives = [*map(chosen, spans)], [chosen(own)] * len(spans)
    if peers:
        sizes = [len(span) + 1 for span in spans]
        counts = ids.new_empty(sum(sizes), dtype=torch.int64)
        peers.all_to_all(counts, sizes, [len(own) + 1] * len(spans))
    order = ids.new_empty(sum(sends), dtype=torch.int64)
    return _Traffic(order, sends, receives, ids.new_empty(sum(receives)))
