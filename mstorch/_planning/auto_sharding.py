"""Root calls under a searched or loaded plan. The first finds it, shares it, and saves it."""

from __future__ import annotations

import inspect
import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from functools import partial
from importlib.util import find_spec
from math import inf, prod, sqrt
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch

from .._runtime.base import (
    Args,
    Function,
    Kwargs,
    StrategyError,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
)
from .._runtime.base.torch_private import in_backward
from .._runtime.dispatch import Choice, OpKey, PlanCursor, may_run_again
from .._runtime.state import BoundedCache, Rank, current, require_world
from .._runtime.step import RootCall, is_data, reachable, root_call
from .._runtime.tensor import ShardedTensor, consistency, dtensor, global_shape
from .._sharding.layout import Layout
from . import group_file, strategy_file
from .dry_run import DryRun
from .graph import Graph, GraphObserver, NodeRole
from .observer import PlanWriter
from .saving import note_parameters, save_group, save_plan, save_strategies
from .strategy_file import Strategies, path_for


class FoundPlan(NamedTuple):
    choices: Mapping[OpKey, Choice]
    stored: Mapping[str, Layout]
    warning: str = ""
    most_elements: float = inf  # of inputs with which it is sure to meet the memory limit


class _Plans(WeakKeyDictionary[object, dict[object, FoundPlan]]):
    """For each net, and each way of calling it."""


class _RecentPlans(BoundedCache[object, FoundPlan]):
    """For functions, by their code and the tensors that they reach."""


class _GlobalInputs(WeakKeyDictionary[object, bool]):
    """For what `shard` has made: whether the ranks gave it the same inputs in its first call."""


class _GroupSaved(WeakSet[object]):
    """The nets whose group file has been written."""


class _PlanSaved(WeakSet[object]):
    """The nets whose plan has been written for `save_graphs`."""


def call_root(
    owner: object,
    fn: Function,
    args: Args,
    kwargs: Kwargs,
    rows: bool = False,
    options: Kwargs | None = None,
) -> Any:
    """Call `fn` as the root call of `owner`, a module or function that may bring `options`."""
    call = RootCall(owner, fn, args, kwargs, rows)
    if not getattr(owner, "_sharded", None):
        return root_call.run(call, planner, options)
    rank = current()
    with rank.under({"full_batch_by_default": True} if _gets_global_inputs(rank, call) else {}):
        return root_call.run(call, planner, options)


def _gets_global_inputs(rank: Rank, call: RootCall) -> bool:
    """`shard` says how to split global inputs. Only if they differ at first are they slices."""
    config, known = rank.config, rank.caches[_GlobalInputs]
    if not config.global_view or "dataset_strategy" in config.options or config.is_trial:
        return False
    if call.owner not in known:
        require_world(rank)
        with no_dispatch():
            given = (dtensor.adopt(rank, t) for t in tensors_in((call.args, call.kwargs)))
            data = {str(i): t for i, t in enumerate(filter(is_data, given))}
            are_same = not consistency.differences(rank, data)
        if not any(map(global_shape, data.values())):  # Such a call tells nothing of the next.
            return False
        known[call.owner] = are_same
    return known[call.owner]


def _memory_limit(rank: Rank) -> object:
    from .search import given_limit, require_fit  # Most programs never need the search.

    limit = given_limit(rank.context.settings)
    if limit and may_run_again() and not in_backward():
        require_fit(None, rank, "no search runs inside a checkpoint or an autograd.Function.")
    return limit


def planner(rank: Rank, call: RootCall) -> AbstractContextManager[PlanCursor | None]:
    config = rank.config
    if rank.step:
        return nullcontext()
    files = path_for(config.options, "load"), path_for(config.options, "save")
    limit = _memory_limit(rank) if config.mode == "auto_parallel" else None
    searches = config.mode == "auto_parallel" and (rank.world > 1 or bool(limit))
    following: AbstractContextManager[PlanCursor | None] = nullcontext()
    if config.global_view and (searches or any(files)) and not may_run_again():
        name, training = getattr(call.fn, "__name__", ""), getattr(call.owner, "training", True)
        following = _following(
            rank, call, (name, training, torch.is_grad_enabled(), searches, files, limit)
        )
    saves_group = not config.is_trial and group_file.path_for(config.options)
    return _saving_group(rank, call.owner, following) if saves_group else following


