"""The `mstorch` command."""

from __future__ import annotations

import os
import runpy
import socket
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from . import compat

_USAGE = """usage: mstorch run [-n N] [--shared-memory] [torchrun's options] script.py [args ...]
       mstorch run [-n N] [--shared-memory] [torchrun's options] -m module [args ...]
       mstorch checkpoint inspect PATH
       mstorch checkpoint merge PATH OUTPUT

`run` starts N ranks on this host under torchrun, with `import mindspore` resolving to mstorch.
N is 1 by default. Without options such as --nnodes or --rdzv-endpoint, the ranks meet on loopback.
With --shared-memory, CPU ranks of one host exchange data through memory instead of gloo.
`checkpoint` checks and lists a checkpoint, or writes it as one .ckpt or .safetensors file.
"""
_LOOPBACK = "127.0.0.1"


def _torchrun_arguments(argv: Sequence[str]) -> Namespace:
    """Its options, from the command line and its `PET_` variables, with ours as the program."""
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    parser.prog, parser.usage = (
        "mstorch run",
        "\n".join(_USAGE.splitlines()[:2]).removeprefix("usage: "),
    )
    parser.add_argument("-n", dest="ranks")
    parser.add_argument("--shared-memory", action="store_true")
    parsed = parser.parse_args(argv)
    program = [parsed.training_script, *parsed.training_script_args]
    if parsed.ranks is not None and not (parsed.ranks.isdigit() and int(parsed.ranks) > 0):
        parser.error(f"-n takes a positive number of ranks, not {parsed.ranks!r}")
    if not parsed.module and not os.path.exists(program[0]):
        parser.error(f"there is no script {program[0]!r}")
    if parsed.shared_memory:
        os.environ["MSTORCH_SHARED_MEMORY"] = "1"
    if parsed.ranks and not any(word.startswith("--nproc") for word in argv[: -len(program)]):
        parsed.nproc_per_node = parsed.ranks
    parsed.training_script_args = ["_rank", "module" if parsed.module else "script", *program]
    parsed.module, parsed.training_script = True, "mstorch"
    return parsed


def _names_a_meeting(options: Namespace) -> bool:
    has_port = options.master_port not in (None, 29500)  # the default, by torch's version
    place = options.rdzv_endpoint, options.master_addr != _LOOPBACK, has_port
    is_alone = options.nnodes in ("1", "1:1") and options.rdzv_backend == "static"
    return any(place) or not is_alone


@contextmanager
def _meeting(options: Namespace) -> Iterator[None]:
    """Give the options a meeting place on loopback, unless they name one.

    torch's store listens on every interface, whatever address it is given. But the stores of one
    process share a server for each port, so torchrun's uses the socket of one that is opened first.
    """
    from torch.distributed import TCPStore

    if _names_a_meeting(options):
        yield
        return
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    door = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = door.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=door.detach()
    )
    options.standalone, options.master_port = False, store.port
    yield


def _launch(options: Namespace) -> None:
    """Run torchrun, without the traceback of its own that would bury the ranks' errors."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import run

    try:
        with _meeting(options):
            run(options)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        end = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
        sys.exit(f"mstorch run: the job failed. Rank {rank} ended first, with {end}.")


def _run_rank(kind: str, target: str, *args: str) -> None:
    compat.install()
    sys.argv = [target, *args]
    if kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(target))
        runpy.run_path(target, run_name="__main__")


def main() -> None:
    command, *rest = sys.argv[1:] or [""]
    if command == "_rank":
        _run_rank(*rest)
    elif command == "run" and rest and rest[0] not in ("-h", "--help"):
        _launch(_torchrun_arguments(rest))
    elif command == "checkpoint":
        from .checkpoint import _command

        _command.main(rest)
    else:
        asked = not {"-h", "--help"}.isdisjoint([command, *rest[:1]])
        print(_USAGE, end="", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
