"""The user's autograd.Functions. Their backward gets bare shards, so they get gathered inputs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function as AutogradFunction
from torch.utils.checkpoint import CheckpointFunction

from ..base import Args, Function, Kwargs, map_distinct, map_tensors, no_dispatch, tensors_in
from ..base.torch_private import dispatch_is_off, intercept_functions, version_of
from ..state import current
from ..tensor import is_global, is_sharded
from .bypass import hides_value
from .checkpoints import for_reentrant
from .entry import dispatch
from .pending import resolved
from .rule import gathering


def _apply(kind: type[AutogradFunction], apply: Function, args: Args, kwargs: Kwargs) -> object:
    if (router := current().router) and not dispatch_is_off():
        if kind is CheckpointFunction:
            with router.recomputing(None):
                return args[0](*args[2:])
        if kind.__module__ != CheckpointFunction.__module__ and router.takes(kind, args, kwargs):
            return router.operator(kind, kind.apply, args, kwargs)
    return _apply_here(kind, apply, args, kwargs)


def _apply_here(
    kind: type[AutogradFunction], apply: Function, args: Args, kwargs: Kwargs
) -> object:
    tensors = () if dispatch_is_off() else tensors_in((args, kwargs))
    if not any(is_global(tensor) or hides_value(tensor) for tensor in tensors):
        return apply(*args, **kwargs)
    if kind.__module__ == CheckpointFunction.__module__:  # It computes nothing itself.
        return apply(*for_reentrant(args) if kind is CheckpointFunction else args, **kwargs)
    is_tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if not any(map(hides_value, tensors)) or (current().config.strict and not is_tracked):
        return apply(*args, **kwargs)
    copies: list[_Gathered] = []
    args, kwargs = map_distinct(partial(_gathered, kind.__name__, copies), (args, kwargs))
    return _written_back(apply(*args, **kwargs), copies)


class _Gathered(NamedTuple):
    original: Tensor
    whole: Tensor
    version: int


def _gathered(name: str, copies: list[_Gathered], tensor: Tensor) -> Tensor:
    with no_dispatch():
        value = resolved(current(), tensor) if hides_value(tensor) else tensor
    if not is_sharded(value):
        return value
    whole = dispatch(gathering(name), (value,))
    copies.append(_Gathered(tensor, whole, version_of(whole)))
    return whole


def _written_back(result: object, copies: list[_Gathered]) -> object:
    """A Function may change an input in place, and return it."""
    originals = {}
    for original, whole, version in copies:
        if version_of(whole) != version:
            originals[id(whole)] = original.copy_(whole)
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


intercept_functions(_apply)
