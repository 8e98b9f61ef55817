"""A whole layer of experts as one operator, in which tokens and experts may share an axis.

Along such an axis the tokens travel. Along one that shards only the experts, the ranks have the
same tokens, and each leaves a partial sum. How many tokens an expert gets never enters a layout.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from ..._runtime.dispatch import LocalContext, Operand, Rule, RuleCall, Sample, declare, example
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Cut, compatible, independent, members, split_off
from ..._sharding.signature import Dim, Dims, Signature, layout_of
from .exchange import WHY, Experts, Holders, Tokens, term_of

TOKENS, EXPERTS = "token", "expert"
_REPLICA = "replica"  # in `custom`: the ranks along the experts' axes must share their tokens


def routed(experts: Experts, x: Tensor, ids: Tensor, gates: Tensor, *weights: Tensor) -> Tensor:
    return experts.run(Tokens(x, ids, gates), weights)


def _dims(factor: str | None, shape: Sequence[int]) -> Dims:
    return tuple(Dim(None if i else factor, size) for i, size in enumerate(shape))


def _signature(experts: Experts, x: Operand, *others: Operand) -> Signature:
    factors = [TOKENS] * 3 + [EXPERTS if is_stacked else None for is_stacked in experts.stacked]
    inputs = tuple(_dims(factor, t.shape) for factor, t in zip(factors, (x, *others)))
    sizes = {TOKENS: x.shape[0], EXPERTS: inputs[factors.index(EXPERTS)][0].size}
    custom = frozenset([EXPERTS, *[_REPLICA] * bool(experts.elsewhere)])
    return Signature(inputs, (_dims(TOKENS, (x.shape[0], *experts.row)),), sizes, custom)


def _held_cut(call: RuleCall, factor: str) -> Cut:
    pairs = zip(call.signature.inputs, call.held)
    cuts = [layout.cuts[0] for dims, layout in pairs if dims and dims[0].factor == factor]
    return next((cut for cut in cuts if cut.axes), cuts[0])


def _arrange(call: RuleCall) -> Arrangement:
    """Both the tokens and the experts stay as they are held."""
    signature, world = call.signature, call.world
    if call.counts:
        cuts = arrange.by_strategy(signature, call.counts, world).cuts
        tokens, experts = (cuts.get(f) or Cut.even(size) for f, size in signature.sizes.items())
    else:
        tokens, experts = _held_cut(call, TOKENS), _held_cut(call, EXPERTS)
    is_replica = _REPLICA in signature.custom
    if not compatible(tokens.axes + experts.axes):
        tokens = Cut.even(tokens.bounds[-1], () if is_replica else experts.axes)
    elif is_replica and not independent(tokens.axes + experts.axes):
        tokens = Cut.even(tokens.bounds[-1], split_off(tokens.axes, experts.axes))
    cuts = {factor: cut for factor, cut in ((TOKENS, tokens), (EXPERTS, experts)) if cut.axes}
    shared, copies = split_off(experts.axes, tokens.axes), split_off(tokens.axes, experts.axes)
    sums = {TOKENS: shared, EXPERTS: copies, None: shared + tokens.axes}
    inputs = tuple(layout_of(dims, cuts, world) for dims in signature.inputs)
    factors = (dims[0].factor if dims else None for dims in signature.inputs)
    gradients = tuple(layout.with_partial(sums[f]) for layout, f in zip(inputs, factors))
    output = layout_of(signature.outputs[0], cuts, world, shared)
    return Arrangement(cuts, inputs, gradients, (output,), inputs)


def spans_of(cut: Cut, ranks: Sequence[int]) -> list[range]:
    return [range(cut.bounds[-1])[cut.span(rank)] for rank in ranks]


def _holders(ctx: LocalContext, count: int) -> Holders:
    cut = ctx.layouts.cuts.get(EXPERTS) or Cut.even(count)
    axes = split_off(cut.axes, split_off(cut.axes, ctx.axes([TOKENS])))
    return Holders(
        ctx.peers(axes, WHY) if axes else None, spans_of(cut, members(axes, ctx.rank.index))
    )


def _local(
    ctx: LocalContext, experts: Experts, x: Tensor, ids: Tensor, gates: Tensor, *weights: Tensor
) -> Tensor:
    holders = experts.elsewhere() if experts.elsewhere else _holders(ctx, experts.count)
    return term_of(experts, holders, Tokens(x, ids, gates), weights)


def _flops(out: Tensor, experts: Experts, *tensors: Tensor) -> int:
    pairs = zip(tensors[3:], experts.stacked)
    return 2 * experts.rows * sum(prod(weight.shape[is_stacked:]) for weight, is_stacked in pairs)


def _small_experts(tokens: Tokens, weights: Sequence[Tensor]) -> Tensor:
    each = torch.einsum("ti,tkio->tko", tokens.x, weights[0][tokens.ids]).tanh() + weights[1]
    return (each * tokens.gates[..., None]).sum(1)


_SAMPLES = Sample("t i"), Sample("t 2", "index 5"), Sample("t 2"), Sample("5 i 3"), Sample("3")
declare(
    [routed],
    Rule(
        _signature,
        [example(routed, Experts(_small_experts, 5, (True, False), (3,)), *_SAMPLES)],
        _local,
        always_local=True,
        arrange=_arrange,
        strides="contiguous",
        flops=_flops,
    ),
)
