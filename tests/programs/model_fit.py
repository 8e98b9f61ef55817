"""A shuffled fit with a loss scale, checkpoints in one folder and a stop from rank 1.

Before it come a library's own training steps.
"""

import sys

import numpy as np
import pytest

import mstorch as ms
from mstorch import train
from mstorch.communication import get_group_size, get_rank, init
from support import close
from surface.test_library_steps import library_steps, plain_steps
from surface.test_model import MODES, model_of, network, on_step, rows

init()
folder = sys.argv[1]
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
close(library_steps(1, get_group_size(), 2), plain_steps())
results = []
for mode, options, shards in [("stand_alone", {}, None), *MODES]:
    ms.reset_auto_parallel_context()
    ms.set_auto_parallel_context(parallel_mode=mode, **options)
    stops = mode == "stand_alone" or get_rank() == 1
    stop = on_step(lambda run, args, on=stops: on and args.cur_step_num == 5 and run.request_stop())
    saver = train.ModelCheckpoint(f"run{len(results)}", folder)
    model = model_of(network(), metrics={"acc"}, loss_scale_manager=train.DynamicLossScaleManager())
    data, history = rows(8 // (shards or 1), shards, shuffle=True), train.History()
    model.fit(3, data, data, callbacks=[saver, history, stop, train.LossMonitor(5)])
    weight = ms.load_checkpoint(saver.latest_ckpt_file_name)["w1"].asnumpy()
    results.append([weight, np.array(history.history["acc"])])
    close(results[-1], results[0])
if get_rank() == 0:
    with pytest.warns(UserWarning, match="evaluates its own rows alone"):
        assert model.eval(rows(8))["acc"] == results[0][1][-1]
