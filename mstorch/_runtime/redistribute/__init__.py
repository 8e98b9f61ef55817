"""Communication with gradients: between layouts, and within a group."""

from .autograd import backward_map, linear, unchanged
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
    prepare_rows,
    put_rows,
    redistribute_rows,
    takes_rows,
)
