"""A replay is never stale: whatever changes between calls takes effect."""

import copy
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstorch as ms
from capture.twice import rows, semi, twice
from mstorch.communication import get_rank
from pipelines import nets
from support import Fn, close, cut


@pytest.mark.parametrize("kind", ["listed", "param_groups", "scheduler"])
def test_rates_that_change_after_the_recording(kind):
    rates = [0.0] * 4 + [0.1, 0.01, 0.001]

    def run():
        ms.set_auto_parallel_context(**semi())
        if kind == "listed":
            net = Fn(lambda cell, x: (cut(cell.w, 2) * x).sum(), w=np.ones(2, np.float32))
            step = ms.capture(ms.nn.TrainOneStepCell(net, ms.nn.SGD([net.w], rates)))
            return [step(torch.ones(2)) for _ in rates] and net.w.asnumpy()
        w = ms.Parameter(np.ones(2, np.float32), "w")
        optimizer = torch.optim.SGD([w], 1.0)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, [*rates, 0].__getitem__)

        @ms.capture
        def step():
            cut(w, 2).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return kind == "scheduler" and schedule.step()

        for rate in rates:
            if kind == "param_groups":
                optimizer.param_groups[0]["lr"] = rate
            step()
        return w.asnumpy()

    for got in ms.simulate(run, 2):
        close(got, np.full(2, 0.889))


def model_and_step(capture, **options):
    model = ms.parallelize(nets.Net(depth=1, **options), nets.PLAN)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    @capture
    def step(x, y):
        optimizer.zero_grad()
        (loss := model(x, y)).backward()
        optimizer.step()
        return loss

    return model, optimizer, step


def load(model, optimizer):
    model.load_state_dict({k: v * 0.5 for k, v in ms.full_state_dict(model).items()})
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def set_data(model, _):
    model.first.weight.data = model.first.weight.data * 2


def replace_layer(model, optimizer):
    model.last = nn.Linear(6, 3).to(model.first.weight.device)
    optimizer.add_param_group({"params": list(model.last.parameters())})


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "load": load,
    "data": set_data,
    "freeze": lambda model, _: model.blocks[0].up.requires_grad_(False),
    "attribute": lambda model, _: setattr(model.blocks[0].drop, "p", 0.6),
    "layer": replace_layer,
    "decay": lambda _, optimizer: optimizer.param_groups[0].update(weight_decay=0.5),
    "seed": lambda *_: torch.manual_seed(5),
}
STILL_REPLAYED = "decay", "seed"


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_takes_effect(name):
    def program(capture):
        model, optimizer, step = model_and_step(capture, dropout=0.3)
        losses = [step(*nets.batch(seed=i)) for i in range(4)]
        CHANGES[name](model, optimizer)
        losses += [step(*nets.batch(seed=i)) for i in range(4)]
        return [losses, list(model.parameters())]

    twice(program, runs=3 if name in STILL_REPLAYED else 6 if name == "layer" else 5)


def test_modes_and_shapes_each_keep_their_tape():
    def program(capture):
        model = capture(ms.parallelize(nets.Net(depth=1, dropout=0.5, norm=True), nets.PLAN))
        found = []
        for i in range(4):
            for count, trains in ((8, True), (8, False), (6, True)):
                with torch.no_grad():
                    found.append(model.train(trains)(*nets.batch(count, i)))
            with torch.inference_mode(), torch.autocast(found[0].device.type, torch.bfloat16):
                found.append(model.eval()(*nets.batch(8, i)))
        return [found, list(model.buffers())]

    twice(program, runs=11)


