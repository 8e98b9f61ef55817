"""Communication with gradients: between layouts, within a group, and between meshes."""

from .autograd import Map, backward_map, linear, unchanged
from .between_meshes import receive, send
from .by_host import ByHost, HostRouter, host_router, sparse_refusal
from .coalesced import ALONE_BYTES, start_gathers, start_sums
from .peers import Peers
from .plans import LocalStep, Redistribution, redistribution
from .sparse import (
    Gradient,
    SparseGrad,
    add_rows,
    counted,
    distinct,
    gather_rows,
    last_order,
    prepare_rows,
    put_rows,
    redistribute_rows,
    takes_rows,
)
