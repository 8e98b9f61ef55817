"""Errors, the user's frames, nested arguments, and torch's private names."""

from . import generators, kernel_facts, packing, torch_private
from .custom_functions import is_function_input, refuse_custom_functions
from .device import (
    INTEGERS,
    accumulator,
    as_inference,
    autocast_type,
    autocasting,
    autocasts,
    clock,
    constant,
    counting_writes,
    lasting,
    lasting_like,
    strided_like,
    upload,
)
from .errors import IndexRangeError, ParallelError, ShapeError, StrategyError, listing
from .frames import frames, package_of, path_to, receiver, user_level, user_line
from .host_calls import HOST_CALLS, Effect, host_call
from .pytree import (
    SCALARS,
    Args,
    Function,
    Inputs,
    Kwargs,
    Map,
    map_distinct,
    map_tensors,
    tensors_in,
    with_tensors,
)
from .torch_private import no_dispatch
