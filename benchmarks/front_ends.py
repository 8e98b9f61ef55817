"""The workloads under PyTorch's own parallel front ends."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from workloads import (
    Step,
    Workload,
    attention,
    device,
    local,
    model_loss,
    norm,
    trainer,
)


def _mesh() -> DeviceMesh:
    return init_device_mesh(device().type, (dist.get_world_size(),))


def dtensor(w: Workload, compiled: bool = False) -> Step | None:
    """DTensor with explicit redistributions. Its embedding gradient is dense."""
    if w.kind in ("transformer", "layers"):
        return None
    mesh = _mesh()

    def spread(array: NDArray[Any], axis: int | None) -> DTensor:
        placement = Replicate() if axis is None else Shard(axis)
        return distribute_tensor(local(array), mesh, [placement], src_data_rank=None)

    def replicate(t: Any) -> Tensor:
        return t.redistribute(placements=[Replicate()])

    def cut_batch(t: Any) -> Tensor:
        return t.redistribute(placements=[Shard(0)])

    params = {name: nn.Parameter(spread(a, w.cuts.get(name))) for name, a in w.weights.items()}
    for p in params.values():
        # Reduce a partial gradient once, not at each use inside the optimizer.
        p.register_hook(partial(DTensor.redistribute, placements=p.placements, async_op=True))
    x = spread(w.x, 0 if w.kind == "data_parallel" else None)
    y = spread(w.y, None if w.kind == "mlp" else 0)

    def loss_fn() -> Tensor:
        return model_loss(w.kind, params, x, y, replicate, cut_batch)

    if compiled:
        torch.compiler.reset()
        # Ranks must not share cached graphs: W4 computes wrong losses from a shared warm cache.
        torch.compiler.config.cache_key_tag = f"rank{dist.get_rank()}"
    return trainer(w, params, torch.compile(loss_fn, fullgraph=True) if compiled else loss_fn)


class _Layer(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.relu(x @ self.weight)


def _dense(weight: NDArray[Any], bias: NDArray[Any]) -> nn.Module:
    layer = nn.Linear(*weight.shape)
    layer.weight, layer.bias = nn.Parameter(local(weight)), nn.Parameter(local(bias))
    return nn.Sequential(layer, nn.Tanh())


def _wrapped(w: Workload, wrap: Callable[[nn.Sequential], nn.Module]) -> Step | None:
    arrays = list(w.weights.values())
    if w.kind == "layers":
        model = wrap(nn.Sequential(*map(_dense, arrays[::2], arrays[1::2])))
    elif w.kind == "data_parallel":
        model = wrap(nn.Sequential(*(_Layer(local(a)) for a in arrays)))
    else:
        return None
    x, y = local(w.x, 0), local(w.y, 0)
    return trainer(w, dict(model.named_parameters()), lambda: F.mse_loss(model(x), y))


def ddp(w: Workload) -> Step | None:
    """DistributedDataParallel with overlapping buckets."""
    wrap = partial(DistributedDataParallel, bucket_cap_mb=6, gradient_as_bucket_view=True)
    return _wrapped(w, wrap)


def fsdp2(w: Workload) -> Step | None:
    """``fully_shard`` in groups of six layers, gathered once per step."""

    def wrap(model: nn.Sequential) -> nn.Module:
        groups = nn.Sequential(*(model[i : i + 6] for i in range(0, len(model), 6)))
        mesh = _mesh()
        for module in (*groups, groups):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
        return groups

    return _wrapped(w, wrap)


class _Block(nn.Module):
    def __init__(self, w: Workload, index: int) -> None:
        super().__init__()
        for name in ("q", "k", "v", "o", "up", "down"):
            weight = w.weights[f"{name}{index}"]
            layer = nn.Linear(*weight.shape, bias=False)
            layer.weight = nn.Parameter(local(weight.T))
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        h = norm(x)
        x = x + self.o(attention(self.q(h), self.k(h), self.v(h)))
        return x + self.down(torch.relu(self.up(norm(x))))


def tensor_parallel(w: Workload) -> Step | None:
    """``torch.distributed.tensor.parallel`` with its usual plan for a transformer block."""
    if w.kind != "transformer":
        return None
    model, mesh = nn.Sequential(*(_Block(w, i) for i in range(len(w.weights) // 6))), _mesh()
    for block in model:
        plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")}
        parallelize_module(block, mesh, plan | {"o": RowwiseParallel(), "down": RowwiseParallel()})
    x, y = local(w.x), local(w.y)
    return trainer(w, dict(model.named_parameters()), lambda: F.mse_loss(model(x), y))
