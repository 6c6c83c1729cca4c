"""The n best paths against enumeration, and labels that training never saw."""

import pickle
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import logsumexp, softmax

import undertow as ut
from undertow.algorithms.discrete.sparse import passes
from undertow.cli import main


def enumerated(start, matrices, logs):
    """Every possible path and its log-probability, best first. `matrices[t]` leads into row t."""
    paths, rows = np.array(list(product(range(len(start)), repeat=len(logs)))), np.arange(len(logs))
    with np.errstate(divide="ignore"):
        totals = np.log(start[paths[:, 0]]) + np.log(matrices[rows[1:], paths[:, :-1], paths[:, 1:]]).sum(axis=1)
    totals += logs[rows, paths].sum(axis=1)
    return {tuple(paths[at]): totals[at] for at in np.argsort(-totals) if totals[at] > -np.inf}


@pytest.mark.parametrize("seed", range(25))
def test_best_paths_equal_enumeration(seed, monkeypatch):
    rng, kind = np.random.default_rng(seed), ("dense", "zeros", "sparse", "logit", "rates")[seed % 5]
    monkeypatch.setattr(passes, "_BLOCK", [2**20, 1][seed % 2])
    states, lengths, best = int(rng.integers(2, 5)), [6, 1, 3], int(rng.choice([1, 2, 5, 40, 10**9]))
    x, z, times = rng.normal(size=10), rng.normal(size=10), rng.exponential(size=10).cumsum()
    x[2], start, known = np.nan, rng.dirichlet(np.ones(states)), [None] * 10
    moves = rng.random((states, states))
    moves *= (rng.random(moves.shape) < 0.5) + np.eye(states) if kind in ("zeros", "sparse") else 1
    moves /= moves.sum(axis=1, keepdims=True)
    transition, matrices = sparse.csr_array(moves) if kind == "sparse" else moves, np.tile(moves, (10, 1, 1))
    opening, starts = start, np.tile(start, (10, 1))
    if kind == "logit":
        slopes = rng.normal(size=(states, states, 1))
        transition, matrices = ut.Logit(moves, slopes, ["z"]), softmax(moves + slopes[..., 0] * z[:, None, None], -1)
        opening, starts = ut.Linear(start, slopes[0], ["z"]), softmax(start + slopes[0, :, 0] * z[:, None], -1)
    if kind == "rates":
        transition = ut.Rates(moves * (1 - np.eye(states)))
        matrices = transition.probs(np.diff(times, prepend=0))
    law = ut.Gaussian(rng.normal(size=states), 0.7)
    logs = law.log_density(x[None]).T.copy()
    if seed % 3 == 0:
        known[4], logs[4, 1:] = 0, -np.inf
    table = {"id": np.repeat(["a", "b", "c"], lengths), "x": x, "z": z, "t": times, "s": known}
    data = ut.Sequences(table, by="id", time="t" if kind == "rates" else None)
    found = ut.HMM(opening, transition, {"x": law}).decode(data, best=best, known="s")
    for own, rows in zip(found.split(), np.split(np.arange(10), [6, 7]), strict=True):
        every = enumerated(starts[rows[0]], matrices[rows], logs[rows])
        expected = np.array(list(every.values()))
        assert len({tuple(path.states) for path in own}) == len(own) == min(best, len(every))
        assert_allclose([every[tuple(path.states)] for path in own], expected[:best])
        assert_allclose([path.log_probability for path in own], expected[:best])
        assert_allclose(own.probabilities[0], np.exp(expected - logsumexp(expected))[:best])


def test_paths_of_a_long_sequence_are_distinct_and_scored_right(monkeypatch):
    monkeypatch.setattr(passes, "_BLOCK", 1)
    rng = np.random.default_rng(0)
    model = ut.HMM(np.full(20, 0.05), rng.dirichlet(np.ones(20), 20), ut.Gaussian(np.arange(20), 1))
    x = model.sample(500, rng=0)["observation"]
    paths = model.decode(x, best=6)
    assert_array_equal(paths[0].states, model.decode(x).states)
    assert len({path.states.tobytes() for path in paths}) == 6
    assert (np.diff(paths.log_probabilities) <= 0).all()
    for path in paths:
        assert_allclose(model.log_likelihood({"x": x, "s": path.states}, known="s"), path.log_probability)


def test_an_exact_state_is_honoured():
    rates = ut.Rates([[0, 0.5, 0.1], [0.2, 0, 0.4], [0, 0, 0]], exact=["dead"])
    seen = ut.Categorical([[0.8, 0.2, 0], [0.3, 0.7, 0], [0, 0, 1]], ["well", "ill", "dead"])
    model = ut.HMM([0.5, 0.5, 0], rates, seen, ["well", "ill", "dead"])
    data = ut.Sequences(["well", "ill", "well", "dead"], time=[0, 1, 2.5, 3])
    paths = model.decode(data, best=99)
    assert_allclose([paths.probabilities.sum(), len(paths)], [1, 8])
    assert_allclose(paths[0].log_probability, model.decode(data).log_probability)


