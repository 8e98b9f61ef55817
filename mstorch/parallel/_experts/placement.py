"""Where a model's experts go, given the other sizes."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from math import gcd

from torch import Tensor, nn

from ..._rules.experts.stacks import kept_by
from ..._runtime.base import ParallelError, user_line
from ..._runtime.state import Rank
from ..._runtime.tensor import global_shape
from ..._sharding.layout import Axes, Axis, Cut, Layout, compatible, split_off, unordered
from .._sizes import Sizes
from .._styles import Style, base_of, target_of
from .calls import Routed, routed_of
from .gathering import GatherTokens
from .layers import Layer, find
from .watch import watching

Found = dict[int, tuple[Tensor, Layout]]  # by the tensor's id


class ExpertPlacement:
    """With an `ep_size` of 1, the plan places the experts, and their tokens travel all the same."""

    def __init__(self, root: nn.Module, styles: Mapping[str, Style], sizes: Sizes) -> None:
        self.root, self.size, self.cp_size = root, sizes.ep, sizes.cp
        self.layers = find(root, styles, sizes.ep)

    def layouts(self, world: int, tp_size: int, planned: Found, own_batches: bool) -> Found:
        """With `own_batches`, only the tokens of a routed call can leave their replica."""
        if self.size == 1 or world % self.size:
            return {}
        axes, found = _expert_axes(self.size, tp_size, self.cp_size), Found()
        for layer in self.layers:
            for weight, layout in _spread(self.root, layer, axes, world, planned):
                if own_batches and not layer.is_routed:
                    layout = _for_replicas(layout, tp_size * self.cp_size)
                found.setdefault(id(weight), (weight, layout))
        return found

    def report_if_gathered(self, replica_size: int) -> None:
        stuck = [layer.name for layer in self.layers if not layer.is_routed]
        if stuck and replica_size % self.size:
            warnings.warn(
                f"parallelize at {user_line()}: with local_batches=True, no token can reach the "
                f"experts in {stuck[0]!r} from another replica, since no module takes the tokens, "
                "their experts' indices and their gates. They are gathered for use, as under "
                "fsdp_size. Leave local_batches out to keep them in place.",
                stacklevel=1,
            )

    def refuse_adapters(self, keyword: str, is_copied: Callable[[Tensor], object]) -> None:
        """PEFT adapts a bare parameter by putting back what it has read, which may be a copy."""
        experts = {id(target_of(self.root, layer.name)) for layer in self.layers}
        for name, module in self.root.named_modules():
            is_adapter = "parameter_name" in vars(module) and id(base_of(module)) in experts
            if is_adapter and any(map(is_copied, base_of(module).parameters())):
                raise ParallelError(
                    f"At {user_line()}, the experts in {name!r} have an adapter, which does not "
                    f"work with {keyword}. Leave that out, or adapt only other layers."
                )

    def hook_inputs(self, tp_size: int | None) -> None:
        """For the experts whose code runs operator by operator."""
        axes = _expert_axes(self.size, tp_size or self.size, self.cp_size)
        for layer in (layer for layer in self.layers if self.size > 1 and not layer.is_routed):
            module = target_of(self.root, layer.name)
            if layer.stacked:
                count = global_shape(target_of(module, layer.stacked[0]))[0]
                module.register_forward_pre_hook(GatherTokens(axes, count))
            for member in () if layer.stacked else module.children():
                member.register_forward_pre_hook(GatherTokens(axes))

    def install(self) -> list[Routed]:
        """Call it again when the model has changed. A module with its own `forward` is left."""
        calls = []
        for layer in (layer for layer in self.layers if layer.is_routed):
            if not isinstance(module := target_of(self.root, layer.name), nn.Module):
                continue
            if not (call := routed_of(module)) and inspect.ismethod(module.forward):
                call = vars(module)["forward"] = Routed(module, layer)
            if call:
                call.find_weights()
                calls.append(call)
        return calls

    def watching(self, rank: Rank) -> AbstractContextManager[object]:
        """Around a call of the model. The first one says if experts have left their ranks."""
        if self.size == 1 or rank.world == 1 or not (rank.step and rank.step.first):
            return nullcontext()
        weights = {
            f"{layer.name}.{name}".lstrip("."): weight
            for layer in self.layers
            if (module := target_of(self.root, layer.name)) is not None
            for name, weight in module.named_parameters()
            if weight.ndim > 1 and (name in layer.stacked or not layer.stacked)
        }
        return watching(rank, weights)


def _expert_axes(ep_size: int, tp_size: int, cp_size: int) -> Axes:
    """The nearest ranks that fit the other sizes: first those that share a batch."""
    in_tp = gcd(ep_size, tp_size)
    in_cp = gcd(ep_size // in_tp, cp_size)
    rest = ep_size // in_tp // in_cp
    return unordered([Axis(1, in_tp), Axis(tp_size, in_cp), Axis(tp_size * cp_size, rest)])


def _spread(
    root: nn.Module, layer: Layer, axes: Axes, world: int, planned: Found
) -> Iterator[tuple[Tensor, Layout]]:
    """The layer's weights along `axes`. What the plan does to them goes on along the other axes."""
    if (module := target_of(root, layer.name)) is None:
        return

    def rest_of(weight: Tensor) -> list[Cut]:
        shape = global_shape(weight)
        cuts = () if layer.is_routed or id(weight) not in planned else planned[id(weight)][1].cuts
        left = [split_off(c.axes, axes) * compatible(c.axes + axes) for c in cuts]
        return [*map(Cut.even, shape, left or [()] * len(shape))]

    for name in layer.stacked:
        if isinstance(weight := target_of(module, name), Tensor):
            cuts = rest_of(weight)
            yield weight, Layout(world, [Cut.even(cuts[0].bounds[-1], axes), *cuts[1:]])
    members = [] if layer.stacked else list(module.children())
    for index, member in enumerate(members):
        for weight in (weight for weight in member.parameters() if weight.ndim):
            cuts = rest_of(weight)
            free = next((dim for dim, cut in enumerate(cuts) if not cut.axes), 0)
            cuts[free] = kept_by(Cut.even(len(members), axes), index, cuts[free].bounds[-1])
            yield weight, Layout(world, cuts)


def _for_replicas(layout: Layout, size: int) -> Layout:
    """Experts that no token can reach from another replica are only stored across the replicas."""
    for dim, cut in enumerate(layout.cuts):
        if across := split_off(cut.axes, (Axis(1, size),)):
            within = Cut.even(cut.bounds[-1], split_off(cut.axes, across))
            return layout.with_cut(dim, within).spread_over(across, dim)
    return layout
