"""At a net's first call: load or search its plan, give it to every rank, and save it."""

from __future__ import annotations

import copy
import inspect
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from importlib.util import find_spec
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from .._runtime.dtensor import adopt
from .._runtime.errors import StrategyError, user_line
from .._runtime.guide import Choice, Guide, Turn, may_run_again
from .._runtime.inputs import dataset_counts
from .._runtime.rank import Rank, remember
from .._runtime.shard import whole_shape
from .._runtime.survey import survey
from .._runtime.torch_private import no_dispatch
from .._runtime.tree import map_tensors, tensors_in
from .._sharding.layout import Layout
from . import group_file, strategy_file
from .dry_run import rehearse, save_group, save_strategies
from .graph import Graph, GraphObserver, Role
from .observer import observing
from .search import search
from .strategy_file import path_for


class Found(NamedTuple):
    choices: Mapping[Turn, Choice]
    stored: Mapping[str, Layout]
    warning: str = ""


def _guide(
    rank: Rank, owner: Any, fn: Callable[..., Any], inputs: Any
) -> AbstractContextManager[None]:
    files = path_for(rank.options, "load"), path_for(rank.options, "save")
    searches = rank.mode == "auto_parallel" and rank.world > 1
    if not (searches or any(files)) or rank.call or may_run_again():
        return nullcontext()
    name, training = getattr(fn, "__name__", ""), getattr(owner, "training", True)
    return _guided(
        rank, owner, fn, inputs, (name, training, torch.is_grad_enabled(), searches, files)
    )


@contextmanager
def _saving_group(rank: Rank, owner: Any, call: AbstractContextManager[None]) -> Iterator[None]:
    with call:
        yield
    saved = rank.guides.setdefault(group_file, WeakSet())
    if not inspect.isbuiltin(owner) and owner not in saved:
        saved.add(owner)
        save_group(rank, survey(owner))


def _steer(
    rank: Rank, owner: Any, fn: Callable[..., Any], inputs: Any
) -> AbstractContextManager[None]:
    call = _guide(rank, owner, fn, inputs) if rank.spread else nullcontext()
    wanted = not (rank.call or rank.rehearsal) and group_file.path_for(rank.options)
    return _saving_group(rank, owner, call) if wanted else call


Guide.steer = _steer


@contextmanager
def _guided(rank: Rank, owner: Any, fn: Any, inputs: Any, variant: Any) -> Iterator[None]:
    try:
        known = rank.guides.setdefault(owner, {})
    except TypeError:  # A built-in function has no weak references.
        known = {}
    first = variant not in known
    found = _agreed(rank, owner, fn, inputs, variant) if first else known[variant]
    saves = first and not rank.rehearsal and path_for(rank.options, "save")
    rank.guide = Guide(found.choices, found.stored, bool(found.choices))
    try:
        with observing(rank) if saves and not rank.observer else nullcontext():
            plan = saves and rank.observer.plan
            yield
    finally:
        rank.guide = Guide()
    if first:
        known[variant] = found
        if plan:
            save_strategies(rank, rank, survey(owner), plan)
        if found.warning:
            warnings.warn(found.warning, stacklevel=2)


def _decides(rank: Rank) -> bool:
    return rank.index == 0 or bool(rank.shadows)


def _agreed(rank: Rank, owner: Any, fn: Any, inputs: Any, variant: Any) -> Found:
    """Rank 0's plan, or its error, on every rank."""
    with no_dispatch():
        inputs = map_tensors(lambda t: adopt(rank, t), inputs)
    answer: Any = None
    # All ranks trace, so that a side effect which cannot be undone at least keeps them alike.
    if _decides(rank) or not rank.rehearsal:
        try:
            answer = _remembered(rank, owner, fn, inputs, variant)
        except Exception as error:
            answer = error
    shared = rank.transport.share(answer)[0]
    if isinstance(shared, Exception):
        raise answer if _decides(rank) else shared
    return shared


def _remembered(rank: Rank, owner: Any, fn: Any, inputs: Any, variant: Any) -> Found:
    """A loop may make a new function for every step, and must not search every time."""
    if not inspect.isfunction(owner):
        return _find(rank, owner, fn, inputs)
    reached = survey(owner)
    codes = tuple(function.__code__ for function in reached.functions)
    key = codes, tuple(map(id, reached.tensors.values())), len(tensors_in(inputs)), variant
    recent = rank.guides.setdefault(Found, {})
    return recent.get(key) or remember(recent, key, _find(rank, owner, fn, inputs))


def _find(rank: Rank, owner: Any, fn: Any, inputs: Any) -> Found:
    path = path_for(rank.options, "load")
    loaded = _load(rank, owner, path) if path else Found({}, {})
    if rank.mode != "auto_parallel" or rank.world == 1:
        return loaded

    def without_search(why: str) -> Found:
        return loaded._replace(
            warning=f"The call at {user_line()} runs without a search for strategies, as in "
            f"semi_auto_parallel mode: {why}"
        )

    try:
        graph = _trace(rank, owner, fn, inputs, loaded)
    except Exception as error:  # If the program is at fault, the call itself will say so.
        return without_search(f"it cannot be traced on shapes alone. {error}")
    if graph.obstacle:
        return without_search(graph.obstacle)
    if not _decides(rank) or not any(node.role is Role.FREE for node in graph.nodes):
        return loaded
    if find_spec("scipy") is None:
        return without_search("the search needs SciPy. Install mstorch[search].")
    choices, stored = search(graph, rank)
    return Found({**choices, **loaded.choices}, {**stored, **loaded.stored}, loaded.warning)


def _load(rank: Rank, owner: Any, path: str) -> Found:
    content, where = strategy_file.read(path), f"The strategy file {path}, read at {user_line()},"
    if content.device_num != rank.world:
        raise StrategyError(
            f"{where} is for {content.device_num} devices, and this call has {rank.world}."
        )
    with no_dispatch():
        reached = survey(owner).tensors.values()
        shapes = {t.name: whole_shape(t) for t in reached if getattr(t, "_is_param", False)}
    common = [name for name in shapes if name in content.parameters]
    for name in common:
        if shapes[name] != content.parameters[name].shape:
            raise StrategyError(
                f"{where} is for another net: there {name} has shape "
                f"{content.parameters[name].shape}, and here {shapes[name]}."
            )
    if shapes and not common:
        return Found({}, {}, f"{where} names none of this net's parameters, and is not used.")
    return Found({turn: op.choice for turn, op in content.operators.items()}, content.parameters)


def _trace(rank: Rank, owner: Any, fn: Any, inputs: Any, loaded: Found) -> Graph:
    """A dry run of the call as rank 0, which the program must not notice."""
    options = {key: value for key, value in rank.options.items() if "strategy_ckpt" not in key}
    options.update(
        parallel_mode="semi_auto_parallel", device_num=rank.world, global_rank=0, strict=False
    )
    if "dataset_strategy" not in options and dataset_counts(rank, [()], rank.world):
        options["dataset_strategy"] = "data_parallel"
    guide = Guide(loaded.choices, loaded.stored, cuts_inputs=True)
    # The net may change what it is passed, such as a cache of keys and values.
    reached = survey((owner, inputs))
    shared = [*tensors_in(inputs), *reached.tensors.values(), *reached.modules]
    inputs = copy.deepcopy(inputs, {id(item): item for item in shared})
    with redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return rehearse(owner, fn, inputs, options, GraphObserver, guide).observer.graph