def test_the_table_leaves_out_paths_that_do_not_exist():
    model = ut.HMM([0.75, 0.25], np.eye(2), ut.Categorical([[0.5, 0.5], [1, 0]]), ["p", "q"])
    paths = pickle.loads(pickle.dumps(model.decode([np.array([0, 0]), np.array([1])], best=3)))
    assert paths[1].states.tolist() == ["p", "p", None]
    table = paths.columns()
    assert list(table) == ["sequence", "rank", "state", "probability", "log_probability"]
    assert (table["rank"].tolist(), table["state"].tolist()) == ([1, 1, 2, 2, 1], list("qqppp"))
    assert_allclose(table["probability"], [4 / 7, 4 / 7, 3 / 7, 3 / 7, 1])
    assert "q q" in repr(paths)
    for best in (0, 1.5, True):
        with pytest.raises(ut.UndertowError, match="best must be"):
            model.decode([0], best=best)
    durations = ut.HMM([1, 0], ut.Durations([[0, 1], [1, 0]], ut.Poisson([1, 2])), ut.Poisson([1, 2]))
    with pytest.raises(ut.UndertowError, match="best= cannot be combined with Durations"):
        durations.decode([0], best=2)


def corpus():
    """After "the" comes a noun or a name; after "is", either of them, a verb or a number."""
    rng, rows = np.random.default_rng(0), []
    for number in range(200):
        stem, tag = "".join(rng.choice(list("bcdfklmp"), 6)), rng.choice(["NOUN", "NAME", "VERB", "NUM"])
        word = {"NOUN": stem + "tion", "NAME": stem.title(), "VERB": stem + "ing", "NUM": f"{number}.5"}[tag]
        rows += [(number, "the", "DET"), (number, "dog", "NOUN"), (number, "is", "AUX"), (number, word, str(tag))]
    return dict(zip(("sentence", "word", "tag"), map(list, zip(*rows, strict=True)), strict=True))


OPEN = {"word": ut.Categorical.of(unseen="UNK")}


def test_a_tagger_reads_new_words_by_their_spelling(tmp_path):
    data = ut.Sequences(corpus(), by="sentence")
    fit = ut.HMM.learn(data, known="tag", emission=OPEN)
    assert fit.converged
    assert_allclose(fit.model.log_likelihood(data, known="tag"), fit.log_likelihood)
    fit.model.save(tmp_path / "tagger.json")
    for tagger in (ut.load(tmp_path / "tagger.json"), fit.model.fit(data, known="tag").model):
        for word, tag in (("zooming", "VERB"), ("ovation", "NOUN"), ("Zeus", "NAME"), ("1999", "NUM")):
            assert tagger.decode({"word": ["the", "dog", "is", word]}).states.tolist() == ["DET", "NOUN", "AUX", tag]
        assert tagger.decode({"word": ["a", "cat", "was", "?"]}).states[:3].tolist() == ["DET", "NOUN", "AUX"]
        assert tagger.stream().update({"word": "a"}).probs.max() == 1
        # Every verb and name of the corpus was seen once, so about half of what those states give is new.
        law = tagger.emission["word"]
        new = dict(zip(tagger.labels, law.probs[:, law.for_unseen].sum(axis=1), strict=True))
        assert 0.45 < new["VERB"] < 0.55
        assert 0 < new["DET"] < 0.01
    with pytest.raises(ut.UndertowError, match="unseen labels"):
        fit.model.save(tmp_path / "tagger.bif")
    with pytest.raises(ut.UndertowError, match="unseen="):
        ut.HMM.learn(data, known="tag", emission={"word": ut.Categorical}).model.decode({"word": ["cat"]})


def test_an_unseen_value_scores_as_its_label():
    law = ut.Categorical([[0.5, 0.2, 0.2, 0.1], [0.1, 0.1, 0.3, 0.5]], ["7", "a", "?", "?:a:s"], unseen="?")
    model = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.3, 0.7]], law)
    assert model.log_likelihood(["a", "zz", "cats", "Cats", None]) == model.log_likelihood(
        ["a", "?", "?:a:s", "?", None]
    )
    assert model.log_likelihood([7.0, 8.0]) == model.log_likelihood(["7", "?"])
    with pytest.raises(ut.UndertowError, match="one of the labels"):
        ut.Categorical([0.5, 0.5], ["a", "b"], unseen="c")


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"transition": [[1, 1], [1, 0]]}])
def test_unseen_labels_without_known_states(options):
    table = {"word": [*"ababcababd" * 8, "once"], "id": np.arange(81) // 21}
    fit = ut.HMM.learn(ut.Sequences(table, by="id"), 2, emission=OPEN, starts=2, **options)
    assert -20 < fit.model.log_likelihood({"word": ["a", "new"]}) < 0


def test_the_command_line_trains_and_tags(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    rows = zip(*corpus().values(), strict=True)
    (tmp_path / "train.csv").write_text("sentence,word,tag\n" + "".join(f"{a},{b},{c}\n" for a, b, c in rows))
    (tmp_path / "new.csv").write_text("sentence,word\n1,the\n1,dog\n1,is\n1,zooming\n")
    fit = "fit train.csv --by sentence --known tag --emission word=Categorical(unseen=UNK) -o tagger.json"
    for command in (fit, "decode tagger.json new.csv --by sentence --best 2 -o out.csv"):
        assert not main(command.split())
    lines = (tmp_path / "out.csv").read_text().replace('"', "").splitlines()
    assert (lines[0], len(lines)) == ("sentence,rank,state,probability,log_probability", 9)
    assert lines[4].startswith("1,1,VERB,0.9")
