"""The driver on a family of its own: the two means of an even mixture of unit normals."""

import math
import pickle
from functools import reduce

import numpy as np
import pytest
from scipy import optimize, stats

import undertow as ut
from undertow.learning import Learner, Local, maximise
from undertow.learning.shards import add

DATA = np.random.default_rng(0).normal(np.repeat([0.0, 0.8], 1000))


class Means(Learner):
    free_parameters, observations = 2, len(DATA)

    def statistics(self, means, shard):
        joint = 0.5 * stats.norm.pdf(shard, means[:, None])
        weights = joint / joint.sum(axis=0)
        return np.log(joint.sum(axis=0)).sum(), {"n": weights.sum(axis=1), "sum": weights @ shard}

    def pack(self, means):
        return means

    def unpack(self, vector, like):
        return vector

    def canonical(self, means):
        return np.sort(means)

    def model(self, means):
        return means

    def estimates(self, means):
        return {"mean": means, "sd": np.array(1.0)}


class ByEM(Means):
    def update(self, means, statistics):
        return statistics["sum"] / statistics["n"]


class ByGradient(Means):
    def gradient(self, means, statistics):
        return statistics["sum"] - statistics["n"] * means


class ByBoth(ByEM, ByGradient):
    em_steps = 4


class InThirds:
    def total(self, function, parameters):
        return reduce(add, (function(parameters, shard) for shard in np.array_split(DATA, 3)))


START = np.array([-3.0, 2.0])


def loss(means):
    return -Means().statistics(means, DATA)[0]


@pytest.fixture(scope="module")
def best():
    return optimize.minimize(loss, START, method="Nelder-Mead", options={"xatol": 1e-9, "fatol": 1e-12})


@pytest.mark.parametrize("learner", [ByEM, ByGradient, ByBoth])
def test_each_method_reaches_the_maximum_without_going_down(learner, best):
    fit = maximise(learner(), InThirds(), [START])
    assert fit.converged and fit.iterations < 40
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    assert fit.log_likelihood == pytest.approx(-loss(fit.model), abs=1e-9)
    assert (np.diff(fit.history) >= 0).all()
    assert fit.bic == pytest.approx(2 * best.fun + 2 * math.log(2000))


def test_standard_errors_match_second_differences():
    fit = pickle.loads(pickle.dumps(maximise(ByBoth(), Local(DATA), [START])))
    steps, x = 1e-3 * np.eye(2), fit.model
    hessian = [
        [(loss(x + a + b) - loss(x + a - b) - loss(x - a + b) + loss(x - a - b)) / 4e-6 for a in steps] for b in steps
    ]
    assert fit.standard_errors["mean"] == pytest.approx(np.sqrt(np.diag(np.linalg.inv(hessian))), rel=1e-3)
    assert "fixed" in fit.summary(full=True).splitlines()[-1]


def test_the_limit_is_not_convergence():
    fit = maximise(ByEM(), Local(DATA), [START], max_iter=3)
    assert not fit.converged and fit.stop_reason is ut.StopReason.MAX_ITER and fit.iterations == 3


def test_a_wrong_update_or_gradient_is_not_convergence():
    class Downhill(Means):
        def update(self, means, statistics):
            return means + 5

    class Backwards(Means):
        def gradient(self, means, statistics):
            return statistics["n"] * means - statistics["sum"]

    for learner in (Downhill(), Backwards()):
        fit = maximise(learner, Local(DATA), [START])
        assert not fit.converged and (fit.model == START).all()


def test_poor_and_invalid_starts_lose(best):
    starts = [np.array([x, x]) for x in range(6)] + [np.array([np.nan, 0]), START]
    assert maximise(ByEM(), Local(DATA), starts).log_likelihood == pytest.approx(-best.fun, abs=1e-6)


def test_ctrl_c_keeps_the_best_and_a_checkpoint_resumes(tmp_path, best):
    class Interrupted(ByEM):
        calls = 0

        def statistics(self, means, shard):
            self.calls += 1
            if self.calls == 6:
                raise KeyboardInterrupt
            return super().statistics(means, shard)

    path = tmp_path / "fit.json"
    first = maximise(Interrupted(), Local(DATA), [START], checkpoint=path, progress=True)
    assert "interrupted" in first.stop_reason and first.log_likelihood > -loss(START)
    second = maximise(ByEM(), Local(DATA), [START], checkpoint=path)
    assert second.converged and second.log_likelihood == pytest.approx(-best.fun, abs=1e-6)
    assert (second.history[: len(first.history)] == first.history).all()
    with pytest.raises(ut.UndertowError, match="other data"):
        maximise(ByEM(), Local(DATA[1:]), [START], checkpoint=path)
    path.write_text("notes")
    with pytest.raises(ut.UndertowError, match="not a checkpoint"):
        maximise(ByEM(), Local(DATA), [START], checkpoint=path)
    assert path.read_text() == "notes"
