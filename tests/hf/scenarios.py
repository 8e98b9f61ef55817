"""Programs that run with the stock tools on one device, and with ours on four ranks."""

from dataclasses import dataclass
from pathlib import Path

import accelerate
import peft
import torch
import transformers as T
from torch.utils.data import DataLoader, IterableDataset

LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}


@dataclass
class Setup:
    """Without `sizes`, it is one device with the stock tools."""

    root: Path
    name: str
    sizes: dict | None = None
    replicas: int = 1

    @property
    def folder(self):
        return self.root / f"{self.name}_{'one' if self.sizes is None else 'many'}"

    def tool(self, name):
        if self.sizes is None:
            return {"Trainer": T.Trainer, "Accelerator": accelerate.Accelerator}[name]
        from mstorch import hf

        return getattr(hf, name)

    def model(self, cls=T.AutoModelForCausalLM, lora=False, **options):
        torch.manual_seed(0)
        if self.sizes is None:
            model = cls.from_pretrained(self.root / "base", **options)
        else:
            from mstorch import hf

            model = hf.from_pretrained(cls, self.root / "base", **self.sizes, **options)
        return peft.get_peft_model(model, peft.LoraConfig(**LORA)) if lora else model

    def arguments(self, **options):
        usual = {
            "per_device_train_batch_size": 4 // self.replicas,
            "per_device_eval_batch_size": 4 // self.replicas,
            "learning_rate": 0.01,
            "adam_epsilon": 1e-4,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
            "use_cpu": self.sizes is None,  # Ours must find the ranks' device itself.
        }
        return T.TrainingArguments(self.folder, **usual | options)


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(3, 51, (n,), generator=generator)} for n in lengths]


def padded(items):
    """Each batch has its own length."""
    ids = torch.nn.utils.rnn.pad_sequence([item["input_ids"] for item in items], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": ids.ne(0),
        "labels": ids.masked_fill(ids == 0, -100),
    }


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Killed(Exception):
    pass


class KillAt(T.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            raise Killed


def logged(trainer):
    keys = "loss", "grad_norm", "eval_loss", "eval_right", "num_input_tokens_seen"
    return [[entry[key] for key in keys if key in entry] for entry in trainer.state.log_history]


def right(result):
    counts = result.label_ids != -100
    return {"right": float(result.predictions[counts].mean())}


def training(setup, lora=False, then=None):
    """With accumulation, clipping, evaluation, rotation and the best model. `then` resumes it."""

    def trainer(setup, callbacks=()):
        args = setup.arguments(
            max_steps=4,
            gradient_accumulation_steps=2,
            max_grad_norm=0.5,
            eval_strategy="steps",
            eval_steps=2,
            save_strategy="steps",
            save_steps=2,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="epoch_like",
            greater_is_better=False,
        )

        def metrics(result):
            return {**right(result), "epoch_like": made.state.global_step}

        made = setup.tool("Trainer")(
            setup.model(lora=lora),
            args,
            padded,
            rows(24),
            rows(8, 1),
            compute_metrics=metrics,
            callbacks=list(callbacks),
            preprocess_logits_for_metrics=lambda logits, _: logits.logsumexp(-1),
        )
        return made

    if then:
        try:
            trainer(setup, [KillAt()]).train()
        except Killed:
            (setup.folder / "checkpoint-4").mkdir(exist_ok=True)  # as if killed while saving
    made = trainer(then or setup)
    made.train(resume_from_checkpoint=bool(then))
    made.save_model(setup.folder / "result")
    assert [path.name for path in setup.folder.glob("checkpoint-*")] == ["checkpoint-2"] or then
    predictions = [made.predict(data) for data in (rows(7, 2), Stream(rows(7, 2)))]
    found = [each.predictions[each.label_ids != -100].tolist() for each in predictions]
    return [logged(made), *found]


def classifying(setup, count, **options):
    """A new head, whose loss ignores the number of labels that the trainer passes."""
    data = [{**row, "label": i % 3} for i, row in enumerate(rows(count))]

    def collate(items):
        return padded(items) | {"labels": torch.tensor([item["label"] for item in items])}

    trainer = setup.tool("Trainer")(
        args=setup.arguments(
            num_train_epochs=1,
            logging_steps=2,
            include_num_input_tokens_seen="non_padding",
            **options,
        ),
        data_collator=collate,
        train_dataset=data,
        model_init=lambda: setup.model(T.AutoModelForSequenceClassification, num_labels=3),
    )
    result = trainer.train()
    trainer.evaluate(data[4:])
    trainer.save_model(setup.folder / "result")
    return [logged(trainer), result.training_loss]


def loop(setup):
    """accelerate's usual loop, saved after an epoch and continued by another accelerator."""
    results = []
    for epoch in range(2):
        accelerator = setup.tool("Accelerator")(gradient_accumulation_steps=2, cpu=True)
        model, data = setup.model(), torch.randint(3, 51, (16, 6))
        loader = DataLoader(data, 4 // setup.replicas)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, setup.replicas, 0.5)
        loader, model, optimizer, scheduler = accelerator.prepare(
            loader, model, optimizer, scheduler
        )
        if epoch:
            accelerator.load_state(setup.folder)
        for ids in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(ids, labels=ids).loss)
                if accelerator.sync_gradients:
                    results.append(accelerator.clip_grad_norm_(model.parameters(), 1.0).item())
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            results.append(accelerator.reduce(loss, "mean").item())
        accelerator.save_state(setup.folder)
    with torch.no_grad():
        for ids in accelerator.prepare(DataLoader(data[:7], 4 // setup.replicas)):
            results.append(accelerator.gather_for_metrics(model(ids).logits)[:, -1, 0].tolist())
            results.append(accelerator.gather_for_metrics(ids[:, 0].tolist()))
    model = accelerator.unwrap_model(model)
    model.save_pretrained(setup.folder / "result", is_main_process=accelerator.is_main_process)
    return results


GLOBAL = {"tp_size": 2, "fsdp_size": 2}, 2
LOCAL = {"tp_size": 2, "fsdp_size": 2, "local_batches": True}, 2
LIKE_DDP = {"tp_size": 1, "local_batches": True}, 4
ONLY_TP = {}, 1
LONG = {"tp_size": 1, "cp_size": 2, "local_batches": True}, 2
UNUSUAL = {
    "train_sampling_strategy": "group_by_length",
    "activation_checkpointing": True,
    "label_smoothing_factor": 0.1,
    "optim": "adafactor",
}
# A name, the program, its options, its sizes, and those that it is resumed on.
CASES = [
    ("full", training, {}, GLOBAL, LIKE_DDP),
    ("full_local", training, {}, LOCAL, ONLY_TP),
    ("long", training, {}, LONG, ({"tp_size": 2, "cp_size": 2}, 1)),
    ("staged", training, {}, ({"pp_size": 2, "fsdp_size": 2}, 2), ({"pp_size": 2}, 1)),
    ("lora", training, {"lora": True}, GLOBAL, GLOBAL),
    ("lora_local", training, {"lora": True}, LOCAL, LOCAL),
    ("classes", classifying, {"count": 11, **UNUSUAL}, GLOBAL, None),  # The last batch is short.
    ("classes_local", classifying, {"count": 12}, LOCAL, None),
    ("loop", loop, {}, ({"tp_size": 2}, 2), None),
    ("loop_local", loop, {}, LOCAL, None),
]
