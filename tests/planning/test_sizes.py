"""`mstorch plan`: its estimates against real steps, and the command."""

import json
import sys
from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import mstorch as ms
from mstorch import _cli
from mstorch._planning.machines import MACHINES
from support import ROOT, close

T = pytest.importorskip("transformers")

from mstorch._sizing import models, trace  # noqa: E402
from mstorch._sizing.advice import code_for  # noqa: E402
from mstorch._sizing.estimate import estimate as estimate_of  # noqa: E402
from mstorch._sizing.request import Combination, Question, Split  # noqa: E402
from mstorch._sizing.skeleton import Skeleton  # noqa: E402
from mstorch._sizing.step import TracedModel  # noqa: E402

MACHINE = ROOT / "tests" / "samples" / "machine_v1.json"
LLAMA = {
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_key_value_heads": 2, "num_hidden_layers": 3}
BATCH, LENGTH = 8, 32


def config_of(values):
    return T.AutoConfig.for_model(**values)


def estimated(skeleton, choice, dtype=torch.float32):
    request = Question(choice.stage_ranks * choice.pp, 2**40, BATCH, LENGTH, dtype, MACHINES["cpu"])
    found = trace.trace(skeleton, choice.split, LENGTH, dtype)
    return estimate_of(request, TracedModel(skeleton, found), choice)


def seeded(values):
    torch.manual_seed(0)
    return T.AutoModelForCausalLM.from_config(config_of(values)).train()


def pasted(values, choice, dtype=torch.float32):
    model = seeded(values)
    exec(code_for(model, choice, dtype), {"torch": torch, "mstorch": ms, "model": model})
    return model


def loss_of(model):
    ids = torch.randint(512, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1))
    loss = model(ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.item()


@pytest.mark.parametrize(
    ("values", "choice"),
    [
        (LLAMA, Combination(Split(tp=2), 1, 2, 2, 1, True)),
        (LLAMA, Combination(Split(cp=2), 2, 1, 1, 2, False)),
        (MIXTRAL, Combination(Split(ep=2), 1, 2, 1, 1, False)),
    ],
    ids=["tp-fsdp-recompute", "cp-pp", "ep"],
)
def test_the_code_runs_and_sends_what_was_estimated(values, choice):
    def run():
        model = pasted(values, choice)
        with ms.record() as plan:
            return loss_of(model), plan

    losses, plans = zip(*ms.simulate(run, choice.stage_ranks * choice.pp))
    close(losses, [loss_of(seeded(values))] * len(losses))
    estimate = estimated(Skeleton(models.build(config_of(values))), choice)
    assert estimate.sent == pytest.approx(max(plan.bytes_per_rank for plan in plans), rel=0.06)


@pytest.mark.parametrize(
    ("parts", "recomputes", "dtype"), [(1, True, torch.float32), (4, False, torch.bfloat16)]
)
def test_memory_is_the_allocator_s_peak(parts, recomputes, dtype):
    choice = Combination(Split(), 1, 1, 1, parts, recomputes)
    model = pasted(LLAMA, choice, dtype)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
        loss_of(model)
    events = sorted(seen.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    growth = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    estimate = estimated(Skeleton(models.build(config_of(LLAMA))), choice, dtype)
    assert estimate.state == 3 * sum(weight.nbytes for weight in model.parameters())
    assert estimate.memory - estimate.state == pytest.approx(growth, rel=0.06)


def test_an_fsdp_size_that_does_not_divide_the_copies_of_experts():
    values, choice = MIXTRAL | {"num_hidden_layers": 1}, Combination(Split(ep=2), 1, 6, 2, 1, False)
    values |= {"intermediate_size": 384, "vocab_size": 64}

    def run():
        return sum(weight.to_local().nbytes for weight in pasted(values, choice).parameters())

    estimate = estimated(Skeleton(models.build(config_of(values))), choice)
    assert estimate.state == pytest.approx(3 * max(ms.simulate(run, 6)), rel=0.01)


def test_one_block_of_each_kind_stands_for_all():
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
    values = MIXTRAL | kinds | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 8}
    reduced, full = (Skeleton(models.build(config_of(values))) for _ in range(2))
    assert [name[-1] + like[-1] for name, like in reduced.likes.items()] == ["31", "42", "51"]
    full.likes, full.reduced = {}, full.full
    got, want = (estimated(s, Combination(Split(), 2, 2, -1, 2, False)) for s in (reduced, full))
    assert got.state == want.state and got.sent == want.sent
    assert (got.memory, got.seconds) == pytest.approx((want.memory, want.seconds), rel=0.02)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (LLAMA | {"architectures": ["LlamaModel"]}, "LlamaForCausalLM"),
        (LLAMA | {"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"model_type": "bert"}, "BertForMaskedLM"),
        ({"model_type": "clip"}, "CLIPModel"),
        ({"model_type": "gemma3"}, "Gemma3ForConditionalGeneration"),
    ],
)
def test_the_class_that_is_planned_has_a_loss(values, name):
    assert models._model_class(config_of(values)).__name__ == name


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    """Runs the command. Returns its exit status or message, its output and its progress."""
    monkeypatch.chdir(tmp_path)

    def run(options="", config=LLAMA, name="config.json"):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text, encoding="utf-8-sig")
        words = f"--devices 1 --memory 1GiB --batch {BATCH} --length 16 {options}".split()
        monkeypatch.setattr(sys, "argv", ["mstorch", "plan", name, *words])
        try:
            status = _cli.main()
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


