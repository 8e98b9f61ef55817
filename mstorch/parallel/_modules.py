"""`parallelize`: tensor and data parallelism for a torch Module that knows nothing of them.

The plan shards the weights, and each operator takes its strategy from its inputs' layouts.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .._planning.auto_sharding import call_root
from .._released import rename
from .._runtime.base import ParallelError, map_tensors, no_dispatch, user_line
from .._runtime.base.torch_private import has_multi_grad_hook, offer_list_kernels, tensor_hooks
from .._runtime.data_parallel import refuse_wrapper
from .._runtime.dispatch import Strategy, place
from .._runtime.state import Rank, current, position, require_world
from .._runtime.step import bring, reachable, root_call, shard_batch
from .._runtime.tensor import (
    ShardedTensor,
    consistency,
    dtensor,
    is_sharded,
    layout_of,
    meta,
    tag,
)
from .._sharding.layout import Cut, Layout
from ..common import _optimizer_state, _pickling
from ..common._global import GlobalTensor
from ..common.parameter import Parameter
from . import _guards, _hooks, _state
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
    data = GlobalTensor.data
    clone: Any = torch.Tensor.clone


_pickling.allow_loading(TorchParameter)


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
    world = rank.config.options.get("device_num", position(rank)[1])
    if tp_size is not None and (type(tp_size) is not int or tp_size < 1 or world % tp_size):
        raise ParallelError(
            f"parallelize at {user_line()} needs a tp_size that divides the {world} ranks, "
            f"not {tp_size!r}."
        )
    if world > 1:
        _guards.refuse_wrapped(module)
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
            forward.shard(rank)
            root_call.move_to_device(rank, reachable(module), may_shard=True)
    forward.install()
    return module


def _names(module: torch.nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}


def _make_ours(tensor: Any, name: str) -> None:
    """Change a parameter's or buffer's class in place, so that optimizers and ties keep it."""
    if not isinstance(tensor, ShardedTensor):
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        tensor.__class__ = TorchParameter if is_parameter else ShardedTensor.result_class
        tensor._state.agreed = True
        if is_parameter:
            tensor.name = name
        hooks = tensor_hooks(tensor)
        for key, hook in list(hooks.items()):  # Each keeps its handle, and now sees global values.
            hooks[key] = hooks.pop(tensor.register_hook(hook).id)


def _prepare(rank: Rank, module: torch.nn.Module, layouts: Layouts) -> None:
    """Check all that can fail before anything is sharded."""
    for parameter, layout in layouts:
        foreign = not isinstance(parameter, ShardedTensor) and hasattr(parameter, "placements")
        if foreign or (is_sharded(parameter) and parameter._layout is not layout):
            name = _names(module)[id(parameter)]
            raise ParallelError(
                f"parallelize at {user_line()} finds {name} already sharded in another layout."
            )
        if has_multi_grad_hook(parameter) and not is_sharded(parameter):
            raise ParallelError(
                f"parallelize at {user_line()} finds a hook from register_multi_grad_hook, which "
                "waits for autograd nodes that sharding replaces. Register it afterwards."
            )
    consistency.same_step(rank, f"shards weights as {[layout for _, layout in layouts]}")
    with no_dispatch():
        root_call.check_values(rank, reachable(module))


class Forward:
    """Replaces a module's `forward` by a root call that searches for strategies."""

    mode = "auto_parallel"

    def __init__(self, module: Any) -> None:
        self.module = module
        self.options: dict[str, Any] = {"parallel_mode": self.mode, "full_batch_by_default": True}
        self.__wrapped__ = module.forward  # Hugging Face reads its signature.
        self.gathers = False  # whether results are gathered
        self.changes = _guards.Changes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The process that unpickles a module may never have called `parallelize`."""
        self.changes = _guards.Changes(seen=True)  # An older pickle gets its guards when called.
        vars(self).update(state)
        self.announce()

    def announce(self) -> None:
        bring(self.module, rename(self.options))
        offer_list_kernels(TorchParameter, ShardedTensor.result_class)
        _optimizer_state.watch_all_optimizers()
        _guards.watch_registrations()

    def layouts(self, world: int) -> Layouts:
        return [(parameter, layout_of(parameter)) for parameter in self.module.parameters()]

    def shard(self, rank: Rank) -> None:
        """Each parameter is sharded at its first use."""

    def install(self) -> None:
        self.announce()
        self.guard()
        vars(self.module)["forward"] = self
        if inspect.ismethod(getattr(self.module, "generate", None)):
            vars(self.module)["generate"] = Generate(self)

    def guard(self) -> None:
        _state.install(self.module)
        _guards.install(self.module, self.changes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.changes.seen and not ((rank := current()).step or rank.config.is_trial):
            # As in a first call, the ranks compare the new weights, and the plan shards them.
            self.changes.seen = False
            rank.caches[root_call.KnownRoots].pop(self.module, None)
            self.guard()
        rows = hasattr(self.module, "construct") and not self.module.training
        result = call_root(self.module, self.inside, args, kwargs, rows, self.options)
        return map_tensors(_gathered, result) if self.gathers else result

    def inside(self, *args: Any, **kwargs: Any) -> Any:
        if consistency.is_first_call(rank := current()) and rank.world > 1:
            refuse_wrapper()  # It may have wrapped the module before `parallelize`.
        return self.__wrapped__(*args, **kwargs)


def _gathered(tensor: Any) -> Any:
    if not is_sharded(tensor):
        return tensor
    full = tensor.full_tensor()
    with no_dispatch():
        return tag(full, Layout.replicated(tensor._layout.shape, tensor._layout.world))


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
            if (target := target_of(self.module, name)) is None:
                continue
            for parameter, spec in weight_specs(
                name, target, style, group_size(self.tp_size, world)
            ):
                layout = Layout(world, map(Cut.even, parameter.shape, spec))
                if layout.axes or world == 1:
                    found.setdefault(id(parameter), (parameter, layout))
        return list(found.values())

    def shard(self, rank: Rank) -> None:
        """Shard the parameters that are not sharded yet; in a dry run, their meta tensors."""
        for parameter, layout in self.layouts(rank.world):
            held = layout_of(parameter)
            if held is layout or (held and held.axes and held.world == rank.world):
                continue
            if rank.is_dry_run:
                parameter = meta.new_twin(rank, parameter)
            elif not (isinstance(parameter, ShardedTensor) or dtensor.is_dtensor(parameter)):
                _make_ours(parameter, _names(self.module)[id(parameter)])
            if isinstance(parameter, ShardedTensor):
                place(rank, parameter, layout)

    def install(self) -> None:
        _hooks.install(self.module, self.styles, self.tp_size)
        super().install()

    def inside(self, *args: Any, **kwargs: Any) -> Any:
        rank = current()
        if rank.world > 1:
            with no_dispatch():
                if rank.step and rank.step.first:
                    self.shard(rank)
                if self.cuts_batch:
                    args, kwargs = shard_batch(
                        rank, (args, kwargs), copy_axes(self.tp_size, rank.world)
                    )
        return super().inside(*args, **kwargs)
