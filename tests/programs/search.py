"""A plan that is searched and saved, then loaded, on 2 ranks."""

import sys
import warnings

import mstorch as ms
from planning.test_search import SLOW, ids_of, model, set_cost_model_context, trained
from support import close

warnings.filterwarnings("error", ".*without a search")
batches = [ids_of(8), ids_of(8), ids_of(5)]
want = trained(model(), batches)
ms.communication.init()
set_cost_model_context(**SLOW)
layouts = []
for mode, use in (("auto_parallel", "save_file"), ("semi_auto_parallel", "load_file")):
    ms.set_auto_parallel_context(
        parallel_mode=mode, full_batch=True, strategy_ckpt_config={use: sys.argv[1]}
    )
    got = trained(model(), batches)
    close(got, want)
    layouts.append([weight.sharding for weight in got[1]])
assert layouts[0] == layouts[1] and any(layout.axes for layout in layouts[0])
print("as on one device")
