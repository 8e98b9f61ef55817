"""Saves that are killed or fail, and checkpoints that are damaged or do not fit."""

import errno
import os
import pickle
import re
import runpy
import shutil
import subprocess
import sys
from itertools import islice

import pytest
import torch

import mstorch as ms
from mstorch import checkpoint, nn, ops
from mstorch.checkpoint import CheckpointError, _folder, _save
from mstorch.communication import get_group_size, get_rank
from support import PROGRAMS, ROOT, Fn, close, launch, normal, on_ranks, program_environment, whole


def net_of(seed, width=6):
    matmul = ops.MatMul().shard(((1, get_group_size()), (get_group_size(), 1)))
    net = Fn(
        lambda s, x: matmul(x + s.a, s.w), a=normal(8, seed=seed), w=normal(8, width, seed=seed)
    )
    net(ms.Tensor(normal(2, 8)))
    return net


def save(folder, seed):
    on_ranks(lambda: checkpoint.save(folder, net_of(seed), step=seed), 2)


def holds(folder, seed):
    net = net_of(99)
    assert checkpoint.load(folder, net).step == seed
    close(net.w, normal(8, 6, seed=seed), 0, 0)


def refused(folder, match, build=lambda: net_of(99), **options):
    def run():
        net = build()
        before = whole([*net.parameters(), torch.get_rng_state()])
        with pytest.raises(CheckpointError, match=match):
            checkpoint.load(folder, net, **options)
        close([*net.parameters(), torch.get_rng_state()], before, 0, 0)

    on_ranks(run, 2)


def test_every_kind_of_damage_is_named_on_all_ranks(tmp_path):
    save(tmp_path, 1)
    assert len(os.listdir(tmp_path)) == 3
    for path in tmp_path.iterdir():
        good, name = path.read_bytes(), re.escape(path.name)
        spots = [0, len(good) // 2, len(good) - 30, len(good) - 15, len(good) - 1]
        flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in spots]
        for damaged in (b"", good[:-1], good + b"\0", *flipped):
            path.write_bytes(damaged)
            refused(tmp_path, name)
        path.unlink()
        refused(tmp_path, name)
        path.write_bytes(good)
    holds(tmp_path, 1)


def test_a_net_that_does_not_fit_is_named_and_unchanged(tmp_path):
    def with_(**members):
        net = net_of(99)
        for name, value in members.items():
            setattr(net, name, value)
        return net

    save(tmp_path, 1)
    refused(tmp_path, r"model\.w .* \(8, 6\), and has \(8, 7\)", lambda: net_of(99, 7))
    refused(tmp_path, r"it lacks model\.b", lambda: with_(b=ms.Parameter(normal(2))))
    refused(tmp_path, r"net lacks model\.a", lambda: with_(a=None))
    refused(tmp_path, "torch.int32", lambda: with_(a=ms.Parameter(ms.Tensor([0] * 8, ms.int32))))
    refused(tmp_path, "no torch optimizer", optimizer=torch.optim.SGD([torch.ones(1)]))
    refused(
        tmp_path, r"lacks optimizer\.global_step", optimizer=nn.Adam(net_of(0).trainable_params())
    )
    checkpoint.save(tmp_path, Fn(None, a=normal(8), w=normal(8, seed=1)))
    refused(tmp_path, "tied", lambda: Fn(None, a=(p := ms.Parameter(normal(8, seed=2))), w=p))


@pytest.mark.parametrize("form", ["folder", "file", "dict", "files"])
def test_a_load_that_matches_no_weight_is_refused(tmp_path, form):
    def training(**weights):
        net = Fn(None, **weights)
        return nn.TrainOneStepCell(net, nn.Adam(net.trainable_params()))

    path, other = tmp_path / "a.ckpt", training(v=normal(3))
    checkpoint.save(tmp_path, training(w=normal(3)))
    ms.save_checkpoint(training(w=normal(3)), path)
    loads = {
        "folder": lambda net: checkpoint.load(tmp_path, net, strict=False),
        "file": lambda net: checkpoint.load(path, net, strict=False),
        "dict": lambda net: ms.load_param_into_net(net, ms.load_checkpoint(path)),
        "files": lambda net: ms.load_distributed_checkpoint(net, [path]),
    }
    for net in (other, other.network):
        with pytest.raises(CheckpointError, match=r"faults\.py.* the part .*that was saved"):
            loads[form](net)


def test_nothing_is_unpickled(tmp_path, monkeypatch):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with monkeypatch.context() as patch:
        patch.setattr(_folder, "_dcp_metadata", lambda *_: pickle.dumps(Marks()))
        save(tmp_path, 1)
    monkeypatch.setattr(torch, "load", None)
    holds(tmp_path, 1)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Marks()))
    refused(tmp_path, r"\.metadata")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(TypeError, match=r"extra\.x is a Marks"):
        checkpoint.save(tmp_path, net_of(1), extra={"x": Marks()})


