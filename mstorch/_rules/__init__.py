"""The sharding rules, one file for each family of operators. Importing them registers them."""

from . import (  # noqa: F401
    dropout,
    elementwise,
    layers,
    lists,
    lookup,
    losses,
    matmul,
    pooling,
    reductions,
    segments,
    shapes,
)
