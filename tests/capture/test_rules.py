"""The rules' examples on new values in each call: a replay equals the eager call, or is refused."""

import warnings

import pytest
import torch

import mstorch as ms
from mstorch._runtime.base import no_dispatch, tensors_in, with_tensors
from mstorch._runtime.dispatch import dispatch, redistribute
from mstorch._runtime.state import current
from rules.test_rules import EXAMPLES, generator, instantiate, label
from support import on_ranks, random_layout

SAMPLED = 16  # one example in so many, without --all-strategies


def differentiated(func, form):
    def call(*tensors):
        pairs = zip(tensors, tensors_in(form))
        inputs = [t.detach().clone().requires_grad_(like.requires_grad) for t, like in pairs]
        outputs = tensors_in(dispatch(func, *with_tensors(form, inputs)))
        roots, leaves = ([t for t in side if t.requires_grad] for side in (outputs, inputs))
        seeds = [root.detach() * 0.5 + 1 for root in roots]
        grads = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else []
        return [t.detach().clone() for t in (*outputs, *tensors_in(grads))]

    return ms.jit(call)


@pytest.mark.filterwarnings("ignore:torch.* is deprecated", "ignore:.*non-contiguous")
@pytest.mark.parametrize("part", range(2))
def test_a_replay_of_an_operator_and_its_backward(part, request):
    stride = 2 if request.config.getoption("--all-strategies") else 2 * SAMPLED
    replayed = 0
    for example in EXAMPLES[part::stride]:
        calls = [instantiate(example, 2, "uneven", generator(example)) for _ in range(5)]
        rng = generator(example, "layouts")
        layouts = [random_layout(rng, t.shape, 2) for t in tensors_in(calls[0])]

        def run(example=example, calls=calls, layouts=layouts):
            eager = differentiated(example.func, calls[0])
            captured, found = ms.capture(eager), []
            for i, call in enumerate(calls):
                with no_dispatch():
                    pairs = zip(tensors_in(call), layouts)
                    tensors = [redistribute(current(), t.detach(), at) for t, at in pairs]
                tensors = [tensor.clone() for tensor in tensors]
                for step in (eager, captured):
                    torch.manual_seed(i)
                    found.append([t.full_tensor().to_dense() for t in step(*tensors)])
                torch.testing.assert_close(*found[-2:], equal_nan=True, msg=label(example))
            return not captured._captured.refusals

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is not captured")
            replayed += all(on_ranks(run, 2))
    assert replayed >= 0.7 * len(EXAMPLES[part::stride])
