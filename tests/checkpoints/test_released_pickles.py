"""What `torch.save` wrote under a release names private classes, and must still open."""

import torch

import mstorch as ms
from mstorch.communication import get_rank
from programs.pickles import X, Y, module, spread, training_step
from support import SAMPLES, close, kinds, whole


def loaded():
    return torch.load(SAMPLES / "7c3444a" / f"pickles_{get_rank()}.pt", weights_only=False)


def test_a_training_step_goes_on_where_it_was():
    def resume():
        spread()
        saved = loaded()
        return whole([saved["loss"], *(saved["step"](ms.Tensor(X), ms.Tensor(Y)) for _ in "ab")])

    step = training_step(1)
    losses = [step(ms.Tensor(X), ms.Tensor(Y)) for _ in range(4)]
    for got in ms.simulate(resume, 2):
        close(got, losses[1:])


def test_a_parallelized_module_keeps_its_plan():
    def run():
        model = loaded()["module"]
        model(torch.from_numpy(X)).square().sum().backward()
        assert model[0].weight.to_local().shape == (3, 4)
        return whole([p.grad for p in model.parameters()])

    plain = module()
    plain(torch.from_numpy(X)).square().sum().backward()
    for got in ms.simulate(run, 2):
        close(got, [p.grad for p in plain.parameters()])


def test_plans_errors_and_untrained_cells_open():
    def run():
        saved = loaded()
        assert type(saved["error"]) is ms.StrategyError
        assert "MatMul" in str(saved["plan"]) and ("forward", "all_gather") in kinds(saved["plan"])
        net = saved["untrained"]
        close(net(ms.Tensor(X)), X @ net.weight.asnumpy().T + net.bias.asnumpy())

    ms.simulate(run, 2)
