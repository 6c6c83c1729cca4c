"""Fitting linear-Gaussian models to at least the likelihood that the rival reaches."""

import warnings

import numpy as np

import undertow as ut
from benchmarks.harness import Case
from benchmarks.kalman_rivals import dynamax_em, pykalman_em, random_model, simulate

TABLE, ITERATIONS = "Kalman fitting", 50
STRUCTURAL = {  # the truth, our start, and the same model in statsmodels
    "level": (ut.local_level(1500, 15_000), ut.local_level(), {"level": "llevel"}),
    "trend": (ut.local_trend(0.5, 0.01, 4), ut.local_trend(), {"level": "lltrend"}),
    "trend and 12 seasons": (
        ut.local_trend(0.5, 0.01, 4) + ut.seasonal(12, 0.2),
        ut.local_trend() + ut.seasonal(12),
        {"level": "lltrend", "seasonal": 12},
    ),
}


def structural():
    """Each side runs to its own default convergence, from its own default start."""
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    for name, (truth, guess, form) in STRUCTURAL.items():
        for column, rows, gaps in (("100 rows", 100, 0), ("3,000 rows", 3000, 0), ("1,000 rows, gaps", 1000, 0.1)):
            y = simulate(truth, 1, rows, np.random.default_rng(rows), gaps)[0]

            def theirs(y=y, form=form):
                with warnings.catch_warnings(action="ignore"):
                    rival = UnobservedComponents(y, use_exact_diffuse=True, **form)
                    return rival, rival.fit(disp=False, return_params=True)

            def check(fit, _, answer):
                assert fit.converged and fit.log_likelihood > answer[0].loglike(answer[1]) - 1e-5

            yield Case(TABLE, name, column, lambda guess=guess, y=y: guess.fit(y), {"statsmodels": theirs}, check)


def reached(arguments, y):
    """The log-likelihood of a rival's answer, whose covariances are only roughly symmetric."""
    F, Q, H, R, m, P = map(np.asarray, arguments)
    return ut.LinearGaussian(F, (Q + Q.T) / 2, H, (R + R.T) / 2, m, (P + P.T) / 2).log_likelihood(y)


def dense():
    """All but initial_cov is free. The rival takes 50 EM steps, and Undertow the passes that match them."""
    for states, outputs in ((2, 3), (6, 6), (16, 12)):
        for column, shape in (("300 rows", (1, 300)), ("3,000 rows", (1, 3000)), ("100 sequences", (100, 50))):
            rng = np.random.default_rng(states)
            y, guess = (simulate(random_model(states, outputs, rng), *shape, rng), random_model(states, outputs, rng))
            rivals = {"dynamax": dynamax_em(guess, y, ITERATIONS)}
            if shape[1] == 300:
                rivals["pykalman"] = pykalman_em(guess, y, ITERATIONS)
            target = reached(rivals["dynamax"](), y) - 1e-3
            passes = int(np.argmax(guess.fit(y, fixed="initial_cov", max_iter=2 * ITERATIONS).history >= target))

            def ours(guess=guess, y=y, passes=passes):
                return guess.fit(y, fixed="initial_cov", max_iter=passes)

            def check(fit, _, arguments, y=y):
                assert fit.log_likelihood > reached(arguments, y) - 2e-3

            yield Case(TABLE, f"{states} free states", column, ours, rivals, check)


def cases():
    yield from structural()
    yield from dense()
