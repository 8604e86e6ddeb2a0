import re


def last_number(done):
    return float(re.findall(r"\d+\.\d+", done.stdout)[-1])


def test_the_new_cell_is_checked_and_learns(cuda, example):
    done = example("new_cell", "--steps", 300, "--against", cuda)
    assert "Gradients against finite differences" in done.stdout and f"on {cuda}/batch" in done.stdout
    assert last_number(done) < 0.1  # always answering 0 gives about 0.6


def test_the_new_cell_trains_on_cuda(cuda, example):
    cpu, other = (example("new_cell", "--steps", 2, "--device", device, "--against", cuda) for device in ("cpu", cuda))
    assert last_number(other) == last_number(cpu)


def test_digits_are_read(example):
    assert last_number(example("read_digits", "--steps", 300, "--test-images", 100)) < 10


def test_digits_are_read_alike_on_cuda(cuda, example):
    options = "--steps", 1, "--batch-size", 1, "--test-images", 1, "--device"
    cpu, other = (example("read_digits", *options, device) for device in ("cpu", cuda))
    assert other.stdout == cpu.stdout
    assert re.findall(r"loss=[\d.]+", other.stderr)[-1] == re.findall(r"loss=[\d.]+", cpu.stderr)[-1]
