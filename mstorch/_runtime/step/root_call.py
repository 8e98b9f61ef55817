"""The outermost Cell or gradient function: where inputs become global values and a step ends."""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..._sharding.layout import Cut
from ..._sharding.stages import within_stage
from ..base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    listing,
    map_distinct,
    map_tensors,
    no_dispatch,
    torch_private,
    upload,
    user_line,
)
from ..comm import agree
from ..data_parallel import dropping_weights, forget_gathered
from ..dispatch import (
    Intercept,
    PlanCursor,
    UnplacedReads,
    armed,
    dispatch,
    follow,
    resolve,
    resolve_all,
    tripwire,
)
from ..redistribute import ByHost
from ..state import Rank, StepContext, local, require_world
from ..tensor import (
    ShardedTensor,
    alias,
    bring_home,
    consistency,
    dtensor,
    generator,
    held_layout,
    home,
    is_unplaced,
    layout_of,
    meta,
    pending_of,
    tag,
)
from .inputs import Batch, finish_call, global_inputs, is_data, own_rows
from .options import options_of
from .reachable import Reachable, reachable


class RootCall(NamedTuple):
    owner: object  # a module or a function, by which later calls are recognised
    fn: Function
    args: Args
    kwargs: Kwargs
    rows: bool = False  # whether a caller that passed slices gets its own rows back


# Wraps a root call in a parallel mode, and gives the searched or loaded plan that it is to follow.
Planner = Callable[[Rank, RootCall], AbstractContextManager[PlanCursor | None]]


class KnownRoots(WeakKeyDictionary[object, bool]):
    """The owners that have had their first call, and whether each has a strategy."""

    def note(self, owner: object, has_strategy: bool) -> None:
        with suppress(TypeError):  # A built-in has no weak references: each call is its first.
            self[owner] = has_strategy


class _AdaSumRoots(WeakKeyDictionary[object, frozenset[int]]):
    """The owners that hold an AdaSum wrapper, with the ids of its weights."""


@contextmanager
def scope(rank: Rank, step: StepContext) -> Iterator[None]:
    """Make `step` this thread's running step."""
    rank.recover()
    outer, rank.step, rank.pinned = (rank.step, rank.pinned), step, step.config
    try:
        generator.begin_step(rank, step)
        with Intercept() if step.config.global_view or rank.is_dry_run else nullcontext():
            yield
            if step.parts:
                forget_gathered(rank)
    except BaseException:
        rank.has_failed = True
        raise
    finally:
        rank.step, rank.pinned = outer
        if rank.step is None:
            generator.end_steps(rank)
        step.owner = step.arguments = None
        step.copies.clear()
        step.parts.clear()  # Autograd's nodes outlive the step, and must not keep its tensors.


def run(call: RootCall, planner: Planner, options: Kwargs | None = None) -> object:
    """Make a root call. An owner with `options` of its own only calls, inside a global view."""
    rank = local.rank
    if inspect.ismethod(call.owner):
        call = call._replace(owner=call.owner.__self__)
    alone = rank.config.mode == "stand_alone"
    if options is None:
        options = options_of(call.owner) if alone and not rank.config.is_trial else {}
        options = {} if options.get("local_batches") else options
    elif _is_inner(rank, call.owner) or (alone and rank.config.is_trial):  # verify's one device
        return call.fn(*call.args, **call.kwargs)
    if alone and not options:
        return _run_local(rank, call)
    with rank.under(options):
        require_world(rank)
        with planner(rank, call) as cursor:
            if rank.config.global_view:
                return _run_global(rank, call, cursor)
            return _run_local(rank, call)


def _is_inner(rank: Rank, owner: object) -> bool:
    step, known = rank.step, rank.caches[KnownRoots]
    if not (step and step.config.global_view):
        return False
    if not step.backward:
        known.pop(owner, None)
    return owner not in known  # A checkpoint around a root call makes it again during backward.


def _new_step(rank: Rank, call: RootCall, first: bool = False) -> StepContext:
    is_module = isinstance(call.owner, torch.nn.Module)
    in_cell = is_module and getattr(call.fn, "__self__", call.fn) is call.owner
    arguments = call.args, call.kwargs
    return StepContext(rank.config, first, in_cell=in_cell, owner=call.owner, arguments=arguments)


def _run_local(rank: Rank, call: RootCall) -> object:
    with no_dispatch():
        if rank.device.type != "cpu" and call.owner not in rank.caches[KnownRoots]:
            move_to_device(rank, reachable(call.owner), may_shard=False)
            rank.caches[KnownRoots].note(call.owner, False)
        args, kwargs = map_distinct(partial(_entering, rank), (call.args, call.kwargs))
    with scope(rank, _new_step(rank, call)):
        return call.fn(*args, **kwargs)


