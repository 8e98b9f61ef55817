"""accelerate's `Accelerator`, for which a process is one data-parallel replica of the model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate
from typing import Any

import accelerate
import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from .. import checkpoint
from .._runtime.base import ParallelError, no_dispatch
from .._runtime.comm import agree
from .._runtime.redistribute import redistribution
from .._runtime.state import Rank, current
from .._sharding.layout import Axis, Cut, Layout
from ..checkpoint._state import connected
from ..parallel import full_state_dict
from ..parallel._forward import forward_of
from ..parallel._local_batches import LocalBatches
from ._batches import Batches, Counted, adapted, batches_of, call_site

_PLUGINS = "fsdp_plugin deepspeed_plugin deepspeed_plugins megatron_lm_plugin parallelism_config"
_STATE = "mstorch"  # the subfolder of `save_state` that has the models and the optimizers


def refusal(tool: str, option: str, advice: str) -> ParallelError:
    return ParallelError(f"mstorch.hf.{tool} at {call_site()} cannot honour {option}. {advice}")


def in_processes(tool: str) -> Rank:
    rank = connected()
    if rank.world > 1 and not rank.mesh.is_process:
        raise ParallelError(
            f"mstorch.hf.{tool} at {call_site()} cannot run in simulated ranks, since accelerate "
            "has one state for each process. Start the program with `mstorch run -n N`."
        )
    return rank


def plain(data: Any) -> Any:
    """Results of a parallelized model as ordinary tensors, which hold their global values."""
    return recursively_apply(lambda t: t.full_tensor() if hasattr(t, "full_tensor") else t, data)


def _joined(batches: Batches, own: Tensor) -> Tensor:
    """One copy of each batch's tensor. They may have different numbers of rows."""
    rank, own = current(), torch.atleast_1d(own)
    if batches.count == 1:
        return own
    claim = f"gathers {own.dtype} rows of shape {tuple(own.shape[1:])}"
    lengths = agree(rank.transport, claim, len(own))[:: batches.sharing]
    rows = Cut((Axis(batches.sharing, batches.count),), (0, *accumulate(lengths)))
    layout = Layout(rank.world, [rows, *map(Cut.even, own.shape[1:])])
    with no_dispatch():
        gathering = redistribution(rank, layout, Layout.replicated(layout.shape, rank.world))
        return gathering(own.detach().to(rank.device).contiguous()).to(own.device)


class _Scheduler(AcceleratedScheduler):
    """accelerate steps it once for each process, and this one once for each replica."""

    replicas = 1

    def step(self, *args: Any, **kwargs: Any) -> None:
        super().step(*args, **kwargs)
        if self.step_with_optimizer and self.gradient_state.sync_gradients:
            for _ in range(self.replicas - 1):
                if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                    super().step(*args, **kwargs)


