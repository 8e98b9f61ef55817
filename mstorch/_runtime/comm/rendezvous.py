"""The store in which a job's ranks find each other."""

import hashlib
import os
import tempfile
import time
import uuid
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from ..._launchers import Seat, keep_to_loopback, meeting_place
from ..base import Kwargs, ParallelError, listing, user_line


def _can_meet_in_a_file(seat: Seat) -> bool:
    return bool(seat.job) and seat.local_size == seat.size


def require_meeting(seat: Seat) -> None:
    if not (meeting_place() or _can_meet_in_a_file(seat)):
        raise ParallelError(
            f"At {user_line()}, this is rank {seat.rank} of {seat.size} by {seat.launcher}, but "
            "nothing says where the ranks meet. Set MASTER_ADDR and MASTER_PORT to rank 0's host "
            f"and a free port on every rank, or start the job with `mstorch run -n {seat.size}`."
        )


def meeting(seat: Seat, limit: timedelta) -> Kwargs:
    """Arguments for `init_process_group`."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _fresh_store(limit)
    if meeting_place():
        return {}  # Rank 0 then opens a new store.
    keep_to_loopback()
    folder = Path(tempfile.gettempdir(), f"mstorch-{os.getuid()}")
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid() or folder.lstat().st_mode & 0o077:
        raise ParallelError(
            f"At {user_line()}, the ranks would meet in {folder}, which others can write to. "
            "Remove it, or set MASTER_ADDR and MASTER_PORT."
        )
    store = dist.FileStore(str(folder / hashlib.sha256(seat.job.encode()).hexdigest()), seat.size)
    return {"store": store, "rank": seat.rank, "world_size": seat.size}


def _fresh_store(limit: timedelta) -> Kwargs:
    """A part of torchrun's store that no earlier attempt of the job has written to.

    torchrun keeps its store across restarts, and there the new ranks would find the addresses of
    the dead ones. Its count of restarts cannot tell them apart, since each host counts for itself.
    So rank 0 picks a prefix, and tells whoever asks anew.
    """
    shared, index, world = next(dist.rendezvous("env://", timeout=limit))
    store, name = dist.PrefixStore("mstorch", shared), uuid.uuid4().hex
    store.set_timeout(limit)
    if index:
        store.set(f"asks/{index}", name)
        name = store.get(f"answers/{name}").decode()
        store.set(f"{name}/came/{index}", "")
    absent, end = [] if index else list(range(1, world)), time.monotonic() + limit.total_seconds()
    while absent := [peer for peer in absent if not store.check([f"{name}/came/{peer}"])]:
        if time.monotonic() > end:
            raise ParallelError(f"init at {user_line()} waited in vain for rank {listing(absent)}.")
        for key in (f"asks/{peer}" for peer in absent):
            if store.check([key]):
                store.set(f"answers/{store.get(key).decode()}", name)
        time.sleep(0.01)
    return {"store": dist.PrefixStore(name, store), "rank": index, "world_size": world}