def test_types_layouts_and_the_context():
    def program(capture):
        net = Fn(lambda cell, x: x.to(cell.w.dtype).cumsum(0) * cell.w, w=rows(4).numpy())
        net, found = capture(net), []

        def calls(prepare):
            found.extend(net(prepare(rows(4, 4, seed=len(found)))) for _ in range(4))

        with torch.no_grad():
            calls(lambda x: cut(x, 2, 1))
            calls(lambda x: cut(x, 1, 2))
            calls(torch.Tensor.half)
            net.to(torch.float64)
            calls(torch.Tensor.half)
            ms.set_auto_parallel_context(full_batch=False)
            calls(lambda x: (x + get_rank()).half())
        assert found[-5].dtype == torch.float64 and found[-1].shape == (8, 4)
        return found

    twice(program, runs=5 * 3, **semi())


def test_a_wrapper_with_its_own_options():
    def program(capture):
        net = ms.nn.Dense(4, 6).set_train()
        net.matmul.shard(((2, 1), (1, 1)))
        parallel, found = capture(ms.AutoParallel(net)), []
        with torch.no_grad():
            for is_whole in (True, False):
                parallel.full_batch = is_whole
                found += [parallel(rows(4, 4, seed=i)) for i in range(5)]
        assert found[0].shape == (4, 6) and found[-1].shape == (8, 6)
        return found

    twice(program, runs=5)


SCALE = 1.0


class Scaled:
    factor = 1.0


def test_variables_of_every_kind(monkeypatch):
    def program(capture):
        options, table, array = types.SimpleNamespace(shift=0.0), {"power": 1}, np.ones(3, "f4")
        offset, found = torch.zeros(3), []

        @capture
        def step(x, times):
            y = x * SCALE * Scaled.factor + options.shift + offset + torch.tensor(array)
            return y ** table["power"] * times

        def calls(times=1):
            found.extend(step(rows(3, seed=len(found)), times) for _ in range(4))

        calls()
        for change in (
            lambda: monkeypatch.setitem(globals(), "SCALE", 2.0),
            lambda: monkeypatch.setattr(Scaled, "factor", 3.0),
            lambda: setattr(options, "shift", 0.5),
            lambda: table.update(power=2),
            lambda: array.fill(4),
        ):
            change()
            calls()
        offset = rows(3)
        calls()
        offset.mul_(2)
        calls()
        calls(2.5)
        monkeypatch.undo()
        return found

    twice(program, 1, runs=3 + 6 * 2 + 3)


def test_what_a_step_never_reads_may_change():
    def program(capture):
        model, _, step = model_and_step(capture)
        model.history = []
        for i in range(6):
            model.steps_so_far = i
            model.history.append(step(*nets.batch(seed=i)))
        return model.history

    twice(program)


def test_a_step_that_sets_the_mode_sets_it_in_a_replay():
    def program(capture):
        model, found = nets.Net(depth=1, dropout=0.5), []
        step = capture(lambda x, y: model.train()(x, y).detach())
        for i in range(6):
            model.eval()
            found += step(*nets.batch(seed=i)), model.blocks[0].training
        return found

    twice(program, 1)


def test_a_flag_that_the_step_reads_and_then_clears():
    def program(capture):
        state = types.SimpleNamespace(is_fresh=True)

        @capture
        def step(x):
            y, state.is_fresh = x * (2 if state.is_fresh else 3), False
            return y

        found = []
        for i in range(6):
            state.is_fresh = state.is_fresh or i < 4
            found.append(step(rows(2, seed=i)))
        return found

    twice(program, 1, runs=5)


def test_a_new_strategy_is_followed():
    def program(capture):
        net = Fn(lambda cell, x: cell.mul(x, cell.w), w=rows(4, 4).numpy(), mul=ms.ops.MatMul())
        net.mul.shard(((2, 1), (1, 1)))
        net, found = capture(net), []
        with torch.no_grad():
            for i in range(8):
                if i == 4:
                    net.mul.shard(((1, 1), (1, 2)))
                found += [net(rows(4, 4, seed=i)).to_local()]
        return found

    twice(program, runs=6, **semi())


