"""The matrix product."""

from .._core.errors import bad_type, bad_value
from .._core.tensor import LoDTensor, has_rows
from .._primitives import dense, rules
from .._primitives.dense import as_tensors
from .._primitives.products import affine


def matmul(a: LoDTensor, b: LoDTensor) -> LoDTensor:
    """`a @ b`, as in NumPy, with the LoD of `a`. Each row's result is independent of the other rows.

    The fast case is a matrix or vector on the right. Stacks of matrices, such as `[T, m, k] @ [T, k, n]`, are
    multiplied through a temporary of `[T, m, k, n]`, which suits small ones only.
    """
    a, b = as_tensors("matmul", a, b)
    if not a.shape or not b.shape or (a.ndim == 1 and has_rows(a)):
        raise bad_value(
            f"matmul: cannot multiply {rules.show(a.shape)} by {rules.show(b.shape)}; each side needs an axis to "
            "sum over, and on the left that cannot be the rows of sequences."
        )
    if b.ndim > 2:
        if a.ndim == 1 or a.shape[-1] != b.shape[-2]:
            raise bad_value(f"matmul: cannot multiply {rules.show(a.shape)} by the stack {rules.show(b.shape)}.")
        if "f" not in (a.dtype.kind, b.dtype.kind):  # the products need the room that their sum has
            a, b = dense.summable(a), dense.summable(b)
        terms = dense.reshape(a, (*a.shape, 1)) * dense.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
        total = dense.reduce("sum", terms, terms.ndim - 2)
        return dense.reshape(total, (*terms.shape[:-2], terms.shape[-1]))
    if "f" not in (a.dtype.kind, b.dtype.kind):
        raise bad_type(f"matmul: one side must be floating-point, but they are {a.dtype} and {b.dtype}; use .astype().")
    weight = b if b.dtype.kind == "f" else dense.astype(b, a.dtype)
    if b.ndim == 2:
        return affine(a, weight)
    return dense.reshape(affine(a, dense.reshape(weight, (b.shape[0], 1))), a.shape[:-1])
