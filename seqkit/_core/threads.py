"""How many processor cores seqkit uses."""

import seqkit_kernels
from seqkit_kernels import cores

from .arguments import whole_number

_chosen = False  # whether the user has set the number


def set_num_threads(n: int) -> None:
    """Run CPU kernels on `n` threads, by default one for each available core. Results do not depend on it."""
    global _chosen
    seqkit_kernels.set_num_threads(whole_number("set_num_threads", "n", n))
    _chosen = True


def share_default(processes: int) -> None:
    """This many processes have the same cores. Threads wait by spinning, so a surplus would slow them all."""
    if not _chosen:
        seqkit_kernels.set_num_threads(max(1, len(cores()) // processes))
