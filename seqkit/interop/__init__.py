"""Exchange with PyTorch, ONNX, Arrow and SciPy. Each is imported by the first function that needs it."""

from ._arrow import from_arrow, to_arrow
from ._csr import from_csr, to_csr
from ._onnx import from_onnx, to_onnx
from ._torch import accelerate, from_jagged, from_packed, from_torch, to_jagged, to_packed, to_torch

__all__ = [
    "accelerate",
    "from_arrow",
    "from_csr",
    "from_jagged",
    "from_onnx",
    "from_packed",
    "from_torch",
    "to_arrow",
    "to_csr",
    "to_jagged",
    "to_onnx",
    "to_packed",
    "to_torch",
]
