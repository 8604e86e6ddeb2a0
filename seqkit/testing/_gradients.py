"""Gradients against central differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from seqkit_kernels.formula import FLOAT64

from .._core.mode import using
from ._report import NothingToCheck, Report
from ._trial import Trial

_STEP = 1e-6  # near the cube root of float64's precision, where truncation and rounding errors balance
_MOST_ELEMENTS = 256  # of one tensor; each costs two calls


def check_gradients(
    fn: Callable[..., Any], *inputs: Any, parameters: Any = None, rtol: float = 1e-5, atol: float = 1e-7, seed: int = 0
) -> Report:
    """Check the gradients of `fn(*inputs)` against central differences, for a random cotangent.

    Covers every floating-point input and the trainable `parameters` (a layer, a parameter or a list of them; by
    default `fn`, if it is a layer). Everything is computed in float64, and the model is left as it was found.
    Of a tensor with more than 256 elements, 256 chosen by `seed` are checked, and one more: the worst that a
    search by halves finds, moving all the elements of each half at once.

    Raises an AssertionError that names the worst element's tensor, sequence and step; else returns a report.
    """
    trial = Trial("check_gradients", fn, inputs, parameters, seed)
    with using(float=FLOAT64), trial.replacing_values() as replace:
        for x in trial.tensors.values():
            replace(x, x.numpy().astype(FLOAT64))
        outputs = trial.outputs(recording=True)
        again = trial.outputs(recording=False, draws=1)
        if any(not np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, again, strict=True)):
            raise NothingToCheck(
                "check_gradients: the function is random: two calls on the same inputs differ. "
                "Put dropout layers in eval() mode, or call sk.seed(n) inside the function."
            )
        cotangents, analytic = trial.cotangents(outputs), trial.gradients(outputs)
        report, rng = Report("Gradients against central differences"), np.random.default_rng(seed)

        def slope(x: Any, original: np.ndarray, indices: np.ndarray, direction: np.ndarray) -> float:
            """Of `sum(outputs * cotangents)`, as these elements of `x` move."""
            ends = []
            for sign in (1, -1):
                moved = original.copy()
                moved.flat[indices] += sign * _STEP * direction
                replace(x, moved)
                ends.append([y.numpy() for y in trial.outputs(recording=False)])
            total = 0.0
            for dy, high, low in zip(cotangents, *ends, strict=True):
                if high.dtype.kind == "f":
                    changed = high != low  # an output that is infinite either way adds nothing
                    total += np.dot(dy[changed], high[changed] - low[changed]) / (2 * _STEP)
            return total

        for name, x in trial.tensors.items() if any(y.dtype.kind == "f" for y in outputs) else ():
            original, gradient = x.numpy(), analytic[name].ravel()
            scales = np.maximum(1.0, abs(np.nan_to_num(original.ravel(), posinf=0, neginf=0)))
            indices = np.sort(rng.permutation(original.size)[:_MOST_ELEMENTS])
            if original.size > _MOST_ELEMENTS:
                direction, suspects = scales * rng.choice([-1.0, 1.0], original.size), np.arange(original.size)
                while len(suspects) > 1:
                    halves = np.array_split(suspects, 2)
                    errors = [abs(slope(x, original, h, direction[h]) - gradient[h] @ direction[h]) for h in halves]
                    suspects = halves[np.argmax(errors)]
                indices = np.union1d(indices, suspects)
            numeric = np.array([slope(x, original, index, scales[index]) / scales[index] for index in indices])
            replace(x, original)
            allowed = atol + rtol * abs(numeric)
            report._compare(f"the gradient of {name}", x, indices, gradient[indices], numeric, allowed)
    return report._conclude("check_gradients")
