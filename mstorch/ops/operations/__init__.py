"""The primitives: operators that take a strategy."""

# ruff: noqa: F403, F405

from . import _inner_ops as _inner_ops
from .array_ops import *
from .attention_ops import *
from .comm_ops import *
from .conv_ops import *
from .debug_ops import *
from .image_ops import *
from .index_ops import *
from .loss_ops import *
from .math_ops import *
from .nn_ops import *
from .norm_ops import *
from .optimizer_ops import *
from .random_ops import *
from .reduce_ops import *
from .scatter_ops import *
from .sequence_ops import *
from .status_ops import *

identity = Identity  # MindSpore's one primitive with a function's name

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
    "GatherV2", "Gcd", "GeLU", "Gelu", "Ger", "GetNext", "Greater", "GreaterEqual", "GridSampler2D",
    "GridSampler3D", "GroupNorm", "HShrink", "HSigmoid", "HSwish", "Heaviside", "HistogramSummary",
    "Hypot", "Identity", "Igamma", "Igammac", "ImageSummary", "IndexAdd", "IndexFill", "IndexPut",
    "InplaceAdd", "InplaceIndexAdd", "InplaceSub", "InplaceUpdate", "InplaceUpdateV2",
    "InstanceNorm", "Inv", "Invert", "IsClose", "IsFinite", "IsInf", "IsNan", "KLDivLoss", "L2Loss",
    "L2Normalize", "LayerNorm", "Lcm", "LeftShift", "Lerp", "Less", "LessEqual", "Lgamma",
    "LinSpace", "Log", "Log1p", "LogSigmoid", "LogSoftmax", "LogicalAnd", "LogicalNot", "LogicalOr",
    "LogicalXor", "Logit", "LpNorm", "MaskedFill", "MaskedSelect", "MatMul", "MaxPool", "MaxPool3D",
    "MaxPool3DWithArgmax", "MaxPoolWithArgmax", "MaxPoolWithArgmaxV2", "Maximum", "Meshgrid",
    "Minimum", "MirrorPad", "Mish", "Mod", "Mul", "MulNoNan", "Multinomial", "NLLLoss",
    "NMSWithMask", "NPUAllocFloatStatus", "NPUClearFloatStatus", "NPUGetFloatStatus", "NanToNum",
    "Neg", "NeighborExchange", "NeighborExchangeV2", "NextAfter", "NonZero", "NotEqual", "OneHot",
    "Ones", "OnesLike", "PReLU", "Pack", "Pad", "PadV3", "Poisson", "Polar", "PopulationCount",
    "Pow", "Print", "ROIAlign", "RandomCategorical", "RandomChoiceWithMask", "RandomGamma",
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
    "Unstack", "Xdivy", "Xlogy", "Zeros", "ZerosLike", "Zeta",
]  # fmt: skip
