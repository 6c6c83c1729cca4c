"""The scikit-learn estimators."""

import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import undertow as ut
from undertow.sklearn import HiddenStates, SequenceClassifier

STEADY = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ut.Gaussian([0, 3], 1))
RESTLESS = STEADY.replace(transition=[[0.2, 0.8], [0.8, 0.2]])  # the same values, in another order
X = STEADY.sample(400, rng=0)["observation"][:, None]


def labelled(count=40):
    rng, y = np.random.default_rng(0), np.array(["steady", "restless", "steady", "steady"] * (count // 4))
    models = {"steady": STEADY, "restless": RESTLESS}
    return [models[name].sample(int(rng.integers(20, 40)), rng=rng)["observation"] for name in y], y


def joint(model, values):
    """The density of the values with each last state, by enumeration."""
    law, found = model.emission["x0"], np.zeros(2)
    for path in map(list, itertools.product(range(2), repeat=len(values))):
        densities = np.nan_to_num(norm.pdf(values, law.mean[path], law.sd[path]), nan=1)
        found[path[-1]] += model.start[path[0]] * model.transition[path[:-1], path[1:]].prod() * densities.prod()
    return found


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "failures"),
    [
        (
            HiddenStates,
            {"methods_sample_order_invariance": "not invariant", "methods_subset_invariance": "not invariant"},
        ),
        (
            SequenceClassifier,
            {
                "n_features_in": "",
                "n_features_in_after_fitting": "does not set",
                "classifiers_train": "number of features",
            },
        ),
    ],
)
def test_only_the_checks_that_cannot_apply_fail(kind, failures):
    results = estimator_checks.check_estimator(kind(2, starts=1), on_fail=None, on_skip=None)
    failed = {x["check_name"].removeprefix("check_"): str(x["exception"]) for x in results if x["status"] == "failed"}
    # The checks shuffle rows without a seed, so one of these may pass by chance.
    assert failed.keys() <= failures.keys() and all(failures[name] in said for name, said in failed.items())
    assert sum(x["status"] == "passed" for x in results) > 35


def test_features_and_the_score_equal_enumeration():
    states, new = HiddenStates(2).fit(X), np.array([0.3, np.nan, 2.0, 1.4, 3.3])
    joints = np.array([joint(states.model_, new[: row + 1]) for row in range(5)])
    filtered = joints / joints.sum(axis=1, keepdims=True)
    assert_allclose(states.transform(new[:, None]), filtered)
    assert_allclose(states.score(new[:, None]), np.log(joints[-1].sum()) / 5)
    assert_allclose(
        states.set_params(method="predict").transform(new[:, None])[1:], filtered[:-1] @ states.model_.transition
    )


@pytest.mark.parametrize(("method", "unchanged"), [("filter", 200), ("predict", 201)])
def test_later_rows_change_no_earlier_feature(method, unchanged):
    states, changed = HiddenStates(2, method=method).fit(X), np.vstack([X[:200], 3 - X[200:]])
    before, after = states.transform(X), states.transform(changed)
    assert_allclose(before[:unchanged], after[:unchanged], rtol=1e-12)
    assert not np.allclose(before[unchanged], after[unchanged])
    assert_allclose(states.fit_transform(X), before)
    states.set_params(method="smooth")
    assert not np.allclose(states.transform(X)[199], states.transform(changed)[199])


