"""Making a torch Module's own parameters and buffers tensors of mstorch, in place."""

from __future__ import annotations

from typing import Any

import torch

from .._runtime.base.torch_private import offer_list_kernels, tensor_hooks
from .._runtime.state import current
from .._runtime.tensor import ShardedTensor
from . import _optimizer_state, _pickling
from ._global import GlobalTensor
from .parameter import Parameter


class TorchParameter(Parameter):
    """A torch Module's parameter that a plan shards. Its `data` and `clone` remain torch's."""

    __module__ = "mstorch.parallel._modules"  # Stored files name it so, and `torch.load` checks.
    layerwise_parallel, parallel_optimizer = False, True
    data = GlobalTensor.data
    clone: Any = torch.Tensor.clone


_pickling.allow_loading(TorchParameter)


def names_in(module: torch.nn.Module) -> dict[int, str]:
    return {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}


def expect_torch_optimizers() -> None:
    offer_list_kernels(TorchParameter, ShardedTensor.result_class)
    _optimizer_state.watch_all_optimizers()


def make_ours(tensor: Any, name: str) -> None:
    """Change a parameter's or buffer's class in place, so that optimizers and ties keep it."""
    if not isinstance(tensor, ShardedTensor):
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        tensor.__class__ = TorchParameter if is_parameter else ShardedTensor.result_class
        tensor._state.agreed = not current().is_dry_run  # A real call has just compared it.
        if is_parameter:
            tensor.name = name
        hooks = tensor_hooks(tensor)
        for key, hook in list(hooks.items()):  # Each keeps its handle, and now sees global values.
            hooks[key] = hooks.pop(tensor.register_hook(hook).id)


def _adopt(parameter: torch.Tensor, name: str) -> None:
    expect_torch_optimizers()
    make_ours(parameter, name)


ShardedTensor._adopt_parameter = staticmethod(_adopt)
