"""Loading: everything is checked on every rank before anything is changed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .._runtime.base import listing, no_dispatch, user_line
from .._runtime.dispatch import laid_out_like, shard_in_place
from .._runtime.state import LOCAL_VIEW_MODES, Rank, current
from .._runtime.tensor import (
    Role,
    ShardedTensor,
    deferred_tensor,
    global_shape,
    is_optimizer_state,
    is_unplaced,
    layout_of,
)
from .._runtime.tensor.dtensor import adopt
from .._sharding.layout import Shape
from ._files import PathLike, is_model_folder, read_file
from ._folder import Saved, is_committed, open_saved
from ._live import assign, new_tensor
from ._named import load_by_name, names_by_path, same_kind, some
from ._participants import Participants
from ._pretrained_keys import with_model_keys
from ._resume import Resume, keep_resume
from ._state import (
    Optimizers,
    connected,
    generators,
    is_layerwise,
    optimizers,
    parameter_groups,
    set_loss_scales,
)
from ._stored import CheckpointError, StoredTensor, box_at, stacked
from ._tree import decode, entries, key_of, leaves

# A torch optimizer keeps its own parameters and its own choice of kernels.
_NOT_RESTORED = ("params", "foreach", "fused", "capturable", "differentiable")
_ATTEMPTS = 50  # for the ranks to open the same save, while another job keeps replacing it


class Progress(NamedTuple):
    """The `step` and `extra` that `save` was given."""

    step: int | None
    extra: Any


def _resplit(
    key: str, parts: list[StoredTensor], shapes: list[Shape], index: int
) -> StoredTensor | None:
    """Concatenate the saved parts, split them into `shapes`, and return piece `index`."""
    every = [*(part.shape for part in parts), *shapes]
    for dim in range(min(map(len, every))):
        lengths = [shape[dim] for shape in shapes]
        alike = len({shape[:dim] + shape[dim + 1 :] for shape in every}) == 1
        if alike and sum(lengths) == sum(part.shape[dim] for part in parts):
            start = [sum(lengths[:index]) * (d == dim) for d in range(len(every[0]))]
            return stacked(key, parts, dim).part(box_at(start, shapes[index]))
    return None


class _PendingLoad:
    """The changes that loading will make on one rank."""

    def __init__(self, rank: Rank, saved: Saved, shapes: dict[int, list[Shape]]) -> None:
        self.rank, self.saved = rank, saved
        self.shapes = shapes  # by the id of a layerwise tensor, its shape on each rank
        self.changes: list[Callable[[], Any]] = []
        self.keys: dict[int, str] = {}  # the saved key, by the id of the tensor that it fills
        self.me = rank.index if saved.world == rank.world else 0  # the saving rank to read from
        modes = {saved.index["mode"], rank.config.mode}
        self.own_values = saved.world == rank.world and (
            modes <= set(LOCAL_VIEW_MODES) or modes == {"stand_alone"}
        )

    def refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.saved.folder} cannot be loaded at {user_line()}: {reason}.")

    def plain(self, tree: Any, rank: int) -> Any:
        return decode(tree, lambda key: self.saved.tensor(key, rank).read())

    def value(self, key: str, like: Any) -> StoredTensor:
        """The saved tensor that holds the global value of `like`."""
        parts, own = self.saved.parts(key), self.own_values and layout_of(like) is None
        shapes = self.shapes.get(id(like), [global_shape(adopt(self.rank, like))])
        index = self.rank.index if len(shapes) > 1 else 0
        if len(parts) == 1:
            parts = [self.saved.tensor(key, self.me if own else 0)]
            if not own and like.requires_grad and self.saved.differs(key):
                warnings.warn(f"The ranks saved different {key}; all get rank 0's.", stacklevel=2)
            if parts[0].shape == shapes[index]:
                return parts[0]
        if [part.shape for part in parts] == shapes:
            return parts[index]
        if stored := _resplit(key, parts, shapes, index):
            return stored
        found = listing([part.shape for part in parts])
        raise self.refusal(f"{key} was saved with shape {found}, and has {shapes[index]} here")

    def module(self, section: str, module: torch.nn.Module) -> list[str]:
        """A tensor is found by its path, or else by its name. Returns the paths not found."""
        state, missing = module.state_dict(keep_vars=True), []
        tree, names = self.saved.tree(section, self.me), names_by_path(module, state)
        saved, released = entries(tree) if tree else {}, names_by_path(module, state, True)
        for path, tensor in state.items():
            owner, _, attribute = path.rpartition(".")
            key = key_of(saved.get(path))
            if key is None and released.get(path) != names.get(path):  # A path may end in a name.
                key = key_of(saved.get(path.removesuffix(names[path]) + released[path]))
            for known in (names, released):
                key = key or self.saved.index["names"].get(known.get(path))
            if attribute == "_extra_state" and path in saved:
                setter = module.get_submodule(owner).set_extra_state
                self.changes.append(partial(setter, self.plain(saved[path], self.me)))
            elif key is None:
                missing.append(path)
            elif id(tensor) not in self.keys:
                self.tensor(key, tensor)
            elif self.keys[id(tensor)] != key:
                raise self.refusal(f"{self.keys[id(tensor)]} and {key} are tied only here")
        return [f"{section}.{path}" for path in missing if id(state[path]) not in self.keys]

    def tensor(self, key: str, tensor: Any) -> None:
        stored = self.value(key, tensor)
        if not same_kind(stored.dtype, tensor.dtype):
            raise self.refusal(f"{key} was saved as {stored.dtype}, and is {tensor.dtype} here")
        if tensor.is_sparse:
            raise self.refusal(f"{key} is a sparse tensor here, which cannot be filled")
        self.keys[id(tensor)] = key
        self.changes.append(partial(assign, self.rank, tensor, stored, True))

    def unused(self) -> list[str]:
        """The saved net's tensors that have no place in this one."""
        spared = {*self.keys.values(), *self.saved.index["optimizer_keys"]}
        saved = entries(self.saved.tree("model", self.me))
        keys = (key_of(leaf) for path, leaf in saved.items() if not path.endswith("_extra_state"))
        return [key for key in dict.fromkeys(keys) if key and key not in spared]

    def torch_optimizer(self, section: str, net: Any, optimizer: Any) -> None:
        saved = entries(self.saved.tree(section, self.me) or {"dict": []})
        if saved.keys() != {"state", "param_groups"}:
            raise self.refusal(f"it has no torch optimizer as its {section}")
        groups, settings = parameter_groups(net, optimizer), self.plain(saved["param_groups"], 0)
        if [set(group) for group in groups] != [set(group["params"]) for group in settings]:
            raise self.refusal(f"its {section} has other parameters, or has them in other groups")
        if foreign := set(optimizer.defaults) - set(settings[0]) - set(_NOT_RESTORED):
            raise self.refusal(f"its {section} is of a kind without {listing(sorted(foreign))}")
        slots, waiting = entries(saved["state"]), list[Any]()

        def state(parameter: Any, group: dict[str, Any], key: str) -> Any:
            stored = self.saved.tensor(key, self.me if self.own_values else 0)
            saved_like = self.saved.tensors.get(self.keys.get(id(parameter), ""))
            shape = saved_like.shape if saved_like else global_shape(adopt(self.rank, parameter))
            if key.endswith(".step") and not (group.get("fused") or group.get("capturable")):
                return stored.read()
            if not shape or self.saved.tensor(key).shape != shape:
                return stored.read().to(parameter.device)
            tensor = _state_like(self.rank, parameter, self.value(key, parameter))
            if is_unplaced(parameter):
                waiting.append((tensor, parameter))
            return tensor

        def restore() -> None:
            optimizer.state.clear()
            for group, live, values in zip(groups, optimizer.param_groups, settings):
                live.update({k: v for k, v in values.items() if k not in _NOT_RESTORED})
                for path, parameter in group.items():
                    if path in slots:
                        tensor = partial(state, parameter, live)
                        optimizer.state[parameter] = decode(slots[path], tensor)
            if waiting:
                optimizer.register_step_pre_hook(partial(_follow_parameters, waiting))

        self.changes.append(restore)

    def random_state(self, net: torch.nn.Module) -> None:
        """A rank that did not exist gets a generator's state only if all ranks had the same."""
        saved, index = self.saved, self.rank.index
        for name, (_, setter) in generators(self.rank, net).items():
            if by_rank := saved.index["state"].get(f"random.{name}"):
                keys = filter(None, (key_of(leaf) for _, leaf in leaves(by_rank[0], ())))
                is_common = not (any(by_rank[1:]) or any(map(saved.differs, keys)))
                if index < saved.world or is_common or name == "seeded":
                    value = self.plain(saved.tree(f"random.{name}", index), index)
                    self.changes.append(partial(setter, value))

    def section(self, name: str) -> Any:
        return self.plain(self.saved.tree(name, self.me), self.me)

    def owners(self, owners: dict[str, Any], strict: bool) -> None:
        """The net's and the optimizers' tensors."""
        net, missing = owners["model"], []
        for section, owner in owners.items():
            if isinstance(owner, torch.nn.Module):
                missing += self.module(section, owner)
            else:
                self.torch_optimizer(section, net, owner)
        for keys, fault in ((missing, "it lacks"), (self.unused(), "the net lacks")):
            if strict and keys:
                raise self.refusal(f"{fault} {some(keys)}")
        tensors = [t for t in net.state_dict(keep_vars=True).values() if torch.is_tensor(t)]
        weights = [tensor for tensor in tensors if not is_optimizer_state(tensor)]
        if weights and not any(id(weight) in self.keys for weight in weights):
            raise self.refusal(
                f"none of its tensors, such as {some(self.unused()[:2]) or 'none'}, has a place "
                f"in the net, which has {some(missing[:2])}. Load it into the part that was saved"
            )


