"""Operators on a stack of experts' matrices, each of which is used where it lies."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from ..._runtime.base import no_dispatch
from ..._runtime.base.torch_private import grouped_mm
from ..._runtime.data_parallel import original_of
from ..._runtime.dispatch import (
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    rewrite,
)
from ..._runtime.state import current
from ..._runtime.tensor import layout_of
from ..._sharding import arrange
from ..._sharding.arrange import Arrangement
from ..._sharding.layout import Cut, independent
from ..._sharding.signature import Signature, declaration, names, parse
from ..shape.slices import write_along

_KERNEL_TYPES = torch.float32, torch.bfloat16, torch.float16


def _is_aligned(x: Tensor) -> bool:
    """torch's kernel needs rows of whole 16 bytes, in both passes. A shard may not have them."""
    return all(n and n * x.itemsize % 16 == 0 for n in x.shape[1:][-2:])


def grouped_product(x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its matrix. The rows after the last run mean nothing."""
    if x.is_meta or not (len(stack) and len(x)):
        return x @ stack[:1].sum(0)
    if grouped_mm and x.dtype in _KERNEL_TYPES and _is_aligned(stack):
        is_dense = stack.is_contiguous() or stack.mT.is_contiguous()
        return grouped_mm(x.contiguous(), stack if is_dense else stack.contiguous(), ends)
    edges = [0, *ends.tolist()]
    runs = [x[start:stop] @ matrix for (start, stop), matrix in zip(pairwise(edges), stack)]
    return torch.cat([*runs, x.new_zeros(len(x) - edges[-1], stack.shape[2])])


def _product_signature(x: Operand, stack: Operand, ends: Operand) -> Signature:
    shapes = [x.shape, stack.shape, ends.shape]
    return parse("m k, e k n, all -> m n", shapes, replicated="all")


def _product_layouts(call: RuleCall) -> Arrangement:
    """The matrices stay, however many rows must come to them."""
    if call.counts:
        return arrange.by_strategy(call.signature, call.counts, call.world)
    rows, stack = call.held[0].cuts[0], call.held[1]
    cuts = {factor: cut for factor, cut in zip("ekn", stack.cuts) if cut.axes}
    if rows.axes and independent(rows.axes + stack.axes):
        cuts["m"] = rows
    return arrange.arrange(call.signature, cuts, call.world)


def _local_product(ctx: LocalContext, x: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """The rank's own runs are rolled to the front, so that no size has to reach the host."""
    if x.is_meta or not (len(x) and len(stack)) or {"m", "e"}.isdisjoint(ctx.layouts.cuts):
        return grouped_product(x, stack, ends)
    first, own = ctx.box(0)[0].start, ctx.box(1)[0]
    edges = (torch.cat([ends.new_zeros(1), ends]) - first).clamp(0, len(x))
    start, places = edges[own.start], torch.arange(len(x), device=x.device)
    ends = edges[own.start + 1 : own.stop + 1] - start
    is_other = (places >= ends[-1])[:, None]  # The kernel leaves those rows unset, in both passes.
    rows = x.index_select(0, (places + start) % len(x)).masked_fill(is_other, 0)
    out = grouped_product(rows, stack, ends).masked_fill(is_other, 0)
    return out.index_select(0, (places - start) % len(x))


@rewrite(*filter(None, [grouped_mm]))
def _grouped_mm(
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> object:
    if bias is not None or out_dtype not in (None, input.dtype) or mat2.dtype != input.dtype:
        return NotImplemented
    if offs is None:
        return torch.bmm(input, mat2) if input.ndim == mat2.ndim == 3 else NotImplemented
    if (input.ndim, mat2.ndim) != (2, 3) or offs.shape != mat2.shape[:1]:
        return NotImplemented
    return dispatch(grouped_product, (input, mat2, offs), name="grouped_mm")


def is_sharded_stack(x: Tensor) -> bool:
    """Whether a running model has a weight here whose matrices lie on different ranks."""
    if not (current().step and (layout := layout_of(x)) and len(layout.cuts) > 2):
        return False
    with no_dispatch():
        is_weight = getattr(x, "_is_param", False) or original_of(x) is not None
    return is_weight and bool((layout.in_use or layout).cuts[0].axes)


def one_of(stack: Tensor, index: int) -> Tensor:
    """`stack[index]`. The rank that has it keeps all of it, and the others' shards are empty."""
    return stack[index]


@dataclass(frozen=True)
class _OneOf(Signature):
    index: int = 0


def _one_signature(stack: Operand, index: int) -> Signature:
    dims = names(stack.ndim)
    return _OneOf(
        **vars(parse(declaration([dims], [dims[1:]]), [stack.shape], custom="d0")), index=index
    )


def kept_by(cut: Cut, index: int, length: int) -> Cut:
    """All of a dimension on the ranks whose block of `cut` has `index`, and none elsewhere."""
    return Cut(cut.axes, tuple(length * (bound > index) for bound in cut.bounds))


def _one_layouts(call: RuleCall) -> Arrangement:
    signature = call.signature
    assert isinstance(signature, _OneOf)
    if call.counts:
        cuts = dict(arrange.by_strategy(signature, call.counts, call.world).cuts)
    else:
        cuts = {f: cut for f, cut in zip(signature.sizes, call.held[0].cuts) if cut.axes}
    if "d0" not in cuts:
        return arrange.arrange(signature, cuts, call.world)
    dims = signature.outputs[0]
    free = max((d for d, dim in enumerate(dims) if dim.factor not in cuts), default=0)
    cuts.pop(dims[free].factor or "", None)
    layouts = arrange.arrange(signature, cuts, call.world)
    kept = kept_by(cuts["d0"], signature.index, dims[free].size)
    return replace(layouts, outputs=(layouts.outputs[0].with_cut(free, kept),))


def _local_one(ctx: LocalContext, stack: Tensor, index: int) -> Tensor:
    own = ctx.box()[0]
    if own.start <= index < own.stop:
        return stack[index - own.start]
    return stack[:0].view(ctx.output_shape())


_ENDS = torch.tensor([2, 2, 3, 7, 9], dtype=torch.int32, device="cpu")
declare(
    [grouped_product],
    Rule(
        _product_signature,
        [example(grouped_product, Sample("9 k"), Sample("5 k n"), _ENDS)],
        _local_product,
        always_local=True,
        arrange=_product_layouts,
        strides="contiguous",
        flops=lambda out, x, *_: 2 * out.numel() * x.shape[1],
    ),
)
declare(
    [one_of],
    Rule(
        _one_signature,
        [example(one_of, Sample("5 a b"), 3)],
        _local_one,
        arrange=_one_layouts,
        write_back=lambda value, _, stack, index: write_along(value, stack, 0, index),
        view=True,
    ),
)
