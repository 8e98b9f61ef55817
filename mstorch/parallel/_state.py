"""The `state_dict` of a parallelized module, and weights for one built on the meta device."""

from __future__ import annotations

from typing import Any

import torch

from .._runtime.base import no_dispatch
from .._runtime.base.torch_private import module_tables
from .._runtime.state import Rank, current
from .._runtime.tensor import ShardedTensor, allocate, dtensor, is_sharded


def full_state_dict(module: torch.nn.Module, rank: int | None = None) -> dict[str, Any]:
    """The global `state_dict` as plain CPU tensors, as on one device. Every rank must call this.

    With `rank`, only that rank keeps it, and the others get an empty dict.
    """
    keep, state = rank in (None, current().index), {}
    full_tensors: dict[int, torch.Tensor] = {}  # Tied weights stay one tensor.
    with torch.no_grad():
        for name, value in module.state_dict(keep_vars=True).items():
            if isinstance(value, torch.Tensor) and id(value) not in full_tensors:
                full = value.full_tensor() if hasattr(value, "full_tensor") else value
                own = is_sharded(value)
                full_tensors[id(value)] = full.detach().to("cpu", copy=not own) if keep else value
            state[name] = full_tensors.get(id(value), value)
    return state if keep else {}


def install(root: torch.nn.Module, parameters: list[Any]) -> None:
    ours = set(map(id, parameters))
    root.register_load_state_dict_pre_hook(_before_loading)
    for module in root.modules():
        if any(id(tensor) in ours for tensor in _own(module).values()):
            module.register_state_dict_post_hook(_after_saving)


def _own(module: torch.nn.Module) -> dict[str, Any]:
    parameters, buffers, _ = module_tables(module)
    return {name: t for name, t in (parameters | buffers).items() if t is not None}


def _after_saving(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in _own(module).items():
        if state.get(prefix + name, parameter) is not parameter:  # That would be `keep_vars`.
            state[prefix + name] = dtensor.saved(current(), state[prefix + name])


def _before_loading(
    root: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Allocate the shards of meta tensors. Even `assign=True` keeps a sharded parameter."""
    for name, tensor in root.state_dict(prefix=prefix, keep_vars=True).items():
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.is_meta or value.shape != tensor.shape:
            continue
        if hasattr(value, "full_tensor") and not isinstance(tensor, ShardedTensor):
            state[name] = value.full_tensor()
        if tensor.is_meta:
            allocate(current(), tensor)
        if metadata.get("assign_to_params_buffers") and is_sharded(tensor):
            with torch.no_grad():
                tensor.data = tensor.to(value.dtype).copy_(value)
            state[name] = tensor


def compute_buffers(rank: Rank, root: torch.nn.Module) -> None:
    """Give values to meta buffers that no checkpoint holds, such as rotary frequencies.

    A Hugging Face model knows how to compute them. One that it does not write stays on meta.
    """
    saved = set(map(id, root.state_dict(keep_vars=True).values()))
    models = [model for model in root.modules() if hasattr(model, "_init_weights")]
    for model, module in ((m, module) for m in reversed(models) for module in m.modules()):
        own = module.named_buffers(recurse=False)
        unset = {name: b for name, b in own if b.is_meta and id(b) not in saved}
        if not unset or not all(p.is_meta for p in module.parameters()):
            continue
        trials = []
        for fill in (0, 1):
            for name, buffer in unset.items():
                setattr(module, name, torch.full_like(buffer, fill, device=rank.device))
            with torch.no_grad(), no_dispatch():
                model._init_weights(module)  # type: ignore[operator]
            trials.append({name: getattr(module, name) for name in unset})
        for name, buffer in unset.items():
            if not torch.equal(trials[0][name], trials[1][name]):
                setattr(module, name, buffer)
