"""Plan a model of Llama-3-8B's shape for 64 GPUs, and compare with the usual plans by hand.

    python benchmarks/search_llama.py

Nothing is computed and no parameter takes memory. The seconds of a step are the cost model's.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F

import mstorch as ms
from mstorch import Parameter, Tensor, nn, ops
from mstorch.common.initializer import initializer


@dataclass(frozen=True)
class Size:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    batch: int = 64
    length: int = 4096
    devices: int = 64
    memory: float = 72 * 2**30  # of an 80 GB device


@dataclass(frozen=True)
class ByHand:
    """Megatron's plan: `data` groups of `tensor` ranks, which may also shard the residuals."""

    data: int
    tensor: int
    by_sequence: bool
    fully_sharded: bool


def weight(*shape: int) -> Parameter:
    return Parameter(initializer("normal", shape, ms.bfloat16))


class Operators:
    """With no plan by hand, they have no strategies."""

    def __init__(self, plan: ByHand | None) -> None:
        self.lookup, self.add = ops.Gather(), ops.Add()
        self.columns, self.rows = ops.MatMul(), ops.MatMul()
        if plan:
            data, tensor = plan.data, plan.tensor
            stream = (data, tensor if plan.by_sequence else 1, 1)
            self.lookup = _lookup_on(data, tensor)
            self.add.shard((stream, stream))
            self.columns.shard(((data, 1, 1), (1, tensor)))
            self.rows.shard(((data, 1, tensor), (tensor, 1)))
        self.enter = ops.Identity().shard((stream,)) if plan else lambda x: x


def _lookup_on(data: int, tensor: int) -> Any:
    layout = ms.Layout((data, tensor), ("data", "tensor"))
    return ops.Gather().shard((layout("tensor", "None"), layout("data", "None")))


def rms_norm(x: Tensor, scale: Tensor) -> Tensor:
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = torch.chunk(x, 2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Block(nn.Cell):
    def __init__(self, size: Size, op: Operators) -> None:
        super().__init__()
        self.op, self.head = op, size.width // size.heads
        self.group, narrow = size.heads // size.kv_heads, size.kv_heads * self.head
        self.norm1, self.norm2 = weight(size.width), weight(size.width)
        self.q, self.o = weight(size.width, size.width), weight(size.width, size.width)
        self.k, self.v = weight(size.width, narrow), weight(size.width, narrow)
        self.gate, self.up = weight(size.width, size.hidden), weight(size.width, size.hidden)
        self.down = weight(size.hidden, size.width)

    def heads(self, x: Tensor, projection: Tensor) -> Tensor:
        return torch.transpose(self.op.columns(x, projection).unflatten(-1, (-1, self.head)), 1, 2)

    def shared(self, x: Tensor) -> Tensor:
        return torch.flatten(x.unsqueeze(2).expand(-1, -1, self.group, -1, -1), 1, 2)

    def construct(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        op, h = self.op, rms_norm(x, self.norm1)
        q = rotated(self.heads(h, self.q), cos, sin)
        k = self.shared(rotated(self.heads(h, self.k), cos, sin))
        v = self.shared(self.heads(h, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = op.add(x, op.rows(torch.flatten(torch.transpose(mixed, 1, 2), 2), self.o))
        h = rms_norm(x, self.norm2)
        h = F.silu(op.columns(h, self.gate)) * op.columns(h, self.up)
        return op.add(x, op.rows(h, self.down))


class Llama(nn.Cell):
    def __init__(self, size: Size, plan: ByHand | None) -> None:
        super().__init__()
        self.op = Operators(plan)
        self.table = weight(size.vocabulary, size.width)
        self.blocks = nn.CellList([Block(size, self.op) for _ in range(size.layers)])
        self.norm, self.head = weight(size.width), weight(size.width, size.vocabulary)
        self.cos, self.sin = torch.zeros(2, size.length, size.width // size.heads).bfloat16()

    def construct(self, ids: Tensor, labels: Tensor) -> Tensor:
        x = self.op.enter(self.op.lookup(self.table, ids, 0))
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        logits = self.op.columns(rms_norm(x, self.norm), self.head)
        return F.cross_entropy(torch.flatten(logits, 0, 1).float(), torch.flatten(labels))


def planned(size: Size, plan: ByHand | None) -> Any:
    """The plan of a training step with Adam: searched, or else as given."""
    ms.reset_auto_parallel_context()
    ms.set_auto_parallel_context(
        parallel_mode="semi_auto_parallel" if plan else "auto_parallel",
        device_num=size.devices,
        enable_parallel_optimizer=bool(plan and plan.fully_sharded),
    )
    ms.parallel.set_cost_model_context(machine="gpu", device_memory_capacity=size.memory)
    net = Llama(size, plan)
    step = nn.TrainOneStepCell(net, nn.Adam(net.trainable_params())).set_train()
    ids = torch.zeros(size.batch, size.length, dtype=torch.int64)
    return ms.explain(step, ids, ids.clone())


def plans_by_hand(size: Size) -> Iterator[ByHand]:
    widths = [n for n in range(1, size.kv_heads + 1) if size.kv_heads % n == size.devices % n == 0]
    for tensor, by_sequence, fully_sharded in product(widths, (False, True), (False, True)):
        if tensor > 1 or not by_sequence:
            yield ByHand(size.devices // tensor, tensor, by_sequence, fully_sharded)


def main() -> None:
    size = Size()

    def show(name: Any, plan: Any) -> None:
        note = "" if plan.memory_per_rank <= size.memory else ", which does not fit"
        print(f"{name}: {plan.seconds:.3f} s a step, {plan.memory_per_rank / 2**30:.1f} GiB{note}")

    start = time.process_time()
    show("Searched", planned(size, None))
    print(
        f"Tracing, searching and explaining took {time.process_time() - start:.1f} s of CPU time."
    )
    for plan in plans_by_hand(size):
        show(plan, planned(size, plan))


if __name__ == "__main__":
    main()
