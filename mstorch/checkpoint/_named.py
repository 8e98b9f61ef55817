"""A net's tensors under MindSpore's names, and loading them by name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .._missing import NotOffered
from .._runtime.base import listing, no_dispatch, user_line
from .._runtime.state import Rank
from .._runtime.tensor import Role, global_shape, held_layout, is_sharded, role_of
from .._runtime.tensor.consistency import digest
from .._runtime.tensor.dtensor import adopt
from .._sharding.layout import Layout, Shape, block_of, count_of
from ..common.parameter import UNNAMED, Parameter, released_name
from ..nn.cell import Cell
from ._live import assign, assign_shard, global_shape_of, held_by, is_lazy, new_tensor
from ._participants import Participants
from ._replicas import checksum
from ._resume import keep_resume
from ._slices import require_one_save
from ._stored import CheckpointError, Slice, StoredTensor, resume_in
from ._unnoted import is_foreign


def refuse_encryption(key: bytes | None) -> None:
    if key is not None:
        raise NotOffered(f"The call at {user_line()} gives a key, but no file is ever encrypted.")


def names_by_path(
    net: torch.nn.Module, state: Mapping[str, Any], as_released: bool = False
) -> dict[str, str]:
    """In a Cell, a Parameter goes by its own name. Any other tensor goes by its path."""
    names: dict[str, str] = {}
    owners: dict[str, Any] = {}
    for path, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            name = path
            if isinstance(net, Cell) and isinstance(tensor, Parameter):
                name = released_name(tensor, tensor.name) if as_released else tensor.name
            usable = name != UNNAMED and owners.setdefault(name, tensor) is tensor
            names[path] = name if usable else path
    return names


def named_tensors(net: torch.nn.Module, as_released: bool = False) -> dict[str, Any]:
    state = net.state_dict(keep_vars=True)
    state |= net.named_parameters()  # SGD has some that only MindSpore's files hold.
    return {name: state[path] for path, name in names_by_path(net, state, as_released).items()}


def _targets_for(net: torch.nn.Module, values: Mapping[str, Any]) -> dict[str, Any]:
    """The net's tensors by their names, or by the release's if the values have more of those.

    `0.weight` is the end of many names, so only the release's longer ones count with a prefix.
    """
    now = named_tensors(net)
    if not any(getattr(tensor, "_spellings", ("",))[0] for tensor in now.values()):
        return now
    then = named_tensors(net, as_released=True)
    ends = {name.split(".", n)[-1] for name in values for n in range(name.count(".") + 1)}
    changed = [n for n in now.keys() | then.keys() if now.get(n) is not then.get(n)]
    found_now = sum(name in now and name in values for name in changed)
    return then if sum(name in then and name in ends for name in changed) > found_now else now


def as_parameter(rank: Rank, name: str, stored: StoredTensor) -> Parameter:
    with no_dispatch():
        parameter: Any = Parameter(new_tensor(rank, stored), name)
    parameter._slice_of, parameter._resume = stored.slice_of, stored.resume
    return parameter


def _matches(
    targets: Mapping[str, Any], values: Mapping[str, Any], strict: bool, base: str
) -> dict[str, str]:
    """Map the net's names to the values' names: equal, without `base`, or with a prefix."""
    keys = {name: name if name in values else name.removeprefix(base) for name in targets}
    found = {name: key for name, key in keys.items() if key in values}
    used, loaded = set(found.values()), {id(targets[name]) for name in found}
    spare = [key for key in values if key not in used]
    for name in [] if strict else targets:
        if name in found or id(targets[name]) in loaded:
            continue
        if key := next((key for key in spare if key.endswith(f".{name}")), None):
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


def _fitted(rank: Rank, name: str, target: Any, value: Any, strict: bool) -> StoredTensor:
    """Check a value against its target, and return it as global or as this rank's slice."""
    stored = value if isinstance(value, StoredTensor) else held_by(rank, value)
    layout, shape = held_layout(rank, target), global_shape(target)
    refusal = f"{name} cannot be loaded at {user_line()}"
    if stored.dtype != target.dtype and (strict or not same_kind(stored.dtype, target.dtype)):
        raise CheckpointError(f"{refusal}: it is {target.dtype} in the net, not {stored.dtype}.")
    if note := _note(value):
        saved, owner, _ = note
        if saved.world != rank.world or saved.box(rank.index) != saved.box(owner):
            raise CheckpointError(
                f"{refusal}: rank {rank.index} of {rank.world} was given the slice of rank "
                f"{owner} of {saved.world}. Give each rank its own file, or use "
                "load_distributed_checkpoint."
            )
        stored = replace(stored, slice_of=note)
    elif not stored.slice_of and stored.shape != shape:
        if stored.shape == layout.local_shape(rank.index):
            return replace(stored, slice_of=Slice(layout, rank.index))
        if _unpadded(stored.shape) == _unpadded(shape):
            return held_by(rank, stored.read().reshape(shape))
    if global_shape_of(stored) != shape:
        raise CheckpointError(
            f"{refusal}: it has shape {shape} in the net, not {global_shape_of(stored)}."
        )
    return stored


def _note(value: Any) -> Slice | None:
    return value.slice_of if isinstance(value, StoredTensor) else getattr(value, "_slice_of", None)


def _is_even(layout: Layout) -> bool:
    starts, stops = layout.corners
    return bool((stops - starts == stops[0] - starts[0]).all())


