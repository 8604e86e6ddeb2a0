import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "g2p.py"


def test_a_short_run_learns_and_is_wholly_fused():
    command = [sys.executable, EXAMPLE, "--words", "8000", "--epochs", "3", "--explain"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line for line in lines if "op by op" in line] == ["Left op by op: nothing"] * 3
    rate = re.fullmatch(r"word error rate: (\d+\.\d)%", lines[-1])
    assert float(rate[1]) < 75  # an untrained model gets every word wrong


def test_a_few_words_give_the_same_pronunciations_on_cuda(cuda):
    command = [sys.executable, EXAMPLE, "--words", "8", "--epochs", "1", "--device"]
    cpu, other = (subprocess.run([*command, d], capture_output=True, text=True, check=True) for d in ("cpu", cuda))
    assert other.stdout == cpu.stdout
    assert re.findall(r"loss=[\d.]+", other.stderr)[-1] == re.findall(r"loss=[\d.]+", cpu.stderr)[-1]
