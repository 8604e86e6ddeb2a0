"""How many processor cores seqkit uses."""

import seqkit_kernels

from .arguments import whole_number


def set_num_threads(n: int) -> None:
    """Run CPU kernels on `n` threads, by default one for each available core. Results do not depend on it."""
    seqkit_kernels.set_num_threads(whole_number("set_num_threads", "n", n))
