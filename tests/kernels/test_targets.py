"""Other processors: their vector shapes run here, and their real instruction sets are compiled and read."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from seqkit_kernels.cpu import jobs, tiles
from seqkit_kernels.cpu.codegen.jit import optimise
from seqkit_kernels.cpu.codegen.target import SHAPES, Target, host_target

PROCESSORS = {
    "avx512": (Target("x86_64-unknown-linux-gnu", "icelake-server", "+fma", "avx512"), r"vfmadd\w+ps\s.*%zmm", 24),
    "avx2": (Target("x86_64-unknown-linux-gnu", "haswell", "+fma", "avx2"), r"vfmadd\w+ps\s.*%ymm", 12),
    "neon": (Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", "neon"), r"fmla\s+v\d+\.4s", 24),
}


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != host_target().shape])
def test_kernels_are_right_at_another_vector_width(shape):
    command = [sys.executable, "-m", "pytest", "-n0", "-k", "cpu", Path(__file__).with_name("test_primitives.py")]
    done = subprocess.run(command, env=os.environ | {"SEQKIT_CPU_TARGET": shape}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_override_changes_the_tiles(run_python):
    script = """
        import numpy as np
        from seqkit_kernels import get_backend
        print(get_backend("cpu").pack(np.ones((1, 1), "f"), False).shape[-1])
    """
    assert [run_python(script, SEQKIT_CPU_TARGET=shape) for shape in ("avx512", "sse")] == ["64", "8"]


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_full_tile_keeps_its_sums_in_registers(name):
    target, multiply_add, sums = PROCESSORS[name]
    machine, module = optimise(target, tiles.generate_product, np.dtype(np.float32))
    function = machine.emit_assembly(module).split("\ntile_6x1:")[1].split(".Lfunc_end")[0]
    blocks = re.split(r"\n\.LBB\w+:", function)
    hottest = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
    count = len(re.findall(multiply_add, hottest))
    assert count > 0 and count % sums == 0
    assert not re.search(r"[yz]mm.*\(%r[sb]p\)|\(%r[sb]p\).*[yz]mm|\bq\d+, \[sp", hottest), "a vector is spilled"


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_thread_pool_compiles(name):
    machine, module = optimise(PROCESSORS[name][0], jobs.generate)
    assert "serve:" in machine.emit_assembly(module)
