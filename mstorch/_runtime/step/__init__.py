"""One call of a net, and its backward."""

from . import backward, root_call, tensor_gradients
from .backward import BackwardStarts, accumulate_dense, gradients, total_of
from .inputs import (
    Batch,
    Report,
    dataset_counts,
    exchanged,
    exchanged_shapes,
    input_layouts,
    is_data,
    report_rows,
    shard_batch,
)
from .micro import added, micro_batches, part_bounds, rows_of
from .options import bring, options_of
from .reachable import Reachable, globals_of, reachable
from .recomputation import recomputed
from .replica import in_replica, mark_result, replica_of, world_of
from .root_call import RootCall
from .simulation import simulate
from .tensor_gradients import shard_like, tagged_like, with_gradient
