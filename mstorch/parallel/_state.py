"""The `state_dict` of a parallelized module, and weights for one built on the meta device."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .._runtime.base import no_dispatch
from .._runtime.base.torch_private import module_tables
from .._runtime.state import Rank, current
from .._runtime.tensor import ShardedTensor, allocate, dtensor, is_global, is_sharded

_HOOKED = "_mstorch_state_hooks"


def full_state_dict(module: torch.nn.Module, rank: int | None = None) -> dict[str, Any]:
    """The global `state_dict` as plain CPU tensors, as on one device. Every rank must call this.

    Args:
        module: A parallelized Module, or a Cell.
        rank: If given, only that rank keeps the tensors, and the others get an empty dict.

    Example:
        >>> import torch, mstorch as ms
        >>> def rank():
        ...     model = ms.parallelize(torch.nn.Linear(4, 6), {}, fsdp_size=2)
        ...     return list(ms.parallel.full_state_dict(model, rank=0))
        >>> ms.simulate(rank, 2)
        [['weight', 'bias'], []]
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


def install(root: torch.nn.Module) -> None:
    """Every module gets the hooks: any may be saved alone, or reassign a buffer later."""
    for module in root.modules():
        if not vars(module).get(_HOOKED):
            vars(module)[_HOOKED] = True
            module.register_load_state_dict_pre_hook(_before_loading)
            module.register_state_dict_post_hook(_after_saving)


def _tensors(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Any]]:
    """A module's tensors by their keys, and those of descendants that are too new for hooks."""
    parameters, buffers, children = module_tables(module)
    yield from ((prefix + name, t) for name, t in (parameters | buffers).items() if t is not None)
    for name, child in children.items():
        if child is not None and not vars(child).get(_HOOKED):
            yield from _tensors(child, f"{prefix}{name}.")


def _after_saving(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, tensor in _tensors(module, prefix):
        value = state.get(name)
        if isinstance(value, ShardedTensor) and value is not tensor:  # That would be `keep_vars`.
            state[name] = dtensor.exported(current(), value)


def _before_loading(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """Allocate the shards of meta tensors. Even `assign=True` keeps a sharded parameter."""
    state.update(dtensor.adopt_stored(current(), state))
    for name, tensor in _tensors(module, prefix):
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.is_meta or value.shape != tensor.shape:
            continue
        if hasattr(value, "full_tensor") and not is_global(tensor):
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
