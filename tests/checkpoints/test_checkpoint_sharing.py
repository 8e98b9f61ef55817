"""Saves in the background, several jobs at one folder, and ranks that have drifted apart."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch

import mstorch as ms
from checkpoints.test_checkpoint_faults import holds, net_of, save
from mstorch import checkpoint, nn, train
from mstorch.checkpoint import CheckpointError, _ckpt, _disk, _folder, _replicas, _save, _slices
from mstorch.checkpoint._stored import StoredTensor
from mstorch.communication import get_rank
from mstorch.train.serialization import async_ckpt_thread_status
from support import PROGRAMS, Fn, close, launch, normal, on_ranks, program_environment, whole
from surface.test_callbacks import files, saver
from surface.test_model import by_torch, model_of, network, on_step, rows, slices


def before_each(monkeypatch, module, name, action):
    works = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: (action(*args), works(*args))[1])


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


# In the background


@pytest.mark.parametrize("kind", ["folder", "file", "slices"])
def test_a_background_save_holds_the_state_of_its_call(tmp_path, monkeypatch, kind):
    gate = threading.Event()
    for module, name in ((_save, "write_record"), (_ckpt, "write")):
        before_each(monkeypatch, module, name, lambda *_: gate.wait(60))

    def run():
        net, path = net_of(1), tmp_path / f"{get_rank() * (kind == 'slices')}.ckpt"
        if kind == "folder":
            saving = checkpoint.save(tmp_path, net, wait=False)
            assert not saving.done() and not saving.cancel()
        else:
            ms.save_checkpoint(net, path, kind == "file", async_save=True)
        assert async_ckpt_thread_status()
        net.w.zero_(), net.a.zero_()
        net.w.asnumpy()  # It takes both ranks.
        gate.set()
        checkpoint.load(tmp_path if kind == "folder" else path, net)
        assert not async_ckpt_thread_status()
        return net.a, net.w

    close(on_ranks(run, 2), [[normal(8, seed=1), normal(8, 6, seed=1)]] * 2, 0, 0)


def test_background_saves_are_committed_in_order_with_nobody_waiting(tmp_path):
    def run():
        return [checkpoint.save(tmp_path, net_of(i), step=i, wait=False) for i in range(3)][-1]

    assert [saving.result(60) for saving in on_ranks(run, 3)] == [None] * 3
    holds(tmp_path, 2)
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("asks", [True, False])
def test_a_failure_in_the_background_reaches_every_rank_once(tmp_path, monkeypatch, asks):
    def run():
        net = net_of(2)
        saving = checkpoint.save(tmp_path, net, wait=False)
        with pytest.raises((OSError, CheckpointError), match="No space"):
            saving.result() if asks else checkpoint.save(tmp_path / "next", net)
        return checkpoint.load(tmp_path, net).step

    save(tmp_path, 1)
    before = sorted(os.listdir(tmp_path))
    before_each(monkeypatch, _save, "write_record", lambda _, n, *x: "rank1" in n and fill_disk())
    assert on_ranks(run, 2) == [1, 1]
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("async_save", [False, True])
def test_no_slice_is_pruned_or_replaced_before_all_ranks_have_the_next(
    tmp_path, monkeypatch, async_save
):
    def write(file, *_):
        if "rank_1/net-1_3" in str(file.name):
            fill_disk()

    def run():
        config = {"keep_checkpoint_max": 1, "integrated_save": False, "async_save": async_save}
        with pytest.raises((OSError, CheckpointError), match="No space"):
            model_of(network()).train(1, rows(8), saver(tmp_path / "run", **config))

    before_each(monkeypatch, _ckpt, "write", write)
    on_ranks(run, 2)
    kept = files(tmp_path / "run")
    assert kept == ["rank_0/net-1_2.ckpt", "rank_1/net-1_2.ckpt"]
    ms.load_distributed_checkpoint(net := network(), [tmp_path / "run" / name for name in kept])
    close(net.w1, by_torch(slices(8)[:2])[0])


def test_model_checkpoint_writes_in_the_background_and_waits_at_the_end(tmp_path, monkeypatch):
    threads = set()
    before_each(
        monkeypatch, _ckpt, "write", lambda *_: threads.add(threading.current_thread().name)
    )

    def run():
        callback = saver(tmp_path, keep_checkpoint_max=2, async_save=True)
        model_of(network()).train(1, rows(8), callback)
        return files(tmp_path)

    assert on_ranks(run, 2) == [["net-1_2.ckpt", "net-1_3.ckpt"]] * 2
    close(ms.load_checkpoint(tmp_path / "net-1_2.ckpt")["w1"], by_torch(slices(8)[:2])[0])
    assert threads == {"mstorch save"}


@pytest.mark.slow
def test_in_processes_with_sigterm_and_an_exit_during_a_save(tmp_path):
    assert launch(2, PROGRAMS / "preempted_saves.py", tmp_path).stdout.count("all is well") == 2
    net = network()
    assert checkpoint.load(tmp_path / "last", net).step == 5
    close(net.w1, by_torch(slices(8)[:2])[0])


def test_a_failure_that_nobody_has_seen_fails_the_program(tmp_path):
    (tmp_path / "a file").touch()
    script = "import mstorch as ms; ms.save_checkpoint({'a': 1}, 'a file/a', async_save=True)"
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, env=program_environment()
    )
    assert done.returncode == 1 and b"a.ckpt at <string>:1 failed in the background" in done.stderr


# Other jobs at the same place


@pytest.mark.parametrize("has_locks", [True, False])
@pytest.mark.parametrize(("module", "name"), [(_save, "write_record"), (_disk.Draft, "commit")])
def test_a_second_saver_cannot_destroy_a_folder(tmp_path, monkeypatch, has_locks, module, name):
    def no_lock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def other_job(*_):
        if others:
            checkpoint.save(tmp_path, others.pop(), step=2)

    others = [net_of(2)]
    before_each(monkeypatch, module, name, other_job)
    if has_locks:
        checkpoint.save(tmp_path, net_of(1), step=1)
    else:
        monkeypatch.setattr(fcntl, "flock", no_lock)
        with pytest.raises(CheckpointError, match="other job"):
            checkpoint.save(tmp_path, net_of(1), step=1)
    holds(tmp_path, 1 if has_locks else 2)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(("name", "call"), [("Saved", 1), ("_read_index", 2)])
def test_readers_beside_a_saver_all_get_one_checkpoint(tmp_path, monkeypatch, name, call):
    """A save ends as rank 0 opens the shards, or between the two ranks' reads of the index."""

    def other_job(*_):
        calls.append(name)
        if len(calls) == call:
            for path in (tmp_path / "a").iterdir():
                path.unlink()
            shutil.copytree(tmp_path / "b", tmp_path / "a", dirs_exist_ok=True)

    calls = []
    save(tmp_path / "a", 1), save(tmp_path / "b", 2)
    before_each(monkeypatch, _folder, name, other_job)
    on_ranks(lambda: holds(tmp_path / "a", 2), 2)