def _run_global(rank: Rank, call: RootCall, cursor: PlanCursor | None) -> object:
    known = rank.caches[KnownRoots]
    step = _new_step(rank, call, first=call.owner not in known)
    torch_private.hide_from_compiler(ShardedTensor.classes)
    if cursor:
        follow(rank, step, cursor)
    with no_dispatch():
        step.has_strategy = _first_checks(rank, call.owner) if step.first else known[call.owner]
        inputs = map_distinct(partial(_entering, rank), (call.args, call.kwargs))
    if (roots := rank.caches[_AdaSumRoots]) and call.owner in roots:
        step.parts[ByHost].weights = roots[call.owner]
    step.drops_weights = step.config.zero_level == 3
    dropping = dropping_weights() if step.drops_weights else nullcontext()
    with scope(rank, step), dropping, tripwire(rank, step.first):
        with no_dispatch():
            (args, kwargs), batch = global_inputs(rank, step, inputs)
        result = call.fn(*args, **kwargs)
        with no_dispatch():
            result = _results(rank, step, result, batch if call.rows else None)
            finish_call(rank, step, result)
            if isinstance(call.owner, torch.nn.Module):
                result = map_distinct(partial(armed, rank), result)
            if step.first:
                known.note(call.owner, step.has_strategy)
                _check_stages(rank, step, call.owner)
    return result


def _check_stages(rank: Rank, step: StepContext, owner: object) -> None:
    """Warn of a net that ignores `pipeline_stages`. An evaluation net may do so on purpose."""
    if (count := step.config.stages) == 1 or step.has_pipeline:
        return
    weights = [t for t in reachable(owner).tensors.values() if t.requires_grad]
    places = [within_stage(held_layout(rank, weight), count) for weight in weights]
    if weights and all(place is None or place[0] is None for place in places):
        warnings.warn(
            f"The call at {user_line()} has pipeline_stages={count}, but runs no cell that has a "
            "stage, so all ranks compute the whole net. Set pipeline_stage on its cells and wrap "
            "it in PipelineCell, or set pipeline_stages=1.",
            stacklevel=2,
        )


def _entering(rank: Rank, tensor: Tensor) -> Tensor:
    """A tensor of ours on the rank's device, without changing the user's."""
    tensor = meta.twin(rank, dtensor.adopt(rank, tensor))
    if not is_data(tensor):
        return tensor
    tensor = resolve(rank, tensor)
    if tensor.device != home(rank, tensor):
        return tag(upload(tensor, rank.device), layout_of(tensor))
    return tensor if isinstance(tensor, ShardedTensor) else tag(alias(tensor), None)


def move_to_device(rank: Rank, found: Reachable, may_shard: bool) -> None:
    """Move what was made on the host to the rank's GPU."""
    for tensor in found.tensors.values():
        bring_home(rank, tensor, may_shard and rank.world > 1)


def check_values(rank: Rank, found: Reachable) -> None:
    """Compare a net's replicated tensors between the ranks, wherever they are."""
    consistency.same_values(rank, {n: t for n, t in found.tensors.items() if _is_unchecked(t)})


def _is_unchecked(tensor: Tensor) -> bool:
    if isinstance(tensor, ShardedTensor):
        return not (tensor._layout or tensor._state.agreed or tensor.is_meta)
    return not (tensor.is_meta or hasattr(tensor, "placements"))  # A DTensor's shards differ.


def meta_refusal(found: Reachable) -> ParallelError:
    empty = [name for name, tensor in found.tensors.items() if tensor.is_meta]
    return ParallelError(
        f"The call at {user_line()} needs the values of {listing(empty[:3])}, on the "
        "meta device. Load them first, with mstorch.checkpoint.load or load_state_dict."
    )


def _adopt_large_parameters(rank: Rank, found: Reachable) -> None:
    """Optimizer sharding is for a torch Module's own too. Their first use then divides them."""
    for name, tensor in found.tensors.items() if rank.config.shards_optimizer else ():
        is_torchs = type(tensor) is torch.nn.Parameter and tensor.requires_grad
        if is_torchs and rank.world > 1 and tensor.nbytes >= rank.config.zero_least_bytes:
            ShardedTensor._adopt_parameter(tensor, name)


def _first_checks(rank: Rank, owner: object) -> bool:
    """Returns whether the net has a strategy."""
    found = reachable(owner)
    if weights := found.adasum_weights:
        rank.caches[_AdaSumRoots][owner] = weights
    if rank.is_dry_run:
        _adopt_large_parameters(rank, found)
        return found.has_strategy
    if any(tensor.is_meta for tensor in found.tensors.values()):
        raise meta_refusal(found)
    check_values(rank, found)
    _adopt_large_parameters(rank, found)
    move_to_device(rank, found, may_shard=True)
    return any(agree(rank.transport, "starts a net's first call", found.has_strategy))


def _results(rank: Rank, step: StepContext, result: object, batch: Cut | None) -> object:
    """Nothing stays pending, and each result is known to be global if it goes to another call."""
    resolve_all(rank)
    for parameter in filter(is_unplaced, step.parts[UnplacedReads]):
        resolve(rank, parameter, held_layout(rank, parameter))
    kept = set(map(id, step.parts[Batch].not_rows)) if batch else ()

    def leaving(given: Tensor) -> Tensor:
        tensor = dtensor.adopt(rank, given)
        stays = (pending := pending_of(tensor)) and pending.outlives_step and not batch
        if stays or getattr(tensor, "_is_param", False):
            return tensor
        tensor = resolve(rank, tensor)
        tensor = tensor if layout_of(tensor) else tag(alias(tensor), held_layout(rank, tensor))
        is_whole = step.config.is_trial or id(given) in kept
        return own_rows(rank, tensor, batch) if batch and not is_whole else tensor

    return map_tensors(leaving, result)


torch_private.never_compile(run, dispatch, Intercept.__torch_function__)
