"""A few numbers from every rank, which a rank may read later than it sends its own."""

from collections.abc import Sequence

import torch

from ..base import no_dispatch
from .cause import side_cause
from .transport import SIDE, Group, Request, Transport, Wait

Notes = list[list[int]]  # one for each member


def post_note(transport: Transport, note: Sequence[int], group: Group) -> Wait[Notes]:
    """Start an all-gather on the host. All members do so at the same point of the program."""
    with no_dispatch():
        own = torch.tensor(note, dtype=torch.int64, device="cpu")
        notes = own.new_empty(len(group), len(note))
        request = Request("all_gather", group, [own] * len(group), notes.unbind(), SIDE)
        arrived = transport.run(request, side_cause("compares a few numbers"))

    def wait() -> Notes:
        with no_dispatch():
            arrived()
            return notes.tolist()

    return wait
