"""A root call that follows the user's plan."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn

from .._runtime.base import Args, Function, Kwargs, no_dispatch
from .._runtime.data_parallel import dropping_weights, form_in_use
from .._runtime.dispatch import Strategy, place
from .._runtime.state import Rank, current
from .._runtime.step import shard_batch
from .._runtime.tensor import Role, ShardedTensor, dtensor, global_shape, layout_of, meta
from .._sharding.layout import Cut, Layout
from ..common._torch_parameter import TorchParameter, make_ours, names_in
from . import _hooks, _sequences
from ._experts import ExpertPlacement, Found
from ._forward import Forward, Layouts
from ._fully_sharded import WeightSharding, bucket_bytes
from ._sizes import Sizes, Storage
from ._styles import Style, copy_axes, group_size, is_table, target_of, weight_specs

T = TypeVar("T")


class Planned(Forward):
    """The plan shards the weights, and each operator takes its strategy from its inputs."""

    mode = "semi_auto_parallel"
    reads_tables_in_place = True
    cp_size = ep_size = pp_size = 1  # in older pickles
    experts: ExpertPlacement | None = None
    has_own_batches = False

    def __init__(
        self, module: Any, styles: dict[str, Style], sizes: Sizes, storage: Storage
    ) -> None:
        super().__init__(module, storage)
        self.styles, self.tp_size, self.cp_size, self.ep_size = styles, sizes.tp, sizes.cp, sizes.ep
        # The root call does not shard the batch of a net that has a strategy.
        self._strategy = Strategy("parallelize", ())
        # A plan with input strategies says itself how to shard the batch.
        self.shards_batch = sizes.tp is not None or not any(s.inputs for s in styles.values())
        if sizes.tp is None and all(style == Style() for style in styles.values()):
            self.tp_size = 1
        self.experts = ExpertPlacement(module, styles, sizes)

    @property
    def replica_size(self) -> int | None:
        """How many neighbouring ranks share a part of the batch; None for all."""
        return self.tp_size and self.tp_size * self.cp_size

    def _planned(self, world: int) -> Found:
        """The tensors that the plan shards. For a tied one, the first such module decides."""
        found: Found = {}
        for name, style in self.styles.items():
            if (target := target_of(self.module, name)) is None:
                continue
            for parameter, spec in weight_specs(
                name, target, style, group_size(self.tp_size, world)
            ):
                layout = Layout(world, map(Cut.even, global_shape(parameter), spec))
                if layout.axes or world == 1:
                    found.setdefault(id(parameter), (parameter, layout))
        if self.experts:
            size = group_size(self.tp_size, world)
            found |= self.experts.layouts(world, size, found, self.has_own_batches)
        return found

    def looks_after(self, weight: Tensor) -> bool:
        """Whether a weight that the plan does not name needs a layout even if it stays whole."""
        return bool(self.storage)

    def layouts(self, world: int) -> Layouts:
        found, replicas = self._planned(world), copy_axes(self.tp_size, world)
        sharding = WeightSharding.wanted(self.storage.fsdp_size, current().config)
        tables = (m for m in self.module.modules() if is_table(m) and self.reads_tables_in_place)
        by_column = {id(weight) for table in tables for weight in table.parameters()}
        for weight in self.module.parameters():
            _, used = found.get(id(weight), (0, Layout.replicated(global_shape(weight), world)))
            # A Cell's parameter otherwise waits for its first use, which may have a strategy.
            is_free = isinstance(weight, TorchParameter) or not isinstance(weight, ShardedTensor)
            stored = used
            if sharding and not used.in_use and (is_free or self.storage or id(weight) in found):
                stored = sharding.stored(weight, used, replicas, id(weight) in by_column)
            if stored is not used or self.looks_after(weight):
                found[id(weight)] = weight, stored
        return list(found.values())

    def shard(self, rank: Rank) -> None:
        """Shard the parameters that are not sharded yet; in a dry run, their meta tensors."""
        names, size = names_in(self.module), bucket_bytes(self.module) if self.storage else None
        for parameter, layout in self.layouts(rank.world):
            if dtensor.is_dtensor(parameter):
                continue
            make_ours(parameter, names[id(parameter)])
            if rank.is_dry_run:
                parameter = meta.new_twin(rank, parameter)
            parameter._state.bucket_bytes = size
            if self.storage.cpu_offload and parameter._is_param:
                parameter._state.role = Role.OFFLOADED
            if layout and _may_become(layout_of(parameter), layout):
                place(rank, parameter, layout)
        if self.experts and self.storage.makes_copies:
            self.experts.refuse_adapters("compute_dtype or cpu_offload", self._is_copied)

    def install(self) -> None:
        _hooks.install(self.module, self.styles, self.tp_size)
        if self.experts:
            self.experts.hook_inputs(self.tp_size)
            if any(call.module is self.module for call in self.experts.install()):
                self.__wrapped__ = self.module.forward
        super().install()

    def guard(self) -> None:
        super().guard()
        if self.tp_size and self.cp_size > 1:
            _sequences.install(self.module, self.tp_size, self.cp_size)

    def compute(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.cp_size == 1 or module is not self.module:
            return super().compute(module, forward, args, kwargs)
        result = super().compute(module, forward, *_sequences.root_inputs(module, args, kwargs))
        if not self.gathers:  # A short prompt is no mistake.
            _sequences.report_if_unsharded(current(), module, self.cp_size)
        return result

    def notice_changes(self, rank: Rank) -> bool:
        has_changed = super().notice_changes(rank)
        if has_changed and self.experts:
            self.experts.install()
        return has_changed

    def among_replicas(self, rank: Rank, inputs: T) -> T:
        if rank.world == 1 or not self.shards_batch:
            return inputs
        replicas = copy_axes(self.replica_size, rank.world)
        return shard_batch(rank, inputs, replicas, fill_all=self.storage.drops_weights)

    def _is_copied(self, weight: Tensor) -> bool:
        form = form_in_use(current(), weight, self.storage.compute_dtype)
        return form != (weight.device, weight.dtype)

    def shard_at_first_call(self, rank: Rank) -> None:
        if rank.step and rank.step.first and (rank.world > 1 or self.storage):
            self.shard(rank)

    def inside(self, module: nn.Module, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        rank, drops = current(), self.storage.drops_weights
        with no_dispatch():
            self.shard_at_first_call(rank)
            args, kwargs = self.among_replicas(rank, (args, kwargs))
        if drops and rank.step:
            rank.step.drops_weights = True
        watching = self.experts.watching(rank) if self.experts else nullcontext()
        with dropping_weights() if drops else nullcontext(), watching:
            return super().inside(module, forward, *args, **kwargs)


def _may_become(held: Layout | None, layout: Layout) -> bool:
    """A sharded weight stays as it is, unless it is to be divided among its copies."""
    if held is None or not held.axes or held.world != layout.world:
        return held is not layout
    return held is layout.in_use
