"""The command's answer: what it is made of, and the code that carries a choice out."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from . import models
from .estimate import Estimate
from .ranking import Ranking, best_of
from .request import Combination, Question, Refusal
from .skeleton import Skeleton


@dataclass(frozen=True)
class Proposal:
    estimate: Estimate
    code: str  # for a program that has imported torch and mstorch, and has a `model`


@dataclass(frozen=True)
class Advice:
    name: str
    model_class: str
    parameters: int
    request: Question
    tried: int
    options: list[Proposal]  # that fit, quickest first
    smallest: Proposal | None  # if none does
    enough_devices: int | None
    notes: list[str]


def code_for(model: Any, choice: Combination, dtype: torch.dtype) -> str:
    (tp, cp, ep), changes = choice.split, models.tensor_plan(model)[1]
    plan = "{}" if tp == 1 else "model.tp_plan" + f" | {json.dumps(changes)}" * bool(changes)
    sizes = {"tp": tp, "fsdp": choice.fsdp, "cp": cp, "ep": ep, "pp": choice.pp}
    words = ["model", plan, *(f"{kind}_size={size}" for kind, size in sizes.items() if size != 1)]
    words += [f"micro_batches={choice.micro_batches}"] * choice.is_staged
    words += [f"compute_dtype={dtype}"] * (dtype != torch.float32)
    lines = ["model.activation_checkpointing_enable()"] * choice.recomputes
    return "\n".join([*lines, f"mstorch.parallelize({', '.join(words)})"])


def _notes(model: Any, ranking: Ranking) -> list[str]:
    notes = []
    if ranking.request.devices > 1 and not models.tensor_plan(model)[0]:
        notes.append(f"{type(model).__name__} has no tp_plan of its own, so tp_size stays 1.")
    if getattr(model.config, "quantization_config", None):
        notes.append("The model is planned without its quantization, which cannot be sharded.")
    if ranking.experts:
        notes.append("All experts are taken to be chosen equally often.")
    if not ranking.takes_parts:
        notes.append("Micro-batches would change this model's loss, so there are none.")
    for traced in filter(None, list(ranking.traces.values())[:1]):
        if idle := [name for name in traced.trace.weights if name not in traced.last_reads]:
            notes.append(f"Weights such as {idle[0]} are stored, but the planned batch uses none.")
    for (tp, cp, ep), why in list(ranking.failures.items())[:1]:
        more = f", and {len(ranking.failures) - 1} more," * (len(ranking.failures) > 1)
        notes.append(f"tp_size={tp}, cp_size={cp}, ep_size={ep}{more} could not be traced: {why}")
    return notes


def advise(name: str, request: Question, top: int, say: Callable[[str], None]) -> Advice:
    say(f"reading {name}")
    model = models.build(models.read_config(name))
    models.check_length(model, request.length)
    ranking = Ranking(Skeleton(model), request, say)
    estimates = ranking.estimates(request.devices)
    if not estimates:
        raise Refusal(_why_nothing(model, ranking))

    def option(estimate: Estimate) -> Proposal:
        return Proposal(estimate, code_for(model, estimate.choice, request.dtype))

    best, tried, notes = best_of(estimates, request.memory), ranking.tried, _notes(model, ranking)
    smallest = None if best else min(estimates, key=lambda e: (e.memory, e.seconds))
    return Advice(
        name,
        type(model).__name__,
        model.num_parameters(),
        request,
        tried,
        [*map(option, best[:top])],
        option(smallest) if smallest else None,
        ranking.enough_devices(smallest.memory) if smallest else None,
        notes,
    )


def _why_nothing(model: Any, ranking: Ranking) -> str:
    request = ranking.request
    if why := next(iter(ranking.failures.values()), None):
        return f"cannot run a {type(model).__name__} of this config on shapes alone. {why}"
    return (
        f"finds no sizes that give each of {request.devices} devices a share of a batch of "
        f"{request.batch}. Give a larger --batch, or a number of devices that divides the model's "
        "heads or the length."
    )