def _state_like(rank: Rank, parameter: Any, value: StoredTensor) -> Any:
    """New state for a torch optimizer, sharded like its parameter."""
    if not isinstance(parameter, ShardedTensor):
        tensor = torch.empty_like(parameter, dtype=value.dtype)
        assign(rank, tensor, value, True)
    elif layout := layout_of(parameter):
        tensor = deferred_tensor(rank, value.shape, value.dtype, value.read_into, None)
        shard_in_place(rank, tensor, layout)
    else:
        tensor = new_tensor(rank, value)
        tensor._state.role = Role.LIKE_PARAMETER
    return tensor


def _follow_parameters(waiting: list[tuple[Any, Any]], *_: Any) -> None:
    """By the first step the parameters are sharded, so each rank reads only its shard of state."""
    with no_dispatch():
        while waiting:
            laid_out_like(current(), *waiting.pop())


def _open_together(ranks: Participants, folder: PathLike) -> Saved:
    for _ in range(_ATTEMPTS):
        saved = ranks.together(partial(open_saved, folder))
        if len(set(ranks.gather(tuple(saved.sources)[:1]))) == 1:  # A name has the save's id.
            return saved
    raise CheckpointError(
        f"{ranks.what} is refused: the ranks find different checkpoints. Give all the same folder."
    )


