"""A fault for the gradient check to find."""

import seqkit as sk


class Planted(sk.Function):
    """The identity, whose gradient is scaled at one place."""

    def __init__(self, where, factor=1.001):
        self.where, self.factor = where, factor

    def forward(self, ctx, x):
        return x.copy()

    def backward(self, ctx, dy):
        dx = dy.copy()
        dx[self.where] *= self.factor
        return dx
