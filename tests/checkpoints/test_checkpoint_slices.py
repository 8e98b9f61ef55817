"""MindSpore's per-rank files, and the commands that inspect and merge checkpoints."""

import json
import shutil
import sys
import weakref

import numpy as np
import pytest
import torch

import mstorch as ms
from mstorch import _cli, checkpoint, nn, ops
from mstorch.checkpoint import CheckpointError, _disk, _stored
from mstorch.common.initializer import initializer
from mstorch.communication import get_rank
from mstorch.train import serialization as files
from support import SAMPLES, close, normal, on_ranks, whole

SHARDED = {
    "enable_parallel_optimizer": True,
    "parallel_optimizer_config": {"parallel_optimizer_threshold": 0},
}
ROWS, COLUMNS = ((2, 2), (2, 1)), ((1, 1), (1, 3))


class Net(nn.Cell):
    def __init__(self, strategy):
        super().__init__()
        self.w = ms.Parameter(initializer("normal", (8, 5)))
        self.scale = ms.Parameter(initializer("normal", (1,)))
        self.matmul = ops.MatMul().shard(strategy) if strategy else ops.MatMul()

    def construct(self, x):
        return (self.matmul(x, self.w) + self.scale).square().mean()


def trained(strategy, steps, seed=0, kind=nn.Adam):
    ms.set_seed(seed)
    net = Net(strategy)
    cell = nn.TrainOneStepCell(net, kind(net.trainable_params(), 0.1))
    for _ in range(steps):
        cell(ms.Tensor(normal(4, 8)))
    return cell


def state(cell):
    return whole(list(cell.get_parameters()))


@pytest.fixture(scope="module", params=[("ckpt", {}), ("safetensors", SHARDED)])
def job(request, tmp_path_factory):
    """Two steps on 4 ranks, saved by rank, and a strategy file for 3 ranks."""
    (format, options), folder = request.param, tmp_path_factory.mktemp("job")

    def run():
        for steps in (1, 2):
            path = folder / f"rank_{get_rank()}" / f"a-{steps * 5}"
            files.save_checkpoint(trained(ROWS, steps), path, False, format=format)

    on_ranks(run, 4, strategy_ckpt_save_file=str(folder / "old"), **options)
    on_ranks(lambda: trained(COLUMNS, 1) and None, 3, strategy_ckpt_save_file=str(folder / "new"))
    return folder, [folder / f"rank_{i}" / f"a-10.{format}" for i in range(4)], options


def resumes(load, strategy, world, **options):
    def run(steps):
        cell = trained(strategy, steps, seed=1)
        load(cell)
        cell(ms.Tensor(normal(4, 8)))
        return state(cell)

    for steps in (0, 1):  # into parameters that are not sharded yet, and that are
        close(on_ranks(lambda s=steps: run(s), world, **options), [state(trained(None, 3))] * world)


def test_each_rank_loads_its_own_file(job):
    _, paths, options = job
    for strategy in (ROWS, ((1, 1), (1, 4))):
        resumes(lambda cell: files.load_checkpoint(paths[get_rank()], cell), strategy, 4, **options)

    def load_the_wrong_one():
        with pytest.raises(CheckpointError, match="slice of rank 0 of 4"):
            files.load_checkpoint(paths[0], trained(ROWS, 0))

    on_ranks(load_the_wrong_one, 4)
    load_the_wrong_one()


def test_any_world_loads_all_the_files(job):
    resumes(lambda cell: files.load_distributed_checkpoint(cell, job[1]), COLUMNS, 3)
    with pytest.raises(CheckpointError, match=r"slices of w, .* are missing"):
        files.load_distributed_checkpoint(trained(None, 0), job[1][:1])
    with pytest.raises(CheckpointError, match="different saves"):
        files.load_distributed_checkpoint(
            trained(None, 0), [*job[1][:3], job[1][3].with_stem("a-5")]
        )


def test_transforms(job, tmp_path):
    folder, paths, _ = job
    old, new = folder / "old", folder / "new"
    files.transform_checkpoints(folder, tmp_path, "b", old, new)
    for rank in range(3):
        needed = {i: paths[i] for i in files.rank_list_for_transform(rank, old, new)}
        assert len(needed) == (4 if job[2] else 2)
        files.transform_checkpoint_by_rank(rank, needed, tmp_path / "c.ckpt", old, new)
        written = tmp_path / f"rank_{rank}" / f"b{rank}.ckpt"
        assert (tmp_path / "c.ckpt").read_bytes() == written.read_bytes()
        assert files.load_checkpoint(written)["moment1.w"].shape == (8, [2, 2, 1][rank])
    own = str(tmp_path / "rank_{0}" / "b{0}.ckpt")
    resumes(lambda cell: files.load_checkpoint(own.format(get_rank()), cell), COLUMNS, 3)
    files.transform_checkpoints(folder, tmp_path, "whole", old)
    resumes(lambda cell: files.load_checkpoint(tmp_path / "rank_0/whole0.ckpt", cell), None, 1)
    assert files.rank_list_for_transform(3, old, old) == [3]


