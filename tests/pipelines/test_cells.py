"""MindSpore's stages, in both generations of its API, against GradAccumulation on one device."""

import pytest

import mstorch as ms
from mstorch import Tensor, nn, ops
from mstorch._importers import IMPORTS_MINDSPORE
from mstorch.parallel import AutoParallel
from mstorch.parallel.nn import GradAccumulation, Pipeline, PipelineGradReducer
from support import close, normal, on_ranks, whole

X, Y = normal(16, 8), normal(16, 8, seed=1)


class Layer(nn.Cell):
    def __init__(self, strategy=None, weight=None):
        super().__init__()
        fresh = ms.common.initializer.initializer(ms.common.initializer.Normal(0.4), (8, 8))
        self.weight = ms.Parameter(fresh, "weight") if weight is None else weight
        self.matmul, self.drop = ops.MatMul().shard(strategy), nn.Dropout(p=0.2)
        self.norm = nn.BatchNorm1d(8)

    def construct(self, x):
        return self.drop(ops.tanh(self.norm(self.matmul(x, self.weight)))) + x


class Tower(nn.Cell):
    """Its first and last layers share a weight, and it has a parameter outside the layers."""

    def __init__(self, stages, size=1):
        super().__init__()
        strategies = [((size, 1), (1, 1)), ((1, 1), (1, size)), ((1, size), (size, 1))]
        self.layers = nn.CellList([Layer(strategy) for strategy in strategies])
        self.layers.append(Layer(strategies[1], self.layers[0].weight))
        self.gain = ms.Parameter(normal(8), "gain")
        for layer, stage in zip(self.layers, stages):
            layer.pipeline_stage = stage

    def construct(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * self.gain


def made(stages=(0, 0, 1, 1), size=1):
    ms.set_seed(3)
    net = nn.WithLossCell(Tower(stages, size), nn.MSELoss()).set_train()
    return net, nn.Momentum(net.trainable_params(), 0.02, 0.9)


def compared(train, world, stages=2, **options):
    """`train(wrapper, size)` with a Pipeline, against itself with GradAccumulation."""
    (want,) = on_ranks(lambda: train(GradAccumulation, 1), 1)
    for got in on_ranks(
        lambda: train(Pipeline, world // stages), world, pipeline_stages=stages, **options
    ):
        close(got, want, 1e-3, 1e-4)


@pytest.mark.parametrize(
    "marks, world, options",
    [
        ((0, 0, 1, 1), 4, {}),
        ((0, 1, 0, 1), 4, {"pipeline_config": {"pipeline_interleave": True}}),
        ((0, 1, 2, 2), 3, {"pipeline_config": {"pipeline_scheduler": "gpipe"}}),
        (
            (0, 0, 1, 1),
            4,
            {
                "enable_parallel_optimizer": True,
                "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
            },
        ),
    ],
)
def test_a_training_step(marks, world, options):
    def train(wrapper, size):
        net, optimizer = made(marks, size)
        net.backbone_network.layers[2].recompute()
        step = nn.TrainOneStepCell(wrapper(net, 4), optimizer)
        return [step(Tensor(X + i), Tensor(Y)) for i in range(3)], list(step.get_parameters())

    compared(train, world, max(marks) + 1, **options)


def test_a_rank_draws_only_the_parameters_of_its_stage(monkeypatch):
    drawn, draw = [], ms._runtime.tensor.DeferredInit.draw

    def counted(self, tensor, box, device):
        out = draw(self, tensor, box, device)
        if "layers.1.weight" in (tensor.name or "") and out.numel():
            drawn.append((ms.communication.get_rank(), tensor.name))
        return out

    monkeypatch.setattr(ms._runtime.tensor.DeferredInit, "draw", counted)

    def run():
        net, optimizer = made()
        nn.TrainOneStepCell(Pipeline(net, 2), optimizer)(Tensor(X), Tensor(Y))
        weights = [layer.weight for layer in net.backbone_network.layers]
        return [w.untyped_storage().nbytes() for w in (*weights, *optimizer.moments[1:2])]

    assert on_ranks(run, 2, pipeline_stages=2) == [[256, 256, 0, 256, 256], [0, 0, 256, 0, 0]]
    assert len(drawn) == len(set(drawn)) > 0


def test_the_functional_style_with_auto_parallel():
    def train(is_staged):
        net, optimizer = made(())
        config = {f"_backbone.layers.{i}": i // 2 for i in range(4)}
        piped = Pipeline(net, 4, stage_config=config)
        gradient = ms.value_and_grad(lambda x, y: piped(x, y) * 8, None, optimizer.parameters)
        reducer = PipelineGradReducer(optimizer.parameters, 8.0)

        @ms.jit
        def step(x, y):
            loss, grads = gradient(x, y)
            optimizer(reducer(grads))
            return loss

        wrapped = AutoParallel(step)
        wrapped.pipeline(stages=1 + is_staged)
        rows = slice(*[(0, 16), (0, 8), (8, 16)][is_staged * (1 + ms.communication.get_rank() % 2)])
        losses = [wrapped(Tensor(X[rows] + i), Tensor(Y[rows])) for i in range(2)]
        return whole([losses, net.trainable_params(), wrapped.get_pipeline_stages() - is_staged])

    (want,) = ms.simulate(lambda: train(False), 1)
    for got in ms.simulate(lambda: train(True), 4):
        close(got, want, 1e-3, 1e-4)


@pytest.mark.parametrize("scaled", [False, True])
def test_model_trains_and_divides_as_for_accumulation(scaled):
    def train(wrapper, size):
        net, optimizer = made(size=size)
        rows = [(X + i, Y) for i in range(3)]
        data = ms.dataset.GeneratorDataset(rows, ["x", "y"], shuffle=False)
        manager = ms.DynamicLossScaleManager(2**10) if scaled else None
        ms.Model(wrapper(net, 4), optimizer=optimizer, loss_scale_manager=manager).train(1, data)
        return net.trainable_params()

    compared(train, 4)


def test_an_overflow_on_one_stage_skips_the_step_on_all():
    def train(wrapper, size):
        net, optimizer = made(size=size)
        net.backbone_network.layers[1].norm.gamma.register_hook(lambda grad: grad * 1e38 * 1e9)
        update = nn.DynamicLossScaleUpdateCell(8.0, 2, 100)
        step = nn.TrainOneStepWithLossScaleCell(wrapper(net, 2), optimizer, update)
        overflow = step(Tensor(X), Tensor(Y))[1]
        assert overflow and step.scale_sense.item() == 4
        return net.trainable_params()

    compared(train, 2)


@pytest.mark.parametrize("broadcast", [False, True])
def test_inference_needs_no_pipeline_cell(broadcast):
    rows = normal(2100, 8)

    def infer(wrapper, size):
        net = made(size=size)[0].backbone_network.set_train(False)
        ms.parallel.sync_pipeline_shared_parameters(net)
        first = ms.Model(net).predict(Tensor(rows))
        net.layers[0].weight.set_data(Tensor(normal(8, 8)))
        hidden = net.layers[2](Tensor(rows))
        if wrapper is Pipeline:
            assert bool(hidden.to_local().numel()) == (broadcast or ms.communication.get_rank() > 1)
        return first, net(Tensor(rows)), hidden

    compared(infer, 4, pipeline_result_broadcast=broadcast)


def test_gradients_without_a_pipeline_cell_and_for_inputs():
    def train(wrapper, size):
        net, optimizer = made(size=size)
        nets = net, wrapper(net, 2)
        return [ms.value_and_grad(n, 0, optimizer.parameters)(Tensor(X), Tensor(Y)) for n in nets]

    compared(train, 4)


def test_a_loss_with_a_bprop_and_writes_between_the_stages(monkeypatch):
    monkeypatch.setitem(globals(), IMPORTS_MINDSPORE, True)

    class Loss(nn.Cell):
        def construct(self, out, y):
            return (out * y).sum()

        def bprop(self, out, y, loss, dout):
            return dout * y * 3, None

    class Edited(nn.Cell):
        def __init__(self, tower):
            super().__init__()
            self.tower, self.loss = tower, Loss()
            self.calls = ms.Parameter(Tensor(0), "calls", requires_grad=False)

        def construct(self, x, y):
            out = ops.tanh(self.tower(x))
            out[0] = 1.0
            ops.assign_add(self.calls, 1)
            return self.loss(out, y) + float(out.asnumpy().max())

    def train(wrapper, size):
        net = Edited(made(size=size)[0].backbone_network).set_train()
        grad = ms.value_and_grad(wrapper(net, 2), None, net.trainable_params())
        return grad(Tensor(X), Tensor(Y)), net.calls

    compared(train, 4)


def test_a_search_and_a_strategy_file_plan_for_one_stage(tmp_path):
    def train(wrapper, size, **files):
        ms.set_seed(3)
        net = nn.SequentialCell([nn.Dense(8, 64), nn.ReLU(), nn.Dense(64, 8)])
        net[0].pipeline_stage, net[2].pipeline_stage = 0, 1
        if wrapper is Pipeline:
            ms.parallel.set_algo_parameters(fully_use_devices=True)
            ms.set_auto_parallel_context(strategy_ckpt_config=files)
        optimizer = nn.SGD(net.trainable_params(), 0.1)
        step = nn.TrainOneStepCell(wrapper(nn.WithLossCell(net, nn.MSELoss()), 2), optimizer)
        losses = [step(Tensor(X), Tensor(Y)) for _ in range(2)]
        return losses, net.trainable_params(), [str(p.sharding) for p in net.trainable_params()]

    path, options = str(tmp_path / "strategy.ckpt"), {"pipeline_stages": 2, "full_batch": True}
    (want,) = on_ranks(lambda: train(GradAccumulation, 1), 1)
    searched = on_ranks(lambda: train(Pipeline, 2, save_file=path), 4, "auto_parallel", **options)
    loaded = on_ranks(lambda: train(Pipeline, 2, load_file=path), 4, **options)
    for got in (*searched, *loaded):
        close(got[:2], want[:2])
        assert got[2] == searched[0][2]


@pytest.mark.parametrize("per_rank", [False, True])
def test_mindspores_checkpoint_files_hold_all_stages(per_rank, tmp_path):
    def save():
        net, optimizer = made(size=2)
        nn.TrainOneStepCell(Pipeline(net, 2), optimizer)(Tensor(X), Tensor(Y))
        index = ms.communication.get_rank()
        (folder := tmp_path / f"rank_{index}").mkdir()
        ms.save_checkpoint(net, str(folder / "net.ckpt"), integrated_save=not per_rank)
        return list(net.get_parameters())

    want = on_ranks(save, 4, pipeline_stages=2)[0]
    path = tmp_path / "rank_0" / "net.ckpt"
    if per_rank:
        ms.transform_checkpoints(str(tmp_path), str(tmp_path / "one"), "net")
        path = next((tmp_path / "one").rglob("*.ckpt"))
    net, _ = made()
    assert not any(ms.load_param_into_net(net, ms.load_checkpoint(str(path))))
    close(list(net.get_parameters()), want, 0, 0)


def test_compile_and_verify_for_a_cluster():
    options = {"parallel_mode": "semi_auto_parallel", "pipeline_stages": 2}
    ms.set_auto_parallel_context(device_num=8, global_rank=5, **options)
    net, optimizer = made(size=4)
    step = nn.TrainOneStepCell(Pipeline(net, 2), optimizer)
    everything = list(step.get_parameters())
    assert ms.verify(step, Tensor(X), Tensor(Y))
    step.compile(Tensor(X), Tensor(Y))
    names = [parameter.name for _, parameter in step.parameters_and_names()]
    assert "layers.2.weight" in names and "layers.1.weight" not in names
    assert len(list(step.get_parameters())) == len(everything)
    assert step.parameter_layout_dict["layers.2.weight"][2] == [2, 8]


def test_a_parameter_can_name_its_stage():
    class Two(nn.Cell):
        def __init__(self):
            super().__init__()
            self.a, self.b = (ms.Parameter(normal(8, 8, seed=i), f"w{i}") for i in range(2))
            self.a.add_pipeline_stage(0)
            self.b.add_pipeline_stage(1)

        def construct(self, x):
            return ops.matmul(ops.matmul(x, self.a), self.b).mean()

    def run():
        net = Two()
        return Pipeline(net, 2)(Tensor(X)), net.a.to_local().numel(), net.b.to_local().numel()

    want = (X @ normal(8, 8) @ normal(8, 8, seed=1)).mean() * 2
    close(on_ranks(run, 2, pipeline_stages=2), [[want, 64, 0], [want, 0, 64]])


def test_bad_stages_are_refused():
    with pytest.raises(KeyError, match=r"test_cells.py:\d+ finds no cell 'layer.1'.*'layers.1'"):
        Pipeline(Tower(()), 2, {"layer.1": 1})
    with pytest.raises(TypeError, match="must be an int"):
        Tower([0.5])
    with pytest.raises(ValueError, match="count from 0"):
        Tower([-1])
    for marks, world, text in [
        ((0, 2), 2, "a Layer is on stage 2"),
        ((0, 1), 3, "multiple N of 2"),
    ]:
        with pytest.raises(ms.ParallelError, match=text):
            on_ranks(lambda m=marks: Pipeline(Tower(m), 2)(Tensor(X)), world, pipeline_stages=2)
    with pytest.raises(ms.ParallelError, match="no stages in data_parallel mode"):
        on_ranks(lambda: Pipeline(Tower(()), 2)(Tensor(X)), 2, "data_parallel", pipeline_stages=2)
    with pytest.warns(UserWarning, match="leaves pipeline stage 1 of 2 without work"):
        on_ranks(lambda: Pipeline(Tower((0, 0)), 2)(Tensor(X)), 2, pipeline_stages=2)
