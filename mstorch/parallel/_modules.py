"""`parallelize`: tensor and data parallelism for a torch Module that knows nothing of them.

The plan shards the weights, and each operator takes its strategy from its inputs' layouts.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .._runtime import agreement, boundary, options
from .._runtime.dispatch import register_class
from .._runtime.errors import ParallelError, user_line
from .._runtime.operate import moved
from .._runtime.placement import place
from .._runtime.process import position, require_world
from .._runtime.rank import Rank, current
from .._runtime.rule import Strategy
from .._runtime.shard import Shard, held_layout, is_cut, layout_of, tag, whole_shape
from .._runtime.survey import survey
from .._runtime.torch_private import no_dispatch, offer_list_kernels
from .._runtime.tree import map_distinct, map_tensors, tensors_in
from .._sharding.layout import Cut, Layout
from ..common._whole import Whole
from ..common.parameter import Parameter
from . import _hooks, _state
from ._styles import (
    Style,
    copy_axes,
    group_size,
    resolve,
    target_of,
    weight_specs,
)

M = TypeVar("M", bound=torch.nn.Module)
Layouts = list[tuple[Any, Layout | None]]  # parameters, each with its layout if that is known


class TorchParameter(Parameter):
    """A torch Module's parameter that a plan shards. Its `data` and `clone` remain torch's."""

    layerwise_parallel, parallel_optimizer = False, True
    data = Whole.data
    clone: Any = torch.Tensor.clone


register_class(TorchParameter)


def parallelize(
    module: M, plan: Mapping[str, Any] | str, tp_size: int | None = None, *, strict: bool = False
) -> M:
    """Shard `module`'s weights in place as `plan` says, and return it. Every rank must call this.

    `plan` maps `fnmatch` patterns of submodule names to "colwise", "rowwise", another spelling of
    Hugging Face's `tp_plan`, or a strategy. Each run of `tp_size` ranks, by default all, shares
    one copy of the weights, and the copies share the batch. The module then takes global inputs,
    unless `dataset_strategy` is set, and gives the results of one device. With `strict`, an
    operator that would have to gather its inputs and run replicated raises instead.
    """
    if not isinstance(module, torch.nn.Module) or not (isinstance(plan, Mapping) or plan == "auto"):
        raise TypeError(
            f"parallelize at {user_line()} takes a torch.nn.Module and a dict or 'auto', not a "
            f"{type(module).__name__} and {plan!r}."
        )
    rank = current()
    world = rank.options.get("device_num", position(rank)[1])
    if tp_size is not None and (type(tp_size) is not int or tp_size < 1 or world % tp_size):
        raise ParallelError(
            f"parallelize at {user_line()} needs a tp_size that divides the {world} ranks, "
            f"not {tp_size!r}."
        )
    if isinstance(plan, str):
        if tp_size not in (None, world):
            raise ParallelError(f"parallelize at {user_line()}: plan='auto' takes no tp_size.")
        forward = Forward(module)
    else:
        forward = Planned(module, resolve(module, plan), tp_size)
    if strict:
        forward.options["strict"] = True
    # With another device_num the module is only to be explained or verified, which shards copies.
    real = world == position(rank)[1]
    if real:
        require_world(rank)
        _state.compute_buffers(rank, module)
    layouts = forward.layouts(world)
    if real:
        _prepare(rank, module, layouts)
    names = _names(module)
    for tensor, _ in layouts:
        _make_ours(tensor, names[id(tensor)])
    if real:
        with no_dispatch():
            forward.cut(rank)
    forward.install([parameter for parameter, _ in layouts])
    offer_list_kernels(TorchParameter, Shard.result_class)
    return module


def _names(module: torch.nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}


def _make_ours(tensor: Any, name: str) -> None:
    """Change a parameter's or buffer's class in place, so that optimizers and ties keep it."""
    if not isinstance(tensor, Shard):
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        tensor.__class__ = TorchParameter if is_parameter else Shard.result_class
        tensor._agreed = True
        if is_parameter:
            tensor.name = name


def _prepare(rank: Rank, module: torch.nn.Module, layouts: Layouts) -> None:
    """Check all that can fail before anything is sharded."""
    for parameter, layout in layouts:
        foreign = not isinstance(parameter, Shard) and hasattr(parameter, "placements")
        if foreign or (is_cut(parameter) and parameter._layout is not layout):
            name = _names(module)[id(parameter)]
            raise ParallelError(
                f"parallelize at {user_line()} finds {name} already sharded in another layout."
            )
    agreement.same_step(rank, f"shards weights as {[layout for _, layout in layouts]}")
    with no_dispatch():
        boundary.check_values(rank, survey(module))


class Forward:
    """Replaces a module's `forward` by a root call that searches for strategies."""

    mode = "auto_parallel"

    def __init__(self, module: Any) -> None:
        self.module = module
        self.options: dict[str, Any] = {"parallel_mode": self.mode, "whole_by_default": True}
        self.__wrapped__ = module.forward  # Hugging Face reads its signature.
        self.gathers = False  # whether results are gathered

    def layouts(self, world: int) -> Layouts:
        return [(parameter, layout_of(parameter)) for parameter in self.module.parameters()]

    def cut(self, rank: Rank) -> None:
        """Each parameter is sharded at its first use."""

    def install(self, parameters: list[Any]) -> None:
        _state.install(self.module, parameters)
        options.bring(self.module, self.options)
        vars(self.module)["forward"] = self
        if inspect.ismethod(getattr(self.module, "generate", None)):
            vars(self.module)["generate"] = Generate(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        rows = hasattr(self.module, "construct") and not self.module.training
        result = boundary.run_under(self.options, self.module, self.inside, args, kwargs, rows)
        return map_tensors(_gathered, result) if self.gathers else result

    def inside(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


def _gathered(tensor: Any) -> Any:
    if not is_cut(tensor):
        return tensor
    whole = tensor.full_tensor()
    with no_dispatch():
        return tag(whole, Layout.whole(tensor._layout.shape, tensor._layout.world))


class Generate:
    """Replaces a module's `generate`, and gathers each step's logits.

    That is cheaper than sampling from sharded ones, and one rank alone can decode the tokens.
    """

    def __init__(self, forward: Forward) -> None:
        self.forward, self.__wrapped__ = forward, forward.module.generate

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, self.forward.gathers = self.forward.gathers, True
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.forward.gathers = before


class Planned(Forward):
    """A root call that follows the user's plan."""

    mode = "semi_auto_parallel"

    def __init__(self, module: Any, styles: dict[str, Style], tp_size: int | None) -> None:
        super().__init__(module)
        self.styles, self.tp_size = styles, tp_size
        # The root call does not shard the batch of a net that has a strategy.
        self._strategy = Strategy("parallelize", ())
        # A plan with input strategies says itself how to shard the batch.
        self.cuts_batch = tp_size is not None or not any(s.inputs for s in styles.values())
        if tp_size is None and all(style == Style() for style in styles.values()):
            self.tp_size = 1

    def layouts(self, world: int) -> list[tuple[Any, Any]]:
        """The parameters that the plan shards. For a tied one, the first such module decides."""
        found: dict[int, tuple[Any, Layout]] = {}
        for name, style in self.styles.items():
            target = target_of(self.module, name)
            for parameter, spec in weight_specs(
                name, target, style, group_size(self.tp_size, world)
            ):
                layout = Layout(world, map(Cut.even, parameter.shape, spec))
                if layout.axes or world == 1:
                    found.setdefault(id(parameter), (parameter, layout))
        return list(found.values())

    def cut(self, rank: Rank) -> None:
        """Shard the parameters that are not sharded yet; in a dry run, their meta tensors."""
        for parameter, layout in self.layouts(rank.world):
            held = layout_of(parameter)
            if held is layout or (held and held.axes and held.world == rank.world):
                continue
            if rank.shadows:
                twin = rank.shadows.meta(parameter)
                rank.shadows.twins[id(parameter)] = parameter, twin
                parameter = twin
            if isinstance(parameter, Shard):
                place(rank, parameter, layout)

    def install(self, parameters: list[Any]) -> None:
        _hooks.install(self.module, self.styles, self.tp_size)
        super().install(parameters)

    def inside(self, *args: Any, **kwargs: Any) -> Any:
        rank = current()
        if rank.world > 1:
            with no_dispatch():
                if rank.call and rank.call.first:
                    self.cut(rank)
                if self.cuts_batch:
                    args, kwargs = self._share_batch(rank, (args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    def _share_batch(self, rank: Rank, inputs: Any) -> Any:
        """Shard over the data-parallel ranks every input with as many rows as the first."""
        axes = copy_axes(self.tp_size, rank.world)
        length = next((shape[0] for t in tensors_in(inputs) if (shape := whole_shape(t))), 0)
        enough = length * group_size(self.tp_size, rank.world) >= rank.world
        rows = Cut.even(length, axes if enough else ())

        def share(tensor: Any) -> Any:
            held = held_layout(rank, tensor)
            if held.shape[:1] != (length,) or held.cuts[0] == rows:
                return tensor
            if isinstance(tensor, torch.nn.Parameter) or any(cut.axes for cut in held.cuts[1:]):
                return tensor
            return moved(rank, tensor, held.with_cut(0, rows))

        return map_distinct(share, inputs)
