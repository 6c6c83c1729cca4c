"""The scikit-learn estimators beside hmmlearn, on Seattle's weather.

    python -m benchmarks.scikit_learn

Both fit normal emissions with full covariances and no pseudocounts. hmmlearn runs from one start, and from ten.
"""

import logging
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from hmmlearn.hmm import GaussianHMM
from threadpoolctl import threadpool_limits

from undertow.sklearn import HiddenStates, SequenceClassifier

DAYS = pd.read_csv(Path(__file__).parents[1] / "examples/seattle-weather.csv", index_col="date", parse_dates=True)
X = DAYS[["temp_max", "temp_min", "wind"]]
MONTHS = [month.to_numpy() for _, month in X.groupby(X.index.to_period("M"))]
SUMMER = np.tile((np.arange(12) >= 3) & (np.arange(12) < 9), 4)


def rival(sequences, states, starts):
    """The best log-likelihood, and its model."""
    rows, lengths, fits = np.vstack(sequences), [*map(len, sequences)], []
    for seed in range(starts):
        model = GaussianHMM(states, "full", n_iter=1000, tol=1e-3, implementation="scaling", random_state=seed)
        with suppress(ValueError):
            fits.append((model.fit(rows, lengths).score(rows, lengths), model))
    return max(fits, key=lambda fit: fit[0])


def features(starts):
    if starts is None:
        states = HiddenStates(3, pseudocounts=None)
        states.fit_transform(X)
        return states.fit_.log_likelihood
    log_likelihood, model = rival([X.to_numpy()], 3, starts)
    model.predict_proba(X.to_numpy())
    return log_likelihood


def classes(starts):
    if starts is None:
        classifier = SequenceClassifier(2, pseudocounts=None).fit(MONTHS, SUMMER)
        classifier.predict(MONTHS)
        return sum(fit.log_likelihood for fit in classifier.fits_)
    fits = [rival([MONTHS[at] for at in np.flatnonzero(label == SUMMER)], 2, starts) for label in (False, True)]
    np.argmax([[model.score(month) for _, model in fits] for month in MONTHS], axis=1)
    return sum(log_likelihood for log_likelihood, _ in fits)


def timed(job):
    begin = time.process_time()
    log_likelihood = job()
    return time.process_time() - begin, log_likelihood


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with threadpool_limits(1):
        for job in (features, classes):
            for name, starts in (("Undertow", None), ("hmmlearn, 1 start", 1), ("hmmlearn, 10 starts", 10)):
                seconds, log_likelihood = min(timed(partial(job, starts)) for _ in range(4))
                print(f"{job.__name__:9} {name:20} {seconds:6.3f} s of CPU, log-likelihood {log_likelihood:.1f}")
