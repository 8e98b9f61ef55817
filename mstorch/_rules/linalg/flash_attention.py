"""Attention with MindSpore's orders of dimensions and its masks. All inputs follow the queries."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.base import ShapeError, accumulator, listing, user_line
from ..._runtime.dispatch import LocalContext, Operand, Rule, RuleCall, Sample, declare, example
from ..._runtime.tensor.rng import fill_mask, new_token
from ..._sharding import arrange
from ..._sharding.layout import Axes, Axis, Cut, Layout, count_of, merged, unordered
from ..._sharding.signature import Dim, Dims, Mismatch, Signature
from .attention import attention
from .blocked_attention import masked_softmax

STATISTICS = 8  # Ascend repeats each row's maximum and sum this often.


@dataclass(frozen=True)
class FlashForm:
    """What is constant in a call.

    `order` names the dimensions: Batch, Sequence, Number of heads and Depth; H is N and D merged,
    and T is sequences laid end to end. A query sees the keys from `before` places before its own
    to `after` places after it. Places count from the sequences' ends if `from_end`.
    """

    order: str
    heads: int
    scale: float = 1.0
    keep: float = 1.0
    before: int | None = None
    after: int | None = None
    from_end: bool = False


class Extras(NamedTuple):
    shift: Any = None  # added to the products before they are scaled
    kept: Any = None  # dropout's bits
    hidden: Any = None  # nonzero where a query may not see a key
    prefix: Any = None  # for each row of the batch, how many keys all its queries see
    query_ends: Any = None
    key_ends: Any = None


class HeadSizes(NamedTuple):
    batch: int
    heads: int
    length: int
    depth: int


def sizes_of(shape: tuple[int, ...], form: FlashForm, depth: int = 0, heads: int = 0) -> HeadSizes:
    """A tensor's sizes. A merged dimension is taken apart by the `heads` or the `depth`."""
    if len(shape) != len(form.order):
        raise Mismatch(f"The layout {form.order} has {len(form.order)} dimensions.")
    at = dict(zip(form.order.replace("T", "S"), shape))
    if "H" in at:
        at["N"], at["D"] = heads or at["H"] // max(depth, 1), depth or at["H"] // max(heads, 1)
        if at["N"] * at["D"] != at["H"]:
            raise Mismatch(f"A width of {at['H']} does not hold whole heads.")
    return HeadSizes(at.get("B", 1), at["N"], at["S"], at["D"])


def _all_sizes(
    shapes: list[tuple[int, ...]], form: FlashForm
) -> tuple[HeadSizes, HeadSizes, HeadSizes]:
    """Those of the queries, the keys and the values."""
    q = sizes_of(shapes[0], form, heads=form.heads)
    k = sizes_of(shapes[1], form, depth=q.depth)
    v = sizes_of(shapes[2], form, heads=k.heads)
    if q.heads != form.heads or not k.heads or q.heads % k.heads:
        raise Mismatch(
            f"head_num is {form.heads}: the queries need that many heads, not {q.heads}, and the "
            f"keys a divisor of it, not {k.heads}."
        )
    if (q.batch, q.depth) != (k.batch, k.depth) or k[:3] != v[:3]:
        raise Mismatch("The keys must fit the queries in batch and depth, and the values the keys.")
    return q, k, v


@dataclass(frozen=True)
class _Led(Signature):
    """A strategy describes only the queries. `follow` has the factors that all inputs take on."""

    follow: tuple[Dims, ...] = ()
    key_heads: int = 1


def _dims(order: str, sizes: HeadSizes, heads: str, length: str | None) -> Dims:
    named = {
        "B": Dim("b", sizes.batch),
        "S": Dim(length, sizes.length),
        "T": Dim(length, sizes.length),
        "N": Dim(heads, sizes.heads),
        "D": Dim(None, sizes.depth),
        "H": Dim(heads, sizes.heads * sizes.depth, sizes.depth),
    }
    return tuple(named[letter] for letter in order)


def _of_scores(name: str, operand: Operand, q: HeadSizes, width: int) -> Dims:
    """The dimensions of a tensor that has an element for each query and key, or broadcasts."""
    full = Dim("b", q.batch), Dim("h", q.heads), Dim("l", q.length), Dim(None, width)
    dims = {4: full, 3: (full[0], *full[2:]), 2: full[2:]}.get(operand.ndim, ())
    if not dims or any(n not in (1, dim.size) for n, dim in zip(operand.shape, dims)):
        raise Mismatch(f"{name} must broadcast to {(*q[:3], width)}.")
    return tuple(dim if n == dim.size else Dim(None, 1) for n, dim in zip(operand.shape, dims))


