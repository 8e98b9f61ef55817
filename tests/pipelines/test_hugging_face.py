"""Unedited Hugging Face models in stages, alone and with the other kinds of parallelism."""

import copy
import dataclasses
import functools
import random
import weakref

import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

import mstorch as ms
from pipelines.nets import SCHEDULES
from pytorch.tiny_models import GPT2_PLAN, IDS, MASK, fine_tuned, gpt2, llama, mixtral
from support import close, whole

pytestmark = pytest.mark.filterwarnings("ignore:.*follows the schedule")


def same_as_plain(use, model, world, plan=None, **sizes):
    want = whole(use(copy.deepcopy(model)))

    def run():
        return whole(use(ms.parallelize(copy.deepcopy(model), plan or {}, **sizes)))

    for got in ms.simulate(run, world):
        close(got, want, 1e-3, 2e-5)


def padded_step(model):
    """The parts have different numbers of labels, and one has none."""
    ids = torch.randint(3, 51, (6, 9), generator=torch.Generator().manual_seed(1))
    mask = (torch.arange(9) < torch.tensor([[9], [9], [4], [9], [7], [2]])).long()
    labels = ids.masked_fill(mask == 0, -100)
    labels[2:4] = -100
    result = model.train()(ids, attention_mask=mask, labels=labels)
    result.loss.backward()
    return result.loss, result.logits[mask.bool()], [p.grad for p in model.parameters()]


def drawn_sizes(seed, has_experts):
    rng, sizes, world = random.Random(seed), {}, 0
    while not 4 <= world <= 16:
        pp, dp, cp, tp = (
            rng.choice(known) for known in ([1, 2, 2, 2, 4], [1, 2, 3], [1, 2], [1, 2])
        )
        world, stage = pp * dp * cp * tp, dp * cp * tp
        experts = rng.choice([n for n in (1, 2, 4) if stage % n == 0][-2:]) if has_experts else 1
        sizes = {"pp_size": pp, "cp_size": cp, "tp_size": tp, "ep_size": experts}
        sizes |= {"fsdp_size": rng.choice([1, dp, -1]), "micro_batches": rng.randint(1, 3)}
    return world, sizes | {"schedule": rng.choice(SCHEDULES[:: 1 + 2 * (pp > 2)])}


def check_drawn_sizes(seed, build):
    model = build()
    world, sizes = drawn_sizes(seed, hasattr(model, "num_experts"))
    if seed % 3 == 0:
        model.gradient_checkpointing_enable()
    same_as_plain(padded_step, model, world, model.tp_plan if sizes["tp_size"] > 1 else {}, **sizes)


BUILDERS = [
    lambda: llama(layers=4),
    lambda: mixtral(num_hidden_layers=4, output_router_logits=True),
]


@pytest.mark.parametrize("build", BUILDERS, ids=["llama", "mixtral"])
@pytest.mark.parametrize(
    "seed", [9, *(pytest.param(s, marks=pytest.mark.slow) for s in (0, 2, 5, 8))]
)
def test_any_sizes_of_the_five_kinds(seed, build):
    check_drawn_sizes(seed, build)


def test_fine_tuning_with_tied_weights():
    same_as_plain(lambda model: fine_tuned(model, 3), gpt2(), 4, GPT2_PLAN, pp_size=2)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_hooks_collect_the_outputs_of_all_stages(schedule):
    def use(model):
        options = {"output_attentions": True, "output_hidden_states": True}
        results = [model.train()(IDS, attention_mask=MASK, labels=IDS, **options) for _ in range(2)]
        return [(result.loss, result.attentions, result.hidden_states) for result in results]

    same_as_plain(
        use, llama(layers=4, attn_implementation="eager"), 2, pp_size=2, schedule=schedule
    )


def test_the_callers_count_of_labels_holds_for_the_whole_batch():
    def use(model):
        return model(IDS, labels=IDS.masked_fill(MASK == 0, -100), num_items_in_batch=40).loss

    same_as_plain(use, llama(), 2, pp_size=2, micro_batches=3)