def _refuse_smaller_tensors(rank: Rank, slices: Mapping[str, StoredTensor]) -> None:
    """Refuse a value of a slice's shape that is equal on all ranks: it is from a smaller net."""
    sums = {
        name: digest(data)
        for name, stored in slices.items()
        if (data := stored.read()).numel() and (data != data.reshape(-1)[0]).any()
    }
    answers = rank.transport.all_gather_object(sums)
    for name in answers[0]:
        if all(answer.get(name) == sums.get(name) for answer in answers):
            raise CheckpointError(
                f"{name} cannot be loaded at {user_line()}: it has shape "
                f"{global_shape_of(slices[name])} in the net, and all ranks were given the same "
                f"tensor of shape {slices[name].shape}."
            )


def _refuse_other_places(rank: Rank, slices: Mapping[str, StoredTensor]) -> None:
    """A slice has the shape of this rank's, but its job may have had another order of blocks.

    If the same ranks hold the copies, only one order is possible for a tensor that is sharded along
    one axis, or into a prime number of blocks.
    """
    layouts = {name: s.slice_of.layout for name, s in slices.items() if s.slice_of}
    axes = {name: layout.axes for name, layout in layouts.items()}
    own = {name: (block_of(axes[name], rank.index), checksum(s)) for name, s in slices.items()}
    answers = rank.transport.all_gather_object(own)
    for name in own:
        count = count_of(axes[name])
        versions = {answer[name] for answer in answers if name in answer}
        is_plain = (
            sum(len(cut.axes) for cut in layouts[name].cuts) == 1 and not layouts[name].in_use
        )
        if len(versions) > count or not (is_plain or all(count % n for n in range(2, count))):
            raise CheckpointError(
                f"{name} cannot be loaded at {user_line()}: it has shape "
                f"{global_shape_of(slices[name])} in the net, and the file does not say which "
                f"slice its {slices[name].shape} is. Give all ranks' files and the job's strategy "
                "file to load_distributed_checkpoint."
            )


def _require_a_match(
    targets: Mapping[str, Any], values: Mapping[str, Any], found: Mapping[str, str]
) -> None:
    """An optimizer's counters have the same names in every net, so they alone are no match."""
    used = set(found.values())
    unused = [name for name in values if name not in used]
    if targets and unused and all(role_of(targets[name]) is Role.HOST_COUNTER for name in found):
        raise CheckpointError(
            f"Loading at {user_line()} is refused: no name among {some(unused[:3])} and the rest "
            f"is one of the net's, such as {some([*targets][:3])}. Rename the values, or load "
            "them into the part of the net that was saved."
        )


def _fit_together(
    rank: Rank, chosen: Mapping[str, Any], fit: Callable[[], dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """Slices are loaded by all ranks at once, and must all come from one save."""
    notes = {name: note for name, value in chosen.items() if (note := _note(value))}
    if not notes:
        return fit()
    ranks = Participants(rank, "Loading", "slices")
    fitted = ranks.together(fit)
    # Slices from the release name no save, but may come with the count of steps.
    steps = [digest(fitted[name].read()).crc for name in fitted.keys() & {"global_step"}]
    saves = ranks.gather({name: note.save or f"{steps}" for name, note in notes.items()})
    for name in {name: None for own in saves for name in own}:
        require_one_save(name, {peer: own.get(name, "none") for peer, own in enumerate(saves)})
    return fitted


def _assign_all(
    rank: Rank,
    targets: Mapping[str, Any],
    chosen: Mapping[str, Any],
    fitted: Mapping[str, StoredTensor],
) -> None:
    guessed = {
        name: stored
        for name, stored in fitted.items()
        if stored.slice_of and not _note(chosen[name]) and not is_sharded(chosen[name])
        if _is_even(stored.slice_of.layout)  # Only then do all ranks come to the same guess.
    }
    if guessed:
        _refuse_smaller_tensors(rank, guessed)
        _refuse_other_places(rank, {n: s for n, s in guessed.items() if is_foreign(chosen[n])})
    for name, stored in fitted.items():
        if stored.slice_of:
            assign_shard(rank, targets[name], stored)
        else:
            durable = isinstance(chosen[name], StoredTensor) or is_lazy(chosen[name])
            assign(rank, targets[name], stored, durable)


def load_by_name(
    rank: Rank, net: torch.nn.Module, given: Mapping[str, Any], strict: bool, every: bool = False
) -> tuple[list[str], list[str]]:
    """`given` holds tensors, strings, or what files hold. With `every`, none may be missing."""
    values = {name: value for name, value in given.items() if not isinstance(value, str)}
    targets = _targets_for(net, values)
    found = _matches(targets, values, strict, f"{getattr(net, 'base_model_prefix', '')}.")
    once = {id(targets[name]): name for name in reversed(found)}  # A tied tensor has many names.
    chosen = {name: values[found[name]] for name in reversed(once.values())}
    missing = [name for name, tensor in targets.items() if id(tensor) not in once]
    lack = f"At {user_line()}, there is no value to load for {some(missing)}."
    if missing and every:
        raise CheckpointError(lack)
    _require_a_match(targets, values, found)

    def fit() -> dict[str, StoredTensor]:
        return {n: _fitted(rank, n, adopt(rank, targets[n]), v, strict) for n, v in chosen.items()}

    with no_dispatch():
        _assign_all(rank, targets, chosen, _fit_together(rank, chosen, fit))
    keep_resume(net, resume_in(chosen.values()))
    if missing:
        warnings.warn(lack, stacklevel=3)
    return missing, [name for name in given if name not in found]


def some(names: list[str]) -> str:
    return listing([*names[:8], f"{len(names) - 8} more"] if names[8:] else [*names])
