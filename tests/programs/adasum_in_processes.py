"""AdaSum on 16 real processes. Without a launcher it forks them, which spares 16 imports."""

import multiprocessing
import os
import socket
import sys

import mstorch as ms
from mstorch._runtime.comm import SharedMemoryTransport
from mstorch._runtime.state import current
from mstorch.communication import init, release
from support import close
from surface.test_adasum import BY_DELTA, reference, trained

IN_MEMORY = sys.argv[1] == "shared_memory"


def run(**variables):
    os.environ.update(variables, MSTORCH_SHARED_MEMORY=str(int(IN_MEMORY)))
    init()
    assert isinstance(current().transport, SharedMemoryTransport) == IN_MEMORY
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", full_batch=True)
    close(trained(BY_DELTA, first=((4, 1), (1, 4))), reference(BY_DELTA, 2))
    sys.stdout.write("passed\n")
    release()


if "RANK" in os.environ:
    run()
else:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "16", "MSTORCH_TIMEOUT": "120"}
    seats = [job | {"RANK": str(i), "LOCAL_RANK": str(i)} for i in range(16)]
    ranks = [multiprocessing.get_context("fork").Process(target=run, kwargs=s) for s in seats]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
