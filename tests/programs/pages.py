"""Runs the docs' programs in real processes: `pages.py FOLDER`, which has `NAME.RANKS/train.py`.

Imports are most of a short program's cost, so this makes them once and forks the ranks. What they
print goes to `out` beside each, and their exit statuses are printed as JSON.
"""

import atexit
import gc
import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

import torch._dynamo  # noqa: F401

import mstorch as ms
from mstorch._run import run_rank

with suppress(ImportError):
    from transformers import LlamaForCausalLM, MixtralForCausalLM, Trainer  # noqa: F401


def run(script, rank, world, port):
    output = os.open(script.with_name("out"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world, LOCAL_WORLD_SIZE=world
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    os.environ["MSTORCH_TIMEOUT"] = "120"
    os.chdir(script.parent)
    run_rank("script", str(script))
    # Unloading torch and transformers would take longer than most pages do.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)


def main(folder):
    assert ms.parallelize
    gc.freeze()
    statuses = {}
    for script in sorted(Path(folder).glob("*/train.py")):
        name, world = script.parent.name.split(".")
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = str(free.getsockname()[1])
        pids = []
        for rank in range(int(world)):
            pids.append(os.fork())
            if pids[-1] == 0:
                return run(script, rank, world, port)
        statuses[name] = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    print(json.dumps(statuses))


main(sys.argv[1])
