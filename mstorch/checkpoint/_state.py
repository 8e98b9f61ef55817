"""What makes up the state of a job: the net's, the optimizers' and the random generators'."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._runtime.base import no_dispatch, user_line
from .._runtime.state import Rank, current, position, process_group, resumable
from .._runtime.tensor import generator, layout_of
from ..amp._scaling import ScalerState
from ..dataset._resume import EpochCount
from ..nn.wrap.loss_scale import ScaleLink
from ..ops.operations._seeds import DrawCount
from ..ops.primitive import Primitive

Optimizer = torch.nn.Module | torch.optim.Optimizer  # MindSpore's optimizers are Cells.
Optimizers = Optimizer | Sequence[Optimizer | None] | None


def connected() -> Rank:
    rank = current()
    if position(rank)[1] > 1:
        process_group.join(rank)
    return rank


def optimizers(net: Any, given: Any) -> dict[str, Any]:
    """The optimizers by the names of their sections. It checks the types of both arguments."""
    items = list(given) if isinstance(given, (list, tuple)) else [given]
    items = [item for item in items if item is not None]
    if not isinstance(net, torch.nn.Module):
        raise TypeError(f"The net at {user_line()} is a {type(net).__name__}, not a Module.")
    for item in items:
        if not isinstance(item, (torch.nn.Module, torch.optim.Optimizer)):
            raise TypeError(f"The optimizer at {user_line()} is a {type(item).__name__}.")
    return {f"optimizer{i or ''}": item for i, item in enumerate(items)}


def parameter_groups(net: torch.nn.Module, optimizer: Any) -> list[dict[str, Any]]:
    """A torch optimizer's parameters by their paths in the net, or else by their places."""
    paths = {id(parameter): path for path, parameter in net.named_parameters()}
    return [
        {paths.get(id(p), f"{g}/{i}"): p for i, p in enumerate(group["params"])}
        for g, group in enumerate(optimizer.param_groups)
    ]


def optimizer_state(net: torch.nn.Module, optimizer: Any) -> dict[str, Any]:
    """For torch's optimizers, the form is that of DCP's `get_optimizer_state_dict`."""
    if isinstance(optimizer, torch.nn.Module):
        return optimizer.state_dict(keep_vars=True)
    groups, state = parameter_groups(net, optimizer), optimizer.state
    return {
        "state": {path: state[p] for group in groups for path, p in group.items() if p in state},
        "param_groups": [
            {**settings, "params": list(group)}
            for settings, group in zip(optimizer.param_groups, groups)
        ],
    }


def is_layerwise(rank: Rank, tensor: Any) -> bool:
    """Whether each rank has its own part of a tensor that the user has sharded by hand."""
    marked = getattr(tensor, "layerwise_parallel", False)
    return marked and not rank.config.global_view and layout_of(tensor) is None


def _draw_counts_in(net: torch.nn.Module) -> set[resumable.Resumable]:
    members = (value for module in net.modules() for value in vars(module).values())
    operators = (vars(member) for member in members if isinstance(member, Primitive))
    return {attributes["_count"] for attributes in operators if "_count" in attributes}


def _seeded_state(rank: Rank, net: torch.nn.Module) -> dict[str, Any]:
    """All that decides the next draws of seeded operators, and the next order of data sets."""
    settings, streams = rank.context.settings, rank.context.streams
    return {
        "seeds": {name: settings[name] for name in ("seed", "dataset_seed") if name in settings},
        # A function with a seed has a stream of that name and seed.
        "functions": [
            (*key, count)
            for key, count in streams.items()
            if isinstance(key, tuple) and isinstance(key[0], str)
        ],
        "operators": [*resumable.states_of(rank, DrawCount, _draw_counts_in(net)).items()],
        "data": [*resumable.states_of(rank, EpochCount).items()],
    }


def _set_seeded_state(rank: Rank, net: torch.nn.Module, state: dict[str, Any]) -> None:
    rank.context.settings.update(state["seeds"])
    rank.context.streams.clear()
    for name, seed, count in state["functions"]:
        rank.context.streams.put((name, seed), count)
    resumable.restore_states(rank, DrawCount, dict(state["operators"]), _draw_counts_in(net))
    resumable.restore_states(rank, EpochCount, dict(state["data"]))


def generators(
    rank: Rank, net: torch.nn.Module | None
) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and set each global generator, or with a net all that its steps draw from."""
    found: dict[str, Any] = {
        "torch": (partial(generator.lasting_state, rank), torch.set_rng_state),
        "numpy": (np.random.get_state, np.random.set_state),
        "python": (random.getstate, random.setstate),
    }
    if rank.device.type == "cuda" or torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    if net is not None:
        found["seeded"] = partial(_seeded_state, rank, net), partial(_set_seeded_state, rank, net)
    return found


def generator_states(rank: Rank, net: torch.nn.Module | None = None) -> dict[str, Any]:
    with no_dispatch():
        return {name: get() for name, (get, _) in generators(rank, net).items()}


def set_generator_states(
    rank: Rank, states: Mapping[str, Any], net: torch.nn.Module | None = None
) -> None:
    with no_dispatch():
        for name, (_, setter) in generators(rank, net).items():
            if name in states:
                setter(states[name])


def loss_scales(rank: Rank, optimizers: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the optimizers' training steps, by section, and those of free-standing scalers."""
    found: dict[str, Any] = {name: ScaleLink.of(item).get() for name, item in optimizers.items()}
    found["scalers"] = [*resumable.states_of(rank, ScalerState).items()]
    return {name: state for name, state in found.items() if state}


def set_loss_scales(rank: Rank, optimizers: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for name in optimizers.keys() & saved.keys():
        ScaleLink.of(optimizers[name]).set(saved[name])
    resumable.restore_states(rank, ScalerState, dict(saved.get("scalers", ())))
