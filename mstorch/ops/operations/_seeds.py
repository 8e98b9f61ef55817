"""How far an operator with seeds of its own has come in its sequence of draws."""

from __future__ import annotations

from collections.abc import Hashable

from ..._runtime.state import current
from ..._runtime.state.resumable import Resumable, State


class DrawCount(Resumable):
    def __init__(self, label: str, stream: Hashable) -> None:
        super().__init__(label)
        self.stream = stream
        self.catch_up()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return DrawCount, (self.label, self.stream)

    def get(self) -> State:
        return [current().context.streams.get(self.stream, 0)]

    def set(self, state: State) -> None:
        current().context.streams.put(self.stream, int(state[0]))