class Accelerator(accelerate.Accelerator):
    """An `Accelerator` for parallelized models. Prepare the model with, or before, its loaders.

    A loader's batch size is for one data-parallel replica, and `gather` takes one copy from each.
    It takes accelerate's arguments, and refuses the plugins for other kinds of parallelism.

    Example:
        Under `mstorch run -n 2`:

        ```python
        import torch, mstorch as ms
        from mstorch import hf

        accelerator = hf.Accelerator()
        torch.manual_seed(0)
        model = ms.parallelize(torch.nn.Linear(8, 1), {}, fsdp_size=2)
        loader = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4)
        optimizer = torch.optim.SGD(model.parameters())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        for x in loader:
            optimizer.zero_grad()
            accelerator.backward(model(x).square().mean())
            optimizer.step()
        ```
    """

    takes_parallelized_models = True
    _batches: Batches | None = None
    _is_saving = False
    _optimizers: list[Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        rank = in_processes("Accelerator")
        for name in (name for name in _PLUGINS.split() if kwargs.get(name) is not None):
            raise refusal("Accelerator", name, "Give parallelize a tp_size or an fsdp_size.")
        if rank.device.type == "cpu":
            kwargs["cpu"] = True  # Otherwise each process would take itself for the only one.
        super().__init__(*args, **kwargs)
        self._check_state()

    def _check_state(self) -> None:
        kind, world = self.distributed_type.value, current().world
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise refusal("Accelerator", f"a launch with {kind}", "Use `mstorch run` or torchrun.")
        if self.num_processes != world:
            raise ParallelError(
                f"At {call_site()}, accelerate counts {self.num_processes} processes and mstorch "
                f"{world}. On CPUs, give cpu=True to whatever uses accelerate first."
            )
        if self.dispatch_batches and world > 1:
            raise refusal("Accelerator", "dispatch_batches", "Every rank reads the data itself.")

    def _follow(self, model: nn.Module) -> None:
        """Learn from a model how the data is to be divided."""
        if (batches := batches_of(model)) is None:
            if self.num_processes > 1 and any(p.requires_grad for p in model.parameters()):
                raise ParallelError(
                    f"The {type(model).__name__} at {call_site()} has not been parallelized. Load "
                    "it with mstorch.hf.from_pretrained, or give it to mstorch.parallelize, with "
                    "an empty plan for data parallelism."
                )
        elif self._batches is None:
            self._batches = batches
        elif batches.sharing != self._batches.sharing:
            raise ParallelError(
                f"The models prepared at {call_site()} need different batches on one rank. Give "
                "them the same local_batches and tp_size."
            )

    @property
    def _division(self) -> Batches:
        if self._batches is None and self.num_processes > 1:
            raise ParallelError(
                f"The call at {call_site()} depends on which ranks share a batch, which only the "
                "model knows. Give the parallelized model to `prepare` first, or in the same call."
            )
        return self._batches or Batches()

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """The models come first, since they decide how the loaders are divided."""
        for model in (item for item in args if isinstance(item, nn.Module)):
            self._follow(model)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """The model is not wrapped, and its shards stay where they are."""
        self._follow(model)
        if forward := forward_of(model):
            storage, device_placement = forward.storage, False
            # It would compile copies that the model never calls. Blocks are compiled apart anyway.
            self.state.dynamo_plugin.use_regional_compilation = False
            keeps_casts = isinstance(forward, LocalBatches) and not storage.compute_dtype
            if self.native_amp and storage.fsdp_size != 1 and keeps_casts:
                warnings.warn(
                    f"Under {self.mixed_precision} autocast, autograd keeps a cast copy of every "
                    "gathered weight until backward, despite fsdp_size. Give parallelize a "
                    "compute_dtype to avoid that.",
                    stacklevel=2,
                )
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """Its state stays where its weights are."""
        return super().prepare_optimizer(optimizer, device_placement=False)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """It steps once for each replica, unless batches are split."""
        prepared = super().prepare_scheduler(scheduler)
        if type(prepared) is AcceleratedScheduler:
            prepared.__class__, prepared.split_batches = _Scheduler, True
            prepared.replicas = 1 if self.split_batches else self._division.replicas
        return prepared

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        """Ranks that share a batch get the same rows."""
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, device_placement, slice_fn_for_dispatch)
        batches = self._division
        prepared = prepare_data_loader(
            adapted(data_loader, batches, self.split_batches),
            self.device,
            num_processes=batches.count,
            process_index=batches.index,
            split_batches=self.split_batches,
            put_on_device=self.device_placement if device_placement is None else device_placement,
            # With one batch for all ranks, accelerate gives the sampler no generator to share.
            rng_types=[*self.rng_types, *["torch"] * (batches.count == 1)],
            dispatch_batches=False,
            even_batches=self.even_batches,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        self._dataloaders.append(prepared)
        return prepared

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """With `fsdp_size` it does nothing, since gradients that wait would be unsharded."""
        forward = forward_of(model)
        waits = forward and not forward.storage.drops_weights
        with forward.no_sync() if forward and waits else nullcontext():
            yield

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        """Refused, since it needs DDP."""
        raise refusal("Accelerator", "join_uneven_inputs", "Leave even_batches=True.")

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip by the norm of the global gradients, and return it as a plain tensor."""
        return plain(super().clip_grad_norm_(parameters, max_norm, norm_type))

    def gather(self, tensor: Any) -> Any:
        """The replicas' tensors, joined along their first dimension."""
        join = partial(_joined, self._division)
        return recursively_apply(join, plain(tensor), error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Like `gather`, but without the rows that have filled up the last batch."""
        if self.num_processes == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        try:
            recursively_apply(id, input_data, error_on_other_type=True)
        except TypeError:
            use_gather_object = True
        rows, batches = self._real_rows(), self._division
        if not use_gather_object:
            return recursively_apply(lambda tensor: tensor[:rows], self.gather(input_data))
        data = plain(input_data)
        if batches.count == 1:
            return data
        found = agree(current().transport, "gathers objects", data)[:: batches.sharing]
        return [item for items in found for item in items][:rows]

    def _real_rows(self) -> int | None:
        """How many of a gathered batch's rows count, or None for all."""
        state, batches = self.gradient_state, self._division
        if not state.end_of_dataloader:
            return None
        loader = state.active_dataloader
        if not isinstance(stream := getattr(loader.dataset, "dataset", None), Counted):
            return state.remainder if state.remainder > 0 else None
        if loader.num_workers:
            raise refusal(
                "Accelerator",
                "workers that read a stream for metrics under local_batches",
                "It cannot tell which of the last rows are repeated. Use num_workers=0.",
            )
        rows = stream.count % (loader.batch_size * batches.count)
        return rows if rows and not loader.drop_last else None

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Over the replicas."""
        batches = self._division
        if self.num_processes == 1 or reduction not in ("sum", "mean", "max"):
            return super().reduce(plain(tensor), reduction, scale)

        def reduced(own: Tensor) -> Tensor:
            every = self.gather(own.detach()[None])
            total = every.amax(0) if reduction == "max" else every.sum(0, dtype=own.dtype)
            total = total / batches.count if reduction == "mean" else total
            return total if scale == 1 else total * scale

        return recursively_apply(reduced, plain(tensor), error_on_other_type=True)

    def pad_across_processes(
        self, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        """Pad to the longest of the replicas' tensors."""
        if self._division.count == 1:
            return plain(tensor)

        def padded(own: Tensor) -> Tensor:
            if not -own.ndim <= dim < own.ndim:
                return own
            shape = list(own.shape)
            shape[dim] = max(agree(current().transport, "pads a tensor", shape[dim])) - shape[dim]
            filling = own.new_full(shape, pad_index)
            return torch.cat([filling, own] if pad_first else [own, filling], dim)

        return recursively_apply(padded, plain(tensor), error_on_other_type=True)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """Full tensors on the host. Every rank must call this."""
        return {} if self._is_saving else full_state_dict(model)

    @contextmanager
    def _taking_over(self) -> Iterator[tuple[nn.Module, list[Any]]]:
        """Hide the optimizers from accelerate, which would write and read one rank's shards."""
        models, optimizers = self._models, self._optimizers
        self._optimizers = []
        try:
            net = models[0] if len(models) == 1 else nn.ModuleList(models)
            yield net, [optimizer.optimizer for optimizer in optimizers]
        finally:
            self._optimizers, self._is_saving = optimizers, False

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank writes its shards, which `load_state` reads under any sizes."""
        with self._taking_over() as (net, optimizers):
            self._is_saving = True
            with self.register_save_state_pre_hook(lambda _, weights, __: weights.clear()):
                folder = super().save_state(*args, **kwargs)
            checkpoint.save(os.path.join(folder, _STATE), net, optimizers)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Read this rank's shards of what `save_state` wrote."""
        with self._taking_over() as (net, optimizers):

            def load(models: list[nn.Module], folder: str) -> None:
                models.clear()
                checkpoint.load(os.path.join(folder, _STATE), net, optimizers, random_state=False)

            with self.register_load_state_pre_hook(load):
                super().load_state(*args, **kwargs)