def test_a_transform_beside_a_job_that_prunes(tmp_path, monkeypatch):
    def slices_of(seed):
        ms.save_checkpoint(net_of(seed), tmp_path / f"rank_{get_rank()}" / f"{seed}.ckpt", False)

    def other_job(path):
        if path == tmp_path / "rank_1" / "1.ckpt":
            on_ranks(lambda: slices_of(2), 2)
            for old in tmp_path.glob("*/1.ckpt"):
                old.unlink()

    on_ranks(lambda: slices_of(1), 2)
    before_each(monkeypatch, _slices, "read_file", other_job)
    ms.transform_checkpoints(tmp_path, tmp_path / "out", "a")
    close(ms.load_checkpoint(tmp_path / "out/rank_0/a0.ckpt")["w"], normal(8, 6, seed=2), 0, 0)


def test_a_copy_without_hidden_files_is_no_new_run(tmp_path):
    save(tmp_path / "a", 1)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(CheckpointError, match="hidden file: copy it too"):
        checkpoint.exists(tmp_path / "b")
    shutil.copy(tmp_path / "a" / ".metadata", tmp_path / "b")
    holds(tmp_path / "b", 1)


def test_a_save_removes_the_drafts_of_killed_saves_and_no_others(tmp_path):
    def draft(name, tag):
        made = _disk.Draft(tmp_path / name, tag + "0" * 8)
        made.file.write(b"half")
        return made

    here = _disk._host_tag()
    far = f"{int(here, 16) ^ 1:04x}"
    running, remote, old = draft("b.ckpt", here), draft("c.ckpt", far), draft("d.ckpt", far)
    for killed in (draft("a.ckpt", far), draft("e.safetensors", here), remote, old):
        killed.close()
    os.utime(old.path, (0, 0))
    (tmp_path / "notes.tmp").touch()
    ms.save_checkpoint(net_of(1), tmp_path / "a.ckpt")
    running.close()
    assert files(tmp_path) == ["a.ckpt", running.path.name, remote.path.name, "notes.tmp"]


