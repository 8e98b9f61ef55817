"""Every declared rule, under its strategies and from random layouts, against one device."""

import random
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest
import torch

import mstorch as ms
from mstorch._runtime.base import no_dispatch, tensors_in, with_tensors
from mstorch._runtime.dispatch import RULES, Sample, Strategy, dispatch, redistribute
from mstorch._runtime.state import current
from mstorch._sharding.arrange import strategies
from mstorch._sharding.signature import parse
from mstorch.ops import operations as P
from support import Fn, normal, on_ranks, random_layout

EXAMPLES = [example for rule in dict.fromkeys(RULES.values()) for example in rule.examples]
pytestmark = pytest.mark.filterwarnings("ignore:torch.* is deprecated", "ignore:.*non-contiguous")

WORLDS = 4, 6, 8
SAMPLED = {"even": 1, "uneven": 2, "empty": 2}  # strategies, without --all-strategies


def label(example):
    return example.func.__name__.strip("_")


def is_entry(example):
    """Whether it is one of the many that share the rule for batch dimensions."""
    return ".batched." in RULES[example.func].family


def generator(example, *more):
    """Seeded by the example alone, so that adding another changes no sample."""
    return random.Random(re.sub(r"0x\w+", "", f"{label(example)} {example.args} {more}"))


def draw(sample, sizes):
    """A random float64 tensor, or integers, as the sample says."""
    shape = [int(d) if d.isdigit() else sizes(d) for d in sample.dims.split()]
    kind, _, limit = sample.kind.partition(" ")
    if kind == "index":
        return torch.randint(int(limit) if limit.isdigit() else sizes(limit), shape)
    if kind in ("bool", "int"):
        values = torch.randint(-3, 4, shape)
        return values > 1 if kind == "bool" else values
    if kind == "complex":
        return torch.randn(shape, dtype=torch.complex128, requires_grad=True)
    if kind == "pivots":  # LAPACK's for no exchange of rows
        return torch.arange(1, shape[-1] + 1, dtype=torch.int32).expand(shape).clone()
    values = {
        "real": lambda: torch.randn(shape),
        "ties": lambda: torch.randint(-2, 3, shape),
        "unit": lambda: torch.rand(shape) * 0.8 + 0.1,
        "positive": lambda: torch.rand(shape) + 0.5,
        "weights": lambda: torch.rand(shape) + 0.5,
        "definite": lambda: (m := torch.randn(shape)) @ m.mT + torch.eye(shape[-1]),
        "fractions": lambda: torch.rand(shape),
        "rising": lambda: torch.randn(shape).sort().values,
        "signs": lambda: torch.randn(shape).sign(),
    }[kind]()
    return values.double().requires_grad_(kind not in ("weights", "fractions", "signs"))


def instantiate(example, world, shards, rng):
    choices = {"even": [world], "uneven": [world + 1, world + 3], "empty": [1, 2, 3]}
    choices = choices.get(shards, [world + 1])  # In blocks of 2, shards are full, short and empty.
    sizes = {}

    def fill(value):
        if isinstance(value, Sample):
            return draw(value, lambda letter: sizes.setdefault(letter, rng.choice(choices)))
        return type(value)(map(fill, value)) if isinstance(value, (list, tuple)) else value

    return fill(example.args), {name: fill(value) for name, value in example.kwargs.items()}


def outcome(run, call, layouts=()):
    """The global outputs, the gradients under a random cotangent, and which are sparse."""
    given = tensors_in(call)
    with no_dispatch():
        copies = [redistribute(current(), t.detach(), layout) for t, layout in zip(given, layouts)]
    copies = [
        c.detach().clone().requires_grad_(t.requires_grad) for c, t in zip(copies or given, given)
    ]
    call = with_tensors(call, copies)
    torch.manual_seed(1)
    outputs = tensors_in(run(*call))
    leaves = [t for t in tensors_in(call) if t.requires_grad]
    roots = [t for t in outputs if t.requires_grad]
    seeds = [torch.from_numpy(normal(*t.shape)).to(t.device, t.dtype) for t in roots]
    grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else []
    grads = [torch.zeros_like(t) if g is None else g for g, t in zip(grads, leaves)]
    values = [t.full_tensor() if isinstance(t, ms.Tensor) else t for t in (*outputs, *grads)]
    # Weight decay counts how often a sparse gradient lists each row.
    listed = [t._indices()[0].bincount(minlength=len(t)) for t in values if t.is_sparse]
    return [t.detach().to_dense() for t in values] + listed


def with_strategy(func, counts):
    strategies = defaultdict(lambda: Strategy("Op", counts))  # Each rank keeps one, like a net.
    return lambda args, kwargs: dispatch(func, args, kwargs, strategies[current().index])


def all_strategies(func, call, world):
    rule = RULES[func]
    if rule.shards_inputs_only:
        return list(strategies(parse("... -> ...", [tuple(call[0][0].shape)]), world))
    return list(strategies(rule.bind(*call), world))


