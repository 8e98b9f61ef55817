"""Weights that several ranks use: summing their gradients, and sharding their storage."""

from .buckets import BucketStore
from .mirror import Accumulation, Mirror, SparseGrads, Use, Uses
from .reads import InputSum, mirrored_use, read
from .reducer import ReplicaSums
from .unshard import SavedTensor, dropping_weights, forget_gathered
from .wrappers import refuse_wrapper
from .zero import gather_updates, own_shards, stored_layout
