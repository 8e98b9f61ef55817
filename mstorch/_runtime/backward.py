"""Running autograd on shards, with dispatch left on for hooks and recomputation."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Layout
from . import agreement
from .boundary import scope
from .buckets import Store
from .dtensor import adopt
from .errors import ShapeError, user_line
from .linear import charge
from .mirror import Carry, Mirror
from .moves import move_between
from .options import as_in_forward
from .pending import Partial, finished, settle
from .placement import is_unplaced, stand_ins_of
from .rank import Call, Rank, current
from .rows import Rows
from .rule import rewrite
from .shard import alias, held_layout, layout_of, raw_grad, tag, whole_shape
from .torch_private import no_dispatch, run_engine

# By the id of a tensor: that tensor, and the terms of its gradient.
Terms = dict[int, tuple[Any, list[Tensor | Rows]]]


def shard_like(rank: Rank, value: Any, layout: Layout, what: str) -> Tensor:
    """This rank's part of a whole value, in the given layout."""
    value = finished(rank, adopt(rank, value))
    if whole_shape(value) != layout.shape:
        raise ShapeError(
            f"{what} at {user_line()} has shape {whole_shape(value)}, not {layout.shape}."
        )
    held = held_layout(rank, value)
    if held is layout:
        return value
    return move_between(rank, held, layout)(value)


def _root(rank: Rank, output: Any, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """An output and its gradient, as shards."""
    nested = rank.call and rank.call.backward
    if nested and seed is not None and not layout_of(seed) and seed.shape == output.shape:
        return output, seed  # A reentrant checkpoint passes on what autograd gave it.
    pending = getattr(output, "_pending", None)
    if isinstance(pending, Partial) and pending.result is None and not nested:
        pending.start(rank, output)  # A term's gradient is the sum's, so backward need not wait.
    else:
        output = finished(rank, output)
    if seed is None:
        return output, torch.ones_like(output)
    if rank.shadows or not layout_of(seed) or layout_of(seed) is not layout_of(output):
        seed = shard_like(rank, seed, held_layout(rank, output), "The gradient of the output")
    fits = seed.dtype == output.dtype and seed.device == output.device
    return output, seed if fits else seed.to(output.device, output.dtype)


def _leaf(rank: Rank, tensor: Any) -> Any:
    """What autograd is asked about. A lazy parameter that nothing has read stays lazy."""
    tensor = rank.shadows.of(tensor) if rank.shadows and isinstance(tensor, Tensor) else tensor
    return tensor if is_unplaced(tensor) else settle(rank, tensor)


def _run(
    rank: Rank,
    outputs: Sequence[Any],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Any],
    accumulate: bool,
    retain_graph: bool,
    create_graph: bool,
    store: Store | None = None,
    carry: Carry | None = None,
) -> tuple[Terms, list[Tensor]]:
    """Returns the gradients that autograd has not accumulated, and the seeds as it got them."""
    with no_dispatch():
        if rank.call and rank.call.first:
            agreement.same_step(rank, "starts backward")
        roots, starts = zip(*(_root(rank, *pair) for pair in zip(outputs, seeds, strict=True)))
    if rank.observer:
        rank.observer.saw_backward = True
    leaves, mirror = tuple(leaves), Mirror(rank, store, carry)
    mirror.asked = set(map(id, leaves))
    try:
        with (
            as_in_forward(rank, roots),
            scope(rank, Call(rank.spread, backward=True, mirror=mirror)) as call,
        ):
            found = run_engine(roots, starts, retain_graph, create_graph, leaves, accumulate)
            sums = _mirrored(mirror, leaves, accumulate) if mirror.tickets or mirror.waiting else []
    finally:
        charge(rank, None)
    terms: Terms = {}
    for leaf, term in (*zip(leaves, found or ()), *sums, *call.rows):
        if term is not None:
            terms.setdefault(id(leaf), (leaf, []))[1].append(term)
    return terms, list(starts)


def _mirrored(mirror: Mirror, leaves: tuple[Any, ...], accumulate: bool) -> list[Any]:
    """Leaves with their summed gradients. Autograd takes the others back through their casts."""
    with no_dispatch():
        pairs = mirror.finish()
        sums = [pair for pair in pairs if pair[0].is_leaf]
        if len(sums) < len(pairs):
            casts, totals = zip(*(pair for pair in pairs if not pair[0].is_leaf))
            sums += zip(leaves, run_engine(casts, totals, True, False, leaves, accumulate) or ())
    return sums


