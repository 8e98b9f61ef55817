"""The benchmark's workloads: global weights and batches, and the models on one device.

The models (matrices are stored ``(in, out)``, there are no biases, ``x`` is the batch):

``mlp`` (W1, W2)
    ``x += relu(x @ up{i}) @ down{i}``, mean squared error; ``up`` is sharded by column and
    ``down`` by row; the batch is replicated.
``data_parallel`` (W3)
    ``x += relu(x @ w{i})``, mean squared error; the batch is sharded, the weights are not.
``embedding`` (W4)
    ``relu(table[x].flatten(1) @ w0) @ w1``, mean squared error; the table is sharded by row
    and trained with Adagrad; the MLP sees a sharded batch. Every rank may read all the ids.
``reshard`` (W5)
    ``x @ w`` with ``w`` sharded by column, then softmax cross entropy on a sharded batch.
``transformer`` (W6)
    Four blocks of causal attention and a ReLU MLP, each after a layer norm, with mean squared
    error; the heads and the MLP's hidden units are sharded; the batch is replicated.
``layers`` (W7)
    Fifty times ``x = tanh(linear(x, w{i}, b{i}))``, with matrices stored ``(out, in)``, mean
    squared error and Adam; each rank passes its own rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

MOMENTUM = 0.9
TABLE_LR = 0.05
ADAGRAD_START = 1e-6  # keeps rounding noise in near-zero gradients from becoming a full step
ADAM_EPS = 1e-12  # so small that it matters little where a formula adds it
HEAD_WIDTH = 32


@dataclass(frozen=True)
class Workload:
    """One model, its global initial weights and its global batch."""

    key: str
    name: str
    kind: str
    weights: dict[str, NDArray[np.float32]]
    cuts: dict[str, int]  # weight name -> axis sharded over all ranks; absent means replicated
    x: NDArray[Any]
    y: NDArray[Any]
    lr: float


Step = Callable[[], Tensor]
Contender = Callable[[Workload], Step | None]


def _normal(rng: np.random.Generator, *shape: int, std: float = 1.0) -> NDArray[np.float32]:
    return rng.standard_normal(shape, dtype=np.float32) * np.float32(std)


def _mlp(key: str, name: str, blocks: int, width: int, hidden: int, batch: int) -> Workload:
    rng = np.random.default_rng(0)
    weights, cuts = {}, {}
    for i in range(blocks):
        weights[f"up{i}"] = _normal(rng, width, hidden, std=width**-0.5)
        weights[f"down{i}"] = _normal(rng, hidden, width, std=0.5 * hidden**-0.5)
        cuts |= {f"up{i}": 1, f"down{i}": 0}
    x, y = _normal(rng, batch, width), _normal(rng, batch, width)
    return Workload(key, name, "mlp", weights, cuts, x, y, 0.01)


def _data_parallel() -> Workload:
    rng = np.random.default_rng(0)
    weights = {f"w{i}": _normal(rng, 512, 512, std=0.1 * 512**-0.5) for i in range(24)}
    batch = 64 * dist.get_world_size()
    x, y = _normal(rng, batch, 512), _normal(rng, batch, 512)
    return Workload("W3", "data_parallel", "data_parallel", weights, {}, x, y, 0.002)


def _embedding() -> Workload:
    rng = np.random.default_rng(0)
    rows = 1_000_000
    weights = {
        "table": _normal(rng, rows, 64, std=0.1),
        "w0": _normal(rng, 8 * 64, 64, std=512**-0.5),
        "w1": _normal(rng, 64, 1, std=64**-0.5),
    }
    popularity = np.arange(1, rows + 1) ** -1.05
    ids = rng.choice(rng.permutation(rows), (4096, 8), p=popularity / popularity.sum())
    y = _normal(rng, 4096, 1)
    return Workload("W4", "embedding", "embedding", weights, {"table": 0}, ids, y, 0.01)


def _reshard() -> Workload:
    rng = np.random.default_rng(0)
    weights = {"w": _normal(rng, 1024, 4096, std=1024**-0.5)}
    x, y = _normal(rng, 512, 1024), rng.integers(0, 4096, 512)
    return Workload("W5", "reshard", "reshard", weights, {"w": 1}, x, y, 0.01)


def _transformer() -> Workload:
    rng, width = np.random.default_rng(0), 256
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 1024), "down": (1024, width)}
    weights, cuts = {}, {}
    for i in range(4):
        for name, shape in shapes.items():
            weights[f"{name}{i}"] = _normal(rng, *shape, std=0.5 * shape[0] ** -0.5)
            cuts[f"{name}{i}"] = 0 if name in ("o", "down") else 1
    x, y = _normal(rng, 4, 64, width), _normal(rng, 4, 64, width)
    return Workload("W6", "transformer", "transformer", weights, cuts, x, y, 0.01)


def _layers() -> Workload:
    rng, weights = np.random.default_rng(0), {}
    for i in range(50):
        weights[f"w{i}"], weights[f"b{i}"] = (
            _normal(rng, 64, 64, std=0.13),
            _normal(rng, 64, std=0.1),
        )
    x = _normal(rng, 32 * dist.get_world_size(), 64)
    return Workload("W7", "small_layers", "layers", weights, {}, x, x, 0.001)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "W1": partial(_mlp, "W1", "mlp_small", 8, 256, 256, 64),
    "W2": partial(_mlp, "W2", "mlp_large", 2, 1024, 4096, 256),
    "W3": _data_parallel,
    "W4": _embedding,
    "W5": _reshard,
    "W6": _transformer,
    "W7": _layers,
}


# Pieces shared by the contenders


def device() -> torch.device:
    """The device of this rank."""
    if dist.get_backend() == "nccl":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def local(array: NDArray[Any], axis: int | None = None) -> Tensor:
    """A private copy of this rank's slice along ``axis``, or of the whole array."""
    if axis is not None:
        array = np.split(array, dist.get_world_size(), axis)[dist.get_rank()]
    return torch.from_numpy(array.copy()).to(device())


