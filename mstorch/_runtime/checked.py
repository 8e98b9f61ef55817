"""The debugging transport: the members compare each collective before they start it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from torch import Tensor

from .._sharding.layout import Axes
from .errors import ParallelError, user_line
from .transport import MAIN, Group, Transport, Wait

_Shapes = list[tuple[int, ...]]


class _Step(NamedTuple):
    line: str
    what: str
    sends: _Shapes  # for each member, where these may differ between the members
    receives: _Shapes
    value: Any


def _shapes(tensors: Sequence[Tensor]) -> _Shapes:
    return [tuple(tensor.shape) for tensor in tensors]


def _fits(sent: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    if len(sent) == len(expected) and 0 not in sent:
        return sent == expected
    return prod(sent) == prod(expected)


def _difference(steps: list[_Step], group: Group) -> str | None:
    first = steps[0]
    for peer, step in zip(group, steps):
        if (step.line, step.what) != (first.line, first.what):
            return (
                f"Rank {group[0]} at {first.line} starts {first.what}, "
                f"but rank {peer} at {step.line} starts {step.what}."
            )
    for i, sender in enumerate(steps):
        for j, sent in enumerate(sender.sends):
            if not _fits(sent, expected := steps[j].receives[i]):
                return (
                    f"At {first.line}, in {first.what}, rank {group[i]} sends shape {sent} "
                    f"to rank {group[j]}, which expects {expected}."
                )
    return None


class Checked(Transport):
    """Another transport, behind one exchange of descriptions for each collective."""

    def __init__(self, inner: Transport) -> None:
        super().__init__(inner.rank, inner.world)
        self.inner, self.watch = inner, inner.watch

    def _agree(
        self,
        what: str,
        group: Group,
        sends: Sequence[Tensor] = (),
        receives: Sequence[Tensor] = (),
        value: Any = None,
    ) -> list[_Step]:
        what = f"{what} among ranks {list(group)}"
        own = _Step(user_line(), what, _shapes(sends), _shapes(receives), value)
        steps = self.inner.share(own, group)
        if difference := _difference(steps, group):
            raise ParallelError(
                f"The ranks disagree. {difference}\n"
                "Give every rank the same strategies, shapes and control flow."
            )
        return steps

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        group = group or tuple(range(self.world))
        return [step.value for step in self._agree("a comparison", group, value=value)]

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        self._agree(f"all_reduce ({op}) of {x.dtype} {tuple(x.shape)}", group)
        return self.inner._all_reduce(x, group, op, channel, scratch)

    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        own = pieces[group.index(self.rank)]
        self._agree(f"reduce_scatter ({op}) of {own.dtype}", group, pieces, [own] * len(group))
        return self.inner._reduce_scatter(pieces, group, op, channel)

    def _exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        self._agree(f"{kind} of {sends[0].dtype}", group, sends, receives)
        return self.inner._exchange(kind, sends, receives, group, channel)

    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        self._agree(f"broadcast from rank {root} of {x.dtype} {tuple(x.shape)}", group)
        return self.inner._broadcast(x, root, group)

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:
        self.inner.prepare(axes, channel)

    def prepare_group(self, group: Group) -> None:
        self.inner.prepare_group(group)

    def process_group(self, axes: Axes) -> Any:
        return self.inner.process_group(axes)

    def drain(self) -> None:
        self.inner.drain()

    def close(self) -> None:
        self.inner.close()
