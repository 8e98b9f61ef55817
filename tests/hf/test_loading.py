"""`from_pretrained` and `save_pretrained`, against plain transformers."""

import copy
import json

import pytest
import torch

import mstorch as ms
from mstorch.checkpoint._disk import FileReader
from mstorch.communication import get_rank
from pytorch.tiny_models import GPT2_PLAN, IDS, gpt2, llama
from support import close

T = pytest.importorskip("transformers")
hf = pytest.importorskip("mstorch.hf")
load_file = pytest.importorskip("safetensors.torch").load_file

TEXT = {
    "vocab_size": 51,
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "initializer_range": 0.2,
}
VISION = {**TEXT, "image_size": 8, "patch_size": 4}
EXPERTS = {**TEXT, "num_experts_per_tok": 2, "moe_intermediate_size": 6}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 0}
CONFIGS = {
    "mixtral": lambda: T.MixtralConfig(**TEXT, num_local_experts=3),
    "qwen3_moe": lambda: T.Qwen3MoeConfig(**EXPERTS, num_experts=12),
    "deepseek_v3": lambda: T.DeepseekV3Config(
        **EXPERTS, **LATENT, n_routed_experts=4, n_group=1, topk_group=1
    ),
    "gpt_neox": lambda: T.GPTNeoXConfig(**TEXT),
    "llava": lambda: T.LlavaConfig(
        text_config=T.LlamaConfig(**TEXT), vision_config=T.CLIPVisionConfig(**VISION)
    ),
    "gemma3": lambda: T.Gemma3Config(
        text_config={**TEXT, "head_dim": 4}, vision_config=VISION, mm_tokens_per_image=4
    ),
}


def files(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def same(got, want):
    torch.testing.assert_close(dict(got), dict(want), rtol=0, atol=0)


def share(model):
    weights = list(model.parameters())
    return sum(p.untyped_storage().nbytes() for p in weights) / sum(p.nbytes for p in weights)


@pytest.mark.parametrize("name", CONFIGS)
def test_renamed_and_fused_keys_come_in_and_go_out(name, tmp_path):
    auto = T.AutoModelForImageTextToText if name in ("llava", "gemma3") else T.AutoModelForCausalLM
    auto.from_config(CONFIGS[name]()).save_pretrained(tmp_path / "in", max_shard_size="8KB")
    want = auto.from_pretrained(tmp_path / "in").state_dict()

    def run():
        model = hf.from_pretrained(auto, tmp_path / "in", fsdp_size=2)
        assert share(model) < 0.5 and not model.training
        assert not any(buffer.is_meta for buffer in model.buffers())
        model.save_pretrained(tmp_path / "out", max_shard_size="9KB")
        hf._load.load_weights(model, tmp_path / "out")
        same(ms.parallel.full_state_dict(model), want)

    ms.simulate(run, 4)
    same(files(tmp_path / "out"), files(tmp_path / "in"))
    same(auto.from_pretrained(tmp_path / "out").state_dict(), want)


@pytest.mark.parametrize("name", ["mixtral", "gpt_neox"])
def test_checkpoint_load_follows_the_conversions_too(name, tmp_path):
    (model := T.AutoModelForCausalLM.from_config(CONFIGS[name]())).save_pretrained(tmp_path)

    def run():
        with torch.device("meta"):
            net = type(model)(model.config)
        ms.checkpoint.load(tmp_path, ms.parallelize(net, net.tp_plan))
        same(ms.parallel.full_state_dict(net), model.state_dict())

    ms.simulate(run, 2)


def test_a_rank_reads_only_its_experts(tmp_path, monkeypatch):
    config = T.MixtralConfig(**TEXT | {"intermediate_size": 400}, num_local_experts=4)
    T.MixtralForCausalLM(config).save_pretrained(tmp_path)
    read, counts = FileReader.read_into, [0] * 4

    def counting(self, out, start):
        counts[get_rank()] += len(out)
        read(self, out, start)

    monkeypatch.setattr(FileReader, "read_into", counting)
    ms.simulate(lambda: hf.from_pretrained(T.MixtralForCausalLM, tmp_path, fsdp_size=4), 4)
    assert max(counts) < 0.3 * (tmp_path / "model.safetensors").stat().st_size


def test_any_conversion_can_be_read_box_by_box():
    from mstorch.checkpoint._unread import in_memory, unread

    def convert(a, b):
        fused = torch.cat([torch.stack([a, b], 1), torch.stack([b, a], dim=1)], dim=-1)
        left, right = fused.transpose(0, 2).contiguous().to(torch.float64).split([3, 9])
        shuffled = a.view(2, 2, 6).transpose(0, 1).reshape(4, 6)
        return left, right.chunk(2, 1)[1].squeeze(1), shuffled, torch.cat([a, a.new_zeros(2, 6)])

    a, b = torch.randn(2, 4, 6)
    for got, want in zip(convert(unread(in_memory(a)), unread(in_memory(b))), convert(a, b)):
        box = tuple(slice(1, length) for length in want.shape)
        assert torch.equal(got.stored.read(box), want[box])


@pytest.mark.parametrize("sizes", [{}, {"fsdp_size": 2, "local_batches": True}, {"plan": "auto"}])
def test_a_new_head_has_the_values_that_transformers_draws(sizes, tmp_path):
    llama(layers=1).model.save_pretrained(tmp_path)
    auto, options = T.AutoModelForSequenceClassification, {"num_labels": 3, "dtype": torch.float64}
    torch.manual_seed(5)
    want = auto.from_pretrained(tmp_path, **options)

    def run():
        torch.manual_seed(5 + get_rank())
        model = hf.from_pretrained(auto, tmp_path, **sizes, **options)
        same(ms.parallel.full_state_dict(model), want.state_dict())
        close(model(IDS).logits, want(IDS).logits)

    ms.simulate(run, 2)


@pytest.mark.parametrize("head", ["left out", "equal", "different"])
@pytest.mark.filterwarnings("ignore:The config ties")
def test_tied_weights_and_the_generation_config(head, tmp_path):
    model = llama(layers=1)
    model.generation_config.max_new_tokens = 3
    model.config.save_pretrained(tmp_path), model.generation_config.save_pretrained(tmp_path)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    state["lm_head.weight"] += head == "different"
    if head == "left out":
        del state["lm_head.weight"]
    torch.save(state, tmp_path / "pytorch_model.bin")
    want = T.AutoModelForCausalLM.from_pretrained(tmp_path)

    def run():
        net = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path)
        assert (net.lm_head.weight is net.model.embed_tokens.weight) == (head != "different")
        close(net.generate(IDS), want.generate(IDS))
        net.save_pretrained(tmp_path / "out", max_shard_size="2KB")
        net.save_pretrained(tmp_path / "out", state_dict=net.state_dict())

    ms.simulate(run, 2)
    assert files(tmp_path / "out").keys() == {*state} - {"lm_head.weight" * (head == "equal")}
    assert len(list((tmp_path / "out").glob("model*"))) == 1
    same(T.LlamaForCausalLM.from_pretrained(tmp_path / "out").state_dict(), want.state_dict())


