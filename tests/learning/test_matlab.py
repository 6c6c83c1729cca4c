"""MATLAB's conventions, against enumeration."""

import itertools

import numpy as np
import pytest
from pytest import approx

import undertow as ut

TRANS, EMIS = np.array([[0.8, 0.2], [0.3, 0.7]]), np.array([[0.5, 0.5, 0], [0.1, 0.3, 0.6]])
SEQ = [1, 3, 2, 3, 1]
PATHS = np.array(list(itertools.product(range(2), repeat=5)))
BEFORE = np.c_[np.zeros(32, int), PATHS[:, :-1]]
JOINT = (TRANS[BEFORE, PATHS] * EMIS[PATHS, np.array(SEQ) - 1]).prod(axis=1)


def test_decode_and_viterbi():
    pstates, logpseq, forward, backward, scale = ut.matlab.hmmdecode(SEQ, TRANS, EMIS)
    assert logpseq == approx(np.log(JOINT.sum())) == np.log(scale).sum()
    assert pstates[1] == approx(JOINT @ PATHS / JOINT.sum())
    assert (forward * backward)[:, 1:] == approx(pstates) and forward[:, 0].tolist() == [1, 0]
    assert backward[:, 0] == approx(TRANS @ (EMIS[:, 0] * backward[:, 1]) / scale[1])
    assert (ut.matlab.hmmviterbi(SEQ, TRANS, EMIS) == PATHS[JOINT.argmax()] + 1).all()
    named = ut.matlab.hmmviterbi("acbca", TRANS, EMIS, symbols="abc", statenames=["x", "y"])
    assert named.tolist() == ["xy"[state] for state in PATHS[JOINT.argmax()]]


def test_generate_starts_from_row_one_and_estimate_counts():
    assert ut.matlab.hmmgenerate(3, [[0, 1], [1, 0]], np.eye(2))[1].tolist() == [2, 1, 2]
    trans, emis = ut.matlab.hmmestimate(*ut.matlab.hmmgenerate(50_000, TRANS, EMIS, rng=0))
    assert trans == approx(TRANS, abs=0.01) and emis == approx(EMIS, abs=0.01)
    trans, emis = ut.matlab.hmmestimate([1, 2, 2], [1, 1, 2], pseudoemissions=np.ones((2, 3)))
    assert trans.tolist() == [[0.5, 0.5], [0, 0]] and emis[1].tolist() == [0.25, 0.5, 0.25]


def test_a_step_of_training_counts_the_move_out_of_state_one():
    counts = np.zeros((2, 2))
    np.add.at(counts, (BEFORE, PATHS), JOINT[:, None])
    with pytest.warns(UserWarning, match="did not converge"):
        trans, _ = ut.matlab.hmmtrain(SEQ, TRANS, EMIS, maxiterations=1)
    assert trans == approx(counts / counts.sum(axis=1, keepdims=True))


@pytest.mark.parametrize(("algorithm", "error"), [("BaumWelch", 0.03), ("Viterbi", 0.15)])
def test_training_on_a_matrix_of_sequences(algorithm, error):
    emis = [[0.9, 0.1, 0], [0.05, 0.05, 0.9]]
    seqs = np.array([ut.matlab.hmmgenerate(500, TRANS, emis, rng=seed)[0] for seed in range(20)])
    trans, found = ut.matlab.hmmtrain(seqs, [[0.6, 0.4], [0.4, 0.6]], EMIS, algorithm=algorithm)
    assert trans == approx(TRANS, abs=error) and found == approx(np.array(emis), abs=error)


def test_a_symbol_of_zero_is_refused():
    with pytest.raises(ut.UndertowError, match="row 1"):
        ut.matlab.hmmviterbi([1, 0], TRANS, EMIS)
