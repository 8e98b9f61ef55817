"""DTensor, the form in which sharded tensors enter and leave. It is imported on demand."""

from __future__ import annotations

import sys
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor

from ..._sharding.layout import Axes, Cut, Layout, matrix_axes, members
from ..base import ParallelError, map_tensors, no_dispatch, tensors_in, torch_private, user_line
from ..comm import agree
from ..state import Rank, require_world
from .sharded import Role, ShardedTensor, alias, is_sharded, layout_of, tag

if TYPE_CHECKING:
    from torch.distributed.tensor import DeviceMesh, DTensor, Placement

T = TypeVar("T")


class _DeviceMeshes(dict[tuple[int, ...], "DeviceMesh"]):
    """The meshes that a rank has made, by shape."""


def _nested_chunks(length: int, axes: Axes) -> Cut:
    cut = Cut.even(length)
    for axis in axes:
        cut = cut.refined((axis,))
    return cut


def _unlike_shard(layout: Layout) -> int | None:
    """A dimension whose blocks are not those of DTensor's `Shard`, if there is one."""
    for dim, cut in enumerate(layout.cuts):
        if cut != _nested_chunks(layout.shape[dim], tuple(sorted(cut.axes, reverse=True))):
            return dim
    return None


def placements(layout: Layout) -> tuple[Placement, ...]:
    from torch.distributed.tensor import Partial, Replicate, Shard

    if (dim := _unlike_shard(layout)) is not None:
        raise ParallelError(
            f"The tensor at {user_line()} has dimension {dim} split at {layout.cuts[dim].bounds}, "
            "which DTensor placements cannot describe. Use .sharding, to_local() or full_tensor()."
        )
    roles: dict[object, Placement] = dict.fromkeys(layout.partial, Partial())
    roles |= {axis: Shard(dim) for dim, cut in enumerate(layout.cuts) for axis in cut.axes}
    return tuple(roles.get(axis, Replicate()) for axis in layout.mesh_axes)


def open_groups(rank: Rank, layout: Layout) -> list[torch.distributed.ProcessGroup]:
    """torch's groups along the layout's mesh axes. `state_dict` must find them open already."""
    groups = (rank.transport.process_group(members((a,), rank.index)) for a in layout.mesh_axes)
    return [group for group in groups if group is not None] if layout.world == rank.world else []


def device_mesh(rank: Rank, layout: Layout) -> DeviceMesh:
    """The mesh of `placements`."""
    from torch.distributed.device_mesh import DeviceMesh

    shape, kind, known = layout.device_matrix, rank.device.type, rank.caches[_DeviceMeshes]
    if shape not in known:
        if not (groups := open_groups(rank, layout)):
            ranks = torch.arange(layout.world, device="cpu").view(shape)
            return torch_private.unconnected_mesh(kind, ranks, rank.index)
        if len(groups) == 1:
            known[shape] = DeviceMesh.from_group(groups[0], kind)
        else:
            ranks = torch.tensor(rank.transport.global_ranks, device="cpu").view(shape)
            names = tuple(f"axis{i}" for i in range(len(groups)))
            known[shape] = DeviceMesh.from_group(groups, kind, ranks, mesh_dim_names=names)
    return known[shape]


def exportable(rank: Rank, layout: Layout) -> bool:
    connected = rank.mesh.process_group is not None and layout.world == rank.world
    return connected and _unlike_shard(layout) is None


def to_dtensor(rank: Rank, shard: Tensor, layout: Layout) -> DTensor:
    """A DTensor that shares memory and gradient with a plain shard."""
    from torch.distributed.tensor import DTensor

    roles = placements(layout)
    if not exportable(rank, layout):
        raise ParallelError(
            f"to_dtensor() at {user_line()} needs a process group of {layout.world} ranks. "
            "Start the program with torchrun and call init()."
        )
    like, mesh = torch.empty(layout.shape, device="meta"), device_mesh(rank, layout)
    return DTensor.from_local(shard, mesh, roles, shape=like.shape, stride=like.stride())


