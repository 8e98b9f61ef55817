"""What a call's layouts are written to: its plan, its strategy file and its group file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch

from .._runtime.base import no_dispatch
from .._runtime.dispatch import Choice
from .._runtime.state import Rank
from .._runtime.tensor import held_layout, is_optimizer_state, meta
from .._sharding.layout import Layout
from . import group_file, strategy_file
from .report import Plan, Stored, parameter_bytes
from .strategy_file import Operator, Strategies

Tensors = Mapping[str, torch.Tensor]  # by their paths in the net


def parameter_layouts(rank: Rank, tensors: Tensors) -> list[tuple[str, torch.Tensor, Layout]]:
    with no_dispatch():
        return [
            (getattr(t, "name", None) or path, t, held_layout(rank, meta.twin(rank, t)))
            for path, t in tensors.items()
            if isinstance(t, torch.nn.Parameter)
        ]


def note_parameters(plan: Plan, rank: Rank, tensors: Tensors) -> None:
    plan.parameters = [
        Stored(name, layout, tensor.element_size(), is_optimizer_state(tensor))
        for name, tensor, layout in parameter_layouts(rank, tensors)
    ]
    plan.parameter_bytes_per_rank = parameter_bytes(plan.parameters, rank.index)


def save_plan(rank: Rank, net: object, plan: Plan) -> None:
    """Honour `save_graphs`."""
    if rank.context.settings.get("save_graphs"):
        folder = Path(rank.context.settings.get("save_graphs_path", "."))
        folder.mkdir(parents=True, exist_ok=True)
        name = getattr(net, "__name__", type(net).__name__).strip("<>")
        (folder / f"plan_{name}_rank{plan.rank}.txt").write_text(f"{plan}\n", encoding="utf-8")


def save_group(rank: Rank, tensors: Tensors) -> None:
    """Honour `group_ckpt_save_file` and GROUP_INFO_FILE."""
    path = group_file.path_for(rank.config.options)
    if path and (parameters := [entry[1:] for entry in parameter_layouts(rank, tensors)]):
        group_file.write(path, rank, parameters)


class _SavedStrategies(dict[tuple[Path, int], Strategies]):
    """By file and number of devices."""


def save_strategies(writer: Rank, rank: Rank, tensors: Tensors, plan: Plan) -> None:
    """Honour `strategy_ckpt_config`. What the program's other nets have saved there stays."""
    if not (path := strategy_file.path_for(rank.config.options, "save")):
        return
    saved = writer.caches[_SavedStrategies]
    content = saved.setdefault((Path(path).resolve(), rank.world), Strategies(rank.world))
    layouts = {name: (tensor, layout) for name, tensor, layout in parameter_layouts(rank, tensors)}
    for name, (tensor, layout) in layouts.items():
        # State that no update has met yet will be sharded like its parameter.
        weight = layouts.get(name.partition(".")[2]) if is_optimizer_state(tensor) else None
        follows = weight is not None and weight[1].shape == layout.shape
        content.parameters[name] = weight[1] if weight and follows else layout
    for op in (op for each in (plan, *plan.stages) for op in each.ops):
        if op.key and op.layouts:
            content.operators[op.key] = Operator(op.name, op.source, Choice.of(op.layouts.inputs))
    strategy_file.write(path, content)
