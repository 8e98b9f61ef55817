"""The members of an optimizer that subclasses in real programs read and replace."""

import copy

import numpy as np
import pytest

import mstorch as ms
from mstorch import Parameter, ParameterTuple, Tensor, nn, ops
from support import Fn, close, normal, on_ranks

WEIGHT, GRADS = (normal(6, 4) / 100).astype(np.float16), (normal(3, 6, 4) / 1e4).astype(np.float16)


def zeros(weights, prefix):
    return ParameterTuple(Parameter(ops.zeros(w.shape), f"{prefix}.{w.name}") for w in weights)


class Replaces(nn.AdamWeightDecay):
    def __init__(self, weights):
        super().__init__(weights, 1e-3, 0.9, 0.95, 1e-8, 0.1)
        self.moments1, self.moments2 = zeros(weights, "adam_m"), zeros(weights, "adam_v")


class SkipsItsParent(nn.AdamWeightDecay):
    def __init__(self, weights):
        nn.Optimizer.__init__(self, 1e-3, weights, 0.1)
        self.beta1, self.beta2, self.eps = (Tensor([x]) for x in (0.9, 0.95, 1e-8))
        self.moments2, self.moments1 = zeros(weights, "adam_v"), zeros(weights, "adam_m")


@pytest.mark.parametrize("kind", [Replaces, SkipsItsParent])
@pytest.mark.parametrize("world", [1, 2])
def test_float32_state_for_float16_weights(kind, world):
    w, m, v = WEIGHT, 0, 0
    for g in GRADS.astype(np.float64):
        m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
        w = (w - 1e-3 * (m / (np.sqrt(v) + 1e-8) + 0.1 * w.astype(np.float64))).astype(np.float16)

    def run():
        net = Fn(lambda self, g: self.mul(self.w, g).sum(), w=WEIGHT)
        net.mul = ops.Mul().shard(((world, 1),) * 2)
        step = nn.TrainOneStepCell(net, optimizer := kind(net.trainable_params()))
        for g in GRADS:
            step(Tensor(g))
        saved = optimizer.parameters_dict()
        assert saved["adam_m.w"] is optimizer.moments1[0] and saved["adam_v.w"].dtype == ms.float32
        return net.w, saved["adam_m.w"] * 1e5

    close(on_ranks(run, world), [[w, m * 1e5]] * world, 2e-3, 1e-6)


def test_state_that_does_not_fit_is_refused():
    optimizer = nn.Adam([Parameter(WEIGHT, "w")])
    with pytest.raises(ValueError, match=r"subclasses\.py.*in moment1 a Parameter of the shape"):
        optimizer.moment1 = ParameterTuple([Parameter(WEIGHT[0], "m")])


@pytest.mark.parametrize("counts", [False, True])
def test_a_subclass_goes_through_its_rates_whether_or_not_it_counts_steps(counts):
    class Plain(nn.Optimizer):
        def construct(self, grads):
            rate = self.get_lr()
            if counts:
                self.assignadd(self.global_step, self.global_step_increase_tensor)
            for weight, grad, decay in zip(self._parameters, grads, self.weight_decay):
                ops.assign_sub(weight, rate * (grad + decay * weight))

    a, b, g = normal(3, 4)
    weights, rates = [Parameter(a, "a"), Parameter(b, "b")], [0.0, 0.1, 0.2]
    optimizer = Plain(
        rates, [{"params": weights[:1], "weight_decay": 0.5}, {"params": weights[1:]}]
    )
    for rate in rates:
        optimizer([Tensor(g)] * 2)
        a, b = a - rate * (g + 0.5 * a), b - rate * g
    close(weights, [a, b])
    close(optimizer.learning_rate(Tensor([2])), np.float32([0.2]))
    assert optimizer.optim_filter == (True, True) and optimizer.weight_decay == (0.5, 0.0)
    assert list(copy.deepcopy(optimizer).state_dict()) == ["global_step", "a", "b"]
