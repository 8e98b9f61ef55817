"""`mstorch plan`: its options, and its errors."""

from __future__ import annotations

import json
import re
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from .._planning.machines import Machine, machine_named
from .request import MOST_DEVICES, Question, Refusal

_MOST_ROWS, _LONGEST = 2**20, 2**20
_NOTHING_FITS = 3  # the exit status


def _count(most: int, text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= most):
        raise ArgumentTypeError(f"takes a whole number from 1 to {most}, not {text!r}")
    return int(text)


def _size(text: str) -> int:
    found = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT])(I?)B", text.strip().upper())
    if not (found and float(found[1])):
        raise ArgumentTypeError(f"takes a size with its unit, such as 80GiB or 24GB, not {text!r}")
    return round(float(found[1]) * (1024 if found[3] else 1000) ** ("KMGT".index(found[2]) + 1))


def _machine(text: str) -> Machine:
    try:
        return machine_named(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mstorch plan",
        description="Rank the ways to parallelize a model's training. It needs no weights or GPUs.",
    )
    add, devices = parser.add_argument, partial(_count, MOST_DEVICES)
    add("model", metavar="MODEL", help="a Hugging Face name, a model's folder or a config.json")
    add("--devices", type=devices, required=True, metavar="N")
    add("--memory", type=_size, required=True, metavar="SIZE", help="for tensors, on each device")
    rows, length = partial(_count, _MOST_ROWS), partial(_count, _LONGEST)
    add("--batch", type=rows, required=True, metavar="B", help="rows of a step, over all devices")
    add("--length", type=length, required=True, metavar="L", help="tokens of a row")
    machines = "a file from mstorch.calibrate, or cpu or gpu for nominal figures (default: gpu)"
    add("--machine", type=_machine, default="gpu", help=machines)
    add("--devices-per-host", type=devices, metavar="N", help="default: the machine's")
    types = "to compute in (default: bfloat16 on GPUs, float32 on CPUs)"
    add("--dtype", choices=("bfloat16", "float16", "float32"), help=types)
    add("--top", type=partial(_count, 1000), default=5, metavar="N", help="plans to show (5)")
    add("--json", action="store_true", help="print JSON, with the code for each plan")
    add("--html", type=Path, metavar="FILE", help="also write a page")
    return parser


def _request(options: Namespace) -> Question:
    machine = options.machine
    if options.devices_per_host:
        known = machine.measured and machine.measured | {"ranks_per_host"}
        machine = replace(machine, ranks_per_host=options.devices_per_host, measured=known)
    dtype = options.dtype or ("bfloat16" if machine.device == "gpu" else "float32")
    sizes = options.devices, options.memory, options.batch, options.length
    return Question(*sizes, getattr(torch, dtype), machine)


def _say(text: str) -> None:
    """Progress. A terminal shows one line of it at a time."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
    elif text:
        print(text, file=sys.stderr, flush=True)


def _answer(options: Namespace) -> bool:
    """Returns whether anything fits."""
    if find_spec("transformers") is None:
        raise Refusal("needs transformers: pip install transformers")
    if options.html and (options.html.is_dir() or not options.html.parent.is_dir()):
        raise Refusal(f"cannot write a page to {str(options.html)!r}: give a file in a folder.")
    _say("importing transformers")
    from . import advice, output

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They would be about sizes that were only tried.
        found = advice.advise(options.model, _request(options), options.top, _say)
    _say("")
    print(json.dumps(output.as_record(found), indent=2) if options.json else output.as_text(found))
    if options.html:
        try:
            options.html.write_text(output.as_page(found), encoding="utf-8", errors="replace")
        except OSError as error:
            raise Refusal(f"cannot write {str(options.html)!r}: {error.strerror}.") from None
    return bool(found.options)


def main(argv: Sequence[str]) -> None:
    try:
        fits = _answer(_parser().parse_args(argv))
    except Refusal as refusal:
        _say("")
        sys.exit(f"mstorch plan: {refusal}")
    if not fits:
        sys.exit(_NOTHING_FITS)
