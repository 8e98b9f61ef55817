"""Parameters have MindSpore's names, and files with the release's names still load."""

import json
import warnings
import zipfile

import pytest
import torch

import mstorch as ms
from mstorch import checkpoint, nn
from programs.appended_cells import Net, X, Y, batches, training_step
from programs.container_names import cases
from support import SAMPLES, close, on_ranks, whole


def names(net):
    return [parameter.name for parameter in net.get_parameters()]


def test_containers_name_as_mindspore_does_unless_names_collide():
    recorded = json.loads((SAMPLES / "container_names.json").read_text())
    for case, got in cases(nn):
        want = recorded.pop(case)
        assert len(set(got)) == len(want) or case.startswith("bare"), case
        assert got == want or len(set(want)) < len(want), case
    assert not recorded


def filled(**lengths):
    net = nn.Cell()
    for name, length in lengths.items():
        setattr(net, name, nn.CellList())
        for _ in range(length):
            getattr(net, name).append(nn.Dense(2, 2, has_bias=False))
    return net


def test_names_that_would_collide_are_paths():
    assert names(filled(a=2, b=1, c=1)) == ["a.0.weight", "a.1.weight", "b.0.weight", "c.0.weight"]
    net = nn.Cell()
    net.parts = nn.CellDict()
    net.parts["head"] = nn.Dense(2, 2, has_bias=False)
    net.head = nn.Dense(2, 2, has_bias=False)
    assert names(net) == ["parts.head.weight", "head.weight"]
    first, second = filled(a=1), filled(b=1)
    optimizer = nn.Adam(first.trainable_params() + second.trainable_params())
    assert [p.name for p in optimizer.moment1] == ["moment1.a.0.weight", "moment1.b.0.weight"]


@pytest.mark.parametrize(
    "kind", [nn.Adam, nn.ASGD, nn.AdaFactor, lambda p: nn.SGD(p, momentum=0.5)]
)
def test_state_loads_under_either_name(kind):
    def trained(steps, by_path):
        ms.set_seed(steps)
        net = Net()
        if by_path:
            net.update_parameters_name()
        step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.MSELoss()), kind(net.trainable_params()))
        for _ in range(steps):
            step(ms.Tensor(X), ms.Tensor(Y))
        return step

    for by_path in (False, True):
        saved, step = trained(2, by_path), trained(0, False)
        assert ms.load_param_into_net(step, saved.parameters_dict()) == ([], [])
        close(list(step.get_parameters()), list(saved.get_parameters()), 0, 0)


def test_a_prefix_is_dropped_without_taking_another_layers_weight():
    saved, net = nn.SequentialCell([Net()]), Net()
    with pytest.warns(UserWarning, match="drops the prefix '0.'"):
        assert ms.load_param_into_net(net, saved.parameters_dict())[0] == []
    close(net.trainable_params(), saved.trainable_params(), 0, 0)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with zipfile.ZipFile(SAMPLES / "7c3444a" / "appended_cells.zip") as archive:
        archive.extractall(folder)
    return folder


LOADS = {
    "ckpt": lambda at, step: ms.load_checkpoint(at / "whole.ckpt", step),
    "safetensors": lambda at, step: ms.load_checkpoint(
        at / "whole.safetensors", step, True, format="safetensors"
    ),
    "slice": lambda at, step: ms.load_checkpoint(
        at / f"slice_{ms.communication.get_rank()}.ckpt", step
    ),
    "slices": lambda at, step: ms.load_distributed_checkpoint(
        step, [at / "slice_0.ckpt", at / "slice_1.ckpt"], None, at / "strategies.json"
    ),
    "parts": lambda at, step: checkpoint.load(
        at / "parts", step.network.backbone_network, step.optimizer
    ),
    "step": lambda at, step: checkpoint.load(at / "step", step),
    "state_dict": lambda at, step: step.load_state_dict(torch.load(at / "state.pt")),
    "model": lambda at, step: ms.load_checkpoint(at / "model" / "run-1_2.ckpt", step),
}


@pytest.mark.parametrize("how", LOADS)
def test_training_goes_on_from_the_releases_files(released, how):
    def resumed():
        step = training_step(2, sharded=True)
        LOADS[how](released, step)
        ms.Model(step).train(2, batches(), initial_epoch=1)
        assert "moment1.0.weight" in names(step)
        return list(step.get_parameters())

    unbroken = training_step(1)
    ms.Model(unbroken).train(2, batches())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        close(on_ranks(resumed, 2), [whole(list(unbroken.get_parameters()))] * 2)


def test_the_releases_strategy_file_still_shards(released):
    def run():
        step = training_step(1)
        step(ms.Tensor(X), ms.Tensor(Y))
        assert step.network.backbone_network.layers[0].weight.to_local().shape == (2, 4)

    on_ranks(run, 2, strategy_ckpt_config={"load_file": str(released / "strategies.json")})


def test_the_ranks_equal_strategy_files_merge_into_one(released, tmp_path):
    content = (released / "strategies.json").read_text()
    for rank in range(2):
        (tmp_path / f"{rank}.ckpt").write_text(content)
    ms.merge_pipeline_strategys(tmp_path, tmp_path / "all" / "merged.ckpt")
    assert (tmp_path / "all" / "merged.ckpt").read_text() == content
    (tmp_path / "1.ckpt").write_text(content.replace("layers.1", "layers.2"))
    with pytest.raises(ms.StrategyError, match="lay the parameters out differently"):
        ms.merge_pipeline_strategys(tmp_path, tmp_path / "all" / "merged.ckpt")
