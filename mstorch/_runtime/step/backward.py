"""Running autograd on shards, with dispatch left on for hooks and recomputation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import ShapeError, no_dispatch, strided_like, upload, user_line
from ..base.torch_private import run_engine
from ..comm import relaying
from ..data_parallel import (
    Accumulation,
    BucketStore,
    FreshBuckets,
    Mirror,
    RecentBuckets,
    SparseGrads,
    Unsynced,
    Uses,
)
from ..dispatch import PartialSum, resolved, rewrite, stand_ins_of
from ..redistribute import Gradient, SparseGrad, redistribution
from ..state import Rank, StepContext, current
from ..tensor import (
    consistency,
    global_shape,
    held_layout,
    is_global,
    layout_of,
    lineage,
    pending_of,
    raw_grad,
)
from .replica import in_replica, replica_behind
from .root_call import scope
from .tensor_gradients import leaf_for, shard_like, tagged_like

Seeds = Sequence[Tensor | None]
Tensors = Tensor | Sequence[Tensor] | dict[str, Tensor] | None  # as torch.autograd takes them
Terms = dict[int, tuple[Tensor, list[Gradient]]]  # by id: a tensor, and the terms of its gradient


class BackwardStarts:
    """An event: a backward pass is about to begin."""


class _BackwardPass(NamedTuple):
    """What one backward pass is asked for."""

    leaves: Sequence[Tensor]
    accumulate: bool
    retain_graph: bool
    create_graph: bool
    store: BucketStore | None = None
    accumulation: Accumulation | None = None


def _root(rank: Rank, output: Tensor, seed: Tensor | None) -> tuple[Tensor, Tensor]:
    """An output and its gradient, as shards."""
    nested, pending = rank.step and rank.step.backward, pending_of(output)
    if nested and seed is not None and not layout_of(seed) and seed.shape == output.shape:
        return output, seed  # A reentrant checkpoint passes on what autograd gave it.
    if isinstance(pending, PartialSum) and pending.result is None and not nested:
        pending.start(rank, output)  # A term's gradient is the sum's, so backward need not wait.
    else:
        output = resolved(rank, output)
    if seed is None:
        return output, torch.ones_like(output)
    if rank.is_dry_run or not layout_of(seed) or layout_of(seed) is not layout_of(output):
        seed = shard_like(rank, seed, held_layout(rank, output), "The gradient of the output")
    return output, upload(seed, output.device, output.dtype)


def _run(
    rank: Rank, outputs: Sequence[Tensor], seeds: Seeds, asked: _BackwardPass
) -> tuple[Terms, Sequence[Tensor]]:
    """Returns the gradients that autograd has not accumulated, and the seeds as it got them."""
    if replica := replica_behind(rank, outputs):
        with in_replica(replica):
            return _run(replica, outputs, seeds, asked)
    with no_dispatch():
        if consistency.is_first_call(rank):
            consistency.same_step(rank, "starts backward")
        roots, starts = zip(*(_root(rank, *pair) for pair in zip(outputs, seeds, strict=True)))
    rank.notify(BackwardStarts())
    if relaying.relay and not asked.retain_graph:
        relaying.relay.ran_backward = True
    config, leaves = rank.config, asked.leaves
    if not config.global_view and any(map(is_global, roots)):  # They come from a wrapper's call.
        config = config.with_options(parallel_mode="semi_auto_parallel")
    step, uses = StepContext(config, backward=True), rank.step.parts[Uses] if rank.step else ()
    step.place = lineage.of_all(roots) if config.global_view else 0
    asked = _keeping_shared(rank.step, asked)
    store = asked.store or FreshBuckets(rank.caches[RecentBuckets])
    mirror = step.parts[Mirror] = Mirror(len(uses), store)
    mirror.adds_to_grads = asked.accumulate and not asked.create_graph
    mirror.accumulation = rank.caches[Unsynced] if mirror.adds_to_grads else asked.accumulation
    mirror.asked, sparse = set(map(id, leaves)), step.parts[SparseGrads].found
    with scope(rank, step):
        found = run_engine(roots, starts, *asked[2:4], leaves, asked.accumulate)
        sums = _mirrored(mirror, leaves, asked.accumulate)
    terms: Terms = {}
    for leaf, term in (*zip(leaves, found), *sums, *sparse):
        if term is not None:
            terms.setdefault(id(leaf), (leaf, []))[1].append(term)
    return terms, starts


def _keeping_shared(step: StepContext | None, asked: _BackwardPass) -> _BackwardPass:
    """Within a forward pass, the small weights' shared node draws in more than was asked."""
    is_inner = step and step.gradient_depth and step.parts[Uses].shared
    return asked._replace(retain_graph=True) if is_inner else asked


