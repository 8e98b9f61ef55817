"""Layout constraints on the inputs, outputs and parameters of a function, as `shard` sets."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._rules.pointwise.constraint import constrain
from .._runtime.base import StrategyError, user_line
from .._runtime.state import current
from .._sharding.named import Layout
from .primitive import Primitive


class Edge(Primitive):
    """Redistributes a tensor to the layout of a strategy's entry, if there is an entry."""

    def __init__(self, name: str, entry: Any) -> None:
        super().__init__(name)
        self.shard(None if entry is None else (entry,))

    def __call__(self, value: Any) -> Any:
        if (
            self._strategy is None
            or not isinstance(value, torch.Tensor)
            or not current().config.global_view
        ):
            return value
        return self._run(constrain, value)


def _edges(name: str, strategy: Any) -> tuple[Edge, ...]:
    entries = strategy if isinstance(strategy, tuple) else [strategy]
    if entries is not strategy or not all(
        isinstance(e, (tuple, Layout, type(None))) for e in entries
    ):
        raise TypeError(
            f"shard at {user_line()} cannot use {strategy!r} as {name}. It takes a tuple with a "
            "tuple of ints, a Layout or None for each tensor, as in ((4, 1), None)."
        )
    return tuple(Edge(f"{name}[{i}]", entry) for i, entry in enumerate(entries))


def _planned(fn: Any, plan: Any) -> tuple[tuple[Any, Edge], ...]:
    if not isinstance(plan, dict) or (plan and not isinstance(fn, torch.nn.Module)):
        raise TypeError(f"shard at {user_line()}: parameter_plan is a dict, and needs a Cell.")
    paths = dict(fn.named_parameters()) if plan else {}
    known = paths | {parameter.name: parameter for parameter in paths.values()}
    pairs = []
    for key, entry in plan.items():
        name = key.removeprefix("self.")
        # The key may start at the cell's owner, which need not have named the cell yet.
        parameter = known.get(name, paths.get(name.partition(".")[2]))
        if parameter is None:
            warnings.warn(
                f"shard at {user_line()} ignores {key!r}: the parameters are {list(paths)}.",
                stacklevel=4,
            )
        else:
            pairs.append((parameter, Edge(f"parameter_plan[{key!r}]", entry)))
    return tuple(pairs)


class Sharded(tuple[Any, ...]):
    """The constraints of one function: on its inputs, its outputs and its parameters."""

    @staticmethod
    def of(fn: Any, in_strategy: Any, out_strategy: Any, parameter_plan: Any) -> Sharded:
        outputs = None if out_strategy is None else _edges("out_strategy", out_strategy)
        planned = _planned(fn, {} if parameter_plan is None else parameter_plan)
        return Sharded((_edges("in_strategy", in_strategy), outputs, planned))

    def call(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        inputs, outputs, planned = self
        for parameter, edge in planned:
            if getattr(parameter, "_layout", None) is None:
                edge(parameter)
        result = fn(*_through(inputs, args, "inputs"), **kwargs)
        if outputs is None:
            return result
        if isinstance(result, (tuple, list)):
            return type(result)(_through(outputs, result, "outputs"))
        return _through(outputs, [result], "outputs")[0]


def _through(edges: Sequence[Edge], values: Sequence[Any], side: str) -> list[Any]:
    """Apply the constraints, of which there is one for each value or one for each tensor."""
    places = [i for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
    if len(edges) == len(values):
        places = list(range(len(values)))
    elif len(edges) != len(places) and current().config.global_view:
        raise StrategyError(
            f"The sharded call at {user_line()} has {len(values)} {side}, "
            f"and a strategy for {len(edges)}."
        )
    edge_at = dict(zip(places, edges))
    return [edge_at[i](value) if i in edge_at else value for i, value in enumerate(values)]
