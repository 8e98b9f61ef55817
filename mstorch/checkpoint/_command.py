"""`mstorch checkpoint inspect` and `merge`. They hold one tensor at a time."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ._files import is_model_folder, read_file, write_file
from ._folder import Saved, exists, open_saved
from ._placements import Placements
from ._slices import merge_files, merge_folder
from ._stored import StoredTensor, Values, stacked
from ._strategy_files import read_strategies


def _sharded(saved: Saved, weights_only: bool) -> Values:
    """Under MindSpore's names. State of torch's optimizers has none, and keeps its key."""
    keys, state = dict(saved.index["names"]), set(saved.index["optimizer_keys"])
    named = set(keys.values())
    keys |= {k: k for k in saved.tensors if k.startswith("optimizer") and k not in named}
    values: Values = {}
    for name, key in keys.items():
        if not (weights_only and key in state):
            parts = saved.parts(key)
            values[name] = stacked(key, parts) if parts[1:] else parts[0]
    return values


def _open(path: Path, strategy: str | None, weights_only: bool) -> tuple[str, Values]:
    """A line that describes a checkpoint of any kind, and its global tensors."""
    if any(path.glob("rank_*")) and not exists(path):
        files, values = merge_folder(path, read_strategies(strategy) if strategy else None)
        return f"files of {len(files)} ranks, such as {next(iter(files.values()))}", values
    if not exists(path) and (is_model_folder(path) or not path.is_dir()):
        if strategy and isinstance(job := read_strategies(strategy), Placements):
            return "named tensors", merge_files({0: path}, job)
        return "named tensors", read_file(path)
    saved = open_saved(path)
    saved.verify()
    title = (
        f"sharded checkpoint of version {saved.index['version']}, step {saved.tree('step')}, "
        f"saved by {saved.world} ranks in {len(saved.sources)} files, all intact"
    )
    return title, _sharded(saved, weights_only)


def _describe(value: StoredTensor | str) -> str:
    if isinstance(value, str):
        return f"{value!r:.60}"
    text = f"{str(value.dtype).removeprefix('torch.'):<9} {list(value.shape)}"
    note = value.slice_of
    return f"{text}, rank {note.rank}'s slice of {note.layout}" if note else text


def _size(values: Values) -> str:
    sizes = [value.nbytes for value in values.values() if isinstance(value, StoredTensor)]
    return f"{len(sizes)} tensors, {sum(sizes):,} bytes"


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mstorch checkpoint")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="check a checkpoint and list its tensors")
    merge = commands.add_parser("merge", help="write a checkpoint's global tensors to one file")
    for command in (inspect, merge):
        kinds = "a folder from checkpoint.save, a folder of rank_N folders, or a file"
        command.add_argument("path", type=Path, help=kinds)
        command.add_argument(
            "--strategy",
            help="for slices that MindSpore wrote: the job's strategy file, or a folder with one "
            "for each pipeline stage",
        )
        command.add_argument(
            "--weights-only", action="store_true", help="leave out checkpoint.save's optimizer"
        )
    merge.add_argument("output", help="a name that ends in .ckpt or .safetensors")
    args = parser.parse_args(argv)
    try:
        title, values = _open(args.path, args.strategy, args.weights_only)
        if args.command == "merge":
            write_file(args.output, values)
            print(f"{args.output}: {_size(values)}")
            return
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"mstorch checkpoint: {error}")
    width = max(map(len, values), default=0)
    lines = [f"{name:<{width}}  {_describe(value)}" for name, value in values.items()]
    print(f"{args.path}: {title}", *lines, _size(values), sep="\n")
