"""The warning for an evaluation loop that keeps the graph of every batch.

MindSpore records nothing outside a gradient function, so its scripts have no `no_grad`. Here a call
must record, since `backward()` may follow, and a cell that was never told to train may be trained.
"""

import warnings
from weakref import WeakKeyDictionary, WeakSet

from .._runtime.base import no_dispatch, tensors_in, user_line
from .._runtime.state import Rank

_MOST_GRAPHS = 8


class _KeptGraph:
    """It lives as long as the autograd node whose hook it is, or until backward reaches that."""

    def __init__(self, kept: "WeakSet[_KeptGraph]") -> None:
        self.kept = kept
        kept.add(self)

    def __call__(self, _: object) -> None:
        self.kept.discard(self)


class _KeptGraphs(WeakKeyDictionary[object, WeakSet[_KeptGraph] | None]):
    """For each cell, until it has had its warning."""


def watch_graph(rank: Rank, cell: object, result: object) -> None:
    """Note the graph of an outermost call, and warn once if too many wait for a backward pass."""
    with no_dispatch():
        nodes = [node for tensor in tensors_in(result) if (node := tensor.grad_fn)]
    if not nodes or rank.config.is_trial:
        return
    cells = rank.caches[_KeptGraphs]
    if (kept := cells[cell] if cell in cells else cells.setdefault(cell, WeakSet())) is None:
        return
    graph = _KeptGraph(kept)
    for node in nodes:
        node.register_prehook(graph)
    if len(kept) > _MOST_GRAPHS:
        cells[cell] = None
        warnings.warn(
            f"At {user_line()}, the results of {len(kept)} calls of {type(cell).__name__} still "
            "hold their activations for a backward pass, so memory grows with every batch. "
            "Evaluate under torch.no_grad(), or keep only float(loss) or asnumpy(). If backward() "
            "does follow, call set_train() first.",
            stacklevel=3,
        )
