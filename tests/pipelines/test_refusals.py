"""What a pipeline cannot do is an error on every stage, with the user's line."""

import copy
import re

import pytest
import torch
from torch import nn

import mstorch as ms
from pipelines.nets import Block, Net, batch
from support import close, whole

LINE = r"test_refusals.py:\d+"


@pytest.mark.parametrize(
    "options, text",
    [
        ({"pp_size": 3}, "divides the 4 ranks.*pp_size=2"),
        ({"pp_size": 2, "tp_size": 4}, "2 ranks of a stage"),
        ({"micro_batches": 0}, "positive number of micro_batches"),
        ({"pp_size": 2, "schedule": "1F1B"}, "one of .*'zero_bubble'.* not '1F1B'"),
        ({"pp_size": 2, "loss_reduction": "none"}, "loss_reduction"),
        ({"pp_size": 2, "stages": 2}, "The number of stages is pp_size"),
        ({"pp_size": 2, "stages": {"block.0": 1}}, "names no submodule.*'blocks.0'"),
        ({"pp_size": 2, "stages": {"blocks.*": 2}}, "stages are 0 to 1"),
        ({"pp_size": 2, "local_batches": True}, "takes no pp_size"),
        ({"pp_size": 4}, "finds 3 submodules"),
    ],
)
def test_bad_keywords(options, text):
    ms.set_auto_parallel_context(device_num=4)
    with pytest.raises((ms.ParallelError, ValueError, TypeError), match=f"{LINE}.*{text}"):
        ms.parallelize(Net(depth=1), {}, **options)


def sizes(model, **options):
    def run():
        net = ms.parallelize(copy.deepcopy(model), {}, pp_size=2, **options)
        return {name for name, p in net.named_parameters() if p.to_local().numel()}

    return [sorted({name.rsplit(".", 2)[0] for name in names}) for names in ms.simulate(run, 2)]


def test_blocks_are_balanced_or_named():
    assert sizes(Net()) == [["blocks.0", "blocks.1", "first"], ["blocks.2", "blocks.3", "last"]]
    assert sizes(Net(), schedule="interleaved")[1] == ["blocks.1", "blocks.3", "last"]
    assert sizes(Net(), stages={"blocks": 1, "blocks.0": 0})[0] == ["blocks.0", "first"]
    uneven = nn.Sequential(
        nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 4), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    assert sizes(uneven) == [["0"], ["2", "3", "4"]]


def errors(model, call=lambda net: net(*batch()).backward(), **options):
    def run():
        net = ms.parallelize(
            copy.deepcopy(model), {}, **{"pp_size": 2, "micro_batches": 2, **options}
        )
        with pytest.raises(Exception) as caught:
            call(net)
        return str(caught.value)

    return ms.simulate(run, 2)


OUTSIDE = torch.ones(3, requires_grad=True)


def writes_to_a_view(net, x, y):
    total = torch.zeros(2, len(x), 3)
    total[0].add_(net.through(x))
    return total.sum()


def writes_to_a_copy(net, x, y):
    h = net.blocks[0](net.first(x))
    view = h[:, :3]
    h += net.blocks[3](h)
    return view.sum()


@pytest.mark.parametrize(
    "fn, text",
    [
        (lambda net, x, y: (net.through(x) * OUTSIDE).sum(), "needs a gradient, but is on no"),
        (lambda net, x, y: torch.autograd.grad(net.through(x).sum(), net.last.bias), "spans"),
        (lambda net, x, y: net.through(x).sum(0), r"cannot join.*shapes \[\(3,\)\]"),
        (lambda net, x, y: net.through(x).sum().item(), "different Python values"),
        (lambda net, x, y: net.through(x).to_sparse(), "sparse tensor"),
        (writes_to_a_view, "into a view"),
        (writes_to_a_copy, "shares its memory"),
    ],
)
def test_what_cannot_cross_between_stages(fn, text):
    for message in errors(Net(fn)):
        assert re.search(f"(test_refusals|nets).py:\\d+.*{text}", message)