@contextmanager
def _saving_group(
    rank: Rank, owner: object, inner: AbstractContextManager[PlanCursor | None]
) -> Iterator[PlanCursor | None]:
    with inner as cursor:
        yield cursor
    if not inspect.isbuiltin(owner) and owner not in rank.caches[_GroupSaved]:
        rank.caches[_GroupSaved].add(owner)
        save_group(rank, reachable(owner).tensors)


@contextmanager
def saving_plan(rank: Rank, net: object) -> Iterator[None]:
    """Save the plan of a net's first real call."""
    if rank.config.is_trial or net in rank.caches[_PlanSaved]:
        yield
        return
    if rank.config.mode != "stand_alone":
        require_world(rank)
    rank.caches[_PlanSaved].add(net)
    with PlanWriter(rank).observing() as plan:
        yield
    note_parameters(plan, rank, reachable(net).tensors)
    save_plan(rank, net, plan)


@contextmanager
def _following(rank: Rank, call: RootCall, variant: object) -> Iterator[PlanCursor]:
    try:
        known = rank.caches[_Plans].setdefault(call.owner, {})
    except TypeError:  # A built-in function has no weak references.
        known = {}
    first = variant not in known or _has_outgrown(rank, call, known[variant])
    found = _agreed(rank, call, variant) if first else known[variant]
    saves = first and not rank.config.is_trial and path_for(rank.config.options, "save")
    with PlanWriter(rank).observing() if saves else nullcontext() as plan:
        file = path_for(rank.config.options, "load")
        yield PlanCursor(found.choices, found.stored, bool(found.choices), file)
    if first:
        known[variant] = found
        if plan:
            save_strategies(rank, rank, reachable(call.owner).tensors, plan)
        if found.warning:
            warnings.warn(found.warning, stacklevel=2)


def _elements(call: RootCall) -> int:
    with no_dispatch():
        return sum(prod(global_shape(t)) for t in tensors_in((call.args, call.kwargs)))


def _has_outgrown(rank: Rank, call: RootCall, found: FoundPlan) -> bool:
    """Whether a call's inputs are so large that the plan may no longer meet the limit."""
    if found.most_elements == inf:
        return False
    is_larger = _elements(call) > found.most_elements
    if rank.config.dataset_strategy == "full_batch":
        return is_larger
    return rank.transport.all_gather_object(is_larger, why="compares its batch with the plan's")[0]


def _limited(share: float, graph: Graph | None, call: RootCall, found: FoundPlan) -> FoundPlan:
    """Note how large the inputs may grow, given the `share` of the memory limit that is taken.

    Only what backward keeps grows with the inputs: for attention, with their square.
    """
    grows = share and graph and graph.backward
    return found._replace(most_elements=_elements(call) / sqrt(min(share, 1))) if grows else found


def _decides(rank: Rank) -> bool:
    return rank.index == 0 or rank.is_dry_run


def _agreed(rank: Rank, call: RootCall, variant: object) -> FoundPlan:
    """Rank 0's plan, or its error, on every rank."""
    with no_dispatch():
        args, kwargs = map_tensors(partial(dtensor.adopt, rank), (call.args, call.kwargs))
    call = call._replace(args=args, kwargs=kwargs)
    answer: Any = None
    # All ranks trace, so that a side effect which cannot be undone at least keeps them alike.
    if _decides(rank) or not rank.config.is_trial:
        try:
            answer = _remembered(rank, call, variant)
        except Exception as error:
            answer = error
    shared = rank.transport.all_gather_object(answer)[0]
    if isinstance(shared, Exception):
        raise answer if _decides(rank) else shared
    return shared


def _remembered(rank: Rank, call: RootCall, variant: object) -> FoundPlan:
    """A loop may make a new function for every step, and must not search every time."""
    if not inspect.isfunction(call.owner):
        return _find(rank, call)
    reached, inputs = reachable(call.owner), (call.args, call.kwargs)
    codes = tuple(function.__code__ for function in reached.functions)
    key = codes, tuple(map(id, reached.tensors.values())), len(tensors_in(inputs)), variant
    recent = rank.caches[_RecentPlans]
    found = recent.get(key)
    if found is None or _elements(call) > found.most_elements:
        found = recent.put(key, _find(rank, call))
    return found


