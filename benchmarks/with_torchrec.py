"""W4 under TorchRec, for `compare.py --extra`. TorchRec and FBGEMM must match torch's release."""

from __future__ import annotations

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from workloads import ADAGRAD_START, MOMENTUM, TABLE_LR, Step, Workload, device, local


class Model(nn.Module):
    def __init__(self, w: Workload) -> None:
        super().__init__()
        rows, width = w.weights["table"].shape
        config = EmbeddingConfig(rows, width, "table", feature_names=["ids"])
        self.tables = EmbeddingCollection([config], device=torch.device("meta"))
        self.w0, self.w1 = (nn.Parameter(local(w.weights[name])) for name in ("w0", "w1"))

    def forward(self, ids: KeyedJaggedTensor, batch: int) -> Tensor:
        return torch.relu(self.tables(ids)["ids"].values().view(batch, -1) @ self.w0) @ self.w1


def torchrec(w: Workload) -> Step | None:
    """A row-wise table with FBGEMM's fused Adagrad. Its option to make ids distinct needs a GPU."""
    if w.kind != "embedding":
        return None
    model, sharder = Model(w), EmbeddingCollectionSharder()
    apply_optimizer_in_backward(
        torch.optim.Adagrad, model.tables.parameters(), {"lr": TABLE_LR, "eps": 1e-10}
    )
    plan = sharding_plan.construct_module_sharding_plan(
        model.tables,
        {"table": sharding_plan.row_wise(compute_kernel="fused")},
        sharder,
        local_size=dist.get_world_size(),
        device_type=device().type,
    )
    sharded = DistributedModelParallel(
        model, device=device(), plan=ShardingPlan({"tables": plan}), sharders=[sharder]
    )
    shard = sharded.state_dict()["tables.embeddings.table.weight"].local_shards()[0].tensor
    shard.detach().copy_(local(w.weights["table"], 0))
    for state in sharded.fused_optimizer.state.values():
        for squares in state.values():
            squares.local_shards()[0].tensor.fill_(ADAGRAD_START)
    optimizer = torch.optim.SGD([model.w0, model.w1], w.lr, MOMENTUM)
    x, y = local(w.x, 0), local(w.y, 0)
    lengths = torch.full((len(x),), x.shape[1], dtype=torch.int32, device=device())

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(
            sharded(KeyedJaggedTensor(["ids"], x.flatten(), lengths=lengths), len(x)), y
        )
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


CONTENDERS = {"torchrec": torchrec}
