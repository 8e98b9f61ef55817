"""Each stage's time and memory, from a dry run that has played them all."""

from __future__ import annotations

from math import prod

from .._runtime.pipeline import Schedule
from .._runtime.step import Reachable
from .costs import Prices
from .dry_run import DryRun
from .graph import GraphObserver
from .machines import Machine
from .report import parameter_bytes


def _price(run: DryRun[GraphObserver], stage: int, machine: Machine, states: float) -> None:
    """The graph has the activations up to the first backward: with 1F1B, of one micro-batch."""
    observer, schedule = run.observer.stages[stage], run.observer.schedule
    assert isinstance(observer, GraphObserver)
    graph = observer.finished(run.result, Reachable(modules=run.found.modules))
    graph.states = states
    prices = Prices(graph, machine)
    cost, plan = prices.total(), observer.plan
    weights = (node for node in graph.nodes if node.parameter is not None)
    upkeep = sum(prices.work(node, node.traced).memory for node in weights)
    plan.seconds = cost.seconds
    plan.memory_per_rank = round(upkeep + (cost.memory - upkeep) * _held(schedule, stage))


def _held(schedule: Schedule | None, stage: int) -> float:
    if schedule is None or schedule.name == "gpipe":
        return 1
    return schedule.most_held(stage) / len({action.chunk for action in schedule.table[stage]})


def price_stages(run: DryRun[GraphObserver], machine: Machine, states: float) -> None:
    plan = run.observer.plan
    for stage, own in enumerate(plan.stages):
        _price(run, stage, machine, states)
        own.parameters = [p for p in plan.parameters if prod(p.layout.local_shape(own.rank))]
        own.parameter_bytes_per_rank = parameter_bytes(own.parameters, own.rank)
    plan.memory_per_rank = next(own for own in plan.stages if own.rank == plan.rank).memory_per_rank
    plan.seconds = max(own.seconds for own in plan.stages) / (1 - plan.bubble)
