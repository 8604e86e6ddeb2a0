"""The smallest blocks that show faults of kinds that random programs have found."""

import numpy as np

import seqkit as sk
from seqkit import ops


def normal(rng, *shape, lengths=None, dtype="float32", grad=True, device="cpu"):
    return sk.LoDTensor(rng.standard_normal(shape).astype(dtype), lengths, requires_grad=grad, device=device)


def test_a_final_state_that_no_gradient_can_reach_wants_none(path, rng):
    """Otherwise a resumed run differentiates more than a whole one, which can change the order of its sums."""
    with (rnn := sk.DynamicRNN(path=path)).block():
        total, clock = rnn.memory(shape=[3]), rnn.memory(shape=[3], value=1.0)
        rnn.update_memory(total, total + clock * rnn.step_input(normal(rng, 5, 3, lengths=[2, 3])))
        rnn.update_memory(clock, ops.tanh(clock))
    assert rnn.final(total).requires_grad and not rnn.final(clock).requires_grad