def optimizers(w: Workload, params: Mapping[str, Tensor]) -> list[torch.optim.Optimizer]:
    """Adam, or SGD with momentum and Adagrad for the table, as torch ships them."""
    if w.kind == "layers":
        return [torch.optim.Adam(params.values(), w.lr, eps=ADAM_EPS, fused=True)]
    dense = [p for name, p in params.items() if name != "table"]
    result: list[torch.optim.Optimizer] = [torch.optim.SGD(dense, w.lr, MOMENTUM)]
    if "table" in params:
        table = [params["table"]]
        result.append(torch.optim.Adagrad(table, TABLE_LR, initial_accumulator_value=ADAGRAD_START))
    return result


def trainer(w: Workload, params: Mapping[str, Tensor], loss_fn: Step) -> Step:
    """The usual zero_grad, backward, step loop."""
    opts = optimizers(w, params)

    def step() -> Tensor:
        for opt in opts:
            opt.zero_grad()
        loss = loss_fn()
        loss.backward()
        for opt in opts:
            opt.step()
        return loss.detach()

    return step


def _same(t: Tensor) -> Tensor:
    return t


def norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])


def attention(*qkv: Tensor) -> Tensor:
    """Causal attention over however many heads the inputs hold."""
    heads = [t.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for t in qkv]
    return F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


def transformer_loss(
    p: Mapping[str, Tensor],
    x: Tensor,
    y: Tensor,
    enter: Callable[[Tensor], Tensor] = _same,
    leave: Callable[[Tensor], Tensor] = _same,
) -> Tensor:
    """The callbacks mark where a sharded region begins and ends."""
    for i in range(len(p) // 6):
        h = enter(norm(x))
        x = x + leave(attention(*(h @ p[f"{name}{i}"] for name in "qkv")) @ p[f"o{i}"])
        x = x + leave(torch.relu(enter(norm(x)) @ p[f"up{i}"]) @ p[f"down{i}"])
    return (x - y).square().mean()


def model_loss(
    kind: str,
    p: Mapping[str, Tensor],
    x: Tensor,
    y: Tensor,
    replicate: Callable[[Tensor], Tensor] = _same,
    cut_batch: Callable[[Tensor], Tensor] = _same,
) -> Tensor:
    """The definition of the models; the two callbacks mark where a layout changes."""
    if kind == "transformer":
        return transformer_loss(p, x, y)
    if kind == "mlp":
        for i in range(len(p) // 2):
            x = x + replicate(torch.relu(replicate(x) @ p[f"up{i}"]) @ p[f"down{i}"])
    elif kind == "data_parallel":
        for weight in p.values():
            x = x + torch.relu(x @ weight)
    elif kind == "layers":
        for i in range(len(p) // 2):
            x = torch.tanh(F.linear(x, p[f"w{i}"], p[f"b{i}"]))
    elif kind == "embedding":
        rows = F.embedding(x, p["table"], sparse=not isinstance(x, DTensor))
        x = torch.relu(cut_batch(rows).flatten(1) @ p["w0"]) @ p["w1"]
    else:
        return F.cross_entropy(cut_batch(x @ p["w"]), y)
    return (x - y).square().mean()


def unsharded(w: Workload) -> Step:
    """The whole model on one device: the losses everyone has to reproduce."""
    params = {name: local(a).requires_grad_() for name, a in w.weights.items()}
    return trainer(w, params, partial(model_loss, w.kind, params, local(w.x), local(w.y)))