def _mirrored(
    mirror: Mirror, leaves: Sequence[Tensor], accumulate: bool
) -> list[tuple[Tensor, Tensor | None]]:
    """Leaves with their summed gradients. Autograd takes the others back through their casts."""
    with no_dispatch():
        pairs = mirror.finish()
        sums: list[tuple[Tensor, Tensor | None]] = [pair for pair in pairs if pair[0].is_leaf]
        if len(sums) < len(pairs):
            casts, totals = zip(*(pair for pair in pairs if not pair[0].is_leaf))
            sums += zip(leaves, run_engine(casts, totals, True, False, leaves, accumulate))
    return sums


def gradients(
    outputs: Sequence[Tensor],
    seeds: Seeds,
    inputs: Sequence[Tensor],
    retain_graph: bool = False,
    create_graph: bool = False,
    store: BucketStore | None = None,
    accumulation: Accumulation | None = None,
) -> list[tuple[Gradient | None, Tensor]]:
    """For each input: this rank's shard of its gradient, and a tensor in that layout."""
    rank = current()
    with no_dispatch():
        leaves = [leaf_for(rank, t) for t in inputs]
        extras = [stand_ins_of(leaf) for leaf in leaves]
        every = (*leaves, *(t for more in extras for t in more))
        tracked = list({id(t): t for t in every if t.requires_grad}.values())
    asked = _BackwardPass(tracked, False, retain_graph, create_graph, store, accumulation)
    found, starts = _run(rank, outputs, seeds, asked) if outputs and tracked else ({}, [])
    with no_dispatch():
        taken = {seed.data_ptr() for seed in starts if not seed.is_sparse}
        return [(_total(rank, found, *pair, taken), pair[0]) for pair in zip(leaves, extras)]


def accumulate_dense(outputs: Sequence[Tensor]) -> list[tuple[Tensor, SparseGrad]]:
    """Add to the `.grad` of all leaves. The sparse gradients are returned, with their counts."""
    found, _ = _run(
        current(), outputs, [None] * len(outputs), _BackwardPass((), True, False, False)
    )
    sparse: list[tuple[Tensor, SparseGrad]] = []
    with no_dispatch(), torch.no_grad():
        for leaf, terms in found.values():
            sparse += [(leaf, term) for term in terms if isinstance(term, SparseGrad)]
            if dense := [term for term in terms if isinstance(term, Tensor)]:
                _accumulate(leaf, dense, False)
    return sparse


def _total(
    rank: Rank, found: Terms, leaf: Tensor, stand_ins: list[Tensor], taken: set[int]
) -> Gradient | None:
    terms = found[id(leaf)][1] if id(leaf) in found else []
    for stand_in in stand_ins:
        plan = redistribution(rank, held_layout(rank, stand_in), held_layout(rank, leaf))
        parts = found[id(stand_in)][1] if id(stand_in) in found else []
        tensors = (t if isinstance(t, Tensor) else t.sparse(stand_in.shape) for t in parts)
        terms = [*terms, *map(plan, tensors)]
    total = total_of(terms)
    if not isinstance(total, Tensor):
        return total
    # Autograd may give two inputs one tensor, or an expanded one, and users write to gradients.
    if total.data_ptr() in taken or 0 in total.stride():
        return torch.clone(total, memory_format=torch.contiguous_format)
    taken.add(total.data_ptr())
    return total


