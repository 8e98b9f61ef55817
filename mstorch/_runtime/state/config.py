"""The parallel options, in the form in which the engine reads them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ..base import Kwargs

# In the global view a tensor is one value that the ranks hold together. In the local view it is
# each rank's own, as under DDP.
GLOBAL_VIEW_MODES = ("semi_auto_parallel", "auto_parallel")
LOCAL_VIEW_MODES = ("data_parallel", "hybrid_parallel")


class Config:
    """It never changes: setting an option makes a new one. `context` has validated the options."""

    def __init__(self, options: Kwargs) -> None:
        self.options, get = options, options.get
        self.mode: str = get("parallel_mode", "stand_alone")
        self.global_view = self.mode in GLOBAL_VIEW_MODES
        self.device_num: int | None = get("device_num")
        self.strict: bool = get("strict", False)
        self.wide_sums: bool = get("force_fp32_communication", False)
        self.parameter_broadcast: bool = get("parameter_broadcast", False)
        self.stages: int = get("pipeline_stages", 1) if self.global_view else 1
        self.schedule: str = get("pipeline_config", {}).get("pipeline_scheduler", "1f1b")
        self.shares_results: bool = get("pipeline_result_broadcast", False)

        # No user sets these. A trial is a run for compile, explain or verify.
        self.is_trial: bool = get("is_trial", False)
        self.keeps_batch: bool = get("keeps_batch", False)  # no data parallelism by default
        self.decomposes: bool = self.global_view or get("decomposes", False)  # rewrites apply
        self.traces_experts: bool = get("traces_experts", False)  # their code runs on meta too

        # What each rank is fed: "data_parallel" rows, the "full_batch", or counts for each input.
        full = self.is_trial or get("full_batch_by_default")
        self.dataset_strategy: str | Sequence[tuple[int, ...]] = get(
            "dataset_strategy", "full_batch" if full else "data_parallel"
        )

        zero = get("parallel_optimizer_config", {})
        self.shards_optimizer: bool = get("enable_parallel_optimizer", False)
        self.zero_least_bytes: int = zero.get("parallel_optimizer_threshold", 64) * 1024
        size = "optimizer_weight_shard_size"
        self.zero_group_size: int = zero.get(size, get(size, -1))
        # 1 shards weights and state, 2 also accumulated gradients, 3 gathers again for backward.
        least = 2 if zero.get("gradient_accumulation_shard") else 1
        self.zero_level = max(least, int(zero.get("optimizer_level", "level1")[-1]))

    @cached_property
    def text(self) -> str:
        """Configs with the same text have the same options."""
        return repr(self.options)

    def with_options(self, **options: object) -> Config:
        return Config({**self.options, **options})

    def bucket_bytes(self, kind: str) -> float | None:
        """The size of bucket that `comm_fusion` sets for a kind of collective, if it sets one."""
        fusion = self.options.get("comm_fusion", {})
        if not fusion.get("openstate", True):
            return 0
        by_size = fusion.get(kind, {}).get("mode") == "size"
        return fusion[kind]["config"] * 2**20 if by_size else None

    def bucket_ends(self) -> Sequence[int]:
        """The numbers of the gradients after which an all-reduce bucket is to end."""
        fusion = self.options.get("comm_fusion", {}).get("allreduce", {})
        by_index = fusion.get("mode") == "index"
        return fusion["config"] if by_index else self.options.get("all_reduce_fusion_config", ())
