"""Starting communication, and asking about ranks and groups."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from .._launchers import seat
from .._missing import NotOffered
from .._runtime.base import ParallelError, user_line
from .._runtime.dispatch import follow_debug_switch
from .._runtime.manual import collectives
from .._runtime.state import current, devices, process_group

__all__ = [
    "HCCL_WORLD_COMM_GROUP",
    "MCCL_WORLD_COMM_GROUP",
    "NCCL_WORLD_COMM_GROUP",
    "GlobalComm",
    "create_group",
    "destroy_group",
    "get_group_rank_from_world_rank",
    "get_group_size",
    "get_local_rank",
    "get_local_rank_size",
    "get_process_group_ranks",
    "get_rank",
    "get_world_rank_from_group_rank",
    "init",
    "release",
]

HCCL_WORLD_COMM_GROUP, NCCL_WORLD_COMM_GROUP, MCCL_WORLD_COMM_GROUP = collectives.WORLD_NAMES

_BACKENDS = ("nccl", "gloo", "hccl", "mccl")


class GlobalComm:
    """The name of the group of all ranks, and whether this process has called `init`."""

    WORLD_COMM_GROUP = HCCL_WORLD_COMM_GROUP
    INITED = False


def init(
    backend_name: str | None = None,
    *,
    timeout: float | timedelta | None = None,
    check_collectives: bool | None = None,
) -> None:
    """Connect to the other ranks: on NCCL where there is CUDA, and on gloo otherwise.

    It adopts a process group that exists, and without a launcher the world is this one process.

    Args:
        backend_name: "nccl" and "hccl" are the same as no name. "mccl" keeps the work on the CPU,
            and so does "gloo" unless `device_target` is "GPU": then ranks may share a GPU.
        timeout: The seconds after which a collective fails, and says where each rank is. By
            default MSTORCH_TIMEOUT, or 1800.
        check_collectives: Whether the ranks compare each collective before they run it, which is
            slow and finds mistakes early. By default MSTORCH_CHECK_COLLECTIVES.

    Example:
        >>> from mstorch.communication import get_group_size, get_rank, init
        >>> init(timeout=600)
        >>> get_rank(), get_group_size()  # under `mstorch run -n 4`: 0 to 3, and 4
        (0, 1)
    """
    if backend_name is not None and backend_name not in _BACKENDS:
        kind = ValueError if isinstance(backend_name, str) else TypeError
        raise kind(f"init at {user_line()} takes one of {_BACKENDS}, not {backend_name!r}.")
    if check_collectives not in (None, True, False):
        raise TypeError(f"init at {user_line()} takes True or False for check_collectives.")
    process_group.init(current(), backend_name, timeout, check_collectives)
    if current().mesh.is_process:
        follow_debug_switch(current())
        GlobalComm.INITED = True


def release() -> None:
    """Close the process group. This also happens when the program ends."""
    process_group.leave(current(), user_line())
    GlobalComm.INITED &= not current().mesh.is_process


def _members(group: str) -> tuple[int, ...]:
    return collectives.group_named(current(), group, process_group.position(current())[1])


def get_rank(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """This rank's position in a group."""
    index = process_group.position(current())[0]
    if index not in _members(group):
        raise ParallelError(f"get_rank at {user_line()}: rank {index} is not in {group!r}.")
    return _members(group).index(index)


def get_group_size(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """The number of ranks in a group."""
    return len(_members(group))


def get_process_group_ranks(group: str = GlobalComm.WORLD_COMM_GROUP) -> list[int]:
    """The ranks of the world that are in a group."""
    return list(_members(group))


def get_group_rank_from_world_rank(world_rank_id: int, group: str) -> int:
    """A rank's position in a group."""
    if world_rank_id not in _members(group):
        raise ParallelError(f"At {user_line()}, rank {world_rank_id!r} is not in {group!r}.")
    return _members(group).index(world_rank_id)


def get_world_rank_from_group_rank(group: str, group_rank_id: int) -> int:
    """The rank of the world at a position of a group."""
    if group_rank_id not in range(len(members := _members(group))):
        raise ParallelError(
            f"At {user_line()}, {group!r} has {len(members)} ranks, so none at {group_rank_id!r}."
        )
    return members[group_rank_id]


def _of_world(caller: str, group: str) -> None:
    if group not in collectives.WORLD_NAMES:
        raise NotOffered(f"{caller} at {user_line()} knows only the world, not {group!r}.")


def get_local_rank(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """This rank's position on its host."""
    _of_world("get_local_rank", group)
    return (devices.local_rank_of_process() or 0) if current().mesh.is_process else current().index


def get_local_rank_size(group: str = GlobalComm.WORLD_COMM_GROUP) -> int:
    """The number of ranks on this host."""
    _of_world("get_local_rank_size", group)
    found = seat() if current().mesh.is_process else None
    return (found and found.local_size) or get_group_size()


def create_group(group: str, rank_ids: Sequence[int], options: Any = None) -> None:
    """Name a group for the collective operators. Its members must call this; others may."""
    rank = current()
    if not isinstance(group, str) or not isinstance(rank_ids, (list, tuple, range)):
        raise TypeError(f"create_group at {user_line()} takes a name and a list of ranks.")
    if process_group.position(rank)[1] > 1:
        process_group.join(rank)
    members = tuple(sorted(rank_ids))
    world = max(rank.world, rank.config.options.get("device_num", 1))
    if not members or len(set(members)) < len(members) or not set(members) <= set(range(world)):
        raise ParallelError(
            f"create_group at {user_line()} needs distinct ranks below {world}, not {rank_ids}."
        )
    if group in collectives.WORLD_NAMES or rank.mesh.groups.setdefault(group, members) != members:
        raise ParallelError(f"create_group at {user_line()}: the name {group!r} is taken.")
    if rank.index in members:
        rank.transport.prepare(members)


def destroy_group(group: str) -> None:
    """Free a group's name."""
    if current().mesh.groups.pop(group, None) is None:
        raise ParallelError(f"destroy_group at {user_line()}: create_group made no {group!r}.")
