"""Operators: primitives, which take strategies, their functional forms, and gradient functions."""

# ruff: noqa: F403, F405

from importlib import import_module
from types import ModuleType

from .._missing import explain_missing
from ..common.seed import set_seed as set_seed
from ..common.tensor import Tensor as Tensor
from . import composite, function, functional, operations, primitive
from ._paths import offer_operators
from .composite import (
    GradOperation,
    HyperMap,
    Map,
    MultitypeFuncGraph,
    add_flags,
    clip_by_global_norm,
    clip_by_value,
)
from .functional import *
from .operations import *
from .primitive import Primitive, constexpr, prim_attr_register

__all__ = [
    "GLU", "IOU", "LRN", "LSTM", "ACos", "Abs", "AccumulateNV2", "Acosh", "Adam",
    "AdamNoUpdateParam", "AdamWeightDecay", "AdaptiveAvgPool2D", "AdaptiveAvgPool3D",
    "AdaptiveMaxPool2D", "Add", "AddN", "Addcdiv", "Addcmul", "AllGather", "AllReduce", "AlltoAll",
    "Angle", "ApplyAdaMax", "ApplyAdadelta", "ApplyAdagrad", "ApplyCenteredRMSProp",
    "ApplyGradientDescent", "ApplyMomentum", "ApplyRMSProp", "ApproximateEqual", "ArgMaxWithValue",
    "ArgMinWithValue", "Argmax", "Argmin", "Asin", "Asinh", "Assign", "AssignAdd", "AssignSub",
    "Atan", "Atan2", "Atanh", "AvgPool", "AvgPool3D", "BCEWithLogitsLoss", "BatchMatMul",
    "BatchNorm", "Bernoulli", "BesselI0", "BesselI0e", "BesselI1", "BesselI1e", "BesselJ0",
    "BesselJ1", "BesselK0", "BesselK0e", "BesselK1", "BesselK1e", "BesselY0", "BesselY1", "BiasAdd",
    "BinaryCrossEntropy", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BoundingBoxDecode",
    "BoundingBoxEncode", "Broadcast", "BroadcastTo", "CTCLoss", "Cast", "Cdist", "CeLU", "Ceil",
    "CheckValid", "Complex", "ComplexAbs", "Concat", "Conj", "Conv2D", "Conv2DBackpropInput",
    "Conv2DTranspose", "Conv3D", "Conv3DTranspose", "Cos", "Cosh", "CropAndResize", "CumProd",
    "CumSum", "DType", "Depend", "DepthToSpace", "Diag", "DiagPart", "Digamma", "Div", "DivNoNan",
    "Dropout", "Dropout2D", "Dropout3D", "DropoutDoMask", "DropoutGenMask", "DynamicGRUV2",
    "DynamicRNN", "DynamicShape", "Einsum", "Elu", "EmbeddingLookup", "Equal", "Erf", "Erfc",
    "Erfinv", "EuclideanNorm", "Exp", "ExpandDims", "Expm1", "Eye", "FastGeLU", "FastGelu", "Fill",
    "FillV2", "FlashAttentionScore", "Flatten", "FloatStatus", "Floor", "FloorDiv", "FloorMod",
    "Fmax", "Fmin", "FusedCastAdamWeightDecay", "Gamma", "Gather", "GatherD", "GatherNd",
    "GatherV2", "Gcd", "GeLU", "Gelu", "Ger", "GetNext", "GradOperation", "Greater", "GreaterEqual",
    "GridSampler2D", "GridSampler3D", "GroupNorm", "HShrink", "HSigmoid", "HSwish", "Heaviside",
    "HistogramSummary", "HyperMap", "Hypot", "Identity", "Igamma", "Igammac", "ImageSummary",
    "IndexAdd", "IndexFill", "IndexPut", "InplaceAdd", "InplaceIndexAdd", "InplaceSub",
    "InplaceUpdate", "InplaceUpdateV2", "InstanceNorm", "Inv", "Invert", "IsClose", "IsFinite",
    "IsInf", "IsNan", "KLDivLoss", "L2Loss", "L2Normalize", "LayerNorm", "Lcm", "LeftShift", "Lerp",
    "Less", "LessEqual", "Lgamma", "LinSpace", "Log", "Log1p", "LogSigmoid", "LogSoftmax",
    "LogicalAnd", "LogicalNot", "LogicalOr", "LogicalXor", "Logit", "LpNorm", "Map", "MaskedFill",
    "MaskedSelect", "MatMul", "MaxPool", "MaxPool3D", "MaxPool3DWithArgmax", "MaxPoolWithArgmax",
    "MaxPoolWithArgmaxV2", "Maximum", "Meshgrid", "Minimum", "MirrorPad", "Mish", "Mod", "Mul",
    "MulNoNan", "Multinomial", "MultitypeFuncGraph", "NLLLoss", "NMSWithMask",
    "NPUAllocFloatStatus", "NPUClearFloatStatus", "NPUGetFloatStatus", "NanToNum", "Neg",
    "NeighborExchange", "NeighborExchangeV2", "NextAfter", "NonZero", "NotEqual", "OneHot", "Ones",
    "OnesLike", "PReLU", "Pack", "Pad", "PadV3", "Poisson", "Polar", "PopulationCount", "Pow",
    "Primitive", "Print", "ROIAlign", "RandomCategorical", "RandomChoiceWithMask", "RandomGamma",
    "RandomPoisson", "RandomShuffle", "Randperm", "RandpermV2", "Range", "Rank", "ReLU", "ReLU6",
    "ReLUV2", "ReLUV3", "RealDiv", "Reciprocal", "ReduceAll", "ReduceAny", "ReduceMax",
    "ReduceMean", "ReduceMin", "ReduceOp", "ReduceProd", "ReduceScatter", "ReduceStd", "ReduceSum",
    "Reshape", "ResizeBicubic", "ResizeBilinear", "ResizeBilinearV2", "ResizeLinear1D",
    "ResizeNearestNeighbor", "ResizeNearestNeighborV2", "ReverseSequence", "ReverseV2",
    "RightShift", "Rint", "RmsNorm", "Roll", "Round", "Rsqrt", "ScalarCast", "ScalarSummary",
    "ScalarToArray", "ScalarToTensor", "ScatterAdd", "ScatterDiv", "ScatterMax", "ScatterMin",
    "ScatterMul", "ScatterNd", "ScatterNdAdd", "ScatterNdDiv", "ScatterNdMax", "ScatterNdMin",
    "ScatterNdMul", "ScatterNdSub", "ScatterNdUpdate", "ScatterSub", "ScatterUpdate", "SeLU",
    "Select", "Shape", "SiLU", "Sigmoid", "SigmoidCrossEntropyWithLogits", "Sign", "Sin", "Sinc",
    "Sinh", "Size", "Slice", "SmoothL1Loss", "SoftMarginLoss", "SoftShrink", "Softmax",
    "SoftmaxCrossEntropyWithLogits", "Softplus", "Softsign", "Sort", "SpaceToDepth",
    "SparseGatherV2", "SparseSoftmaxCrossEntropyWithLogits", "Split", "SplitV", "Sqrt", "Square",
    "SquareSumAll", "SquaredDifference", "Squeeze", "Stack", "StandardLaplace", "StandardNormal",
    "StopGradient", "StridedSlice", "Sub", "Tan", "Tanh", "TensorAdd", "TensorDot",
    "TensorDump", "TensorScatterAdd", "TensorScatterDiv", "TensorScatterElements",
    "TensorScatterMax", "TensorScatterMin", "TensorScatterMul", "TensorScatterSub",
    "TensorScatterUpdate", "TensorShape", "TensorSummary", "Tile", "TopK", "Transpose", "Tril",
    "Triu", "Trunc", "TruncateDiv", "TruncateMod", "TruncatedNormal", "TupleToArray",
    "UniformCandidateSampler", "UniformInt", "UniformReal", "Unique", "Unpack",
    "UnsortedSegmentMax", "UnsortedSegmentMin", "UnsortedSegmentProd", "UnsortedSegmentSum",
    "Unstack", "Xdivy", "Xlogy", "Zeros", "ZerosLike", "Zeta", "abs", "absolute", "accumulate_n",
    "acos", "acosh", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
    "adaptive_max_pool1d", "adaptive_max_pool2d", "adaptive_max_pool3d", "add", "add_flags",
    "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addn", "addr", "all", "amax", "amin",
    "aminmax", "angle", "any", "approximate_equal", "arange", "arccos", "arccosh", "arcsin",
    "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "argwhere", "asin",
    "asinh", "assign", "assign_add", "assign_sub", "atan", "atan2", "atanh", "avg_pool1d",
    "avg_pool2d", "avg_pool3d", "baddbmm", "batch_dot", "batch_norm", "bernoulli", "bessel_i0",
    "bessel_i0e", "bessel_i1", "bessel_i1e", "bessel_j0", "bessel_j1", "bessel_k0", "bessel_k0e",
    "bessel_k1", "bessel_k1e", "bessel_y0", "bessel_y1", "bias_add", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "bincount", "bitwise_and", "bitwise_left_shift",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bmm", "bounding_box_decode",
    "bounding_box_encode", "broadcast_to", "cast", "cat", "cdist", "ceil", "celu", "check_valid",
    "choice_with_mask", "chunk", "clamp", "clip", "clip_by_global_norm", "clip_by_value",
    "column_stack", "composite", "concat", "conj", "constexpr", "conv1d", "conv2d", "conv3d",
    "copysign", "cos", "cosh", "cosine_embedding_loss", "cosine_similarity", "count_nonzero",
    "crop_and_resize", "cross_entropy", "cummax", "cummin", "cumprod", "cumsum",
    "deformable_conv2d", "deg2rad", "dense", "depend", "diag", "diagonal", "digamma", "dist", "div",
    "divide", "dot", "dropout", "dropout1d", "dropout2d", "dropout3d", "dsplit", "dstack", "dtype",
    "dyn_shape", "einsum", "elu", "eq", "equal", "erf", "erfc", "erfinv", "exp", "exp2",
    "expand_dims", "expm1", "eye", "fast_gelu", "fill", "flash_attention_score", "flatten", "flip",
    "fliplr", "flipud", "float_power", "floor", "floor_div", "floor_divide", "floor_mod", "fmax",
    "fmin", "fmod", "frac", "full", "full_like", "functional", "gamma", "gather", "gather_d",
    "gather_elements", "gather_nd", "gaussian_nll_loss", "gcd", "ge", "gelu", "ger", "glu", "grad",
    "greater", "greater_equal", "grid_sample", "group_norm", "gt", "hardshrink", "hardsigmoid",
    "hardswish", "hardtanh", "heaviside", "hinge_embedding_loss", "hsplit", "hstack", "huber_loss",
    "hyper_map", "hypot", "i0", "identity", "igamma", "igammac", "index_add", "index_fill",
    "index_select", "inner", "inplace_add", "inplace_index_add", "inplace_sub", "inplace_update",
    "interpolate", "inv", "invert", "iou", "is_tensor", "isclose", "isfinite", "isinf", "isnan",
    "isneginf", "isposinf", "isreal", "kl_div", "l1_loss", "laplace", "layer_norm", "lcm", "ldexp",
    "le", "leaky_relu", "lerp", "less", "less_equal", "lgamma", "linspace", "log", "log1p", "log2",
    "log10", "log_softmax", "logaddexp", "logaddexp2", "logcumsumexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "logit", "logsigmoid", "logspace", "logsumexp", "lp_pool1d",
    "lp_pool2d", "lrn", "lt", "make_range", "margin_ranking_loss", "masked_fill", "masked_select",
    "matmul", "matrix_norm", "max", "max_pool2d", "max_pool3d", "maximum", "mean", "median",
    "meshgrid", "min", "minimum", "mish", "mixed_precision_cast", "mm", "moveaxis", "movedim",
    "mse_loss", "mul", "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
    "multinomial", "multiply", "mv", "nan_to_num", "nanmean", "nansum", "narrow", "ne", "neg",
    "negative", "nextafter", "nll_loss", "nonzero", "norm", "normal", "not_equal", "numel",
    "one_hot", "ones", "ones_like", "operations", "outer", "pad", "partial", "permute",
    "pixel_shuffle", "pixel_unshuffle", "poisson", "polar", "polygamma", "population_count",
    "positive", "pow", "pows", "prelu", "prim_attr_register", "primitive", "print_", "prod",
    "rad2deg", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "random_categorical", "random_gamma", "random_poisson", "randperm", "range", "rank", "ravel",
    "reciprocal", "reduce_max", "reduce_mean", "reduce_min", "reduce_sum", "relu", "relu6",
    "remainder", "repeat_elements", "repeat_interleave", "reshape", "reverse", "reverse_sequence",
    "rms_norm", "roll", "round", "rrelu", "rsqrt", "scalar_to_array", "scalar_to_tensor", "scatter",
    "scatter_add", "scatter_div", "scatter_max", "scatter_min", "scatter_mul", "scatter_nd",
    "scatter_nd_add", "scatter_nd_div", "scatter_nd_max", "scatter_nd_min", "scatter_nd_mul",
    "scatter_nd_sub", "scatter_nd_update", "scatter_sub", "scatter_update", "searchsorted",
    "select", "selu", "sequence_mask", "sgn", "shape", "shuffle", "sigmoid", "sign", "signbit",
    "silu", "sin", "sinc", "sinh", "size", "slice", "smooth_l1_loss", "soft_margin_loss",
    "soft_shrink", "softmax", "softmin", "softplus", "softshrink", "softsign", "sort", "split",
    "sqrt", "square", "squeeze", "stack", "standard_laplace", "standard_normal", "std", "std_mean",
    "stop_gradient", "strided_slice", "sub", "subtract", "sum", "svd", "swapaxes", "swapdims",
    "swiglu", "t", "tan", "tanh", "tanhshrink", "tensor_add", "tensor_div", "tensor_dot",
    "tensor_exp", "tensor_floordiv", "tensor_ge", "tensor_gt", "tensor_le", "tensor_lt",
    "tensor_mod", "tensor_mul", "tensor_pow", "tensor_scatter_add", "tensor_scatter_div",
    "tensor_scatter_elements", "tensor_scatter_max", "tensor_scatter_min", "tensor_scatter_mul",
    "tensor_scatter_sub", "tensor_scatter_update", "tensor_slice", "tensor_split", "tensor_sub",
    "threshold", "tile", "topk", "trace", "transpose", "tril", "triplet_margin_loss", "triu",
    "true_divide", "trunc", "truncate_div", "truncate_mod", "tuple_len", "tuple_to_array", "unbind",
    "uniform", "uniform_candidate_sampler", "unique", "unsorted_segment_max",
    "unsorted_segment_min", "unsorted_segment_prod", "unsorted_segment_sum", "unsqueeze", "unstack",
    "upsample", "value_and_grad", "var", "var_mean", "vector_norm", "vsplit", "vstack", "where",
    "xdivy", "xlogy", "zeros", "zeros_like", "zeta",
]  # fmt: skip

P, F, C = operations, functional, composite

for _module in (composite, functional, function, operations):
    offer_operators(_module.__name__)
for _module in (*vars(function).values(), *vars(operations).values()):
    if isinstance(_module, ModuleType) and _module.__name__.endswith(("_func", "_ops")):
        offer_operators(_module.__name__)


def _on_first_use(name: str) -> ModuleType | None:
    return import_module(f".{name}", __name__) if name == "auto_generate" else None


explain_missing(__name__, _on_first_use)
