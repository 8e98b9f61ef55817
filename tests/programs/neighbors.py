"""Exchanges between neighbours, and a net on images that are sharded in space, on 4 ranks."""

import mstorch as ms
from comm.test_neighbors import convolve_by_hand, pass_round_a_ring, train_on_images
from programs import comm_functions
from support import close, cut

alone = train_on_images(lambda x: x)
ms.communication.init()
ms.set_auto_parallel_context(parallel_mode="hybrid_parallel")
convolve_by_hand()
pass_round_a_ring()
comm_functions.check()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
close(train_on_images(lambda x: cut(x, 1, 1, 2, 2)), alone)
print("agrees")
