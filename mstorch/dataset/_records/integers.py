"""MindRecord's packed integers: a count, two bits of width for each, then each at its width."""

from __future__ import annotations

import numpy as np

_PLACES = np.array([6, 4, 2, 0])  # of the four width codes in a byte
_WIDTHS = 1 << (np.arange(256)[:, None] >> _PLACES & 3)  # in bytes, for each byte of codes
_SPARE_BITS = {"int64": 64 - 8 * _WIDTHS, "int32": (32 - 8 * _WIDTHS).astype(np.int32)}
_LIMITS = np.array([2**7, 2**15, 2**31])


def unpack_integers(data: bytes, start: int, stop: int, dtype: str = "int64") -> np.ndarray:
    """The values in `data[start:stop]`. At least eight bytes must come before `start`."""
    count = int.from_bytes(data[start : start + 4], "big")
    first = start + 4 + (count + 3) // 4
    if first + count > stop:
        raise ValueError(f"an array of {stop - start} bytes claims {count} integers")
    if first + count == stop and not data[start + 4 : first].strip(b"\0"):  # masks and labels
        return np.frombuffer(data, np.int8, count, first).astype(dtype)
    codes = np.frombuffer(data, np.uint8, first - start - 4, start + 4)
    ends = _WIDTHS.take(codes, 0).ravel()[:count].cumsum()
    if first + (ends[-1] if count else 0) != stop:
        raise ValueError("an array's integers do not have the length that it states")
    spare = _SPARE_BITS[dtype].take(codes, 0).ravel()[:count]
    size = spare.itemsize
    if size < 8 and spare.min(initial=0) < 0:
        raise ValueError(f"an array of {dtype} has an integer of eight bytes")
    # Each value is the high end of the word that ends with it, so a shift extends its sign.
    windows = np.ndarray(stop - first + 1, f"<i{size}", data, first - size, (1,))
    # `take` is three times as fast, but first copies all the windows.
    words = windows.take(ends) if len(windows) < 2**19 else windows[ends]
    words >>= spare
    return words


def pack_integers(array: np.ndarray) -> bytes:
    values = np.ascontiguousarray(array, "<i8").ravel()
    codes = _LIMITS.searchsorted(values ^ values >> 63, "right")
    padded = np.concatenate([codes, np.zeros(-len(codes) % 4, codes.dtype)])
    widths = (padded.reshape(-1, 4) << _PLACES).sum(1).astype(np.uint8)
    kept = values.view(np.uint8).reshape(-1, 8)[np.arange(8) < 1 << codes[:, None]]
    return len(values).to_bytes(4, "big") + widths.tobytes() + kept.tobytes()
