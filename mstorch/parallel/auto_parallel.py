"""`AutoParallel`: a wrapper that carries the options that the context would."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._missing import NotOffered
from .._planning.auto_sharding import call_root
from .._runtime.base import user_line
from .._runtime.step import bring
from ..context import with_options
from ..nn import Cell

__all__ = ["AutoParallel"]

_MODES = ("semi_auto", "sharding_propagation", "recursive_programming", "dynamic_programming")


class AutoParallel(Cell):
    """Runs a Cell or a function in `semi_auto_parallel` mode, or with one of the searches.

    It needs no context. Its options also hold for a gradient function, training step or `Model`
    around it.

    Args:
        network: A Cell or a function.
        parallel_mode: "semi_auto" follows the strategies. "sharding_propagation",
            "recursive_programming" and "dynamic_programming" search for the missing ones.

    Example:
        >>> import mstorch as ms
        >>> def rank():
        ...     net = ms.nn.Dense(4, 6)
        ...     net.matmul.shard(((1, 1), (2, 1)))
        ...     parallel = ms.AutoParallel(net)
        ...     parallel.full_batch = True
        ...     return parallel(ms.ops.ones((8, 4))).sharding
        >>> print(ms.simulate(rank, 2)[0])
        [8, 6/2]
    """

    def __init__(self, network: Callable[..., Any], parallel_mode: str = "semi_auto") -> None:
        super().__init__(auto_prefix=False)
        if not callable(network):
            raise TypeError(f"AutoParallel at {user_line()} takes a Cell or a function.")
        if parallel_mode not in _MODES:
            raise ValueError(
                f"AutoParallel at {user_line()} takes one of {_MODES}, not {parallel_mode!r}."
            )
        self.network: Any = network
        self._own_options: dict[str, Any] = {"parallel_mode": "semi_auto_parallel"}
        bring(self, self._own_options)
        if parallel_mode != "semi_auto":
            self._set(parallel_mode="auto_parallel", search_mode=parallel_mode)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A training step around an unpickled wrapper must find its options too."""
        super().__setstate__(state)
        bring(self, self._own_options)

    def _set(self, **options: Any) -> None:
        changed = with_options("AutoParallel", self._own_options, options)
        self._own_options.clear()
        self._own_options.update(changed)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._captured or self._call_as_root)(*args, **kwargs)

    def _call_as_root(self, *args: Any, **kwargs: Any) -> Any:
        rows = isinstance(self.network, Cell) and not self.network.training
        run = super(Cell, self).__call__
        return call_root(self, run, args, kwargs, rows, self._own_options)

    def construct(self, *args: Any, **kwargs: Any) -> Any:
        """Call the wrapped network."""
        return self.network(*args, **kwargs)

    def _summands(self, args: Any, kwargs: Any) -> Any:
        summands = getattr(self.network, "_summands", None)
        return summands(args, kwargs) if summands and self._only_constructs() else None

    def dataset_strategy(self, config: str | tuple[Any, ...]) -> None:
        """What each rank passes: "data_parallel" rows, the "full_batch", or blocks of inputs."""
        self._set(dataset_strategy=config)

    @property
    def full_batch(self) -> bool:
        """Whether every rank passes the global batch."""
        return self._own_options.get("dataset_strategy") == "full_batch"

    @full_batch.setter
    def full_batch(self, whole: bool) -> None:
        self._set(full_batch=whole)

    def hsdp(
        self, shard_size: int = -1, threshold: int = 64, optimizer_level: str = "level1"
    ) -> None:
        """Shard weights of `threshold` KB or more, and their state, over `shard_size` replicas.

        "level2" also shards accumulated gradients, and "level3" gathers weights again in backward.
        """
        config = {
            "optimizer_weight_shard_size": shard_size,
            "parallel_optimizer_threshold": threshold,
            "optimizer_level": optimizer_level,
        }
        self._set(enable_parallel_optimizer=True, parallel_optimizer_config=config)

    def pipeline(
        self,
        stages: int = 1,
        output_broadcast: bool = False,
        interleave: bool = False,
        scheduler: str = "1f1b",
    ) -> None:
        """Divide the devices into stages. With `output_broadcast`, all get large results too.

        A network that comes back to a stage is interleaved, whatever `interleave` says.
        """
        config = {"pipeline_interleave": interleave, "pipeline_scheduler": scheduler}
        self._set(
            pipeline_stages=stages,
            pipeline_result_broadcast=output_broadcast,
            pipeline_interleave=interleave,
            pipeline_config=config,
        )

    def get_pipeline_stages(self) -> int:
        """The number of pipeline stages."""
        return self._own_options.get("pipeline_stages", 1)

    def comm_fusion(self, config: dict[str, Any] | None) -> None:
        """Set how collectives are bucketed, as the context's option `comm_fusion` does."""
        self._set(comm_fusion=config or {})

    def save_param_strategy_file(self, file_path: str) -> None:
        """Write the parameters' layouts and the operators' strategies to this file."""
        self._set(strategy_ckpt_save_file=file_path)

    def load_param_strategy_file(self, file_path: str) -> None:
        """Take layouts and strategies from a file that an earlier run saved."""
        self._set(strategy_ckpt_load_file=file_path)

    # One file holds the parameters' layouts and the operators' strategies.
    save_operator_strategy_file = save_param_strategy_file
    load_operator_strategy_file = load_param_strategy_file

    def set_group_ckpt_save_file(self, file_path: str) -> None:
        """Name the file that `restore_group_info_list` reads."""
        self._set(group_ckpt_save_file=file_path)

    def enable_gradients_mean(self, file_path: str = "") -> None:
        """Accepted and without effect."""

    def disable_loss_repeated_mean(self, file_path: str = "") -> None:
        """Accepted and without effect."""

    def enable_fp32_communication(self, file_path: str = "") -> None:
        """Send sums of half-precision tensors as float32."""
        self._set(force_fp32_communication=True)

    def disable_gradient_fp32_sync(self, file_path: str = "") -> None:
        """Accepted and without effect."""

    def no_init_parameters_in_compile(self, file_path: str = "") -> None:
        """Accepted and without effect."""

    def disable_strategy_file_only_for_trainable_params(self, file_path: str = "") -> None:
        """Accepted and without effect."""

    def transformer_opt(self, file_path: str | None = "") -> None:
        """Accepted and without effect."""

    def print_local_norm(self, file_path: str = "") -> None:
        """Raises an error: local norms are not implemented."""
        raise NotOffered(f"AutoParallel at {user_line()}: local norms are not implemented.")

    dump_local_norm = enable_device_local_norm = print_local_norm
