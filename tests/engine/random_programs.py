"""Random chains of views, writes, copies and reductions, to run on sharded and on plain tensors.

`python tests/engine/random_programs.py FIRST COUNT` checks more seeds than the tests do.
"""

import random
import sys
from functools import lru_cache

import torch

import mstorch as ms
from mstorch._runtime.base import no_dispatch
from mstorch._runtime.dispatch import redistribute
from mstorch._runtime.state import current
from support import random_layout

LARGEST = 400  # elements


def _index(rng, t):
    def item(n):
        start = rng.randint(0, n)
        span = f"{start}:{rng.randint(start, n)}" if rng.random() < 0.15 else f"{start // 2}:"
        return rng.choice([":", ":", span, "::2", str(rng.randrange(-n, n)) if n else ":"])

    items = [item(n) for n in t.shape[: rng.randint(1, max(t.ndim, 1))]]
    return ", ".join(items + ["None"] * (rng.random() < 0.1)) or "..."


def _regrouped(rng, t):
    sizes, left = [], t.numel()
    for _ in range(rng.randint(0, 2)):
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0] or [1]))
        left //= sizes[-1]
    return [*sizes, left]


VIEWS = """{a}[{index}] | {a}[{index}] | {a}.transpose({d}, {e}) | {a}.permute({order})
    | {a}.view({shape}) | {a}.reshape({shape}) | {a}.flatten() | {a}.unsqueeze({d}) | {a}.squeeze()
    | {a}.chunk(2, {d})[-1] | {a}.split(2, {d})[0] | {a}.unbind({d})[-1] | {a}.narrow({d}, 1, 1)
    | {a}.diagonal() | {a}.unfold({d}, 2, 2) | {a}.mT | {a}.movedim({d}, {e}) | {a}.contiguous()
    | {a}.double() | {a}.detach() | {a}.expand(1, *{a}.shape)[0] | torch.atleast_3d({a})
    | {a}.as_strided({a}.shape, {a}.stride()) | {a}.T.ravel() | {a}.tensor_split(3, {d})[1]"""
COPIES = """{a}.clone() | {a} * 2 | {a} + {b} | {b} - {a} | {a}.sin() | {a}.sum({d}) | {a}.sum()
    | {a}.mean({d}, keepdim=True) | {a}.cumsum({d}) | {a}.flip({d}) | torch.cat([{a}, {b}], {d})
    | {a} @ {b}.mT | {a}.softmax({d}) | {a}.float().double() | torch.where({a} > 0, {a}, {b})
    | {a}.roll(1, {d}) | {a}.repeat({ones}) | torch.stack([{a}, {b}]) | {a}.tril() | {a}.amax({d})
    | {a}.clone(memory_format=torch.contiguous_format) | torch.zeros_like({a})
    | {a}.index_select({d}, torch.tensor([0]))
    | torch.nn.functional.pad({a}, (0, 1)) | {a}.trace() | {a}.expand(2, *{a}.shape) + 1
    | torch.sum({a}, {d}, keepdim=True)"""
WRITES = """{a}.add_(1) | {a}.mul_({b}.clone()) | {a}.zero_() | {a}.copy_({b}.clone())
    | {a}[{index}] = 3 | {a}[{index}] += 1 | {a}[{index}] *= {b}.mean() | {a}.relu_()
    | torch.add({b}.clone(), 1, out={a}) | {a}.masked_fill_({b} > 0, 0.5) | {a}[{a} > 0] = -1
    | torch.ops.aten.mul_.Scalar({a}, 2) | torch._foreach_add_([{a}], 1) | {a}.fill_diagonal_(2)
    | {a}.data.sub_(1) | {a}.cumsum_({d}) | {a}.index_fill_({d}, torch.tensor([0]), 4)"""


def _line(rng, values):
    name = rng.choice([*values, *list(values)[-2:] * 3])
    t, kind = values[name], rng.choice([VIEWS, VIEWS, COPIES, WRITES])
    alike = [other for other, value in values.items() if value.shape == t.shape]
    dims = list(range(t.ndim))
    text = rng.choice(kind.split("|")).strip()
    text = text.format(
        a=name,
        b=rng.choice(alike if rng.random() < 0.8 else list(values)),
        d=rng.choice(dims or [0]),
        e=rng.choice(dims or [0]),
        order=rng.sample(dims, len(dims)),
        ones=[1] * t.ndim,
        index=_index(rng, t),
        shape=_regrouped(rng, t),
    )
    return text if kind is WRITES else f"v{len(values)} = {text}"


