"""The outermost Cell or gradient function: where inputs become whole values and a call ends."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from . import agreement
from .dispatch import Intercept, dispatch
from .dtensor import adopt
from .errors import ParallelError, listing, user_line
from .fetcher import fetching
from .guide import Guide
from .inputs import check_wrapped, cut_batch, input_layouts, is_data, own_rows
from .options import options_of, under
from .pending import settle, settle_all
from .placement import is_unplaced
from .process import require_world
from .random import set_state
from .rank import Call, Rank, local
from .shard import Shard, alias, held_layout, home, layout_of, replace_data, tag
from .survey import Survey, survey
from .torch_private import hide_from_compiler, never_compile, no_dispatch
from .tree import map_distinct, map_tensors, tensors_in


@contextmanager
def scope(rank: Rank, call: Call) -> Iterator[Call]:
    if rank.unfinished:  # A failed step's collectives may still write to the kept buckets.
        rank.transport.drain()
        rank.unfinished = None
    outer, rank.call = rank.call, call
    try:
        with (
            fetching(rank, call) if call.spread else nullcontext(),
            Intercept() if call.spread or rank.shadows else nullcontext(),
        ):
            yield call
    except BaseException:
        rank.unfinished = True
        raise
    finally:
        rank.call = outer
        call.moves.clear()
        if call.own_generator:
            set_state(rank.device, call.own_generator)


def run(
    owner: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    rows: bool = False,
) -> Any:
    """Call `fn` as the boundary of `owner`, a module or function.

    With `rows`, a caller that passed slices gets its own rows back.
    """
    rank = local.rank
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    if rank.mode == "stand_alone" and not rank.rehearsal and (options := options_of(owner)):
        return run_under(options, owner, fn, args, kwargs, rows)
    return _run(rank, owner, fn, args, kwargs, rows)


def _run(
    rank: Rank,
    owner: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    rows: bool,
) -> Any:
    if rank.mode != "stand_alone":
        require_world(rank)
    if rank.spread:
        with Guide.steer(rank, owner, fn, (args, kwargs)):
            return _run_spread(rank, owner, fn, (args, kwargs), rows)
    with no_dispatch():
        if rank.device.type != "cpu" and not _has_run(rank, owner):
            _bring_home(rank, survey(owner))
            _note_run(rank, owner, False)
        args, kwargs = map_distinct(lambda t: _entering(rank, t), (args, kwargs))
    steered = Guide.steer(rank, owner, fn, None) if rank.mode != "stand_alone" else nullcontext()
    with steered, scope(rank, Call(False, in_cell=_is_cell(owner, fn))):
        return fn(*args, **kwargs)


def run_under(
    options: Mapping[str, Any],
    owner: Any,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    rows: bool = False,
) -> Any:
    """Like `run`, for an owner that brings its own options. Inside a parallel call it only calls.

    A later backward pass from its results runs under the same options.
    """
    rank = local.rank
    owner = owner.__self__ if inspect.ismethod(owner) else owner
    if rank.call and rank.call.spread:
        if not rank.call.backward:
            rank.boundaries.pop(owner, None)
        # A checkpoint around the boundary runs it again during backward.
        if not _has_run(rank, owner):
            return fn(*args, **kwargs)
    if rank.rehearsal and rank.mode == "stand_alone":  # the one device that verify compares with
        return fn(*args, **kwargs)
    rank.own_options = options
    with under(rank, options):
        return _run(rank, owner, fn, args, kwargs, rows)


def _has_run(rank: Rank, owner: Any) -> bool:
    return owner in rank.boundaries


def _note_run(rank: Rank, owner: Any, has_strategy: bool) -> None:
    try:
        rank.boundaries[owner] = has_strategy
    except TypeError:  # A built-in function has no weak references: every call is a first call.
        return


def _entering(rank: Rank, tensor: Any) -> Any:
    """A tensor of ours on the rank's device, without changing the user's."""
    tensor = adopt(rank, tensor)
    if rank.shadows:
        tensor = rank.shadows.of(tensor)
    if not is_data(tensor):
        return tensor
    tensor = settle(rank, tensor)
    if tensor.device != home(rank, tensor):
        return tag(tensor.to(rank.device), layout_of(tensor))
    return tensor if isinstance(tensor, Shard) else tag(alias(tensor), None)


def _bring_home(rank: Rank, found: Survey) -> None:
    """Move what was made before init() to the rank's GPU."""
    for tensor in found.tensors.values():
        if tensor.device != home(rank, tensor) and not getattr(tensor, "_pending", None):
            with torch.inference_mode(False), torch.no_grad():
                replace_data(tensor, tensor.to(rank.device), layout_of(tensor))


