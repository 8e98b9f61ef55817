"""Hugging Face models under capture."""

import pytest
import torch

import mstorch as ms
from capture.twice import twice
from pytorch import tiny_models
from pytorch.tiny_models import IDS, MASK


def test_generate_with_a_static_cache():
    def program(capture):
        model = tiny_models.llama().eval()
        model = capture(ms.parallelize(model, model.tp_plan))
        options = {"max_new_tokens": 7, "min_new_tokens": 7, "cache_implementation": "static"}
        options |= {"output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
        device = model.device
        found = [
            model.generate(ids.to(device), attention_mask=MASK.to(device), **options)
            for ids in (IDS, IDS.flip(1))
        ]
        return [[out.sequences, list(out.logits)] for out in found]

    twice(program, runs=1 + 3 + 1)


def test_a_cache_that_grows_is_named():
    def program(capture):
        model = tiny_models.llama(layers=1).eval()
        model = capture(ms.parallelize(model, model.tp_plan))
        return model.generate(IDS.to(model.device), max_new_tokens=5, min_new_tokens=5)

    twice(program, runs=5, warns="a cache that grows")


def test_experts_stay_eager():
    def program(capture):
        model = tiny_models.mixtral(num_hidden_layers=1).eval()
        model = capture(ms.parallelize(model, {}, ep_size=2))
        with torch.no_grad():
            return [model(IDS.roll(i // 3), use_cache=False).logits for i in range(4)]

    twice(program, runs=4, warns="not captured")


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"tp_size": 1, "fsdp_size": 2}, {"pp_size": 2}])
def test_a_training_step_with_a_mask(sizes):
    def program(capture):
        model = tiny_models.llama(dropout=0.1).train()
        model = ms.parallelize(model, model.tp_plan, **sizes)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)

        @capture
        def step(batch):
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss

        batches = [IDS.roll(i, 1) for i in range(5)]
        losses = [step({"input_ids": x, "labels": x, "attention_mask": MASK}) for x in batches]
        return [losses, list(model.parameters())]

    twice(program)


def test_the_model_alone_in_an_ordinary_loop():
    def program(capture):
        model = tiny_models.gpt2(dropout=0.1)
        return tiny_models.fine_tuned(capture(ms.parallelize(model, tiny_models.GPT2_PLAN)), 5)

    twice(program, tolerance=1e-5)
