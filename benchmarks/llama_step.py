"""A Llama-style training step under `parallelize`, and under torch.distributed.tensor.parallel.

    mstorch run -n 2 benchmarks/llama_step.py [--width 512] [--layers 4] [--tokens 4 128]

Both take the same model, plan and optimizer. Times are medians of interleaved rounds.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import mstorch as ms
from mstorch.communication import get_group_size, get_rank, init

HEAD, VOCABULARY = 32, 8192
PLAN = {
    "embed": "embedding_rowwise",
    **{f"layers.*.{name}": "colwise" for name in ("q", "k", "v", "gate", "up")},
    **{f"layers.*.{name}": "rowwise" for name in ("o", "down")},
    "head": "colwise_gather_output",
}
TORCH_STYLES = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
}


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    turned = torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), dim=-1)
    return x * angles.cos() + turned * angles.sin()


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // 2, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        h, heads = self.norm1(x), (*x.shape[:2], -1, HEAD)
        q, k, v = (linear(h).view(heads).transpose(1, 2) for linear in (self.q, self.k, self.v))
        q, k = rotated(q, angles), rotated(k, angles)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(layers))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        speeds = 1e4 ** -torch.linspace(0, 1, HEAD // 2, device=ids.device).repeat(2)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * speeds
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, angles)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def trainer(model: nn.Module, batch: Tensor) -> Callable[[], float]:
    # torch's list kernels cannot mix DTensors with plain tensors, so each kind is a group.
    kinds = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2))
    optimizer = torch.optim.AdamW([{"params": group} for group in kinds], 1e-4)
    return stepper(model, optimizer, batch)


def stepper(
    model: nn.Module, optimizer: torch.optim.Optimizer, batch: Tensor
) -> Callable[[], float]:
    def step() -> float:
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def seconds(step: Callable[[], float]) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def parse(description: str, **defaults: object) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, nargs=2, default=(4, 128), help="batch and length")
    parser.add_argument("--rounds", type=int, default=15)
    parser.set_defaults(**defaults)
    return parser.parse_args()


def main() -> None:
    options = parse(__doc__)
    init()
    torch.manual_seed(0)
    plain = Llama(options.width, options.layers)
    ours = ms.parallelize(copy.deepcopy(plain), PLAN)
    device = ours.embed.weight.device
    batch = torch.randint(VOCABULARY, (2, *options.tokens)).to(device)
    styles = {name: TORCH_STYLES[style]() for name, style in PLAN.items()}
    mesh = init_device_mesh(device.type, (get_group_size(),))
    theirs = parallelize_module(plain.to(device), mesh, styles)

    planned = ms.explain(lambda *inputs: ours(*inputs).backward(), *batch)
    with CommDebugMode() as counted, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The counter's own module hooks warn.
        theirs(*batch).backward()
    steps = trainer(ours, batch), trainer(theirs, batch)
    for _ in range(3):
        torch.testing.assert_close(*(step() for step in steps), rtol=1e-4, atol=0)
    pairs = [[seconds(step) for step in steps] for _ in range(options.rounds)]
    if get_rank() == 0:
        ratio = statistics.median(a / b for a, b in pairs)
        base = statistics.median(b for _, b in pairs)
        print(f"time         {ratio:.2f} times torch's {base * 1e3:.1f} ms")
        print(f"collectives  {len(planned.collectives)} against {counted.get_total_counts()}")


if __name__ == "__main__":
    main()
