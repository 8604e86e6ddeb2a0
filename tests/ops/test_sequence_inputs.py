"""What the sequence ops refuse, and the less usual things that they take."""

import numpy as np
import pytest

import seqkit as sk
from seqkit import ops

X = sk.LoDTensor(np.arange(10, dtype="f").reshape(5, 2), [2, 3])
IDS, THREE = sk.LoDTensor([0, 1, 1, 1, 0], [2, 3]), sk.LoDTensor([1, 1, 1], [1, 1, 1])
CHAIN = np.zeros((4, 2), "f")

REFUSED = [
    (lambda: ops.sequence_reverse(X.numpy()), ValueError, "sequence_reverse .* no LoD"),
    (lambda: ops.sequence_concat(X), TypeError, "sequence_concat takes a list"),
    (lambda: ops.sequence_concat([IDS, THREE]), ValueError, "one has 2 and the other 3"),
    (lambda: ops.sequence_concat([X, X[:, :1]]), ValueError, r"sequence_concat: the rows of \[5, 2\] and \[5, 1\]"),
    (lambda: ops.sequence_concat([X, X.with_lengths([[2], [2, 3]])]), ValueError, "sequence_concat: .* levels"),
    (lambda: ops.sequence_concat([X, X.astype("float64")]), ValueError, "float32 and float64"),
    (lambda: ops.sequence_expand(X, THREE), ValueError, "each of the 3 sequences .* has 2"),
    (lambda: ops.sequence_expand(X, IDS, 1), ValueError, "ref_level is 1"),
    (lambda: ops.sequence_slice(X, [1, 1], [2, 2]), ValueError, "sequence 0 has 2 rows"),
    (lambda: ops.sequence_slice(X, [2**62, 0], [2**62, 0]), ValueError, "sequence 0 has 2 rows"),
    (lambda: ops.sequence_slice(X, [0, -1], 1), ValueError, "offset cannot be negative, but is -1 for sequence 1"),
    (lambda: ops.sequence_slice(X, [0], 1), ValueError, "offset has 1 entries"),
    (lambda: ops.sequence_slice(X, 0, [1.0, 1.0]), TypeError, "length must hold integers"),
    (lambda: ops.sequence_reshape(X, 4), ValueError, "sequence 1 has 6 elements"),
    (lambda: ops.sequence_pad(X, 0, 2), ValueError, "maxlen is 2, but sequence 1 has 3 rows"),
    (lambda: ops.sequence_pad(X, [1, 2, 3]), ValueError, "pad_value must be a number or one row"),
    (lambda: ops.sequence_pad(IDS, 0.5), ValueError, "int64, cannot hold"),
    (lambda: ops.sequence_pad(IDS.astype("uint8"), -1), ValueError, "uint8, cannot hold"),
    (lambda: ops.sequence_pad(IDS, sk.LoDTensor(1.5)), ValueError, "pad_value is 1.5"),
    (lambda: ops.sequence_pad(IDS, 2**70), ValueError, "sequence_pad: .* cannot hold"),
    (lambda: ops.sequence_erase(IDS, [2**70]), ValueError, "sequence_erase: .* cannot hold"),
    (lambda: ops.sequence_conv(X, np.ones((2, 1))), ValueError, "sequence_conv: float32 and float64"),
    (lambda: ops.sequence_unpad(np.ones((2, 3)), [1, 4]), ValueError, "sequence 1 has length 4"),
    (lambda: ops.sequence_mask([1.5]), TypeError, "must hold integers"),
    (lambda: ops.sequence_conv(X, np.ones((3, 1), "f")), ValueError, r"weight \[K \* D, F\]"),
    (lambda: ops.sequence_conv(X, np.ones((4, 3), "f"), np.ones(2, "f")), ValueError, r"bias must be \[3\]"),
    (lambda: ops.row_conv(X, np.ones((2, 3), "f")), ValueError, r"row_conv: x must be"),
    (lambda: ops.sequence_enumerate(IDS, 0), ValueError, "win_size must be at least 1"),
    (lambda: ops.sequence_erase(IDS, 1), TypeError, "tokens must be a list"),
    (lambda: ops.sequence_erase(X, [1]), TypeError, "must hold integers"),
    (lambda: ops.linear_chain_crf(X, CHAIN[:2], IDS), ValueError, r"transition must be a plain \[4, 2\]"),
    (lambda: ops.linear_chain_crf(X, CHAIN, IDS + 1), IndexError, "linear_chain_crf: id 2"),
    (lambda: ops.linear_chain_crf(X, CHAIN, THREE), ValueError, "label must be"),
    (lambda: ops.linear_chain_crf(X, CHAIN, IDS.with_lengths([3, 2])), ValueError, "LoDs differ"),
    (lambda: ops.crf_decoding(X, CHAIN.astype("d")), ValueError, "crf_decoding: float32 and float64"),
    (lambda: ops.ctc_loss(X, IDS), ValueError, "holds 0, which is the blank"),
    (lambda: ops.ctc_loss(X, IDS + 1), IndexError, "ctc_loss: id 2"),
    (lambda: ops.ctc_loss(X, THREE), ValueError, "one has 2 and the other 3"),
    (lambda: ops.ctc_loss(X, [1, 1]), ValueError, "ctc_loss .* no LoD"),
    (lambda: ops.ctc_greedy_decoder(X, 2), ValueError, "blank is 2"),
    (lambda: ops.edit_distance(IDS, THREE), ValueError, "edit_distance: .* pair up"),
]


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_one_offset_and_length_serve_for_all():
    assert ops.sequence_slice(X, 1, 1).numpy().tolist() == [[2, 3], [6, 7]]


