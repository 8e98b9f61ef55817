"""What a parallelized module notices from outside: wrappers, savers, old hooks and new parts.

A guard is an attribute of one module, in front of its class's method, so torch stays unchanged.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch.nn.modules import module as registration
from torch.nn.utils import parametrize

from .._runtime.base import ParallelError, frames, receiver, user_line
from .._runtime.base.torch_private import OLD_BACKWARD_HOOK_CHECK, is_wrapped
from .._runtime.data_parallel import refuse_wrapper
from .._runtime.state import current

_CHANGES = "_mstorch_changes"
_TOOLS: dict[tuple[object, str], str] = {  # by the module and the function that takes a model
    ("transformers.trainer", "__init__"): "Trainer",
    ("accelerate.accelerator", "prepare"): "Accelerator",
    ("accelerate.accelerator", "prepare_model"): "Accelerator",
}


@dataclass
class Changes:
    """Shared by the modules of one model: whether any has been given a parameter or a child."""

    seen: bool = False


def refuse_wrapped(root: torch.nn.Module) -> None:
    for module in filter(is_wrapped, root.modules()):
        refuse_wrapper(type(module).__name__)


def install(root: torch.nn.Module, changes: Changes) -> None:
    # Walking any module that contains the root passes through one of these.
    for name in ("named_modules", "named_children"):
        vars(root)[name] = _UnlessWrapping(root, name)
    for module in root.modules():
        own = vars(module)
        own[_CHANGES], own[OLD_BACKWARD_HOOK_CHECK] = changes, _refuse_old_backward_hook
        if module is not root:
            own["named_parameters"] = _UnlessWrapping(module, "named_parameters")
        if hasattr(type(module), "save_pretrained") and hasattr(type(module), "_init_weights"):
            own["save_pretrained"] = partial(_save_pretrained, module)
            own["resize_token_embeddings"] = partial(_resize_token_embeddings, module)
        elif _is_peft_model(module):
            own["save_pretrained"] = partial(_save_pretrained, module)


def _is_peft_model(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


@cache
def watch_registrations() -> None:
    registration.register_module_parameter_registration_hook(_note_change)
    registration.register_module_module_registration_hook(_note_change)


def _note_change(module: torch.nn.Module, name: str, value: object) -> None:
    changes = vars(module).get(_CHANGES)
    if changes and getattr(module, name, None) is not value and not _is_passing():
        changes.seen = True
    parts = value.modules() if isinstance(value, torch.nn.Module) and _is_peft_model(module) else ()
    if any(_CHANGES in vars(part) for part in parts):
        vars(module)["save_pretrained"] = partial(_save_pretrained, module)


def _is_passing() -> bool:
    """To adapt a bare parameter, such as experts', PEFT parametrizes it for the time of a call."""
    modules = (frame.f_globals.get("__name__") for frame in islice(frames(), 8))
    return parametrize.__name__ in modules and any(f.f_code.co_name == "forward" for f in frames())


class _UnlessWrapping:
    """A method of a module that raises when one of torch's parallel wrappers calls it."""

    def __init__(self, module: torch.nn.Module, name: str) -> None:
        self.module, self.name = module, name

    @property
    def __func__(self) -> Any:  # torch.compile asks for it.
        return getattr(type(self.module), self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current().world > 1:
            _refuse_stock_tools()
            refuse_wrapper()
        return self.__func__(self.module, *args, **kwargs)


def _refuse_stock_tools() -> None:
    """They would give each rank its own batch, use DDP, and save one rank's shards."""
    for frame in frames() if "accelerate" in sys.modules else ():
        tool = _TOOLS.get((frame.f_globals.get("__name__"), frame.f_code.co_name))
        if tool and not hasattr(receiver(frame), "takes_parallelized_models"):
            raise ParallelError(
                f"{type(receiver(frame)).__name__} at {user_line(frame.f_back)} cannot wrap a "
                "model that mstorch runs in parallel: it would mix the ranks' batches and shards. "
                f"Use mstorch.hf.{tool}, which takes the same arguments and follows the model's "
                "tp_size and fsdp_size."
            )


def _refuse_old_backward_hook(*_: object) -> None:
    if current().world > 1:
        raise ParallelError(
            f"The call at {user_line()} reaches a hook from register_backward_hook, which would "
            "see only this rank's shards. Use register_hook on the tensors instead."
        )


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    from ._pretrained import save_pretrained  # Few programs need the checkpoint code.

    save_pretrained(model, *args, **kwargs)


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers gives the old table new data, which registers nothing."""
    vars(model)[_CHANGES].seen = True
    return type(model).resize_token_embeddings(model, *args, **kwargs)
