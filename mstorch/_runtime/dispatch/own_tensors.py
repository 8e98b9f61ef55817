"""Where replicas have batches of their own, a tensor without a layout may differ between ranks.

Outside the model, an operator would take it for replicated if it met one of the model's weights.
"""

from ..base import ParallelError, user_line
from ..state import Rank
from ..tensor import consistency, is_global
from .op_plan import OpCall, name_of
from .pending import resolve


class OwnTensors:
    may_differ = False


def compare_own_tensors(rank: Rank, call: OpCall) -> bool:
    """Returns whether the call has such tensors, which must then be compared every time."""
    if rank.step or call.is_inplace or not rank.caches[OwnTensors].may_differ:
        return False
    shaped = [tensor for tensor in call.tensors if tensor.ndim and not tensor.is_meta]
    own = {str(i): resolve(rank, t) for i, t in enumerate(shaped) if not is_global(t)}
    if len(own) in (0, len(shaped)):
        return False
    if consistency.differences(rank, own):
        raise ParallelError(
            f"{name_of(call.func)} at {user_line()} combines a weight that all replicas share with "
            "a tensor that differs between them. With local_batches=True, do that in the model's "
            "forward, or call the submodule that has the weight."
        )
    return True
