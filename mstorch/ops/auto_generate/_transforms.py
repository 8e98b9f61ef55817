"""Fourier and cosine transforms. The dimensions that they leave alone can be sharded."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._arguments import at, choice
from .._types import Ints, Result
from ..operations._arguments import composed, ints
from ..primitive import Primitive


class FFT(Primitive):
    """The discrete Fourier transform along a dimension."""

    _func: Callable[..., Any] = staticmethod(torch.fft.fft)

    def __call__(
        self, input: torch.Tensor, n: int | None = None, dim: int = -1, norm: str | None = None
    ) -> Result:
        return self._run(self._func, input, n, dim, norm)


class FFT2(Primitive):
    """The discrete Fourier transform along two dimensions."""

    _func: Callable[..., Any] = staticmethod(torch.fft.fft2)

    def __call__(
        self,
        input: torch.Tensor,
        s: Sequence[int] | None = None,
        dim: Sequence[int] = (-2, -1),
        norm: str | None = None,
    ) -> Result:
        return self._run(self._func, input, s, dim, norm)


class FFTN(Primitive):
    """The discrete Fourier transform along several dimensions, by default all."""

    _func: Callable[..., Any] = staticmethod(torch.fft.fftn)

    def __call__(
        self,
        input: torch.Tensor,
        s: Sequence[int] | None = None,
        dim: Sequence[int] | None = None,
        norm: str | None = None,
    ) -> Result:
        return self._run(self._func, input, s, dim, norm)


class IFFT(FFT):
    """The inverse of FFT."""

    _func = staticmethod(torch.fft.ifft)


class RFFT(FFT):
    """FFT of a real signal, without the negative frequencies."""

    _func = staticmethod(torch.fft.rfft)


class IRFFT(FFT):
    """The inverse of RFFT."""

    _func = staticmethod(torch.fft.irfft)


class HFFT(FFT):
    """FFT of a Hermitian signal, of which one half is given."""

    _func = staticmethod(torch.fft.hfft)


class IHFFT(FFT):
    """The inverse of HFFT."""

    _func = staticmethod(torch.fft.ihfft)


class IFFT2(FFT2):
    """The inverse of FFT2."""

    _func = staticmethod(torch.fft.ifft2)


class RFFT2(FFT2):
    """FFT2 of a real signal, without the negative frequencies."""

    _func = staticmethod(torch.fft.rfft2)


class IRFFT2(FFT2):
    """The inverse of RFFT2."""

    _func = staticmethod(torch.fft.irfft2)


class HFFT2(FFT2):
    """FFT2 of a Hermitian signal, of which one half is given."""

    _func = staticmethod(torch.fft.hfft2)


class IHFFT2(FFT2):
    """The inverse of HFFT2."""

    _func = staticmethod(torch.fft.ihfft2)


class IFFTN(FFTN):
    """The inverse of FFTN."""

    _func = staticmethod(torch.fft.ifftn)


class RFFTN(FFTN):
    """FFTN of a real signal, without the negative frequencies."""

    _func = staticmethod(torch.fft.rfftn)


class IRFFTN(FFTN):
    """The inverse of RFFTN."""

    _func = staticmethod(torch.fft.irfftn)


class HFFTN(FFTN):
    """FFTN of a Hermitian signal, of which one half is given."""

    _func = staticmethod(torch.fft.hfftn)


class IHFFTN(FFTN):
    """The inverse of HFFTN."""

    _func = staticmethod(torch.fft.ihfftn)


class FFTShift(Primitive):
    """Rolls dimensions, by default all, so that frequency zero is in the middle."""

    _func: Callable[..., Any] = staticmethod(torch.fft.fftshift)

    def __call__(self, input: torch.Tensor, dim: Ints | None = None) -> Result:
        return composed(self, lambda x: self._func(x, dim), input)


class IFFTShift(FFTShift):
    """The inverse of FFTShift."""

    _func = staticmethod(torch.fft.ifftshift)


class _Cosine(Primitive):
    _is_inverse = False

    def _transform(
        self,
        x: torch.Tensor,
        type: int,
        lengths: Sequence[int | None],
        axes: Sequence[int],
        norm: str | None,
    ) -> Result:
        choice(self, "type", type, [2])
        choice(self, "norm", norm, [None, "ortho"])
        if len(lengths) != len(axes) or any(n is not None and n < 1 for n in lengths):
            raise ValueError(f"{at(self)} needs a positive length for each of the axes {axes}.")

        def along_all(x: torch.Tensor) -> torch.Tensor:
            x = x if x.is_floating_point() or x.is_complex() else x.float()
            for n, axis in zip(lengths, axes):
                x = torch.movedim(x, axis, -1)
                x = x[..., :n]
                x = torch.movedim(x @ self._basis(n or x.shape[-1], x), -1, axis)
            return x

        return composed(self, along_all, x)

    def _basis(self, n: int, x: torch.Tensor) -> torch.Tensor:
        """The orthonormal matrix, without the rows that would meet padding."""
        steps = torch.arange(n, dtype=torch.float64, device=x.device)
        weights = torch.where(steps == 0, 1.0, 2.0).double().div(n).sqrt()
        basis = torch.cos(torch.outer(steps + 0.5, steps) * (math.pi / n)) * weights
        return (basis.T if self._is_inverse else basis)[: x.shape[-1]].to(x.dtype)


class DCT(_Cosine):
    """The orthonormal cosine transform of type 2 along an axis, as a matrix product."""

    def __call__(
        self,
        x: torch.Tensor,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
    ) -> Result:
        return self._transform(x, type, [n], [axis], norm)


class DCTN(_Cosine):
    """DCT along several axes, by default all, or as many of the last as `s` has lengths."""

    def __call__(
        self,
        x: torch.Tensor,
        type: int = 2,
        s: Ints | None = None,
        axes: Ints | None = None,
        norm: str | None = None,
    ) -> Result:
        count = x.ndim if s is None else len(ints(s))
        axes = ints(range(-count, 0) if axes is None else axes)
        return self._transform(x, type, [None] * len(axes) if s is None else ints(s), axes, norm)


class IDCT(DCT):
    """The inverse of DCT."""

    _is_inverse = True


class IDCTN(DCTN):
    """The inverse of DCTN."""

    _is_inverse = True


__all__ = [
    "DCT", "DCTN", "FFT", "FFT2", "FFTN", "HFFT", "HFFT2", "HFFTN", "IDCT", "IDCTN", "IFFT",
    "IFFT2", "IFFTN", "IHFFT", "IHFFT2", "IHFFTN", "IRFFT", "IRFFT2", "IRFFTN", "RFFT", "RFFT2",
    "RFFTN", "FFTShift", "IFFTShift",
]  # fmt: skip
