"""CRC-32C, which the standard library lacks."""

from __future__ import annotations

import numpy as np

_BLOCK = 512


def _effects() -> np.ndarray:
    """What each value at each place of a block adds to the checksum, which is linear."""
    last = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        last = last >> 1 ^ (last & 1) * np.uint32(0x82F63B78)
    rows = [last]
    while len(rows) < _BLOCK:
        rows.append(rows[-1] >> 8 ^ last[rows[-1] & 255])
    return np.stack(rows[::-1])


_EFFECTS = _effects()
_ROWS = 256 * np.arange(_BLOCK)
_LAST = _EFFECTS[-1].tolist()
_FIRST, _SECOND, _THIRD, _FOURTH = _EFFECTS[:4].tolist()


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    if len(data) < 64:
        for byte in data:
            crc = crc >> 8 ^ _LAST[crc & 255 ^ byte]
        return crc ^ 0xFFFFFFFF
    # With the initial value folded into the first bytes, zeros in front change nothing.
    padded = bytes(-len(data) % _BLOCK) + bytes(byte ^ 255 for byte in data[:4]) + data[4:]
    blocks, crc = np.frombuffer(padded, np.uint8).reshape(-1, _BLOCK), 0
    for start in range(0, len(blocks), 64):
        effects = _EFFECTS.take(blocks[start : start + 64] + _ROWS)
        for block in np.bitwise_xor.reduce(effects, 1).tolist():
            low = _FIRST[crc & 255] ^ _SECOND[crc >> 8 & 255]
            crc = block ^ low ^ _THIRD[crc >> 16 & 255] ^ _FOURTH[crc >> 24]
    return crc ^ 0xFFFFFFFF
