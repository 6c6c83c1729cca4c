"""How often 95% intervals hold the truth, in simulations: `python -m benchmarks.coverage [REPEATS]`."""

import sys
from collections import defaultdict

import numpy as np

import undertow as ut

STEPS = 12
MOVES = [[0.95, 0.05], [0.1, 0.9]]
FOOD = {"food": [0.0, 1.0]}


def chain(model):
    return {"mean stay": model.dwell_times(), "stationary share": model.stationary()[0]}


# Each case is a true model, its rows, the name of any input, and some functions of the model.
CASES = {
    "Gaussian HMM, 1,000 rows": (
        ut.HMM([2 / 3, 1 / 3], MOVES, {"y": ut.Gaussian([0, 3], [1, 1.5])}),
        1000,
        None,
        chain,
    ),
    "gamma HMM with a covariate, 1,000 rows": (
        ut.HMM(
            [0.5, 0.5],
            ut.Logit([[0, -3], [-1, 0]], [[[0], [2]], [[-1], [0]]], "food"),
            {"y": ut.Gamma([1, 5], [0.8, 2])},
        ),
        1000,
        "food",
        lambda model: {"stationary share at two inputs": model.stationary(FOOD)[:, 0]},
    ),
    "switching autoregression, 1,000 rows": (
        ut.HMM([2 / 3, 1 / 3], MOVES, {"y": ut.Regression([0, 2], [[0.7], [0.3]], [0.5, 1.2], lags=1)}),
        1000,
        None,
        lambda model: {"lag coefficient": model.emission["y"].coefficients},
    ),
    "level, season and regressor, 300 rows": (
        ut.local_level(0.5, 1, columns="y", inputs="food", observation_input=2) + ut.seasonal(4, 0.1),
        300,
        "food",
        lambda model: {
            "coefficient": model.observation_input,
            "ratio of two variances": model.transition_cov[0, 0] / model.observation_cov,
        },
    ),
}


def once(truth, rows, covariate, functions, rng):
    """Whether each interval held the truth, by name."""
    inputs = covariate and {covariate: rng.random(rows + STEPS)}
    table = truth.sample(rows + STEPS, inputs=inputs, rng=rng).columns()
    past = {name: table[name][:rows] for name in ["y", *(inputs or ())]}
    later, fit = covariate and {covariate: table[covariate][rows:]}, truth.fit(past)
    ahead = fit.model.forecast(past, STEPS, inputs=later).with_intervals().columns()
    held = (ahead["y_low"] <= table["y"][rows:]) & (table["y"][rows:] <= ahead["y_high"])
    found = {"forecast, 1 step": held[0], f"forecast, {STEPS} steps": held[-1]}

    def joined(model):
        return np.concatenate([np.ravel(value) for value in functions(model).values()])

    _, low, high = fit.interval(joined, rng=rng)
    ends = np.cumsum([np.size(value) for value in functions(truth).values()])
    return found | dict(
        zip(functions(truth), np.split((low <= joined(truth)) & (joined(truth) <= high), ends), strict=False)
    )


def main(repeats=1000):
    print("| Model | Interval | Covered |\n|---|---|---|")
    for name, case in CASES.items():
        held, rng = defaultdict(list), np.random.default_rng(0)
        for _ in range(repeats):
            for what, value in once(*case, rng).items():
                held[what].append(value)
        for what, values in held.items():
            print(f"| {name} | {what} | {np.mean(values):.1%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