def test_a_model_without_a_plan_says_so(tmp_path):
    (model := gpt2().eval()).save_pretrained(tmp_path)

    def run(*plan):
        net = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path, *plan)
        close(net(IDS).logits, model(IDS).logits, atol=1e-4)
        return share(net)

    with pytest.warns(UserWarning, match="GPT2LMHeadModel has no tp_plan"):
        assert ms.simulate(run, 2) == [1, 1]
    assert max(ms.simulate(lambda: run(GPT2_PLAN), 2)) < 0.7


@pytest.mark.filterwarnings("error:.*has no tp_plan")
@pytest.mark.parametrize("size", ["pp_size", "cp_size", "fsdp_size"])
def test_the_other_sizes_alone_need_no_plan(size, tmp_path):
    (model := gpt2().eval()).save_pretrained(tmp_path)

    def run():
        net = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path, **{size: 2})
        close(net(IDS).logits, model(IDS).logits, atol=1e-4)
        ms.parallelize(other := gpt2(), other.tp_plan, **{size: 2})

    ms.simulate(run, 2)


def test_bad_input(tmp_path):
    llama(layers=1).save_pretrained(tmp_path)
    auto = T.AutoModelForCausalLM
    with pytest.raises(TypeError, match=r"test_loading.py:\d+ takes a class"):
        hf.from_pretrained(str(tmp_path), auto)
    with pytest.raises(ms.ParallelError, match="takes no device_map"):
        hf.from_pretrained(auto, tmp_path, device_map="auto")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        hf.from_pretrained(auto, tmp_path, vocab_size=60)
    grown = hf.from_pretrained(auto, tmp_path, vocab_size=60, ignore_mismatched_sizes=True)
    assert grown(IDS).logits.isfinite().all() and grown.lm_head.weight.shape[0] == 60
    with pytest.raises(ms.checkpoint.CheckpointError, match="embed_tokens"):
        hf._load.load_weights(grown, tmp_path)
    (weights := tmp_path / "model.safetensors").write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(ms.checkpoint.CheckpointError, match=r"model\.safetensors"):
        hf.from_pretrained(auto, tmp_path, dtype=torch.float32)


def test_one_rank_saves_only_a_full_state_dict(tmp_path):
    model = llama(layers=1)

    def run(gathers):
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan)
        state = ms.parallel.full_state_dict(net, rank=0) if gathers else None
        if get_rank() == 0:
            net.save_pretrained(tmp_path, state_dict=state)
        net(IDS)

    with pytest.raises(ms.ParallelError, match=r"test_loading.py:\d+ is saving"):
        ms.simulate(lambda: run(False), 2)
    assert not list(tmp_path.iterdir())
    ms.simulate(lambda: run(True), 2)
    same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"fsdp_size": 2}, {"pp_size": 2}])
@torch.inference_mode()
def test_a_program_that_is_in_inference_mode_from_the_start(sizes, tmp_path):
    model = llama().eval()
    model.save_pretrained(tmp_path)

    def run():
        loaded = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path, **sizes)
        for parallel in (loaded, ms.parallelize(copy.deepcopy(model), model.tp_plan)):
            close(parallel(IDS).logits, want, atol=1e-4)
            close(parallel.lm_head.weight, model.lm_head.weight)

    want = model(IDS).logits
    ms.simulate(run, 2)
