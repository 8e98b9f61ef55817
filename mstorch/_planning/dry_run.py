"""Planning a call on shapes alone, for any number of devices, in one process."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._runtime import boundary
from .._runtime.errors import ParallelError, user_line
from .._runtime.guide import Choice, Guide
from .._runtime.inputs import input_layouts
from .._runtime.options import options_of, under
from .._runtime.process import position, require_world
from .._runtime.rank import PER_RANK_MODES, Rank, acting_as, current
from .._runtime.shadows import Shadows
from .._runtime.shard import held_layout
from .._runtime.survey import Survey, survey
from .._runtime.torch_private import KernelsSeeShards, no_dispatch
from .._runtime.transport import Recorder
from .._runtime.tree import map_tensors
from .._sharding.layout import Layout, members
from .._sharding.route import route
from . import group_file, strategy_file
from .costs import Prices, machine_of
from .graph import GraphObserver
from .observer import Observer, observing
from .report import Plan, Stored
from .strategy_file import Operator, Strategies
from .untouched import left_as_it_was


def planned_position(parent: Rank) -> tuple[int, int]:
    """The rank and the number of devices that the context asks a plan for."""
    if parent.mode == "stand_alone" and "device_num" not in parent.options:
        return 0, 1
    index, world = position(parent)
    world = parent.options.get("device_num", world)
    index = parent.options.get("global_rank", index if index < world else 0)
    if index >= world:
        raise ParallelError(
            f"At {user_line()}, global_rank {index} is not below device_num {world}."
        )
    if parent.mode in PER_RANK_MODES and parent.options.get("dataset_strategy") == "full_batch":
        raise ParallelError(
            f"At {user_line()}, full_batch is set in {parent.mode} mode, where every tensor is a "
            "rank's own. Use semi_auto_parallel, or give each rank its rows."
        )
    return index, world


class Rehearsal(NamedTuple):
    rank: Rank
    observer: Any
    found: Survey


def rehearse(
    owner: Any,
    fn: Callable[..., Any],
    inputs: Any,
    options: Mapping[str, Any],
    kind: type[Observer],
    guide: Guide | None = None,
) -> Rehearsal:
    """Run `fn` on shadows as the boundary of `owner`, with `options` over the context."""
    parent, found = current(), survey(owner)
    rank = Rank(
        Recorder(options["global_rank"], options["device_num"]), {**options}, parent.settings
    )
    rank.groups, rank.rehearsal, rank.shadows = dict(parent.groups), True, Shadows(rank)
    rank.guide, observer = guide, kind(rank)
    with acting_as(rank), left_as_it_was(found):
        with no_dispatch():
            args, kwargs = map_tensors(rank.shadows.renew, inputs)
        with observing(rank, observer) as plan, KernelsSeeShards():
            result = boundary.run(owner, fn, args, dict(kwargs))
        training = any(module.training for module in found.modules) or not found.modules
        observer.returned(result, training, [*found.tensors.values()])
    _note_parameters(plan, rank, found)
    return Rehearsal(rank, observer, found)


def _dry_run(net: Any, inputs: Any, kind: type[Observer], strict: bool = False) -> Rehearsal:
    parent = current()
    with under(parent, options_of(net)):
        index, world = planned_position(parent)
        options = {**parent.options, "device_num": world, "global_rank": index}
    options["strict"] = strict or options.get("strict", False)
    return rehearse(net, net, inputs, options, kind)


def _layouts(rank: Rank, found: Survey) -> Iterator[tuple[str, Any, Layout]]:
    with no_dispatch():
        parameters: dict[str, Any] = {
            k: t for k, t in found.tensors.items() if isinstance(t, torch.nn.Parameter)
        }
        twins = [rank.shadows.of(t) if rank.shadows else t for t in parameters.values()]
        layouts = [held_layout(rank, twin) for twin in twins]
    return ((t.name or path, t, layout) for (path, t), layout in zip(parameters.items(), layouts))


def _note_parameters(plan: Plan, rank: Rank, found: Survey) -> None:
    plan.parameters = [
        Stored(name, layout, tensor.element_size(), getattr(tensor, "_is_state", False))
        for name, tensor, layout in _layouts(rank, found)
    ]
    plan.parameter_bytes_per_rank = sum(
        prod(layout.local_shape(rank.index)) * itemsize
        for _, layout, itemsize, is_state in plan.parameters
        if not is_state
    )


def explain(net: Any, *inputs: Any, strict: bool = False, **keywords: Any) -> Plan:
    """The plan of `net(*inputs)` under the context, from a dry run on shapes.

    It needs no process group and no parameter memory, and leaves the net as it was. The inputs
    are whole unless `dataset_strategy` was set. Backward is in the plan if the net runs it.
    With `strict`, an operator that has no rule for its cut inputs is an error.
    """
    rank, observer, _ = _dry_run(net, (inputs, keywords), GraphObserver, strict)
    plan, graph = observer.plan, observer.graph
    cost = Prices(graph, machine_of(rank.settings)).total({n: n.traced for n in graph.nodes})
    plan.seconds, plan.memory_per_rank = cost.seconds, round(cost.memory)
    return plan


def compile_net(net: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns each parameter that the call would cut, with its layout."""
    rank, observer, found = _dry_run(net, (tuple(args), dict(kwargs)), Observer)
    if rank.spread and hasattr(net, "construct"):
        layouts = {name: layout for name, _, layout in _layouts(rank, found)}
        layouts = {**_named_inputs(rank, net, args), **layouts}
        net.parameter_layout_dict = {n: _described(t, rank.index) for n, t in layouts.items()}
    save_plan(current(), net, observer.plan)
    save_strategies(current(), rank, found, observer.plan)
    save_group(rank, found)
    return [(parameter, layout) for _, parameter, layout in _layouts(rank, found) if layout.axes]