def total_of(terms: Sequence[Gradient]) -> Gradient | None:
    """The sum of a gradient's terms: sparse if they all are."""
    if len(terms) == 1 and type(terms[0]) is Tensor and not terms[0].is_sparse:
        return terms[0]
    dense, rows = [], []
    for term in terms:
        if isinstance(term, SparseGrad) or term.is_sparse:
            rows.append(term if isinstance(term, SparseGrad) else SparseGrad.of(term))
        else:
            dense.append(term)
    if not dense:
        return SparseGrad.joined(rows) if rows else None
    total = sum(dense[1:], dense[0])
    for part in rows:
        total = torch.index_add(total, 0, part.ids, part.values)
    return total


def _listed(value: Tensors) -> list[Tensor]:
    if isinstance(value, dict):
        return list(value.values())
    return [value] if isinstance(value, Tensor) else list(value or ())


def _seeds(outputs: list[Tensor], given: Tensors) -> Seeds:
    seeds: Seeds = [None] * len(outputs) if given is None else _listed(given)
    with no_dispatch():
        for output, seed in zip(outputs, seeds):
            if seed is None and any(n != 1 for n in global_shape(output)):
                raise ShapeError(
                    f"backward at {user_line()} needs a gradient for an output of shape "
                    f"{global_shape(output)}: it is implicitly created only for scalar outputs."
                )
    return seeds


@rewrite(torch.autograd.backward, everywhere=True)
def _backward(
    tensors: Tensors,
    grad_tensors: Tensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors = None,
) -> None:
    rank, outputs = current(), _listed(tensors)
    with no_dispatch():
        leaves = [leaf_for(rank, t) for t in _listed(inputs)]
        leaves += [t for leaf in leaves for t in stand_ins_of(leaf)]
    keep = create_graph if retain_graph is None else retain_graph
    asked = _BackwardPass(leaves, True, keep, create_graph)
    found, _ = _run(rank, outputs, _seeds(outputs, grad_tensors), asked)
    with no_dispatch(), torch.set_grad_enabled(create_graph):
        for leaf, terms in found.values():
            _accumulate(leaf, terms, create_graph)


def _accumulate(leaf: Tensor, terms: Sequence[Gradient], create_graph: bool) -> None:
    before = raw_grad.__get__(leaf)
    if before is not None and not before.is_sparse and not create_graph:
        for term in terms:
            before.index_add_(0, *term[:2]) if isinstance(term, SparseGrad) else before.add_(term)
        return
    # torch's sparse sum merges some repeats and not others, depending on their order.
    total = total_of(terms if before is None else [before, *terms])
    if isinstance(total, SparseGrad):
        total = total.sparse(leaf.shape)
    raw_grad.__set__(leaf, None if total is None else strided_like(total, leaf))


@rewrite(Tensor.backward, everywhere=True)
def tensor_backward(self: Tensor, gradient: Tensors = None, *args: object, **more: object) -> None:
    _backward(self, gradient, *args, **more)


@rewrite(torch.autograd.grad, everywhere=True)
def _grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensors = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Tensor | None, ...]:
    if is_grads_batched:
        raise ValueError(f"grad at {user_line()}: is_grads_batched needs torch.func's vmap.")
    roots, leaves, result = _listed(outputs), _listed(inputs), []
    if not all(t.requires_grad for t in leaves):
        raise RuntimeError(f"grad at {user_line()}: an input does not require grad.")
    keep = create_graph if retain_graph is None else retain_graph
    for grad, leaf in gradients(roots, _seeds(roots, grad_outputs), leaves, keep, create_graph):
        if grad is None and not (allow_unused or materialize_grads):
            raise RuntimeError(
                f"grad at {user_line()}: an input was not used in the graph. "
                "Set allow_unused=True if that is intended."
            )
        with no_dispatch():
            if grad is None and materialize_grads:
                grad = leaf.new_zeros(leaf.shape)
            if isinstance(grad, SparseGrad):
                grad = grad.sparse(leaf.shape)
            result.append(None if grad is None else tagged_like(grad, leaf))
    return tuple(result)
