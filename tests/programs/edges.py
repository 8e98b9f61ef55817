"""Views, writes and the calls that bypass `__torch_function__`, on 2 real ranks."""

import torch

import mstorch as ms
from engine import random_programs, test_escapes, test_views
from mstorch.communication import init
from support import close, cut, normal

alone = test_views.trains_from_an_in_place_layer(None)
init()
close(test_views.trains_from_an_in_place_layer({}), alone)
for seed in range(1000, 1020):
    random_programs.check(seed, 2)

ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
init(check_collectives=True)
test_escapes.check_that_everything_refuses()
init(check_collectives=False)
assert torch.FloatTensor(cut(normal(6, 4), 2, 1)).shape == (3, 4)  # Nothing watches any longer.
print("passed")
