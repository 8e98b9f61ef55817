"""Fine-tune an unmodified Hugging Face language model on a text, with its weights sharded.

    pip install transformers
    mstorch run -n 2 examples/fine_tune.py [--model NAME] [--text FILE] [--tp-size N] [--save DIR]

With --check, every rank also trains the whole model, and compares.
"""

from __future__ import annotations

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mstorch as ms
from mstorch.communication import get_rank, init

TEXT = "A strategy says where the work runs, and never changes the result. " * 40
GPT2_PLAN = {  # GPT-2 brings no plan of its own.
    "*.c_attn": "colwise",
    "*.c_fc": "colwise",
    "*.c_proj": "rowwise",
    "lm_head": "colwise",
}
BATCH, LENGTH = 2, 32


def fine_tune(model: Any, tokens: torch.Tensor, steps: int) -> dict[str, Any]:
    """Plain PyTorch. The model stays in eval mode: torch would draw other dropout masks."""
    prompt = tokens[None, :8]
    greedy = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 12, "do_sample": False}

    @torch.no_grad()
    def probe() -> dict[str, torch.Tensor]:
        return {"logits": model(prompt).logits, "tokens": model.generate(prompt, **greedy)[0]}

    before = probe()
    batches = tokens[: len(tokens) // (BATCH * LENGTH) * BATCH * LENGTH].view(-1, BATCH, LENGTH)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5), []
    for step in range(steps):
        ids = batches[step % len(batches)]
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return {"before": before, "losses": losses, "after": probe()}


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 text; by default one repeated sentence")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--tp-size", type=int, help="ranks that share one copy; by default all")
    parser.add_argument("--save", type=Path, help="a folder for save_pretrained")
    parser.add_argument("--check", action="store_true", help="compare with one device")
    options = parser.parse_args(arguments)
    init()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else TEXT
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < BATCH * LENGTH:
        parser.error(f"the text has {len(tokens)} tokens, and a batch needs {BATCH * LENGTH}")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    alone = copy.deepcopy(model) if options.check else None

    ms.parallelize(model, model.tp_plan or GPT2_PLAN, options.tp_size)

    held = sum(p.untyped_storage().nbytes() for p in model.parameters())
    say(f"A rank holds {held / sum(p.nbytes for p in model.parameters()):.1%} of the weights.")
    got = fine_tune(model, tokens.to(model.device), options.steps)
    say(f"before: {tokenizer.decode(got['before']['tokens'])!r}")
    say(f"losses: {' '.join(f'{loss:.4f}' for loss in got['losses'])}")
    say(f"after:  {tokenizer.decode(got['after']['tokens'])!r}")
    if alone is not None:
        want = fine_tune(alone, tokens, options.steps)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=5e-4, check_device=False)
        error = float(
            (got["after"]["logits"] - want["after"]["logits"].to(model.device)).abs().max()
        )
        say(f"Tokens and losses are those of one device, and the last logits within {error:.0e}.")
    if options.save and (state := ms.parallel.full_state_dict(model, rank=0)):
        model.save_pretrained(options.save, state_dict=state)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
