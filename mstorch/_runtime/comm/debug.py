"""The debugging transport: the members compare each collective before they start it."""

from torch import Tensor

from ..base import user_line
from .agreement import agree, check_messages, check_places
from .transport import P2P, Group, Request, SubTransport, T, Transport, Wait


def _described(x: Tensor) -> str:
    return f"shape {tuple(x.shape)}" if x.numel() else "nothing"


class DebugTransport(SubTransport):
    """All of another transport, behind one exchange of descriptions for each collective."""

    def __init__(self, parent: Transport) -> None:
        super().__init__(parent, parent.everyone)
        self.started, self.runs_ahead = 0, False  # It counts collectives, and waits before each.

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        what = f"a comparison among ranks {list(group or self.everyone)}"
        return agree(self.parent, f"{why} in {what} from {user_line()}", value, group)

    def start(self, request: Request) -> Wait[Tensor]:
        kind, group, sends, receives, channel, op, _, place, _ = request
        if kind == "send" and channel != P2P:  # A stage must not wait for the one that it feeds.
            return self.parent.start(request)
        own = sends[group.index(self.rank)]
        what = f"{kind}{'' if receives else f' ({op})'} of {own.dtype}"
        what += " on a GPU" * own.is_cuda
        what += f" {tuple(own.shape)}" * (kind == "all_reduce") + f" among ranks {list(group)}"
        shapes = [list(map(_described, side)) for side in (sends, receives or [own] * len(group))]
        line = "" if channel == P2P else f" from {user_line()}"
        answers = agree(self.parent, f"starts {what}{line}", (shapes, place), group)
        check_messages(what, group, [theirs for theirs, _ in answers])
        check_places(what, group, [theirs for _, theirs in answers])
        self.started += 1
        return self.parent.start(request)

    def close(self) -> None:
        self.parent.close()
