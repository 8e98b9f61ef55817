"""MindSpore's per-operator parallelism for PyTorch.

| To | Start at |
| --- | --- |
| Shard a torch Module | `parallelize`, `local_map`, `full_state_dict` |
| Load and train a Hugging Face model | `mstorch.hf` |
| Shard a MindSpore net | `set_auto_parallel_context`, `shard`, `Layout`, `AutoParallel` |
| Build and train one | `mstorch.nn`, `mstorch.ops`, `mstorch.dataset`, `Model` |
| Connect the ranks | `mstorch.communication` |
| Plan and test without a cluster | `explain`, `verify`, `simulate` |
| See where the time goes | `record` |
| Save and resume | `mstorch.checkpoint` |

The public names are those in a module's `__all__`, where its path has no leading underscore.
Everything else may change in any release.
"""

# ruff: noqa: F403, F405

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from . import _released  # noqa: F401  Importing it lets released pickles load.
from ._missing import explain_missing

# Type checkers and editors read these imports. At run time `_on_first_use` finds the same names.
if TYPE_CHECKING:
    from . import (
        amp,
        boost,
        checkpoint,
        common,
        communication,
        compat,
        context,
        dataset,
        hal,
        mindrecord,
        mint,
        nn,
        ops,
        parallel,
        runtime,
        train,
    )
    from . import log as log
    from . import numpy as numpy
    from . import profiler as profiler
    from ._planning.explanation import explain
    from ._planning.recording import record
    from ._planning.verification import verify
    from ._runtime.base import ParallelError, StrategyError
    from ._runtime.step import simulate
    from .amp import *
    from .common import *
    from .common._capture import capture
    from .common._decorators import ms_class, ms_function
    from .common.dtype import *
    from .common.tensor import tensor
    from .context import *
    from .ops.composite import grad, value_and_grad
    from .ops.primitive import constexpr
    from .parallel import (
        AutoParallel,
        Layout,
        auto_parallel,
        full_state_dict,
        get_algo_parameters,
        get_cost_model_context,
        local_map,
        parallelize,
        reset_algo_parameters,
        reset_cost_model_context,
        reshard,
        set_algo_parameters,
        set_cost_model_context,
        shard,
        sync_pipeline_shared_parameters,
    )
    from .profiler import Profiler
    from .train.callback import *
    from .train.data_sink import data_sink
    from .train.dataset_helper import *
    from .train.metrics import *
    from .train.model import *
    from .train.serialization import *
    from .train.summary import *

__version__: str  # mstorch's, or MindSpore's for a module that has imported `mindspore`

