"""What a parallelized module notices from outside: wrappers, savers, old hooks and new parts.

A guard is an attribute of one module, in front of its class's method, so torch stays unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.nn.modules import module as registration

from .._runtime.base import ParallelError, user_line
from .._runtime.base.torch_private import OLD_BACKWARD_HOOK_CHECK, is_wrapped
from .._runtime.data_parallel import refuse_wrapper
from .._runtime.state import current
from .._runtime.tensor import dtensor, is_sharded

_CHANGES = "_mstorch_changes"


@dataclass
class Changes:
    """Shared by the modules of one model: whether any has been given a parameter or a child."""

    seen: bool = False


def refuse_wrapped(root: torch.nn.Module) -> None:
    for module in filter(is_wrapped, root.modules()):
        refuse_wrapper(type(module).__name__)


def install(root: torch.nn.Module, changes: Changes) -> None:
    # Walking any module that contains the root passes through the root's `named_modules`.
    vars(root)["named_modules"] = _UnlessWrapping(root, "named_modules")
    for module in root.modules():
        own = vars(module)
        own[_CHANGES], own[OLD_BACKWARD_HOOK_CHECK] = changes, _refuse_old_backward_hook
        if module is not root:
            own["named_parameters"] = _UnlessWrapping(module, "named_parameters")
        if hasattr(type(module), "save_pretrained") and hasattr(type(module), "_init_weights"):
            own["save_pretrained"] = partial(_save_pretrained, module)


@cache
def watch_registrations() -> None:
    registration.register_module_parameter_registration_hook(_note_change)
    registration.register_module_module_registration_hook(_note_change)


def _note_change(module: torch.nn.Module, name: str, value: object) -> None:
    changes = vars(module).get(_CHANGES)
    if changes and getattr(module, name, None) is not value:
        changes.seen = True


class _UnlessWrapping:
    """A method of a module that raises when one of torch's parallel wrappers calls it."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name

    @property
    def __func__(self) -> Any:  # torch.compile asks for it.
        return getattr(type(self.module), self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().world > 1:
            refuse_wrapper()
        return self.__func__(self.module, *args, **kwargs)


def _refuse_old_backward_hook(*_: object) -> None:
    if current().world > 1:
        raise ParallelError(
            f"The call at {user_line()} reaches a hook from register_backward_hook, which would "
            "see only this rank's shards. Use register_hook on the tensors instead."
        )


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Gathering here would hang the usual script, in which rank 0 alone saves."""
    state = args[2] if args[2:] else kwargs.get("state_dict")
    values = (model.state_dict(keep_vars=True) if state is None else state).values()
    only_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if not only_adapters and any(is_sharded(v) or dtensor.is_dtensor(v) for v in values):
        raise ParallelError(
            f"save_pretrained at {user_line()} would write only this rank's shards. Call "
            "mstorch.parallel.full_state_dict(model) on every rank, and pass it as state_dict."
        )
    return type(model).save_pretrained(model, *args, **kwargs)
