"""A batch of sharded sequences, flattened into rows, as before a loss.

No rank then has one block of the rows. So the flattening waits: operators that treat each row
alone run on the sequences instead, and only another use makes the ranks exchange rows.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.base import (
    Function,
    ParallelError,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
)
from ..._runtime.base.torch_private import shares_storage
from ..._runtime.dispatch import (
    RULES,
    LocalContext,
    Operand,
    Rule,
    RuleCall,
    Sample,
    declare,
    dispatch,
    example,
    is_sequence,
    op_info,
    resolve,
    run,
    sequence_rewrite,
    spellings,
)
from ..._runtime.redistribute import linear
from ..._runtime.state import Rank, current
from ..._runtime.tensor import (
    Pending,
    ShardedTensor,
    geometry,
    global_shape,
    held_layout,
    pending_of,
    placeholder,
    tag,
)
from ..._sharding import arrange
from ..._sharding.layout import Cut, Layout, chunk_bounds
from ..._sharding.signature import Dim, Signature, declaration, names, parse
from ..arguments import Rewritten
from ..pointwise.elementwise import broadcasting
from .shapes import write_reshaped


def fold(x: Tensor) -> Tensor:
    return torch.flatten(x, 0, 1)


def _fold_signature(x: Operand) -> Signature:
    factors = ["n", "l", *names(x.ndim - 2)]
    base = parse(declaration([factors], [factors]), [x.shape], custom="l")
    rows = Dim("n", x.shape[0] * x.shape[1], x.shape[1])
    return replace(base, outputs=((rows, *base.outputs[0][2:]),))


def _fold_layouts(request: RuleCall) -> arrange.Arrangement:
    layouts = request.usual_layouts()
    (out,), axes = layouts.outputs, layouts.inputs[0].cuts[1].axes
    return replace(layouts, outputs=(out.with_cut(0, out.cuts[0].refined(axes)),))


def _local_fold(ctx: LocalContext, x: Tensor) -> Tensor:
    peers = ctx.peers(ctx.axes(), "flattens a sharded sequence into rows")
    tokens, members, batch = ctx.layouts.inputs[0].cuts[1].bounds, range(peers.size), range(len(x))
    rows, own = chunk_bounds(len(x) * tokens[-1], peers.size), peers.index

    def count(sender: int, receiver: int, sequence: int) -> int:
        low, high = (sequence * tokens[-1] + tokens[i] for i in (sender, sender + 1))
        return max(0, min(high, rows[receiver + 1]) - max(low, rows[receiver]))

    sends = [sum(count(own, peer, i) for i in batch) for peer in members]
    receives = [sum(count(peer, own, i) for i in batch) for peer in members]
    arrived = peers.all_to_all(fold(x), sends, receives)
    if len(x) < 2:
        return arrived
    pieces = arrived.split([count(peer, own, i) for peer, i in product(members, batch)])
    return torch.cat([piece for i in batch for piece in pieces[i :: len(x)]])


declare(
    [fold],
    Rule(
        _fold_signature,
        [example(fold, Sample("a b c"))],
        _local_fold,
        arrange=_fold_layouts,
        flops=lambda *_: 0,
        write_back=write_reshaped,
    ),
)


class _Folded(Pending):
    """The rows of `source`. It is read only when they are, so this is a view of it."""

    def __init__(self, source: Tensor) -> None:
        self.source, self.tracked = source, torch.is_grad_enabled()
        self.is_bypassed = False
        held = held_layout(current(), source)
        (batch, tokens, *rest), length = held.cuts, held.shape[1]
        rows = Cut(batch.axes, tuple(bound * length for bound in batch.bounds))
        self.layout = Layout(held.world, [rows.refined(tokens.axes), *rest])

    def resolve(self, rank: Rank, tensor: ShardedTensor, wanted: Layout | None) -> Tensor:
        rows = self.result
        if rows is None:
            with torch.set_grad_enabled(self.tracked):
                rows = self.result = run(rank, fold, self.source)
            self.layout = held_layout(rank, rows)
        return resolve(rank, rows)

    def require_gradient(self) -> None:
        if self.is_bypassed:
            raise _no_gradient()


def _no_gradient(*_: Tensor) -> ParallelError:
    return ParallelError(
        f"The gradient asked for at {user_line()} is of a sharded sequence that was flattened into "
        "rows, and used in its place. Call retain_grad() or register_hook() on the rows before "
        "their first use."
    )


def _refuse(grad: Tensor) -> Tensor:
    raise _no_gradient()


def _folded(source: Tensor) -> Tensor:
    with no_dispatch():
        source = resolve(current(), source)
        batch, length, *rest = global_shape(source)
        shape = batch * length, *rest
        rows = tag(linear(source, lambda x: placeholder(shape, x.dtype, x.device), _refuse), None)
    rows._pending = _Folded(source)
    return rows


def _waiting(rows: object) -> _Folded | None:
    pending = pending_of(rows)
    return pending if isinstance(pending, _Folded) and pending.result is None else None


def _source(rows: Tensor) -> Tensor:
    folded = _waiting(rows)
    assert folded
    folded.is_bypassed |= torch.is_grad_enabled()
    return folded.source if folded.tracked else folded.source.detach()


def _rows_of(result: Tensor) -> Tensor:
    """The usual form of a result that has been computed on the sequences."""
    return result.flatten(0, 1)


@sequence_rewrite(*spellings("reshape view flatten unflatten"))
def _reshape(func: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Rewritten:
    folded, given = _waiting(x), (*args, *kwargs.values())
    if not (folded or (is_sequence(x, 1) and len(x) > 1)):
        return NotImplemented
    if tensors_in(given) or any(isinstance(value, torch.dtype) for value in given):
        return NotImplemented
    with no_dispatch():
        before, lead = geometry.sketch(x), global_shape(folded.source if folded else x)[:2]
        try:
            after = func(before, *args, **kwargs)
        except (RuntimeError, IndexError):
            return NotImplemented
        shape, is_view = tuple(after.shape), shares_storage(after, before)
        is_plain = after.is_contiguous()
    if folded and shape[:2] == lead:
        return _source(x).view(shape)
    if shape[:1] != (lead[0] * lead[1],) or lead[1] == 1:
        return NotImplemented
    x = _source(x) if folded else x if is_view else x.contiguous()
    source = x.view(*lead, *shape[1:])
    # Ids and masks are small, and a dry run must be able to compute them.
    return _folded(source) if is_plain and x.is_floating_point() else dispatch(fold, (source,))


def _on_sequences(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    """For a call whose other tensors have no dimension for the rows."""
    args, kwargs = map_tensors(lambda t: _source(t) if _waiting(t) else t, (args, kwargs))
    return _rows_of(dispatch(func, args, kwargs))


_POINTWISE = [func for func, rule in RULES.items() if rule.signature is broadcasting]


@sequence_rewrite(*_POINTWISE, *spellings("to float half bfloat16 dropout"))
def _pointwise(func: Function, /, *args: Any, **kwargs: Any) -> Rewritten:
    tensors = tensors_in((args, kwargs))
    waiting = [folded.source for folded in map(_waiting, tensors) if folded]
    if not waiting or kwargs.get("inplace") or "out" in kwargs:
        return NotImplemented
    if (info := op_info(func)).is_inplace or info.writes:
        return NotImplemented
    if len({(source.ndim, source.shape[:2]) for source in waiting}) > 1:
        return NotImplemented
    if any(t.ndim >= waiting[0].ndim - 1 for t in tensors if not _waiting(t)):
        return NotImplemented
    return _on_sequences(func, *args, **kwargs)


def _is_matrix_of_rows(x: Tensor) -> bool:
    return bool(_waiting(x)) and x.ndim == 2


@sequence_rewrite(F.linear, F.layer_norm, F.rms_norm)
def _layer(func: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Rewritten:
    is_by_row = bool(args) and (func is F.linear or len(args[0]) == 1)
    if not (is_by_row and _is_matrix_of_rows(x)) or any(map(_waiting, tensors_in((args, kwargs)))):
        return NotImplemented
    if any(bias.ndim > 1 for bias in tensors_in((args[1:], kwargs))):
        return NotImplemented
    return _on_sequences(func, x, *args, **kwargs)


@sequence_rewrite(*spellings("matmul mm __matmul__"))
def _product(_: Function, x: Tensor, weight: Tensor, /) -> Rewritten:
    if not _is_matrix_of_rows(x) or _waiting(weight) or weight.ndim != 2:
        return NotImplemented
    return _on_sequences(torch.matmul, x, weight)


@sequence_rewrite(*spellings("addmm"))
def _biased_product(func: Function, bias: Tensor, x: Tensor, weight: Tensor, /) -> Rewritten:
    if bias.ndim > 1 or (out := _product(func, x, weight)) is NotImplemented:
        return NotImplemented
    return out + bias.to(out.dtype)


@sequence_rewrite(F.cross_entropy)
def _loss(loss: Callable[..., Tensor], input: Tensor, target: Tensor, **options: Any) -> Rewritten:
    if not _is_matrix_of_rows(input) or target.shape != input.shape[:1]:
        return NotImplemented
    source = _source(input)
    losses = loss(source.transpose(1, 2), target.reshape(source.shape[:2]), **options)
    return _rows_of(losses) if losses.ndim else losses