@pytest.mark.parametrize("transport", ["threads", "gloo"])
def test_only_one_rank_has_a_shorter_batch(transport):
    def program(capture):
        net = Fn(lambda cell, x: (x @ cell.w).square().mean(), w=rows(3, 2).numpy())
        step = capture(ms.nn.TrainOneStepCell(net, ms.nn.SGD([net.w])))
        lengths = [4, 4, 4, 4, 4 - get_rank(), 4]
        return [[step(rows(n, 3, seed=i + get_rank())) for i, n in enumerate(lengths)], net.w]

    twice(program, runs=4, transport=transport, parallel_mode="semi_auto_parallel")


def test_one_rank_replays_while_another_does_not():
    def program(capture):
        model, _, step = model_and_step(capture, dropout=0.3)
        losses = [step(*nets.batch(seed=i)) for i in range(4)]
        if get_rank():
            model.blocks[0].drop.inplace = 0
        return [losses + [step(*nets.batch(seed=i)) for i in range(3)], list(model.parameters())]

    twice(program, runs=[3, 5])


def test_a_branch_on_a_mask_is_checked_in_each_call():
    def masked(cell, x, mask):
        y = F.dropout(x @ cell.w, 0.5)
        return (y if mask.all() else y * mask + 1).sum()

    def program(capture):
        net = Fn(masked, w=rows(3, 2).numpy())
        step = capture(ms.nn.TrainOneStepCell(net, ms.nn.SGD([net.w])))
        masks = [torch.arange(4)[:, None] < n for n in (4, 4, 4, 4, 3, 2, 1, 4, 3)]
        return [[step(rows(4, 3, seed=i), mask) for i, mask in enumerate(masks)], net.w]

    twice(program, runs=6, **semi())


@pytest.mark.parametrize("kind", [torch.tensor, ms.Tensor])
def test_sizes_that_torch_reads_from_a_tensor(kind):
    def program(capture):
        step = capture(lambda x, ends: [part.sum() for part in torch.tensor_split(x, ends)])
        ends = [kind([1 + i // 4, 4]).cpu() for i in range(5)]
        return [step(kind(rows(6, seed=i).numpy()), at) for i, at in enumerate(ends)]

    twice(program, 1, runs=4)


def test_arguments_that_share_memory_with_each_other_and_the_step():
    def program(capture):
        data = rows(10, 4)
        step = capture(lambda x, y: x.add_(1) @ y.T + data[0].sum())
        return [[step(data[i : i + 2], data[7 - i : 9 - i]) for i in range(7)], data]

    twice(program, 1)


def test_results_and_gradients_own_their_memory_and_versions_move():
    def program(capture):
        model, _, step = model_and_step(capture)
        total, kept = torch.zeros(()), []
        count = capture(lambda x: total.add_(x.sum()))
        for i in range(6):
            saved = torch.ones((), requires_grad=True) * total
            kept += [step(*nets.batch(seed=i)), model.first.weight.grad, count(rows(3, seed=i))]
            with pytest.raises(RuntimeError, match="inplace"):
                saved.backward()
        assert kept[-1] is total
        return kept

    twice(program, runs=6)


def test_a_copy_of_a_captured_model_has_its_own_tapes():
    model, x = ms.capture(nn.Linear(3, 2)), rows(4, 3)
    cell = ms.capture(ms.nn.Dense(3, 2))
    with torch.no_grad():
        for net in (model, cell):
            before = [net(x) for _ in range(4)][-1]
            for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
                twin.weight.mul_(2)
                close([twin(x) for _ in range(4)][-1], F.linear(x, twin.weight, twin.bias))
            close(net(x), before)


def test_an_object_whose_class_has_no_module_name():
    class Proxy:  # So are wrapt's proxies, and the functions of many compiled packages.
        __module__ = property(lambda _: "elsewhere")
        factor = 2.0

    def program(capture):
        proxy = Proxy()
        step = capture(lambda x: (cut(x, 2) * proxy.factor).sum())
        before = [step(rows(4, seed=i)) for i in range(4)]
        proxy.factor = 3.0
        return before, step(rows(4))

    twice(program, runs=4, **semi())
