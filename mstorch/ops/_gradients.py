"""What every gradient function does: run a function, and differentiate it with torch.autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import torch

from .._runtime import boundary
from .._runtime.backward import gradients, tagged_like, total_of
from .._runtime.buckets import Store
from .._runtime.errors import ShapeError, user_line
from .._runtime.micro import added
from .._runtime.mirror import Carry
from .._runtime.pending import finished
from .._runtime.placement import is_unplaced, stand_in
from .._runtime.rank import Call, Rank, current
from .._runtime.rows import Rows
from .._runtime.shard import Shard, alias, held_layout, layout_of, tag, whole_shape
from .._runtime.torch_private import no_dispatch
from .._runtime.tree import map_distinct, map_tensors, tensors_in
from ..common.sparse_tensor import RowTensor
from ..common.tensor import Tensor

Found = list[tuple[Any, Any]]  # gradients, each paired with a tensor that has its layout


class Differentiated(NamedTuple):
    value: Any
    inputs: tuple[Any, ...]  # gradients, one for each position
    weights: tuple[Any, ...]


def at_boundary(owner: Any, body: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
    """Call `body`, as the root call unless a Cell or gradient function is already running."""
    return body(*args, **kwargs) if current().call else boundary.run(owner, body, args, kwargs)


def _variable(rank: Rank, tensor: Any, connected: bool) -> Any:
    """A new tensor for an input, so that its gradient leaves out uses outside the function."""
    tensor = finished(rank, tensor)
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    if not (connected and tensor.requires_grad):
        return tag(torch.detach(tensor).requires_grad_(), layout_of(tensor))
    source = stand_in(rank, tensor) if rank.spread and is_unplaced(tensor) else tensor
    return tag(alias(source), layout_of(tensor))


def _seed(rank: Rank, output: Any, sens: Any) -> Any:
    if not isinstance(sens, torch.Tensor):
        return None if sens is None else Tensor(sens, output.dtype).expand(output.shape)
    # The outermost Cell treats every input as this rank's slice of the batch, but a sens is global.
    given = rank.call.slices.get(id(sens), sens) if rank.call else sens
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
    if isinstance(grad, Rows):
        return RowTensor._of(grad, whole_shape(like), layout_of(like))
    result = tagged_like(like.new_zeros(like.shape) if grad is None else grad, like)
    result._unused = grad is None
    if rank.spread:
        result._layout = held_layout(rank, like)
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
    store: Store | None = None,
) -> Differentiated:
    """Run `fn` and its backward. A root call must be in progress.

    `before_backward` makes this a training step, whose gradients are never differentiated again.
    With a `store`, they are views of its buckets, and valid only until the next step.
    """
    rank, args, positions = current(), list(args), list(positions)
    call = rank.call
    assert call is not None
    enclosed = call.gradient_depth > 0 or (call.backward and torch.is_grad_enabled())
    tracked = any(
        t.requires_grad and not isinstance(t, torch.nn.Parameter) for t in tensors_in(args)
    )
    # The gradient of an input, taken while a Cell runs, may go into a loss for backward().
    penalty = call.in_cell and not weights
    create_graph = before_backward is None and (
        enclosed or (torch.is_grad_enabled() and (tracked or penalty))
    )
    with no_dispatch(), torch.enable_grad():
        # As in MindSpore, a tensor that is passed twice is one variable.
        chosen, connected = [args[i] for i in positions], create_graph or bool(weights)
        for i, arg in zip(positions, map_distinct(lambda t: _variable(rank, t, connected), chosen)):
            args[i] = arg
    leaves = [*tensors_in([args[i] for i in positions]), *weights]

    def step(forward: Callable[[], Any], **options: Any) -> tuple[Any, Found]:
        value = _recorded(call, forward)
        if has_aux and not (isinstance(value, (tuple, list)) and len(value) > 1):
            raise ValueError(
                f"With has_aux, the function called at {user_line()} must return several values."
            )
        roots = _roots(rank, value[0] if has_aux else value, sens)
        if before_backward and "carry" not in options:
            before_backward()
        outputs, seeds = [output for output, _ in roots], [seed for _, seed in roots]
        found = gradients(outputs, seeds, leaves, create_graph, create_graph, **options)
        call.moves.clear()  # The backward has freed the graphs of the cached redistributions.
        call.uses.clear()
        return value, found

    summands = None if create_graph or tracked else getattr(fn, "_summands", None)
    if summands and (parts := summands(args, kwargs)):
        value, found = _accumulated(rank, step, parts)
    else:
        value, found = step(partial(fn, *args, **kwargs), store=store)
    if call.fetcher:
        call.fetcher.forget()
    with no_dispatch():
        grads = iter([public(rank, *pair) for pair in found])
        inputs = tuple(map_tensors(lambda _: next(grads), args[i]) for i in positions)
        of_weights = tuple(grads)
        if not create_graph:
            value = map_tensors(lambda t: _detached(rank, t), value)
        elif has_aux:
            value = (value[0], *map_tensors(lambda t: _detached(rank, t), value[1:]))
    call.not_rows += of_weights
    return Differentiated(value, inputs, of_weights)


def _recorded(call: Call, forward: Callable[[], Any]) -> Any:
    call.gradient_depth += 1
    try:
        with torch.enable_grad():
            return forward()
    finally:
        call.gradient_depth -= 1


def _accumulated(rank: Rank, step: Callable[..., Any], parts: Iterator[Any]) -> tuple[Any, Found]:
    """Differentiate a sum one part at a time, and sum the ranks' gradients only at the end."""
    carry, values = Carry(rank), []
    totals: list[Any] = []
    while part := _recorded(cast(Call, rank.call), lambda: next(parts, None)):
        value, found = step(part, carry=carry)
        with no_dispatch():
            values.append(map_tensors(lambda t: _detached(rank, t), value))
            totals = [_plus(*pair) for pair in zip_longest(totals, (grad for grad, _ in found))]
    leaves = [leaf for _, leaf in found]
    with no_dispatch(), torch.no_grad():
        for owner, grad in carry.finish():
            totals = [_plus(t, grad) if leaf is owner else t for t, leaf in zip(totals, leaves)]
    return reduce(added, values), list(zip(totals, leaves))


def _plus(total: Any, grad: Any) -> Any:
    if isinstance(total, torch.Tensor) and isinstance(grad, torch.Tensor):
        return total.add_(grad)
    return total_of([term for term in (total, grad) if term is not None])


def _detached(rank: Rank, tensor: Any) -> Any:
    tensor = finished(rank, tensor)
    fresh = not isinstance(tensor, Shard) or tensor.requires_grad
    return tag(torch.detach(tensor), layout_of(tensor)) if fresh else tensor