# Replicas


def by_callback(path, net, **config):
    args = {"train_network": net, "cur_epoch_num": 1, "cur_step_num": 1, "batch_num": 1}
    saver(path, **config).step_end(train.RunContext(args))


SAVES = {
    "folder": checkpoint.save,
    "background": lambda path, net: checkpoint.save(path, net, wait=False),
    "file": lambda path, net: ms.save_checkpoint(net, path / "a.ckpt"),
    "slices": lambda path, net: by_callback(path, net, integrated_save=False),
    "callback": by_callback,
}


@pytest.mark.parametrize("name", ["w", "a", "seen"])
@pytest.mark.parametrize("kind", SAVES)
def test_every_save_refuses_replicas_that_differ_in_one_bit(tmp_path, kind, name):
    def run():
        negate = ms.ops.Neg().shard(((2, 1),))
        net = Fn(lambda self: negate(self.w) + self.a, w=normal(4, 6), a=normal(6))
        net.register_buffer("seen", torch.ones(3))
        net()
        if get_rank() == 3:
            with torch._C.DisableTorchFunction():
                getattr(net, name).detach().view(torch.int32).view(-1)[1] ^= 1
        with pytest.raises(
            CheckpointError, match=rf"sharing\.py.* of (model\.)?{name} differ .* 3"
        ):
            SAVES[kind](tmp_path, net)

    on_ranks(run, 4)
    assert not files(tmp_path)


def test_data_parallel_weights_are_compared_and_statistics_are_not(tmp_path, monkeypatch):
    def run():
        net, config = network(), {"save_checkpoint_steps": 1}
        net.register_buffer("seen", torch.tensor([float(get_rank())]))
        drift = on_step(
            lambda _, args: args.cur_step_num == 2 and net.w2.set_data(net.w2 + get_rank())
        )
        with pytest.raises(CheckpointError, match="replicas of w2"):
            model_of(net).train(1, rows(4, 2), [drift, saver(tmp_path / "a", **config)])
        with pytest.raises(CheckpointError, match=r"replicas of model\.w2"):
            checkpoint.save(tmp_path / "b", net)
        return [net]

    on_ranks(run, 2, "data_parallel")
    assert files(tmp_path) == ["a/net-1_1.ckpt"]
    monkeypatch.setenv(_replicas.ALLOW_DRIFT, "1")
    with pytest.warns(UserWarning, match="although the replicas"):
        on_ranks(
            lambda: checkpoint.save(tmp_path, Fn(None, w=normal(3, seed=get_rank()))),
            2,
            "data_parallel",
        )
    checkpoint.load(tmp_path, net := Fn(None, w=normal(3, seed=5)))
    close(net.w, normal(3, seed=0), 0, 0)


