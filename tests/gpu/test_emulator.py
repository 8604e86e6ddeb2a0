"""The emulator finds planted faults, and the launcher refuses bad arguments."""

import re

import numpy as np
import pytest

from seqkit import nn
from seqkit._core.mode import using
from seqkit_kernels import get_backend
from seqkit_kernels.cuda.backend import CudaBackend
from seqkit_kernels.cuda.device import Kernel
from seqkit_kernels.cuda.emulator import Emulator, KernelFault
from seqkit_kernels.cuda.source import assemble
from support import random_tensor

BARRIER = re.compile(r"__syncthreads\(\);|cooperative_groups::this_grid\(\)\.sync\(\);")


class Sabotaged(Emulator):
    """Leaves out barrier number `victim`, counting through all the kernels that it compiles."""

    def __init__(self, victim):
        super().__init__()
        self.victim, self.barriers = victim, 0

    def compile(self, source):
        def keep(match):
            self.barriers += 1
            return "" if self.barriers - 1 == self.victim else match[0]

        return super().compile(source._replace(text=BARRIER.sub(keep, source.text)))


@pytest.mark.parametrize(("path", "least"), [("sequence", 7), ("batch", 6)])
def test_removing_any_barrier_of_a_forward_pass_is_found(emulator, path, least, rng):
    model, x = nn.GRU(72, reset_after=False), random_tensor(rng, [2, 3, 1, 2], 20)
    intact = Sabotaged(None)

    def forward(driver):
        with using(device=CudaBackend(driver), path=path, recording=False):
            return model(x).numpy()

    np.testing.assert_allclose(forward(intact), model(x).numpy(), atol=1e-6)
    assert intact.barriers >= least
    for victim in range(intact.barriers):
        with pytest.raises(KernelFault, match=r"races|unwritten"):
            forward(Sabotaged(victim))


def kernel(device, body, cooperative=False):
    source = assemble([], threads=64, shared_bytes=256, cooperative=cooperative)
    text = f'{source.text}\n#line 1 "planted.cu"\nKERNEL planted(float* out, const float* x, i64 n) {{\n{body}\n}}'
    return Kernel(get_backend(device).device.driver, source._replace(text=text))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("out[thread_in_grid()] = x[thread_in_grid() + 1];", r"out of bounds \(block 1, thread 63, planted.cu:2"),
        ("shared_at<float>(4)[threadIdx.x] = 1;", "out of bounds"),
        ("out[threadIdx.x] = 1;", "races with a write"),
        ("const i64 i = thread_in_grid(); out[i] = i < n - 1 ? out[i + 1] : 0;", "with a read"),
        ("out[thread_in_grid()] = shared_at<float>(0)[threadIdx.x];", "unwritten shared memory"),
        ("if (threadIdx.x == 1) out[blockIdx.x] = ((const Quad<float>*)(x + n / 128))->at[0];", "misaligned"),
        ("if (threadIdx.x < 40) __syncthreads();", "different barriers"),
        ("cooperative_groups::this_grid().sync();", "needs a cooperative launch"),
    ],
)
def test_a_planted_fault_is_named_and_the_next_launch_works(emulator, body, fault):
    backend = get_backend(emulator)
    out, x = backend.empty((128,), np.dtype("f")), backend.from_host(np.arange(128, dtype="f"))
    with pytest.raises(KernelFault, match=fault):
        kernel(emulator, body)(2, out, x, 128)
    kernel(emulator, "out[thread_in_grid()] = x[n - 1 - thread_in_grid()];")(2, out, x, 128)
    assert backend.to_host(out).tolist() == list(range(128))[::-1]


def test_the_launcher_refuses_what_cupy_would_pass_on(cuda):
    backend = get_backend(cuda)
    launch, x = kernel(cuda, "out[0] = x[0];", cooperative=True), backend.from_host(np.ones(1, "f"))
    elsewhere = CudaBackend(Emulator()).from_host(np.ones(1, "f"))
    for wrong in [np.ones(1, "f"), backend.from_host(np.ones(1, "d")), elsewhere, None, 0]:
        with pytest.raises(TypeError, match="planted: x must be a float32 array"):
            launch(1, x, wrong, 1)
    for wrong in [0.5, x, np.ones(1, int)]:
        with pytest.raises(TypeError, match="n must be an integer"):
            launch(1, x, x, wrong)
    with pytest.raises(TypeError, match="takes 3 arguments"):
        launch(1, x, x)
    with pytest.raises(ValueError, match="blocks"):
        launch(backend.device.limits.multiprocessors + 1, x, x, 1)
    out = backend.from_host(np.zeros(1, "f"))
    launch(0, out, x, 1)
    assert backend.to_host(out) == 0
