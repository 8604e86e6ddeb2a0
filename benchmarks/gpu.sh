#!/usr/bin/env bash
# Everything that needs a real GPU, in parts that each end within eight minutes and go on after a failure.
#
#   benchmarks/gpu.sh FOLDER [check] [tests] [sanitizer] [speed]
#
# Each part's output goes to FOLDER/PART.log, and the exit status says whether all of them passed.
set -u
folder=$(realpath -m "${1:?give a folder for the results}")
shift
mkdir -p "$folder"
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels" PYTHONUNBUFFERED=1

# Both paths, parity with the CPU, and one timing beside cuDNN.
check() {
  python3 -m pytest -q -m gpu tests/gpu/test_against_cpu.py -k "lstm-256-float32 or gru-64-float32" &&
    python3 benchmarks/compare.py --device cuda --who seqkit,torch_packed,torch_padded --cells lstm --workloads sentences
}

tests() {
  python3 -m pytest -q -m gpu --maxprocesses 16 --tb=short
}

sanitizer() {
  local status=0
  for tool in memcheck racecheck synccheck; do
    compute-sanitizer --tool $tool --error-exitcode 1 python3 benchmarks/every_kernel.py || status=1
  done
  return $status
}

speed() {
  python3 benchmarks/compare.py --device cuda --who seqkit,torch_packed,torch_padded --save "$folder/speed.json"
}

export folder
export -f check tests sanitizer speed
nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | tee "$folder/card.log"
python3 -c "import seqkit as sk; sk.LoDTensor(1, device='cuda')" || exit # or every test would skip
failed=0
for part in ${*:-check tests sanitizer speed}; do
  if timeout 480 bash -c "$part" >"$folder/$part.log" 2>&1; then echo "$part passed"; else echo "$part FAILED" && failed=1; fi
  tail -n 3 "$folder/$part.log"
done
exit $failed
