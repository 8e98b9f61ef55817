"""Texts that a rank leaves for the others, who may read them at any later time, or never."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch.distributed as dist


class Board(NamedTuple):
    """Neither side waits for the other. A store whose host has ended is as good as empty."""

    store: dist.Store
    give_way: Callable[[], None] = partial(time.sleep, 0.05)  # lets the other ranks get on

    def post(self, key: str, text: str) -> None:
        with suppress(RuntimeError):
            self.store.set(key, text)

    def read(self, key: str) -> str | None:
        with suppress(RuntimeError):
            if self.store.check([key]):
                return self.store.get(key).decode()
        return None
