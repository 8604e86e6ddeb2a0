"""`einsum` and `@`: against NumPy, in blocks, at the edges of their kernels, and on bad input."""

import math
import tracemalloc

import numpy as np
import pytest

import seqkit as sk
from blocks import in_a_block
from seqkit import ops, testing
from support import assert_long_sum, assert_same_bits, many_terms, random_tensor

LENGTHS = [3, 0, 2]


def random_problem(rng, sizes):
    """Subscripts whose first operand and result begin with the rows, "b", and a shape for each operand."""
    size = {"b": sum(LENGTHS), **{letter: int(rng.choice(sizes)) for letter in "hijk"}}
    terms, shapes = [], []
    for number in range(rng.integers(1, 5)):
        letters = "".join(rng.choice(list("hijk"), rng.integers(0, 4), replace=rng.random() < 0.2))
        stretched = {letter for letter in letters if rng.random() < 0.1}
        terms.append("b" * bool(number == 0 or rng.random() < 0.5) + letters)
        shapes.append([1 if letter in stretched else size[letter] for letter in terms[-1]])
    kept = [letter for letter in rng.permutation(list("hijk")) if letter in "".join(terms) and rng.random() < 0.6]
    order = rng.permutation(len(terms))
    return [terms[i] for i in order], "b" + "".join(kept), [shapes[i] for i in order]


def numpy_gradient(terms, result, arrays, cotangent, which):
    """The result is linear in each operand, so its gradient is its values at the unit arrays."""
    others = [a for i, a in enumerate(arrays) if i != which]
    units = np.eye(arrays[which].size).reshape(arrays[which].size, *arrays[which].shape)
    subscripts = ",".join(["z" + terms[which], *(t for i, t in enumerate(terms) if i != which), result]) + "->z"
    return np.einsum(subscripts, units, *others, cotangent).reshape(arrays[which].shape)


