"""Two recordings of one step must agree. Where they do not, Python has changed something."""

from itertools import zip_longest
from typing import NamedTuple

import torch

from ..base import no_dispatch
from .tape import Entry, Expected, Memory, Origin, Refusal, Tape


class Difference(NamedTuple):
    refusal: Refusal
    is_checked: bool = False  # whether a replay would notice it


def _name(entry: Entry) -> str:
    return str(getattr(entry.func, "overloadpacket", entry.func).__name__)


def _is_same_memory(a: Memory, b: Memory) -> bool:
    if (a.origin, a.device, a.source) != (b.origin, b.device, b.source):
        return False
    if a.origin is not Origin.CONSTANT or a.storage is None or b.storage is None:
        return a.storage is b.storage and a.size == b.size
    with no_dispatch():
        empty = torch.empty(0, dtype=torch.uint8, device=a.device)
        return torch.equal(empty.clone().set_(a.storage), empty.set_(b.storage))


def _between(a: Entry, b: Entry, unequal: set[int]) -> Difference | None:
    if a.func != b.func or a.context != b.context:
        return Difference(Refusal("takes another path in each call", b.line))
    if any(view.memory in unequal for view in b.views):
        reason = f"gives {_name(b)} a tensor that Python replaces in each call; change it in place"
        return Difference(Refusal(reason, b.line))
    if not is_equal((a.args, a.kwargs), (b.args, b.kwargs)):
        reason = f"gives {_name(b)} a number or a shape that changes with each call; pass a tensor"
        return Difference(Refusal(reason, b.line))
    if is_equal(a.result, b.result):
        return None
    is_checked = isinstance(b.result, Expected)
    what = "values or lengths" if is_checked else "shapes"
    return Difference(Refusal(f"depends on {what} that change with each call", b.line), is_checked)


def is_equal(a: object, b: object) -> bool:
    """NaN equals NaN here."""
    if type(a) is not type(b):
        return False
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(is_equal, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return is_equal([*a.items()], [*b.items()])
    return a is b or bool(a == b) or (isinstance(a, float) and a != a and b != b)


def difference(a: Tape, b: Tape, line: str) -> Difference | None:
    """The first difference between two tapes. `line` is that of the captured call."""
    pairs = enumerate(zip(a.memories, b.memories))
    unequal = {number for number, pair in pairs if not _is_same_memory(*pair)}
    for first, second in zip_longest(a.entries, b.entries):
        if first is None or second is None:
            return Difference(Refusal("takes another path in each call", (first or second).line))
        if found := _between(first, second, unequal):
            return found
    results = [[part.results for part in tape.parts] for tape in (a, b)]
    if unequal or results[0] != results[1] or a.frame != b.frame:
        return Difference(Refusal("returns or keeps something that changes with each call", line))
    return None
