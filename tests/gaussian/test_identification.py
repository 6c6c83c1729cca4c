"""The count of free parameters is the number of directions in which the data's distribution can change."""

import numpy as np
import pytest

import undertow as ut
from tests.gaussian.oracle import random_data, random_model
from undertow.core import verbs
from undertow.learning.constraints import Constraints
from undertow.models.linear_gaussian.coordinates import Parameters
from undertow.models.linear_gaussian.search import Forms, prepare

NO_START = {"initial_mean": None, "initial_cov": None}
NO_OFFSETS = {"transition_offset": None, "observation_offset": None}
FORMS = {
    "all free": ({}, {}),
    "stationary": (NO_START, {}),
    "no offsets": (NO_START | NO_OFFSETS, {}),
    "given start": (NO_OFFSETS, {"fixed": "initial_cov"}),
    "diagonal noise": (NO_START, {"diagonal": "transition_cov"}),
    "scalar noise": (NO_START | NO_OFFSETS, {"scalar": "transition_cov"}),
    "fixed noise": (NO_START, {"fixed": "transition_cov"}),
    "fixed transition": (NO_START, {"fixed": "transition"}),
    "fixed sensors": (NO_START, {"fixed": "observation"}),
    "one fixed sensor": (NO_START, {"fixed": {"observation": np.arange(12).reshape(4, 3) < 3}}),
    "independent factors": (NO_START | {"transition": [0.3, 0.6, -0.5]}, {"fixed": {"transition": 1 - np.eye(3)}}),
    "continuous": (NO_START | {"continuous": True, "transition": np.tri(3) / 2 - np.eye(3)}, {}),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("inputs", [0, 1])
def test_the_count_is_the_rank_of_the_scores(form, inputs):
    rng, (changes, limits) = np.random.default_rng(0), FORMS[form]
    model = random_model(rng, 3, 4, inputs, radius=0.7, **changes)
    data = ut.Sequences([random_data(rng, 8, 4, inputs, 0) for _ in range(150)])
    learner = prepare(
        model,
        verbs.shards(model._engine, data),
        Constraints(limits.get("fixed"), limits.get("tied")),
        Forms(limits.get("diagonal"), limits.get("scalar")),
    )
    vector = learner.pack(Parameters(learner.free.centre))

    def terms(vector):
        return learner.model(learner.free.unpack(vector)).log_likelihood(data, per_sequence=True)

    scores = np.array([terms(vector + step) - terms(vector - step) for step in 1e-5 * np.eye(len(vector))])
    values = np.linalg.svd(scores, compute_uv=False)
    assert learner.free_parameters == (values > 1e-8 * values[0]).sum()


def test_learn_and_fit_agree():
    y = random_model(np.random.default_rng(0), 2, 5).sample(300, rng=0)["observation"]
    learned = ut.LinearGaussian.learn(y, 2)
    assert learned.model.fit(y, diagonal="observation_cov").free_parameters == learned.free_parameters == 23