@pytest.mark.parametrize("where", ["plain", "sequences", "block"])
@pytest.mark.parametrize("sizes", [(1, 2, 3), (0, 1, 2)], ids=str)
def test_random_subscripts_give_numpys_values_and_gradients(where, sizes, rng):
    for _ in range(150):
        terms, result, shapes = random_problem(rng, sizes)
        if where != "block" and rng.random() < 0.3:
            result = result[1:] if where == "sequences" else "".join(rng.permutation(list(result)))
        subscripts, arrays = f"{','.join(terms)}->{result}", [np.asarray(rng.standard_normal(s)) for s in shapes]
        levels = [LENGTHS if term[:1] == "b" and where != "plain" else None for term in terms]
        xs = [sk.LoDTensor(a, each, requires_grad=True) for a, each in zip(arrays, levels, strict=True)]

        def function(*xs, subscripts=subscripts):
            return ops.einsum(subscripts, *xs)

        y, expected = in_a_block(function, *xs) if where == "block" else function(*xs), np.einsum(subscripts, *arrays)
        close = {"rtol": 1e-11, "atol": 1e-11, "strict": True, "err_msg": f"{subscripts} {shapes}"}
        np.testing.assert_allclose(y.numpy(), expected, **close)
        assert y.recursive_sequence_lengths() == ([LENGTHS] if "b" in result and where != "plain" else [])
        y.backward(cotangent := rng.standard_normal(y.shape))
        for which, x in enumerate(xs):
            np.testing.assert_allclose(x.grad.numpy(), numpy_gradient(terms, result, arrays, cotangent, which), **close)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba", [(2, 3)]),
        ("aB", [(2, 3)]),
        ("ii", [(3, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("i,i", [(3,), (3,)]),
        (",->", [(), ()]),
        (" ...ij , ...jk -> ...ik ", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j...->...i", [(2, 5, 4, 3), (3, 4)]),
        ("...i,i", [(3,), (3,)]),
        ("i->...i", [(3,)]),
    ],
    ids=str,
)
def test_numpys_spellings(subscripts, shapes, rng):
    arrays = [np.asarray(rng.standard_normal(shape)) for shape in shapes]
    np.testing.assert_allclose(ops.einsum(subscripts, *arrays).numpy(), np.einsum(subscripts, *arrays), strict=True)


STACKS = [(4,), (2, 4), (1, 2, 4), (5, 2, 4), (3, 1, 1, 4), (0, 1, 2, 4)], [(4,), (4, 3), (5, 4, 1), (1, 5, 4, 3)]


@pytest.mark.parametrize("left", STACKS[0], ids=str)
@pytest.mark.parametrize("right", STACKS[1], ids=str)
def test_matmul_broadcasts_as_numpy_does(left, right, rng):
    a, b = rng.standard_normal(left), rng.standard_normal(right)
    np.testing.assert_allclose((sk.LoDTensor(a) @ b).numpy(), a @ b, rtol=1e-12, strict=True)


WEIGHTED = {  # function, the shape of a row, the shape of the weight
    "heads": (lambda xp, x, w: xp.einsum("bhi,hij->bhj", x, w), (3, 16), (3, 16, 17)),
    "transposed heads": (lambda xp, x, w: xp.einsum("jhi,bih->bhj", w, x), (16, 3), (17, 3, 16)),
    "heads by @": (lambda xp, x, w: x[..., None, :] @ w, (3, 16), (3, 16, 17)),
    "many heads": (lambda xp, x, w: xp.einsum("bhi,hij->bhj", x, w), (65, 16), (65, 16, 16)),
    "several axes": (lambda xp, x, w: xp.einsum("bmij,jkil->blmk", x, w), (2, 4, 5), (5, 3, 4, 6)),
    "on the left": (lambda xp, x, w: w @ x, (16, 3), (17, 16)),
    "small, on both sides": (lambda xp, x, w: w @ x @ w.mT, (3, 3), (2, 3)),
    "a vector": (lambda xp, x, w: w @ x @ w, (3, 3), (3,)),
}


@pytest.mark.parametrize(("function", "row", "shape"), WEIGHTED.values(), ids=WEIGHTED)
@pytest.mark.parametrize("block", [False, True])
def test_products_with_a_weight(function, row, shape, block, rng):
    def run(x, w):
        return in_a_block(lambda *xs: function(ops, *xs), x, w) if block else function(ops, x, w)

    x, w = random_tensor(rng, LENGTHS, *row, dtype=np.float64), sk.LoDTensor(rng.standard_normal(shape))
    assert run(x, w).lod() == x.lod()
    np.testing.assert_allclose(run(x, w).numpy(), function(np, x.numpy(), w.numpy()), atol=1e-12, strict=True)
    testing.check_gradients(run, x, w)


@pytest.mark.parametrize("subscripts", ["bmk,bkn->bmn", "bkm,bkn->bmn", "bmk,bnk->bmn"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sizes_on_both_sides_of_every_tile_and_chain(subscripts, dtype, device, rng):
    """Small whole numbers make every sum exact."""
    sizes = [(1, 3, 2), (5, 33, 7), (2, 2100, 3), (6, 129, 1)]
    sizes += [(67, 9, 300), (7, 4200, 77), (300, 1030, 1), (1, 17, 521)] if device != "cuda-emulator" else []
    for m, k, n in sizes:
        size = {"b": 2, "m": m, "k": k, "n": n}
        terms = subscripts.partition("->")[0].split(",")
        arrays = [rng.integers(-3, 4, [size[letter] for letter in term]).astype(dtype) for term in terms]
        got = ops.einsum(subscripts, *(sk.LoDTensor(a, device=device) for a in arrays))
        np.testing.assert_array_equal(got.numpy(), np.einsum(subscripts, *arrays), strict=True)


INVARIANT = {  # the shape of each operand, in which None stands for the rows
    "bmk,bkn->bmn": [(None, 5, 40), (None, 40, 19)],
    "bmk,bkn->bnm": [(1, 5, 40), (None, 40, 19)],
    "bk,bnk->bn": [(None, 40), (1, 19, 40)],
    "bk,k->b": [(None, 2500), (2500,)],
    "bhi,hij->bhj": [(None, 3, 9), (3, 9, 5)],
    "bi,ij,jk->bk": [(None, 9), (9, 40), (40, 9)],
}


@pytest.mark.parametrize(("subscripts", "shapes"), INVARIANT.items(), ids=INVARIANT)
@pytest.mark.parametrize("with_lod", [False, True])
def test_one_row_alone_has_the_bits_that_it_has_in_a_large_batch(subscripts, shapes, with_lod, rng):
    arrays = [rng.standard_normal([n or 300 for n in shape], np.float32) for shape in shapes]

    def first_row(rows):
        xs = [
            sk.LoDTensor(a if shape[0] else a[:rows], [rows] if with_lod and not shape[0] else None, requires_grad=True)
            for a, shape in zip(arrays, shapes, strict=True)
        ]
        y = ops.einsum(subscripts, *xs)
        y.backward(y.numpy())
        return y.numpy()[0], *(x.grad.numpy()[0] for x, shape in zip(xs, shapes, strict=True) if not shape[0])

    for alone, together in zip(first_row(1), first_row(300), strict=True):
        assert_same_bits(alone, together)


@pytest.mark.parametrize(("subscripts", "shape"), [("bhi,hij->bhj", (2, 2, 3)), ("bhi,i->bh", (2,))])
def test_a_weights_gradient_is_accurate_over_many_rows(subscripts, shape, device):
    rows, value = many_terms(device), np.float32(0.1)
    x = sk.LoDTensor(np.full((rows, 2, 2), value), [rows], device=device)
    w = sk.LoDTensor(np.ones(shape, np.float32), requires_grad=True, device=device)
    ops.sum(ops.einsum(subscripts, x, w)).backward()
    assert_long_sum(w.grad.numpy(), np.full(shape, float(value) * rows * (2 if len(shape) == 1 else 1)))


@pytest.mark.parametrize("subscripts", ["bhi,bhj->ij", "bhi,bhj->hij", "bhi,bhi->"])
def test_a_sum_over_many_rows_is_accurate(subscripts, device):
    rows, few = many_terms(device), np.full((1, 2, 2), 0.3, np.float32)
    x = sk.LoDTensor(np.repeat(few, rows, 0), [rows], device=device)
    assert_long_sum(ops.einsum(subscripts, x, x).numpy(), np.einsum(subscripts, *[few.astype(float)] * 2) * rows)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bmk,bkn->bmn", [(4, 200, 200)] * 2),
        ("bi,bj,bj->bi", [(4, 5000)] * 3),
        ("ir,rj,bj->bi", [(4000, 2), (2, 4000), (4, 4000)]),
    ],
)
def test_no_temporary_is_much_larger_than_the_operands(subscripts, shapes):
    xs = [sk.LoDTensor(np.ones(shape, np.float32), requires_grad=True) for shape in shapes]
    ops.sum(ops.einsum(subscripts, *(x[tuple(slice(3) for _ in x.shape)] for x in xs))).backward()  # compiles
    tracemalloc.start()
    try:
        ops.sum(ops.einsum(subscripts, *xs)).backward()
        assert tracemalloc.get_traced_memory()[1] < 50 * 4 * sum(map(math.prod, shapes))
    finally:
        tracemalloc.stop()


def test_integers_give_int64_and_never_widen_a_float():
    small = np.full((2, 2), 200, np.uint8)
    assert_same_bits(ops.einsum("ij,jk", small, small).numpy(), np.full((2, 2), 80_000))
    assert_same_bits(ops.einsum("ij,jk,", small, np.ones((2, 2), "f"), 0.5).numpy(), np.full((2, 2), 200, "f"))


def test_a_diagonal_ignores_what_is_off_it():
    assert ops.einsum("ii->i", np.array([[1, np.nan], [np.inf, 2]])).numpy().tolist() == [1, 2]


def ones(*shape, lengths=None):
    return sk.LoDTensor(np.ones(shape, np.float32), lengths)


X = ones(5, 2, 3, lengths=LENGTHS)
MISTAKES = {
    "no subscripts": (lambda: ops.einsum(X, [0, 1, 2]), TypeError, "subscripts come first"),
    "no operands": (lambda: ops.einsum("i"), ValueError, "for 1 operands, but got 0"),
    "not a tensor": (lambda: ops.einsum("i", "x"), TypeError, "einsum: expected a LoDTensor"),
    "a digit": (lambda: ops.einsum("b1j", X), ValueError, "must be letters"),
    "two arrows": (lambda: ops.einsum("bij->bi->b", X), ValueError, "must be letters"),
    "two ellipses": (lambda: ops.einsum("...i...", X), ValueError, "at most one"),
    "too few axes": (lambda: ops.einsum("bi", X), ValueError, r"names 2 axes.*\[5, 2, 3\]"),
    "too many axes": (lambda: ops.einsum("bijk...", X), ValueError, "names 4 axes"),
    "a lost ellipsis": (lambda: ops.einsum("b...->b", X), ValueError, r"needs a '\.\.\.'"),
    "a new letter": (lambda: ops.einsum("bij->bk", X), ValueError, "'k' but no operand"),
    "a repeated letter": (lambda: ops.einsum("bij->bii", X), ValueError, "'i' more than once"),
    "a diagonal": (lambda: ops.einsum("bii->b", X), ValueError, "equal size"),
    "sizes": (lambda: ops.einsum("bij,j->bi", X, ones(4)), ValueError, "sizes 3 and 4 on 'j'"),
    "floats": (lambda: ops.einsum("bij,j->bi", X, np.ones(3)), ValueError, "einsum: float32 and float64"),
    "moved rows": (lambda: ops.einsum("bij->ibj", X), ValueError, "must stay first"),
    "stretched rows": (lambda: ops.einsum("b,b->b", ones(4), ones(1, lengths=[1])), ValueError, "never stretched"),
    "two LoDs": (lambda: ops.einsum("bij,b->b", X, ones(5, lengths=[5])), ValueError, "LoDs differ"),
    "summed steps": (lambda: in_a_block(lambda x: ops.einsum("bij->ij", x), X), ValueError, "mix the sequences"),
    "moved steps": (lambda: in_a_block(lambda x: ops.einsum("bij->ibj", x), X), ValueError, "must stay first"),
    "captured rows": (lambda: in_a_block(lambda x: x @ ones(5, 3, 2), X), ValueError, "captured tensor"),
    "steps on the right": (lambda: in_a_block(lambda x: x @ x[:, 0], X), ValueError, "mix the sequences"),
    "depths": (lambda: X @ ones(5, 1, 2), ValueError, "has 3 columns"),
    "heads": (lambda: X @ ones(2, 3, 4), ValueError, "sizes 5 and 2.*matrix per head"),
    "rows under a stack": (lambda: X[:, 0] @ ones(2, 3, 4), ValueError, "must stay first"),
    "mT of rows": (lambda: X[:, 0].mT, ValueError, "row axis"),
}


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_a_plain_row_stretches_to_a_single_row_of_sequences():
    assert ops.einsum("b,b->b", ones(1), ones(1, lengths=[1])).lod() == [[0, 1]]