def load(
    folder: PathLike,
    net: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    random_state: bool = True,
) -> Progress:
    """Restore what `save` wrote, on any number of ranks and under any strategy. All ranks call it.

    Args:
        folder: From `save`. It may also be a file of weights or a Hugging Face model's folder,
            which may have more tensors than the net.
        net: The Cell or Module to fill.
        optimizer: The optimizer or list of optimizers to fill.
        strict: If false, the net and the checkpoint may each have tensors that the other lacks.
        random_state: Whether to restore the random generators and the place in the data too.

    Returns:
        A named tuple of the `step` and the `extra` that were saved.

    Raises:
        CheckpointError: On all ranks, for a damaged file or a tensor that does not fit. Nothing
            has changed then.

    Example:
        >>> import tempfile, torch, mstorch as ms
        >>> def model():
        ...     return ms.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 6)), {"0": "colwise"})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = ms.simulate(lambda: ms.checkpoint.save(folder, model(), step=7), 2)
        ...     ms.simulate(lambda: ms.checkpoint.load(folder, model()).step, 3)
        [7, 7, 7]
    """
    rank = connected()
    ranks = Participants(rank, "Loading", folder)
    if os.path.isfile(folder) or (is_model_folder(folder) and not is_committed(folder)):
        if optimizers(net, optimizer):
            raise CheckpointError(f"{folder}, read at {user_line()}, has only a net's weights.")
        values = ranks.together(lambda: with_model_keys(net, read_file(folder)))
        load_by_name(rank, net, values, False, strict)
        return Progress(None, None)

    def verify() -> tuple[dict[str, Any], list[Any]]:
        owners = {"model": net, **optimizers(net, optimizer)}
        saved.verify(rank.index, rank.world)
        modules = [owner for owner in owners.values() if isinstance(owner, torch.nn.Module)]
        tensors = [t for module in modules for t in module.state_dict(keep_vars=True).values()]
        return owners, [t for t in tensors if is_layerwise(rank, t)]

    def make_plan() -> tuple[_PendingLoad, Progress]:
        plan = _PendingLoad(rank, saved, {id(t): list(s) for t, s in zip(layerwise, zip(*shapes))})
        plan.owners(owners, strict)
        if random_state:
            plan.random_state(net)
        if scales := plan.section("loss_scales"):
            plan.changes.append(partial(set_loss_scales, rank, owners, scales))
        place = plan.section("place") if random_state else None
        plan.changes.append(partial(keep_resume, net, Resume(place, {}, {})))
        return plan, Progress(*map(plan.section, Progress._fields))

    with no_dispatch():
        saved = _open_together(ranks, folder)
        owners, layerwise = ranks.together(verify)
        shapes = ranks.gather([global_shape(tensor) for tensor in layerwise])
        plan, progress = ranks.together(make_plan)
        ranks.together(lambda: [change() for change in plan.changes])
    return progress