def test_a_transform_in_place_of_more_files_than_are_held_open(job, tmp_path, monkeypatch):
    monkeypatch.setattr(_disk, "_MOST_OPEN", 0)
    paths, new = [tmp_path / f"rank_{i}" / f"a{i}.ckpt" for i in range(4)], job[0] / "new"
    files.transform_checkpoints(job[0], tmp_path, "a", None, job[0] / "old")
    files.transform_checkpoints(tmp_path, tmp_path, "a", None, new)
    resumes(lambda cell: files.load_distributed_checkpoint(cell, paths[:3]), None, 1)

    write = {"predict_strategy": job[0] / "old", "dst_safetensors_dir": tmp_path}
    files.load_distributed_checkpoint(None, paths[:3], **write)
    paths = [path.with_name("net.safetensors") for path in paths]
    files.load_distributed_checkpoint(None, paths, **write | {"predict_strategy": new})
    resumes(lambda cell: files.load_distributed_checkpoint(cell, paths[:3]), None, 1)


def test_merging_slices(job):
    folder, paths, _ = job
    want, noted = trained(None, 2).network.w, [files.load_checkpoint(path)["w"] for path in paths]
    bare = [ms.Parameter(item.asnumpy(), "w") for item in noted]
    strategy = files.build_searched_strategy(folder / "old")
    close(
        [files.merge_sliced_parameter(noted), files.merge_sliced_parameter(bare, strategy)],
        [want] * 2,
    )
    close(files.merge_sliced_parameter(bare), np.concatenate(whole(bare)))
    columns = [ms.Parameter(part, "w") for part in np.hsplit(normal(2, 5), [3]) * 2]
    close(files.merge_sliced_parameter(columns, {"w": ([2, 2], [-1, 0])}), normal(2, 5))
    with pytest.raises(ValueError, match="3 slices for 4 ranks"):
        files.merge_sliced_parameter(bare[:3], strategy)


def test_a_layout_dict_cannot_place_the_optimizers_shards():
    def run():
        cell = trained(ROWS, 1)
        cell.compile(ms.Tensor(normal(4, 8)))
        return cell.network.w.to_local(), cell.parameter_layout_dict

    def merged(**options):
        shards, layouts = zip(*on_ranks(run, 4, **options))
        return files.merge_sliced_parameter([ms.Parameter(s, "w") for s in shards], layouts[0])

    close(merged(), trained(None, 1).network.w)
    with pytest.raises(CheckpointError, match="the optimizer shards w further"):
        merged(**SHARDED)


def test_slices_that_do_not_say_where_they_belong():
    def run(same):
        cell = trained(((1, 2), (2, 1)), 1)
        part = np.vsplit(normal(8, 5), 2)[0 if same else get_rank()]
        files.load_param_into_net(cell.network, {"w": ms.Tensor(part), "scale": ms.Tensor([1.0])})
        return cell.network.w

    close(on_ranks(lambda: run(False), 2), [normal(8, 5)] * 2)
    with pytest.raises(CheckpointError, match=r"w cannot .* same tensor of shape \(4, 5\)"):
        on_ranks(lambda: run(True), 2)


def test_state_that_no_step_made_is_saved_in_slices_too(tmp_path):
    def run():
        path = tmp_path / f"{get_rank()}.ckpt"
        files.save_checkpoint(trained(ROWS, 1, kind=nn.SGD), path, integrated_save=False)
        return files.load_checkpoint(path)["stat.w"]

    close(on_ranks(run, 4), [np.ones((4, 5))] * 4)