__all__ = [
    "F1",
    "GRAPH_MODE",
    "MAE",
    "MSE",
    "PYNATIVE_MODE",
    "ROC",
    "Accuracy",
    "AutoParallel",
    "BleuScore",
    "Callback",
    "CheckpointConfig",
    "ConfusionMatrix",
    "ConfusionMatrixMetric",
    "CosineSimilarity",
    "DatasetHelper",
    "Dice",
    "DynamicLossScaleManager",
    "DynamicLossScaler",
    "EarlyStopping",
    "Fbeta",
    "FixedLossScaleManager",
    "FlopsUtilizationCollector",
    "HausdorffDistance",
    "History",
    "JitConfig",
    "LambdaCallback",
    "Layout",
    "LearningRateScheduler",
    "Loss",
    "LossMonitor",
    "LossScaleManager",
    "LossScaler",
    "MeanSurfaceDistance",
    "Metric",
    "Model",
    "ModelCheckpoint",
    "OcclusionSensitivity",
    "ParallelError",
    "ParallelMode",
    "Parameter",
    "ParameterTuple",
    "Perplexity",
    "Precision",
    "Profiler",
    "Recall",
    "ReduceLROnPlateau",
    "RootMeanSquareDistance",
    "RowTensor",
    "RunContext",
    "StaticLossScaler",
    "StrategyError",
    "SummaryCollector",
    "SummaryRecord",
    "Symbol",
    "Tensor",
    "TimeMonitor",
    "Top1CategoricalAccuracy",
    "Top5CategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "Type",
    "all_finite",
    "amp",
    "api",
    "async_ckpt_thread_status",
    "auc",
    "auto_mixed_precision",
    "auto_parallel",
    "bfloat16",
    "bool_",
    "boost",
    "build_searched_strategy",
    "build_train_network",
    "byte",
    "capture",
    "cdouble",
    "cfloat",
    "checkpoint",
    "common",
    "communication",
    "compat",
    "complex64",
    "complex128",
    "complex_type",
    "connect_network_with_dataset",
    "constexpr",
    "context",
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "custom_mixed_precision",
    "data_sink",
    "dataset",
    "double",
    "dtype",
    "dtype_to_nptype",
    "dtype_to_pytype",
    "explain",
    "export",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "float64",
    "float_type",
    "full_state_dict",
    "get_algo_parameters",
    "get_auto_parallel_context",
    "get_black_list",
    "get_context",
    "get_cost_model_context",
    "get_metric_fn",
    "get_py_obj_dtype",
    "get_seed",
    "get_white_list",
    "grad",
    "hal",
    "half",
    "initializer",
    "int8",
    "int16",
    "int32",
    "int64",
    "int_type",
    "intc",
    "intp",
    "jit",
    "jit_class",
    "lazy_inline",
    "load_checkpoint",
    "load_distributed_checkpoint",
    "load_param_into_net",
    "local_map",
    "long",
    "manual_seed",
    "merge_pipeline_strategys",
    "merge_sliced_parameter",
    "mindrecord",
    "mint",
    "ms_class",
    "ms_function",
    "mutable",
    "names",
    "nn",
    "number_type",
    "ops",
    "parallel",
    "parallelize",
    "pytype_to_dtype",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "rearrange_inputs",
    "recompute",
    "record",
    "reset_algo_parameters",
    "reset_auto_parallel_context",
    "reset_cost_model_context",
    "reshard",
    "restore_group_info_list",
    "runtime",
    "save_checkpoint",
    "set_algo_parameters",
    "set_auto_parallel_context",
    "set_context",
    "set_cost_model_context",
    "set_deterministic",
    "set_device",
    "set_ps_context",
    "set_seed",
    "shard",
    "short",
    "simulate",
    "single",
    "sync_pipeline_shared_parameters",
    "tensor",
    "train",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
    "ubyte",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uint_type",
    "uintc",
    "uintp",
    "ushort",
    "value_and_grad",
    "verify",
]

# MindSpore repeats all the public names of these modules at its top.
_REPEATED = ("common", "common.dtype", "context", "parallel", "train", "amp")
# The modules that define the other names.
_DEFINED_IN = {
    "ParallelError": "_runtime.base",
    "Profiler": "profiler",
    "StrategyError": "_runtime.base",
    "capture": "common._capture",
    "constexpr": "ops.primitive",
    "explain": "_planning.explanation",
    "grad": "ops.composite",
    "ms_class": "common._decorators",
    "ms_function": "common._decorators",
    "record": "_planning.recording",
    "simulate": "_runtime.step",
    "tensor": "common.tensor",
    "value_and_grad": "ops.composite",
    "verify": "_planning.verification",
}


def _on_first_use(name: str) -> Any:
    """Import a name when it is first used, so that the launcher never loads the engine."""
    if name.isidentifier() and find_spec(f".{name}", __name__):
        return import_module(f".{name}", __name__)
    # This imports `ops`, `nn` and the planner, so all rules are registered whatever the name is.
    import_module(".parallel", __name__)
    if name in _DEFINED_IN:
        return getattr(import_module(f".{_DEFINED_IN[name]}", __name__), name)
    modules = (import_module(f".{path}", __name__) for path in _REPEATED)
    return next((getattr(module, name) for module in modules if name in module.__all__), None)


explain_missing(__name__, _on_first_use)