def test_padding_and_unpadding_keep_the_outer_levels():
    x = IDS.with_lengths([[1, 0, 2], [2, 0, 3]])
    padded, lengths = ops.sequence_pad(x, -1)
    assert padded.numpy().tolist() == [[0, 1, -1], [-1, -1, -1], [1, 1, 0]]
    back = ops.sequence_unpad(padded, lengths)
    assert (back.lod(), back.numpy().tolist()) == (x.lod(), x.numpy().tolist())


@pytest.mark.parametrize(("lengths", "shape"), [([8], (1, 8, 2)), ([0, 0, 0], (3, 0, 2)), ([], (0, 0, 2))])
def test_padding_keeps_every_axis(lengths, shape, device):
    assert ops.sequence_pad(sk.LoDTensor(np.ones((sum(lengths), 2)), [lengths], device=device))[0].shape == shape


@pytest.mark.parametrize(
    ("op", "message"),
    [(ops.sequence_pad, "give maxlen"), (lambda x: ops.sequence_concat([x, x[:, :1]]), "must have one shape")],
)
def test_a_mistake_in_a_block_gives_the_line(op, message):
    rnn = sk.DynamicRNN()
    with pytest.raises(ValueError, match=f"(?s){message}.*test_sequence_inputs.py, line"), rnn.block():
        rnn.step_input(X)
        op(rnn.static_input(X))


def test_each_step_can_slice_its_own_window_of_a_static_input(path):
    rnn = sk.DynamicRNN(path=path)
    with rnn.block():
        rnn.step_input(X)
        rnn.output(ops.sequence_slice(rnn.static_input(IDS * 10 + 1), 0, rnn.step_idx + 1))
    assert [[s.tolist() for s in each] for each in rnn().to_sequences()] == [
        [[1], [1, 11]],
        [[11], [11, 11], [11, 11, 1]],
    ]


@pytest.mark.parametrize(("value", "gradient"), [(0.5, 8), ([0.5, 0.5], [4, 4])], ids=["number", "row"])
def test_a_pad_value_gets_its_gradient(value, gradient, path, device):
    x, eager, looped = (
        sk.LoDTensor(data, lengths, requires_grad=True, device=device)
        for data, lengths in [(np.ones((5, 2), "f"), [[2, 1], [2, 0, 3]]), (value, None), (value, None)]
    )
    with (rnn := sk.DynamicRNN(path=path)).block():
        rnn.output(ops.sequence_pad(rnn.step_input(x), looped, 3)[0])
    (ops.sum(ops.sequence_pad(x, eager)[0]) + ops.sum(rnn())).backward()
    assert eager.grad.numpy().tolist() == looped.grad.numpy().tolist() == gradient