class _NoStorage:
    """A DTensor's `storage`, which is safetensors' last try. torch's error names no way out."""

    def __call__(self) -> None:
        raise ParallelError(
            f"The call at {user_line()} needs the memory of a whole tensor, and this entry of a "
            "state_dict is sharded. Save mstorch.parallel.full_state_dict(model) instead."
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return set, ()  # The file must open without mstorch.


def saved(rank: Rank, tensor: Tensor) -> Tensor:
    """An entry of a `state_dict`: a DTensor that shares the memory, where that is possible."""
    if (layout := layout_of(tensor)) and exportable(rank, layout):
        with no_dispatch():
            tensor = to_dtensor(rank, alias(tensor), layout)
        vars(tensor)["storage"] = _NoStorage()
    elif isinstance(tensor, ShardedTensor):
        tensor._state.role = Role.EXPORTED
    return tensor


def exported(rank: Rank, tensor: Tensor) -> Tensor:
    """Like `saved`, for torch's own objects: what is not sharded is a plain tensor."""
    with no_dispatch():
        return saved(rank, tensor) if is_sharded(tensor) else alias(tensor)


def is_dtensor(tensor: Tensor) -> bool:
    return issubclass(
        type(tensor), getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def adopt(rank: Rank, tensor: Tensor) -> Tensor:
    """A DTensor as a tensor of ours that shares its memory; any other tensor as it is."""
    return _from_dtensor(rank, cast("DTensor", tensor)) if is_dtensor(tensor) else tensor


def adopt_stored(rank: Rank, state: T) -> T:
    """`adopt` for all of a state_dict. If one rank has another's shards, every rank raises."""
    found = [cast("DTensor", tensor) for tensor in tensors_in(state) if is_dtensor(tensor)]
    if any(not role.is_replicate() for tensor in found for role in tensor.placements):
        if rank.mesh.is_process:
            require_world(rank)
        mine = {_other_owner(rank, tensor) for tensor in found} - {None}
        everyones = agree(rank.transport, "loads shards", mine)
        for here, owners in zip(rank.transport.global_ranks, everyones):
            if owners:
                raise _foreign_shard(here, owners.pop())
    return map_tensors(partial(adopt, rank), state)


def _other_owner(rank: Rank, tensor: DTensor) -> int | None:
    """The rank that has pickled a DTensor, if its shard is not this rank's. The mesh recalls it."""
    mesh, here = tensor.device_mesh, rank.transport.global_ranks[rank.index]
    places, theirs = (mesh.mesh == here).nonzero().tolist(), mesh.get_coordinate()
    if places and theirs is not None:
        pairs = zip(places[0], theirs, tensor.placements)
        if any(mine != other and not role.is_replicate() for mine, other, role in pairs):
            return int(mesh.mesh[tuple(theirs)])
    return None


def _foreign_shard(here: int, owner: int | None) -> ParallelError:
    return ParallelError(
        f"At {user_line()}, rank {here} has a DTensor that holds the shard of rank {owner}. Let "
        "each rank save and load its own file, or use mstorch.checkpoint.save, "
        "torch.distributed.checkpoint or mstorch.parallel.full_state_dict."
    )


def _from_dtensor(rank: Rank, tensor: DTensor) -> Tensor:
    from torch.distributed.tensor import Replicate, Shard

    if rank.mesh.is_process:
        require_world(rank)
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    if mesh.size() != rank.world:
        raise ParallelError(
            f"The DTensor at {user_line()} lives on {mesh.size()} of {rank.world} ranks. "
            "Give it a mesh over all of them, or pass its full_tensor()."
        )
    if (owner := _other_owner(rank, tensor)) is not None:
        raise _foreign_shard(rank.transport.global_ranks[rank.index], owner)
    in_order = mesh.mesh.flatten().tolist() == list(rank.transport.global_ranks)
    plain = [p if in_order and type(p) is Shard else Replicate() for p in tensor.placements]
    if plain != list(tensor.placements):
        tensor = tensor.redistribute(placements=plain)
    cuts = [Cut.even(length) for length in shape]
    for role, axes in zip(plain, matrix_axes(mesh.shape)):
        if isinstance(role, Shard):
            cuts[role.dim] = cuts[role.dim].refined(axes)
    return tag(alias(tensor.to_local()), Layout(rank.world, cuts))