def test_a_later_version_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_folder, "VERSION", 2)
        save(tmp_path, 1)
    refused(tmp_path, "version 2")


@pytest.mark.parametrize(
    ("where", "rank"), [("write_record", 1), ("write_record", 0), ("commit", 0)]
)
def test_a_full_disk_raises_on_all_ranks_and_loses_nothing(tmp_path, monkeypatch, where, rank):
    works = getattr(_save, where)

    def failing(*args):
        if get_rank() == rank:
            raise OSError(errno.ENOSPC, "No space left on device")
        return works(*args)

    def run():
        net = net_of(2)
        with (
            monkeypatch.context() as patch,
            pytest.raises((OSError, CheckpointError), match="No sp"),
        ):
            if get_rank() == rank:
                patch.setattr(_save, where, failing)
            checkpoint.save(tmp_path, net)

    save(tmp_path, 1)
    before = sorted(os.listdir(tmp_path))
    on_ranks(run, 2)
    assert sorted(os.listdir(tmp_path)) == before
    holds(tmp_path, 1)
    (tmp_path / "notes.txt").write_text("the user's")
    save(tmp_path, 3)
    holds(tmp_path, 3)
    assert len(os.listdir(tmp_path)) == 4


def test_a_folder_that_the_ranks_do_not_share(tmp_path):
    with pytest.raises(CheckpointError, match="all ranks share"):
        on_ranks(lambda: checkpoint.save(tmp_path / str(get_rank()), net_of(1)), 2)
    assert not checkpoint.exists(tmp_path / "0")


def test_a_rank_that_exits_during_a_save(tmp_path, monkeypatch):  # U22
    def exiting(sink, *args, works=_save.write_record):
        record = works(sink, *args)
        if get_rank() == 1:
            shutil.copytree(tmp_path / "doomed", tmp_path / "20")  # as a kill would leave it
            sys.exit(1)
        return record

    save(tmp_path / "10", 10)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(_save, "write_record", exiting)
        save(tmp_path / "doomed", 20)
    holds(tmp_path / "10", 10)
    assert os.listdir(tmp_path / "20") and not checkpoint.exists(tmp_path / "20")
    refused(tmp_path / "20", r"20/\.metadata.* is missing: no save to it has finished")
    save(tmp_path / "20", 20)
    holds(tmp_path / "20", 20)
    assert len(os.listdir(tmp_path / "20")) == 3


@pytest.mark.slow
def test_kills_lose_no_committed_checkpoint(tmp_path):
    script = [sys.executable, PROGRAMS / "killed_saves.py", tmp_path, "4"]
    done = subprocess.run(
        script, capture_output=True, text=True, timeout=200, env=program_environment()
    )
    assert done.returncode == 0 and "4 kills" in done.stdout, done.stdout + done.stderr[-4000:]


@pytest.mark.slow
def test_the_language_model_resumes_after_a_restart(tmp_path):
    """Rank 1 is killed before its second save. The job ends as one on a single device does."""
    (tmp_path / "text").write_text(" ".join(f"w{i * i % 53}" for i in range(1500)))
    (tmp_path / "crashing.py").write_text(
        "import os, runpy\n"
        "from mstorch import checkpoint\n"
        "def save(folder, *args, save=checkpoint.save, **kwargs):\n"
        "    doomed = os.environ['RANK'] + os.environ['TORCHELASTIC_RESTART_COUNT'] == '10'\n"
        "    if doomed and checkpoint.exists(folder):\n"
        "        os.kill(os.getpid(), 9)\n"
        "    save(folder, *args, **kwargs)\n"
        "checkpoint.save = save\n"
        f"runpy.run_path({str(ROOT / 'examples/language_model.py')!r}, run_name='__main__')\n"
    )
    options = ["--text=text", "--steps=9", "--save-every=3", "--checkpoint=saved"]
    done = launch(2, "--max-restarts=1", "crashing.py", *options, cwd=tmp_path)
    assert "Resuming after step 3" in done.stdout and "held-out perplexity" in done.stdout

    example = runpy.run_path(str(ROOT / "examples/language_model.py"))
    corpus = example["make_corpus"]((tmp_path / "text").read_text())
    straight, resumed = (example["training_step"](corpus) for _ in range(2))
    losses = [float(straight(*batch)) for batch in islice(example["batches"](corpus.train), 9)]
    progress = checkpoint.load(tmp_path / "saved", resumed.network, resumed.optimizer)
    close([progress.step, progress.extra], [9, losses])
    close(resumed.network.out, straight.network.out, atol=1e-4)
