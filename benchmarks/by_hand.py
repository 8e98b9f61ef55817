"""The workloads in hand-written torch.distributed.

``floor`` has a hand-written backward, and no per-step buffers for weight gradients: those go
straight into the momentum through addmm_ where they can. ``megatron`` places its collectives by
hand under autograd, and is also the floor of the transformer.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from workloads import (
    ADAGRAD_START,
    MOMENTUM,
    TABLE_LR,
    Step,
    Workload,
    device,
    local,
    optimizers,
    trainer,
    transformer_loss,
)


def _relu_backward(grad: Tensor, out: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad, out, 0)


def _mse(out: Tensor, y: Tensor, shares: int = 1) -> tuple[Tensor, Tensor]:
    error = out - y
    return error.square().mean(), error.mul_(2 / (error.numel() * shares))


def _exchange(blocks: Tensor) -> Tensor:
    received = torch.empty_like(blocks)
    dist.all_to_all_single(received, blocks)
    return received


def _floor_mlp(w: Workload) -> Step:
    p = [local(a, w.cuts[name]) for name, a in w.weights.items()]
    velocity = [torch.zeros_like(t) for t in p]
    batch, y = local(w.x), local(w.y)

    def step() -> Tensor:
        x, saved = batch, []
        for i in range(0, len(p), 2):
            hidden = (x @ p[i]).relu_()
            saved.append((i, x, hidden))
            out = hidden @ p[i + 1]
            dist.all_reduce(out)
            x = out.add_(x)
        loss, grad = _mse(x, y)
        for i, x, hidden in reversed(saved):
            d_hidden = _relu_backward(grad @ p[i + 1].T, hidden)
            if i:
                d_x = d_hidden @ p[i].T
                work = dist.all_reduce(d_x, async_op=True)
            p[i + 1].sub_(velocity[i + 1].addmm_(hidden.T, grad, beta=MOMENTUM), alpha=w.lr)
            p[i].sub_(velocity[i].addmm_(x.T, d_hidden, beta=MOMENTUM), alpha=w.lr)
            if i:
                work.wait()
                grad.add_(d_x)
        return loss

    return step


def _floor_data_parallel(w: Workload, bucket: int = 6) -> Step:
    world = dist.get_world_size()
    p = local(np.stack(list(w.weights.values())))
    velocity = torch.zeros_like(p)
    batch, y = local(w.x, 0), local(w.y, 0)

    def step() -> Tensor:
        x, saved, pending = batch, [], []
        for i, weight in enumerate(p):
            hidden = (x @ weight).relu_()
            saved.append((i, x, hidden))
            x = x + hidden
        loss, grad = _mse(x, y, world)
        for i, x, hidden in reversed(saved):
            d_hidden = _relu_backward(grad, hidden)
            # Each rank adds its share of the old velocity, so the sum is the new velocity.
            velocity[i].addmm_(x.T, d_hidden, beta=MOMENTUM / world)
            if i % bucket == 0:
                span = slice(i, i + bucket)
                pending.append((span, dist.all_reduce(velocity[span], async_op=True)))
            if i:
                grad.addmm_(d_hidden, p[i].T)
        for span, work in pending:
            work.wait()
            p[span].sub_(velocity[span], alpha=w.lr)
        return loss

    return step


def _floor_embedding(w: Workload) -> Step:
    """Send each distinct row once to each rank that needs it, and update only those rows."""
    world, rank = dist.get_world_size(), dist.get_rank()
    table, w0, w1 = (local(a, w.cuts.get(name)) for name, a in w.weights.items())
    squares = torch.full_like(table, ADAGRAD_START)
    velocity = w0.new_zeros(w0.numel() + w1.numel())
    v0, v1 = velocity[: w0.numel()].view_as(w0), velocity[w0.numel() :].view_as(w1)
    ids, y = local(w.x), local(w.y, 0)
    bounds = torch.arange(world + 1, device=device()) * len(table)
    width = table.shape[1]

    def step() -> Tensor:
        distinct = [share.unique(return_inverse=True) for share in ids.view(world, -1)]
        edges = [torch.searchsorted(u, bounds).tolist() for u, _ in distinct]
        asked = [u[e[rank] : e[rank + 1]] for (u, _), e in zip(distinct, edges, strict=True)]
        send, receive = [len(a) for a in asked], np.diff(edges[rank]).tolist()
        served, inverse = torch.cat(asked) - bounds[rank], distinct[rank][1]
        rows = table.new_empty(sum(receive), width)
        dist.all_to_all_single(rows, table.index_select(0, served), receive, send)
        x = rows.index_select(0, inverse).view(len(y), -1)
        hidden = (x @ w0).relu_()
        loss, grad = _mse(hidden @ w1, y, world)
        d_hidden = _relu_backward(grad @ w1.T, hidden)
        rows.zero_().index_add_(0, inverse, (d_hidden @ w0.T).view(-1, width))
        d_served = table.new_empty(len(served), width)
        rows_work = dist.all_to_all_single(d_served, rows, send, receive, async_op=True)
        v0.addmm_(x.T, d_hidden, beta=MOMENTUM / world)
        v1.addmm_(hidden.T, grad, beta=MOMENTUM / world)
        dense_work = dist.all_reduce(velocity, async_op=True)
        touched, where = served.unique(return_inverse=True)
        rows_work.wait()
        d_rows = table.new_zeros(len(touched), width).index_add_(0, where, d_served)
        total = squares.index_select(0, touched).addcmul_(d_rows, d_rows)
        squares.index_copy_(0, touched, total)
        table.index_add_(0, touched, d_rows.div_(total.sqrt_().add_(1e-10)).mul_(-TABLE_LR))
        dense_work.wait()
        w0.sub_(v0, alpha=w.lr)
        w1.sub_(v1, alpha=w.lr)
        return loss

    return step


def _floor_reshard(w: Workload) -> Step:
    world = dist.get_world_size()
    weight, x, y = local(w.weights["w"], 1), local(w.x), local(w.y, 0)
    velocity = torch.zeros_like(weight)
    each = torch.arange(len(y), device=device())

    def step() -> Tensor:
        blocks = _exchange((x @ weight).view(world, len(y), -1))
        log_p = blocks.transpose(0, 1).reshape(len(y), -1).log_softmax(1)
        loss = F.nll_loss(log_p, y)
        grad = log_p.exp_()
        grad[each, y] -= 1
        blocks = _exchange(grad.view(len(y), world, -1).transpose(0, 1).contiguous())
        velocity.addmm_(x.T, blocks.view(len(x), -1), beta=MOMENTUM, alpha=1 / len(x))
        weight.sub_(velocity, alpha=w.lr)
        return loss

    return step


def _floor_layers(w: Workload) -> Step:
    """Under autograd, with one all-reduce of all gradients and torch's fused Adam."""
    world, p = (
        dist.get_world_size(),
        {name: local(a).requires_grad_() for name, a in w.weights.items()},
    )
    weights, (optimizer,) = list(p.values()), optimizers(w, p)
    x, y = local(w.x, 0), local(w.y, 0)

    def step() -> Tensor:
        h = x
        for weight, bias in zip(weights[::2], weights[1::2]):
            h = torch.tanh(F.linear(h, weight, bias))
        loss = F.mse_loss(h, y)
        flat = torch.cat([grad.view(-1) for grad in torch.autograd.grad(loss / world, weights)])
        dist.all_reduce(flat)
        for weight, grad in zip(weights, flat.split([weight.numel() for weight in weights])):
            weight.grad = grad.view_as(weight)
        optimizer.step()
        return loss.detach()

    return step