def gradients(
    outputs: Sequence[Any],
    seeds: Sequence[Tensor | None],
    inputs: Sequence[Any],
    retain_graph: bool = False,
    create_graph: bool = False,
    store: Store | None = None,
    carry: Carry | None = None,
) -> list[tuple[Tensor | Rows | None, Any]]:
    """For each input: this rank's shard of its gradient, and a tensor in that layout."""
    rank = current()
    with no_dispatch():
        leaves = [_leaf(rank, t) for t in inputs]
        extras = [stand_ins_of(leaf) for leaf in leaves]
        every = (*leaves, *(t for more in extras for t in more))
        asked = list({id(t): t for t in every if t.requires_grad}.values())
    found: Terms = {}
    starts: list[Tensor] = []
    if outputs and asked:
        found, starts = _run(
            rank, outputs, seeds, asked, False, retain_graph, create_graph, store, carry
        )
    result = []
    with no_dispatch():
        taken = {seed.data_ptr() for seed in starts if not seed.is_sparse}
        for leaf, more in zip(leaves, extras):
            terms = found[id(leaf)][1] if id(leaf) in found else []
            for stand_in in more:
                move = move_between(rank, held_layout(rank, stand_in), held_layout(rank, leaf))
                terms = terms + [move.apply(t) for t in found.get(id(stand_in), (None, []))[1]]  # type: ignore[arg-type]
            total = total_of(terms)
            result.append((_owned(total, taken) if isinstance(total, Tensor) else total, leaf))
    return result


def total_of(terms: Sequence[Tensor | Rows]) -> Tensor | Rows | None:
    """The sum of a gradient's terms: sparse if they all are."""
    dense = [t for t in terms if isinstance(t, Tensor) and not t.is_sparse]
    total = sum(dense[1:], dense[0]) if dense else None
    if len(dense) == len(terms):
        return total
    rows = [
        t if isinstance(t, Rows) else Rows.of(t)
        for t in terms
        if isinstance(t, Rows) or t.is_sparse
    ]
    if total is None:
        return Rows.joined(rows)
    for part in rows:
        total = torch.index_add(total, 0, part.ids, part.values)
    return total


def _owned(grad: Tensor, taken: set[int]) -> Tensor:
    """Autograd may give two inputs one tensor, or an expanded one; users write to gradients."""
    if grad.data_ptr() in taken or 0 in grad.stride():
        return torch.clone(grad, memory_format=torch.contiguous_format)
    taken.add(grad.data_ptr())
    return grad


def tagged_like(grad: Tensor, tensor: Any) -> Any:
    return tag(alias(grad), layout_of(tensor))


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return [value] if value is None or isinstance(value, Tensor) else list(value)


def _seeds(outputs: list[Any], given: Any) -> list[Any]:
    seeds = [None] * len(outputs) if given is None else _listed(given)
    with no_dispatch():
        for output, seed in zip(outputs, seeds):
            if seed is None and any(n != 1 for n in whole_shape(output)):
                raise ShapeError(
                    f"backward at {user_line()} needs a gradient for an output of shape "
                    f"{whole_shape(output)}: it is implicitly created only for scalar outputs."
                )
    return seeds