def sample_of(options, count, rng):
    """The first strategy shards nothing, and so shows the least."""
    options = options[1:] or options
    return rng.sample(options, min(count, len(options)))


def check_example(example, world, everything):
    rng, func, cases = generator(example, world), example.func, []
    # A function of vectors has few strategies, and the elementwise rule has a hundred such.
    vector = all(isinstance(a, Sample) and a.dims == "a" for a in example.args)
    brief = vector and not everything and not RULES[func].local
    kinds = [rng.choice(["uneven", "empty"])] if brief else list(SAMPLED)
    for shards in ["mixed"] if is_entry(example) and not everything else kinds:
        call = instantiate(example, world, shards, rng)
        want = outcome(lambda args, kwargs: func(*args, **kwargs), call)
        options = all_strategies(func, call, world)
        for counts in options if everything else sample_of(options, SAMPLED.get(shards, 0), rng):
            cases.append((f"{shards} {counts}", with_strategy(func, counts), call, (), want))
        if shards == "mixed":
            counts = rng.choice([option for option in options if world in sum(option, ())])
            cases.append((f"{counts}", with_strategy(func, counts), call, (), want))
        for _ in range(4 if everything else shards in ("uneven", "empty")):
            layouts = [random_layout(rng, t.shape, world) for t in tensors_in(call)]
            cases.append((f"{shards} from {layouts}", partial(dispatch, func), call, layouts, want))

    def run():
        for name, variant, call, layouts, want in cases:
            for turn in ("first", "cached"):  # Nothing observes them, as in training.
                got, where = outcome(variant, call, layouts), f"{turn} call, {name}"
                torch.testing.assert_close(
                    got,
                    want,
                    rtol=1e-6,
                    atol=1e-9,
                    equal_nan=True,
                    msg=lambda m, w=where: f"{w}: {m}",
                )

    on_ranks(run, world)


@pytest.mark.parametrize("number", range(len(EXAMPLES)), ids=lambda n: f"{n}-{label(EXAMPLES[n])}")
def test_rule_matches_one_device(number, request):
    everything = request.config.getoption("--all-strategies")
    example = EXAMPLES[number]
    sampled = 4 if is_entry(example) else generator(example).choice(WORLDS)
    for world in WORLDS if everything else [sampled]:
        check_example(example, world, everything)


ON_META = [e for e in EXAMPLES if not is_entry(e) or generator(e).random() < 0.2]


def test_every_rule_has_an_example():
    covered = {example.func.__name__ for example in EXAMPLES}
    bare = [f for f, rule in RULES.items() if not rule.examples and f.__name__ not in covered]
    assert not bare


@pytest.mark.parametrize("example", ON_META, ids=label)
def test_rule_runs_on_meta_and_predicts_its_bytes(example):
    """A stray CPU tensor would fail here, as it would on a GPU."""
    rng = generator(example)
    call = instantiate(example, 4, "uneven", rng)
    (counts,) = sample_of(all_strategies(example.func, call, 4), 1, rng)
    run = with_strategy(example.func, counts)

    def step(_, *tensors):
        outputs = tensors_in(run(*with_tensors(call, tensors)))
        roots = [t for t in outputs if t.requires_grad]
        if roots:
            leaves = [t for t in tensors if t.requires_grad]
            torch.autograd.grad(roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True)
        return outputs

    def both():
        net = Fn(step, marker=P.ReLU().shard(((1,),)))
        planned = ms.explain(net, *tensors_in(call))
        with ms.record() as real:
            net(*tensors_in(call))
        assert planned.ops
        if label(example) in ("lookup", "pooled_lookup", "unique"):
            assert planned.bytes_per_rank >= real.bytes_per_rank
        else:
            assert planned.collectives == real.collectives

    on_ranks(both, 4)


@pytest.fixture(params=["result", "gradient"])
def broken_rule(request, monkeypatch):
    """MatMul forgets to sum either its result, or the gradient of a replicated input."""
    rule = RULES[torch.matmul]

    def arrange(call):
        layouts = rule.arrange(call)
        if request.param == "result":
            return replace(layouts, outputs=tuple(out.summed for out in layouts.outputs))
        return replace(layouts, gradients=layouts.inputs)

    monkeypatch.setitem(RULES, torch.matmul, replace(rule, arrange=arrange))
    return request.param


def test_broken_rule_fails_the_property_test(broken_rule):
    example = next(e for e in EXAMPLES if e.func is torch.matmul)
    with pytest.raises(AssertionError, match="not close"):
        check_example(example, 4, everything=True)


def test_broken_rule_fails_verify(broken_rule):
    def construct(self, x):
        return ms.ops.tanh(self.matmul(ms.ops.relu(x), self.w))

    net = Fn(construct, matmul=P.MatMul().shard(((2, 2), (2, 1))), w=normal(6, 4) / 3)
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", device_num=4)
    report = ms.verify(net, ms.Tensor(normal(8, 6)))
    assert not report.ok
    assert report.op == "MatMul"
    assert report.source == f"test_rules.py:{construct.__code__.co_firstlineno + 1}"
    assert f"first {broken_rule}" in str(report)