def floor(w: Workload) -> Step:
    """Hand-written ``torch.distributed``, with the layouts the workload prescribes."""
    builders: dict[str, Callable[[Workload], Step]] = {
        "mlp": _floor_mlp,
        "data_parallel": _floor_data_parallel,
        "embedding": _floor_embedding,
        "reshard": _floor_reshard,
        "layers": _floor_layers,
        "transformer": _megatron_transformer,
    }
    return builders[w.kind](w)


class _SumBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        dist.all_reduce(grad)  # in place: the matmul's backward has just allocated it
        return grad


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out = x.new_empty(len(x) // dist.get_world_size(), *x.shape[1:])
        dist.reduce_scatter_tensor(out, x)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        out = grad.new_empty(len(grad) * dist.get_world_size(), *grad.shape[1:])
        dist.all_gather_into_tensor(out, grad.contiguous())
        return out


def _megatron_embedding(w: Workload) -> Step:
    """Masked lookup of every id, reduce-scatter of the rows, sparse gradient."""
    world = dist.get_world_size()
    p = {name: local(a, w.cuts.get(name)).requires_grad_() for name, a in w.weights.items()}
    ids, y, size = local(w.x), local(w.y, 0), len(p["table"])

    def loss_fn() -> Tensor:
        index = ids - dist.get_rank() * size
        mine = (index >= 0) & (index < size)
        rows = F.embedding(index.clamp(0, size - 1), p["table"], sparse=True) * mine[..., None]
        x = _ReduceScatter.apply(rows).flatten(1)
        out = torch.relu(x @ _SumBackward.apply(p["w0"])) @ _SumBackward.apply(p["w1"])
        return (out - y).square().mean() / world

    step = trainer(w, p, loss_fn)
    return lambda: step() * world


def _megatron_transformer(w: Workload) -> Step:
    p = {name: local(a, w.cuts[name]).requires_grad_() for name, a in w.weights.items()}

    def summed(t: Tensor) -> Tensor:
        dist.all_reduce(t.detach())
        return t

    loss_fn = partial(transformer_loss, p, local(w.x), local(w.y), _SumBackward.apply, summed)
    return trainer(w, p, loss_fn)


def megatron(w: Workload) -> Step | None:
    """Hand-placed collectives under autograd and torch.optim, in the textbook way."""
    if w.kind == "embedding":
        return _megatron_embedding(w)
    if w.kind != "mlp":
        return None
    p = {name: local(a, w.cuts[name]).requires_grad_() for name, a in w.weights.items()}
    batch, y = local(w.x), local(w.y)

    def loss_fn() -> Tensor:
        x = batch
        for i in range(len(p) // 2):
            out = torch.relu(_SumBackward.apply(x) @ p[f"up{i}"]) @ p[f"down{i}"]
            dist.all_reduce(out.detach())
            x = x + out
        return (x - y).square().mean()

    return trainer(w, p, loss_fn)
