"""The weights' `.grad`, which a step reads and sets besides its arguments and results."""

from collections.abc import Sequence
from itertools import compress
from operator import is_not
from weakref import ref

import torch
from torch import Tensor

from ..tensor import raw_grad
from .arguments import form_of, sharing
from .memories import Memories
from .tape import Tape

_get, _set = raw_grad.__get__, raw_grad.__set__


def _forms(grads: Sequence[Tensor | None]) -> object:
    dense = [grad for grad in grads if grad is not None and grad.layout is torch.strided]
    return [*map(form_of, dense)], sharing(dense)


class Grads:
    """The leaves' gradients before a recording, and what it did to them. Dispatch must be off."""

    def __init__(self, leaves: list[Tensor], memories: Memories) -> None:
        self.leaves, before = leaves, [*map(_get, leaves)]
        memories.give("grad", before)
        self.before = [None if grad is None else ref(grad) for grad in before]
        self.forms = [_forms([grad]) for grad in before]
        self.storages = sharing(
            [grad for grad in before if grad is not None and not grad.is_sparse]
        )
        self.without = [leaf for leaf, grad in zip(leaves, before) if grad is None]
        self.are_read = False
        self.dropped: list[Tensor] = []  # the leaves whose gradient the step discards unread
        self.set: list[Tensor] = []

    def note_end(self, tape: Tape, memories: Memories, is_named: bool) -> None:
        """`is_named` if any code that has run speaks of gradients."""
        for number, (leaf, before) in enumerate(zip(self.leaves, self.before)):
            if (grad := _get(leaf)) is not (before and before()) or (before and grad is None):
                tape.grads[number] = None if grad is None else memories.view(grad)
        self.set = [self.leaves[number] for number in tape.grads]
        self.are_read = any(m.source and m.source[0] == "grad" for m in tape.memories)
        self.without = self.without if is_named or self.set else []
        self.dropped = [] if self.are_read else self.set

    def fit(self) -> bool:
        """A step that has found no gradient might have added to one."""
        if any(map(is_not, map(_get, self.without), [None] * len(self.without))):
            return False
        if not self.are_read:
            return True
        grads = [*map(_get, self.leaves)]
        if [_forms([grad]) for grad in grads] != self.forms:
            return False
        return sharing([*compress(grads, self.before)]) == self.storages

    def take(self) -> list[Tensor | None]:
        for leaf in self.dropped:
            _set(leaf, None)
        return [*map(_get, self.leaves)] if self.are_read else []

    def put(self, grads: Sequence[Tensor | None]) -> None:
        for leaf, grad in zip(self.set, grads):
            _set(leaf, grad)
