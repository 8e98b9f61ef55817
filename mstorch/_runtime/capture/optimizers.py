"""torch's optimizers, schedulers and GradScaler, as host calls.

A replay really calls them, so their rates, counts and state are never a part of a tape.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..base import Args, Effect, Function, Kwargs, no_dispatch, tensors_in
from ..base.torch_private import SCALED_STEP, step_hooks
from ..dispatch import after_write
from ..state import current
from ..tensor import layout_of, pending_of, raw_grad

Call = tuple[Function, Effect, Args, Kwargs]

NAMES = {"step", "wrapper", SCALED_STEP}  # of the functions that may be one of these
_SCALING = "grad_scale", "found_inf"  # GradScaler gives these to a fused optimizer as attributes.
_NAMES_OF_ELEMENTWISE = "SGD Adam AdamW Adagrad Adadelta Adamax NAdam RAdam RMSprop Rprop"
_ELEMENTWISE = {getattr(torch.optim, name) for name in _NAMES_OF_ELEMENTWISE.split()}


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def as_host_call(name: str, args: Args, kwargs: Kwargs) -> Call | None:
    """What a replay does for a call of a function of one of the `NAMES`."""
    owner = args[0] if args else None
    if isinstance(owner, LRScheduler) and name == "step":
        return type(owner).step, Effect.KEEPS, args, kwargs
    is_scaled = name == SCALED_STEP and isinstance(owner, torch.amp.GradScaler)
    optimizer = args[1] if is_scaled else owner
    if not isinstance(optimizer, Optimizer):
        return None
    extras = {key: vars(optimizer)[key] for key in _SCALING if key in vars(optimizer)}
    flags = [*args[2]["found_inf_per_device"].values()] if is_scaled else []
    rest = args[3 if is_scaled else 1 :]
    if any(map(callable, (*rest, *kwargs.values()))):
        return _with_closure, Effect.REFUSES, (), {}
    with no_dispatch():
        grads = [raw_grad.__get__(weight) for weight in weights_of(optimizer)]
    effect = Effect.LASTS if type(optimizer) in _ELEMENTWISE else Effect.KEEPS
    return take_step, effect, (optimizer, grads, flags, extras, *rest), kwargs


def _with_closure() -> None:
    """gives an optimizer a closure"""


def take_step(
    optimizer: Optimizer,
    grads: Sequence[Tensor | None],
    overflows: Sequence[Tensor],
    extras: Kwargs,
    *args: object,
    **kwargs: object,
) -> object:
    if any(flag.item() for flag in overflows):
        return None
    weights = weights_of(optimizer)
    with no_dispatch():
        before = [*map(raw_grad.__get__, weights)]
        on_shards = _may_step_on_shards(optimizer, weights)
        _set_grads(weights, grads)
    vars(optimizer).update(extras)
    try:
        with no_dispatch() if on_shards else nullcontext():
            step: Function = type(optimizer).step
            return step(optimizer, *args, **kwargs)
    finally:
        for key in extras:
            del vars(optimizer)[key]
        with no_dispatch():
            _set_grads(weights, before)
            after_write(current(), weights)


def _set_grads(weights: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    for weight, grad in zip(weights, grads, strict=True):
        raw_grad.__set__(weight, grad)


def _may_step_on_shards(optimizer: Optimizer, weights: Sequence[Tensor]) -> bool:
    """Whether torch's own code, which treats each element alone, need not know of layouts."""
    if type(optimizer) not in _ELEMENTWISE:
        return False
    if not all(str(hook.__module__).startswith("mstorch.") for hook in step_hooks(optimizer)):
        return False
    is_sgd = type(optimizer) is torch.optim.SGD
    has_state = not is_sgd or any(group["momentum"] for group in optimizer.param_groups)
    return all(_is_ready(weight, optimizer.state.get(weight), has_state) for weight in weights)


def _is_ready(weight: Tensor, state: dict[str, object] | None, needs_state: bool) -> bool:
    """State that torch made now would get no layout."""
    if not (layout := layout_of(weight)) or not layout.axes:
        return not pending_of(weight)
    if not state:
        return not (needs_state and weight.requires_grad)
    tensors = (tensor for tensor in tensors_in(state) if tensor.ndim)
    return all(layout_of(tensor) is layout and not pending_of(tensor) for tensor in tensors)
