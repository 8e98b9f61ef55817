"""torch.distributed's collectives, called by the user on tensors of ours.

They take each rank's tensor for a value of its own. That is right for a replicated tensor, and
they run on this rank's copy of it. Shards would be mixed as if they were copies, so they raise.
"""

import sys
from functools import partial

import torch.distributed as dist
from torch import Tensor

from ..base import Function, ParallelError, no_dispatch, tensors_in, user_line, with_tensors
from ..base.torch_private import collective_operators, dispatch_is_off, is_collective_code
from ..dispatch import after_write, before_write, name_of, resolved, rewrite
from ..state import current
from ..tensor import bare, deferred_init_of, is_copy, is_sharded, pending_of

# Those that the installed torch lacks are skipped.
_NAMES = """all_gather all_gather_coalesced all_gather_into_tensor all_gather_single all_reduce
    all_reduce_coalesced all_to_all all_to_all_single broadcast gather gather_single irecv isend
    recv reduce reduce_scatter reduce_scatter_single reduce_scatter_tensor scatter send"""


def _refuse_shard(name: str, tensor: Tensor) -> None:
    if is_sharded(tensor) or pending_of(tensor) or is_copy(tensor):
        raise ParallelError(
            f"torch.distributed's {name} at {user_line()} would take this rank's part of a sharded "
            "tensor for all of it. Weights, gradients and results are global values already, so "
            "leave the call out, or pass full_tensor(), or to_local() for the shard."
        )


def _on_copies(collective: Function, *args: object, **kwargs: object) -> object:
    rank = current()
    with no_dispatch():
        tensors = [resolved(rank, tensor) for tensor in tensors_in((args, kwargs))]
        for tensor in tensors:
            _refuse_shard(name_of(collective), tensor)
        if rank.is_dry_run:
            return NotImplemented
        before_write(rank, tensors)
        args, kwargs = with_tensors((args, kwargs), map(bare, tensors))
        result = collective(*args, **kwargs)
        after_write(rank, tensors)
        return result


def is_complex(self: Tensor) -> bool:
    """Whether the type is complex."""
    # In torch 2.11 most collectives do not dispatch, but they ask their tensors this.
    if not dispatch_is_off() and is_collective_code(caller := sys._getframe(1)):
        with no_dispatch():
            if deferred_init_of(self):
                resolved(current(), self)
            _refuse_shard(caller.f_code.co_name, self)
    return self.dtype.is_complex


_functions = [getattr(dist, name) for name in _NAMES.split() if hasattr(dist, name)]
for _collective in (*_functions, *collective_operators()):
    rewrite(_collective, everywhere=True)(partial(_on_copies, _collective))
