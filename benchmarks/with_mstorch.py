"""The workloads, written as a user of mstorch would write them."""

from __future__ import annotations

from typing import Any

import mstorch as ms
from mstorch import Parameter, Tensor, nn, ops
from mstorch.communication import get_group_size, init
from workloads import (
    ADAGRAD_START,
    ADAM_EPS,
    MOMENTUM,
    TABLE_LR,
    Step,
    Workload,
    attention,
    local,
    norm,
)


class Mlp(nn.Cell):
    def __init__(self, w: Workload, ranks: int) -> None:
        super().__init__()
        self.weights = ms.ParameterTuple(Parameter(a, name) for name, a in w.weights.items())
        self.up = ops.MatMul().shard(((1, 1), (1, ranks)))
        self.down = ops.MatMul().shard(((1, ranks), (ranks, 1)))

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        for up, down in zip(self.weights[::2], self.weights[1::2]):
            x = x + self.down(ops.relu(self.up(x, up)), down)
        return ops.mse_loss(x, y)


class DataParallel(nn.Cell):
    def __init__(self, w: Workload, ranks: int) -> None:
        super().__init__()
        self.weights = ms.ParameterTuple(Parameter(a, name) for name, a in w.weights.items())

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        for weight in self.weights:
            x = x + ops.relu(x @ weight)
        return ops.mse_loss(x, y)


class Embedding(nn.Cell):
    def __init__(self, w: Workload, ranks: int) -> None:
        super().__init__()
        table = w.weights["table"]
        self.lookup = nn.EmbeddingLookup(*table.shape, table, slice_mode="table_row_slice")
        self.w0, self.w1 = Parameter(w.weights["w0"]), Parameter(w.weights["w1"])

    def construct(self, ids: Tensor, y: Tensor) -> Tensor:
        return ops.mse_loss(ops.relu(self.lookup(ids).flatten(1) @ self.w0) @ self.w1, y)


class Reshard(nn.Cell):
    def __init__(self, w: Workload, ranks: int) -> None:
        super().__init__()
        self.w = Parameter(w.weights["w"])
        self.matmul = ops.MatMul().shard(((1, 1), (1, ranks)))
        self.by_rows = ops.Cast().shard(((ranks, 1),))

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        return ops.cross_entropy(self.by_rows(self.matmul(x, self.w), ms.float32), y)


class Transformer(Mlp):
    def __init__(self, w: Workload, ranks: int) -> None:
        super().__init__(w, ranks)
        self.up = ops.MatMul().shard(((1, 1, 1), (1, ranks)))
        self.down = ops.MatMul().shard(((1, 1, ranks), (ranks, 1)))

    def construct(self, x: Tensor, y: Tensor) -> Tensor:
        for i in range(0, len(self.weights), 6):
            *qkv, out, up, down = self.weights[i : i + 6]
            h = norm(x)
            x = x + self.down(attention(*(self.up(h, weight) for weight in qkv)), out)
            x = x + self.down(ops.relu(self.up(norm(x), up)), down)
        return ops.mse_loss(x, y)


def layers(w: Workload, ranks: int) -> nn.Cell:
    arrays = list(map(Tensor, w.weights.values()))
    pairs = zip(arrays[::2], arrays[1::2])
    net = nn.SequentialCell([nn.Dense(64, 64, *pair, activation="tanh") for pair in pairs])
    return nn.WithLossCell(net, nn.MSELoss())


NETS: dict[str, Any] = {
    "mlp": Mlp,
    "data_parallel": DataParallel,
    "embedding": Embedding,
    "reshard": Reshard,
    "transformer": Transformer,
    "layers": layers,
}


def training_step(w: Workload) -> nn.Cell:
    """A cell that trains the workload's model for one step on `(w.x, w.y)`."""
    net = NETS[w.kind](w, get_group_size()).set_train()
    if w.kind == "layers":
        return nn.TrainOneStepCell(net, nn.Adam(net.trainable_params(), w.lr, eps=ADAM_EPS))
    if w.kind != "embedding":
        return nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), w.lr, MOMENTUM))
    return TwoOptimizers(net, w.lr)


class TwoOptimizers(nn.Cell):
    def __init__(self, net: Embedding, lr: float) -> None:
        super().__init__(auto_prefix=False)
        self.net = net
        self.dense = nn.Momentum([net.w0, net.w1], lr, MOMENTUM)
        self.sparse = nn.Adagrad(net.lookup.trainable_params(), ADAGRAD_START, TABLE_LR)
        self.grad = ms.value_and_grad(net, None, self.dense.parameters + self.sparse.parameters)

    def construct(self, ids: Tensor, y: Tensor) -> Tensor:
        loss, grads = self.grad(ids, y)
        self.dense(grads[:2])
        self.sparse(grads[2:])
        return loss


def mstorch(w: Workload, captured: bool = False, **options: Any) -> Step:
    init()
    rows = 0 if w.kind == "layers" else None
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel", full_batch=rows is None, **options
    )
    step, x, y = training_step(w), Tensor(local(w.x, rows)), Tensor(local(w.y, rows))
    step = ms.capture(step) if captured else step
    return lambda: step(x, y)
