"""The `mstorch` command."""

from __future__ import annotations

import sys

from . import _run

_USAGE = f"""usage: {_run.USAGE}
       mstorch plan MODEL --devices N --memory 80GiB --batch B --length L [options]
       mstorch checkpoint inspect PATH
       mstorch checkpoint merge PATH OUTPUT [--strategy FILE]

`run` starts N ranks on this host under torchrun, with `import mindspore` resolving to mstorch.
It takes torchrun's options and msrun's, and a `python` or `pytest` command in a script's place.
N is 1 by default. Without options such as --nnodes or --rdzv-endpoint, the ranks meet on loopback.
With --shared-memory, CPU ranks of one host exchange data through memory instead of gloo.
With --capture, each jit function, training step and parallelized Module is recorded and replayed.
`plan` ranks the ways to parallelize a Hugging Face model, from its config alone.
`checkpoint` checks and lists a checkpoint, or writes it as one .ckpt or .safetensors file.
"""


def main() -> None:
    command, *rest = sys.argv[1:] or [""]
    if command == "_rank":
        _run.run_rank(*rest)
    elif command == "run" and rest and rest[0] not in ("-h", "--help"):
        _run.run(rest)
    elif command == "plan":
        from ._sizing.command import main as plan

        plan(rest)
    elif command == "checkpoint":
        from .checkpoint import _command

        _command.main(rest)
    else:
        asked = not {"-h", "--help"}.isdisjoint([command, *rest[:1]])
        print(_USAGE, end="", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
