"""Kalman smoothing, for means and full covariances; tiny calls; and one step of a stream."""

import numpy as np

from benchmarks.harness import Case, assert_close
from benchmarks.kalman_rivals import dynamax_job, random_model, simdkalman_job, simulate, statsmodels_job

ROWS = {2: 20_000, 4: 20_000, 7: 10_000, 16: 5000, 30: 4000, 64: 2000}


def same_states(ours, name, theirs):
    # statsmodels freezes its covariances early, and dynamax adds 1e-9 to each that it inverts.
    for mine, parts in zip(ours, zip(*theirs, strict=True), strict=True):
        assert_close(mine, np.concatenate(parts).reshape(mine.shape), 1e-5)


def states_job(verb, data):
    def job():
        posterior = verb(data)
        return posterior.mean, posterior.cov

    return job


def smoothing():
    for states, rows in ROWS.items():
        rng = np.random.default_rng(states)
        model = random_model(states, states // 2, rng)
        for column, shape in (("long", (1, rows)), ("many", (rows // 50, 100))):
            for suffix, gaps in (("", 0), (", gaps", 0.1)):
                y = simulate(model, *shape, rng, gaps)
                rivals = {"statsmodels": statsmodels_job(model, y), "dynamax": dynamax_job(model, y)}
                if column == "many" and states <= 16:  # elsewhere it is by far the slowest
                    rivals["simdkalman"] = simdkalman_job(model, y)
                ours = states_job(model.smooth, y)
                yield Case("Kalman smoothing", f"{states} states", column + suffix, ours, rivals, same_states)


def tiny_calls():
    for states in (1, 4, 9):
        rng = np.random.default_rng(states)
        model = random_model(states, (states + 1) // 2, rng)
        y = simulate(model, 1, 100, rng)
        for verb in ("smooth", "filter", "score"):
            ours, check = states_job(getattr(model, verb, None), y[0]), same_states
            if verb == "score":
                ours, check = (lambda model=model, y=y[0]: model.log_likelihood(y), lambda a, _, b: assert_close(a, b))
            rivals = {"statsmodels": statsmodels_job(model, y, verb)}
            yield Case("Kalman call on 100 rows", f"{states} states", verb, ours, rivals, check)


def streams():
    from filterpy.kalman import KalmanFilter

    for states in (2, 4, 9):
        rng = np.random.default_rng(states)
        model = random_model(states, states // 2, rng)
        rows = list(simulate(model, 1, 1000, rng)[0])

        def ours(model=model, rows=rows):
            stream = model.stream()
            for row in rows:
                answer = stream.update(row)
            return answer.mean[0]

        def theirs(model=model, rows=rows):
            rival = KalmanFilter(*model.observation.shape[::-1])
            rival.F, rival.Q, rival.H, rival.R = list(model.arguments().values())[:4]
            for row in rows:
                rival.predict()
                rival.update(row)
            return rival.x[:, 0]

        rivals = {"filterpy": theirs}
        yield Case(
            "Kalman stream", f"{states} states", "1,000 updates", ours, rivals, lambda a, _, b: assert_close(a, b)
        )


def cases():
    yield from smoothing()
    yield from tiny_calls()
    yield from streams()