def _named_inputs(rank: Rank, net: Any, args: Sequence[Any]) -> dict[str, Layout]:
    names = inspect.getfullargspec(net.construct).args[1:]
    given = [(i, arg) for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
    if len(given) != len(args):
        return {}
    with no_dispatch():
        return dict(zip(names, input_layouts(rank, [arg for _, arg in given], False)))


def _described(layout: Layout, index: int) -> tuple[Any, ...]:
    """An entry of `parameter_layout_dict`. The last field names the group that shards it."""
    group = ""
    if layout.in_use:
        peers = members(route(layout, layout.in_use)[0].axes, index)
        layout, group = layout.in_use, f"{len(peers)}-{peers[0]}"
    uniform = all(len({b - a for a, b in zip(c.bounds, c.bounds[1:])}) == 1 for c in layout.cuts)
    shape = list(layout.local_shape(index))
    return list(layout.device_matrix), list(layout.tensor_map), shape, 0, uniform, group


def save_plan(rank: Rank, net: Any, plan: Plan) -> None:
    """Honour `save_graphs`."""
    if rank.settings.get("save_graphs"):
        folder = Path(rank.settings.get("save_graphs_path", "."))
        folder.mkdir(parents=True, exist_ok=True)
        name = getattr(net, "__name__", type(net).__name__).strip("<>")
        (folder / f"plan_{name}_rank{plan.rank}.txt").write_text(f"{plan}\n", encoding="utf-8")


def save_group(rank: Rank, found: Survey) -> None:
    """Honour `group_ckpt_save_file` and GROUP_INFO_FILE."""
    path = group_file.path_for(rank.options)
    if path and (parameters := [(tensor, layout) for _, tensor, layout in _layouts(rank, found)]):
        group_file.write(path, rank, parameters)


def save_strategies(writer: Rank, rank: Rank, found: Survey, plan: Plan) -> None:
    """Honour `strategy_ckpt_config`. What the program's other nets have saved there stays."""
    if not (path := strategy_file.path_for(rank.options, "save")):
        return
    saved = writer.guides.setdefault(Strategies, {})
    content = saved.setdefault((Path(path).resolve(), rank.world), Strategies(rank.world))
    layouts = {name: (tensor, layout) for name, tensor, layout in _layouts(rank, found)}
    for name, (tensor, layout) in layouts.items():
        # State that no update has met yet will be cut like its parameter.
        weight = layouts.get(name.partition(".")[2]) if getattr(tensor, "_is_state", 0) else None
        content.parameters[name] = (
            weight[1] if weight and weight[1].shape == layout.shape else layout
        )
    for op in plan.ops:
        if op.turn and op.layouts:
            content.operators[op.turn] = Operator(op.name, op.source, Choice.of(op.layouts.inputs))
    strategy_file.write(path, content)


@contextmanager
def recorded(rank: Rank, net: Any) -> Iterator[None]:
    """Save the plan of a net's first real call."""
    if rank.observer or net in rank.recorded:
        yield
        return
    if rank.mode != "stand_alone":
        require_world(rank)
    rank.recorded.add(net)
    with observing(rank) as plan:
        yield
    _note_parameters(plan, rank, survey(net))
    save_plan(rank, net, plan)
