"""Choosing the strategies that the user left out: the quickest plan that fits in memory."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._runtime.base import StrategyError, user_line
from .._runtime.dispatch import Choice, OpKey
from .._runtime.state import Rank
from .._sharding.layout import Layout
from .._sharding.redistribution import plan_redistribution
from .._sharding.signature import layout_of
from .candidates import Candidates, Kind, Mesh, Option, factor_cuts_of, meshes
from .costs import Prices
from .graph import Graph, Node, NodeRole
from .machines import machine_of
from .report import amount
from .solver import GaveUpError, Program, best_of

# Pairs of layouts, over all meshes, up to which meshes of three axes, or of two, are searched.
_EFFORT = {3: 60_000, 2: 1_000_000}
_CAPACITY = "device_memory_capacity"
_UNITS = {"B": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}


def given_limit(settings: Mapping[str, Any]) -> object:
    """The limit as the user has written it."""
    capacity = settings.get("cost_model", {}).get(_CAPACITY)
    return capacity or settings.get("max_device_memory")


def memory_limit(settings: Mapping[str, Any]) -> float | None:
    """Bytes for each rank, if the user has said."""
    if capacity := settings.get("cost_model", {}).get(_CAPACITY):
        return capacity
    text = settings.get("max_device_memory")
    if text is None:
        return None
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([KMGT]?)I?B\s*", text.upper())
    if not found or not float(found[1]):
        raise StrategyError(
            f"The search at {user_line()} cannot read max_device_memory={text!r}. "
            "Give a positive size such as '28GB'."
        )
    return float(found[1]) * _UNITS[f"{found[2]}B"]


def _meshes(candidates: Candidates) -> list[Mesh]:
    for depth, effort in _EFFORT.items():
        found = meshes(candidates.graph.world, depth)
        if sum(map(candidates.size, found)) <= effort:
            return found
    return meshes(candidates.graph.world, 1)


def _device_memory(device: torch.device) -> float | None:
    if device.type != "cuda":
        return None
    return 0.9 * torch.cuda.get_device_properties(device).total_memory


def _stored(graph: Graph, best: Mapping[Node, Option]) -> dict[str, Layout]:
    """Each free parameter's layout. One that is gathered for use is marked as sharded."""
    stored: dict[str, Layout] = {}
    for node in (node for node in graph.nodes if node.role is not NodeRole.FOLLOWS):
        for read, used in zip(node.reads, best[node].layouts.inputs):
            source = read.node.origin
            if source.parameter is None or source.role is not NodeRole.FREE:
                continue
            while read.node is not source and (signature := read.node.signature):
                cuts = factor_cuts_of(signature, read.output, used)
                read, used = read.node.reads[0], layout_of(signature.inputs[0], cuts, graph.world)
            layout = best[source].layouts.outputs[0]
            gathered = [step.kind for step in plan_redistribution(layout, used)] == ["all_gather"]
            stored.setdefault(source.parameter.name, layout.used_as(used) if gathered else layout)
    return stored


def _quickest(programs: list[Program], limit: float | None) -> dict[Kind, Option] | None:
    try:
        return best_of(programs, limit)
    except GaveUpError as error:
        warnings.warn(
            f"The search at {user_line()} has found no quickest plan within its limit of {error}. "
            "It takes the plan that needs the least memory.",
            stacklevel=1,
        )
        return None


def _smallest(programs: list[Program]) -> dict[Kind, Option] | None:
    try:
        return best_of(programs, None, smallest=True)
    except GaveUpError as error:
        raise StrategyError(
            f"The search at {user_line()} has found no plan within its limit of {error}, although "
            "there may be one. Give some operators a strategy, so that less is left to choose."
        ) from None


def require_fit(graph: Graph | None, rank: Rank, why: str) -> float:
    """With no search, a call must meet the limit as it was traced. Returns the share that it takes.

    `why` is a sentence.
    """
    if not (limit := memory_limit(rank.context.settings)):
        return 0.0
    if graph is None and not rank.context.settings.get("cost_model", {}).get(_CAPACITY):
        # MindSpore programs set it for the allocator, and many of them cannot be traced.
        warnings.warn(
            f"The call at {user_line()} is not checked against max_device_memory: {why} With "
            f"{_CAPACITY} in the cost model's context, that would be an error.",
            stacklevel=1,
        )
        return 0.0
    problem = "cannot be held to"
    if graph:
        prices = Prices(graph, machine_of(rank.context.settings))
        if (needed := prices.total().memory) <= limit:
            return needed / limit
        problem = f"needs {amount(needed)} ({needed:.0f} bytes), and cannot be brought within"
    raise StrategyError(
        f"The call at {user_line()} {problem} the limit of {amount(limit)} on each rank: {why} "
        "Set no limit, or shard it by hand: in semi_auto_parallel mode, or by parallelize's plan."
    )


class Searched(NamedTuple):
    choices: dict[OpKey, Choice]  # for each free operator
    stored: dict[str, Layout]  # for each free parameter
    share: float  # of the user's limit that the plan takes, or 0 if there is none


def search(graph: Graph, rank: Rank) -> Searched:
    """If the user has set no limit, the plan fits in the GPU or else is as small as can be."""
    prices = Prices(graph, machine_of(rank.context.settings))
    limit = memory_limit(rank.context.settings)
    candidates = Candidates(graph, rank)
    programs = [Program(candidates, candidates.on(mesh), prices) for mesh in _meshes(candidates)]

    fitting = _quickest(programs, limit or _device_memory(rank.device))
    plan = fitting or _smallest(programs)
    if plan is None:
        return Searched({}, {}, require_fit(graph, rank, "the search has found no plan."))
    best = {node: plan[kind] for node, kind in candidates.kind_of.items()}
    needed = prices.total({node: option.layouts for node, option in best.items()}).memory
    if limit and needed > limit and not fitting:
        raise StrategyError(
            f"No plan for the call at {user_line()} fits in {amount(limit)} on each of "
            f"{graph.world} ranks. The smallest needs {amount(needed)} ({needed:.0f} bytes) for "
            "parameters, gradients, optimizer state and saved activations. Raise the limit, use "
            "more devices or a smaller batch, or recompute."
        )
    choices = {node.key: o.choice for node, o in best.items() if node.key and o.choice}
    return Searched(choices, _stored(graph, best), needed / limit if limit else 0.0)
