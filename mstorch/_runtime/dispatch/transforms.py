"""Functions that torch transforms or compiles, and that reach tensors of ours."""

from types import FrameType

from torch import Tensor

from ..base import ParallelError, user_line, with_tensors
from ..base.torch_private import in_transform, outside_transforms
from ..state import Rank
from ..tensor import alias, is_global
from .bypass import hides_value
from .inplace import run
from .op_plan import OpCall
from .rule import gathering

_FLEX_ATTENTION = "torch.nn.attention.flex_attention"


def with_whole_indices(rank: Rank, call: OpCall) -> bool:
    """Gather the masks and ids that a transformed function reads. Returns whether there were any.

    They have no gradient, so a copy will do.
    """
    if not in_transform():
        return False
    targets = call.targets

    def is_index(tensor: Tensor) -> bool:
        is_exact = not (tensor.is_floating_point() or tensor.is_complex())
        return is_exact and hides_value(tensor) and not any(tensor is t for t in targets)

    if not any(map(is_index, call.tensors)):
        return False
    with outside_transforms():
        gather = gathering("transform")
        call.tensors = [alias(run(rank, gather, t)) if is_index(t) else t for t in call.tensors]
    call.args, call.kwargs = with_tensors((call.args, call.kwargs), call.tensors)
    return True


def refuse_flex_attention(tensor: Tensor, caller: FrameType) -> None:
    if caller.f_globals.get("__name__") == _FLEX_ATTENTION and is_global(tensor):
        raise ParallelError(
            f"flex_attention at {user_line()} cannot run on a parallelized model's tensors: its "
            "compiled kernel would number heads and rows within each rank's shard. Use "
            "scaled_dot_product_attention, which is attn_implementation='sdpa' in transformers, or "
            "give parallelize an empty plan and local_batches=True."
        )
