"""What lasts for one root call, or for one backward pass."""

from dataclasses import dataclass, field
from weakref import WeakSet, ref

from torch import Tensor, UntypedStorage

from ..base.torch_private import next_node_number
from .caches import ByClass
from .config import Config


@dataclass(eq=False)
class StepContext:
    """The autograd nodes of a step carry it, so that backward finds the config of its forward."""

    config: Config
    first: bool = False  # whether the ranks compare each step before they take it
    backward: bool = False
    in_cell: bool = False  # whether the root is a module, and not a gradient function
    gradient_depth: int = 0  # how many gradient functions are running their forward
    has_strategy: bool = False  # whether the net is known to have one
    has_pipeline: bool = False  # whether a pipeline has been called in it so far
    drops_weights: bool = False  # whether backward gathers them again
    place: int = 0  # what its messages say of it: its inputs' digest, or its losses' lineage
    sens: object = None  # what the running gradient function will seed its backward with
    owner: object = None  # of its root call, while that runs
    arguments: object = None  # likewise
    written: WeakSet[UntypedStorage] | None = None  # where a pipeline wants to know of writes
    # For the id of a tensor, its redistributed copies: several consumers share one collective.
    copies: dict[int, tuple[ref[Tensor], dict[object, Tensor]]] = field(default_factory=dict)
    parts: ByClass = field(default_factory=ByClass)  # what the other rooms keep for a step
    first_node: int = field(default_factory=next_node_number)  # autograd's, since the last write