@rewrite(torch.autograd.backward, everywhere=True)
def _backward(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    rank, outputs, leaves = current(), _listed(tensors), []
    if inputs is not None:
        with no_dispatch():
            leaves = [_leaf(rank, t) for t in _listed(inputs)]
            leaves += [t for leaf in leaves for t in stand_ins_of(leaf)]
    keep = create_graph if retain_graph is None else retain_graph
    found, _ = _run(rank, outputs, _seeds(outputs, grad_tensors), leaves, True, keep, create_graph)
    if found:
        _accumulate(found, create_graph)


def _accumulate(found: Terms, create_graph: bool) -> None:
    with no_dispatch(), torch.set_grad_enabled(create_graph):
        for leaf, terms in found.values():
            before = raw_grad.__get__(leaf)
            if before is not None and not before.is_sparse and not create_graph:
                for term in terms:
                    before.index_add_(0, *term[:2]) if isinstance(term, Rows) else before.add_(term)
                continue
            # torch's sparse sum merges some repeats and not others, depending on their order.
            total = total_of(terms if before is None else [before, *terms])
            raw_grad.__set__(leaf, total.sparse(leaf.shape) if isinstance(total, Rows) else total)


@rewrite(Tensor.backward, everywhere=True)
def tensor_backward(self: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    _backward(self, gradient, *args, **kwargs)


@rewrite(torch.autograd.grad, everywhere=True)
def _grad(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    if is_grads_batched:
        raise ValueError(f"grad at {user_line()}: is_grads_batched needs torch.func's vmap.")
    outputs, inputs = _listed(outputs), _listed(inputs)
    if not all(t.requires_grad for t in inputs):
        raise RuntimeError(f"grad at {user_line()}: an input does not require grad.")
    keep = create_graph if retain_graph is None else retain_graph
    result = []
    for grad, leaf in gradients(outputs, _seeds(outputs, grad_outputs), inputs, keep, create_graph):
        if grad is None and not (allow_unused or materialize_grads):
            raise RuntimeError(
                f"grad at {user_line()}: an input was not used in the graph. "
                "Set allow_unused=True if that is intended."
            )
        with no_dispatch():
            if grad is None and materialize_grads:
                grad = leaf.new_zeros(leaf.shape)
            if isinstance(grad, Rows):
                grad = grad.sparse(leaf.shape)
            result.append(None if grad is None else tagged_like(grad, leaf))
    return tuple(result)


def get_grad(tensor: Any) -> Any:
    """`.grad`, tagged, so that a norm of it is the norm of the whole."""
    with no_dispatch():
        if not (isinstance(tensor._pending, Partial) and tensor.is_leaf):
            tensor = _leaf(current(), tensor)
        grad = raw_grad.__get__(tensor)
        return None if grad is None else tag(grad, tensor._layout)


def set_grad(tensor: Any, value: Any) -> None:
    rank = current()
    with no_dispatch():
        tensor = _leaf(rank, tensor)
        if value is not None:
            shard = shard_like(rank, value, held_layout(rank, tensor), "The value for .grad")
            if shard is not value:
                value = torch.clone(shard)
            elif layout_of(value) is not tensor._layout or type(value) is Tensor:
                value = alias(value)
        raw_grad.__set__(tensor, value)


def add_hook(tensor: Any, hook: Callable[[Any], Any]) -> Any:
    """Register a hook that takes and returns whole gradients."""
    rank = current()
    with no_dispatch():
        tensor = _leaf(rank, tensor)
        # A parameter may be cut later; any other tensor may be gone by then.
        parameter: Any = weakref.ref(tensor) if tensor._is_param else lambda: None
        fixed, shape = tensor._layout, whole_shape(tensor)

    def on_shard(grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return hook(None)
        with no_dispatch():
            layout = fixed if parameter() is None else layout_of(parameter())
            whole = tag(alias(grad), layout)
        result = hook(whole)
        if result is None:
            return None
        with no_dispatch():
            target = layout or Layout.whole(shape, rank.world)
            return alias(shard_like(rank, result, target, "The result of a hook"))

    with no_dispatch():
        return Tensor.register_hook(tensor, on_shard)


class _Bprop(torch.autograd.Function):
    """Attaches a user's gradient function to results that were computed without a graph."""

    @staticmethod
    def forward(ctx: Any, backward: Any, results: list[Tensor], *inputs: Tensor) -> Any:
        outputs = tuple(torch.detach(t) for t in results)
        ctx.user_backward = backward
        ctx.save_for_backward(*inputs, *outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.user_backward(ctx.saved_tensors, grads)


def with_gradient(
    inputs: list[Any], results: list[Any], bprop: Callable[..., Sequence[Any]]
) -> list[Any]:
    """`results` again, whose gradients are `bprop(inputs, results, their gradients)`."""
    rank = current()
    with no_dispatch():
        inputs = [finished(rank, t) for t in inputs]
        results = [finished(rank, t) for t in results]
        tags = [layout_of(t) for t in (*inputs, *results)]
        held = [held_layout(rank, t) for t in inputs]
        needed = [t.requires_grad for t in inputs]

    def backward(saved: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor | None]:
        count = len(held)
        with no_dispatch():
            values = [tag(alias(t), layout) for t, layout in zip(saved, tags)]
            wholes = [tag(alias(g), layout) for g, layout in zip(grads, tags[count:])]
        answers = bprop(values[:count], values[count:], wholes)
        with no_dispatch():
            return [
                alias(shard_like(rank, g, layout, "A result of bprop"))
                if need and g is not None
                else None
                for g, layout, need in zip(answers, held, needed)
            ]

    with no_dispatch():
        outputs = _Bprop.apply(backward, results, *inputs)
        return [tag(out, layout) for out, layout in zip(outputs, tags[len(inputs) :])]
