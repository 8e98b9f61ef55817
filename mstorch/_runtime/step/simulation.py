"""Many ranks in one process: threads that take turns, and hand over when one must wait."""

import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import torch

from ..base import ParallelError, autocasting, autocasts, user_line
from ..comm import Board, DebugTransport, Scheduler, Stopped, simulated_transports
from ..dispatch import tripwire
from ..state import Rank, acting_as, current, new_rank, process_group

T = TypeVar("T")


def _ranks(kind: str, world: int, scheduler: Scheduler) -> list[Rank]:
    parent, links = current(), simulated_transports(kind, world, scheduler)
    checked = process_group.switched_on(process_group.CHECK_COLLECTIVES)
    if checked or isinstance(parent.transport, DebugTransport):
        links = list(map(DebugTransport, links))
    ranks = [new_rank(link, parent.config.options, parent.context.settings) for link in links]
    job, store = uuid.uuid4().hex[:12], torch.distributed.HashStore()
    for rank in ranks:
        rank.mesh.job = job
        rank.mesh.board = Board(store, partial(scheduler.pause, rank.index, lambda: True))
    return ranks


def simulate(fn: Callable[[], T], world_size: int, transport: str = "threads") -> list[T]:
    """Run `fn()` as every rank inside this process, and return the ranks' results.

    The ranks are threads that take turns. Each starts with a copy of the caller's context, grad
    mode, autocast and random state. The first failure of any rank is raised here, and so is a wait
    that could never end.

    Args:
        fn: The program of one rank. It must build its own net, and needs no `init()`.
        world_size: The number of ranks.
        transport: "threads" hands tensors over directly. "gloo" and "shared_memory" send real
            messages, for up to 8 ranks.

    Example:
        >>> import mstorch as ms
        >>> ms.simulate(ms.communication.get_rank, 3)
        [0, 1, 2]
    """
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ValueError(f"simulate at {user_line()} needs a positive world_size: {world_size!r}.")
    scheduler = Scheduler(world_size)
    ranks = _ranks(transport, world_size, scheduler)
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    casts = autocasts()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    results: dict[int, T] = {}
    failures: list[BaseException] = []

    def run(rank: Rank) -> None:
        try:
            scheduler.take_turn(rank.index)
            with (
                acting_as(rank),
                tripwire(rank),
                torch.inference_mode(inference),
                torch.set_grad_enabled(grad),
                torch.cuda.device(gpu) if gpu >= 0 else nullcontext(),
                autocasting(casts),
                torch.autograd.set_multithreading_enabled(False),
            ):
                results[rank.index] = fn()
        except Stopped:
            pass
        except BaseException as error:
            failures.append(error)
        finally:
            scheduler.hand_over(rank.index)

    scheduler.run([threading.Thread(target=run, args=(rank,), daemon=True) for rank in ranks])
    for rank in ranks:
        rank.transport.close()
    if failures:
        raise failures[0]
    if scheduler.stuck:
        waits = "; ".join(f"rank {r} at {line}" for r, line in sorted(scheduler.stuck.items())[:8])
        raise ParallelError(
            f"Some ranks wait for others that will never come: {waits}. Every rank must take the "
            "same steps, and reading the global value of a sharded tensor is such a step."
        )
    return [results[index] for index in range(world_size)]
