"""What every gradient function does: run a function, and differentiate it with torch.autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from .._planning.auto_sharding import call_root
from .._runtime.base import (
    ShapeError,
    map_distinct,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
    with_tensors,
)
from .._runtime.data_parallel import (
    Accumulation,
    BucketStore,
    Uses,
    asked_together,
    forget_gathered,
)
from .._runtime.dispatch import resolved, stand_in
from .._runtime.redistribute import HostRouter, SparseGrad
from .._runtime.state import Rank, StepContext, current
from .._runtime.step import Batch, added, gradients, tagged_like, total_of
from .._runtime.tensor import (
    Role,
    ShardedTensor,
    alias,
    global_shape,
    held_layout,
    layout_of,
    tag,
)
from ..common.parameter import thawed
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor
from ._accumulators import accumulate, forget_micro_batches
from ._host_gradients import Found, by_host, host_parts, join_stand_ins
from ._overflow import report_to_register


class Differentiated(NamedTuple):
    value: Any
    inputs: tuple[Any, ...]  # gradients, one for each position
    weights: tuple[Any, ...]


def as_root_call(owner: Any, body: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Call `body`, as the root call unless a Cell or gradient function is already running."""
    return body(*args, **kwargs) if current().step else call_root(owner, body, args, kwargs)


def _variable(rank: Rank, tensor: Any, connected: bool) -> Any:
    """A new tensor for an input, so that its gradient leaves out uses outside the function."""
    tensor = resolved(rank, tensor)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    if not (connected and tensor.requires_grad):
        return tag(torch.detach(tensor).requires_grad_(), layout_of(tensor))
    return tag(alias(stand_in(rank, tensor)), layout_of(tensor))


def _seed(rank: Rank, output: Any, sens: Any) -> Any:
    if not isinstance(sens, torch.Tensor):
        return None if sens is None else Tensor(sens, output.dtype).expand(output.shape)
    # The outermost Cell treats every input as this rank's slice of the batch, but a sens is global.
    given = rank.step.parts[Batch].given.get(id(sens), sens) if rank.step else sens
    if tuple(sens.shape) == tuple(output.shape):
        return sens
    if tuple(given.shape) == tuple(output.shape):
        return given
    if given.numel() == 1:
        return given.reshape(()).expand(output.shape)
    raise ShapeError(
        f"The sens at {user_line()} has shape {tuple(given.shape)} "
        f"and the output {tuple(output.shape)}."
    )


def _roots(rank: Rank, value: Any, sens: Any) -> list[tuple[Any, Any]]:
    """The differentiable outputs, each with its gradient, or None for ones."""
    if isinstance(value, torch.Tensor):
        return [(value, _seed(rank, value, sens))] if value.requires_grad else []
    if isinstance(value, dict):
        value, sens = list(value.values()), list(sens.values()) if isinstance(sens, dict) else sens
    if not isinstance(value, (tuple, list)):
        return []
    if not isinstance(sens, (tuple, list, torch.Tensor)):
        sens = [sens] * len(value)
    if isinstance(sens, torch.Tensor) or len(sens) != len(value):
        raise ShapeError(
            f"The sens at {user_line()} must be a tuple of {len(value)}, like the output."
        )
    return [root for pair in zip(value, sens) for root in _roots(rank, *pair)]


def public(rank: Rank, grad: Any, like: Any) -> Any:
    """A gradient as users get it: zeros for None, a RowTensor for rows. Dispatch must be off."""
    if isinstance(grad, SparseGrad):
        return RowTensor._of(grad, global_shape(like), layout_of(like))
    result = tagged_like(like.new_zeros(like.shape) if grad is None else grad, like)
    if grad is None:
        result._state.role = Role.UNUSED_GRADIENT
    if rank.config.global_view:
        result._layout = held_layout(rank, like)
    return result


class _Differentiation(NamedTuple):
    """What a gradient function differentiates, and how."""

    step: StepContext
    leaves: list[Any]
    sens: Any
    has_aux: bool
    create_graph: bool
    router: HostRouter | None = None

    def recorded(self, forward: Callable[[], Any]) -> Any:
        self.step.gradient_depth += 1
        self.step.sens = self.sens
        try:
            with torch.enable_grad():
                return forward()
        finally:
            self.step.gradient_depth -= 1

    def roots(self, rank: Rank, value: Any) -> list[tuple[Any, Any]]:
        if self.has_aux and not (isinstance(value, (tuple, list)) and len(value) > 1):
            raise ValueError(
                f"With has_aux, the function called at {user_line()} must return several values."
            )
        return _roots(rank, value[0] if self.has_aux else value, self.sens)

    def backward(
        self,
        roots: list[tuple[Any, Any]],
        store: BucketStore | None = None,
        accumulation: Accumulation | None = None,
    ) -> Found:
        outputs, seeds = [output for output, _ in roots], [seed for _, seed in roots]
        keep = self.create_graph
        if self.router:
            self.router.forget_graph()
            join_stand_ins(self.router.rank, self.leaves)
        found = gradients(outputs, seeds, self.leaves, keep, keep, store, accumulation)
        self.step.copies.clear()  # Backward has freed their graphs.
        self.step.parts[Uses].clear()
        return found

    def accumulated(self, rank: Rank, parts: Iterator[Any]) -> tuple[Any, Found]:
        """Differentiate a sum one part at a time, and sum the ranks' gradients only at the end."""
        accumulation, values = Accumulation(rank), []
        totals: list[Any] = []
        while part := self.recorded(lambda: next(parts, None)):
            value = self.recorded(part)
            found = self.backward(self.roots(rank, value), accumulation=accumulation)
            with no_dispatch():
                values.append(map_tensors(partial(_detached, rank), value))
                totals = [_plus(*pair) for pair in zip_longest(totals, (grad for grad, _ in found))]
        leaves = [leaf for _, leaf in found]
        with no_dispatch(), torch.no_grad():
            for owner, grad in accumulation.finish():
                totals = [_plus(t, grad) if leaf is owner else t for t, leaf in zip(totals, leaves)]
        return reduce(added, values), list(zip(totals, leaves))


