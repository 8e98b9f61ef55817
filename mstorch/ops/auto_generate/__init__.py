"""Where MindSpore 2 defines its operators: those of `ops`, and the primitives behind `mint`."""

# ruff: noqa: F403, F405

from ._arrays import *
from ._math import *
from ._paths import offer_generated
from ._transforms import *

__all__ = [
    "DCT", "DCTN", "FFT", "FFT2", "FFTN", "HFFT", "HFFT2", "HFFTN", "IDCT", "IDCTN", "IFFT",
    "IFFT2", "IFFTN", "IHFFT", "IHFFT2", "IHFFTN", "IRFFT", "IRFFT2", "IRFFTN", "RFFT", "RFFT2",
    "RFFTN", "AddExt", "AddcdivExt", "AddcmulExt", "Arange", "ArgMaxExt", "BatchMatMulExt",
    "CumsumExt", "Divs", "EluExt", "Embedding", "FFTShift", "FmodScalar", "FmodTensor", "IFFTShift",
    "IndexSelect", "InplaceCopy", "LeakyReLUExt", "LinSpaceExt", "LstsqV2", "MatMulExt", "Max",
    "MaxDim", "MeanExt", "Min", "MinDim", "Muls", "OneHotExt", "Outer", "RemainderScalarTensor",
    "RemainderTensorScalar", "RemainderTensorTensor", "RepeatInterleaveInt",
    "RepeatInterleaveTensor", "RotaryPositionEmbedding", "Scatter", "SliceExt", "SoftplusExt",
    "SolveTriangular", "SortExt", "SplitTensor", "SplitWithSize", "StackExt", "SubExt", "SumExt",
    "Swiglu", "TopkExt", "TraceV2",
]  # fmt: skip

offer_generated(__name__)
