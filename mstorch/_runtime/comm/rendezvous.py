"""A part of torchrun's store that no earlier attempt of the job has written to.

torchrun keeps its store across restarts, and there the new ranks would find the addresses of the
dead ones. Its count of restarts cannot tell them apart, since each host counts for itself.
"""

import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from ..base import Kwargs, ParallelError, listing, user_line


def fresh_store(limit: timedelta) -> Kwargs:
    """Arguments for `init_process_group`. Rank 0 picks a prefix, and tells whoever asks anew."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return {}  # Rank 0 then opens a new store.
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
