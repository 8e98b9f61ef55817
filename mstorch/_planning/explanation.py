"""`explain` and `compile`: the plan of a call under the context, from a dry run."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from .._runtime.base import Args, Kwargs, no_dispatch
from .._runtime.capture import captured_in
from .._runtime.state import Rank, current, position
from .._runtime.step import input_layouts, options_of, root_call
from .._sharding.layout import Layout, members
from .._sharding.redistribution import plan_redistribution
from .._sharding.stages import within_stage
from .auto_sharding import planner
from .costs import Prices
from .dry_run import DryRun, W, planned_position
from .graph import GraphObserver
from .machines import machine_of
from .observer import PlanWriter
from .open_sizes import with_open_sizes
from .report import Plan
from .saving import parameter_layouts, save_group, save_plan, save_strategies
from .stages import price_stages


def _dry_run(net: Any, args: Args, kwargs: Kwargs, kind: type[W], strict: bool) -> DryRun[W]:
    parent = current()
    with parent.under(options_of(net)):
        index, world = planned_position(parent)
        options = {**parent.config.options, "device_num": world, "global_rank": index}
        options["strict"] = strict or parent.config.strict

    def attempt(inputs: tuple[Args, Kwargs]) -> DryRun[W]:
        call = root_call.RootCall(net, net, *inputs)
        run = DryRun(call, options, kind, planner)
        again = run.has_hidden_strategy and run.rank.config.dataset_strategy == "full_batch"
        return DryRun(call, {**options, "keeps_batch": True}, kind, planner) if again else run

    return with_open_sizes(attempt, (args, kwargs), net, world)


def explain(net: Callable[..., Any], *inputs: Any, strict: bool = False, **keywords: Any) -> Plan:
    """List what `net(*inputs, **keywords)` would compute and send, from a dry run on shapes.

    It plans for the context's `device_num` in one process, needs no memory for parameters, and
    leaves the net as it was.

    Args:
        net: A Cell, a parallelized Module or a function. Backward is in the plan if it runs
            backward, as a training step does.
        inputs: The global batch, unless `dataset_strategy` was set. Sizes that an input leaves
            open get a length that the number of devices divides, if the net allows.
        strict: Whether an operator that has no rule for its sharded inputs is an error.
        keywords: Passed to `net`.

    Returns:
        A `Plan`, which prints as a table and has `to_html(path)`. It has `ops`, `collectives`,
        `bytes_per_rank`, `flops_per_rank` and `parameter_bytes_per_rank`, and the estimates
        `memory_per_rank` and `seconds`.

    Example:
        >>> import torch, mstorch as ms
        >>> ms.set_auto_parallel_context(device_num=64)
        >>> with torch.device("meta"):
        ...     model = torch.nn.Sequential(torch.nn.Linear(8192, 8192, bias=False))
        >>> plan = ms.explain(ms.parallelize(model, {"0": "rowwise"}), torch.empty(4, 8192))
        >>> plan.parameter_bytes_per_rank // 2**20, [step.kind for step in plan.collectives]
        (4, ['all_reduce'])
    """
    run = _dry_run(net, inputs, keywords, GraphObserver, strict)
    plan, graph = run.observer.plan, run.observer.finished(run.result, run.found)
    plan._notes = sorted(captured.refusals) if (captured := captured_in(net)) else ()
    machine = machine_of(run.rank.context.settings)
    if plan.stages:
        price_stages(run, machine, graph.states)
    else:
        cost = Prices(graph, machine).total()
        plan.seconds, plan.memory_per_rank = cost.seconds, round(cost.memory)
    return plan


def compile_net(net: Any, args: Args, kwargs: Kwargs) -> list[tuple[torch.Tensor, Layout]]:
    """Returns each parameter that the call would shard, with its layout."""
    if not (args or kwargs) and hasattr(net, "get_inputs"):
        args = net.get_inputs() or ()
    run = _dry_run(net, tuple(args), kwargs, PlanWriter, False)
    rank, tensors, plan = run.rank, run.found.tensors, run.observer.plan
    parameters = parameter_layouts(rank, tensors)
    if rank.config.global_view and hasattr(net, "construct"):
        layouts = _named_inputs(rank, net, run.args)
        layouts |= {name: layout for name, _, layout in parameters}
        net.parameter_layout_dict = {n: _described(t, rank.index) for n, t in layouts.items()}
        if plan.stages and position(current())[1] == 1:
            own = (None, rank.index * len(plan.stages) // rank.world)
            homes = {name: within_stage(layout, len(plan.stages)) for name, _, layout in parameters}
            vars(net)["_on_other_stages"] = {
                n for n, at in homes.items() if at and at[0] not in own
            }
    save_plan(current(), net, plan)
    save_strategies(current(), rank, tensors, plan)
    save_group(rank, tensors)
    return [(parameter, layout) for _, parameter, layout in parameters if layout.axes]


def _named_inputs(rank: Rank, net: Any, args: Args) -> dict[str, Layout]:
    names = inspect.getfullargspec(net.construct).args[1:]
    if not all(isinstance(arg, torch.Tensor) for arg in args):
        return {}
    with no_dispatch():
        return dict(zip(names, input_layouts(rank, args, False)))


def _described(layout: Layout, index: int) -> tuple[Any, ...]:
    """An entry of `parameter_layout_dict`. The last field names the group that shards it."""
    group = ""
    if layout.in_use:
        peers = members(plan_redistribution(layout, layout.in_use)[0].axes, index)
        layout, group = layout.in_use, f"{len(peers)}-{peers[0]}"
    uniform = all(len({b - a for a, b in zip(c.bounds, c.bounds[1:])}) == 1 for c in layout.cuts)
    shape = list(layout.local_shape(index))
    return list(layout.device_matrix), list(layout.tensor_map), shape, 0, uniform, group
