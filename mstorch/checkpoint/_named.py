"""A net's tensors under MindSpore's names, and loading them by name."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from .._runtime.dtensor import adopt
from .._runtime.errors import listing, user_line
from .._runtime.rank import Rank
from .._runtime.shard import held_layout, whole_shape
from .._runtime.torch_private import no_dispatch
from .._sharding.layout import Shape
from ..common.parameter import UNNAMED, Parameter
from ..nn.cell import Cell
from ._live import assign, assign_shard, held_by, is_lazy, new_tensor, shape_when_whole, together
from ._stored import CheckpointError, Slice, Stored


def refuse_encryption(key: bytes | None) -> None:
    if key is not None:
        raise NotImplementedError(
            f"The call at {user_line()} gives a key, and mstorch has no encrypted checkpoints. "
            "See docs/checkpoints.md."
        )


def names_by_path(net: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    """In a Cell, a Parameter goes by its own name. Any other tensor goes by its path."""
    names: dict[str, str] = {}
    owners: dict[str, Any] = {}
    for path, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            name = tensor.name if isinstance(net, Cell) and isinstance(tensor, Parameter) else path
            usable = name != UNNAMED and owners.setdefault(name, tensor) is tensor
            names[path] = name if usable else path
    return names


def named_tensors(net: torch.nn.Module) -> dict[str, Any]:
    state = net.state_dict(keep_vars=True)
    return {name: state[path] for path, name in names_by_path(net, state).items()}


def as_parameter(rank: Rank, name: str, stored: Stored) -> Parameter:
    with no_dispatch():
        parameter: Any = Parameter(new_tensor(rank, stored), name)
    parameter._slice_of = stored.slice_of
    return parameter


def _matches(targets: Mapping[str, Any], values: Mapping[str, Any], strict: bool) -> dict[str, str]:
    """For the names of the net, those of the values: the same, or else with a prefix."""
    found = {name: name for name in targets if name in values}
    spare = [key for key in values if key not in found]
    for name in [] if strict else targets:
        key = None if name in found else next((k for k in spare if k.endswith(name)), None)
        if key is not None:
            prefix = key.removesuffix(name)
            warnings.warn(f"Loading at {user_line()} drops the prefix {prefix!r}.", stacklevel=4)
            found |= {n: prefix + n for n in targets if n not in found and prefix + n in values}
            used = set(found.values())
            spare = [key for key in spare if key not in used]
    return found


def _unpadded(shape: Shape) -> Shape:
    return _unpadded(shape[:-1]) if shape[-1:] == (1,) else shape


def same_kind(a: torch.dtype, b: torch.dtype) -> bool:
    kinds = {(t.is_floating_point, t.is_complex, t == torch.bool) for t in (a, b)}
    return len(kinds) == 1


def _fitted(rank: Rank, name: str, target: Any, value: Any, strict: bool) -> Stored:
    """A value as it goes into a tensor: whole, or as this rank's slice."""
    stored, layout = held_by(rank, value), held_layout(rank, target)
    shape, refusal = whole_shape(target), f"{name} cannot be loaded at {user_line()}"
    if stored.dtype != target.dtype and (strict or not same_kind(stored.dtype, target.dtype)):
        raise CheckpointError(f"{refusal}: it is {target.dtype} in the net, not {stored.dtype}.")
    if note := getattr(value, "_slice_of", None):
        if note.layout.world != rank.world or note.layout.box(rank.index) != note.layout.box(
            note.rank
        ):
            raise CheckpointError(
                f"{refusal}: rank {rank.index} of {rank.world} was given the slice of rank "
                f"{note.rank} of {note.layout.world}. Give each rank its own file, or use "
                "load_distributed_checkpoint."
            )
        stored = replace(stored, slice_of=note)
    elif not stored.slice_of and stored.shape != shape:
        if stored.shape == layout.local_shape(rank.index):
            return replace(stored, slice_of=Slice(layout, rank.index))
        if _unpadded(stored.shape) == _unpadded(shape):
            return held_by(rank, stored.read().reshape(shape))
    if shape_when_whole(stored) != shape:
        raise CheckpointError(
            f"{refusal}: it has shape {shape} in the net, not {shape_when_whole(stored)}."
        )
    return stored


def load_by_name(
    rank: Rank, net: torch.nn.Module, given: Mapping[str, Any], strict: bool
) -> tuple[list[str], list[str]]:
    targets = named_tensors(net)
    values = {name: value for name, value in given.items() if not isinstance(value, str)}
    found = _matches(targets, values, strict)

    def fit() -> dict[str, Stored]:
        return {
            name: _fitted(rank, name, adopt(rank, targets[name]), values[key], strict)
            for name, key in found.items()
        }

    with no_dispatch():
        sliced = any(getattr(values[key], "_slice_of", None) for key in found.values())
        fitted = together(rank, fit, "Loading slices") if sliced else fit()
        for name, stored in fitted.items():
            if stored.slice_of:
                assign_shard(rank, targets[name], stored)
            else:
                assign(rank, targets[name], stored, is_lazy(values[found[name]]))
    loaded = {id(targets[name]) for name in found}
    missing = [name for name, tensor in targets.items() if id(tensor) not in loaded]
    if missing:
        warnings.warn(
            f"At {user_line()}, {len(missing)} of the net's parameters have no value to load: "
            f"{listing([*missing[:8]])}.",
            stacklevel=3,
        )
    return missing, [name for name in given if name not in found]