def test_a_parallelized_module_is_compared_without_a_context(tmp_path):
    def run():
        net = ms.parallelize(
            torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)), {}
        )
        net(torch.tensor(normal(6, 4)))
        checkpoint.save(tmp_path, net)
        net[1].num_batches_tracked += get_rank()
        with pytest.raises(CheckpointError, match="num_batches_tracked differ"):
            checkpoint.save(tmp_path, net)

    on_ranks(run, 2, "stand_alone")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_the_checksum_sees_any_change_and_no_stride(dtype):
    def checksum(data):
        return _replicas.checksum(StoredTensor(dtype, tuple(data.shape), data.__getitem__))

    data = (torch.tensor(normal(90, 301)) * 20).to(dtype)
    shifted = torch.cat([data[0, :1], data.view(-1)])[1:].view(data.shape)
    assert checksum(data) == checksum(data.T.contiguous().T) == checksum(shifted)
    changed = [data, -data, data.flip(0), data.roll(1, 1)]
    for at in torch.randperm(data.numel() - 1)[:20].tolist() + [-1]:
        changed.append(data.clone())
        changed[-1].view(-1)[at] += 1
    assert len(set(map(checksum, changed))) == len(changed)


@pytest.mark.parametrize("kind", ["folder", "file", "slices"])
def test_a_save_on_one_rank_alone_is_refused(tmp_path, kind):
    def run():
        net = net_of(1)
        with pytest.raises(ms.ParallelError, match="is saving a checkpoint"):
            net_of(2) if get_rank() else SAVES[kind](tmp_path, net)

    on_ranks(run, 2)
    assert not files(tmp_path)


@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.filterwarnings("ignore:The ranks saved different")
def test_a_weight_that_only_one_rank_has_drawn_is_no_drift(tmp_path, reader):
    def run():
        ms.set_seed(0)
        net = nn.SequentialCell(nn.Dense(3, 3), nn.Dense(3, 3))
        drawn = whole(list(net.parameters())) if get_rank() == reader else None
        checkpoint.save(tmp_path, net)
        return drawn

    want = on_ranks(run, 2)[reader]
    checkpoint.load(tmp_path, net := nn.SequentialCell(nn.Dense(3, 3), nn.Dense(3, 3)))
    close(list(net.parameters()), want, 0, 0)


def test_slices_from_a_loop_of_the_users_are_one_save(tmp_path):
    on_ranks(lambda: by_callback(tmp_path, net_of(1), integrated_save=False), 2)
    ms.load_distributed_checkpoint(net := net_of(2), sorted(tmp_path.glob("rank_*/*")))
    close(net.w, normal(8, 6, seed=1), 0, 0)


def test_some_ranks_may_save_their_slices_without_the_others(tmp_path):
    def run():
        split = ms.ops.Neg().shard(((2, 1),))
        net = Fn(lambda self: split(self.w), w=normal(4, 6))
        net()
        if get_rank() in (0, 2):  # The other two hold copies.
            ms.save_checkpoint(net, tmp_path / f"{get_rank()}.ckpt", False)

    on_ranks(run, 4)
    slices = [ms.load_checkpoint(tmp_path / f"{rank}.ckpt")["w"] for rank in (0, 2)]
    close(ms.merge_sliced_parameter(slices), normal(4, 6), 0, 0)


# SIGTERM


def test_sigterm_ends_training_after_the_step_with_a_file(tmp_path):
    def end_job(run, args):
        if args.cur_step_num == 2:
            signal.raise_signal(signal.SIGTERM)

    before, callback = (
        signal.getsignal(signal.SIGTERM),
        saver(tmp_path, save_checkpoint_steps=9, exception_save=True),
    )
    net = Fn(lambda c, x: torch.tanh(x @ c.w1) @ c.w2, w1=normal(6, 8) / 2, w2=normal(8, 4) / 2)
    with pytest.raises(SystemExit, match="143"):
        model_of(net).train(1, rows(8), [on_step(end_job), callback])
    assert files(tmp_path) == ["net-1_2_breakpoint.ckpt"]
    close(ms.load_checkpoint(callback.latest_ckpt_file_name)["w1"], by_torch(slices(8)[:2])[0])
    assert signal.getsignal(signal.SIGTERM) is before
    model_of(net).train(1, rows(8), callback)
