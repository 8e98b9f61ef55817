"""Embedding tables, replicated or sharded by row, column or field."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ... import ops
from ..._rules.indexing.lookup import Form, lookup
from ..._rules.indexing.pooled_lookup import (
    Pooling,
    clipped,
    fetches_first,
    field_sums,
    pool_rows,
    pooled_lookup,
)
from ..._runtime.base import ShapeError, user_line
from ..._runtime.dispatch import dispatch
from ..._runtime.state import current
from ..._runtime.tensor import DeferredInit, Fill
from ..._sharding.layout import Box, Shape
from ...common.initializer import initializer
from ...common.parameter import Parameter
from ...ops import operations as P
from ...ops.primitive import Primitive
from .._types import Init
from ..cell import Cell
from .basic import check_positive

__all__ = ["Embedding", "EmbeddingLookup", "MultiFieldEmbeddingLookup"]


@dataclass(frozen=True)
class _ZeroRow:
    """Runs another initializer, and then sets one row to zero."""

    fill: Fill
    row: int

    def __call__(self, out: torch.Tensor, box: Box, shape: Shape, token: int) -> None:
        self.fill(out, box, shape, token)
        if box[0].start <= self.row < box[0].stop:
            out[self.row - box[0].start] = 0


class Embedding(Cell):
    """A table with a dense gradient. Give a strategy to its primitive `gather`.

    As in MindSpore, `gather` sees the ids as a vector, and the row `padding_idx` starts as zeros
    and is trained like any other. The ids pass through `expand` and `reshape_flat`, and the rows
    through `reshape`, which take strategies too.
    """

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        use_one_hot: bool = False,
        embedding_table: Init = "normal",
        dtype: torch.dtype = torch.float32,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        check_positive(self, vocab_size=vocab_size, embedding_size=embedding_size)
        self.vocab_size, self.embedding_size, self.padding_idx = (
            vocab_size,
            embedding_size,
            padding_idx,
        )
        table = Parameter(
            initializer(embedding_table, (vocab_size, embedding_size), dtype), "embedding_table"
        )
        if padding_idx is not None:
            if not 0 <= padding_idx < vocab_size:
                raise ValueError(
                    f"Embedding at {user_line()} has no row {padding_idx} to pad with."
                )
            if isinstance(table._pending, DeferredInit):
                table._pending = DeferredInit(_ZeroRow(table._pending.fill, padding_idx))
            else:
                table[padding_idx] = 0
        self.embedding_table, self.gather = table, P.Gather()
        self.expand, self.reshape_flat, self.reshape = P.ExpandDims(), P.Reshape(), P.Reshape()

    def construct(self, ids: torch.Tensor) -> Any:
        shape, strategy = tuple(ids.shape), self.gather.in_strategy
        if self.expand.in_strategy:
            ids = self.expand(ids, -1).squeeze(-1)
        takes_vector = strategy and len(strategy[-1]) != len(shape)
        if not (takes_vector or self.reshape_flat.in_strategy or self.reshape.in_strategy):
            return self.gather(self.embedding_table, ids, 0)
        rows = self.gather(self.embedding_table, self.reshape_flat(ids, (-1,)), 0)
        return self.reshape(rows, (*shape, self.embedding_size))


@dataclass(frozen=True)
class _Slices:
    """The strategy of a slice mode, computed from the rank of the ids and the world size."""

    mode: str

    def __call__(self, shapes: Sequence[Shape], world: int) -> tuple[tuple[int, ...], ...]:
        table = {"batch_slice": (1, 1), "table_column_slice": (1, world)}.get(self.mode, (world, 1))
        ids = [1] * len(shapes[1])
        if ids and self.mode in ("batch_slice", "field_slice"):
            ids[0 if self.mode == "batch_slice" else -1] = world
        return table, *[tuple(ids)] * (len(shapes) - 1)

    def __str__(self) -> str:
        return self.mode


class EmbeddingLookup(Cell):
    """A table whose gradient is a RowTensor, sharded over all devices as `slice_mode` says.

    With `target="CPU"` an id outside the table gives zeros, and with "DEVICE" an error; either
    way the table is on the rank's device. The primitives are `embeddinglookup` and `gatherv2`,
    in that order. `field_slice` needs `manual_shapes`: the rows of each device's block, which
    its share of the id columns must stay within. `max_norm` limits the norm of each result.
    `vocab_cache_size` has no effect, since the table is not on a parameter server.
    """

    BATCH_SLICE = "batch_slice"
    FIELD_SLICE = "field_slice"
    TABLE_ROW_SLICE = "table_row_slice"
    TABLE_COLUMN_SLICE = "table_column_slice"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        param_init: Init = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        manual_shapes: Sequence[Any] | None = None,
        max_norm: float | None = None,
        sparse: bool = True,
        dtype: torch.dtype = torch.float32,
        *,
        vocab_cache_size: int = 0,
    ) -> None:
        super().__init__()
        check_positive(self, vocab_size=vocab_size, embedding_size=embedding_size)
        modes = self.BATCH_SLICE, self.FIELD_SLICE, self.TABLE_ROW_SLICE, self.TABLE_COLUMN_SLICE
        problem = None
        if target not in ("CPU", "DEVICE"):
            problem = f"target must be 'CPU' or 'DEVICE', not {target!r}"
        elif target == "CPU" and not sparse:
            problem = "sparse=False needs target='DEVICE'"
        elif slice_mode not in modes:
            problem = f"slice_mode must be one of {modes}, not {slice_mode!r}"
        elif slice_mode == self.FIELD_SLICE and not manual_shapes:
            problem = "field_slice needs manual_shapes, the rows of each block"
        elif max_norm is not None and max_norm <= 0:
            problem = f"max_norm must be positive, not {max_norm}"
        if problem:
            raise ValueError(f"{type(self).__name__} at {user_line()}: {problem}.")
        self.vocab_size, self.embedding_size = vocab_size, embedding_size
        self.target, self.sparse, self.max_norm = target, sparse, max_norm
        shape = vocab_size, embedding_size
        self.embedding_table = Parameter(initializer(param_init, shape, dtype), "embedding_table")
        self.embeddinglookup = P.EmbeddingLookup()
        self.gatherv2 = P.SparseGatherV2() if sparse else P.Gather()
        for primitive in (self.embeddinglookup, self.gatherv2):
            if slice_mode == self.FIELD_SLICE:
                primitive.add_prim_attr("manual_split", manual_shapes)
            primitive._shard(_Slices(slice_mode))

    def construct(self, indices: torch.Tensor) -> Any:
        primitive = self.embeddinglookup if self.target == "CPU" else self.gatherv2
        out = primitive(self.embedding_table, indices, 0)
        if self.max_norm is None:
            return out
        return clipped(out, out.square().sum(-1, keepdims=True), self.max_norm)


class MultiFieldEmbeddingLookup(EmbeddingLookup):
    """For each sample and field, the `SUM`, `MEAN` or `MAX` of that field's weighted rows.

    It takes ids, their weights (0 for padding) and their fields, each of shape (batch, entries),
    and returns (batch, field_size, embedding_size).
    """

    OPERATOR_SUM, OPERATOR_MEAN, OPERATOR_MAX = "SUM", "MEAN", "MAX"

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        field_size: int,
        param_init: Init = "normal",
        target: str = "CPU",
        slice_mode: str = "batch_slice",
        feature_num_list: Sequence[int] | None = None,
        max_norm: float | None = None,
        sparse: bool = True,
        operator: str = "SUM",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        # Fields vary by sample here, so a column of ids may refer to any block of rows.
        mode = self.TABLE_ROW_SLICE if slice_mode == self.FIELD_SLICE else slice_mode
        super().__init__(
            vocab_size, embedding_size, param_init, target, mode, None, max_norm, sparse, dtype
        )
        check_positive(self, field_size=field_size)
        if operator not in ("SUM", "MEAN", "MAX"):
            raise ValueError(
                f"The operator at {user_line()} must be SUM, MEAN or MAX, not {operator!r}."
            )
        self.field_size, self.operator = field_size, operator
        self._pool = Primitive("PooledLookup")._shard(_Slices(mode))

    def construct(  # type: ignore[override]
        self, input_indices: torch.Tensor, input_values: torch.Tensor, field_ids: torch.Tensor
    ) -> Any:
        if len(input_indices.shape) != 2:
            raise ShapeError(
                f"The ids at {user_line()} must be a matrix, not {input_indices.shape}."
            )
        form = Form(sparse=self.sparse, outside="zero" if self.target == "CPU" else "wrap")
        how = Pooling(
            form, self.field_size, "max" if self.operator == "MAX" else "sum", self.max_norm
        )
        table, rank, strategy = self.embedding_table, current(), self._pool._strategy
        by_row = strategy and strategy.counts == _Slices(self.TABLE_ROW_SLICE)
        ranks = rank.world if by_row and rank.config.global_view else 1
        if fetches_first(input_indices.shape, self.field_size, ranks):
            rows = self._pool._run(lookup, table, input_indices, form)
            out = dispatch(pool_rows, (rows, input_values, field_ids, how))
        else:
            out = self._pool._run(pooled_lookup, table, input_indices, input_values, field_ids, how)
        if self.operator != "MEAN":
            return out
        totals = dispatch(field_sums, (ops.abs(input_values), field_ids, self.field_size))
        return P.DivNoNan()(out, totals.unsqueeze(-1).to(out.dtype))
