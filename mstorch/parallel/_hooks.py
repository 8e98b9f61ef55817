"""The hooks that redistribute a submodule's inputs or outputs, where its style asks for that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from .._runtime.base import (
    StrategyError,
    map_tensors,
    no_dispatch,
    tensors_in,
    user_line,
    with_tensors,
)
from .._runtime.compiling import compiled_as_operator
from .._runtime.dispatch import redistribute, resolve
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, current, routed
from .._runtime.tensor import global_shape, held_layout, tag
from .._runtime.tensor.dtensor import adopt
from .._sharding.layout import Axis, Cut, Layout, independent, merged
from ._styles import Spec, Style, base_of, copy_axes, group_size, is_table, strategy_specs


def install(root: torch.nn.Module, styles: dict[str, Style], tp_size: int | None) -> None:
    by_sequence = any(style.sequence for style in styles.values())
    for name, module in root.named_modules():
        style = styles.get(name, Style())
        hooks = Hooks(tp_size, name, style)
        if style.inputs or style.sequence:
            module.register_forward_pre_hook(hooks.inputs)
        if by_sequence and style.side == "in":
            module.register_forward_hook(hooks.scatter)
        elif style.gathers or (style.side == "out" and is_table(base_of(module))):
            module.register_forward_hook(hooks.gather)


@dataclass
class Hooks:
    """The hooks of one submodule."""

    tp_size: int | None
    name: str
    style: Style

    @routed
    def inputs(self, module: torch.nn.Module, args: tuple[Any, ...]) -> Any:
        rank = current()
        if rank.world == 1:
            return None
        with no_dispatch():
            tensors = [adopt(rank, tensor) for tensor in tensors_in(args)]
            if self.style.sequence:
                layouts = [self._layout(rank, tensor, True) for tensor in tensors[:1]]
            else:
                size = group_size(self.tp_size, rank.world)
                specs = strategy_specs(base_of(module), self.style, size)[0]
                shapes = [global_shape(tensor) for tensor in tensors]
                layouts = self._by_strategy(rank.world, shapes, specs)
            for i, layout in enumerate(layouts):
                if held_layout(rank, tensors[i]) is not layout:
                    tensors[i] = redistribute(rank, tensors[i], layout)
            return with_tensors(args, tensors)

    def _by_strategy(self, world: int, shapes: list[Any], specs: list[Spec]) -> list[Layout]:
        """The inputs' layouts. Two counts for a longer shape are its first and last dimensions'."""
        specs = [
            (spec[0], *[()] * (len(shape) - 2), spec[1]) if len(spec) == 2 else spec
            for spec, shape in zip(specs, shapes)
        ] + specs[len(shapes) :]
        if [len(spec) for spec in specs] != [len(shape) for shape in shapes[: len(specs)]]:
            raise StrategyError(
                f"{self.name} at {user_line()} cannot use {self.style.inputs} for positional "
                f"inputs of shapes {shapes}. It needs a count for each dimension of each input."
            )
        copies = copy_axes(self.tp_size, world)
        specs = [(merged(copies + spec[0]), *spec[1:]) if spec else () for spec in specs]
        return [Layout(world, map(Cut.even, *pair)) for pair in zip(shapes, specs)]

    def _layout(self, rank: Rank, tensor: Any, by_sequence: bool) -> Layout:
        """Keep the data-parallel sharding; within a group, replicate or shard the sequence."""
        held = held_layout(rank, tensor)
        group = merged([Axis(1, group_size(self.tp_size, rank.world))])
        cuts = [c if independent(c.axes + group) else Cut.even(c.bounds[-1]) for c in held.cuts]
        if by_sequence and len(cuts) > 2 and not cuts[1].axes:
            cuts[1] = Cut.even(held.shape[1], group)
        return Layout(rank.world, cuts)

    @routed
    def _outputs(self, result: Any, by_sequence: bool) -> Any:
        rank = current()
        with no_dispatch():
            return map_tensors(
                lambda t: _redistributed(t, self._layout(rank, t, by_sequence)), result
            )

    def gather(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        return self._outputs(result, False)

    def scatter(self, module: torch.nn.Module, args: Any, result: Any) -> Any:
        return self._outputs(result, True)


@compiled_as_operator
@routed
def _redistributed(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    rank = current()
    tensor = resolve(rank, tensor, layout)
    held = held_layout(rank, tensor)
    return tensor if held is layout else tag(redistribution(rank, held, layout)(tensor), layout)