def run_lines(lines, inputs):
    values = dict(inputs)
    exec("\n".join(lines), {"torch": torch, "__name__": "program"}, values)
    return values


def _leaves(shapes, seed, tracked):
    generator = torch.Generator().manual_seed(seed)
    draws = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [draw.requires_grad_(tracked) for draw in draws]


def _loss(values):
    return sum((i + 1) * (t * t).sum() for i, t in enumerate(values.values()) if t.requires_grad)


def _outcome(values, leaves):
    """The gradients, and each variable's value and strides, where it has elements to step over."""
    strides = {
        name: [step for step, n in zip(t.stride(), t.shape) if n > 1] * bool(t.numel())
        for name, t in values.items()
    }
    grads = torch.autograd.grad(_loss(values), leaves) if leaves[0].requires_grad else ()
    found = {**values, **{f"gradient {i}": grad for i, grad in enumerate(grads)}}
    full = {name: getattr(t, "full_tensor", t.clone)().detach() for name, t in found.items()}
    return full, strides


def _on_one_device(lines, shapes, seed, tracked):
    leaves = _leaves(shapes, seed, tracked)
    return run_lines(lines, {f"v{i}": leaf.clone() for i, leaf in enumerate(leaves)}), leaves


@lru_cache(maxsize=1)
def program(seed):
    """The inputs' shapes, whether they need gradients, and lines that are valid on one device."""
    rng, lines = random.Random(seed), []
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
    shapes, tracked = [shape, rng.choice([shape, shape[::-1]])], rng.random() < 0.4
    values, _ = _on_one_device([], shapes, seed, tracked)
    for _ in range(rng.randint(4, 16)):
        line = _line(rng, values)
        # Autograd cannot see a write through these, and torch then differentiates what it saved.
        if tracked and ("detach" in line or "data" in line):
            continue
        try:
            tried, leaves = _on_one_device([*lines, line], shapes, seed, tracked)
            full, _ = _outcome(tried, leaves)
        except (RuntimeError, IndexError, ValueError):
            continue
        keeps_shapes = all(tried[name].shape == t.shape for name, t in values.items())
        is_tame = all(t.numel() <= LARGEST and t.isfinite().all() for t in full.values())
        if keeps_shapes and is_tame:
            lines, values = [*lines, line], tried
    return shapes, tracked, lines


class _Net(torch.nn.Module):
    def __init__(self, layouts, lines):
        super().__init__()
        self.layouts, self.lines = layouts, lines

    def forward(self, *leaves):
        with no_dispatch():
            placed = [redistribute(current(), *pair) for pair in zip(leaves, self.layouts)]
        return run_lines(self.lines, {f"v{i}": t.clone() for i, t in enumerate(placed)})


def check(seed, world):
    """As one rank: some of the lines run inside a net, and the rest on its results. Then again."""
    shapes, tracked, lines = program(seed)
    rng = random.Random(f"layouts {seed}")
    layouts = [random_layout(rng, shape, world) for shape in shapes]
    inside = rng.choice([0, len(lines), len(lines), rng.randint(0, len(lines))])
    want, want_strides = _outcome(*_on_one_device(lines, shapes, seed, tracked))
    net = ms.parallelize(_Net(layouts, lines[:inside]), {}, world)
    story = "\n".join([f"seed {seed}: {layouts}, {tracked=}, {inside=}", *lines, ""])
    for _ in range(2):
        leaves = _leaves(shapes, seed, tracked)
        try:
            got, strides = _outcome(run_lines(lines[inside:], net(*leaves)), leaves)
        except Exception as error:
            raise AssertionError(f"{story}{error}") from error
        torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-6, msg=lambda text: story + text)
        assert strides == want_strides, f"{story}{strides}\n{want_strides}"


def check_simulated(seed):
    world = 2 + seed % 3
    ms.simulate(lambda: check(seed, world), world)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count, failed = int(sys.argv[1]), int(sys.argv[2]), 0
    for number in range(first, first + count):
        try:
            check_simulated(number)
        except (AssertionError, ms.ParallelError) as problem:
            failed += 1
            print(f"{number}: {problem}\n", flush=True)
    print(f"{count - failed} passed, {failed} failed")
    sys.exit(bool(failed))
