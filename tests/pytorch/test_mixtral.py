"""Hugging Face's mixtures of experts under `ep_size`, against one device."""

import copy

import pytest
import torch

import mstorch as ms
from mstorch.parallel import data_shard
from support import close, whole

from .small_net import held_bytes, on_ranks
from .tiny_models import IDS, MASK, fine_tuned, mixtral

T = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*expert")


def share(model):
    stack = model.model.layers[0].mlp.experts.down_proj
    return held_bytes([stack]) / (stack.numel() * stack.itemsize)


@pytest.mark.parametrize(
    ("implementation", "world", "sizes", "held"),
    [
        ("grouped_mm", 4, {"tp_size": 2, "ep_size": 4}, 1 / 4),
        ("eager", 4, {"tp_size": 1, "ep_size": 2, "fsdp_size": 2}, 1 / 4),
        ("batched_mm", 2, {"ep_size": 2}, 1 / 2),
        ("grouped_mm", 2, {}, 1 / 2),
    ],
)
def test_training_with_the_auxiliary_loss(implementation, world, sizes, held):
    model = mixtral(output_router_logits=True, router_aux_loss_coef=0.5, num_hidden_layers=1)
    model.set_experts_implementation(implementation)
    if "fsdp_size" in sizes:
        model.gradient_checkpointing_enable()
    want = whole(fine_tuned(copy.deepcopy(model), 2))
    results = on_ranks(lambda m: [fine_tuned(m, 2), share(m)], model, world, model.tp_plan, **sizes)
    for got in results:
        close(got, [want, held], atol=1e-4)


@pytest.mark.parametrize(
    "sizes",
    [
        {"tp_size": 2},
        {"tp_size": 1, "local_batches": True},
        {"tp_size": 2, "fsdp_size": 2, "local_batches": True},
    ],
)
def test_generate_also_when_replicas_stop_at_other_times(sizes):
    def tokens(net, index):
        prompt = {
            "input_ids": IDS[index:].to(net.device),
            "attention_mask": MASK[index:].to(net.device),
        }
        return net.generate(**prompt, max_new_tokens=1 + index, do_sample=False).tolist()

    def program(net):
        index = data_shard(net)[0] if "local_batches" in sizes else 2
        assert tokens(net, index) == want[index]

    model = mixtral().eval()
    want = [tokens(model, index) for index in range(4)]
    on_ranks(program, model, 4, model.tp_plan, ep_size=4, **sizes)


def test_loading_and_saving(tmp_path):
    hf = pytest.importorskip("mstorch.hf")
    (model := mixtral().eval()).save_pretrained(tmp_path / "in")

    def program():
        net = hf.from_pretrained(T.AutoModelForCausalLM, tmp_path / "in", tp_size=1, ep_size=2)
        net.save_pretrained(tmp_path / "out")
        return whole([net(IDS).logits, share(net)])

    for got in ms.simulate(program, 2):
        close(got, [model(IDS).logits, 0.5])
    saved = T.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("sizes", [{}, {"ep_size": 8}, {"tp_size": 1, "ep_size": 8}])
def test_a_layer_of_8x7b_sends_little_for_a_decoded_token(sizes):
    ms.set_auto_parallel_context(device_num=8)
    with torch.device("meta"):
        model = T.MixtralForCausalLM(T.MixtralConfig(num_hidden_layers=1)).bfloat16()
    experts = sum(weight.nbytes for weight in model.model.layers[0].mlp.experts.parameters())
    others = sum(weight.nbytes for weight in model.parameters()) - experts
    ms.parallelize(model, model.tp_plan, **sizes)
    plan = ms.explain(model, torch.zeros(1, 1, dtype=torch.long), strict=True)
    assert 0 < plan.bytes_per_rank < 100 * 2**10
    assert plan.parameter_bytes_per_rank <= others + experts / 8


@pytest.mark.slow
def test_an_adapter_on_the_experts_trains_or_is_refused():
    peft = pytest.importorskip("peft")

    def adapted(net):
        torch.manual_seed(1)
        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        config = peft.LoraConfig(
            r=2, target_parameters=stacks, target_modules=[], init_lora_weights=False
        )
        return peft.get_peft_model(net, config)

    def program(net):
        results = fine_tuned(adapted(net), 2)
        assert not net.forward.changes.seen  # or else every call would be checked like a first
        return results

    model = mixtral(num_hidden_layers=1)
    for got in on_ranks(program, model, 2, ep_size=2):
        close(got, fine_tuned(adapted(copy.deepcopy(model)), 2), atol=1e-4)
    for name, value in ("local_batches", True), ("compute_dtype", torch.bfloat16):
        with pytest.raises(ms.ParallelError, match=f"an adapter, which does not work with {name}"):
            on_ranks(program, model, 2, ep_size=2, **{name: value})