def check_values(rank: Rank, found: Survey) -> None:
    """Bring a net's tensors to the rank's device, and check that the ranks agree on whole ones."""
    _bring_home(rank, found)
    whole = {n: t for n, t in found.tensors.items() if not layout_of(t) and not _is_checked(t)}
    agreement.same_values(rank, {name: t for name, t in whole.items() if not t.is_meta})


def _first_checks(rank: Rank, owner: Any) -> bool:
    found = survey(owner)
    if not rank.shadows:
        if empty := [name for name, tensor in found.tensors.items() if tensor.is_meta]:
            raise ParallelError(
                f"The call at {user_line()} needs the values of {listing([*empty[:3]])}, on the "
                "meta device. Load them first, with mstorch.checkpoint.load or load_state_dict."
            )
        check_values(rank, found)
    return any(rank.transport.share(found.has_strategy))


def _is_checked(tensor: Any) -> bool:
    # A DTensor's shards differ by design.
    return getattr(tensor, "_agreed", False) or (
        not isinstance(tensor, Shard) and hasattr(tensor, "placements")
    )


def _run_spread(rank: Rank, owner: Any, fn: Callable[..., Any], inputs: Any, rows: bool) -> Any:
    first = not _has_run(rank, owner)
    hide_from_compiler(_subclasses(Shard))
    with no_dispatch():
        has_strategy = _first_checks(rank, owner) if first else rank.boundaries[owner]
        inputs = map_distinct(lambda t: _entering(rank, t), inputs)
        if first and not rank.rehearsal:
            check_wrapped(rank, inputs)
        data = [t for t in tensors_in(inputs) if is_data(t)]
        layouts = input_layouts(rank, data, first) if data or first else []
        wholes = [tag(alias(t), layout) for t, layout in zip(data, layouts)]
    batch = next(
        (layout.cuts[0] for layout in layouts if layout.shape and layout.cuts[0].axes), None
    )
    with scope(rank, Call(True, first, in_cell=_is_cell(owner, fn))) as call:
        with no_dispatch():
            planned = has_strategy or (rank.guide and rank.guide.cuts_inputs)
            if not planned and not any(layout.axes for layout in layouts):
                wholes = cut_batch(rank, wholes)
            call.slices = {id(whole): given for whole, given in zip(wholes, data)}
            whole_of = dict(zip(map(id, data), wholes))
            args, kwargs = map_tensors(lambda t: whole_of.get(id(t), t), inputs)
        result = fn(*args, **kwargs)
        with no_dispatch():
            settle_all(rank)
            for parameter in filter(is_unplaced, call.unplaced):
                settle(rank, parameter, held_layout(rank, parameter))
            result = map_tensors(lambda t: _leaving(rank, t), result)
            if rows and batch and not rank.rehearsal:
                kept = set(map(id, call.not_rows))
                result = map_tensors(
                    lambda t: t if id(t) in kept or t._is_param else own_rows(rank, t, batch),
                    result,
                )
            if first:
                agreement.same_step(rank, "ends the call")
                _note_run(rank, owner, has_strategy)
    return result


def _subclasses(kind: Any) -> Iterator[type]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _leaving(rank: Rank, tensor: Any) -> Any:
    """A result is finished, and known to be whole if it is passed to another call."""
    tensor = adopt(rank, tensor)
    if isinstance(tensor, Shard) and tensor._is_param:
        return tensor
    tensor = settle(rank, tensor)
    return tensor if layout_of(tensor) else tag(alias(tensor), held_layout(rank, tensor))


def _is_cell(owner: Any, fn: Any) -> bool:
    """Whether the boundary is a module itself, and not a gradient function around one."""
    return isinstance(owner, torch.nn.Module) and getattr(fn, "__self__", fn) is owner


never_compile(run, run_under, dispatch, Intercept.__torch_function__)
