"""`mstorch run`: torchrun, with msrun's flags too, and ranks in which `mindspore` is mstorch."""

from __future__ import annotations

import os
import runpy
import shlex
import socket
import subprocess
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import compat
from ._launchers import CAPTURE, keep_to_loopback, seat

USAGE = """mstorch run [-n N] [--shared-memory] [--capture] [options] script.py [args ...]
       mstorch run [-n N] [--shared-memory] [--capture] [options] -m module [args ...]"""
_LOOPBACK = "127.0.0.1"
_NO_PORT = None, 29500  # torchrun's default, by its version
_LOG_FOLDER, _BIND_CORES = "MSTORCH_RANK_LOGS", "MSTORCH_BIND_CORES"  # from `run` to its ranks


def _count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _truth(text: str) -> bool:
    return ("false", "true").index(text.lower()) == 1


def _parser() -> ArgumentParser:
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    parser.prog, parser.usage = "mstorch run", USAGE
    parser.add_argument("-n", dest="ranks")
    parser.add_argument("--shared-memory", action="store_true")
    parser.add_argument("--capture", action="store_true")
    msrun = parser.add_argument_group("msrun's options")
    msrun.add_argument("--worker_num", type=_count, help="the ranks of all hosts")
    msrun.add_argument("--local_worker_num", type=_count, help="the ranks of this host")
    msrun.add_argument("--cluster_time_out", type=_count, help="seconds for the hosts to meet")
    msrun.add_argument("--bind_core", type=_truth, help="give each rank cores of its own")
    msrun.add_argument("--join", type=_truth, help="no effect: it always waits for the ranks")
    return parser


def _program(parser: ArgumentParser, options: Namespace) -> list[str]:
    """What each rank runs: "script" or "module", its name, and its arguments."""
    words, is_module = [options.training_script, *options.training_script_args], options.module
    if not (is_module or os.path.exists(words[0])):
        words[:1] = shlex.split(words[0]) or [""]
    name = os.path.basename(words[0])
    if not is_module and name.rstrip("0123456789.") == "python":
        words = words[2:] if words[1:2] == ["-u"] else words[1:]
        is_module = words[:1] == ["-m"]
        words = words[is_module:] or [""]
    elif not is_module and name == "pytest":
        is_module, words[0] = True, name
    if not (is_module or os.path.exists(words[0])):
        parser.error(f"there is no script {words[0]!r}")
    return ["module" if is_module else "script", *words]


def _follow_msrun(parser: ArgumentParser, options: Namespace) -> None:
    if options.worker_num or options.local_worker_num:
        total = options.worker_num or options.local_worker_num
        local = options.local_worker_num or total
        if total % local:
            parser.error(f"--worker_num {total} is no multiple of --local_worker_num {local}")
        options.nproc_per_node, options.nnodes = str(local), str(total // local)
        if options.log_dir:
            os.environ[_LOG_FOLDER], options.log_dir = os.path.abspath(options.log_dir), None
    if options.cluster_time_out:
        limit = f"timeout={options.cluster_time_out}"
        options.rdzv_conf = ",".join(filter(None, [options.rdzv_conf, limit]))
    if options.bind_core:
        os.environ[_BIND_CORES] = "1"


def _options(argv: Sequence[str]) -> Namespace:
    """torchrun's, from the command line and its `PET_` variables, with ours as the program."""
    parser = _parser()
    options = parser.parse_args(argv)
    flags = argv[: -1 - len(options.training_script_args)]
    if options.ranks is not None and not (options.ranks.isdigit() and int(options.ranks) > 0):
        parser.error(f"-n takes a positive number of ranks, not {options.ranks!r}")
    if options.shared_memory:
        os.environ["MSTORCH_SHARED_MEMORY"] = "1"
    if options.capture:
        os.environ[CAPTURE] = "asked"
    if options.ranks and not any(word.startswith("--nproc") for word in flags):
        options.nproc_per_node = options.ranks
    _follow_msrun(parser, options)
    options.training_script_args = ["_rank", *_program(parser, options)]
    options.module, options.training_script = True, "mstorch"
    return options


def _names_a_meeting(options: Namespace) -> bool:
    is_alone = options.nnodes in ("1", "1:1") and options.rdzv_backend == "static"
    is_local = options.master_addr in (_LOOPBACK, "localhost")
    return bool(options.rdzv_endpoint) or not (is_alone and is_local)


@contextmanager
def _meeting(options: Namespace) -> Iterator[None]:
    """Give the options a meeting place on loopback, unless they name another.

    torch's store listens on every interface, whatever address it is given. But the stores of one
    process share a server for each port, so torchrun's uses the socket of one that is opened first.
    """
    from torch.distributed import TCPStore

    if _names_a_meeting(options):
        yield
        return
    keep_to_loopback()
    door = socket.create_server(
        (_LOOPBACK, 0 if options.master_port in _NO_PORT else options.master_port),
        backlog=socket.SOMAXCONN,
    )
    port = door.getsockname()[1]
    store = TCPStore(
        _LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=door.detach()
    )
    options.standalone, options.master_addr, options.master_port = False, _LOOPBACK, store.port
    yield


def _launch(options: Namespace) -> None:
    """Run torchrun, without the traceback of its own that would bury the ranks' errors."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import run as torchrun

    try:
        with _meeting(options):
            torchrun(options)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        end = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
        sys.exit(f"mstorch run: the job failed. Rank {rank} ended first, with {end}.")


def run(argv: Sequence[str]) -> None:
    options = _options(argv)
    has_count = options.ranks or options.local_worker_num or options.nproc_per_node != "1"
    if not (has_count or _names_a_meeting(options)) and (found := seat()) and found.size > 1:
        run_rank(*options.training_script_args[1:])  # Another launcher has started the ranks.
    else:
        _launch(options)


def _copy_output(path: Path) -> None:
    """All that this rank prints also goes to a file, as under msrun."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"")
    for stream in (1, 2):
        source, sink = os.pipe()
        subprocess.Popen(["tee", "-a", path], stdin=source, stdout=stream)
        os.dup2(sink, stream)
        os.close(source)
        os.close(sink)


def _bind_cores(index: int, ranks: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    start = index * len(cores) // ranks
    os.sched_setaffinity(0, cores[start : max(start + 1, (index + 1) * len(cores) // ranks)])


def run_rank(kind: str, target: str, *args: str) -> None:
    compat.install()
    if found := seat():
        if folder := os.environ.pop(_LOG_FOLDER, None):
            _copy_output(Path(folder, f"worker_{found.rank}.log"))
        if os.environ.pop(_BIND_CORES, None):
            _bind_cores(found.local_rank or 0, found.local_size or 1)
    sys.argv = [target, *args]
    if kind == "module":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(target))
        runpy.run_path(target, run_name="__main__")
    if os.environ.get(CAPTURE) == "asked":
        warnings.warn(
            f"--capture had no effect: {target} has no jit function, training step or parallelized "
            "Module. mstorch.capture takes any other step.",
            stacklevel=1,
        )