def test_an_encoder_and_a_decoder_without_a_cache():
    def use(model):
        result = model(IDS, labels=IDS.masked_fill(MASK == 0, -100), use_cache=False)
        result.loss.backward()
        return result.loss, result.logits, [p.grad for p in model.parameters()]

    sizes = {"vocab_size": 51, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
    config = T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    same_as_plain(use, T5ForConditionalGeneration(config), 2, pp_size=2, micro_batches=3)


@pytest.mark.filterwarnings("error:.*(one stage at work|follows the schedule)")
def test_the_last_stage_keeps_no_logits_that_the_model_does_not_return():
    def run(drops):
        model, logits, kept = copy.deepcopy(start), [], []

        def head(x, head=model.lm_head.forward):
            kept.append(sum(ref() is not None for ref in logits))
            logits.append(weakref.ref((result := head(x)).to_local().untyped_storage()))
            return result

        @functools.wraps(forward := model.forward)
        def without_logits(*args, **kwargs):
            return dataclasses.replace(forward(*args, **kwargs), logits=None)

        model.forward = without_logits if drops else forward
        model.lm_head.forward = head
        ms.parallelize(model, {}, pp_size=2, micro_batches=4)
        (loss := model(ids, labels=ids).loss).backward()
        close(loss, start(ids, labels=ids).loss)
        return kept

    start, ids = llama().train(), torch.randint(51, (4, 5))
    assert ms.simulate(lambda: run(False), 2)[1] == [0, 1, 2, 3]
    assert ms.simulate(lambda: run(True), 2)[1] == [0, 0, 0, 0]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(options):
    def use(model):
        return model.eval().generate(IDS, attention_mask=MASK, max_new_tokens=4, **options)

    model = llama()
    same_as_plain(use, model, 4, model.tp_plan, pp_size=2)


def test_each_stage_keeps_its_own_cache_and_borrows_once():
    model = llama()

    def run():
        net = ms.parallelize(copy.deepcopy(model), {}, pp_size=2).eval()
        with ms.record() as plan:
            out = net.generate(
                IDS, max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True
            )
        cache = out.get("cache") or out["past_key_values"]
        lent = sum("lends" in collective.cause for collective in plan.collectives)
        sizes = [layer.keys.to_local().numel() > 0 for layer in cache.layers]
        return lent, [cache.get_seq_length(i) for i in range(2)], sizes

    assert ms.simulate(run, 2) == [(1, [10, 10], [True, False]), (1, [10, 10], [False, True])]


@pytest.mark.parametrize("first", [False, True])
def test_lora_in_either_order(first):
    peft = pytest.importorskip("peft")
    model = llama()
    model.gradient_checkpointing_enable()

    def run(sizes):
        net = copy.deepcopy(model)
        net = ms.parallelize(net, {}, **sizes) if sizes and not first else net
        torch.manual_seed(0)
        net = peft.get_peft_model(net, peft.LoraConfig(r=2, init_lora_weights=False))
        net = ms.parallelize(net, {}, **sizes) if sizes and first else net
        return whole(fine_tuned(net, 2))

    want = run({})
    for got in ms.simulate(lambda: run({"pp_size": 2}), 2):
        close(got, want, 1e-3, 2e-5)


def test_a_narrow_type_with_fully_sharded_weights():
    model = llama()

    def run(**sizes):
        net = ms.parallelize(copy.deepcopy(model), {}, compute_dtype=torch.bfloat16, **sizes)
        return whole(padded_step(net)[::2])

    (want,) = ms.simulate(run, 1)
    for got in ms.simulate(lambda: run(pp_size=2, fsdp_size=2, cpu_offload=True), 4):
        close(got, want, 5e-2, 2e-2)


def test_loading_and_saving_by_stage(tmp_path):
    transformers, model = pytest.importorskip("transformers"), llama()
    hf = pytest.importorskip("mstorch.hf")
    model.save_pretrained(tmp_path / "before")

    def run():
        net = hf.from_pretrained(type(model), tmp_path / "before", {}, pp_size=2)
        own = [layer.mlp.up_proj.weight.to_local().numel() > 0 for layer in net.model.layers]
        fine_tuned(net, 1)
        net.save_pretrained(tmp_path / "after")
        return own

    assert ms.simulate(run, 2) == [[True, False], [False, True]]
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "after")
    close(list(saved.parameters()), fine_tuned(model, 1)[1:])