def _may_be_differentiated(step: StepContext, tracked: bool, has_weights: bool) -> bool:
    """Whether the gradients that are about to be taken may need a gradient themselves."""
    if step.gradient_depth > 0:
        return True
    # The gradient of an input, taken while a Cell runs, may go into a loss for backward().
    penalty = step.in_cell and not has_weights
    return torch.is_grad_enabled() and (step.backward or tracked or penalty)


def _variables(rank: Rank, args: Sequence[Any], positions: list[int], connected: bool) -> list[Any]:
    """As in MindSpore, a tensor that is passed twice is one variable."""
    with no_dispatch(), torch.enable_grad():
        chosen = map_distinct(lambda t: _variable(rank, t, connected), [args[i] for i in positions])
    result = list(args)
    for i, arg in zip(positions, chosen):
        result[i] = arg
    return result


def differentiate(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    positions: Iterable[int],
    weights: Sequence[Any],
    sens: Any = None,
    has_aux: bool = False,
    before_backward: Callable[[], Any] | None = None,
    store: BucketStore | None = None,
) -> Differentiated:
    """Run `fn` and its backward. A root call must be in progress.

    `before_backward` makes this a training step, whose gradients are never differentiated again.
    With a `store`, they are views of its buckets, and valid only until the next step.
    """
    rank, positions = current(), list(positions)
    step, given = rank.step, tensors_in(args)
    assert step is not None
    tracked = any(t.requires_grad and not isinstance(t, torch.nn.Parameter) for t in given)
    create_graph = not before_backward and _may_be_differentiated(step, tracked, bool(weights))
    is_outermost = not (create_graph or step.gradient_depth)
    if not step.gradient_depth:
        forget_micro_batches(step)
    with (
        thawed(weights),
        by_host(rank, weights, is_outermost) as router,
        asked_together(rank, weights if is_outermost and not router else ()),
    ):
        args = _variables(rank, args, positions, create_graph or bool(weights))
        variables = tuple(args[i] for i in positions)
        job = _Differentiation(
            step, [*tensors_in(variables), *weights], sens, has_aux, create_graph, router
        )
        summands = None if create_graph or tracked else getattr(fn, "_summands", None)
        if summands and (parts := summands(args, kwargs)):
            value, found = job.accumulated(rank, parts)
        else:
            value = job.recorded(partial(fn, *args, **kwargs))
            roots = job.roots(rank, value)
            if before_backward:
                before_backward()
            found = job.backward(roots, store)
        forget_gathered(rank)
        found = host_parts(router, job.leaves, found) if router else found
        result = _returned(rank, job, value, variables, found)
    if not step.gradient_depth:
        accumulate(rank, weights, result.weights)
        report_to_register(rank, result)
    return result


def _returned(
    rank: Rank, job: _Differentiation, value: Any, variables: tuple[Any, ...], found: Found
) -> Differentiated:
    with no_dispatch():
        grads = iter([public(rank, *pair) for pair in found])
        inputs, of_weights = with_tensors(variables, grads), tuple(grads)
        if not job.create_graph:
            value = map_tensors(partial(_detached, rank), value)
        elif job.has_aux:
            value = (value[0], *map_tensors(partial(_detached, rank), value[1:]))
    job.step.parts[Batch].not_rows += of_weights
    return Differentiated(value, inputs, of_weights)


def _plus(total: Any, grad: Any) -> Any:
    if isinstance(total, torch.Tensor) and isinstance(grad, torch.Tensor):
        return total.add_(grad)
    return total_of([term for term in (total, grad) if term is not None])


def _detached(rank: Rank, tensor: Any) -> Any:
    tensor = resolved(rank, tensor)
    fresh = not isinstance(tensor, ShardedTensor) or tensor.requires_grad
    return tag(torch.detach(tensor), layout_of(tensor)) if fresh else tensor
