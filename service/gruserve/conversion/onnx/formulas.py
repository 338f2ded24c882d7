"""Activations as ONNX nodes in one dtype, from operators that onnxruntime has for float64 too."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gruserve.conversion.onnx.builder import Builder

_ERF_POINTS, _ERF_REACH = 40, 6.0


@dataclass(frozen=True)
class Formula:
    b: Builder
    dtype: DTypeLike

    def __call__(self, op_type: str, *operands: str | float) -> str:
        return self.b.op(op_type, *(x if isinstance(x, str) else self.b.constant(x, self.dtype) for x in operands))

    def clip(self, x: str, low: float, high: float) -> str:
        """onnxruntime has Clip for float64 only from opset 12."""
        return self("Clip", x, low, high) if self.b.opset >= 12 else self("Min", self("Max", x, low), high)

    def hard_sigmoid(self, x: str, slope: float, offset: float = 0.5) -> str:
        return self.clip(self("Add", self("Mul", x, slope), offset), 0, 1)

    def leaky(self, x: str, slope: float) -> str:
        return self("Add", self("Relu", x), self("Mul", self("Min", x, 0), slope))

    def softsign(self, x: str) -> str:
        return self("Div", x, self("Add", self("Abs", x), 1))

    def elu(self, x: str, alpha: float = 1.0) -> str:
        return self("Add", self("Relu", x), self("Mul", self("Sub", self("Exp", self("Min", x, 0)), 1), alpha))

    def softplus(self, x: str) -> str:
        return self("Add", self("Relu", x), self("Log", self("Add", self("Exp", self("Neg", self("Abs", x))), 1)))

    def erf(self, x: str) -> str:
        """onnxruntime has no Erf for float64, so there its integral is taken by Gauss-Legendre quadrature."""
        if np.dtype(self.dtype) != np.float64:
            return self("Erf", x)
        points, weights = np.polynomial.legendre.leggauss(_ERF_POINTS)
        x = self("Clip", x, -_ERF_REACH, _ERF_REACH)
        heights = self("Exp", self("Mul", self.b.unsqueeze(self("Mul", x, x), -1), self.b.constant(-(points**2))))
        areas = self("Mul", heights, self.b.constant(weights / math.sqrt(math.pi)))
        return self("Mul", x, self.b.op("ReduceSum", areas, self.b.ints(-1), keepdims=0))

    def gelu(self, x: str) -> str:
        return self("Mul", self("Mul", x, 0.5), self("Add", self.erf(self("Mul", x, math.sqrt(0.5))), 1))