def test_a_shuffled_panel_is_read_in_order_and_answered_in_its_own():
    dates = pd.date_range("2020-01-01", periods=100, tz="Europe/Paris")
    panel = pd.DataFrame({"id": np.repeat(list("dbca"), 100), "date": dates.append([dates] * 3), "y": X[:, 0]})
    states = HiddenStates(2, by="id", time="date").fit(panel)
    alone = np.vstack([states.model_.filter(part).probs for part in X.reshape(4, 100)])
    mixed = panel.sample(frac=1, random_state=0)
    found = states.set_output(transform="pandas").transform(mixed)
    assert list(found) == ["state_0", "state_1"]
    assert_allclose(found.sort_index(), alone)
    order = mixed.index.to_numpy()
    for table, keys in [
        (mixed.set_index("date"), {"by": "id"}),
        (pl.from_pandas(mixed), {"by": "id", "time": "date"}),
        (np.c_[order // 100, order % 100, X[order]], {"by": 0, "time": 1}),
    ]:
        assert_allclose(HiddenStates(2, **keys).fit_transform(table), alone[order], atol=1e-4)
    interleaved = panel.sort_values("date", kind="stable").drop(columns="date")
    assert_allclose(HiddenStates(2, by="id").fit_transform(interleaved), alone[interleaved.index], atol=1e-4)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_missing_cells_and_new_labels(dtype):
    table = pd.DataFrame({"y": pd.array(X[:, 0], "Float64"), "sign": np.where(X[:, 0] > 1, "high", "low")})
    table.loc[::7, "y"] = table.loc[::5, "sign"] = None
    states = HiddenStates(2).fit(table.astype({"sign": dtype}))
    new, blank = (pd.DataFrame({"y": [1.0, None], "sign": ["low", x]}).astype({"sign": dtype}) for x in ("odd", None))
    assert_allclose(found := states.transform(new), states.transform(blank))
    assert_allclose(found[1], found[0] @ states.model_.transition)


def test_a_search_finds_the_number_of_states():
    pipeline = make_pipeline(StandardScaler(), HiddenStates(starts=2))
    search = GridSearchCV(pipeline, {"hiddenstates__states": [1, 2]}, cv=TimeSeriesSplit(3), error_score="raise")
    assert search.fit(X).best_estimator_.get_feature_names_out().tolist() == ["state_0", "state_1"]


def test_classes_follow_bayes_rule():
    classifier, new = SequenceClassifier(2).fit(*labelled()), [[0.1, 2.5, 0.4], [3.0, np.nan, 2.0, 2.2]]
    joints = np.array([[joint(model, np.array(x)).sum() for model in classifier.models_] for x in new]) * [0.25, 0.75]
    assert_allclose(classifier.predict_proba(new), joints / joints.sum(axis=1, keepdims=True))
    assert classifier.predict(new).tolist() == ["restless", "steady"]


def test_ragged_sequences_are_told_apart_by_their_order():
    sequences, y = labelled()
    classifier = SequenceClassifier(2, starts=2)
    assert cross_val_score(classifier, sequences, y, cv=2, error_score="raise").mean() > 0.9
    search = GridSearchCV(classifier, {"states": [1, 2]}, cv=2, scoring="neg_log_loss", error_score="raise")
    assert search.fit(sequences, y).best_params_ == {"states": 2}
    assert CalibratedClassifierCV(classifier, cv=2).fit(sequences, y).score(sequences, y) > 0.9


def test_every_form_of_the_same_sequences_gives_the_same_answer():
    sequences, y = labelled(12)
    wide = np.array([np.r_[x, [np.nan] * (40 - len(x))] for x in sequences])
    classifier = SequenceClassifier(2).fit(sequences, y)
    dated = [pd.Series(x, pd.date_range("2020", periods=len(x)))[::-1] for x in sequences]
    for form in (wide, wide[..., None], pd.DataFrame(wide), pd.Series(sequences), [*map(list, sequences)], dated):
        assert_allclose(classifier.predict_log_proba(form), classifier.predict_log_proba(sequences), atol=1e-9)


def test_a_label_that_one_class_lacks_is_unlikely_there_and_a_new_one_is_missing():
    classifier = SequenceClassifier(1).fit(["aaab", "ab", "aacc"], [0, 0, 1])
    odds = np.array([2 / 3 * 1 / 9, 1 / 3 * 3 / 7])
    assert_allclose(classifier.predict_proba(["c", "cz", "z"]), [odds / odds.sum()] * 2 + [[2 / 3, 1 / 3]])


def test_mistakes_are_explained():
    dated = pd.DataFrame({"day": pd.date_range("2020", periods=400), "y": X[:, 0]})
    for call, message in [
        (lambda: HiddenStates().fit(dated), "time='day'"),
        (lambda: HiddenStates().fit(dated.astype({"day": str})), "time='day'"),
        (lambda: HiddenStates(by="id").fit(X), "by='id' must be"),
        (lambda: HiddenStates(method="viterbi").fit(X), "method"),
        (lambda: SequenceClassifier().fit([X, X], [0]), "2 sequences, but y has 1"),
        (lambda: SequenceClassifier().fit([X, []], [0, 1]), "Sequence 1 has no rows"),
        (lambda: SequenceClassifier().fit([X, np.c_[X, X]], [0, 1]), "Sequence 1 has the columns"),
        (lambda: SequenceClassifier().fit([X[:2], X], ["rare", "usual"]), "Class 'rare': There are more states"),
    ]:
        with pytest.raises(ut.UndertowError, match=message):
            call()
    classifier = SequenceClassifier(1).fit(["a", "b"], [0, 1])
    classifier.models_ = [ut.HMM([1], [[1]], ut.Categorical([row], labels=["a", "b"])) for row in np.eye(2)]
    with pytest.raises(ut.UndertowError, match="Sequence 1 is impossible in every class"):
        classifier.predict(["a", "ab"])
    with pytest.warns(ConvergenceWarning):
        HiddenStates(max_iter=1).fit(X)


def test_undertow_needs_no_scikit_learn_until_it_is_asked_for():
    script = """
import sys
sys.modules["sklearn"] = None
from undertow import *
import undertow.core.registry
undertow.core.registry.all_registered(Distribution)
undertow.sklearn
"""
    assert (
        'pip install ".[sklearn]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


def test_categories_that_are_numbers_stay_categories():
    frame = pd.DataFrame({"kind": pd.Categorical(np.resize([10, 10, 10, 20, 30, 30, None], 70))})
    emission = ut.sklearn.HiddenStates(2).fit(frame).model_.emission["kind"]
    assert isinstance(emission, ut.Categorical) and len(emission.labels) == 3
