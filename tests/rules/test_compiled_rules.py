"""Under torch.compile, a rule is either traced or left eager. Its graph must serve other values."""

from functools import partial

import pytest
import torch

import mstorch as ms
from mstorch._runtime.base import map_tensors, tensors_in
from mstorch._runtime.dispatch import RULES, dispatch
from pytorch.test_compiled import graphs  # noqa: F401
from rules.test_rules import EXAMPLES, generator, instantiate, label, outcome
from support import on_ranks, random_layout

pytestmark = pytest.mark.filterwarnings(
    "ignore:Under torch.compile", "ignore:torch.* is deprecated", "ignore:.*non-contiguous"
)

WORLD, SAMPLED = 4, 10


class Calling(torch.nn.Module):
    def forward(self, func, args, kwargs):
        """The copies make the operator's tensors a graph's own."""
        args, kwargs = map_tensors(torch.clone, (args, kwargs))
        return [t if t.is_sparse else t.clone() for t in tensors_in(dispatch(func, args, kwargs))]


@pytest.mark.usefixtures("graphs")
def test_a_compiled_rule_matches_one_device(example):
    calls = [instantiate(example, WORLD, "mixed", generator(example)) for _ in range(2)]
    wanted = [outcome(partial(Calling(), example.func), call) for call in calls]
    rng = generator(example, "layouts")
    layouts = [random_layout(rng, tensor.shape, WORLD) for tensor in tensors_in(calls[0])]

    def run():
        net = torch.compile(ms.parallelize(Calling(), {}, tp_size=WORLD), backend="eager")
        for call, want in zip(calls, wanted):
            got = outcome(partial(net, example.func), call, layouts)
            torch.testing.assert_close(got, want, rtol=1e-6, atol=1e-9, equal_nan=True)

    on_ranks(run, WORLD)


def pytest_generate_tests(metafunc):
    chosen = EXAMPLES
    if not metafunc.config.getoption("--all-strategies"):
        with_code = [example for example in EXAMPLES if RULES[example.func].local]
        chosen = sorted(with_code, key=lambda example: generator(example).random())[:SAMPLED]
    metafunc.parametrize("example", chosen, ids=label)