@pytest.mark.parametrize(
    ("mode", "options", "groups"),
    [
        ("semi_auto_parallel", {}, [[0, 2], [1, 3]] * 2),
        ("semi_auto_parallel", SHARDED, [[0], [1], [2], [3]]),
        ("data_parallel", {}, [[0, 1, 2, 3]] * 4),
    ],
)
def test_the_group_file(tmp_path, mode, options, groups):
    def run():
        path = str(tmp_path / f"rank_{get_rank()}" / "group.pb")
        ms.set_auto_parallel_context(group_ckpt_save_file=path)
        trained(ROWS, 1)
        return files.restore_group_info_list(path)

    assert on_ranks(run, 4, mode, **options) == groups
    assert files.restore_group_info_list(SAMPLES / "group_v1.json") == [1, 3]
    with pytest.raises(ValueError, match=r"absent\.pb"):
        files.restore_group_info_list(tmp_path / "absent.pb")


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_stored_slices_of_version_1(format):
    paths = [SAMPLES / f"slice_v1_{rank}.{format}" for rank in (0, 1)]
    merged = files.merge_sliced_parameter([files.load_checkpoint(path)["w"] for path in paths])
    assert merged.asnumpy().tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_model_folder_fills_a_module_on_meta(tmp_path):
    def build():
        net = torch.nn.Module()
        net.base_model_prefix, net.body = "body", torch.nn.Linear(3, 3)
        net.head = torch.nn.Linear(3, 3, bias=False)
        net.head.weight = net.body.weight
        return net

    source, places = build().bfloat16(), {"weight": "a.safetensors", "bias": "b.safetensors"}
    for name, file in places.items():
        files.save_checkpoint({name: getattr(source.body, name), "spare": 1}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    for load in (checkpoint.load, files.load_checkpoint):
        with torch.device("meta"):
            net = build()
        load(tmp_path, net)
        torch.testing.assert_close(net.state_dict(), source.float().state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match=r"no value to load for body\.bias"):
        checkpoint.load(tmp_path / "a.safetensors", build())


def command(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["mstorch", "checkpoint", *map(str, words)])
    _cli.main()


def test_inspect_and_merge(job, tmp_path, monkeypatch, capsys):
    def save():
        cell = trained(ROWS, 2)
        checkpoint.save(tmp_path / "a", cell.network, cell.optimizer)

    def read(stored, box=None, read=_stored.StoredTensor.read):
        assert box or not any(ref() is not None for ref in held), "two tensors are held at once"
        result = read(stored, box)
        held.append(weakref.ref(result)) if box is None else None
        return result

    held = []
    on_ranks(save, 4, **job[2])
    for source, name in ((tmp_path / "a", "a.safetensors"), (job[0], "b.ckpt")):
        with monkeypatch.context() as patch:
            patch.setattr(_stored.StoredTensor, "read", read)
            command(monkeypatch, "merge", source, tmp_path / name)
        cell = trained(None, 0, seed=1)
        assert files.load_param_into_net(cell, files.load_checkpoint(tmp_path / name)) == ([], [])
        close(state(cell), state(trained(None, 2)))
    capsys.readouterr()
    command(monkeypatch, "inspect", tmp_path / "a", "--weights-only")
    title, *lines = capsys.readouterr().out.splitlines()
    assert "step 2, saved by 4 ranks" in title
    assert lines == ["w      float32   [8, 5]", "scale  float32   [1]", "2 tensors, 164 bytes"]
    with pytest.raises(SystemExit, match="no save to it has finished"):
        command(monkeypatch, "inspect", tmp_path)
    with pytest.raises(SystemExit, match=r"c\.pt, at the command line, must end in"):
        command(monkeypatch, "merge", tmp_path / "a", tmp_path / "c.pt")


@pytest.mark.parametrize("format", ["ckpt", "safetensors"])
def test_every_reader_checks_a_checksum_that_is_there(tmp_path, monkeypatch, format):
    path, net = tmp_path / "rank_0" / f"a.{format}", trained(None, 0).network
    readers = [
        lambda: files.load_checkpoint(path),
        lambda: checkpoint.load(path, net),
        lambda: files.load_distributed_checkpoint(net, [path]),
        lambda: files.transform_checkpoints(tmp_path, tmp_path / "out", "b"),
        lambda: files.transform_checkpoint_by_rank(0, {0: path}, tmp_path / "c.ckpt"),
        lambda: command(monkeypatch, "inspect", path),
        lambda: command(monkeypatch, "merge", tmp_path, tmp_path / "d.ckpt"),
    ]
    files.save_checkpoint(net, path, crc_check=True, format=format)
    for read in readers:
        read()
    data = bytearray(path.read_bytes())
    data[data.index(net.w.asnumpy().tobytes()) + 9] ^= 1
    path.write_bytes(data)
    for read in readers:
        with pytest.raises((CheckpointError, SystemExit), match="CRC"):
            read()


@pytest.mark.parametrize("transformed", [False, True])
def test_slices_of_different_saves_do_not_join(job, tmp_path, transformed):
    """These files hold no count of steps."""

    def save():
        for steps in (1, 2):
            path = tmp_path / f"{steps}" / f"rank_{get_rank()}" / f"a{get_rank()}.ckpt"
            files.save_checkpoint(trained(COLUMNS, steps).network, path, transformed)

    on_ranks(save, 3)
    for folder in (tmp_path / "1", tmp_path / "2") if transformed else ():
        files.transform_checkpoints(folder, folder, "a", None, job[0] / "new")
    paths = [tmp_path / f"{1 + (i == 2)}" / f"rank_{i}" / f"a{i}.ckpt" for i in range(3)]

    def refused(read):
        with pytest.raises(CheckpointError, match="ranks 0 and 2 come from different saves"):
            read(trained(None, 0).network)

    refused(lambda net: files.load_distributed_checkpoint(net, paths))
    refused(lambda _: files.merge_sliced_parameter([files.load_checkpoint(p)["w"] for p in paths]))
    on_ranks(lambda: refused(lambda net: files.load_checkpoint(paths[get_rank()], net)), 3)


def test_a_save_that_only_some_ranks_have_finished_is_passed_over(job, tmp_path):
    shutil.copytree(job[0], tmp_path / "a")
    (tmp_path / "a" / "rank_2" / job[1][2].name).unlink()
    with pytest.warns(UserWarning, match="a-10.* for only some ranks"):
        files.transform_checkpoints(tmp_path / "a", tmp_path, "b")
    close(files.load_checkpoint(tmp_path / "rank_0" / "b0.ckpt")["w"], trained(None, 1).network.w)
