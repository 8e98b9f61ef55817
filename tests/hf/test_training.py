"""`Trainer` and `Accelerator`, against the stock ones on one device."""

import json
import re
import runpy

import pytest
import torch

import mstorch as ms
from hf.test_loading import T, files, hf
from pytorch.tiny_models import llama
from support import PROGRAMS, ROOT, close, launch

scenarios = pytest.importorskip("hf.scenarios")


@pytest.fixture
def root(tmp_path):
    from accelerate.state import AcceleratorState, GradientState
    from tokenizers import Tokenizer, models

    letters = {letter: i + 3 for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz0123456789 ,.")}
    tokenizer = Tokenizer(models.BPE({"<a>": 0, "<b>": 1, "<c>": 2, **letters}, []))
    T.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "base")
    torch.manual_seed(0)
    llama(layers=1).save_pretrained(tmp_path / "base")
    yield tmp_path
    AcceleratorState._reset_state(True), GradientState._reset_state()


def same_files(got, want):
    assert files(want)
    torch.testing.assert_close(files(got), files(want), rtol=1e-3, atol=1e-4)


def test_one_process_resumes_to_the_stock_trainer_s_results(root):
    ours = scenarios.Setup(root, "full", {})
    want = scenarios.training(scenarios.Setup(root, "full"))
    close(scenarios.training(ours, then=ours), want)
    same_files(root / "full_many/result", root / "full_one/result")


@pytest.mark.parametrize(
    "option",
    [{"auto_find_batch_size": True}, {"optim": "adamw_bnb_8bit"}, {"save_on_each_node": True}],
    ids=str,
)
def test_arguments_that_cannot_be_honoured_are_refused_by_name(option, root):
    setup = scenarios.Setup(root, "refused", {})
    with pytest.raises(ms.ParallelError, match=rf"ing.py:\d+ cannot honour {min(option)}"):
        hf.Trainer(setup.model(), setup.arguments(**option))


def test_simulated_ranks_are_refused():
    with pytest.raises(ms.ParallelError, match="mstorch run"):
        ms.simulate(hf.Accelerator, 2)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_in_real_processes(root, capsys):
    printed = launch(4, PROGRAMS / "with_hugging_face.py", root, timeout=800).stdout
    ranks = [json.loads((root / f"rank{rank}.json").read_text()) for rank in range(4)]
    for name, program, options, *_ in scenarios.CASES:
        want = program(scenarios.Setup(root, name), **options)
        for got in ranks:
            close(got[name], want, rtol=1e-3, atol=1e-4)
        same_files(root / f"{name}_many/result", root / f"{name}_one/result")
    setup = scenarios.Setup(root, "bfloat16")
    trainer = T.Trainer(
        setup.model(), setup.arguments(max_steps=1), scenarios.padded, scenarios.rows(4)
    )
    close(ranks[0]["bfloat16"], trainer.train().training_loss, rtol=0.02)

    example = runpy.run_path(str(ROOT / "examples/fine_tune.py"))["main"]
    example(["--model", f"{root}/base", "--save", f"{root}/example_one", "--steps", "3", "--lora"])
    texts = printed, capsys.readouterr().out
    got, want = ([*map(float, re.search("losses: (.*)", text)[1].split())] for text in texts)
    close(got, want, atol=2e-4)
    same_files(root / "example_many", root / "example_one")


@pytest.mark.cuda
@pytest.mark.skipif("torch.cuda.device_count() < 2")
def test_on_gpus(root):
    texts = (launch(ranks, PROGRAMS / "hugging_face_on_gpus.py", root).stdout for ranks in (2, 1))
    got, want = (json.loads(re.search("results: (.*)", text)[1]) for text in texts)
    close(got, want, rtol=1e-3, atol=1e-4)
    same_files(root / "full_many/result", root / "alone_many/result")
