"""`parallelize`: parallelism for a torch Module that knows nothing of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from .._runtime.base import ParallelError, no_dispatch, user_line
from .._runtime.base.torch_private import has_multi_grad_hook
from .._runtime.state import Rank, current, position, require_world
from .._runtime.step import reachable, root_call
from .._runtime.tensor import ShardedTensor, consistency, is_sharded
from ..common._capture import capture_if_asked
from ..common._torch_parameter import TorchParameter, make_ours, names_in
from . import _guards, _state
from ._forward import Forward, Generate, Layouts
from ._local_batches import LocalBatches
from ._planned import Planned
from ._sizes import Pipelining, Sizes, Storage, check_flag, checked_sizes
from ._staged import Staged
from ._styles import Style, resolve

__all__ = ["Forward", "Generate", "Planned", "TorchParameter"]  # Released pickles name them here.

M = TypeVar("M", bound=torch.nn.Module)


def parallelize(
    module: M,
    plan: Mapping[str, Any] | str,
    tp_size: int | None = None,
    *,
    strict: bool = False,
    fsdp_size: int = 1,
    compute_dtype: torch.dtype | None = None,
    cpu_offload: bool = False,
    local_batches: bool = False,
    cp_size: int = 1,
    ep_size: int = 1,
    pp_size: int = 1,
    micro_batches: int | None = None,
    schedule: str = "1f1b",
    stages: Mapping[str, int] | None = None,
    loss_reduction: str = "mean",
) -> M:
    """Shard `module`'s weights in place as `plan` says, and return it. Every rank must call this.

    The module then takes global inputs, and gives the results of one device. It gains `no_sync()`,
    a context in which gradients accumulate without being summed over the ranks.

    Args:
        module: Any `torch.nn.Module`, the same on all ranks. It may be on the meta device.
        plan: Maps `fnmatch` patterns of submodule names to "colwise", "rowwise", another spelling
            of Hugging Face's `tp_plan`, or a strategy. `{}` is data parallel; "auto" searches.
        tp_size: How many neighbouring ranks form one replica of the model; by default those that
            the other sizes leave. The replicas share the batch.
        strict: Whether an operator that would gather its inputs and run replicated raises instead.
        fsdp_size: Among how many replicas each weight is divided between its uses, with its
            gradient and optimizer state. -1 is all the ranks that would hold copies of it.
        compute_dtype: The type in which weights are gathered and used. Floating-point inputs are
            cast to it, and gradients arrive in each weight's own type.
        cpu_offload: Whether weights, gradients and optimizer state stay on the host between uses.
        local_batches: Whether each replica passes its own batch and gets its own results, as under
            DDP. Gradients are then averaged over the replicas.
        cp_size: Among how many ranks each sequence is divided, through the whole model.
        ep_size: Over how many ranks a layer's experts are spread. They stay, and tokens travel.
        pp_size: The number of pipeline stages. The other sizes count the ranks of one stage.
        micro_batches: Into how many parts a batch is divided. By default 4 for each stage, or 1
            where parts would change the result, as with dropout and batch norm.
        schedule: "1f1b", "gpipe", "interleaved" or "zero_bubble".
        stages: Maps patterns of submodule names to stages. By default the repeated blocks are
            divided evenly.
        loss_reduction: Whether a scalar result is the "mean" of the parts', by their rows or for a
            Hugging Face loss by their labels, or their "sum".

    Example:
        >>> import torch, mstorch as ms
        >>> def rank():
        ...     model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Linear(16, 4))
        ...     ms.parallelize(model, {"0": "colwise", "1": "rowwise"})
        ...     model(torch.ones(8, 4)).sum().backward()
        ...     return model[0].weight.grad.to_local().shape
        >>> ms.simulate(rank, 2)  # or call rank() under `mstorch run -n 2`, after init()
        [torch.Size([8, 4]), torch.Size([8, 4])]
    """
    if not isinstance(module, torch.nn.Module) or not (isinstance(plan, Mapping) or plan == "auto"):
        raise TypeError(
            f"parallelize at {user_line()} takes a torch.nn.Module and a dict or 'auto', not a "
            f"{type(module).__name__} and {plan!r}."
        )
    check_flag("local_batches", local_batches)
    rank, storage = current(), Storage(fsdp_size, compute_dtype, cpu_offload)
    world = rank.config.options.get("device_num", position(rank)[1])
    if world > 1:
        _guards.refuse_wrapped(module)
    sizes = Sizes(tp_size, cp_size, ep_size, pp_size)
    how = Pipelining(micro_batches, schedule, stages, loss_reduction)
    forward = _forward(module, plan, world, sizes, storage, local_batches, how)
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
    names = names_in(module)
    for tensor, _ in layouts:
        make_ours(tensor, names[id(tensor)])
    if real:
        with no_dispatch():
            forward.shard(rank)
            root_call.move_to_device(rank, reachable(module), may_shard=True)
    forward.install()
    return capture_if_asked(module)


def _forward(
    module: torch.nn.Module,
    plan: Mapping[str, Any] | str,
    world: int,
    sizes: Sizes,
    storage: Storage,
    local_batches: bool,
    how: Pipelining,
) -> Forward:
    styles = {} if isinstance(plan, str) else resolve(module, plan, sizes.ep)
    shards = any(style != Style() for style in styles.values())
    checked = checked_sizes(world, sizes, storage.fsdp_size, shards)
    if not plan and plan is getattr(module, "tp_plan", None) and world > 1:
        _report_empty_plan(module, sizes, storage)
    is_staged = sizes.pp > 1 or how.micro_batches is not None or how.stages is not None
    if is_staged and local_batches:
        raise ParallelError(
            f"parallelize at {user_line()}: local_batches=True takes no pp_size or micro_batches. "
            "Give every rank the whole batch, of which each replica takes its rows."
        )
    if is_staged and not isinstance(plan, str):
        return Staged(module, styles, checked, storage, how, world)
    if not isinstance(plan, str):
        return (LocalBatches if local_batches else Planned)(module, styles, checked, storage)
    given = {
        "tp_size": sizes.tp not in (None, world),
        "cp_size": sizes.cp != 1,
        "pp_size or micro_batches": is_staged,
        "ep_size": sizes.ep != 1,
        "fsdp_size": storage.fsdp_size != 1,
        "cpu_offload": storage.cpu_offload,
        "local_batches": local_batches,
    }
    for name in (name for name, is_given in given.items() if is_given):
        raise ParallelError(
            f"parallelize at {user_line()}: plan='auto' takes no {name}. Give a plan, or {{}}."
        )
    return Forward(module, storage)


def _report_empty_plan(module: torch.nn.Module, sizes: Sizes, storage: Storage) -> None:
    """Unless the sizes show that no tensor parallelism is expected."""
    is_divided = {sizes.cp, sizes.ep, sizes.pp, storage.fsdp_size} != {1}
    if not (is_divided if sizes.tp is None else sizes.tp == 1):
        warnings.warn(
            f"parallelize at {user_line()}: {type(module).__name__} has no tp_plan of its own, so "
            "no weight is sharded by it. Write a plan or give an fsdp_size; for data parallelism, "
            "pass {}.",
            stacklevel=1,
        )


def _prepare(rank: Rank, module: torch.nn.Module, layouts: Layouts) -> None:
    """Check all that can fail before anything is sharded."""
    for parameter, layout in layouts:
        foreign = not isinstance(parameter, ShardedTensor) and hasattr(parameter, "placements")
        fitting = layout, layout and layout.in_use
        if foreign or (is_sharded(parameter) and parameter._layout not in fitting):
            name = names_in(module)[id(parameter)]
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
