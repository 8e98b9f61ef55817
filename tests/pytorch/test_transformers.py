"""Transformers under `parallelize`: Hugging Face's, tiny and with random weights, and torch's."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mstorch as ms
from mstorch._runtime.dispatch import OpPlan, entry
from mstorch._runtime.dispatch.op_plan import OpPlans
from mstorch._runtime.state import caches, current
from pytorch.test_parallelize import X, compare, gradients, traffic
from pytorch.tiny_models import GPT2_PLAN, IDS, MASK, fine_tuned, gpt2, llama
from support import PROGRAMS, close, cut, kinds, launch, normal, on_ranks, whole


def everything(model):
    logits = model(IDS, attention_mask=MASK).logits
    tokens = model.eval().generate(IDS, attention_mask=MASK, max_new_tokens=3, do_sample=False)
    return [logits, tokens, *fine_tuned(model, 2)]


@pytest.mark.parametrize(
    "options, world, tp_size",
    [
        ({"heads": 9, "groups": 3}, 2, None),
        ({"heads": 4, "groups": 2, "attn_implementation": "eager"}, 4, 2),
        ({"heads": 4, "groups": 1, "tie_word_embeddings": False}, 3, None),
    ],
)
def test_llama(options, world, tp_size):
    model = llama(**options)
    compare(everything, model, model.tp_plan, world, tp_size, atol=1e-4)


@pytest.mark.parametrize("attention, world, tp_size", [("sdpa", 4, 2), ("eager", 3, None)])
def test_gpt2(attention, world, tp_size):
    compare(everything, gpt2(attn_implementation=attention), GPT2_PLAN, world, tp_size, atol=1e-4)


def step_traffic(model, plan, world):
    def run():
        net = ms.parallelize(copy.deepcopy(model), plan)
        with ms.record() as step:
            net(IDS, labels=IDS).loss.backward()
        with ms.record() as tokens:
            out = net.eval().generate(IDS, attention_mask=MASK, max_new_tokens=3)
        assert out.sharding.counts == (1, 1)  # One rank alone may decode it.
        assert not [op.name for op in step.ops + tokens.ops if op.fallback]
        shares = [p.to_local().numel() / p.numel() for p in net.parameters() if p.ndim == 2]
        return Counter(kinds(step)), Counter(c.kind for c in tokens.collectives), shares

    return ms.simulate(run, world)[0]


def test_llama_communicates_as_megatron_does():
    model = llama(9, 3)
    step, tokens, shares = step_traffic(model, model.tp_plan, 3)
    # Two for each layer, and one for the embedding or the head.
    sums = {("forward", "all_reduce"): 5, ("backward", "all_reduce"): 5}
    assert step == {**sums, ("forward", "all_gather"): 1}
    assert tokens == {"all_reduce": 3 * 5, "all_gather": 3}
    assert set(shares) == {1 / 3}
    # With the logits left sharded, the loss exchanges two numbers or so for each token.
    step, *_ = step_traffic(model, {**model.config.base_model_tp_plan, "lm_head": "colwise"}, 3)
    assert step == {**sums, ("forward", "all_reduce"): 7}


def test_a_fused_projection_costs_one_all_to_all():
    model = gpt2()
    del model.transformer.wpe.weight
    model.transformer.wpe.weight = torch.tensor(normal(32, 16))
    step, _, shares = step_traffic(model, GPT2_PLAN, 2)
    assert step["forward", "all_to_all"] == step["backward", "all_to_all"] == 2
    assert (step["forward", "all_reduce"], step["backward", "all_reduce"]) == (7, 5)
    assert sum(step.values()) == 16 and max(shares) < 0.51


@pytest.mark.parametrize("make", [gpt2, llama])
def test_dropout_and_recomputation_do_not_depend_on_the_sharding(make):
    model = make(dropout=0.2)
    model.gradient_checkpointing_enable()

    def run(tp_size=None):
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan or GPT2_PLAN, tp_size)
        torch.manual_seed(1)
        return whole(fine_tuned(net, 1))

    (want,) = ms.simulate(run, 1)
    for got in ms.simulate(lambda: run(2), 4):
        close(got, want, atol=1e-4)
    assert abs(want[0] - model.eval()(IDS, attention_mask=MASK, labels=IDS).loss.item()) > 1e-3


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"do_sample": True, "top_p": 0.9}, {"cache_implementation": "static"}],
)
def test_other_ways_to_generate(options):
    def program(model):
        torch.manual_seed(1)
        return model.eval().generate(IDS, attention_mask=MASK, max_new_tokens=3, **options)

    model = llama(layers=1)
    compare(program, model, model.tp_plan, 4, 2)


def test_save_pretrained_and_load_onto_meta(tmp_path):
    model = llama(layers=1)

    def save():
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan)
        if state := ms.parallel.full_state_dict(net, rank=0):
            net.save_pretrained(tmp_path, state_dict=state)

    def load():
        with torch.device("meta"):
            net = type(model)(model.config)
        ms.checkpoint.load(tmp_path, ms.parallelize(net, net.tp_plan))
        assert net.lm_head.weight is net.model.embed_tokens.weight
        assert net.lm_head.weight.to_local().untyped_storage().nbytes() == 17 * 16 * 4
        return whole(net(IDS).logits)

    ms.simulate(save, 2)
    close(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    for got in ms.simulate(load, 3):
        close(got, model(IDS).logits)


def test_explain_a_meta_model_and_verify_a_real_one():
    ms.set_auto_parallel_context(device_num=4)
    with torch.device("meta"):
        model = llama()
    planned = ms.explain(ms.parallelize(model, model.tp_plan, 2), IDS)
    assert Counter(c.kind for c in planned.collectives) == {"all_reduce": 5, "all_gather": 1}
    model = llama(layers=1)
    batch = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS}
    assert ms.verify(ms.parallelize(model, model.tp_plan, 2), **batch).ok


@pytest.mark.parametrize("kind", ["causal", "bool", "float"])
def test_attention_with_dropout_has_torch_s_meaning(kind):
    q, k, v = (torch.tensor(normal(2, h, 5, 4, seed=i)) for i, h in enumerate((6, 3, 3)))
    visible = torch.tensor(normal(2, 1, 5, 5)) > 0
    visible[0, 0, 0] = False
    added = torch.tensor(normal(2, 1, 5, 5)).masked_fill(~visible, -torch.inf)
    mask = {"causal": None, "bool": visible, "float": added}[kind]

    def attend(q, k, v, rate):
        return F.scaled_dot_product_attention(q, k, v, mask, rate, mask is None, enable_gqa=True)

    for got in on_ranks(lambda: attend(*(cut(t, 2, 2, 1, 1) for t in (q, k, v)), 1e-9), 4):
        close(got, attend(q, k, v, 0.0))


TORCH_PLAN = {"*_attn": "colwise", "*.out_proj": "rowwise", "linear1": "colwise", "*2": "rowwise"}


def test_torch_s_encoder_layer():
    net = nn.TransformerEncoderLayer(6, 2, 10, dropout=0, batch_first=True)

    def program(net):
        results = gradients(net)
        with torch.no_grad():
            return [*results, net.eval()(X)]

    compare(program, net, TORCH_PLAN, 4, 2)
    assert Counter(c.kind for c in traffic(net, TORCH_PLAN, 2).collectives) == {
        "all_reduce": 4,
        "all_to_all": 2,
    }


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"add_bias_kv": True}])
def test_multihead_attention(options):
    memory, padding = torch.tensor(normal(4, 3, 6)), torch.tensor(normal(4, 3)) > 1
    later = torch.ones(5, 5, dtype=torch.bool).triu(1)
    each = torch.tensor(normal(12, 5, 3))

    def program(net):
        results = [
            *net(X, memory, memory * 2, key_padding_mask=padding),
            *net(X, memory, memory, attn_mask=each, average_attn_weights=False),
            net(X, X, X, attn_mask=later, need_weights=False, is_causal=True)[0],
            *net(X, X, X, attn_mask=later),
        ]
        sum(t.square().sum() for t in results).backward()
        return [*results, *(p.grad for p in net.parameters())]

    net = nn.MultiheadAttention(6, 3, batch_first=True, **options)
    compare(program, net, {"": "colwise", "out_proj": "rowwise"}, 4, 2, atol=1e-4)


@pytest.mark.slow
def test_in_real_processes(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    model = llama(9, 3)
    letters = {letter: i + 3 for i, letter in enumerate("abcdefghijklmnopqrstuvwxyz ,.")}
    tokenizer = Tokenizer(models.BPE({"<a>": 0, "<b>": 1, "<c>": 2, **letters}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    printed = launch(2, PROGRAMS / "in_torch_projects.py", tmp_path).stdout
    assert "those of one device" in printed
    tuned = type(model).from_pretrained(tmp_path / "tuned")
    assert 0 < (tuned.lm_head.weight - model.lm_head.weight).abs().max() < 1e-3


def sent(plan):
    return [(c.kind, c.bytes, c.source) for c in plan.collectives]


@pytest.mark.parametrize(
    "batch",
    [{"attention_mask": MASK}, {"attention_mask": torch.ones(4, 6)}, {"use_cache": False}],
)
def test_explain_shows_the_real_call_of_an_ordinary_batch(batch):
    model = llama(layers=1)

    def run():
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan, 2)
        planned = ms.explain(net, input_ids=IDS, labels=IDS, **batch) if current().index < 1 else 0
        with ms.record() as real:
            net(input_ids=IDS, labels=IDS, **batch)
        return planned, real

    planned, real = ms.simulate(run, 4)[0]
    attention = [[op.inputs for op in p.ops if "attention" in op.name] for p in (planned, real)]
    assert sent(planned) == sent(real) and attention[0] == attention[1] != []


def test_explain_leaves_a_cache_as_it_was():
    model = llama(layers=1)

    def run():
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan)
        cache = net(IDS[:, :5]).past_key_values
        ms.explain(net, IDS[:, 5:], past_key_values=cache)
        return whole(net(IDS[:, 5:], past_key_values=cache).logits)

    close(ms.simulate(run, 2)[0], model(IDS).logits[:, 5:])


@pytest.mark.filterwarnings("error:.*without a search")
def test_auto_meets_a_limit_on_a_padded_batch():
    model = llama(layers=1)
    weights = sum(p.nbytes for p in model.parameters())

    def run():
        ms.parallel.set_cost_model_context(device_memory_capacity=3 * weights)
        net = ms.parallelize(copy.deepcopy(model), "auto")
        loss = net(IDS[:1], attention_mask=MASK[:1], labels=IDS[:1]).loss
        return loss.item(), sum(p.to_local().nbytes for p in net.parameters())

    want = model(IDS[:1], attention_mask=MASK[:1], labels=IDS[:1]).loss.item()
    for loss, held in ms.simulate(run, 2):
        assert loss == pytest.approx(want, rel=1e-5) and held < 0.75 * weights


@pytest.mark.parametrize("chunk", [None, 6])  # With chunks, it is allocated before the first call.
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_static_cache_is_sharded_by_head(mode, chunk):
    model, how = llama(layers=1).eval(), {"max_new_tokens": 3, "return_dict_in_generate": True}
    static = {"cache_implementation": "static", "disable_compile": True}
    static["prefill_chunk_size"] = chunk

    def run():
        net = ms.parallelize(copy.deepcopy(model), model.tp_plan, 2)
        with mode(), ms.record() as plan:
            out = net.generate(IDS, attention_mask=MASK, **static, **how)
        layer = out.past_key_values.layers[0]
        assert layer.keys.sharding.counts == layer.values.sharding.counts == (2, 2, 1, 1)
        assert not [c for c in plan.collectives if c.source.startswith("cache_utils")]
        return out.sequences.tolist()

    want = model.generate(IDS, attention_mask=MASK, **how).sequences.tolist()
    assert ms.simulate(run, 4) == [want] * 4


def test_a_preallocated_cache_adds_no_collective():
    model = llama(layers=2).eval()
    from transformers import StaticCache

    def decoded(net):
        cache = StaticCache(model.config, 8)
        cache.early_initialization(len(IDS), 2, 4, torch.float32, IDS.device)
        with torch.no_grad():
            planned = ms.explain(net, IDS[:, :5], past_key_values=cache) if net is not model else 0
            net(IDS[:, :5], past_key_values=cache)
            with ms.record() as plan:
                logits = net(IDS[:, 5:], past_key_values=cache).logits
        return whole([logits, cache.layers[1].values]), plan, planned

    def run():
        values, *plans = decoded(ms.parallelize(copy.deepcopy(model), model.tp_plan))
        # Two for each layer, and one each for the embedding and the head.
        assert [len(plan.collectives) for plan in plans] == [6, 6]
        return values

    close(ms.simulate(run, 2)[0], decoded(model)[0])


def test_each_sequence_length_is_planned_once(monkeypatch):
    model, built, slow, make = llama(layers=1), Counter(), Counter(), OpPlan.__init__
    monkeypatch.setattr(caches, "CACHE_LIMIT", 128)  # Two lengths fill that.
    monkeypatch.setattr(OpPlan, "__init__", lambda p, r, *a: built.update([r]) or make(p, r, *a))
    monkeypatch.setattr(entry, "usual_form", lambda func, *_: slow.update([(current(), func)]))

    def run():
        net, rank, counts = ms.parallelize(copy.deepcopy(model), model.tp_plan), current(), []
        for length in [*range(3, 11)] * 2:
            ids = IDS.repeat(1, 2)[:, :length]
            net(ids, labels=ids).loss.backward()
            counts.append((built[rank], sum(n for (r, _), n in slow.items() if r is rank)))
        return counts, rank.caches[OpPlans].limit, rank.caches[entry.DispatchCache].limit

    for counts, *limits in ms.simulate(run, 2):
        each = counts[7][0] - counts[6][0]
        assert each > 20 and min(limits) > 400 * each
        assert counts[7][0] == counts[-1][0]
        assert counts[-1][1] - counts[-2][1] <= 2  # calls that leave the cached path


def test_a_new_tensor_with_a_view_is_not_sharded_by_a_write():
    class Net(nn.Linear):
        def forward(self, x):
            lone, viewed = x.new_zeros(4, 7, 6), torch.zeros(4, 7, 6, device=x.device)
            view = viewed[1:]
            lone[:, 2:] = viewed[:, 2:] = super().forward(x).detach()
            return lone, view

    def program(net):
        lone, view = net(X)
        assert not hasattr(lone, "sharding") or lone.sharding.counts == (1, 1, 2)
        return [lone, view]

    compare(program, Net(6, 6), {"": "colwise"}, 2, None)


def test_vmap_may_read_a_sharded_mask():
    class Net(nn.Linear):
        def forward(self, x, ids):
            rows = torch.arange(len(ids), device=x.device)
            return super().forward(x).sum() * torch.vmap(lambda row: (ids * row).add_(1))(rows)

    compare(lambda net: [net(X, IDS)], Net(6, 6), {}, 2, None)
    ms.set_auto_parallel_context(device_num=2)
    assert ms.explain(ms.parallelize(Net(6, 6), {}), X, IDS).collectives


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_refused_by_name():
    from torch.nn.attention.flex_attention import flex_attention

    def run():
        q = cut(torch.tensor(normal(2, 2, 8, 16)), 1, 2, 1, 1)
        with pytest.raises(ms.ParallelError, match=r"flex_attention at test_transformers.*sdpa"):
            flex_attention(q, q, q)

    on_ranks(run, 2)