def test_plans_fit_and_come_quickest_first(plan, tmp_path):
    (folder := tmp_path / "<b>").mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    options = f"--devices 2 --memory 1.5MiB --json --top 9 --html page.html --machine {MACHINE}"
    status, printed, progress = plan(options, name="<b>")
    answer = json.loads(printed)
    plans, times = answer["plans"], [each["seconds"] for each in answer["plans"]]
    assert status is None and "tracing tp_size=2" in progress and times == sorted(times)
    assert all(each["memory"] <= 1.5 * 2**20 for each in plans)
    assert any(each["recompute"] or each["micro_batches"] > 1 for each in plans)
    assert {each["dp_size"] * each["tp_size"] * each["pp_size"] for each in plans} == {2}
    assert {*answer["machine"]["nominal"]} == {"network_bandwidth", "ranks_per_host"}
    page = (tmp_path / "page.html").read_text()
    assert "<b>" not in page and "&lt;b&gt;" in page and page.count("<pre>") == len(plans)
    assert "Nominal, not measured: network_bandwidth, ranks_per_host." in page


def test_if_nothing_fits_it_says_how_many_devices_would(plan):
    config = {"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 4, "vocab_size": 64}
    status, printed, _ = plan("--memory 2.4MiB --json", config)
    answer = json.loads(printed)
    assert status == 3 and not answer["plans"] and answer["smallest"]["memory"] > answer["memory"]
    assert answer["enough_devices"] == 4
    status, printed, _ = plan("--memory 2.4MiB --devices 4", config)
    assert status is None and "mstorch.parallelize(model, {}" in printed
    assert "Times are nominal" in printed and "has no tp_plan" in printed


@pytest.mark.parametrize(
    ("options", "config", "said"),
    [
        ("--devices 0", LLAMA, "--devices: takes a whole number from 1 to 16384"),
        ("--memory 80", LLAMA, "such as 80GiB"),
        ("--machine tpu", LLAMA, "'tpu' is not 'cpu' or 'gpu'"),
        ("--machine config.json", LLAMA, "lacks the format"),
        ("--html missing/page.html", LLAMA, "cannot write a page"),
        ("--devices 11", LLAMA, "each of 11 devices a share of a batch of 8"),
        ("", "{", "It is not JSON"),
        ("", "[1]", 'no "model_type"'),
        ("", {"model_type": "lama"}, "has no model_type 'lama'"),
        ("", LLAMA | {"hidden_size": "32"}, "hidden_size"),
        ("", LLAMA | {"num_hidden_layers": 10**9}, "the most that are planned is 1024"),
        ("", {"model_type": "gpt2", "n_layer": 1, "n_positions": 8}, "a table of 8 positions"),
    ],
)
def test_bad_input(plan, options, config, said):
    status, printed, errors = plan(options, config)
    assert status and not printed and said in f"{status} {errors}"


def test_a_missing_file_is_not_looked_up_on_the_hub(plan):
    assert "no such file" in plan(name="models/llama.json")[0]


def test_a_loop_over_tokens_is_refused(plan, monkeypatch):
    monkeypatch.setattr(trace, "MOST_OPERATORS", 20)
    assert "stops after 20 operators" in plan()[0]
