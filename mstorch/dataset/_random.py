"""Random draws that depend on the seed, the epoch and a row's position, and never on the rank."""

from __future__ import annotations

import random
import threading
from hashlib import blake2b
from typing import NamedTuple, cast

import numpy as np
import torch

from .._runtime.base import no_dispatch

Key = tuple[int, ...]  # the seed and the epoch, then a number for each step on the way


class _Row(threading.local):
    """The row that is being made on this thread."""

    key: Key | None = None
    generator: np.random.Generator | None = None
    advances = 0  # how often a pass has advanced the global generators on purpose


row = _Row()


def draws() -> np.random.Generator:
    """The generator for a random transform. Outside a data set, it follows NumPy's global one."""
    if row.key is None:
        return np.random.default_rng(np.random.randint(2**31))
    if row.generator is None:
        row.generator = generator(row.key)
    return row.generator


def generator(key: Key) -> np.random.Generator:
    return np.random.default_rng((len(key), *key))  # NumPy ignores trailing zeros.


class GlobalStates(NamedTuple):
    """Of the generators from which a program's own functions draw."""

    numpy: tuple[object, ...]
    python: tuple[object, ...]
    torch: bytes

    @staticmethod
    def now() -> GlobalStates:
        name, words, *rest = np.random.get_state()
        numpy = name, np.asarray(words).tobytes(), *rest
        return GlobalStates(numpy, random.getstate(), _torch_state())

    def restore(self) -> None:
        name, words, *rest = cast("tuple[str, bytes, int, int, float]", self.numpy)
        np.random.set_state((name, np.frombuffer(words, np.uint32).tolist(), *rest))  # type: ignore[arg-type]
        random.setstate(self.python)
        with no_dispatch():
            state = torch.frombuffer(bytearray(self.torch), dtype=torch.uint8)
            torch.default_generator.set_state(state)


def _torch_state() -> bytes:
    with no_dispatch():
        return torch.default_generator.get_state().numpy().tobytes()


def global_tokens() -> Key:
    """A draw from each global generator. They stay apart, since a program may seed only one."""
    with no_dispatch():
        torchs = int(torch.randint(2**62, (), generator=torch.default_generator, device="cpu"))
    return int(np.random.randint(2**62)), random.getrandbits(62), torchs


def seed_globals(tokens: Key, key: Key) -> None:
    numpys, pythons, torchs = (
        int.from_bytes(blake2b(repr((token, key)).encode(), digest_size=8).digest(), "little")
        for token in tokens
    )
    np.random.seed(divmod(numpys, 2**32))
    random.seed(pythons)
    torch.default_generator.manual_seed(torchs)
