"""PEFT and other changes to a Hugging Face model, before and after `parallelize`."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import mstorch as ms
from hf.test_loading import T, files, hf, share
from pytorch.tiny_models import IDS, fine_tuned, llama
from support import close, whole

peft = pytest.importorskip("peft")

SIZES = [{}, {"fsdp_size": 2}, {"fsdp_size": 2, "local_batches": True}]


def compare(program, model, sizes, world=2):
    """`program(model, shard)` gives the same whether `shard` parallelizes or does nothing."""

    def run(shard):
        torch.manual_seed(1)
        return whole(program(copy.deepcopy(model), shard))

    want = run(lambda net: net)
    for got in ms.simulate(lambda: run(lambda m: ms.parallelize(m, m.tp_plan, **sizes)), world):
        close(got, want, atol=1e-4)


def lora(model, **options):
    targets = {"target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(r=2, init_lora_weights=False, **targets | options)
    return peft.get_peft_model(model, config)


def tokens(model):
    return model.generate(input_ids=IDS, max_new_tokens=2, do_sample=False)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("first", ["peft", "parallelize"])
def test_adapters_train_save_load_and_merge(first, sizes, tmp_path):
    def program(base, shard):
        other, head = copy.deepcopy(base), {"modules_to_save": ["lm_head"]}
        model = shard(lora(base, **head)) if first == "peft" else lora(shard(base), **head)
        results = [*whole(fine_tuned(model, 2)), tokens(model)]
        folder = tmp_path / ("one" if share(model) == 1 else "many")
        assert share(model) == 1 or share(model) < 0.6
        model.save_pretrained(folder)
        load = peft.PeftModel.from_pretrained
        other = shard(load(other, folder)) if first == "peft" else load(shard(other), folder)
        model.load_adapter(folder, "default")
        results += [other(IDS).logits, model(IDS).logits]
        merged = model.merge_and_unload()
        merged.save_pretrained(folder / "merged")
        return [
            *results,
            merged(IDS).logits,
            tokens(merged),
            *fine_tuned(merged.requires_grad_(), 1),
        ]

    compare(program, llama(layers=1, tie_word_embeddings=False), sizes, 4 if sizes else 2)
    for part in (".", "merged"):
        got, want = (files(tmp_path / name / part) for name in ("many", "one"))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sizes", SIZES[::2], ids=str)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_dora_and_an_adapter_on_the_tied_table(sizes):
    def program(base, shard):
        model = lora(shard(base), use_dora=True, target_modules=["embed_tokens", "o_proj"])
        return [*whole(fine_tuned(model, 1)), model.merge_and_unload(safe_merge=True)(IDS).logits]

    compare(program, llama(layers=1), sizes)


def test_from_pretrained_opens_an_adapter_s_folder(tmp_path):
    llama(layers=1).save_pretrained(tmp_path / "base")
    model = lora(T.AutoModelForCausalLM.from_pretrained(tmp_path / "base"))
    model.save_pretrained(tmp_path / "in")

    def run():
        net = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path / "in", fsdp_size=2)
        close(net(IDS).logits, model(IDS).logits, atol=1e-4)
        net.save_pretrained(tmp_path / "out")

    ms.simulate(run, 2)
    torch.testing.assert_close(files(tmp_path / "out"), files(tmp_path / "in"))


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_resized_embeddings_follow_the_plan(tied, sizes):
    def program(model, shard):
        shard(model)(IDS)
        before = share(model)
        model.resize_token_embeddings(58)
        results = fine_tuned(model, 2)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
        assert share(model) < before + 0.02
        return results

    compare(program, llama(layers=1, tie_word_embeddings=tied), sizes, 4 if sizes else 2)


@pytest.mark.parametrize("first", ["wrapper", "parallelize"])
def test_the_plan_sees_through_checkpoint_wrappers(first):
    def program(model, shard):
        model.config.use_cache = False
        model = shard(model) if first == "parallelize" else model
        layer = model.model.layers[0]
        layer.mlp.up_proj = checkpoint_wrapper(layer.mlp.up_proj)
        model.model.layers[0] = checkpoint_wrapper(layer)
        results = fine_tuned(shard(model) if first == "wrapper" else model, 1)
        assert (
            share(layer.mlp) == share(layer.self_attn) == share(model.lm_head)
            or share(model) < 0.53
        )
        return results

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "parallelize at")
        compare(program, llama(layers=1), {})


def test_a_plan_that_shards_less_than_it_names_says_so():
    def plan(change):
        change(model := llama())
        return ms.parallelize(model, model.tp_plan)

    def wrap(holder, name):
        setattr(holder, name, nn.Sequential(getattr(holder, name)))

    with pytest.warns(UserWarning, match=r"does not shard 'model.layers.1.mlp.up_proj'"):
        plan(lambda model: wrap(model.model.layers[1].mlp, "up_proj"))
    with pytest.warns(UserWarning, match=r"does not shard 'model.layers.0.mlp.0.down_proj', or 2"):
        plan(lambda model: wrap(model.model.layers[0], "mlp"))
    with pytest.raises(ms.StrategyError, match="would shard nothing"):
        plan(lambda model: setattr(model, "_tp_plan", {"blocks.*.fc": "colwise"}))