def _find(rank: Rank, call: RootCall) -> FoundPlan:
    from .search import given_limit, require_fit, search

    path = path_for(rank.config.options, "load")
    loaded = _load(rank, call.owner, path) if path else FoundPlan({}, {})
    limit = given_limit(rank.context.settings)
    if rank.config.mode != "auto_parallel" or (rank.world == 1 and not limit):
        return loaded

    def without_search(graph: Graph | None, why: str) -> FoundPlan:
        return _limited(require_fit(graph, rank, why), graph, call, loaded)._replace(
            warning=f"The call at {user_line()} runs without a search for strategies, as in "
            f"semi_auto_parallel mode: {why}"
        )

    try:
        graph = _trace(rank, call, loaded)
    except Exception as error:  # If the program is at fault, the call itself will say so.
        return without_search(None, f"it cannot be traced on shapes alone. {error}")
    if graph.obstacle:
        return without_search(graph, graph.obstacle)
    if not _decides(rank):
        return loaded
    if graph.world == 1 or not any(node.role is NodeRole.FREE for node in graph.nodes):
        share = require_fit(graph, rank, "nothing is left for the search to shard.")
        return _limited(share, graph, call, loaded)
    if find_spec("scipy") is None:
        return without_search(graph, "the search needs SciPy. Install scipy.")
    choices, stored, share = search(graph, rank)
    found = FoundPlan({**choices, **loaded.choices}, {**stored, **loaded.stored}, loaded.warning)
    return _limited(share, graph, call, found)


def _load(rank: Rank, owner: object, path: str) -> FoundPlan:
    content, where = strategy_file.read(path), f"The strategy file {path}, read at {user_line()},"
    if content.device_num != rank.world:
        raise StrategyError(
            f"{where} is for {content.device_num} devices, and this call has {rank.world}."
        )
    with no_dispatch():
        reached = list(reachable(owner).tensors.values())
        shapes = {
            t.name or "": global_shape(t)
            for t in reached
            if isinstance(t, ShardedTensor) and t._is_param
        }
    content = _under_present_names(content, reached)
    common = [name for name in shapes if name in content.parameters]
    for name in common:
        if shapes[name] != content.parameters[name].shape:
            raise StrategyError(
                f"{where} is for another net: there {name} has shape "
                f"{content.parameters[name].shape}, and here {shapes[name]}."
            )
    if shapes and not common:
        return FoundPlan({}, {}, f"{where} names none of this net's parameters, and is not used.")
    return FoundPlan({key: op.choice for key, op in content.operators.items()}, content.parameters)


def _under_present_names(content: Strategies, tensors: list[Any]) -> Strategies:
    """Version 0.1 had longer names for some parameters, which remember how those ended."""
    names = {}
    for tensor in tensors:
        now, then = getattr(tensor, "_spellings", ("", ""))
        if now and tensor.name.endswith(now) and tensor.name not in content.parameters:
            names[tensor.name.removesuffix(now) + then] = tensor.name
    return Strategies(
        content.device_num,
        {names.get(name, name): layout for name, layout in content.parameters.items()},
        {(names.get(key[0], key[0]), *key[1:]): op for key, op in content.operators.items()},
    )


def _trace(rank: Rank, call: RootCall, loaded: FoundPlan) -> Graph:
    """A dry run of the call as rank 0, which the program must not notice."""
    options = {
        key: value for key, value in rank.config.options.items() if "strategy_ckpt" not in key
    }
    size = rank.world // rank.config.stages  # All stages' operators are planned for one.
    options.update(parallel_mode="semi_auto_parallel", global_rank=0, strict=False)
    options.update(device_num=size, pipeline_stages=1)
    options.update(dataset_strategy=rank.config.dataset_strategy, is_search_trace=True)
    cursor = PlanCursor(loaded.choices, loaded.stored, shards_inputs=True)
    with redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = DryRun(call, options, GraphObserver, lambda *_: nullcontext(cursor))
    return run.observer.finished(run.result, run.found, loaded.stored)
