"""A number for each global tensor that says where it comes from, and is the same on all ranks.

A parameter's is fixed when the ranks first compare it, an input's is a digest of its values, and a
result's follows from its operator and its inputs'. Messages carry it, so ranks that have gone apart
raise where they would mix two tensors. Nothing is counted: whatever one rank computes on the side,
or tries and abandons, leaves no trace unless it flows into a message.
"""

import zlib
from collections.abc import Iterable, Iterator
from itertools import repeat
from numbers import Integral

from torch import Tensor

MODULUS = 2**30 - 35  # a prime

# Whether a program calls these may depend on a shard's strides or device, and so on the rank.
_KEEP_THE_VALUE = ("contiguous", "clone", "detach", "to", "cpu", "cuda")


def named(name: str) -> int:
    return zlib.crc32(name.encode()) % (MODULUS - 1) + 1


def _integers(value: object) -> Iterator[int]:
    if isinstance(value, Integral):
        yield int(value)
    elif isinstance(value, slice):
        yield from _integers((value.start or 0, value.stop, value.step))
    elif isinstance(value, dict):
        yield from _integers([item for name, item in value.items() if name != "device"])
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _integers(item)


def factor(operator: str, constants: object) -> int:
    """What an operator multiplies the sum of its inputs' lineages by. Indices and sizes count."""
    return 1 if operator in _KEEP_THE_VALUE else named(f"{operator} {[*_integers(constants)]}")


def of(tensor: object) -> int:
    return getattr(tensor, "_lineage", 0)


def give(tensor: Tensor, lineage: int) -> None:
    vars(tensor)["_lineage"] = lineage


def joined(lineages: Iterable[int]) -> int:
    """One for several, in this order."""
    return hash(tuple(lineages)) % MODULUS


def of_all(tensors: Iterable[Tensor]) -> int:
    return joined(map(getattr, tensors, repeat("_lineage"), repeat(0)))
