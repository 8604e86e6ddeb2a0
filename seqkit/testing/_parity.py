"""One model on every device and path."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from seqkit_kernels import hardware
from seqkit_kernels.formula import FLOAT64

from .._core.devices import backend_for
from .._core.mode import using
from .._core.tensor import LoDTensor
from .._recurrent.scan import PATHS, checked_path
from ._report import NothingToCheck, Report
from ._trial import Trial


def check_parity(
    model: Callable[..., Any],
    *inputs: Any,
    devices: Sequence[str] | None = None,
    paths: Sequence[str] | None = None,
    parameters: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Report:
    """Check that `model(*inputs)` gives the same outputs and gradients on every device and path, by default all.

    By default the devices are the CPU and a GPU if there is one; "cuda-emulator" must be named. Every op that `model`
    runs goes to the device, and every block and recurrent layer takes the path, wherever the model and inputs are
    kept. Random draws are the same in each run.

    `model` is a layer, or a function whose layers are given as `parameters`. Both tolerances default to 1e-4
    in float32 and 1e-10 in float64; a parameter's gradient, a sum over the batch, gets `atol` for each sequence.

    Raises an AssertionError that names the worst element's tensor, sequence and step; else returns a report.
    """
    devices = hardware() if devices is None else [devices] if isinstance(devices, str) else devices
    paths = PATHS if paths is None else [paths] if isinstance(paths, str) else paths
    runs = list(dict.fromkeys((backend_for(d).name, checked_path("check_parity", p)) for d in devices for p in paths))
    if len(runs) < 2:
        raise NothingToCheck(f"check_parity: nothing was compared, since there is only {runs} to run on.")
    trial = Trial("check_parity", model, inputs, parameters, seed)
    sequences = max([len(x) for x in inputs if isinstance(x, LoDTensor) and x.shape], default=1)

    def results(device: str, path: str) -> dict[str, tuple[LoDTensor, np.ndarray]]:
        with using(device=backend_for(device), path=path):
            outputs = trial.outputs(recording=True)
        gradients = trial.gradients(outputs)
        named = {f"output {i}": (y, y.numpy()) for i, y in enumerate(outputs)}
        return named | {f"the gradient of {name}": (trial.tensors[name], dx) for name, dx in gradients.items()}

    report, baseline = Report(f"Parity with {'/'.join(runs[0])}"), results(*runs[0])
    for run in runs[1:]:
        for (name, (like, got)), (first, expected) in zip(results(*run).items(), baseline.values(), strict=True):
            if (like.shape, like.lod()) != (first.shape, first.lod()):
                raise AssertionError(
                    f"check_parity: {name} on {'/'.join(run)} has another shape or LoD:\n{like}\n{first}"
                )
            default = 1e-10 if got.dtype == FLOAT64 else 1e-4
            absolute = (default if atol is None else atol) * (sequences if "of parameter" in name else 1)
            allowed = absolute + (default if rtol is None else rtol) * abs(expected.ravel().astype(FLOAT64))
            report._compare(
                f"{name} on {'/'.join(run)}", like, np.arange(got.size), got.ravel(), expected.ravel(), allowed
            )
    return report._conclude("check_parity")