def _signature(query: Operand, key: Operand, value: Operand, form: FlashForm, *rest: Any) -> _Led:
    q, k, v = _all_sizes([query.shape, key.shape, value.shape], form)
    extras, order = Extras(*rest), form.order
    follow = [_dims(order, q, "h", "l"), _dims(order, k, "g", None), _dims(order, v, "g", None)]
    widths = {"real_shift": k.length, "drop_mask": -(-k.length // 8), "attn_mask": k.length}
    follow += [_of_scores(name, t, q, n) for (name, n), t in zip(widths.items(), extras) if t]
    if extras.prefix and extras.prefix.shape != (q.batch,):
        raise Mismatch(f"prefix needs a length for each of the {q.batch} rows.")
    if extras.query_ends and {extras.query_ends.shape} != {extras.key_ends.shape[:1]}:
        raise Mismatch("actual_seq_qlen and actual_seq_kvlen must be vectors of one length.")
    follow += [(Dim("b", q.batch),)] * bool(extras.prefix)
    follow += [(Dim(None, t.shape[0]),) for t in extras[4:] if t]
    others = (tuple(Dim(None, dim.size) for dim in dims) for dims in follow[1:])
    result = _dims(order, q._replace(depth=v.depth), "h", "l")
    lengths = dict(zip("bhl", q))
    factors = {dim.factor: lengths[dim.factor] for dim in follow[0] if dim.factor}
    return _Led((follow[0], *others), (result,), factors, follow=tuple(follow), key_heads=k.heads)


def _statistics_order(order: str) -> str:
    return "TND" if "T" in order else "BNSD"


def _statistics_signature(query: Operand, key: Operand, form: FlashForm, *rest: Any) -> _Led:
    led = _signature(query, key, key, form, *rest)
    q = sizes_of(query.shape, form, heads=form.heads)._replace(depth=STATISTICS)
    result = _dims(_statistics_order(form.order), q, "h", "l")
    inputs, follow = ((*both[:2], *both[3:]) for both in (led.inputs, led.follow))
    return replace(led, inputs=inputs, outputs=(result, result), follow=follow)


def _outer(axes: Axes, count: int) -> Axes:
    """The outermost part of nested axes, of a size that divides `count`."""
    taken = []
    for stride, size in axes:
        part = gcd(size, count)
        taken.append(Axis(stride * size // part, part))
        if part < size:
            break
        count //= part
    return merged(taken)


def _arrange(call: RuleCall) -> arrange.Arrangement:
    """Each rank gets all the keys of its rows, and the fewest key heads that cover its own."""
    led, world = call.signature, call.world
    assert isinstance(led, _Led)
    if call.counts is None:
        cuts = arrange.by_inputs(replace(led, inputs=led.inputs[:1]), call.held[:1]).cuts
    else:
        cuts = arrange.by_strategy(led, call.counts, world).cuts
    shared, heads = dict(cuts), cuts.get("h")
    if heads and led.sizes["h"] % count_of(heads.axes) == 0:
        is_even = heads == Cut.even(led.sizes["h"], heads.axes)
        shared["g"] = Cut.even(led.key_heads, _outer(heads.axes, led.key_heads) if is_even else ())
    inputs = tuple(Layout(world, (dim.cut(shared) for dim in dims)) for dims in led.follow)

    def lacking(dims: Dims) -> Axes:
        found = led.lacking(dims, cuts, skip="h" if any(d.factor == "g" for d in dims) else "")
        if heads and any(dim.factor == "g" for dim in dims):
            found += _inner(heads.axes, count_of(shared["g"].axes) if "g" in shared else 1)
        return unordered(found)

    gradients = tuple(t.with_partial(lacking(dims)) for t, dims in zip(inputs, led.follow))
    outputs = arrange.arrange(led, cuts, world).outputs
    return arrange.Arrangement(cuts, inputs, gradients, outputs, inputs)


def _inner(axes: Axes, outer: int) -> Axes:
    """What is left of nested axes without their outermost `outer` positions."""
    left = []
    for stride, size in axes:
        part = gcd(size, outer)
        left.append(Axis(stride, size // part))
        outer //= part
    return merged(left)


def _by_head(x: Tensor, order: str, depth: int) -> Tensor:
    """A view with the dimensions BNSD."""
    if "H" in order:
        x, order = x.unflatten(-1, (x.shape[-1] // depth, depth)), order.replace("H", "ND")
    if "T" in order:
        x, order = x[None], order.replace("T", "BS")
    return x.permute([order.index(letter) for letter in "BNSD"])


def _in_order(x: Tensor, order: str) -> Tensor:
    apart = order.replace("H", "ND").replace("T", "BS")
    x = x.permute(["BNSD".index(letter) for letter in apart])
    x = x.flatten(-2) if "H" in order else x
    return (x[0] if "T" in order else x).contiguous()


class _QueryBlock:
    """Where a rank's queries lie among all, and which keys they see."""

    def __init__(self, ctx: LocalContext | None, tensors: list[Tensor], form: FlashForm) -> None:
        shapes = [t.shape for t in ctx.layouts.inputs[:2]] if ctx else [t.shape for t in tensors]
        self.form, self.device = form, tensors[0].device
        self.q, self.k, _ = _all_sizes([*shapes[:2], shapes[1]], form)
        cuts, index = (ctx.layouts.cuts, ctx.rank.index) if ctx else ({}, 0)
        self.box = tuple(cuts.get(f, Cut.even(n)).span(index) for f, n in zip("bhl", self.q))
        width = self.q.depth if "H" in form.order else 1
        dim = form.order.replace("H", "N").index("N")
        self.first_key_head = ctx.box(1)[dim].start // width if ctx else 0

    def for_heads(self, x: Tensor, always: bool) -> Tensor:
        """Keys or values with a head for each query head, unless torch can pair them itself."""
        own, group = self.box[1], self.q.heads // self.k.heads
        wanted = [head // group - self.first_key_head for head in range(own.start, own.stop)]
        repeats = len(wanted) // max(x.shape[1], 1)
        regular = [head for head in range(x.shape[1]) for _ in range(repeats)]
        if wanted and wanted == regular and (repeats == 1 or not always):
            return x
        heads = torch.arange(own.start, own.stop, device=x.device) // group - self.first_key_head
        return x.index_select(1, heads)

    def is_causal(self, extras: Extras) -> bool:
        """Whether the mask is torch's own triangle."""
        form, is_bare = self.form, all(t is None for t in extras)
        is_aligned = not form.from_end or self.q.length == self.k.length
        is_open = form.before is None or form.before >= self.q.length
        return is_bare and is_aligned and is_open and form.after == self.box[2].start == 0

    def hidden(self, extras: Extras) -> Tensor | None:
        form, rows = self.form, self.box[2]
        own = torch.arange(rows.start, rows.stop, device=self.device)[:, None]
        keys = torch.arange(self.k.length, device=self.device)
        lead: Any = self.k.length - self.q.length if form.from_end else 0
        masks = [] if extras.hidden is None else [_four_dims(extras.hidden) != 0]
        if extras.query_ends is not None:
            ends = [torch.nn.functional.pad(t.long(), (1, 0)) for t in extras[4:]]
            mine, theirs = (_sequence_of(*pair) for pair in zip((own, keys), ends))
            edge = (mine + form.from_end).clamp(max=len(ends[0]) - 1)
            lead = ends[1][edge] - ends[0][edge]
            masks.append(mine != theirs)
        if form.before is not None:
            masks.append(keys < own + lead - form.before)
        if form.after is not None:
            later = keys > own + lead + form.after
            is_open = extras.prefix is None
            masks.append(later if is_open else later & (keys >= extras.prefix[:, None, None, None]))
        return torch.stack(torch.broadcast_tensors(*masks)).any(0) if masks else None

    def mask(self, extras: Extras, dtype: torch.dtype) -> Tensor | None:
        """As torch takes it: True where a key is seen, or what to add to the scaled products."""
        hidden = self.hidden(extras)
        if extras.shift is None:
            return None if hidden is None else ~hidden
        shift = (_four_dims(extras.shift) * self.form.scale).to(dtype)
        return shift if hidden is None else torch.where(hidden, -torch.inf, shift)

    def dropped(self, weights: Tensor, kept: Tensor | None) -> Tensor:
        keep, length = self.form.keep, self.k.length
        if kept is None:
            box, shape = (*self.box, slice(0, length)), (*self.q[:3], length)
            blank = weights.new_empty(weights.shape)
            return weights * fill_mask(blank, box, shape, new_token(), keep, 1 / keep)
        places = torch.arange(8, dtype=kept.dtype, device=kept.device)
        bits = (_four_dims(kept)[..., None] >> places & 1).flatten(-2)[..., :length]
        return weights * bits / keep


def _sequence_of(positions: Tensor, ends: Tensor) -> Tensor:
    return torch.searchsorted(ends[1:], positions.contiguous(), right=True)


def _four_dims(x: Tensor) -> Tensor:
    return x[:, None] if x.ndim == 3 else x


def _attend(
    ctx: LocalContext | None, query: Tensor, key: Tensor, value: Tensor, form: FlashForm, *rest: Any
) -> Tensor:
    block, extras, drops = _QueryBlock(ctx, [query, key], form), Extras(*rest), form.keep < 1
    of_values = ctx.layouts.inputs[2].shape if ctx else value.shape
    depths = block.q.depth, block.q.depth, sizes_of(of_values, form, heads=block.k.heads).depth
    q, k, v = (_by_head(t, form.order, n) for t, n in zip((query, key, value), depths))
    causal = not drops and block.is_causal(extras)
    mask = None if causal else block.mask(extras, q.dtype)
    # No fused kernel of CUDA's takes both a mask and fewer key heads.
    k, v = (block.for_heads(t, drops or mask is not None) for t in (k, v))
    if drops:
        wide = accumulator(q.dtype)
        weights = masked_softmax(q.to(wide) @ k.to(wide).mT * form.scale, mask)
        out = block.dropped(weights, extras.kept).to(v.dtype) @ v
    else:
        out = attention(q, k, v, mask, causal, form.scale, k.shape[1] != q.shape[1])
    return _in_order(out, form.order)


def _statistics(
    ctx: LocalContext | None, query: Tensor, key: Tensor, form: FlashForm, *rest: Any
) -> tuple[Tensor, Tensor]:
    block, wide = _QueryBlock(ctx, [query, key], form), accumulator(query.dtype)
    with torch.no_grad():
        q, k = (_by_head(t, form.order, block.q.depth).to(wide) for t in (query, key))
        scores = q @ block.for_heads(k, True).mT * form.scale
        if (mask := block.mask(Extras(*rest), wide)) is not None:
            scores = scores + (torch.where(mask, 0, -torch.inf) if mask.dtype != wide else mask)
        top = scores.amax(-1, True).clamp(min=torch.finfo(wide).min)
        both = top, (scores - top).exp().sum(-1, True)
        order = _statistics_order(form.order)
        first, second = (_in_order(t.expand(-1, -1, -1, STATISTICS), order) for t in both)
    return first, second


def _check_alone(form: FlashForm, *tensors: Any) -> None:
    """A call on one device has no signature to check its shapes."""
    operands = [None if t is None else Operand(tuple(t.shape)) for t in tensors]
    query, key, value = filter(None, operands[:3])
    try:
        _signature(query, key, value, form, *operands[3:])
    except Mismatch as problem:
        shapes = listing(t.shape for t in operands if t)
        raise ShapeError(f"Attention at {user_line()} cannot take {shapes}.\n{problem}") from None


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, form: FlashForm, *rest: Any
) -> Tensor:
    """`rest` are the `Extras`."""
    _check_alone(form, query, key, value, *rest)
    return _attend(None, query, key, value, form, *rest)


def softmax_statistics(
    query: Tensor, key: Tensor, form: FlashForm, *rest: Any
) -> tuple[Tensor, Tensor]:
    """Each query's largest score, and its sum of `exp(score - largest)`."""
    return _statistics(None, query, key, form, *rest)


def _flops(out: Tensor, query: Tensor, key: Tensor, value: Tensor, form: FlashForm, *_: Any) -> int:
    return 2 * (query.numel() + out.numel()) * key.shape[form.order.replace("T", "S").index("S")]


_WIDE, _NARROW, _BITS = Sample("b l 24"), Sample("b 5 4"), Sample("b 12 l 1", "index 256")
_BY_HEAD, _MASK = Sample("b 4 l 3"), Sample("b 1 l l", "bool")

declare(
    [flash_attention],
    Rule(
        _signature,
        [
            example(flash_attention, *[_BY_HEAD] * 3, FlashForm("BNSD", 4, 0.5), None, None, _MASK),
            example(flash_attention, *[_BY_HEAD] * 3, FlashForm("BNSD", 4, after=0)),
            example(
                flash_attention,
                _WIDE,
                _NARROW,
                _NARROW,
                FlashForm("BSH", 12, 1.0, 0.8),
                None,
                _BITS,
            ),
            example(
                flash_attention,
                *(Sample("l b 12"), Sample("5 b 6"), Sample("5 b 3")),
                FlashForm("SBH", 6, 0.7, 0.9, 2, 1, True),
                Sample("1 6 l 5"),
            ),
        ],
        _attend,
        always_local=True,
        arrange=_arrange,
        strides="contiguous",
        flops=_flops,
    ),
)
declare(
    [softmax_statistics],
    Rule(
        _statistics_signature,
        [example(softmax_statistics, _WIDE, _NARROW, FlashForm("BSH", 12, 0.5, after=0))],
        _statistics,
        always_local=True,
        arrange=_arrange,
        strides="contiguous",
    ),
)
