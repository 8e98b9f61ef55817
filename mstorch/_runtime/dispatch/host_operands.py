"""On a rank that has a GPU: an operator's tensors that are still on the host go there."""

from functools import lru_cache

from torch import Tensor

from ..base import Args, Function, Kwargs, map_distinct, tensors_in, upload
from ..state import Rank
from ..tensor import ShardedTensor, bring_home, home, layout_of, lineage, pending_of, tag
from .op_info import name_of_function, op_info
from .pending import resolve

# These take tensors on two devices on purpose, or want lengths and counters on the host.
_MIXING = """copy_ to type_as view_as expand_as reshape_as backward grad tensor_split ctc_loss
    _pack_padded_sequence _pad_packed_sequence lstm gru rnn_tanh rnn_relu"""


@lru_cache(maxsize=4096)
def _mixes(func: Function) -> bool:
    name, info = name_of_function(func), op_info(func)
    is_on_lists = name.startswith(("_foreach_", "_fused_"))
    return bool(info.access or info.is_factory or is_on_lists or name in _MIXING.split())


def on_one_device(
    rank: Rank, func: Function, args: Args, kwargs: Kwargs | None
) -> tuple[Args, Kwargs | None]:
    """The arguments, with copies for those on the wrong device. Dispatch must be off."""
    tensors = tensors_in((args, kwargs) if kwargs else args)
    hosted = [tensor for tensor in tensors if tensor.is_cpu]
    if not hosted or not any(tensor.is_cuda for tensor in tensors) or _mixes(func):
        return args, kwargs
    for tensor in hosted:
        if getattr(tensor, "_is_param", False):
            bring_home(rank, tensor)
    written = tensors[:1] if op_info(func).is_inplace else tensors_in((kwargs or {}).get("out"))
    stays_on_host = any(tensor.is_cpu for tensor in written)

    def moved(tensor: Tensor) -> Tensor:
        if tensor.is_meta or tensor.is_cpu == stays_on_host:
            return tensor
        if not isinstance(tensor, ShardedTensor):  # torch takes a 0-d one as a number.
            is_number = tensor.is_cpu and not tensor.ndim
            return tensor.cpu() if stays_on_host else tensor if is_number else _up(rank, tensor)
        tensor = resolve(rank, tensor) if pending_of(tensor) else tensor
        copy = tensor.cpu() if stays_on_host else _up(rank, tensor)
        if copy is not tensor:
            lineage.give(tag(copy, layout_of(tensor)), lineage.of(tensor))
        return copy

    return map_distinct(moved, (args, kwargs))


def _up(rank: Rank, tensor: Tensor) -> Tensor:
    return upload(tensor, home(rank, tensor))
