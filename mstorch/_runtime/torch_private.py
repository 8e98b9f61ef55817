"""Every private name of torch that mstorch uses, each with its reason."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# Engine code must see a tensor as its bare shard, under neither the subclass nor the mode.
no_dispatch: Any = torch._C.DisableTorchFunction
dispatch_is_off = torch._C._is_torch_function_all_disabled

# Forward-mode gradients are off only inside an autograd.Function (and in inference mode).
forward_grad_enabled = torch._C._is_fwd_grad_enabled

# The public optimizers wrap these in a per-parameter loop, and have torch's formulas.
fused_sgd = torch._fused_sgd_
fused_adam = torch._fused_adam_

# The public test takes one device type, and refuses meta.
autocast_enabled = torch._C._is_any_autocast_enabled

# Checks a condition on a GPU without waiting for it.
assert_async = torch._assert_async

# Also works in inference mode, where views have no `_base`.
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def in_checkpoint() -> bool:
    """Whether a non-reentrant checkpoint is running its function, for the first time or again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def foreach_op(name: str) -> Any:
    """One kernel launch for a list of tensors."""
    return getattr(torch, f"_foreach_{name}")


def list_kernels(prefix: str) -> dict[str, Any]:
    """The `_foreach_` or `_fused_` kernels by name: torch.optim calls them on our tensors."""
    return {n.removeprefix(prefix): getattr(torch, n) for n in dir(torch) if n.startswith(prefix)}


def offer_list_kernels(*kinds: type) -> None:
    """Clipping and torch.optim choose `foreach` only for listed classes. DTensor does this too."""
    from torch.optim.optimizer import _foreach_supported_types as optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as clipping

    lists: list[Any] = [optimizers, clipping]
    for listed in lists:
        listed += [kind for kind in kinds if kind not in listed]


def never_compile(*functions: Any) -> None:
    """Keep torch.compile out of these and all that they call. `compiler.disable` imports dynamo."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        function._torchdynamo_disable = True
        frames.set_code_exec_strategy(function.__code__, skip)


def hide_from_compiler(kinds: Any) -> None:
    """torch.compile, once imported, would take a shard of these classes for the whole tensor."""
    if config := sys.modules.get("torch._dynamo.config"):
        config.nontraceable_tensor_subclasses.update(kinds)


# GradScaler's kernel, which must find an overflow on any rank.
check_and_unscale = torch._amp_foreach_non_finite_check_and_unscale_


def run_engine(
    outputs: tuple[torch.Tensor, ...],
    seeds: tuple[torch.Tensor, ...],
    retain_graph: bool,
    create_graph: bool,
    inputs: tuple[Any, ...],
    accumulate: bool,
) -> Any:
    """The public entry points dispatch, and so would switch the mode off for all of backward."""
    return torch.autograd.graph._engine_run_backward(
        outputs, seeds, retain_graph, create_graph, inputs, True, accumulate
    )


class KernelsSeeShards(TorchDispatchMode):
    """Many meta kernels are written in Python, and would dispatch like the user's code."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with no_dispatch():
            return func(*args, **(kwargs or {}))


def quick_apply(function: Any) -> Any:
    """`Function.apply` without the wrapper for torch.func, which costs as much as the rest."""
    return super(torch.autograd.Function, function).apply


def will_run(node: Any) -> bool:
    """Whether this backward pass needs a node; `needs_input_grad` is about any pass."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It refuses to answer for a leaf that autograd.grad was asked about.
        return True


def has_hooks(leaf: Any) -> bool:
    """Hooks must see a gradient, so it may not go round autograd."""
    return bool(leaf._backward_hooks or leaf._post_accumulate_grad_hooks)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The public accessors merge repeated rows, and weight decay counts them."""
    return tensor._indices(), tensor._values()


def unconnected_mesh(device_type: str, ranks: torch.Tensor, rank: int) -> Any:
    """A DeviceMesh that only describes ranks; the public constructor opens process groups."""
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh(device_type, ranks, _init_backend=False, _rank=rank)


def loopback_gloo(store: Any, rank: int, world: int) -> Any:
    """A gloo group outside torch's registry, which holds one rank for each process."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._threads = 1
    return gloo(store, rank, world, options)


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's parameters, buffers and children; the iterators hide repeats and None."""
    return module._parameters, module._buffers, module._modules


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """A module with hooks must really be called."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


# Autograd numbers its nodes as it makes them, which tells whether a cast is older than a write.
next_node_number = torch.autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written. Hooks on saved tensors switch autograd's own check off."""
    return tensor._version


def record_place(file: str, offset: int, length: int) -> Any:
    """Where DCP's reader finds a record. Only its writer makes these, and that is not atomic."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)