def test_a_failure_names_its_stage_and_the_next_call_works():
    model = Net()

    def run():
        net, (x, y) = ms.parallelize(copy.deepcopy(model), {}, pp_size=2, micro_batches=2), batch()
        with pytest.raises(RuntimeError) as caught:
            net(x, y[:, :2])
        net(x, y).backward()
        return str(caught.value), whole(net.first.weight.grad)

    (first, got), (second, _) = ms.simulate(run, 2)
    assert first.startswith("Pipeline stage 1 has failed at nets.py:") and second in first
    model(*batch()).backward()
    close(got, model.first.weight.grad)


def test_a_tensor_that_is_kept_has_its_value_but_no_gradient():
    model = Net()

    def call(net):
        kept = []
        net.blocks[2].register_forward_hook(lambda module, args, out: kept.append(out))
        x, y = batch()
        loss = net(x, y)
        close(kept[1], model.blocks[2](model.blocks[1](model.blocks[0](model.first(x[4:])))))
        (loss + kept[1].sum()).backward()

    assert all("was kept from a call" in message for message in errors(model, call))


def test_a_second_order_gradient():
    def call(net):
        torch.autograd.grad(net(*batch()), net.first.weight, create_graph=True)

    assert all("create_graph=True" in message for message in errors(Net(), call))


def test_statistics_cannot_be_shared_between_stages():
    model = Net(norm=True)
    model.blocks[3].norm = model.blocks[0].norm
    assert all("several pipeline stages use" in message for message in errors(model))


def test_a_call_that_has_changed_buffers_cannot_run_again():
    model = Net(lambda net, x, y: {"loss": (out := net.through(x)).mean(), "out": out}, norm=True)
    for message in errors(model, lambda net: net(*batch())["out"].sum().backward()):
        assert "use the schedule 'gpipe'" in message


class Peeking(Block):
    def forward(self, x):
        return super().forward(x) + (self.others[0].up.bias[:6] if hasattr(self, "others") else 0)


def test_a_module_that_reaches_into_another_stage():
    model = Net(block=Peeking)
    model.blocks[3].others = [model.blocks[0]]
    assert all("its pipeline stage does not have" in message for message in errors(model))


class Fickle(Block):
    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        return super().forward(x), self.calls > 3


def test_a_result_that_changes_once_it_is_trusted():
    def run():
        net = Net(lambda net, x, y: net.blocks[3](net.first(x))[0].mean(), block=Fickle)
        ms.parallelize(net, {}, pp_size=2, micro_batches=4)(*batch())

    with pytest.raises(ms.ParallelError, match=f"{LINE} returns other shapes or Python values"):
        ms.simulate(run, 2)


def test_a_default_that_would_change_the_result_is_one_micro_batch():
    model = Net(norm=True)

    def run():
        return whole(ms.parallelize(copy.deepcopy(model), {}, pp_size=2)(*batch()))

    with pytest.warns(UserWarning, match="would change the model's batch statistics"):
        close(ms.simulate(run, 2), [model(*batch())] * 2)


def test_a_model_without_a_loss_is_told_of_its_schedule():
    def run():
        ms.parallelize(Net(lambda net, x: net.through(x)), {}, pp_size=2)(batch()[0])

    with pytest.warns(UserWarning, match=f"{LINE} follows the schedule 'gpipe', and not '1f1b'"):
        ms.simulate(run, 2)


def test_a_value_that_every_micro_batch_waits_for_is_named():
    def run():
        net = Net(lambda net, x, y: (out := net.through(x)).mean() / out.max().item())
        ms.parallelize(net, {}, pp_size=2)(*batch())

    with pytest.warns(UserWarning, match=f"only one stage at work .* wait at {LINE}"):
        ms.simulate(run, 2)
