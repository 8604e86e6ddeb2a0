"""Running a function of rows as the step of a block."""

import seqkit as sk


def in_a_block(function, *xs):
    """Op by op, on symbols. Tensors with a LoD are step inputs, and the others are captured."""
    with (rnn := sk.DynamicRNN(path="reference")).block():
        rnn.output(function(*(rnn.step_input(x) if x.lod() else x for x in xs)))
    return rnn()


def eagerly(function, *xs):
    return function(*xs)
