"""`local_batches=True`: each replica calls the model on its own batch, as under DDP."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._planning.auto_sharding import call_root
from .._runtime.base import (
    Args,
    Function,
    Kwargs,
    ParallelError,
    map_distinct,
    no_dispatch,
    tensors_in,
    upload,
    user_line,
)
from .._runtime.base.torch_private import module_tables, never_compile
from .._runtime.compiling import as_wanted
from .._runtime.data_parallel import Averager, Block, BlockWeights, Replicated, ReplicaWeights
from .._runtime.dispatch import watch_for_own_tensors
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, current, position, require_world
from .._runtime.step import in_replica, mark_result, reachable, replica_of, root_call, world_of
from .._runtime.tensor import (
    ShardedTensor,
    consistency,
    held_layout,
    is_offloaded,
    layout_of,
    replace_data,
    tag,
)
from . import _in_use
from ._experts import Lender, lenders
from ._forward import Forward, forward_of, gathered
from ._fully_sharded import blocks
from ._planned import Planned
from ._styles import group_size

# The context's other options speak of the world, and not of one replica.
_SHARED_OPTIONS = "strict", "force_fp32_communication", "parameter_broadcast"


class _Shared(NamedTuple):
    """A model as this rank shares it with the other replicas."""

    weights: ReplicaWeights
    block_of: dict[int, Block]  # by a module's id: the block that has its parameters
    opens: dict[int, Block]  # by a module's id: the block that its call needs
    places: list[tuple[dict[str, Tensor], str, Tensor]]  # where each parameter was found
    lent: set[int]  # the ids of the experts' weights that serve several replicas

    def is_outdated(self) -> bool:
        """`to_empty` and its kin replace parameters without telling any hook."""
        return any(table.get(name) is not weight for table, name, weight in self.places)


class LocalBatches(Planned):
    """`explain` and `verify` take all replicas' batches together, and so see a `Planned` model."""

    reads_tables_in_place = False
    has_own_batches = True
    shared: _Shared | None = None
    context_sharded = False  # whether the context's optimizer sharding has been applied

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "shared"}

    def looks_after(self, weight: Tensor) -> bool:
        return self.storage.drops_weights or isinstance(weight, ShardedTensor)

    def shard(self, rank: Rank) -> None:
        """A weight made from sharded ones may have any layout, which no replica could use."""
        super().shard(rank)
        for weight, layout in () if rank.config.is_trial else self.layouts(rank.world):
            held = held_layout(rank, weight)
            if layout and (held.in_use or held) is not (layout.in_use or layout):
                shard = redistribution(rank, held, layout)(weight.detach())
                replace_data(weight, shard.clone(), layout)

    def announce(self) -> None:
        self.options["local_batches"] = True
        super().announce()

    def guard(self) -> None:
        super().guard()
        _in_use.install_entries(self)
        _in_use.install_tables(self)

    def install(self) -> None:
        super().install()
        if self.experts:
            self.experts.report_if_gathered(self.replica_size or self.ep_size)
        if (rank := current()).config.device_num in (None, rank.world):
            self._share(rank)  # It opens groups, and later one replica may call the model alone.

    def claim_gradients(self, rank: Rank, weights: dict[str, nn.Parameter]) -> None:
        """As under DDP, `.grad` is the replica's own until it is averaged."""

    def _up_to_date(self, world: Rank) -> _Shared:
        require_world(world)
        shared = self.shared
        is_current = shared is not None and shared.weights.world is world
        has_changed = self.notice_changes(world) or not shared or shared.is_outdated()
        if has_changed or not is_current or self._context_has_changed(world):
            with no_dispatch():
                known = {*map(id, shared.weights.model.weights)} if shared else ()
                new = {n: w for n, w in self.module.named_parameters() if id(w) not in known}
                new = {name: weight for name, weight in new.items() if not layout_of(weight)}
                if is_current and new:
                    consistency.same_values(world, new)
                self.shard(world)
                root_call.move_to_device(world, reachable(self.module), may_shard=False)
            return self._share(world)
        assert shared
        return shared

    def _context_has_changed(self, world: Rank) -> bool:
        return world.config.shards_optimizer and not self.context_sharded

    def _share(self, world: Rank) -> _Shared:
        if self.shared:
            self.shared.weights.close()
        self.context_sharded = world.config.shards_optimizer
        with no_dispatch():
            replica = replica_of(world, group_size(self.replica_size, world.world))
            calls = []
            if self.experts:
                self.experts.refuse_adapters("local_batches=True", layout_of)
                calls = self.experts.install()
            lending = lenders(world, replica.world, calls, self.storage.compute_dtype)
            lent = {id(weight) for lender in lending for weight in lender.weights}
            block_of, opens = _blocks_of(self.module, lent)
            model = self._replicated(list(opens.values()), lending, lent)
            layouts = [layout for layout in map(layout_of, model.weights) if layout]
            is_stored = any(each.in_use for each in layouts) or any(
                map(is_offloaded, model.weights)
            )
            if (layouts or lent) and replica.world < world.world:
                watch_for_own_tensors(world)
            weights = (BlockWeights if is_stored else Averager)(world, replica, model)
            for lender in lending:
                lender.replicas = weights
            tables = (module_tables(module)[0] for module in self.module.modules())
            places = [(table, name, table[name]) for table in tables for name in table]
        self.shared = _Shared(weights, block_of, opens, places, lent)
        return self.shared

    def _replicated(
        self, in_blocks: list[Block], lending: list[Lender], lent: set[int]
    ) -> Replicated:
        modules = list(self.module.modules())
        weights = [weight for weight in self.module.parameters() if id(weight) not in lent]
        dtypes = {id(w): self.dtype_in(m) for m in modules for w in m.parameters(recurse=False)}
        sparse = (m for m in modules if getattr(m, "sparse", False) is True)
        saved = set(map(id, self.module.state_dict(keep_vars=True).values()))
        buffers = (module_tables(module)[1] for module in modules)
        return Replicated(
            weights,
            [dtypes[id(weight)] for weight in weights],
            {id(weight) for table in sparse for weight in table.parameters()},
            [(own, name) for own in buffers for name in own if id(own[name]) in saved],
            in_blocks,
            any(hasattr(module, "construct") for module in modules),
            [lender.serve for lender in lending],
        )

    def enter(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if (world := world_of(current())).config.is_trial:
            return super().enter(module, forward, args, kwargs)
        if world.step and world.step.config.global_view and not world.step.backward:
            raise ParallelError(
                f"The model at {user_line()} has local_batches=True, but is called by a net that "
                "takes one batch for all ranks. Call it by itself, or leave local_batches out."
            )
        weights = self._up_to_date(world).weights
        replica, inside = weights.replica, partial(Forward.inside, self, module, forward)
        with no_dispatch():
            if any(weight.is_meta for weight in weights.model.weights):
                raise root_call.meta_refusal(reachable(self.module))
        with in_replica(replica), weights.call():
            if replica.world == 1:
                args, kwargs = map_distinct(partial(_on_device, replica), (args, kwargs))
                result = inside(*args, **kwargs)
            else:
                result = call_root(module, inside, args, kwargs, False, self._within(world))
                result = map_distinct(gathered if self.gathers else _own, result)
        weights.watch(tensors_in(result))
        return result

    def _within(self, world: Rank) -> Kwargs:
        options = {**world.config.options, **self.options}
        shared = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        return {"parallel_mode": self.mode, "dataset_strategy": "full_batch", **shared}

    def compute(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if self.shared is None or (rank := current()).config.is_trial:
            return super().compute(module, forward, args, kwargs)
        weights, block = self.shared.weights, self.shared.opens.get(id(module))
        if block is None and self.running.depth:
            return as_wanted(module, forward)(*args, **kwargs)
        within = nullcontext() if rank is weights.replica else in_replica(weights.replica)
        with within, weights.running(block) if block else nullcontext():
            return super().compute(module, forward, args, kwargs)

    def in_use(self, tensor: Tensor, module: nn.Module, is_weight: bool) -> Tensor:
        if self.shared is None or current().config.is_trial:
            return super().in_use(tensor, module, is_weight)
        if id(tensor) in self.shared.lent:
            return tensor
        with no_dispatch():
            if is_weight and (block := self.shared.block_of.get(id(module))):
                return self.shared.weights.in_use(tensor, block)
            if is_weight and layout_of(tensor):
                raise ParallelError(
                    f"The {type(module).__name__} at {user_line()} is a copy of a part of a model "
                    "that has local_batches=True. Add it to that model, or copy all of the model."
                )
            return self.shared.weights.shared(tensor)

    @contextmanager
    def generating(self) -> Iterator[None]:
        if (world := world_of(current())).config.is_trial:
            yield
            return
        weights = self._up_to_date(world).weights
        with in_replica(weights.replica), weights.generating():
            yield

    def own_tokens(self, result: Any) -> Any:
        return result if current().config.is_trial else map_distinct(_own, result)


never_compile(LocalBatches.enter)


def _blocks_of(model: nn.Module, lent: set[int]) -> tuple[dict[int, Block], dict[int, Block]]:
    block_of, opens = dict[int, Block](), dict[int, Block]()
    for module, with_children in blocks(model):
        weights = [weight for weight in module.parameters(with_children) if id(weight) not in lent]
        if id(module) not in opens and weights:
            block = opens[id(module)] = Block([*weights])
            for member in module.modules() if with_children else [module]:
                block_of.setdefault(id(member), block)
    return block_of, opens


def _on_device(rank: Rank, tensor: Tensor) -> Tensor:
    return upload(tensor, rank.device) if rank.device.type != "cpu" and tensor.is_cpu else tensor


def _own(tensor: Any) -> Tensor:
    """A replica's result as an ordinary tensor. One in a graph must still bring backward to us."""
    if not layout_of(tensor):
        return tensor
    full = tensor.full_tensor()
    if not full.requires_grad:
        return full
    mark_result(current(), full)
    return tag(full, None)


def data_shard(model: nn.Module) -> tuple[int, int]:
    """Which part of the data this rank passes to a parallelized model, as `(index, count)`.

    They are a `DistributedSampler`'s `rank` and `num_replicas`. With `local_batches=True` they
    count the replicas, whose ranks share a batch. A model that takes global inputs gives `(0, 1)`.

    Args:
        model: What `parallelize` has returned.

    Example:
        >>> import torch, mstorch as ms
        >>> def rank():
        ...     model = torch.nn.Sequential(torch.nn.Linear(4, 4))
        ...     ms.parallelize(model, {"0": "colwise"}, tp_size=2, local_batches=True)
        ...     return ms.parallel.data_shard(model)
        >>> ms.simulate(rank, 4)
        [(0, 2), (0, 2), (1, 2), (1, 2)]
    """
    if not isinstance(model, nn.Module) or (forward := forward_of(model)) is None:
        raise TypeError(f"data_shard at {user_line()} needs a model that parallelize has returned.")
    rank = world_of(current())
    index, world = position(rank)
    if isinstance(forward, LocalBatches):
        size = group_size(forward.replica_size, world)
        return index // size, world // size
    takes_rows = rank.config.options.get("dataset_strategy") == "data_parallel"
    return (index, world) if takes_rows else (0, 1)
