"""Training: `Model`, its callbacks and metrics, and checkpoint files."""

# ruff: noqa: F403, F405

from .._missing import explain_missing
from . import amp
from . import callback as callback
from . import loss_scale_manager as loss_scale_manager
from . import metrics as metrics
from . import model as model
from . import serialization as serialization
from .amp import build_train_network
from .callback import *
from .data_sink import data_sink
from .dataset_helper import *
from .loss_scale_manager import *
from .metrics import *
from .model import *
from .serialization import *
from .summary import *

__all__ = [
    "F1",
    "MAE",
    "MSE",
    "ROC",
    "Accuracy",
    "BleuScore",
    "Callback",
    "CheckpointConfig",
    "ConfusionMatrix",
    "ConfusionMatrixMetric",
    "CosineSimilarity",
    "DatasetHelper",
    "Dice",
    "DynamicLossScaleManager",
    "EarlyStopping",
    "Fbeta",
    "FixedLossScaleManager",
    "FlopsUtilizationCollector",
    "HausdorffDistance",
    "History",
    "LambdaCallback",
    "LearningRateScheduler",
    "Loss",
    "LossMonitor",
    "LossScaleManager",
    "MeanSurfaceDistance",
    "Metric",
    "Model",
    "ModelCheckpoint",
    "OcclusionSensitivity",
    "Perplexity",
    "Precision",
    "Recall",
    "ReduceLROnPlateau",
    "RootMeanSquareDistance",
    "RunContext",
    "SummaryCollector",
    "SummaryRecord",
    "TimeMonitor",
    "Top1CategoricalAccuracy",
    "Top5CategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "amp",
    "async_ckpt_thread_status",
    "auc",
    "build_searched_strategy",
    "build_train_network",
    "connect_network_with_dataset",
    "convert_checkpoint_by_rank",
    "convert_checkpoints",
    "data_sink",
    "export",
    "get_metric_fn",
    "load_checkpoint",
    "load_distributed_checkpoint",
    "load_param_into_net",
    "merge_pipeline_strategys",
    "merge_sliced_parameter",
    "names",
    "rank_list_for_convert",
    "rank_list_for_transform",
    "rearrange_inputs",
    "restore_group_info_list",
    "save_checkpoint",
    "transform_checkpoint_by_rank",
    "transform_checkpoints",
]

explain_missing(__name__)
