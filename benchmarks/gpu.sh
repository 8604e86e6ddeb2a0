#!/usr/bin/env bash
# Everything that needs a real GPU: the tests, compute-sanitizer, and the benchmark against cuDNN.
# Name the parts to run only some: benchmarks/gpu.sh [tests] [sanitizer] [speed]
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels"
parts=" ${*:-tests sanitizer speed} "

nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
python3 -c "import seqkit as sk; sk.LoDTensor(1, device='cuda')" # or every test would skip

if [[ $parts == *" tests "* ]]; then
  python3 -m pytest -q -m gpu
fi
if [[ $parts == *" sanitizer "* ]]; then
  for tool in memcheck racecheck synccheck; do
    # CuPy's pool hands out parts of large blocks, within which an overrun would go unseen.
    compute-sanitizer --tool $tool --error-exitcode 1 python3 -c "
import cupy, pytest
cupy.cuda.set_allocator(None)
raise SystemExit(pytest.main(['-q', '-n0', '-m', 'gpu', 'tests/kernels/test_primitives.py', 'tests/recurrent/test_generation.py']))"
  done
fi
if [[ $parts == *" speed "* ]]; then
  for tf32 in "" ":tf32=true"; do
    python3 benchmarks/compare.py --device cuda --who "seqkit,torch_packed$tf32,torch_padded$tf32"
  done
fi
