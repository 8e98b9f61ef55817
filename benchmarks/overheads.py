"""What mstorch adds to plain torch where little is sent, as ratios of interleaved rounds.

mstorch run -n 2 benchmarks/overheads.py
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

import mstorch as ms
from mstorch import Parameter, Tensor, nn, ops
from mstorch._runtime.dispatch import tripwire
from mstorch._runtime.state import current
from mstorch.common.initializer import initializer
from mstorch.communication import get_group_size, get_rank, init

Work = Callable[[], Any]


def report(title: str, ours: Work, plain: Work, repeats: int, rounds: int = 21) -> None:
    def seconds(work: Work) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - start) / repeats

    ours(), ours(), plain()
    pairs = [(seconds(ours), seconds(plain)) for _ in range(rounds)]
    if get_rank() == 0:
        ratio, base = (statistics.median(v) for v in zip(*((a / b, b) for a, b in pairs)))
        print(f"{title:<46}{ratio:5.2f} times torch's {base * 1e3:.3f} ms", flush=True)


def chain(mul: Any, tanh: Any, x: Any, w: Any) -> Work:
    def work() -> None:
        h = x
        for _ in range(50):
            h = tanh(mul(h, w))
        h.backward(w.detach())

    return work


def cached_operators(ranks: int) -> None:
    rows = ((ranks, 1),)
    mul, tanh = ops.Mul().shard(rows * 2), ops.Tanh().shard(rows)
    x, w = (Parameter(torch.rand(4 * ranks, 4)) for _ in range(2))
    mul(x, w)
    plain = chain(torch.mul, torch.tanh, *(t.to_local().detach().requires_grad_() for t in (x, w)))
    report("100 tiny primitives, forward and backward", chain(mul, tanh, x, w), plain, 20)
    report(
        "100 tiny torch functions, forward and backward",
        chain(torch.mul, torch.tanh, x, w),
        plain,
        20,
    )


class Residual(nn.Cell):
    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.weights = ms.ParameterTuple(map(Parameter, weights))
        self.matmul, self.relu = ops.MatMul(), ops.ReLU()

    def construct(self, x: Tensor) -> Tensor:
        for up, down in zip(self.weights[::2], self.weights[1::2]):
            x = x + self.matmul(self.relu(self.matmul(x, up)), down)
        return x.square().mean()


class TorchResidual(torch.nn.Module):
    def __init__(self, weights: list[torch.Tensor]) -> None:
        super().__init__()
        self.held = torch.nn.ParameterList(weight.clone() for weight in weights)
        self.weights = tuple(self.held)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for up, down in zip(self.weights[::2], self.weights[1::2]):
            x = x + torch.relu(x @ up) @ down
        return x.square().mean()


def stand_alone_cell() -> None:
    weights, x = [torch.randn(256, 256) / 32 for _ in range(16)], torch.randn(64, 256)
    cell, module, ours = Residual(weights), TorchResidual(weights), Tensor(x)
    title = "stand_alone Cell of W1's size, with backward"
    report(title, lambda: cell(ours).backward(), lambda: module(x).backward(), 5)


def fifty_layers(ranks: int) -> None:
    """A data-parallel Adam step, against the same with one all-reduce by hand."""
    net = nn.SequentialCell([nn.Dense(64, 64, activation="tanh") for _ in range(50)])
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), nn.Adam(net.trainable_params()))
    weights = [p.full_tensor().detach().clone().requires_grad_() for p in net.trainable_params()]
    optimizer = torch.optim.Adam(weights, fused=True)
    x = torch.randn(32, 64) + get_rank()

    def by_hand() -> None:
        h = x
        for weight, bias in zip(weights[::2], weights[1::2]):
            h = torch.tanh(F.linear(h, weight, bias))
        grads = torch.autograd.grad(F.mse_loss(h, x) / ranks, weights)
        flat = torch.cat([grad.view(-1) for grad in grads])
        dist.all_reduce(flat)
        for weight, grad in zip(weights, flat.split([w.numel() for w in weights])):
            weight.grad = grad.view_as(weight)
        optimizer.step()

    def watched() -> None:
        with tripwire(current(), True):
            step(x, x)

    report("a step of 50 small Dense layers with Adam", lambda: step(x, x), by_hand, 5)
    report("that step, if every kernel is watched", watched, by_hand, 5)


def batch_norms(ranks: int) -> None:
    """Forward and backward with their collectives, against torch's layer on the shard alone."""
    images, last = (16, 64, 56, 56), torch.channels_last
    cases = {
        "BatchNorm2d, sharded by batch": (images, 0, torch.contiguous_format),
        "BatchNorm2d, by batch with channels last": (images, 0, last),
        "BatchNorm2d, by height": (images, 2, torch.contiguous_format),
        "BatchNorm2d, by channel": (images, 1, torch.contiguous_format),
        "BatchNorm1d, by batch": ((4096, 1024), 0, torch.contiguous_format),
    }
    for title, (shape, dim, form) in cases.items():
        counts = tuple(ranks if d == dim else 1 for d in range(len(shape)))
        shape = tuple(n * count for n, count in zip(shape, counts))
        kind = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
        x = ops.Identity().shard((counts,))(Tensor(torch.randn(shape)))
        x = x.clone(memory_format=form).detach().requires_grad_()
        shard = x.to_local().detach().requires_grad_()
        ours = ms.parallelize(kind(shape[1]), {"": "colwise"} if dim == 1 else {})
        report(title, with_backward(ours, x), with_backward(kind(shard.shape[1]), shard), 2, 11)


def with_backward(layer: torch.nn.Module, x: torch.Tensor) -> Work:
    grad = torch.sin(x.detach())
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)


def random_draws(ranks: int) -> None:
    columns = ops.Identity().shard(((1, ranks),))
    x = columns(Tensor(torch.randn(2048, 1024 * ranks)))
    shard = x.to_local()
    view = ops.Cast().shard(((1, ranks),))
    for kind, fill in (("normal", torch.Tensor.normal_), ("uniform", torch.Tensor.uniform_)):
        report(
            f"a {kind} parameter's 2048 x 1024 shard",
            lambda kind=kind: view(Parameter(initializer(kind, x.shape)), ms.float32),
            lambda fill=fill: fill(torch.empty(shard.shape)),
            2,
        )
    report("dropout on that shard", lambda: F.dropout(x, 0.3), lambda: F.dropout(shard, 0.3), 2)


def main() -> None:
    torch.set_num_threads(1)
    ms.set_context(device_target="CPU")
    init()
    stand_alone_cell()
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    cached_operators(get_group_size())
    fifty_layers(get_group_size())
    batch_norms(get_group_size())
    random_draws(get_group_size())


if __name__ == "__main__":
    main()
