"""What makes up the state of a job: the net's, the optimizers' and the random generators'."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._runtime.base import user_line
from .._runtime.state import Rank, current, position, process_group
from .._runtime.tensor import layout_of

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


def generators(rank: Rank) -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """How to get and set the state of each global generator."""
    found: dict[str, Any] = {
        "torch": (torch.get_rng_state, torch.set_rng_state),
        "numpy": (np.random.get_state, np.random.set_state),
        "python": (random.getstate, random.setstate),
    }
    if rank.device.type == "cuda" or torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state, torch.cuda.set_rng_state
    return found
