"""The operators as functions. They take no strategy, and keep their inputs' layouts if they can."""

# ruff: noqa: F403, F405

import builtins
from functools import partial

from ._maps import HyperMap
from .composite import grad, value_and_grad
from .function.array_func import *
from .function.attention_func import *
from .function.index_func import *
from .function.loss_func import *
from .function.math_func import *
from .function.nn_func import *
from .function.random_func import *
from .function.reduce_func import *

hyper_map, tuple_len, make_range = HyperMap(), len, builtins.range

__all__ = [
    "abs", "absolute", "accumulate_n", "acos", "acosh", "adaptive_avg_pool1d",
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv", "addn", "addr",
    "all", "amax", "amin", "aminmax", "angle", "any", "approximate_equal", "arange", "arccos",
    "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort",
    "argwhere", "asin", "asinh", "assign", "assign_add", "assign_sub", "atan", "atan2", "atanh",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "baddbmm", "batch_dot", "batch_norm", "bernoulli",
    "bessel_i0", "bessel_i0e", "bessel_i1", "bessel_i1e", "bessel_j0", "bessel_j1", "bessel_k0",
    "bessel_k0e", "bessel_k1", "bessel_k1e", "bessel_y0", "bessel_y1", "bias_add",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "bincount", "bitwise_and",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bmm",
    "bounding_box_decode", "bounding_box_encode", "broadcast_to", "cast", "cat", "cdist", "ceil",
    "celu", "check_valid", "choice_with_mask", "chunk", "clamp", "clip", "column_stack", "concat",
    "conj", "conv1d", "conv2d", "conv3d", "copysign", "cos", "cosh", "cosine_embedding_loss",
    "cosine_similarity", "count_nonzero", "crop_and_resize", "cross_entropy", "cummax", "cummin",
    "cumprod", "cumsum", "deformable_conv2d", "deg2rad", "dense", "depend", "diag", "diagonal",
    "digamma", "dist", "div", "divide", "dot", "dropout", "dropout1d", "dropout2d", "dropout3d",
    "dsplit", "dstack", "dtype", "dyn_shape", "einsum", "elu", "eq", "equal", "erf", "erfc",
    "erfinv", "exp", "exp2", "expand_dims", "expm1", "eye", "fast_gelu", "fill",
    "flash_attention_score", "flatten", "flip", "fliplr", "flipud", "float_power", "floor",
    "floor_div", "floor_divide", "floor_mod", "fmax", "fmin", "fmod", "frac", "full", "full_like",
    "gamma", "gather", "gather_d", "gather_elements", "gather_nd", "gaussian_nll_loss", "gcd", "ge",
    "gelu", "ger", "glu", "grad", "greater", "greater_equal", "grid_sample", "group_norm", "gt",
    "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "heaviside", "hinge_embedding_loss",
    "hsplit", "hstack", "huber_loss", "hyper_map", "hypot", "i0", "identity", "igamma", "igammac",
    "index_add", "index_fill", "index_select", "inner", "inplace_add", "inplace_index_add",
    "inplace_sub", "inplace_update", "interpolate", "inv", "invert", "iou", "is_tensor", "isclose",
    "isfinite", "isinf", "isnan", "isneginf", "isposinf", "isreal", "kl_div", "l1_loss", "laplace",
    "layer_norm", "lcm", "ldexp", "le", "leaky_relu", "lerp", "less", "less_equal", "lgamma",
    "linspace", "log", "log1p", "log2", "log10", "log_softmax", "logaddexp", "logaddexp2",
    "logcumsumexp", "logical_and", "logical_not", "logical_or", "logical_xor", "logit",
    "logsigmoid", "logspace", "logsumexp", "lp_pool1d", "lp_pool2d", "lrn", "lt", "make_range",
    "margin_ranking_loss", "masked_fill", "masked_select", "matmul", "matrix_norm", "max",
    "max_pool2d", "max_pool3d", "maximum", "mean", "median", "meshgrid", "min", "minimum", "mish",
    "mixed_precision_cast", "mm", "moveaxis", "movedim", "mse_loss", "mul", "multi_margin_loss",
    "multilabel_margin_loss", "multilabel_soft_margin_loss", "multinomial", "multiply", "mv",
    "nan_to_num", "nanmean", "nansum", "narrow", "ne", "neg", "negative", "nextafter", "nll_loss",
    "nonzero", "norm", "normal", "not_equal", "numel", "one_hot", "ones", "ones_like", "outer",
    "pad", "partial", "permute", "pixel_shuffle", "pixel_unshuffle", "poisson", "polar",
    "polygamma", "population_count", "positive", "pow", "pows", "prelu", "print_", "prod",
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
