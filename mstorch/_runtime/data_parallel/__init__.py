"""Weights that several ranks use: summing their gradients, and sharding their storage."""

from .averaging import Averager
from .block_gathers import shard_bytes
from .blocks import BlockWeights
from .buckets import BucketStore, FreshBuckets, RecentBuckets
from .dropping import (
    Refetch,
    SavedTensor,
    drop_after_use,
    dropping_weights,
    past_checkpoint,
    refetches,
)
from .mirror import Accumulation, Mirror, SparseGrads, Use, Uses, leaf_behind
from .prefetch import BUCKET_BYTES
from .reads import InputSum, mirrored_use, read
from .reducer import DEFAULT_BUCKET_BYTES, ReplicaSums
from .replicas import Block, Replicated, ReplicaWeights, replica_axes
from .small_weights import asked_together
from .unshard import forget_gathered
from .unsynced import Unsynced, no_sync
from .weight_passes import WeightPasses, WeightProduct, outer_sums, product_in_stage
from .working import check_writes, form_in_use, original_of, working_copy
from .wrappers import refuse_wrapper
from .zero import gather_updates, nearest, own_shards, stored_layout
