"""Fine-tune a Hugging Face language model with `Trainer`. No rank ever holds all of its weights.

    pip install ".[hf]"
    mstorch run -n 4 examples/fine_tune.py --tp-size 2 --fsdp-size 2 [--lora] [--text FILE]

The same command goes on from the last checkpoint of a job that was killed. Run with plain `python`
and without sizes, it prints the same losses on one device.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

from mstorch import hf
from mstorch.communication import get_group_size, get_rank

TEXT = " ".join(f"The square of {n} is {n * n}, and its cube is {n**3}." for n in range(200))


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 text; by default one about squares")
    parser.add_argument("--save", default="fine_tuned", help="for checkpoints and the result")
    parser.add_argument("--lora", action="store_true", help="train adapters, and merge them")
    parser.add_argument("--tp-size", type=int, help="ranks that share a batch; by default the rest")
    parser.add_argument("--fsdp-size", type=int, default=1, help="replicas that share the weights")
    parser.add_argument("--batch", type=int, default=4, help="rows of a step, over all replicas")
    parser.add_argument("--length", type=int, default=32, help="tokens in a row")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--save-steps", type=int, default=3)
    return parser.parse_args(arguments)


def say(text: str) -> None:
    if get_rank() == 0:
        print(text, flush=True)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    set_seed(0)
    sizes = {"tp_size": options.tp_size, "fsdp_size": options.fsdp_size}
    model = hf.from_pretrained(AutoModelForCausalLM, options.model, dtype=torch.float32, **sizes)
    held = sum(p.untyped_storage().nbytes() for p in model.parameters())
    say(f"A rank holds {held / sum(p.nbytes for p in model.parameters()):.1%} of the weights.")
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8") if options.text else TEXT
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    rows = [row for row in tokens.split(options.length) if len(row) == options.length]
    replicas = get_group_size() // options.tp_size if options.tp_size else options.fsdp_size
    if not rows or replicas < 1 or options.batch % replicas:
        raise SystemExit("The text must fill a row, and the number of replicas divide --batch.")
    args = TrainingArguments(
        options.save,
        per_device_train_batch_size=options.batch // replicas,
        learning_rate=1e-3 if options.lora else 5e-5,
        max_steps=options.steps,
        logging_steps=1,
        save_steps=options.save_steps,
        save_total_limit=2,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = hf.Trainer(model, args, default_data_collator, data, processing_class=tokenizer)
    has_checkpoint = any(Path(options.save).glob("checkpoint-*/trainer_state.json"))
    trainer.train(resume_from_checkpoint=has_checkpoint)
    losses = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    say(f"losses: {' '.join(f'{loss:.4f}' for loss in losses)}")

    (model.merge_and_unload() if options.lora else model).save_pretrained(options.save)
    if get_rank() == 0:
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
