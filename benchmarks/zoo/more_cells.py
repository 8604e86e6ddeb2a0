"""Further recurrences, of other sizes and layouts, written as in cells.py. `ZOO_CELLS` names this file to add them."""

import numpy as np
from cells import DRAW, H, K, cell

DRAW["identity"] = lambda rng, shape: np.eye(*shape)
UNIT, NORMAL = ("unit", (H, K)), ("normal", (H, K))


@cell([(H, K, K)], [UNIT, ("near one", (H, K)), UNIT, NORMAL, UNIT, ("fraction", (H, K))], (H, K))
def rwkv7(xp, S, r, w, k, v, kappa, a):
    """Its state is [values, keys], so it sums over the last axis."""
    removed = xp.einsum("bhvk,bhk->bhv", S, kappa)[..., None] * (kappa * a)[..., None, :]
    S = S * w[..., None, :] - removed + v[..., None] * k[..., None, :]
    return S, xp.einsum("bhvk,bhk->bhv", S, r)


@cell(
    [(8, 32, 64)],
    [("normal", (8, 32)), ("fraction", (8,)), ("normal", (64,)), ("normal", (64,))],
    (8, 32),
    [("negative", (8,)), ("normal", (8, 1))],
)
def mamba2(xp, h, x, dt, B, C, A, D):
    h = xp.exp(dt * A)[..., None, None] * h + xp.einsum("bh,bhp,bn->bhpn", dt, x, B)
    return h, xp.einsum("bhpn,bn->bhp", h, C) + D * x


@cell([(2, 128, 128)], [("unit", (2, 128)), ("unit", (2, 128)), ("normal", (2, 128)), ("fraction", (2,))], (2, 128))
def wide_delta(xp, S, q, k, v, beta):
    S = S + xp.einsum("bh,bhk,bhv->bhkv", beta, k, v - xp.einsum("bhk,bhkv->bhv", k, S))
    return S, xp.einsum("bhk,bhkv->bhv", q, S)


@cell([(16, 12, 20)], [("unit", (16, 12)), ("unit", (16, 12)), ("normal", (16, 20)), ("near one", (16, 12))], (16, 20))
def odd_gla(xp, S, q, k, v, decay):
    S = decay[..., None] * S + k[..., None] * v[..., None, :]
    return S, xp.einsum("bhk,bhkv->bhv", q, S)


@cell([(4, 32, 32)], [("unit", (4, 32)), ("unit", (4, 32)), ("normal", (4, 32))], (4, 32), [("identity", (32, 32))])
def householder(xp, S, q, k, v, identity):
    """A product of two matrices at each step."""
    S = (identity - 0.5 * k[..., None] * k[..., None, :]) @ S + k[..., None] * v[..., None, :]
    return S, xp.einsum("bhk,bhkv->bhv", q, S)


@cell([(128, 32)] * 2, [("normal", (128,))], (128,), [(kind, (128, 32)) for kind in ("fraction", "small", "normal")])
def s4d(xp, real, imaginary, u, a, b, C):
    real, imaginary = a * real - b * imaginary + u[..., None], a * imaginary + b * real
    return real, imaginary, xp.sum(C * real, axis=-1)


@cell([(H, K)] * 4, [("normal", (H, 4 * K))], (H, K), [("small", (H, K, 4 * K))])
def slstm(xp, h, c, n, m, x, R):
    gates = x + xp.einsum("bhi,hij->bhj", h, R)
    i, f, z, o = (gates[..., part * K : (part + 1) * K] for part in range(4))
    top = xp.maximum(f + m, i)
    i, f = xp.exp(i - top), xp.exp(f + m - top)
    c, n = f * c + i * xp.tanh(z), f * n + i
    h = xp.sigmoid(o) * c / n
    return h, c, n, top, h


@cell(
    [(6,), (6, 6)],
    [("normal", (3,))],
    (6,),
    [("small", (6, 6)), ("small", (3, 6)), ("identity", (6, 6)), ("identity", (3, 3))],
)
def kalman(xp, x, P, z, F, M, Q, R):
    x, P = xp.einsum("ij,bj->bi", F, x), xp.einsum("ij,bjk,lk->bil", F, P, F) + Q
    seen = M @ P
    gain = xp.solve(xp.einsum("bik,lk->bil", seen, M) + R, seen)
    x = x + xp.einsum("bij,bi->bj", gain, z - xp.einsum("ij,bj->bi", M, x))
    return x, P - xp.einsum("bij,bik->bjk", gain, seen), x


@cell(
    [(64,), (128, 20)],
    [("normal", (64,))],
    (64,),
    [("small", (64, 64)), ("small", (64, 60)), ("small", (20, 64)), ("normal", (128, 20))],
)
def memory_network(xp, h, M, x, U, W, V, addresses):
    """A controller with products, and a large memory that it reads and writes."""
    heads = h @ W
    key, erase, add = heads[:, :20], xp.sigmoid(heads[:, 20:40]), xp.tanh(heads[:, 40:])
    w = xp.softmax(xp.einsum("bnm,bm->bn", M + addresses, key), axis=-1)
    M = M * (1 - w[..., None] * erase[:, None, :]) + w[..., None] * add[:, None, :]
    h = xp.tanh(x + h @ U + xp.einsum("bn,bnm->bm", w, M) @ V)
    return h, M, h


@cell([(128, 2)], [("normal", (128, 2))], (128, 2), [("normal", (128,))])
def rotations(xp, h, x, angle):
    c, s = 0.9 * xp.cos(angle), 0.9 * xp.sin(angle)
    h = xp.stack([c * h[..., 0] - s * h[..., 1], s * h[..., 0] + c * h[..., 1]], axis=-1) + x
    return h, xp.tanh(h)
