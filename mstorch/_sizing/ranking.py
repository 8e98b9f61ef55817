"""Trying the sizes that a model and a number of devices allow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import gcd, inf, isqrt

from ..parallel._experts.layers import follows_transformers
from ..parallel._micro_batches import changed_by_parts
from .estimate import Estimate, estimate
from .models import batch_for, brief, tensor_plan
from .request import MOST_DEVICES, Combination, Question, Refusal, Split
from .skeleton import Skeleton
from .step import STATES, TracedModel
from .trace import trace

_LEAST_TOKENS = 16  # of a rank's part of a sequence


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})


def _some(options: list[int], most: int) -> list[int]:
    """Both ends, and others evenly between them."""
    last = len(options) - 1
    return sorted({options[last * i // (most - 1)] for i in range(most) if options})


class Ranking:
    """It keeps its traces, so it answers for more devices at little cost."""

    def __init__(self, skeleton: Skeleton, request: Question, say: Callable[[str], None]) -> None:
        self.skeleton, self.request, self.say, model = skeleton, request, say, skeleton.full
        self.traces: dict[Split, TracedModel | None] = {}
        self.failures: dict[Split, str] = {}
        self.tried = 0
        heads = getattr(model.config.get_text_config(), "num_attention_heads", 1)
        self.heads = heads if isinstance(heads, int) and tensor_plan(model)[0] else 1
        self.experts = gcd(*(m.num_experts for m in model.modules() if follows_transformers(m)))
        batch = batch_for(model, 1, 1, request.dtype)
        self.has_sequence = "input_ids" in batch or "input_values" in batch
        # Other dropout masks are as good, but other statistics or negatives are another model.
        self.takes_parts = changed_by_parts(model, batch) in (None, "dropout masks")
        self.recomputes = bool(model.supports_gradient_checkpointing and skeleton.blocks)

    def _traced(self, split: Split) -> TracedModel | None:
        if split not in self.traces:
            self.say(f"tracing tp_size={split.tp}, cp_size={split.cp}, ep_size={split.ep}")
            try:
                found = trace(self.skeleton, split, self.request.length, self.request.dtype)
                self.traces[split] = TracedModel(self.skeleton, found)
            except Refusal:
                raise
            except Exception as error:  # The model's own code may raise anything.
                self.traces[split], self.failures[split] = None, brief(error)
        return self.traces[split]

    def _rows_of_splits(self, devices: int) -> Iterator[list[Split]]:
        """Each list has a growing `cp`. Tensor parallelism stays within a host."""
        length, most = self.request.length, self.request.machine.ranks_per_host
        for tp in (n for n in _divisors(gcd(devices, self.heads)) if n <= most):
            cps = _divisors(gcd(devices // tp, length)) if self.has_sequence else [1]
            # Without an ep_size, a model's own plan spreads its experts over the tp_size ranks.
            eps = [n for n in _divisors(gcd(devices, self.experts or 1)) if n > tp and n % tp == 0]
            for ep in (1, *_some(eps, 4)):
                yield [Split(tp, cp, ep) for cp in cps if cp == 1 or length >= cp * _LEAST_TOKENS]

    def _meshes(self, split: Split, devices: int) -> Iterator[tuple[int, int]]:
        """The numbers of stages and of replicas. Each replica needs a row."""
        rest = devices // (split.tp * split.cp)
        for pp in _divisors(rest):
            has_blocks = pp == 1 or pp <= len(self.skeleton.blocks)
            if has_blocks and devices // pp % split.ep == 0 and rest // pp <= self.request.batch:
                yield pp, rest // pp

    def _estimates(self, traced: TracedModel, split: Split, pp: int, dp: int) -> list[Estimate]:
        copies = dp * split.cp
        in_host = gcd(copies, self.request.machine.ranks_per_host // split.tp)
        groups = [n for n in _divisors(copies)[1:-1] if n % in_host == 0]
        sizes = [1, *_some(groups, 6), -1] if copies > 1 else [1]
        choices = (Combination(split, pp, dp, fsdp, 1, False) for fsdp in sizes)
        found = [each for choice in choices for each in self._variants(traced, choice)]
        self.tried += len(found)
        return found

    def _variants(self, traced: TracedModel, plain: Combination) -> Iterator[Estimate]:
        """With more and more micro-batches, and with recomputation where that is needed."""
        request, limit = self.request, self.request.memory
        counts = _some(_divisors(request.batch // plain.dp), 12) if self.takes_parts else [1]
        for count in counts:
            yield (found := estimate(request, traced, plain._replace(micro_batches=count)))
            if found.state > limit:  # No variant fits, and only the leanest is of interest.
                leanest = plain._replace(micro_batches=counts[-1], recomputes=self.recomputes)
                yield estimate(request, traced, leanest)
                return
            if found.memory > limit and self.recomputes:
                yield estimate(request, traced, found.choice._replace(recomputes=True))
            if found.memory <= limit and plain.pp == 1:  # More parts have no bubble to shrink.
                return

    def estimates(self, devices: int) -> list[Estimate]:
        """Sequences are divided further only while that makes the step fit, or quicker."""
        found: list[Estimate] = []
        for splits in self._rows_of_splits(devices):
            best = inf, inf
            for split in splits:
                meshes = list(self._meshes(split, devices))
                if not meshes:
                    continue
                if not (traced := self._traced(split)):
                    break
                own = [e for mesh in meshes for e in self._estimates(traced, split, *mesh)]
                found += own
                if (merit := min(map(self._merit, own))) >= best:
                    break
                best = merit
        return found

    def _merit(self, found: Estimate) -> tuple[float, float]:
        return max(found.memory, self.request.memory), found.seconds

    def enough_devices(self, least: float) -> int | None:
        """The first of twice, four times and so on as many with which something fits.

        `least` is the memory that the given devices need.
        """
        devices = self.request.devices
        weights = (1 + STATES) * sum(weight.nbytes for weight in self.skeleton.full.parameters())
        while (devices := 2 * devices) <= MOST_DEVICES:
            if weights / devices > self.request.memory:
                continue
            self.say(f"trying {devices} devices")
            before, least = least, min((e.memory for e in self.estimates(devices)), default=inf)
            if least <= self.request.memory:
                return devices
            if least >= before:
                break
        return None


def best_of(estimates: list[Estimate], limit: int) -> list[Estimate]:
    """Those that fit, quickest first, without variations on a quicker one's sizes."""
    best: dict[object, Estimate] = {}
    for found in sorted(estimates, key=lambda e: (e.seconds, e.memory)):
        split, pp, _, fsdp, *_ = found.choice
        if found.memory <= limit:
            best.setdefault((split, pp, fsdp != 1), found)
    return list(best.values())
