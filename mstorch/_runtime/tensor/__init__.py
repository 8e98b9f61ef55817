"""The sharded tensor: its state, its initial values, and what it means to the calling code."""

from . import consistency, dtensor, generator, geometry, lineage, meta, rng, samples, semantics
from .deferred_init import (
    DeferredInit,
    Fill,
    allocate,
    bring_home,
    deferred_init_of,
    deferred_tensor,
    placeholder,
)
from .geometry import base_storage, is_copy
from .sharded import (
    Geometry,
    Pending,
    Role,
    ShardedTensor,
    TensorState,
    alias,
    bare,
    bucket_bytes_of,
    global_shape,
    held_layout,
    home,
    is_global,
    is_offloaded,
    is_optimizer_state,
    is_sharded,
    is_unplaced,
    layout_of,
    pending_of,
    raw_data,
    raw_grad,
    raw_shape,
    replace_data,
    role_of,
    tag,
)
